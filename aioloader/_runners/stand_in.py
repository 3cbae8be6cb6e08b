"""Lets the consumer take a worker's place, where handing jobs to a thread costs more than it gains.

It has a worker's copies and identity, so no result depends on where a job ran.
"""

import asyncio
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from aioloader._engine.queue import StageQueue
from aioloader._engine.scheduler import Scheduler
from aioloader._engine.work import Job
from aioloader._runners.inherited import Inherited
from aioloader._runners.inline import InlineRunner
from aioloader._runners.threads import Staffing
from aioloader._workers.worker_state import WorkerState

_C: Any = torch._C


class StandIn(InlineRunner):
    stands_in = True

    def __init__(self, scheduler: Scheduler, queues: Sequence[StageQueue], staffing: Staffing):
        isolation = staffing.isolation
        super().__init__(scheduler, queues, WorkerState(isolation), isolation.options.isolate_rng)
        self._staffing, self._context = staffing, Inherited().context()
        self._thread: int | None = None
        self._working = False
        self._undisposed = threading.Lock()

    def work(self) -> bool:
        self._idle = True  # first, so that a queue that is handed over from now on wakes it
        if not [queue for queue in self.queues if queue.inline]:
            return False
        if not self._is_fit():
            self._scheduler.dismiss_stand_in()
            return False
        try:
            self._working = True
            return super().work()
        finally:
            self._working = False
            if self._scheduler.stopped:
                self.stop()

    def _is_fit(self) -> bool:
        """Whether the user's code would find this thread as it finds a worker's."""
        modes = _C._len_torch_function_stack() or _C._len_torch_dispatch_stack()
        return (
            self._thread in (None, threading.get_ident())  # its handles may accept no other
            and not (modes or torch.is_autocast_enabled("cuda"))
            and asyncio._get_running_loop() is None
            and not self.state.isolation.minds_threads
        )

    def _enter(self, serve: Callable[[Job], None], job: Job) -> None:
        if self._thread is None:
            self._thread, staffing = threading.get_ident(), self._staffing
            start = staffing.size - 1, staffing.size, staffing.seed
            self._context.run(self.state.become_worker, *start)
            self._context.run(self.state.follow_epoch, staffing.dataset_epoch)
        self._context.run(serve, job)

    def stop(self) -> None:
        """It may run in a finaliser. A job that is under way ends the copies itself."""
        if not self._working and self._undisposed.acquire(blocking=False):
            self.state.dispose()
