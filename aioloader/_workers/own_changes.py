"""What one call changes in its worker's own objects, and what that means for other calls."""

from collections.abc import Iterator
from typing import Any

from aioloader._util.sizes import size_of
from aioloader._workers import data, handles, kinds, memory, parts, walking
from aioloader._workers.copies import Copy
from aioloader._workers.counters import Mark
from aioloader._workers.kinds import Kind, kind_of
from aioloader._workers.snapshots import WHOLE, Change, Snapshot
from aioloader._workers.walking import Place


class OwnChanges:
    """Make it before the call."""

    def __init__(self, root: Place, copy: Copy, marks_numbers: bool) -> None:
        self._root, self._copy = root, copy
        self.before = Snapshot()
        self.before.add(root, self._enters)
        self.marks = _marks_on(root.value) if marks_numbers else {}
        self.found: list[Change] = []
        self.places = self.before.places

    def _enters(self, place: Place) -> bool:
        shared = place.outer is not None and self._copy.shares(place.value)
        return not (place.is_captured or shared)

    def end(self) -> None:
        for mark in self.marks.values():
            mark.remove()
        self.found = [change for change in self.before.changes() if not self._is_mark(change)]
        if self.found:
            self.places = list(walking.walk(self._root, self._enters))

    def _is_mark(self, change: Change) -> bool:
        return change.place is self._root and change.key in self.marks

    @property
    def beyond_counts(self) -> list[Change]:
        return [c for c in self.found if c.key is WHOLE or not c.is_of_number or c.after < 0]

    @property
    def paths(self) -> str:
        """Counters come first, since they are the less likely cause."""
        ordered = sorted(self.found, key=lambda change: not _counts_calls(change))
        return " or ".join(list(dict.fromkeys(change.path for change in ordered))[-3:])

    @property
    def size(self) -> float:
        return sum(size_of(c.after) + 1 for c in self.beyond_counts if c.after is not parts.ABSENT)

    @property
    def descriptors(self) -> int:
        new = (place.value for place in self.places if place.value not in self.before)
        return sum(map(handles.is_unsafe, new))

    def holds_part_of(self, result: Any, others: list[Place]) -> bool:
        """Whether `result` shares data with the worker's objects, or with those at `others`."""
        stored = [place.value for place in (*self.places, *others)]
        for view in self._copy.views:
            stored += [at.value for at in walking.walk(Place(view._own, ""))] if view._own else []
        ids = set(map(id, stored))
        blocks = {memory.bounds(each)[0] for each in stored if _is_memory(each)}
        return any(
            id(part) in ids
            or kind_of(type(part)) is Kind.STAND_IN
            or (bool(blocks) and _is_memory(part) and memory.bounds(part)[0] in blocks)
            for part in data.changeable_in(result)
        )

    def is_lent_in(self, result: Any) -> bool:
        """Whether `result` holds a part of a large array."""
        lent = self._copy.lent_blocks()
        arrays = filter(_is_memory, data.changeable_in(result)) if lent else ()
        return any(memory.bounds(array)[0] in lent for array in arrays)


def has_vacancy(place: Place) -> bool:
    kind = type(place.value)
    own = kind_of(kind) is Kind.OBJECT and kinds.package_of(kind) not in kinds.WELL_KNOWN
    return own and any(part is None for part in parts.parts_of(place.value).values())


def _is_memory(value: Any) -> bool:
    return kind_of(type(value)) is Kind.ARRAY and memory.is_array(value) and bool(value.nbytes)


def _counts_calls(change: Change) -> bool:
    return change.key is not WHOLE and change.is_of_number and change.after - 1 == change.before


def _marks_on(stream: Any) -> dict[str, Mark]:
    """Any whole number that is zero may be the stream's position."""
    if kind_of(type(stream)) is not Kind.OBJECT:
        return {}
    inherited = dict(_class_attributes(type(stream)))
    zeros = {
        k: v for k, v in (inherited | parts.parts_of(stream)).items() if type(v) is int and not v
    }
    return {name: Mark(stream, name, 0) for name in zeros if hasattr(stream, "__dict__")}


def _class_attributes(kind: type) -> Iterator[tuple[str, Any]]:
    for base in reversed(kind.__mro__):
        if kinds.package_of(base) not in kinds.FOUNDATION:
            yield from ((k, v) for k, v in vars(base).items() if not k.startswith("__"))
