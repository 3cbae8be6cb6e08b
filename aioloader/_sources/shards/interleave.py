"""Puts one rank's records of a sharded dataset in order: by lane within a part, then by weight.

The order depends on the progress alone, so reading can begin at any point of it.
"""

import contextlib
import heapq
import itertools
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from aioloader._plan.permutation import mix
from aioloader._plan.pieces import Address, PartProgress, Piece, ShardProgress
from aioloader._sources.shards.parts import Broken, Changed, Part, Record
from aioloader._util.seeds import derive

Sample = tuple[int, Address, Any]
"""Its position, which keys its draws, where it is, and its value."""

_DRAWN_TOGETHER = 1024
_BARREN_ROUNDS_A_RANK = 32
_REOPENED_AHEAD = 64


class Share(NamedTuple):
    rank: int
    world: int
    endless: bool
    exhaustive: bool = False
    """When one part runs out, the others go on."""


class _Lane:
    def __init__(self, part: Part, number: int, piece: Piece, only: list[Address] | None) -> None:
        self._piece, self._reading, self._part = piece, part.open(piece, only), number
        self.records = self._reading.records()
        self.number, self.offset = piece.number, piece.offset
        self._first = derive("record", number, piece.round, piece.file) >> 1

    def take(self, number: int, start: int, end: int, value: Any) -> Sample:
        piece, reading, self.number, self.offset = self._piece, self._reading, number + 1, end
        at = self._part, piece.round, piece.file, reading.stamp, number, start, end, reading.name
        return self._first + number, tuple.__new__(Address, at), value

    def failure(self, error: Exception) -> Record:
        return (
            self.number,
            self.offset,
            self.offset,
            Broken(error, self._reading.is_at_fault(error)),
        )

    def check(self) -> None:
        if self._piece.stamp is None:
            return
        try:
            self._reading.check()
        except Changed:
            raise
        except Exception:
            return  # reading it raises this again, in its place

    def rest(self) -> Piece:
        if self.number == self._piece.number:
            return self._piece
        return self._piece._replace(
            number=self.number, offset=self.offset, stamp=self._reading.stamp
        )

    def close(self) -> None:
        self.records.close()
        self._reading.close()


class _PartReader:
    def __init__(
        self, part: Part, number: int, files: int, start: ShardProgress, share: Share
    ) -> None:
        self._part, self._number, self._files = part, number, files
        self._start, self._share = start, share
        self._round, self._given, self._begun, self._resumed, self.taken = start.parts[number]
        self._queue = start.queue(number, files, share.rank, share.world)
        self._lanes: list[_Lane] = []
        self._upcoming: deque[_Lane] = deque()
        self.round_size: int | None = None
        self.rounds = 0
        """How many it has ended."""

    def progress(self) -> PartProgress:
        lanes = self._resumed or tuple(lane.rest() for lane in self._lanes)
        return PartProgress(self._round, self._given, self._begun, lanes, self.taken)

    def open(self) -> None:
        self._lanes += [_Lane(self._part, self._number, piece, None) for piece in self._resumed]
        self._resumed = ()
        while len(self._lanes) < self._part.lanes and (lane := self._next_lane()):
            self._lanes.append(lane)
        self._open_ahead(self._part.ahead)

    def check(self) -> None:
        for lane in (*self._lanes, *self._upcoming):
            lane.check()

    def _open_ahead(self, count: int) -> None:
        for piece in self._queue[self._begun + len(self._upcoming) : self._begun + count]:
            self._upcoming.append(_Lane(self._part, self._number, piece, None))

    def _next_lane(self) -> _Lane | None:
        self._open_ahead(self._part.ahead + 1)
        if not self._upcoming:
            return None
        self._begun += 1
        return self._upcoming.popleft()

    def _retire(self, place: int) -> None:
        self._lanes[place].close()
        self._lanes[place : place + 1] = filter(None, [self._next_lane()])

    def samples(self) -> Iterator[Sample | None]:
        """`None` comes before a broken one, while that does not yet count as taken."""
        share, barren = self._share, 0
        whole = self._given is None and not self.taken
        while True:
            good = yield from self._one_round()
            if not share.endless:
                return
            self.round_size = max(good, self.round_size or 0)
            barren, whole = 0 if good else barren + whole, True
            if barren > _BARREN_ROUNDS_A_RANK * (share.world - 1):
                raise RuntimeError(
                    f"steps= needs another round of the data, and part {self._number} of it has "
                    "no sample that can be read"
                )
            self._round, self._given, self._begun = self._round + 1, None, 0
            self.rounds += 1
            self._queue = self._start.share(self._number, self._files, self._round, *share[:2])
            self.open()

    def _one_round(self) -> Any:
        lanes, good, draws = self._lanes, 0, list[int]()
        key = derive(self._start.seed, "lanes", self._number, self._share.rank)
        while lanes:
            if not draws:
                counts = np.arange(self.taken, self.taken + _DRAWN_TOGETHER, dtype=np.uint64)
                draws = mix(counts, key)[::-1].tolist()
            lane, failed = lanes[place := draws[-1] % len(lanes)], False
            try:
                record = next(lane.records, None)
            except Changed:
                raise
            except Exception as error:
                record, failed = lane.failure(error), True
            if record is None:
                self._retire(place)
                continue
            if type(record[3]) is Broken:
                yield None
            else:
                good += 1
            sample = lane.take(*record)
            self.taken += 1
            del draws[-1], record, lane
            if failed:
                self._retire(place)
            yield sample
        return good

    def close(self) -> None:
        for lane in (*self._lanes, *self._upcoming):
            lane.close()


class Interleaver:
    """Used by one thread at a time."""

    def __init__(
        self,
        parts: Sequence[Part],
        weights: Sequence[float],
        files: Sequence[int],
        start: ShardProgress,
        share: Share,
    ) -> None:
        self._parts, self._weights, self._start, self._share = parts, weights, start, share
        self._readers = [_PartReader(p, n, files[n], start, share) for n, p in enumerate(parts)]

    def progress(self) -> ShardProgress:
        """After the samples that have been yielded."""
        return self._start._replace(parts=tuple(reader.progress() for reader in self._readers))

    @property
    def rounds(self) -> int:
        return sum([reader.rounds for reader in self._readers])

    @property
    def round_size(self) -> int | None:
        """How many samples it takes for every part to come round, once each has."""
        sizes = [reader.round_size for reader in self._readers]
        if not all(sizes):
            return None
        pairs = zip(filter(None, sizes), self._weights, strict=True)
        return int(max(size / weight for size, weight in pairs) * sum(self._weights))

    def samples(self) -> Iterator[Sample | None]:
        """`None` comes before a broken one, while that does not yet count as taken."""
        for reader in self._readers:
            reader.open()
        for reader in self._readers:
            reader.check()
        return self._readers[0].samples() if len(self._readers) == 1 else self._mixed()

    def _mixed(self) -> Iterator[Sample | None]:
        """Each part's samples are spaced evenly in time, and the earliest comes next."""
        streams = [reader.samples() for reader in self._readers]

        def due(number: int) -> tuple[float, int]:
            return (self._readers[number].taken + 0.5) / self._weights[number], number

        heap = sorted(map(due, range(len(streams))))
        while heap:
            if (sample := next(streams[number := heap[0][1]], False)) is not False:
                heapq.heapreplace(heap, due(number))
                yield sample  # type: ignore[misc]
            elif self._share.exhaustive:
                heapq.heappop(heap)
            else:
                return self._check_not_empty(number)

    def _check_not_empty(self, part: int) -> None:
        progress = self._readers[part].progress()
        if self._share.world == 1 and progress.queue is None and not progress.taken:
            raise ValueError(
                f"part {part} of the Mix has no samples, which would end the pass at once. Leave "
                "it out, or give it a weight of 0"
            )

    def reopen(self, addresses: Sequence[Address]) -> Iterator[Sample]:
        """Begin to fetch samples that were taken before a checkpoint. They come in any order."""
        by_file = defaultdict[tuple[Any, ...], list[Address]](list)
        for address in sorted(addresses, key=lambda address: (*address[:3], address.number)):
            by_file[address[:4]].append(address)
        lanes = (
            (_Lane(self._parts[part], part, Piece(round, file, stamp=stamp), only), len(only))
            for (part, round, file, stamp), only in by_file.items()
        )
        return _read_again(deque(itertools.islice(lanes, _REOPENED_AHEAD)), lanes)

    def close(self) -> None:
        for reader in self._readers:
            reader.close()


def _read_again(
    opened: deque[tuple[_Lane, int]], more: Iterator[tuple[_Lane, int]]
) -> Iterator[Sample]:
    while opened:
        lane, count = opened.popleft()
        with contextlib.closing(lane):
            samples = [lane.take(*record) for record in lane.records]
        opened.extend(itertools.islice(more, 1))
        if len(samples) < count or any(type(sample[2]) is Broken for sample in samples):
            raise Changed(
                "cannot resume: samples that the stages held did not come again. A read= function, "
                "or a stream in a Mix, must give the same items each time"
            )
        yield from samples
