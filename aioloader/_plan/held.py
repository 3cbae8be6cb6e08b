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


class Origin(int):
    """A sample's position in the pass, which also knows how to get the sample again."""

    fetched: Fetched
    index: Any

    def __new__(cls, fetched: Fetched, slot: int) -> "Origin":
        self = int.__new__(cls, fetched.positions[slot])
        self.fetched, self.index = fetched, fetched.indices[slot]
        return self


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
    """Read by the source, and not yet given to the stages."""
    fetches: tuple[Fetched, ...]
    """The indices behind the positions of a map-style dataset."""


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
    origins: list[Origin] = []

    groups: dict[int, Group] = {}

    def plain(value: Any) -> Any:
        if type(value) is Group:
            if id(value) not in groups:
                groups[id(value)] = Group(plain(tuple(value)))
            return groups[id(value)]
        if type(value) is Origin:
            origins.append(value)
        if not isinstance(value, tuple | list):
            return int(value)
        if operator.countOf(map(type, value), Origin) < len(value):
            return tuple(map(plain, value))
        origins.extend(value)
        return tuple(map(int, value))

    snapshots = []
    while not isinstance(trail, Start):
        trail, snapshot = trail
        snapshots.append(plain(snapshot() if callable(snapshot) else snapshot))
    pending = plain(trail.origins[trail.taken :])
    source = trail.source
    held = Held(tuple(reversed(snapshots)), pending, () if source.streams else _fetches(origins))
    return progress._replace(source=_wound_back(source, origins), held=held)


def _fetches(origins: list[Origin]) -> tuple[Fetched, ...]:
    loose = {int(origin): origin.index for origin in sorted(origins) if not origin.fetched.whole}
    whole = {
        origin.fetched.positions[0]: origin.fetched for origin in origins if origin.fetched.whole
    }
    return Fetched(list(loose), list(loose.values())), *whole.values()


def _wound_back(source: SourceProgress, origins: list[Origin]) -> SourceProgress:
    streams = list(source.streams)
    for origin in sorted(origins, reverse=True):  # so that each reader's earliest comes last
        if (reader := origin.fetched.reader) is not None:
            streams[reader] = streams[reader]._replace(snapshot=origin.fetched.snapshot)
    return source._replace(streams=tuple(streams))
