"""Tasks on the board. Each runs one fetch after another, so a sample costs no task or future."""

import asyncio
import contextlib
import contextvars
from collections import deque
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from aioloader._engine.board import Board
from aioloader._engine.reports import Reports
from aioloader._engine.steps import Steps
from aioloader._engine.task_hands import Flight, TaskHand
from aioloader._engine.work import Job, Lane, Outcome, Step
from aioloader._errors import annotated
from aioloader._isolation import thread_state, torch_draws
from aioloader._isolation.worker_state import WorkerState
from aioloader._runners import async_contexts
from aioloader._runners.loop import call_soon

_FLIGHT = 1024
_LONGEST_TURN = 0.002
"""Coroutines that never suspend would otherwise keep the loop to themselves."""


class LoopStaff:
    """Only `start`, `summon` and `stop` are called from outside the loop's thread."""

    def __init__(
        self,
        board: Board,
        steps: Steps,
        lane: Lane,
        kit: WorkerState,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self._board, self._steps, self._lane, self._kit = board, steps, lane, kit
        self.loop = loop
        self.ended = False
        self.on_end: Callable[[], None] = lambda: None
        self._context = contextvars.Context()
        self._borrowed = False
        self._hands: dict[asyncio.Task[None], TaskHand] = {}
        self._idle: list[TaskHand] = []
        self._flights: deque[Flight] = deque()
        self._reports = Reports(board, steps, lane, loop)
        self._guarded = steps.options.guarded
        self._hired = 0
        self._summoned = True  # until the dataset has been entered
        self._supervisor: asyncio.Task[None] | None = None
        self._turn: float | None = None
        self._starts = 0

    def start(self, contexts: Sequence[Any], holder: async_contexts.Holder, borrowed: bool) -> None:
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

    async def _supervise(self, contexts: Sequence[Any], holder: async_contexts.Holder) -> None:
        with contextlib.ExitStack() as held:
            self._reports.open(self._hand_out)
            held.enter_context(torch_draws.switched_on(self._steps.options.isolate_rng))
            if not self._borrowed:
                held.enter_context(thread_state.single_threaded())
            try:
                for dataset in contexts if not self._board.stopped else ():
                    stay = await async_contexts.join_context(dataset, holder, self)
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

    def _lose_loop(self) -> None:
        if not self._board.stopped:
            self._board.fail(
                RuntimeError(
                    "this iterator fetched on an event loop that has ended or cancelled its tasks; "
                    "start a new `async for`, or pass event_loop='private'"
                )
            )

    def _close_down(self) -> None:
        self._lose_loop()
        for task, hand in self._hands.items():
            hand.retired = True
            if self._board.stopped or not task.cancelling():
                hand.cancel()
        for flight in (*self._flights, *(hand.flight for hand in self._hands.values())):
            if flight is not None:
                flight.job.hand = None
        self._idle.clear()
        self._flights.clear()
        self._reports.close()

    def _end(self, task: asyncio.Task[None]) -> None:
        self.ended, self._supervisor = True, None
        self.on_end()

    def _forget(self, task: asyncio.Task[None]) -> None:
        hand = self._hands.pop(task)
        hand.task = hand.job = hand.flight = None

    def _hand_out(self) -> None:
        board = self._board
        with board.lock:
            self._summoned = True  # what it would announce meanwhile is handed out here
        while not (board.stopped or board.fatal):
            if not self._idle:
                self._hired += 1
                self._idle.append(
                    TaskHand(f"task {self._hired}", self._lane, self.loop, self._steps)
                )
            if not self._assign(self._idle[-1]):
                with board:
                    self._summoned = False
                return
            self._wake(self._idle.pop())

    def _wake(self, hand: TaskHand) -> None:
        if hand.task is None:
            work = self._run_in_default_modes(hand) if self._borrowed else self._run(hand)
            context = self._context.copy()
            hand.task = self.loop.create_task(work, name="aioloader-fetch", context=context)
            self._hands[hand.task] = hand
            hand.task.add_done_callback(self._forget)
        elif hand.bell is not None and not hand.bell.done():
            hand.bell.set_result(None)

    def _assign(self, hand: TaskHand) -> bool:
        """Give `hand` a job or a slot of the oldest flight. Return False if there is none."""
        lane, flights, reports = self._lane, self._flights, self._reports
        while True:
            if hand.job is not None:
                if hand.job.step is not Step.FETCH or len(hand.job.slots) == 1:
                    return True
                self._spread(hand, hand.job)
            if reports.due:
                reports.report(reports.due.popleft(), hand)
                continue
            if lane.running + lane.flying >= lane.limit:
                return False
            while flights:
                flight = flights[0]
                if flight.waiting and not flight.job.batch.ready:
                    hand.flight, hand.slot = flight, flight.waiting.popleft()
                    flight.flying[hand.slot] = hand
                    lane.flying += 1
                    return True
                flights.popleft()
                if flight.waiting:  # its batch has failed
                    flight.waiting.clear()
                    reports.report(flight)
            # A timeline, a deadline and a hedge each need a job for every sample.
            lane.chunk = 1 if self._guarded or self._board.meters.spans is not None else _FLIGHT
            if not lane.queue or self._board.exchange(hand, None) is None:
                return False

    def _spread(self, hand: TaskHand, job: Job) -> None:
        lane, hand.job = self._lane, None
        self._flights.append(Flight(job))
        with self._board.lock:
            job.hand, job.weight = self._flights[-1], 0
            lane.running -= 1
        if lane.running + lane.flying + 1 < lane.limit and not self._summoned:
            self.loop.call_soon(self._hand_out)

    async def _run_in_default_modes(self, hand: TaskHand) -> None:
        await thread_state.in_default_modes(self._run(hand))

    async def _run(self, hand: TaskHand) -> None:
        board, steps, dataset = self._board, self._steps, self._kit.dataset
        try:
            while not (hand.retired or board.stopped):
                if hand.flight is None and not self._assign(hand):
                    hand.bell = self.loop.create_future()
                    self._idle.append(hand)
                    await hand.bell
                    continue
                self._starts = start = self._starts + 1
                turn, began = self._turn, perf_counter()
                try:
                    if hand.flight is not None:
                        hand.fetch = steps.fetch(dataset, hand.flight.job.batch, hand.slot)
                    else:
                        hand.fetch = steps.perform_async(hand.job, self._kit)  # type: ignore[arg-type]
                    result = await hand.fetch
                except GeneratorExit:
                    raise
                except BaseException as error:
                    if isinstance(error, asyncio.CancelledError) and _is_cancelling():
                        raise
                    self._failed(hand, Outcome((), error, ended=perf_counter()), began)
                else:
                    self._succeeded(hand, result, began)
                    del result
                # If another fetch has started meanwhile, this one has let the loop run.
                if self._starts == start and self._turn_is_over(turn):
                    await asyncio.sleep(0)
        except asyncio.CancelledError:
            if not hand.retired:
                self._lose_loop()
        except Exception as error:
            board.fail(error)
        finally:
            hand.closing, hand.job, hand.flight, hand.fetch = True, None, None, None
            for reader in self._steps.readers:
                with contextlib.suppress(Exception):
                    await reader.aclose()

    def _succeeded(self, hand: TaskHand, result: Any, began: float) -> None:
        flight = hand.flight
        if flight is None:
            result.ended, result.cpu = perf_counter(), self._reports.cpu_used()
            self._board.exchange(hand, result)
            return
        self._land(hand, flight)
        flight.landed[hand.slot] = result
        flight.began.append(began)
        flight.took.append(perf_counter() - began)
        if not (flight.flying or flight.waiting):
            self._reports.finished(flight)
        elif len(flight.landed) == 1:
            self._reports.begun(flight)

    def _failed(self, hand: TaskHand, outcome: Outcome, began: float) -> None:
        if (flight := hand.flight) is not None:
            self._land(hand, flight)
            self._reports.report(flight)
            hand.job = Job(flight.job.batch, Step.FETCH, [hand.slot], self._lane, began=began)
        self._board.exchange(hand, outcome)

    def _land(self, hand: TaskHand, flight: Flight) -> None:
        del flight.flying[hand.slot]
        hand.flight = None
        self._lane.flying -= 1

    def _turn_is_over(self, turn_before: float | None) -> bool:
        """Whether fetches have run for too long since the loop last had control."""
        if self._turn is None:
            self._turn = perf_counter()
            self.loop.call_soon(setattr, self, "_turn", None)
        return self._turn is turn_before and perf_counter() > self._turn + _LONGEST_TURN


def _is_cancelling() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
