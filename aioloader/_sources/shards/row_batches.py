"""Reads a part whose samples are batches of rows, filled across its files and rounds."""

import contextlib
import itertools
from collections import defaultdict, deque
from collections.abc import Generator, Iterator, Sequence
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from aioloader._plan.pieces import Address, PartProgress, Piece, Rows, Stretch
from aioloader._sources.shards.lanes import REOPENED_AHEAD, Lane, PartReader, Sample, measured
from aioloader._sources.shards.parts import Broken, Changed
from aioloader._util.seeds import derive


class Chunk(Protocol):
    """The value of such a part's record: the rows of one file from `first` up to `stop`."""

    @property
    def first(self) -> int: ...

    @property
    def stop(self) -> int: ...

    def cut(self, start: int, stop: int) -> Self: ...

    def copied(self) -> Self:
        """The same rows, which keep no others alive."""

    @classmethod
    def joined(cls, chunks: Sequence[Self], order: NDArray[np.int64] | None) -> Any:
        """The sample that has the rows of `chunks`, in `order` if that is given."""


class _RowLane(Lane):
    _chunk: Chunk | None = None

    def rows(self, start: int, most: int) -> tuple[Stretch, Chunk] | None:
        """Take up to `most` of its rows from number `start` on. Return `None` at the end."""
        while self._chunk is None or self._chunk.stop <= start:
            self._chunk = None
            if (record := next(self.records, None)) is None:
                return None
            self._chunk = record[3]
        start, reading = max(self._chunk.first, start), self._reading
        self.number = stop = min(start + most, self._chunk.stop)
        stretch = Stretch(self.round, self._piece.file, reading.stamp, start, stop, reading.name)
        return stretch, self._chunk.cut(start, stop)


class RowBatchReader(PartReader):
    """Each batch takes equally many rows from each open file.

    While a batch is being filled, `progress` stays at its start, so no checkpoint has half of one.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._stretches: list[Stretch] = []
        self._chunks: list[Chunk] = []
        self._wanted = self._part.batch
        self._at_start: PartProgress | None = None

    def progress(self) -> PartProgress:
        return self._at_start or super().progress()

    def lane(self, piece: Piece, only: list[Address] | None = None) -> _RowLane:
        return _RowLane(self._part, self._number, self._key, piece, only)

    def _one_round(self) -> Generator[Sample | None, None, bool]:
        lanes, wanted, taken = self._lanes, self._wanted, self.taken
        while lanes:
            self._at_start = self.progress()
            turn = derive(self._start.seed, "lanes", self._key, self._share.rank, self.taken)
            counts = [
                (self._wanted + (turn + n) % len(lanes)) // len(lanes) for n in range(len(lanes))
            ]
            for lane, count in zip(lanes.copy(), counts, strict=True):
                yield from self._fill(lane, count)
            if not self._wanted:
                yield from self._batch()
        if self._chunks and not self._share.endless:
            yield from self._batch()
        if not self._chunks:
            self._at_start = None
        return self.taken == taken and self._wanted < wanted

    def _fill(self, lane: Any, count: int) -> Iterator[Sample | None]:
        """Add `count` rows of `lane` to the batch, or as many as it has."""
        left, failure = self._wanted - count, None
        try:
            while self._wanted > left and (rows := lane.rows(lane.number, self._wanted - left)):
                self._add(*rows)
        except Changed:
            raise
        except Exception as error:
            failure = lane.take(lane.failure(error))
        if failure is not None:
            yield None
        if self._wanted > left:
            self._retire(self._lanes.index(lane))
        if failure is not None:
            yield failure

    def _add(self, stretch: Stretch, chunk: Chunk) -> None:
        self._wanted -= stretch.stop - stretch.start
        self._chunks.append(chunk)
        last = self._stretches[-1] if self._stretches else None
        if last and (last.round, last.file, last.stop) == (*stretch[:2], stretch.start):
            stretch = self._stretches.pop()._replace(stop=stretch.stop)
        self._stretches.append(stretch)

    def _batch(self) -> Iterator[Sample | None]:
        stretches, chunks = tuple(self._stretches), self._chunks
        self._stretches, self._chunks, self._wanted = [], [], self._part.batch
        first, position = stretches[0], self._position(stretches[0])
        rows = Rows(stretches, derive(self._start.seed, position) if self._start.shuffled else None)
        record, size = (0, 0, 0, _sample_of(chunks, rows)), 1.0
        del chunks
        if self._size is not None:
            record, size = measured(record, self._size)
        round, opens_round = first.round, False
        if type(record[3]) is Broken:
            yield None
        else:
            self._samples += 1
            self._total_size += size
            if (last := max(stretch.round for stretch in stretches)) >= self._rounds_begun:
                round, opens_round, self._rounds_begun = self._rounds_begun, True, last + 1
        self.taken += 1
        self.used += size
        self._at_start = None
        place = self._number, round, first.file, first.stamp, first.start, 0, 0
        yield position, Address(*place, first.name, size, opens_round, rows), record[3]

    def _position(self, first: Stretch) -> int:
        return (derive("record", self._key, first.round, first.file) >> 1) + first.start

    def reopen(self, addresses: Sequence[Address]) -> Iterator[Sample]:
        """Read batches again that were taken before a checkpoint. Each file is read once."""
        batches = [(address, address.rows) for address in addresses if address.rows]
        by_file = defaultdict[Piece, list[Stretch]](list)
        for stretch in sorted(stretch for _, rows in batches for stretch in rows.stretches):
            by_file[Piece(stretch.round, stretch.file, stamp=stretch.stamp)].append(stretch)
        lanes = (
            (self.lane(piece, [self._row(some[0].start), self._row(some[-1].stop - 1)]), some)
            for piece, some in by_file.items()
        )
        opened = deque(itertools.islice(lanes, REOPENED_AHEAD))
        found: dict[Stretch, tuple[str, list[Chunk]]] = {}
        while opened:
            lane, some = opened.popleft()
            with contextlib.closing(lane):
                found |= {stretch: _read_again(lane, stretch) for stretch in some}
            opened.extend(itertools.islice(lanes, 1))
        for address, rows in batches:
            named = tuple(each._replace(name=found[each][0]) for each in rows.stretches)
            value = _sample_of([c for each in rows.stretches for c in found.pop(each)[1]], rows)
            if type(value) is Broken:
                raise value.take_error()
            address = address._replace(name=named[0].name, rows=rows._replace(stretches=named))
            yield self._position(named[0]), address, value

    def _row(self, number: int) -> Address:
        return Address(self._number, 0, 0, None, number, 0, 0)


def _sample_of(chunks: Sequence[Chunk], rows: Rows) -> Any:
    try:
        return type(chunks[0]).joined(chunks, rows.order())
    except ValueError as error:
        return Broken(error, skippable=False)


def _read_again(lane: _RowLane, stretch: Stretch) -> tuple[str, list[Chunk]]:
    """The file's name and the rows of `stretch`, which lies after what `lane` has given."""
    name, chunks, at = "", [], stretch.start
    while at < stretch.stop:
        if (rows := lane.rows(at, stretch.stop - at)) is None:
            raise Changed("cannot resume: rows that the stages held are no longer in their file")
        name, at = rows[0].name, rows[0].stop
        chunks.append(rows[1].copied())
    return name, chunks
