"""Runs jobs on the consumer's thread: for `num_workers=0`, and handles that accept no other."""

from collections.abc import Callable, Coroutine, Sequence
from time import thread_time
from typing import Any

from aioloader._compat import thread_state
from aioloader._engine.protocols import Worker
from aioloader._engine.queue import StageQueue
from aioloader._engine.scheduler import Scheduler
from aioloader._engine.work import Job, Outcome
from aioloader._rng import torch_draws
from aioloader._rng.contexts import run_in
from aioloader._workers.worker_state import WorkerState


def perform(job: Job, worker: Worker) -> Outcome:
    """Run `job` on this thread."""
    if worker.state.isolation.turns:
        return worker.state.in_turn(job.step.fetches, _attempt, job, worker)
    return _attempt(job, worker)


def _attempt(job: Job, worker: Worker) -> Outcome:
    try:
        worker.state.refresh()
        return job.step.run(job, worker)
    except BaseException as error:
        return Outcome((), error=error)


def run_to_end(function: Callable[..., Coroutine[Any, Any, Outcome]], *args: Any) -> Outcome:
    """For code that serves both kinds of dataset, and never suspends for a blocking one.

    The coroutine is made here, so that Ctrl-C on the way in leaves none unstarted.
    """
    try:
        function(*args).send(None)
    except StopIteration as done:
        outcome: Outcome = done.value
    return outcome


class InlineRunner(Worker):
    def __init__(
        self, scheduler: Scheduler, queues: Sequence[StageQueue], state: WorkerState, routed: bool
    ) -> None:
        super().__init__("consumer thread", queues)
        self._scheduler, self.state, self._routed = scheduler, state, routed
        self._idle = False

    @property
    def stopping(self) -> bool:
        return self._scheduler.stopped

    def set_idle(self, idle: bool) -> None:
        self._idle = idle and self._scheduler.hungry

    def wake(self, queue: StageQueue, name: str | None) -> Callable[[], object] | None:
        idle, self._idle = self._idle, False
        return self._scheduler.wake_consumer if idle else None

    def work(self) -> bool:
        """Run jobs until the consumer has something to take. Return whether there were any."""
        job = self._scheduler.exchange(self)
        if job is not None:
            with (
                torch_draws.switched_on(self._routed, self),
                thread_state.single_threaded(self),
                thread_state.default_modes(),
            ):
                self._enter(self._serve, job)
        return job is not None

    def _enter(self, serve: Callable[[Job], None], job: Job) -> None:
        run_in(None, serve, job)

    def _serve(self, job: Job | None) -> None:
        scheduler = self._scheduler
        while job is not None and scheduler.fatal is None:
            cpu = thread_time()
            outcome = perform(job, self)
            if isinstance(outcome.error, KeyboardInterrupt):
                raise outcome.error
            job = scheduler.exchange(self, job, outcome, thread_time() - cpu)

    def recover(self) -> None:
        """Give the thread its settings back. Ctrl-C can land where no `finally` runs."""
        torch_draws.switch_off(self)
        thread_state.restore_threads(self)
