"""Runs jobs on an event loop. A task runs many, so a sample costs no task or future."""

import asyncio
import contextlib
import contextvars
import functools
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from time import perf_counter, thread_time
from types import FrameType
from typing import Any

from aioloader._compat import thread_state
from aioloader._engine.protocols import Worker
from aioloader._engine.queue import StageQueue
from aioloader._engine.scheduler import Scheduler
from aioloader._engine.work import Block, Job, Outcome
from aioloader._rng import torch_draws
from aioloader._runners import async_contexts
from aioloader._runners.inherited import Inherited
from aioloader._runners.loop import call_soon
from aioloader._util.errors import annotated
from aioloader._workers.state import WorkerState

_LONGEST_TURN = 0.002
"""Coroutines that never suspend would otherwise keep the loop to themselves."""
_CPU_SECONDS = 0.01


class LoopClock:
    """What the tasks on one loop have used of it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.starts = 0
        self._turn: float | None = None
        self._cpu: float | None = None
        self._cpu_due = 0.0

    def count_start(self) -> int:
        self.starts += 1
        return self.starts

    def turn_is_over(self) -> bool:
        """Whether jobs have run for too long since the loop last had control."""
        if self._turn is None:
            self._turn = perf_counter()
            self.loop.call_soon(self._end_turn)
        return perf_counter() > self._turn + _LONGEST_TURN

    def _end_turn(self) -> None:
        self._turn = None

    def cpu_used(self) -> float:
        """Linux often preempts a thread that reads its clock, and this one holds the GIL."""
        if (now := perf_counter()) < self._cpu_due:
            return 0.0
        self._cpu_due = now + _CPU_SECONDS
        before, self._cpu = self._cpu, thread_time()
        return 0.0 if before is None else self._cpu - before


class TaskWorker(Worker):
    def __init__(
        self,
        name: str,
        queues: Sequence[StageQueue],
        state: WorkerState,
        scheduler: Scheduler,
        usage: LoopClock,
    ) -> None:
        super().__init__(name, queues)
        self.state, self._scheduler, self._usage = state, scheduler, usage
        self._task: asyncio.Task[None] | None = None
        self._job: Job | None = None
        self._running: Awaitable[Outcome] | None = None
        self._bell: asyncio.Future[None] | None = None
        self._closing = False

    @property
    def stopping(self) -> bool:
        return self._scheduler.stopped

    def collates(self, block: Block) -> bool:
        return block.collate is not None and block.collate.light(block)

    def give_up(self, stuck: bool) -> Callable[[], object]:
        self.retired = True
        return functools.partial(call_soon, self._usage.loop, self.cancel)

    def cancel(self) -> None:
        """Once only, so that clean-up which awaits is not cut short."""
        self.retired = True
        if self._task is not None and not self._closing:
            self._closing = True
            self._task.cancel()

    def stack(self) -> str:
        frames = ((frame, frame.f_lineno) for frame in _frames(self._running))
        return "".join(traceback.StackSummary.extract(frames).format())

    def assign(self, job: Job, start: "Callable[[TaskWorker], asyncio.Task[None]]") -> None:
        self._job = job
        if self._task is None:
            self._task = start(self)
        elif self._bell is not None and not self._bell.done():
            self._bell.set_result(None)

    def forget_task(self) -> None:
        self._task = self._job = None

    async def work(self, rest: "Callable[[TaskWorker], None]") -> None:
        exchange, usage = self._scheduler.exchange, self._usage
        try:
            while not (self.retired or self._scheduler.stopped):
                if (job := self._job) is None:
                    self._bell = usage.loop.create_future()
                    rest(self)
                    await self._bell
                    continue
                start = usage.count_start()
                try:
                    self._running = job.step.run_async(job, self)
                    outcome = await self._running
                except GeneratorExit:
                    raise
                except BaseException as error:
                    outcome = Outcome((), error=error)
                if isinstance(outcome.error, asyncio.CancelledError) and _is_cancelling():
                    raise outcome.error
                # A parked generator may be inside a timeout or cancel scope of this task.
                self.committed = outcome.parked
                self._job = exchange(self, job, outcome, usage.cpu_used())
                del job, outcome
                # If another job has started meanwhile, this one has let the loop run.
                if usage.starts == start and usage.turn_is_over():
                    await asyncio.sleep(0)
        finally:
            self._closing, self._job, self._running = True, None, None
            job = outcome = None  # type: ignore[assignment]  # a traceback holds this frame
            while self.open:
                with contextlib.suppress(Exception):
                    await self.open.pop().aclose()


class TaskRunner:
    """Only `start`, `wake` and `stop` are called from outside the loop's thread."""

    def __init__(
        self,
        scheduler: Scheduler,
        queues: Sequence[StageQueue],
        state: WorkerState,
        loop: asyncio.AbstractEventLoop,
        routed: bool,
        on_end: Callable[[], None] | None,
    ) -> None:
        """Without `on_end`, the loop is the consumer's, and this is its thread."""
        self._scheduler, self._state, self._routed = scheduler, state, routed
        self.loop, self._usage = loop, LoopClock(loop)
        self.ended = False
        self._on_end, self._inherited = on_end, Inherited()
        self._context = self._inherited.context() if on_end else contextvars.copy_context()
        # A stream's reader has a task to itself.
        shared = tuple(queue for queue in queues if queue.owner is None)
        groups = [shared, *((queue,) for queue in queues if queue.owner is not None)]
        self._idle: dict[Sequence[StageQueue], list[TaskWorker]] = {g: [] for g in groups if g}
        self._parked: dict[str, TaskWorker] = {}
        self._workers: dict[asyncio.Task[None], TaskWorker] = {}
        self._hired = 0
        self._woken = True  # until the dataset has been entered
        self._supervisor: asyncio.Task[None] | None = None

    def start(self, contexts: Sequence[Any], holder: async_contexts.Holder) -> None:
        def begin() -> None:
            work = self._supervise(contexts, holder)
            context = self._inherited.context()
            self._supervisor = self.loop.create_task(work, name="aioloader-pass", context=context)
            self._supervisor.add_done_callback(self._end)

        call_soon(self.loop, begin)

    def wake(self, queue: StageQueue, name: str | None) -> Callable[[], object] | None:
        woken, self._woken = self._woken, True
        return None if woken else functools.partial(call_soon, self.loop, self._hand_out)

    def stop(self) -> None:
        call_soon(self.loop, self._cancel)

    def _cancel(self) -> None:
        if self._supervisor is not None and not self._supervisor.cancelling():
            self._supervisor.cancel()

    async def _supervise(self, contexts: Sequence[Any], holder: async_contexts.Holder) -> None:
        with contextlib.ExitStack() as held:
            held.enter_context(torch_draws.switched_on(self._routed))
            if self._on_end is not None:
                held.enter_context(thread_state.single_threaded())
                self._inherited.choose_device()
            try:
                for dataset in contexts if not self._scheduler.stopped else ():
                    shared = await async_contexts.join_context(dataset, holder, self)
                    held.callback(shared.release, self)
                    await shared.entered.wait()
                    if shared.error is not None:
                        raise shared.error
                self._hand_out()
                if not self._scheduler.stopped:
                    await self.loop.create_future()
            except Exception as error:
                owner = "the dataset's" if dataset not in self._state.functions else "a stage's"
                self._scheduler.fail(annotated(error, f"in {owner} __aenter__"))
            finally:
                self._close_down()
                if self._workers:
                    await asyncio.wait(list(self._workers))

    def _lose_loop(self) -> None:
        if not self._scheduler.stopped:
            self._scheduler.fail(
                RuntimeError(
                    "this iterator fetched on an event loop that has ended or cancelled its tasks; "
                    "start a new `async for`, or pass event_loop='private'"
                )
            )

    def _close_down(self) -> None:
        self._lose_loop()
        for task, worker in self._workers.items():
            if self._scheduler.stopped or not task.cancelling():
                worker.cancel()
        self._idle.clear()
        self._parked.clear()

    def _end(self, task: asyncio.Task[None]) -> None:
        self.ended, self._supervisor = True, None
        if self._on_end is not None:
            self._on_end()

    def _hand_out(self) -> None:
        scheduler = self._scheduler
        for queues, idle in self._idle.items():
            for job in [job for queue in queues for job in queue.pinned.copy()]:
                if (worker := self._parked.get(job.pin or "")) and self._offer(worker):
                    del self._parked[worker.name]
            while not (scheduler.stopped or scheduler.fatal):
                if not idle:
                    self._hired += 1
                    name = f"task {self._hired}"
                    idle.append(TaskWorker(name, queues, self._state, scheduler, self._usage))
                if not self._offer(idle[-1]):
                    break
                idle.pop()
        with scheduler:
            self._woken = False  # what it would have announced meanwhile was handed out here

    def _offer(self, worker: TaskWorker) -> bool:
        if (job := self._scheduler.exchange(worker)) is not None:
            worker.assign(job, self._start_task)
        return job is not None

    def _rest(self, worker: TaskWorker) -> None:
        if worker.committed:
            self._parked[worker.name] = worker
        elif worker.queues in self._idle:
            self._idle[worker.queues].append(worker)

    def _start_task(self, worker: TaskWorker) -> asyncio.Task[None]:
        context = self._context.copy()
        task = self.loop.create_task(self._run(worker), name="aioloader-fetch", context=context)
        self._workers[task] = worker
        task.add_done_callback(lambda task: self._workers.pop(task).forget_task())
        return task

    async def _run(self, worker: TaskWorker) -> None:
        work: Coroutine[Any, Any, None] = worker.work(self._rest)
        try:
            await (work if self._on_end else thread_state.in_default_modes(work))
        except asyncio.CancelledError:
            if not worker.retired:
                self._lose_loop()
        except Exception as error:
            self._scheduler.fail(error)


def _is_cancelling() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


def _frames(awaitable: Any) -> Iterator[FrameType]:
    while awaitable is not None:
        for prefix in ("cr", "gi", "ag"):
            if (frame := getattr(awaitable, f"{prefix}_frame", None)) is not None:
                yield frame
                link = "gi_yieldfrom" if prefix == "gi" else f"{prefix}_await"
                awaitable = getattr(awaitable, link)
                break
        else:
            return
