"""Runs jobs on worker threads: starting, waking and replacing them."""

import contextlib
import functools
import sys
import traceback
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from queue import SimpleQueue
from time import thread_time
from typing import Any, NamedTuple

from aioloader._compat import thread_state
from aioloader._engine.protocols import Worker
from aioloader._engine.queue import StageQueue
from aioloader._engine.scheduler import Scheduler
from aioloader._rng import torch_draws
from aioloader._runners.inherited import Inherited
from aioloader._runners.inline import perform
from aioloader._runners.pool import PoolThread, Thread, ThreadPool
from aioloader._tuning import host
from aioloader._util.errors import annotated
from aioloader._workers.isolation import Isolation
from aioloader._workers.state import WorkerState

MOST_ABANDONED = 64


class WorkerConfig(NamedTuple):
    """What each worker of a pass starts with."""

    isolation: Isolation
    size: int
    """The most workers there may be."""
    seed: int
    dataset_epoch: int | None
    inherited: Inherited

    def equip(self, state: WorkerState, id: int) -> None:
        state.become_worker(id, self.size, self.seed, self.inherited.context())
        state.follow_epoch(self.dataset_epoch)


class ThreadWorker(Worker):
    def __init__(
        self, runner: "ThreadRunner", scheduler: Scheduler, id: int, queues: Sequence[StageQueue]
    ) -> None:
        super().__init__(f"worker {id}", queues)
        self.id: int = id
        self.thread: Thread | None = None
        self.busy = False
        self._runner: ThreadRunner = weakref.proxy(runner)
        self._scheduler = scheduler
        self._bell: SimpleQueue[None] = SimpleQueue()

    @property
    def stopping(self) -> bool:
        return self._scheduler.stopped

    @property
    def is_free(self) -> bool:
        return not (hasattr(self, "state") and self.state.is_entered)

    def wake(self) -> None:
        self._bell.put(None)

    def retire(self) -> None:
        self.retired = True

    def set_idle(self, idle: bool) -> None:
        self.busy = not idle
        self._runner.note_idle(self, idle)

    def give_up(self, stuck: bool) -> Callable[[], object] | None:
        return self._runner.replace(self, stuck)

    def stack(self) -> str:
        frame = sys._current_frames().get(self.thread.ident or 0) if self.thread else None
        return "".join(traceback.format_stack(frame)) if frame else ""

    def wait(self, future: Future[Any]) -> Any:
        future.add_done_callback(lambda _: self.wake())
        while not future.done():
            if self.stopping:
                future.cancel()
                raise CancelledError
            self._bell.get()
        return future.result()

    def work(self, config: WorkerConfig, gates_delivery: bool, host_thread: PoolThread) -> None:
        """What the thread does in this pass."""
        self.thread, self.clock = host_thread.thread, host.thread_clock()
        scheduler, routed = self._scheduler, config.isolation.options.isolate_rng
        modes = thread_state.in_modes(config.isolation.modes)
        with torch_draws.switched_on(routed), thread_state.single_threaded(), modes:
            try:
                if not scheduler.stopped:
                    self._equip(config, host_thread)
            except BaseException as error:
                where = f"while starting worker {self.id} (worker_init_fn)"
                scheduler.fail(annotated(error, where))
                return
            try:
                if gates_delivery:
                    with scheduler:
                        scheduler.count_starting(-1)
                self._serve()
            except BaseException as error:
                scheduler.fail(error)
            finally:
                while self.open and scheduler.stopped:
                    with contextlib.suppress(Exception):
                        self.state.enter(self.open.pop().close)

    def _equip(self, config: WorkerConfig, host_thread: PoolThread) -> None:
        if host_thread.state is None:
            # It is kept first, so that it is disposed of whatever happens next.
            host_thread.keep(config.isolation.state_of(self.id))
        self.state = host_thread.state
        self.state.move_to(self.name)
        config.equip(self.state, self.id)

    def _serve(self) -> None:
        scheduler = self._scheduler
        while not (scheduler.stopped or self.retired):
            job = scheduler.exchange(self)
            while job is not None:
                cpu = thread_time()
                job = scheduler.exchange(self, job, perform(job, self), thread_time() - cpu)
            self.busy = False
            if not (scheduler.stopped or self.retired):
                self._bell.get()


class ThreadRunner:
    """Its methods run under the scheduler's lock, except `stop` and those that they return."""

    def __init__(
        self,
        scheduler: Scheduler,
        queues: Sequence[StageQueue],
        pool: ThreadPool,
        config: WorkerConfig,
    ) -> None:
        self._scheduler, self._queues, self._pool = scheduler, queues, pool
        self._config = config
        self.reserved = len({queue.owner for queue in queues} - {None})
        """Workers below this id each have a queue that no other may serve."""
        self.workers: dict[int, ThreadWorker] = {}
        self._idle: dict[ThreadWorker, None] = {}
        self._woken: set[ThreadWorker] = set()

    def start(self, count: int) -> None:
        gates_delivery = self._config.isolation.options.worker_init_fn is not None
        for id in range(count):
            self._scheduler.count_starting(gates_delivery)
            self._scheduler.defer(self._add_worker(id, gates_delivery))

    def _queues_of(self, id: int) -> Sequence[StageQueue]:
        queues = [queue for queue in self._queues if queue.owner in (None, id)]
        if id < self.reserved < self._config.size:
            return [queue for queue in queues if queue.owner == id]  # others do the rest
        return queues

    def _add_worker(self, id: int, gates_delivery: bool = False) -> Callable[[], None]:
        worker = self.workers[id] = ThreadWorker(self, self._scheduler, id, self._queues_of(id))
        self._woken.add(worker)
        work = functools.partial(worker.work, self._config, gates_delivery)
        return functools.partial(self._begin, id, work)

    def _begin(self, id: int, work: Callable[[PoolThread], None]) -> None:
        try:
            self._pool.assign(id, functools.partial(self._config.inherited.run, work))
        except RuntimeError as error:
            error.add_note("aioloader: could not start a worker; try a small num_workers")
            self._scheduler.fail(error)
        except KeyboardInterrupt:
            # The pool has lost this worker, so it must not serve another pass.
            self._scheduler.fail(RuntimeError("the pass was interrupted"))
            raise

    def note_idle(self, worker: ThreadWorker, idle: bool) -> None:
        self._woken.discard(worker)
        self._idle.pop(worker, None)
        if idle:
            self._idle[worker] = None

    def wake(self, queue: StageQueue, name: str | None) -> Callable[[], object] | None:
        """Wake one thread at a time. It wakes the next, if there is still a job to start."""
        for worker in self._woken if name is None else ():
            if queue in worker.queues and queue.admits(worker):
                return None
        for worker in reversed(self._idle):  # the most recently used, so that few stay warm
            if queue in worker.queues and (
                queue.admits(worker) if name is None else name == worker.name
            ):
                del self._idle[worker]
                self._woken.add(worker)
                worker.wake()
                return None
        id = len(self.workers)
        wanted = name is None and queue.admits(None)
        if wanted and id < self._config.size and queue in self._queues_of(id):
            return self._add_worker(id)
        return None

    def replace(self, worker: ThreadWorker, stuck: bool) -> Callable[[], object] | None:
        """A thread cannot be stopped. It is left to finish, and its copies are never used again."""
        full = self._pool.abandoned() >= MOST_ABANDONED
        if not stuck and (len(self.workers) < self._config.size or full):
            return None  # it only lost a race, and there is room for another thread meanwhile
        if full:
            return functools.partial(self._refuse, worker)
        worker.retire()
        self._pool.abandon(worker.id)
        self._scheduler.meters.note_abandoned()
        return self._add_worker(worker.id)

    def _refuse(self, worker: ThreadWorker) -> None:
        self._scheduler.fail(
            RuntimeError(
                f"{MOST_ABANDONED} threads are stuck in reads that passed sample_timeout, "
                "and no more are replaced. Give the dataset's client a timeout of its own, or "
                f"make __getitem__ async so it can be cancelled. The latest:\n{worker.stack()}"
            )
        )

    def stop(self) -> None:
        for worker in self.workers.copy().values():
            worker.wake()
