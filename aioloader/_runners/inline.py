"""Runs jobs on the consumer's thread: for `num_workers=0`, and handles that accept no other."""

from collections.abc import Callable, Coroutine, Sequence
from contextvars import copy_context
from time import perf_counter, thread_time
from typing import Any

from aioloader._compat import thread_state
from aioloader._engine.protocols import Worker
from aioloader._engine.queue import StageQueue
from aioloader._engine.scheduler import Scheduler
from aioloader._engine.work import Job, Outcome
from aioloader._rng import torch_draws
from aioloader._rng.contexts import RNG_CONTEXT
from aioloader._util.sizes import LARGE_BYTES
from aioloader._workers.state import WorkerState


def perform(job: Job, worker: Worker) -> Outcome:
    """Run `job` on this thread."""
    try:
        return worker.state.enter(_perform, job, worker)
    except BaseException as error:
        return Outcome((), error=error)


def _perform(job: Job, worker: Worker) -> Outcome:
    state, step, collate = worker.state, job.step, job.block.collate
    if state.failure is not None:
        raise state.take_failure()
    outcome = state.run_job(step.fetches, step.run, job, worker)
    if not job.collates or collate is None or outcome.error is not None:
        return outcome
    # Large samples go to the scheduler first, which may have no room for them.
    if outcome.size < LARGE_BYTES and (step.whole or len(outcome.values) == len(job.slots)):
        began = perf_counter()
        try:
            made = outcome.values, outcome.size, job.block, worker
            batch = state.run_job(False, collate.run_on, *made)
        except BaseException as error:
            batch = Outcome((), error=error)
        outcome.with_batch(batch, perf_counter() - began)
        del batch  # An error's traceback holds this frame.
    return outcome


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
        if job is None:
            return False
        try:
            if self._routed:
                torch_draws.switch_on(self)
            thread_state.limit_threads(self)
            with thread_state.in_modes(self.state.isolation.modes):
                copy_context().run(self._serve, job)
        finally:
            self._restore_thread()
        return True

    def _prepare(self, job: Job) -> None:
        """Choose the `state` that `job` runs with."""

    def _serve(self, job: Job | None) -> None:
        scheduler = self._scheduler
        RNG_CONTEXT.set(None)
        while job is not None and scheduler.fatal is None:
            self._prepare(job)
            cpu = thread_time()
            outcome = perform(job, self)
            if isinstance(error := (outcome.batch or outcome).error, KeyboardInterrupt):
                raise error
            del error
            job = scheduler.exchange(self, job, outcome, thread_time() - cpu)

    def _restore_thread(self) -> None:
        torch_draws.switch_off(self)
        thread_state.restore_threads(self)

    def recover(self) -> None:
        """Give the thread its settings back. Ctrl-C can land where no `finally` runs."""
        self._restore_thread()
        self.state.recover()
