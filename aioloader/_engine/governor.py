"""The thread that keeps time for a pass: retries, timeouts, hedges and tuning."""

import contextlib
import heapq
import itertools
import math
import sys
from queue import Empty, SimpleQueue
from time import perf_counter, process_time

from aioloader._engine import tuning
from aioloader._engine.board import Board
from aioloader._engine.lookahead import Lookahead
from aioloader._engine.work import Job, Lane, Outcome, Step, Tally, Venue
from aioloader._options import Options
from aioloader._stats.report import gil_enabled
from aioloader._workers import host
from aioloader._workers.threads import Thread

_FIRST_TICK = 0.001
_STEADY_TICK = 0.025
_SHORTEST_WINDOW = 0.03
_HEDGE_GRAIN = 0.01
_MOST_COPIES = 2
_DORMANT_AFTER = 0.5


class Governor:
    def __init__(self, options: Options, board: Board, lookahead: Lookahead) -> None:
        self._options, self._board, self._lookahead = options, board, lookahead
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._gil = gil_enabled()
        self._finished = dict.fromkeys(board.lanes, 0)
        self._was_running = dict.fromkeys(board.lanes, False)
        self._idle = dict.fromkeys(board.lanes, 0.0)
        self._cpu: dict[Lane, float] = {}
        self._hedge_after, self._hedge_review = math.inf, 0.0
        self.step_needs_gil = True
        """Written by the consumer."""
        self.thread = Thread("governor", self._run)
        now = perf_counter()
        for lane in board.lanes:
            lane.tally = Tally(now, 0.0)
            self._apply(lane, now)

    def wake(self) -> None:
        self._bell.put(None)

    def _run(self) -> None:
        try:
            self._keep_time()
        except BaseException as error:
            self._board.fail(error)

    def _keep_time(self) -> None:
        board = self._board
        tick, due = _FIRST_TICK, math.inf
        last = active = perf_counter()
        cpu = process_time()
        while not board.stopped:
            asleep = perf_counter()
            pause = max(0.0, min(tick, due - asleep))
            with contextlib.suppress(Empty):
                self._bell.get(timeout=pause)
            now = perf_counter()
            with board:
                jobs = board.running if now - last < _STEADY_TICK else ()
                clocks = (job.hand.clock for job in itertools.islice(jobs, 4) if job.hand)
                cpu_before, cpu = cpu, host.process_cpu(clocks)
                due = self._meet_deadlines(now)
                if now - last >= _FIRST_TICK:
                    delay = now - last - pause
                    self._tune(now, last, delay, (cpu - cpu_before) / (now - last))
                if board.running or board.ledger.retries or board.waiting_since is not None:
                    active = now
                dormant = now - active > _DORMANT_AFTER
                if dormant:
                    board.rouse = self.wake
            tick = min(tick * 1.4, _STEADY_TICK)
            if dormant and not board.stopped:
                self._bell.get()
                active, cpu = perf_counter(), process_time()
            last = max(now, active)
        with board:
            pass  # leaving it discards the batches of a stopped pass

    def _meet_deadlines(self, now: float) -> float:
        """Do what has come due, and return when the next thing will."""
        board, options, retries = self._board, self._options, self._board.ledger.retries
        due = math.inf
        if options.hedge and now >= self._hedge_review:
            self._hedge_after = tuning.hedge_after(board.meters.stages["fetch"].recent)
            self._hedge_review = now + (0.1 if self._hedge_after < math.inf else 0.0)
        if options.guarded:
            for job in sorted(board.running, key=lambda job: job.began):
                if job.step.stage == "fetch" and not job.void:
                    due = min(due, self._guard(job, now))
        while retries and retries[0][0] <= now:
            job = heapq.heappop(retries)[2]
            job.lane.put(job, urgent=True)
        return min(due, retries[0][0] if retries else math.inf)

    def _guard(self, job: Job, now: float) -> float:
        board, limit = self._board, self._options.sample_timeout or math.inf
        if now >= job.began + limit:
            error = TimeoutError(f"a fetch took longer than sample_timeout={limit} seconds")
            if job.hand is not None:
                error.add_note(f"It was stuck at:\n{job.hand.stack()}")
            twin = job.twin
            board.give_up(job, stuck=True)
            job.twin = twin
            board.finish(job, Outcome((), error, ended=now))
            return math.inf
        return min(job.began + limit, self._hedge(job, now) if self._options.hedge else math.inf)

    def _hedge(self, job: Job, now: float) -> float:
        """Start a copy of a slow `job`, or a new copy in place of one that is slow as well."""
        board, copy = self._board, job.twin
        if job.is_copy or job.copies >= _MOST_COPIES or (copy is not None and copy.hand is None):
            return math.inf
        samples = len(job.slots) or 1
        slow_at = (copy or job).began + self._hedge_after * samples * (1 + job.copies)
        if now < slow_at:
            return max(slow_at, now + _HEDGE_GRAIN)
        if tuning.may_hedge(board.meters.hedges, board.meters.stages["fetch"].count // samples):
            if copy is not None:
                board.give_up(copy, stuck=False)
            job.twin = Job(
                job.batch, job.step, job.slots, job.lane, job.attempt, twin=job, is_copy=True
            )
            job.copies += 1
            job.lane.put(job.twin, urgent=True)
            board.meters.hedges += 1
        return math.inf

    def _tune(self, now: float, last: float, delay: float, cores_used: float) -> None:
        board, lookahead = self._board, self._lookahead
        starved = board.hungry and board.waiting_since is not None and board.waiting_since <= last
        working = [lane for lane in board.lanes if lane.active and self._was_running[lane]]
        if self._gil:
            self._probe_gil(now, now - last, delay, cores_used, working if starved else [])
        for lane in board.lanes:
            full = lane in working and lane.active >= lane.limit and _has_backlog(lane)
            # Threads that use a whole core may be computing, and more would only queue.
            stalled = starved and full and (lane.venue is Venue.LOOP or cores_used < 0.85)
            # After a late wake, low CPU use may only mean that the process was not scheduled.
            quiet = cores_used < 0.4 and delay < (now - last) / 2
            idle = stalled and quiet and lane.finished == self._finished[lane]
            self._idle[lane] = self._idle[lane] + now - last if idle else 0.0
            if stalled:
                self._unstall(lane, now, self._idle[lane])
            self._judge(lane, now)
            self._apply(lane, now)
            self._finished[lane], self._was_running[lane] = lane.finished, lane.active > 0
        board.meters.gil_bound = any(lane.tuned.gil.bound for lane in board.lanes)

        backlog = any(lane.peek() is not None for lane in board.lanes)
        room = len(board.window) < lookahead.depth()
        if starved and not backlog and not room and _has_idle_fetchers(board):
            lookahead.widen()
        else:
            lookahead.relax(now - last)
        if board.hungry and not lookahead.exhausted and len(board.window) < lookahead.depth():
            board.deferred.append(board.ring)  # only the consumer may read the sampler

    def _probe_gil(
        self, now: float, seconds: float, delay: float, cores_used: float, alone: list[Lane]
    ) -> None:
        """Blame a late wake on the lane that used the CPU, or ran while the consumer waited."""
        lanes = [lane for lane in self._board.lanes if lane.venue is Venue.THREADS]
        used = {lane: (lane.cpu - self._cpu.get(lane, 0.0)) / seconds for lane in lanes}
        self._cpu = {lane: lane.cpu for lane in lanes}
        suspects = [lane for lane in lanes if lane in alone or used[lane] > 0.6]
        if suspects:
            lane = max(suspects, key=lambda lane: (lane.tuned.gil.bound, used[lane]))
            if lane.tuned.gil.bound or _may_hold_gil(lane):
                lane.tuned.gil.probe(now, delay, cores_used, sys.getswitchinterval())

    def _unstall(self, lane: Lane, now: float, idle: float) -> None:
        if lane.tuned.gil.bound:
            if idle >= _STEADY_TICK / 2:  # a shorter gap may be the scheduler's doing
                lane.tuned.gil.refute(now)
        elif lane.tuned.width is not None:
            lane.tuned.width.stall(idle)

    def _judge(self, lane: Lane, now: float) -> None:
        tally, width = lane.tally, lane.tuned.width
        assert tally is not None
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
            full = tally.busy > 0.6 * lane.limit * seconds
            window = tuning.Window(
                seconds=seconds,
                latency=latency,
                cpu=tally.cpu / samples,
                cores_used=tally.cpu / seconds,
                pressed=full and waited - tally.waited > 0.02 * seconds,
                retried=tally.retried / (tally.retried + tally.samples or 1),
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
