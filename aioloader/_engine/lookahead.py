"""The blocks of one segment that are under way or waiting, and how many there may be."""

import math
from collections import deque
from collections.abc import Sequence

from aioloader._engine.admission import RunsOn
from aioloader._engine.queue import StageQueue
from aioloader._engine.work import Block

_UNKNOWN_SAMPLE_BYTES = 4 << 20
_WIDE = 16
_LARGEST_BLOCK = 128
_BLOCK_SECONDS = 0.1
_MOST_EXTRA_SAMPLES = 8192


class Lookahead:
    """The scheduler's lock guards it, except that the consumer may ask for its `depth`."""

    def __init__(
        self,
        queues: Sequence[StageQueue],
        block_size: int,
        most_bytes: float,
        *,
        blocks: int | None = None,
        factor: int | None = None,
        least: int = 1,
        in_order: bool = True,
    ) -> None:
        """The depth is `blocks`, or `factor` for each thread, or what keeps `queues` busy."""
        self.queues, self.blocks = queues, deque[Block]()
        self.block_size, self._most_bytes = block_size, most_bytes
        self._fixed, self._factor, self._least, self._in_order = blocks, factor, least, in_order
        self.sample_bytes: float | None = None
        self.exhausted = False
        self._extra = 0.0
        """Samples added so that a slow one at the front does not idle the rest."""
        self._seconds = 0.0
        self._used = self._samples = 0
        self._burst = 0.0
        """How many blocks a batch has lately needed."""

    def depth(self) -> int:
        if self._fixed is not None:
            wanted = self._fixed
        elif self._factor is not None:
            threads = (queue.limit for queue in self.queues if queue.runs_on is RunsOn.THREADS)
            wanted = self._factor * max(2, *threads, 0)
        else:
            samples = sum([self._needs(queue) for queue in self.queues])
            wanted = 1 + math.ceil((samples + self._extra) / self.block_size)
        block_bytes = (self.sample_bytes or _UNKNOWN_SAMPLE_BYTES) * self.block_size
        return max(self._least, min(wanted + int(self._burst), int(self._most_bytes / block_bytes)))

    def _needs(self, queue: StageQueue) -> int:
        """Samples that keep `queue` busy. A block of waits takes as long as its slowest."""
        if queue.whole:
            return 2 * queue.limit * self.block_size
        if queue.runs_on is RunsOn.LOOP or (queue.limit >= _WIDE and queue.chunk == 1):
            return (2 + queue.bundle) * queue.limit
        return 2 * queue.limit * min(queue.chunk, self.block_size)

    def roomy_block(self) -> int:
        """How many samples a block may have, where it is no batch. Each block has a fixed cost."""
        if not self._samples:
            return 1
        sample_bytes = max(8 * (self.sample_bytes or 0), _UNKNOWN_SAMPLE_BYTES)
        quick = _BLOCK_SECONDS * self._samples / max(self._seconds, 1e-9)
        return int(min(_LARGEST_BLOCK, quick, self._most_bytes / sample_bytes))

    @property
    def has_room(self) -> bool:
        return not self.exhausted and len(self.blocks) < self.depth()

    def widen(self) -> None:
        more = max(self.block_size, len(self.blocks) * self.block_size / 2)
        self._extra = min(self._extra + more, _MOST_EXTRA_SAMPLES)

    def relax(self, seconds: float) -> None:
        self._extra *= 0.5 ** (seconds / 10)

    def note_size(self, sample_bytes: float, final: bool) -> None:
        """Until a sample has been through the `final` step, a small one says nothing."""
        small = sample_bytes < min(_UNKNOWN_SAMPLE_BYTES, self._most_bytes)
        if self.sample_bytes is None and small and not final:
            return
        self.sample_bytes = max(sample_bytes, 0.95 * (self.sample_bytes or 0))

    def note_batch(self, first: bool) -> None:
        """A batch was delivered. The first also filled the windows, so it is no guide."""
        used, self._used = 0 if first else self._used - 1, 0
        most = _MOST_EXTRA_SAMPLES / self.block_size
        self._burst = min(max(used, 0.99 * self._burst), most)

    def add(self, block: Block, resize: bool) -> None:
        self.blocks.append(block)
        if resize:
            self.block_size = len(block.indices) or 1

    def remove(self, block: Block) -> None:
        self.blocks.remove(block)
        self._used, self._samples = self._used + 1, self._samples + len(block.indices)
        self._seconds += block.seconds

    def end(self) -> None:
        self.exhausted = True

    def next_block(self) -> Block | None:
        """The block that the consumer may take now. A reader's blocks keep their order."""
        held: set[int | None] = set()
        for block in self.blocks:
            if (block.ready or block.streaming) and block.reader not in held:
                return block
            if self._in_order:
                break
            if block.reader is not None:
                held.add(block.reader)
        return None

    def would_overtake(self, block: Block, at: int) -> bool:
        """Whether a sample that must be delivered before `block`'s has yet to pass step `at`."""
        if not self._in_order or block.released:
            return False
        for earlier in self.blocks:
            if earlier is block:
                break
            if not earlier.ready and (at == len(earlier.steps) or earlier.has_before(at + 1)):
                return True
        return block.error is None and block.has_before(at)

    def bring_forward(self, block: Block) -> None:
        if self.blocks[0] is not block:
            self.blocks.remove(block)
            self.blocks.appendleft(block)

    def clear(self) -> None:
        while self.blocks:
            self.blocks.pop().discard()
