"""Names the samples that stages hold back, so that a checkpoint can have them read again.

A sample's key is the `Origin` of what the source gave, or a tuple of keys and numbers that a stage
made from it. Each sample carries a trail: the state of every stage just after it passed. A trail
is `(earlier trail, snapshot)`, and ends in a `Start`. A snapshot is nested tuples of keys and
numbers, or a function that gives them.
"""

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from aioloader._plan.cursor import Progress, Snapshot, SourceProgress
from aioloader._plan.pieces import Address


class Fetched(NamedTuple):
    """Samples that the source read together."""

    positions: Sequence[int]
    indices: Sequence[Any]
    read_at: float = 0.0
    whole: object = False
    """True, by the time of a save, if a sample depends on the others and must be read with them."""
    reader: int | None = None
    snapshot: Snapshot | None = None
    """Where a stream must start to give these again."""
    substitutes: Mapping[int, Any] = {}
    """By position, the index that was read in place of one that failed."""
    round_length: int = 0
    """The positions in each round of a map-style dataset, or 0 if that is not known."""


class Origin(int):
    """A sample's position in the pass, which also knows how to get the sample again."""

    fetched: Fetched
    index: Any

    def __new__(cls, fetched: Fetched, slot: int) -> "Origin":
        self = int.__new__(cls, fetched.positions[slot])
        self.fetched, self.index = fetched, fetched.indices[slot]
        return self

    def part_and_round(self) -> tuple[int, int]:
        """The sample's part of a `Mix`, and its round of that. Each is 0 where it is not known."""
        if type(self.index) is Address:
            return self.index.part, self.index.round
        return 0, self // length if (length := self.fetched.round_length) else 0


class Group(tuple[Any, ...]):
    """The keys of samples that a function took as one list. `(group, place)` names a result.

    All the results share it, so a checkpoint stores it once.
    """

    members: Sequence[tuple[int, int, Origin]] = ()
    """During a pass, each sample's place in the group, its position and its origin."""


class Start(NamedTuple):
    """`source` counts `origins` as read, and the stages have had the first `taken` of them."""

    source: SourceProgress
    origins: Sequence[Origin]
    taken: int


class Held(NamedTuple):
    """A trail as it is stored, with each `Origin` as a plain number."""

    snapshots: tuple[Any, ...]
    pending: tuple[int, ...]
    """The positions that the source has read and has not yet given to the stages."""
    fetches: tuple[Fetched, ...]
    """The indices, or for a sharded dataset the addresses, that the positions stand for."""


def numbers_in(keys: Any) -> Iterator[int]:
    """All the numbers in nested keys. Of a group, only those of the member that a key names."""
    if not isinstance(keys, tuple | list):
        yield keys
    elif keys and type(keys[0]) is Group:
        yield from numbers_in(keys[0][keys[1]])
    else:
        for key in keys:
            yield from numbers_in(key)


def start_of(trail: Any) -> Start:
    while not isinstance(trail, Start):
        trail = trail[0]
    return trail


def settled(progress: Progress) -> Progress:
    """Turn the trail in `progress` into a `Held`, and wind streams back to what it needs."""
    trail = progress.held
    if trail is None or isinstance(trail, Held):
        return progress
    keys, snapshots = _PlainKeys(), []
    while not isinstance(trail, Start):
        trail, snapshot = trail
        snapshots.append(keys.of(snapshot() if callable(snapshot) else snapshot))
    pending, source = keys.of(trail.origins[trail.taken :]), trail.source
    positions, origins = keys.distinct()
    fetches: tuple[Fetched, ...] = ()
    if source.streams:
        source = _wound_back(source, origins)
    elif source.shards is not None:
        fetches = (Fetched(positions, list(map(_index_of, origins))),)
    else:
        fetches = _fetches(origins)
    return progress._replace(source=source, held=Held(tuple(reversed(snapshots)), pending, fetches))


class _PlainKeys:
    """Turns nested keys into tuples of plain numbers, and collects the origins among them."""

    def __init__(self) -> None:
        self._positions: list[int] = []
        self._origins: list[Origin] = []
        self._groups: dict[int, Group] = {}

    def of(self, keys: Any) -> Any:
        if type(keys) is Group:
            if id(keys) not in self._groups:
                self._groups[id(keys)] = Group(self.of(tuple(keys)))
            return self._groups[id(keys)]
        if type(keys) is Origin:
            self._positions.append(int(keys))
            self._origins.append(keys)
        if not isinstance(keys, tuple | list):
            return int(keys)
        if operator.countOf(map(type, keys), Origin) < len(keys):
            return tuple(map(self.of, keys))
        # A large window is nearly always a list of origins alone, which needs no loop in Python.
        numbers = tuple(map(operator.index, keys))
        self._positions += numbers
        self._origins += keys
        return numbers

    def distinct(self) -> tuple[list[int], list[Origin]]:
        """The positions that have been met, each once, and their origins."""
        if len(set(self._positions)) == len(self._positions):
            return self._positions, self._origins
        by_position = dict(zip(self._positions, self._origins, strict=True))
        return list(by_position), list(by_position.values())


_index_of = operator.attrgetter("index")


def _fetches(origins: list[Origin]) -> tuple[Fetched, ...]:
    """First the samples that can be read alone, and then each group that is read together."""
    loose = {int(origin): origin.index for origin in sorted(origins) if not origin.fetched.whole}
    whole = {
        origin.fetched.positions[0]: origin.fetched for origin in origins if origin.fetched.whole
    }
    return Fetched(list(loose), list(loose.values())), *whole.values()


def _wound_back(source: SourceProgress, origins: list[Origin]) -> SourceProgress:
    streams = list(source.streams)
    for origin in sorted(origins, reverse=True):  # Each reader's earliest then comes last.
        if (reader := origin.fetched.reader) is not None:
            streams[reader] = streams[reader]._replace(snapshot=origin.fetched.snapshot)
    return source._replace(streams=tuple(streams))
