"""Cuts batches straight out of a sharded source's blocks, where no stage holds samples back.

To pass each sample through the batcher costs about as much as to decode a row of Parquet.
"""

import itertools
from collections.abc import Iterator
from time import perf_counter

from aioloader._batching.by_count import CountBatcher
from aioloader._engine.protocols import Entry
from aioloader._engine.scheduler import Scheduler
from aioloader._engine.work import Block, Route
from aioloader._plan.held import Fetched, Origin, Start
from aioloader._sources.shards.sharded import ShardSource


class WholeBatches:
    """Stands before the batcher, which still gets short blocks and those with faults."""

    def __init__(
        self, source: ShardSource, batcher: CountBatcher, route: Route, scheduler: Scheduler
    ) -> None:
        self._source, self._batcher = source, batcher
        self._route, self._scheduler = route, scheduler
        self._numbers = itertools.count()

    def entries(self, block: Block) -> Iterator[tuple[int, Entry]]:
        """In place of the source's entries: the batches that `block` is cut into, if it can be."""
        if self._can_cut(block):
            return ((-1, batch) for batch in self._batches_in(block))
        return self._source.entries(block)

    def _can_cut(self, block: Block) -> bool:
        sound = not (block.faults or block.gone or block.error or block.mark.broken)
        whole = bool(block.indices) and not len(block.indices) % self._batcher.count
        first = not (self._batcher.snapshot() or self._source.restores(block))
        return sound and whole and first

    def _batches_in(self, block: Block) -> list[Block]:
        began, count, total = perf_counter(), self._batcher.count, len(block.indices)
        progress, fetched = self._source.taken(block), Fetched(block.positions, block.indices)
        later = [Origin(fetched, slot) for slot in range(count, total)]
        values, block.values = block.values, []
        batches = [
            Block(
                next(self._numbers),
                self._route,
                block.indices[at : at + count],
                block.positions[at : at + count],
                (Start(progress, later, at), ()),
                values=values[at : at + count],
                size=block.size * count / total,
            )
            for at in range(0, total, count)
        ]
        meters, now = self._scheduler.meters, perf_counter()
        with self._scheduler.lock:
            meters.note_job(("batch",), (), total, now - began, 1)
            meters.note_span(("batch",), (), "batch", began, now, [])
        return batches
