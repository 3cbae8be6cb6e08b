"""Puts one rank's records of a sharded dataset in order: each part's in turn, by weight.

The order depends on the progress alone, so reading can begin at any point of it.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from aioloader._plan.pieces import Address, ShardProgress
from aioloader._sources.shards.lanes import PartReader, Sample, Share, Size, WeightedPart
from aioloader._sources.shards.row_batches import RowBatchReader


class Interleaver:
    """Reads all the parts of a sharded dataset. One thread at a time may use it."""

    def __init__(
        self, parts: Sequence[WeightedPart], size: Size | None, start: ShardProgress, share: Share
    ) -> None:
        self._start, self._share, self._by_size = start, share, size is not None
        self._readers = [
            (RowBatchReader if p.part.batch else PartReader)(p, n, size, start, share)
            for n, p in enumerate(parts)
        ]
        self._active = [reader for reader in self._readers if reader.weight]

    def progress(self) -> ShardProgress:
        """The progress after the samples that have been yielded."""
        return self._start._replace(parts=tuple(reader.progress() for reader in self._readers))

    @property
    def rounds(self) -> int:
        return sum([reader.rounds for reader in self._readers])

    @property
    def round_size(self) -> int | None:
        """How many samples it takes for every part to come round, once each has."""
        readers = self._active
        if not all(reader.round_size for reader in readers):
            return None
        shares = [reader.taken if self._by_size else reader.weight for reader in readers]
        pairs = zip(readers, shares, strict=True)
        return int(max((reader.round_size or 0) / share for reader, share in pairs) * sum(shares))

    def samples(self) -> Iterator[Sample | None]:
        """`None` comes before a broken sample, while that does not yet count as taken."""
        for reader in self._active:
            reader.open()
        for reader in self._active:
            reader.check()
        return self._active[0].samples() if len(self._active) == 1 else self._mixed()

    def _mixed(self) -> Iterator[Sample | None]:
        """The part that is furthest behind its weight gives the next sample."""
        readers = self._active
        streams = [reader.samples() for reader in readers]

        def due(number: int) -> tuple[float, int]:
            return (readers[number].used + 0.5) / readers[number].weight, number

        heap = sorted(map(due, range(len(streams))))
        while heap:
            if (sample := next(streams[number := heap[0][1]], False)) is not False:
                heapq.heapreplace(heap, due(number))
                yield sample  # type: ignore[misc]
            elif self._share.exhaustive:
                heapq.heappop(heap)
            else:
                return self._check_not_empty(readers[number])

    def _check_not_empty(self, reader: PartReader) -> None:
        if self._share.world == 1 and reader.progress().queue is None and not reader.taken:
            raise ValueError(
                f"part {reader.label} of the Mix has no samples, which would end the pass at once. "
                "Leave it out, or give it a weight of 0"
            )

    def reopen(self, addresses: Sequence[Address]) -> Iterator[Sample]:
        """Begin to fetch samples that were taken before a checkpoint. They come in any order."""
        by_part = defaultdict[int, list[Address]](list)
        for address in addresses:
            by_part[address.part].append(address)
        return itertools.chain(*[self._readers[n].reopen(by_part[n]) for n in sorted(by_part)])

    def close(self) -> None:
        for reader in self._readers:
            reader.close()
