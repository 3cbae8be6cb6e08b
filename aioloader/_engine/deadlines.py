"""What comes due with time: retries, timeouts and hedges."""

import heapq
import math

from aioloader._engine import tuning
from aioloader._engine.board import Board
from aioloader._engine.work import Job, Outcome
from aioloader._options import Options

_HEDGE_GRAIN = 0.01
_MOST_COPIES = 2


class Deadlines:
    """Called by the governor, under the board's lock."""

    def __init__(self, options: Options, board: Board) -> None:
        self._options, self._board = options, board
        self._hedge_after, self._hedge_review = math.inf, 0.0

    def meet(self, now: float) -> float:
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
