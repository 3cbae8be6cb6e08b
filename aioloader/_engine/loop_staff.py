"""Tasks on the board. Each runs one fetch after another, so a sample costs no task or future."""

import asyncio
import contextlib
import contextvars
import traceback
from collections.abc import Callable, Coroutine, Iterator, Sequence
from time import perf_counter, thread_time
from types import FrameType
from typing import Any

from aioloader._engine.board import Board
from aioloader._engine.steps import Steps
from aioloader._engine.work import Batch, Hand, Job, Lane
from aioloader._errors import annotated
from aioloader._isolation import thread_state, torch_draws
from aioloader._isolation.kits import Kit
from aioloader._workers import stays
from aioloader._workers.loop import call_soon

_LONGEST_TURN = 0.002
"""Coroutines that never suspend would otherwise keep the loop to themselves."""


class TaskHand(Hand):
    def __init__(
        self, number: int, lane: Lane, loop: asyncio.AbstractEventLoop, steps: Steps
    ) -> None:
        super().__init__(f"task {number}", [lane])
        self.loop = loop
        self.task: asyncio.Task[None] | None = None
        self.fetch: Coroutine[Any, Any, Any] | None = None
        self.bell: asyncio.Future[None] | None = None
        self.closing = False
        self._steps = steps

    def collates(self, batch: Batch) -> bool:
        return self._steps.collates_lightly(batch)

    def give_up(self, job: Job, stuck: bool) -> None:
        self.retired = True
        call_soon(self.loop, self.cancel)

    def cancel(self) -> None:
        """Once only, so that clean-up which awaits is not cut short."""
        if self.task is not None and not (self.closing or self.task.cancelling()):
            self.task.cancel()

    def stack(self) -> str:
        frames = ((frame, frame.f_lineno) for frame in _frames(self.fetch))
        return "".join(traceback.StackSummary.extract(frames).format())


class LoopStaff:
    """Only `start`, `summon` and `stop` are called from outside the loop's thread."""

    def __init__(
        self, board: Board, steps: Steps, lane: Lane, kit: Kit, loop: asyncio.AbstractEventLoop
    ) -> None:
        self._board, self._steps, self._lane, self._kit = board, steps, lane, kit
        self.loop = loop
        self.ended = False
        self.on_end: Callable[[], None] = lambda: None
        self._context = contextvars.Context()
        self._borrowed = False
        self._hands: dict[asyncio.Task[None], TaskHand] = {}
        self._idle: list[TaskHand] = []
        self._hired = self._fetches = 0
        self._cpu = 0.0
        self._summoned = True  # until the dataset has been entered
        self._supervisor: asyncio.Task[None] | None = None
        self._turn: float | None = None

    def start(self, contexts: Sequence[Any], holder: stays.Holder, borrowed: bool) -> None:
        """`borrowed` says that the loop is the consumer's, and this is its thread."""
        self._borrowed = borrowed
        if borrowed:
            self._context = contextvars.copy_context()

        def begin() -> None:
            work = self._supervise(contexts, holder)
            self._supervisor = self.loop.create_task(work, name="aioloader-pass")
            self._supervisor.add_done_callback(self._end)

        call_soon(self.loop, begin)

    def summon(self, lane: Lane) -> None:
        if not self._summoned:
            self._summoned = True
            self._board.deferred.append(lambda: call_soon(self.loop, self._hand_out))

    def stop(self) -> None:
        call_soon(self.loop, lambda: self._supervisor and self._supervisor.cancel())

    async def _supervise(self, contexts: Sequence[Any], holder: stays.Holder) -> None:
        with contextlib.ExitStack() as held:
            self._cpu = thread_time()
            held.enter_context(torch_draws.switched_on())
            if not self._borrowed:
                held.enter_context(thread_state.single_threaded())
            try:
                for dataset in contexts if not self._board.stopped else ():
                    stay = await stays.join_stay(dataset, holder, self)
                    held.callback(stay.release, self)
                    await stay.entered.wait()
                    if stay.error is not None:
                        raise stay.error
                self._hand_out()
                if not self._board.stopped:
                    await self.loop.create_future()
            except Exception as error:
                self._board.fail(annotated(error, "in the dataset's __aenter__"))
            finally:
                self._close_down()
                if self._hands:
                    await asyncio.wait(list(self._hands))

    def _close_down(self) -> None:
        if not self._board.stopped:
            self._board.fail(
                RuntimeError(
                    "this iterator fetched on an event loop that has ended or cancelled its tasks; "
                    "start a new `async for`, or pass event_loop='private'"
                )
            )
        self._idle.clear()
        for hand in self._hands.values():
            hand.retired, hand.job = True, None
            hand.cancel()

    def _end(self, task: asyncio.Task[None]) -> None:
        self.ended, self._supervisor = True, None
        self.on_end()

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._hands.pop(task).task = None

    def _hand_out(self) -> None:
        board, lane = self._board, self._lane
        started = []
        with board:
            while not (board.stopped or board.fatal) and board.startable(lane):
                if not self._idle:
                    self._hired += 1
                    self._idle.append(TaskHand(self._hired, lane, self.loop, self._steps))
                started.append(self._idle.pop())
                board.start(lane.take(), started[-1])
            self._summoned = bool(board.fatal)
        for hand in started:
            if hand.task is None:
                work = self._run_in_default_modes(hand) if self._borrowed else self._run(hand)
                context = self._context.copy()
                hand.task = self.loop.create_task(work, name="aioloader-fetch", context=context)
                self._hands[hand.task] = hand
                hand.task.add_done_callback(self._forget)
            elif hand.bell is not None and not hand.bell.done():
                hand.bell.set_result(None)

    async def _run_in_default_modes(self, hand: TaskHand) -> None:
        await thread_state.in_default_modes(self._run(hand))

    async def _run(self, hand: TaskHand) -> None:
        board, perform = self._board, self._steps.perform_async
        try:
            while not (hand.retired or board.stopped):
                if hand.job is None:
                    hand.bell = self.loop.create_future()
                    self._idle.append(hand)
                    await hand.bell
                    continue
                turn = self._turn
                hand.fetch = perform(hand.job, self._kit)
                outcome = await hand.fetch
                if isinstance(outcome.error, asyncio.CancelledError) and _is_cancelling():
                    if not hand.retired:
                        self._close_down()
                    outcome.error = None  # its traceback leads back to this frame
                    return
                outcome.cpu = self._cpu_used()
                board.exchange(hand, outcome)
                del outcome
                if hand.job is not None and self._turn_is_over(turn):
                    await asyncio.sleep(0)
        except Exception as error:
            board.fail(error)
        finally:
            hand.closing, hand.job, hand.fetch = True, None, None
            for reader in self._steps.readers:
                with contextlib.suppress(Exception):
                    await reader.aclose()

    def _cpu_used(self) -> float:
        """The loop thread's CPU time since it was last read, which is every few fetches."""
        self._fetches += 1
        if self._fetches % 8:
            return 0.0
        before, self._cpu = self._cpu, thread_time()
        return self._cpu - before

    def _turn_is_over(self, turn_before: float | None) -> bool:
        """Whether fetches have run for too long since the loop last had control."""
        if self._turn is None:
            self._turn = perf_counter()
            self.loop.call_soon(setattr, self, "_turn", None)
        return self._turn is turn_before and perf_counter() > self._turn + _LONGEST_TURN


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
