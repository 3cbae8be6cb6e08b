"""Takes what flights have fetched to the board, several batches at a time."""

import asyncio
from collections import deque
from collections.abc import Callable
from time import perf_counter, thread_time

from aioloader._engine.board import Board
from aioloader._engine.steps import Steps
from aioloader._engine.task_hands import Flight, TaskHand
from aioloader._engine.work import Job, Lane, Outcome, Step

_HOLD_SECONDS = 0.02
_PART_SECONDS = 0.02
_RAREST_PARTS = 0.1
_CPU_SECONDS = 0.01


class Reports:
    """Used on the loop's thread only.

    A busy client empties the CPU's caches between one batch and the next, so reporting, collating
    and delivering a batch alone costs several times what it does straight after another. Finished
    flights are therefore held for a moment, but only while fetches go on and more batches wait to
    start than are held.
    """

    def __init__(
        self, board: Board, steps: Steps, lane: Lane, loop: asyncio.AbstractEventLoop
    ) -> None:
        self._board, self._steps, self._lane, self._loop = board, steps, lane, loop
        self._hand_out: Callable[[], None] = lambda: None
        self.due: deque[Flight] = deque()
        """Finished flights, for the next free task to report and collate."""
        self._held: list[Flight] = []
        self._parts: list[Flight] = []
        self._hold_timer: asyncio.TimerHandle | None = None
        self._part_timer: asyncio.TimerHandle | None = None
        self._part_seconds = _PART_SECONDS
        self._cpu = self._cpu_due = 0.0

    def open(self, hand_out: Callable[[], None]) -> None:
        """`hand_out` finds tasks for the work that a report makes."""
        self._hand_out, self._cpu = hand_out, thread_time()

    def finished(self, flight: Flight) -> None:
        self._held.append(flight)
        busy = self._lane.flying and len(self._held) < len(self._lane.queue)
        if self._hold_timer is None or not busy:
            self._release()

    def begun(self, flight: Flight) -> None:
        """`flight` has a sample to report, and others still to come."""
        self._parts.append(flight)
        if self._part_timer is None:
            self._part_timer = self._loop.call_later(self._part_seconds, self._report_parts)

    def report(self, flight: Flight, hand: TaskHand | None = None) -> None:
        """If that completes the batch, `hand` may be given its collate job."""
        board, (landed, began, took) = self._board, flight.unload()
        with board:
            if not (flight.flying or flight.waiting):
                board.release(flight.job)
                flight.job.hand = None
            if landed and not board.stopped:
                job = Job(flight.job.batch, Step.FETCH, list(landed), self._lane)
                outcome = Outcome(
                    list(landed.values()), cpu=self.cpu_used(), began=began, took=took
                )
                outcome.bytes = self._steps.sample_size(job, outcome.values)
                if (collate := board.finish(job, outcome, hand)) is not None and hand is not None:
                    board.start(collate, hand)

    def cpu_used(self) -> float:
        """Linux often preempts a thread that reads its clock, and this one holds the GIL."""
        if (now := perf_counter()) < self._cpu_due:
            return 0.0
        self._cpu_due = now + _CPU_SECONDS
        before, self._cpu = self._cpu, thread_time()
        return self._cpu - before

    def close(self) -> None:
        """Break the cycles that would keep samples and the dataset."""
        for timer in (self._hold_timer, self._part_timer):
            if timer is not None:
                timer.cancel()
        for flights in (self.due, self._held, self._parts):
            for flight in flights:
                flight.job.hand = None
            flights.clear()
        self._hand_out = lambda: None

    def _release(self) -> None:
        self.due += self._held
        self._held.clear()
        if self._hold_timer is None and self._lane.queue:
            self._hold_timer = self._loop.call_later(_HOLD_SECONDS, self._end_hold)

    def _end_hold(self) -> None:
        self._hold_timer = None
        if self._held:
            self._release()
            self._hand_out()

    def _report_parts(self) -> None:
        """Pass on what has arrived, so that one slow fetch does not hold back its flight."""
        if self._steps.options.transform is None:  # only the tuner waits for part of a batch
            self._part_seconds = min(1.2 * self._part_seconds, _RAREST_PARTS)
        flights, self._parts, self._part_timer = self._parts, [], None
        for flight in flights:
            if flight.landed and (flight.flying or flight.waiting):
                self.report(flight)
        self._hand_out()
