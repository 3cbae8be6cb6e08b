"""How many batches may be under way or waiting."""

import math

from aioloader._engine.board import Board
from aioloader._engine.work import Lane, Venue
from aioloader._options import Options

_UNKNOWN_SAMPLE_BYTES = 4 << 20
_WIDE = 16
_MOST_EXTRA_SAMPLES = 8192


class Lookahead:
    def __init__(self, options: Options, board: Board, sync: bool, batch_size: int) -> None:
        self._options, self._board = options, board
        self.batch_size = batch_size
        self.extra = 0.0
        """Samples added so that a slow one at the front does not idle the rest."""
        self.exhausted = False
        self.on_demand = sync and options.num_workers == 0
        workers = options.num_workers
        self._factor = options.prefetch_factor or (2 if sync and workers else None)

    def depth(self) -> int:
        options, board = self._options, self._board
        if self.on_demand:
            return 1
        if self._factor is None:
            samples = sum([self._needs(lane) for lane in board.lanes if not lane.unused])
            wanted = 1 + math.ceil((samples + self.extra) / self.batch_size)
        else:
            workers = options.num_workers or max(
                2, *(lane.limit for lane in board.lanes if lane.venue is Venue.THREADS), 0
            )
            wanted = self._factor * workers
        batch_bytes = (board.sample_bytes or _UNKNOWN_SAMPLE_BYTES) * self.batch_size
        return max(1, min(wanted, int(options.max_buffer_bytes / batch_bytes)))

    def widen(self) -> None:
        if self._factor is None:
            more = max(self.batch_size, len(self._board.window) * self.batch_size / 2)
            self.extra = min(self.extra + more, _MOST_EXTRA_SAMPLES)

    def relax(self, seconds: float) -> None:
        self.extra *= 0.5 ** (seconds / 10)

    def _needs(self, lane: Lane) -> int:
        """Samples that keep `lane` busy. A batch of waits takes as long as its slowest."""
        if lane.whole:
            return 2 * lane.limit * self.batch_size
        if lane.venue is Venue.LOOP or (lane.limit >= _WIDE and lane.chunk == 1):
            return max(4, 2 * lane.bundle) * lane.limit
        return 2 * lane.limit * min(lane.chunk, self.batch_size)
