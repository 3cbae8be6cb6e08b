"""The thread that keeps time for a pass."""

import contextlib
import itertools
import math
from queue import Empty, SimpleQueue
from time import perf_counter, process_time

from aioloader._engine.board import Board
from aioloader._engine.deadlines import Deadlines
from aioloader._engine.lookahead import Lookahead
from aioloader._engine.tuner import Tuner
from aioloader._engine.tuning import Tick
from aioloader._options import Options
from aioloader._runners import host
from aioloader._runners.pool import Thread

_FIRST_TICK = 0.001
_STEADY_TICK = 0.025
_DORMANT_AFTER = 0.5
_CLOCKS = 4
"""How many workers' CPU clocks a short tick reads. No more than this run at the start."""


class Governor:
    def __init__(self, options: Options, board: Board, lookahead: Lookahead, cores: int) -> None:
        self._board = board
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._deadlines = Deadlines(options, board)
        self.tuner = Tuner(board, lookahead, cores, perf_counter())
        self.thread = Thread("governor", self._run)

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
            asleep, slept = perf_counter(), host.thread_sleeps()
            pause = max(0.0, min(tick, due - asleep))
            with contextlib.suppress(Empty):
                self._bell.get(timeout=pause)
            now, sleeps = perf_counter(), host.thread_sleeps() - slept
            with board:
                jobs = board.running if now - last < _STEADY_TICK else ()
                clocks = (job.hand.clock for job in itertools.islice(jobs, _CLOCKS) if job.hand)
                cpu_before, cpu = cpu, host.process_cpu(clocks)
                due = self._deadlines.meet(now)
                if now - last >= _FIRST_TICK:
                    seconds = now - last
                    cores_used = (cpu - cpu_before) / seconds
                    self.tuner.tune(Tick(now, seconds, seconds - pause, cores_used, sleeps))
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
