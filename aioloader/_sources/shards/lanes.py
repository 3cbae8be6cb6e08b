"""Reads one rank's share of one part of a sharded dataset. Each open piece is a lane."""

import contextlib
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from aioloader._plan.permutation import mix
from aioloader._plan.pieces import Address, PartProgress, Piece, ShardProgress, Tally
from aioloader._sources.shards.parts import Broken, Changed, Part, Record
from aioloader._util.seeds import derive

Sample = tuple[int, Address, Any]
"""A sample's position, which keys its draws, its address and its value."""
Size = Callable[[Any], Any]

_DRAWN_TOGETHER = 1024
_BARREN_ROUNDS_A_RANK = 32
REOPENED_AHEAD = 64


class Share(NamedTuple):
    rank: int
    world: int
    endless: bool
    exhaustive: bool = False
    """When one part runs out, the others go on."""


class WeightedPart(NamedTuple):
    part: Part
    label: str
    """What messages call it."""
    files: int
    weight: float


class Lane:
    """One open piece. `key` is what seeds its part."""

    def __init__(
        self, part: Part, number: int, key: int, piece: Piece, only: list[Address] | None = None
    ) -> None:
        self._piece, self._reading, self._part = piece, part.open(piece, only), number
        self.records = self._reading.records()
        self.number, self.offset, self.round = piece.number, piece.offset, piece.round
        self._first = derive("record", key, piece.round, piece.file) >> 1

    def take(self, record: Record, size: float = 1, opens_round: bool = False) -> Sample:
        number, start, end, value = record
        reading, self.number, self.offset = self._reading, number + 1, end
        place = self._part, self.round, self._piece.file, reading.stamp, number, start, end
        address = tuple.__new__(Address, (*place, reading.name, size, opens_round, None))
        return self._first + number, address, value

    def failure(self, error: Exception) -> Record:
        """A record for an error that has ended the reading."""
        error.add_note(f"aioloader: the rest of {self._reading.name} is not read")
        broken = Broken(error, self._reading.is_at_fault(error))
        return self.number, self.offset, self.offset, broken

    def check(self) -> None:
        if self._piece.stamp is None:
            return
        try:
            self._reading.check()
        except Changed:
            raise
        except Exception:
            return  # Reading the piece raises this error again, at its place in the order.

    def rest(self) -> Piece:
        if self.number == self._piece.number:
            return self._piece
        return self._piece._replace(
            number=self.number, offset=self.offset, stamp=self._reading.stamp
        )

    def close(self) -> None:
        self.records.close()
        self._reading.close()


class PartReader:
    """Reads one part's share, from several pieces at once if it is shuffled."""

    def __init__(
        self, part: WeightedPart, number: int, size: Size | None, start: ShardProgress, share: Share
    ) -> None:
        self._part, self.label, self._files, self.weight = part
        self._number, self._key, self._size = number, start.key(number), size
        self._start, self._share = start, share
        own = start.parts[number]
        self._round, self._given, self._begun = own.round, own.queue, own.begun
        self._resumed, self.taken, self.used = own.lanes, own.taken, own.used
        self._samples, self._total_size, self._rounds_begun = own.tally
        self._queue = start.queue(number, self._files, share.rank, share.world)
        self._lanes: list[Lane] = []
        self._upcoming: deque[Lane] = deque()
        self.round_size: int | None = None
        self.rounds = 0
        """The number of rounds that this reader has ended."""

    def progress(self) -> PartProgress:
        lanes = self._resumed or tuple(lane.rest() for lane in self._lanes)
        tally = Tally(self._samples, self._total_size, self._rounds_begun)
        place = self._round, self._given, self._begun, lanes
        return PartProgress(*place, self.taken, self.used, tally)

    def lane(self, piece: Piece, only: list[Address] | None = None) -> Lane:
        return Lane(self._part, self._number, self._key, piece, only)

    def open(self) -> None:
        self._lanes += map(self.lane, self._resumed)
        self._resumed = ()
        while len(self._lanes) < self._part.lanes and (lane := self._next_lane()):
            self._lanes.append(lane)
        self._open_ahead(self._part.ahead)

    def check(self) -> None:
        for lane in (*self._lanes, *self._upcoming):
            lane.check()

    def _open_ahead(self, count: int) -> None:
        for piece in self._queue[self._begun + len(self._upcoming) : self._begun + count]:
            self._upcoming.append(self.lane(piece))

    def _next_lane(self) -> Lane | None:
        self._open_ahead(self._part.ahead + 1)
        if not self._upcoming:
            return None
        self._begun += 1
        return self._upcoming.popleft()

    def _retire(self, place: int) -> None:
        self._lanes[place].close()
        self._lanes[place : place + 1] = filter(None, [self._next_lane()])

    def samples(self) -> Iterator[Sample | None]:
        """Yield samples. `None` comes before a broken one, while that does not count as taken."""
        share, barren = self._share, 0
        whole = self._given is None and not self.taken
        while True:
            samples, size = self._samples, self._total_size
            unfinished = yield from self._one_round()
            if not share.endless:
                return
            self.round_size = max(self._samples - samples, self.round_size or 0)
            barren, whole = 0 if unfinished or self._total_size > size else barren + whole, True
            if barren > _BARREN_ROUNDS_A_RANK * (share.world - 1):
                raise RuntimeError(
                    f"steps= needs another round of the data, and part {self.label} of it has "
                    f"no sample that can be read{' and has a size above 0' * bool(self._size)}"
                )
            self._round, self._given, self._begun = self._round + 1, None, 0
            self.rounds += 1
            self._queue = self._start.share(self._number, self._files, self._round, *share[:2])
            self.open()

    def _one_round(self) -> Generator[Sample | None, None, bool]:
        """Return whether all that the round had went into a sample that is not yet complete."""
        lanes, draws, measure = self._lanes, list[int](), self._size
        key = derive(self._start.seed, "lanes", self._key, self._share.rank)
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
            size: float = 1
            if measure is not None:
                record, size = measured(record, measure)
            opens_round = False
            if type(record[3]) is Broken:
                yield None
            else:
                self._samples += 1
                self._total_size += size
                if lane.round >= self._rounds_begun:
                    opens_round, self._rounds_begun = True, lane.round + 1
            sample = lane.take(record, size, opens_round)
            self.taken += 1
            self.used += size
            del draws[-1], record, lane
            if failed:
                self._retire(place)
            yield sample
        return False

    def reopen(self, addresses: Sequence[Address]) -> Iterator[Sample]:
        """Begin to fetch samples that were taken before a checkpoint. They come in any order."""
        by_file = defaultdict[tuple[Any, ...], list[Address]](list)
        for address in sorted(addresses, key=lambda address: (*address[:3], address.number)):
            by_file[address[1:4]].append(address)
        lanes = (
            (self.lane(Piece(round, file, stamp=stamp), only), len(only))
            for (round, file, stamp), only in by_file.items()
        )
        return _read_again(deque(itertools.islice(lanes, REOPENED_AHEAD)), lanes)

    def close(self) -> None:
        for lane in (*self._lanes, *self._upcoming):
            lane.close()


def measured(record: Record, measure: Size) -> tuple[Record, float]:
    """The record and its size. If it cannot be measured, it is a broken record of no size."""
    if type(record[3]) is Broken:
        return record, 0
    try:
        size = measure(record[3])
        size = size.item() if hasattr(size, "item") else size
        if not isinstance(size, int | float) or not 0 <= size < math.inf:
            raise TypeError(
                f"Mix's size must give a finite number of at least 0, not {size!r:.100}"
            )
    except Exception as error:
        error.add_note("It was raised for the Mix's size=, which sees samples before any stage.")
        return (*record[:3], Broken(error)), 0
    return record, size


def _read_again(
    opened: deque[tuple[Lane, int]], more: Iterator[tuple[Lane, int]]
) -> Iterator[Sample]:
    while opened:
        lane, count = opened.popleft()
        with contextlib.closing(lane):
            samples = [lane.take(record) for record in lane.records]
        opened.extend(itertools.islice(more, 1))
        if len(samples) < count or any(type(sample[2]) is Broken for sample in samples):
            raise Changed(
                "cannot resume: samples that the stages held did not come again. A read= function, "
                "or a stream in a Mix, must give the same items each time"
            )
        yield from samples
