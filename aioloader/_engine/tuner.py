"""Shows the lanes' measurements to the policies in `tuning`, and applies what they decide."""

import sys

from aioloader._engine import tuning
from aioloader._engine.board import Board
from aioloader._engine.lookahead import Lookahead
from aioloader._engine.work import Lane, Step, Tally, Venue
from aioloader._stats.report import gil_enabled

_SHORTEST_WINDOW = 0.03
_LONGEST_PREEMPTION = 0.0125
_MOSTLY = 0.6
_NOTICEABLE_WAIT = 0.02


class Tuner:
    """Called by the governor, under the board's lock."""

    def __init__(self, board: Board, lookahead: Lookahead, cores: int, now: float) -> None:
        self._board, self._lookahead, self._cores = board, lookahead, cores
        self._gil, self._began = gil_enabled(), now
        self._finished = dict.fromkeys(board.lanes, 0)
        self._was_running = dict.fromkeys(board.lanes, False)
        self._idle = dict.fromkeys(board.lanes, 0.0)
        self._cpu: dict[Lane, float] = {}
        self.step_needs_gil = True
        """Written by the consumer."""
        for lane in board.lanes:
            lane.tally = Tally(now, 0.0)
            self._apply(lane, now)

    def tune(self, tick: tuning.Tick) -> None:
        board, lookahead, now = self._board, self._lookahead, tick.now
        last = now - tick.seconds
        starved = board.hungry and board.waiting_since is not None and board.waiting_since <= last
        working = [lane for lane in board.lanes if lane.active and self._was_running[lane]]
        if self._gil:
            self._probe_gil(tick, working if starved else [])
        for lane in board.lanes:
            full = lane in working and lane.active >= lane.limit and _has_backlog(lane)
            stalled = starved and full and (lane.venue is Venue.LOOP or not tick.computes)
            idle = stalled and tick.quiet and lane.finished == self._finished[lane]
            self._idle[lane] = self._idle[lane] + tick.seconds if idle else 0.0
            if stalled:
                self._unstall(lane, now, self._idle[lane])
            self._judge(lane, tick)
            self._apply(lane, now)
            self._finished[lane], self._was_running[lane] = lane.finished, lane.active > 0
        board.meters.gil_bound = any(lane.tuned.gil.bound for lane in board.lanes)

        backlog = any(lane.peek() is not None for lane in board.lanes)
        room = len(board.window) < lookahead.depth()
        if starved and not backlog and not room and _has_idle_fetchers(board):
            lookahead.widen()
        else:
            lookahead.relax(tick.seconds)
        if board.hungry and not lookahead.exhausted and len(board.window) < lookahead.depth():
            board.deferred.append(board.ring)  # only the consumer may read the sampler

    def _probe_gil(self, tick: tuning.Tick, alone: list[Lane]) -> None:
        """Blame a late wake on the lane that used the CPU, or ran while the consumer waited."""
        lanes = [lane for lane in self._board.lanes if lane.venue is Venue.THREADS]
        used = {lane: (lane.cpu - self._cpu.get(lane, 0.0)) / tick.seconds for lane in lanes}
        self._cpu = {lane: lane.cpu for lane in lanes}
        suspects = [lane for lane in lanes if lane in alone or used[lane] > _MOSTLY]
        if suspects:
            lane = max(suspects, key=lambda lane: (lane.tuned.gil.bound, used[lane]))
            if lane.tuned.gil.bound or _may_hold_gil(lane):
                interval = sys.getswitchinterval()
                lane.tuned.gil.probe(tick.now, tick.gil_delay, tick.cores_used, interval)

    def _unstall(self, lane: Lane, now: float, idle: float) -> None:
        if lane.tuned.gil.bound:
            if idle >= _LONGEST_PREEMPTION:
                lane.tuned.gil.refute(now)
        elif lane.tuned.width is not None:
            lane.tuned.width.stall(idle)

    def _judge(self, lane: Lane, tick: tuning.Tick) -> None:
        tally, width, now = lane.tally, lane.tuned.width, tick.now
        assert tally is not None
        tally.process_cpu += tick.cores_used * tick.seconds
        seconds = now - tally.since
        if len(tally.jobs) + tally.retried < max(4, lane.limit) or seconds < _SHORTEST_WINDOW:
            return
        waited = self._board.waited(now)
        lane.tally = Tally(now, waited)
        samples = tally.samples or 1
        latency = tuning.typical_latency(tally.jobs or [(0.0, 1)]) + tally.collating / samples
        if lane.tuned.gil.bound:
            # Only a tally from running alone tells waiting for I/O from waiting for the GIL.
            if lane.limit == 1 and tally.cpu / samples < 0.5 * latency:
                lane.tuned.gil.refute(now)
        elif width is not None:
            full = tally.busy > _MOSTLY * lane.limit * seconds
            loading = lane.venue is Venue.LOOP and waited > _MOSTLY * (now - self._began)
            window = tuning.Window(
                seconds=seconds,
                latency=latency,
                cpu=tally.cpu / samples,
                cores_used=tally.cpu / seconds,
                pressed=full and waited - tally.waited > _NOTICEABLE_WAIT * seconds,
                retried=tally.retried / (tally.retried + tally.samples or 1),
                load=tally.process_cpu / seconds / self._cores if loading else 0.0,
            )
            width.observe(window)

    def _apply(self, lane: Lane, now: float) -> None:
        tuned = lane.tuned
        limit = 1 if tuned.gil.bound else tuned.width.limit if tuned.width else lane.full_limit
        if limit != lane.limit:
            lane.limit, lane.changed = limit, now
            lane.tally = Tally(now, self._board.waited(now))
        if tuned.width is not None and lane.chunk_seconds:
            lane.bundle = tuned.width.bundle
        harmful = tuned.gil.bound and self.step_needs_gil
        lane.gated = lane.exclusive or lane.venue is Venue.CONSUMER or harmful


def _may_hold_gil(lane: Lane) -> bool:
    """Threads that share the GIL use one core between them. Far less means that they wait."""
    width = lane.tuned.width
    if width is None or lane.limit < width.opening:
        return True
    if width.base is None:
        return lane.limit <= (width.cores or 1)  # any wider, and it has been seen to wait
    tally = lane.tally
    return bool(tally and tally.samples and tally.cpu / tally.samples > 0.5 * width.base)


def _has_idle_fetchers(board: Board) -> bool:
    fetching = {job.lane for job in board.running if job.step is not Step.READ}
    return bool(board.ledger.retries) or any(lane.active < lane.limit for lane in fetching)


def _has_backlog(lane: Lane) -> bool:
    return bool(lane.flying) or lane.peek() is not None  # a flight's waiting slots are not queued
