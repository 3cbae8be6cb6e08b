"""Lets the consumer take a worker's place, where handing jobs to a thread costs more than it gains.

It has a worker's copies and identity, so no result depends on where a job ran.
"""

import asyncio
import threading
from collections.abc import Sequence
from typing import Any

import torch

from aioloader._engine.queue import StageQueue
from aioloader._engine.scheduler import Scheduler
from aioloader._engine.work import Job
from aioloader._runners.inline import InlineRunner
from aioloader._runners.threads import WorkerConfig
from aioloader._workers.state import WorkerState

_C: Any = torch._C


class WorkersInTurn(InlineRunner):
    """Runs each job as the worker that it belongs to, or else as the last of the workers."""

    def __init__(self, scheduler: Scheduler, queues: Sequence[StageQueue], config: WorkerConfig):
        isolation = config.isolation
        super().__init__(scheduler, queues, WorkerState(isolation), isolation.options.isolate_rng)
        self._config = config
        self._states: dict[int, WorkerState] = {}

    def _prepare(self, job: Job) -> None:
        config, id = self._config, job.queue.worker_for(job.block)
        id = config.size - 1 if id is None else id
        if id not in self._states:
            self._states[id] = config.isolation.state_of(id)
            config.equip(self._states[id], id)
        self.state = self._states[id]


class HelpingConsumer(WorkersInTurn):
    """Serves the queues that the tuner has given no thread."""

    is_consumer = True

    def __init__(self, scheduler: Scheduler, queues: Sequence[StageQueue], config: WorkerConfig):
        super().__init__(scheduler, queues, config)
        self._thread: int | None = None
        self._working = False
        self._undisposed = threading.Lock()

    def work(self) -> bool:
        self._idle = True  # This is first, so that a queue that is handed over now wakes it.
        if self._scheduler.starting or not [queue for queue in self.queues if queue.inline]:
            return False
        if not self._is_fit():
            self._scheduler.dismiss_helper()
            return False
        try:
            self._working, self._thread = True, threading.get_ident()
            return super().work()
        finally:
            self._working = False
            if self._scheduler.stopped:
                self.stop()

    def _is_fit(self) -> bool:
        """Whether the user's code would find this thread as it finds a worker's."""
        modes = _C._len_torch_function_stack() or _C._len_torch_dispatch_stack()
        return (
            self._thread in (None, threading.get_ident())  # Its handles may accept no other.
            and not (modes or torch.is_autocast_enabled("cuda"))
            and asyncio._get_running_loop() is None
            and not self.state.isolation.precautions.thread_bound
        )

    def stop(self) -> None:
        """It may run in a finaliser. A job that is under way ends the copies itself.

        Each of a fixed number of workers has a thread, which disposes of it.
        """
        tuned = self._config.isolation.options.num_workers is None
        if tuned and not self._working and self._undisposed.acquire(blocking=False):
            for state in self._states.values():
                state.dispose()
