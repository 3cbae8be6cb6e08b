"""Records what some objects hold, to tell later what has changed in them."""

import collections
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from aioloader._workers import data, memory, parts, walking
from aioloader._workers.kinds import Kind, kind_of
from aioloader._workers.parts import ABSENT
from aioloader._workers.recordings import Replay
from aioloader._workers.views import View
from aioloader._workers.walking import Place

WHOLE: Any = object()
"""The key of a change to a list, set, array or iterator, which is compared as a whole."""

LONGEST = 4096
"""Of a longer container, only the length is recorded."""
_COPIED_BYTES = 4 << 20
_MOST_PLACES = 8192


class Change(NamedTuple):
    place: Place
    """Where the object is that has changed."""
    key: Any
    before: Any
    after: Any

    @property
    def path(self) -> str:
        return self.place.path if self.key is WHOLE else self.place.path_to(self.key)

    @property
    def is_of_number(self) -> bool:
        return all(
            isinstance(value, int | float) and type(value) is not bool
            for value in (0 if self.before is ABSENT else self.before, self.after)
        )

    @property
    def added(self) -> list[Any] | None:
        """What was put in empty places or at the end. `None` if anything was replaced."""
        before, after = self.before, self.after
        if self.key is not WHOLE:
            vacant = before is ABSENT or before is None
            return [after] if vacant and after is not ABSENT else None
        if type(before) is _Length:
            return [] if len(after) > before else None
        if type(before) is set:
            return list(after - before) if before <= after else None
        if type(before) is not list or len(items := parts.items_of(after)) < len(before):
            return None
        pairs = [(old, new) for old, new in zip(before, items, strict=False) if old is not new]
        filled = all(old is None for old, _ in pairs)
        return [new for _, new in pairs] + items[len(before) :] if filled else None

    def undo(self) -> None:
        value, before = self.place.value, self.before
        if self.key is not WHOLE:
            parts.assign(value, self.key, before)
        elif memory.is_array(before):
            memory.overwrite(value, before)
        elif type(before) in (list, set, bytes) and kind_of(type(value)) is Kind.CONTAINER:
            parts.refill(value, before)


class _Length(int):
    """All that is recorded of a very long container."""


class Snapshot:
    def __init__(self) -> None:
        self.places: list[Place] = []
        self._records: dict[int, tuple[Place, Any]] = {}
        self._bytes = _COPIED_BYTES

    def add(self, root: Place, enters: Callable[[Place], bool]) -> None:
        """Record all that `root` holds, apart from the places that `enters` refuses."""
        found: list[Place] = []
        for place in walking.walk(root, lambda at: at.value not in self and enters(at)):
            if len(self.places) + len(found) >= _MOST_PLACES and place is not root:
                break
            found.append(place)
        for place in found:
            if id(place.value) not in self._records:
                self._records[id(place.value)] = place, self._state_of(place.value)
        self.places += found

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._records

    def _state_of(self, value: Any) -> Any:
        kind = kind_of(type(value))
        if kind is Kind.CONTAINER:
            raw = isinstance(value, bytearray)
            if parts.base_of(type(value)).__len__(value) > (_COPIED_BYTES if raw else LONGEST):
                return _Length(len(value))
            if isinstance(value, dict):
                return parts.contents(value)
            return set(value) if isinstance(value, set) else parts.items_of(value)
        if kind is Kind.OBJECT:
            return parts.parts_of(value)
        if kind is Kind.ARRAY and memory.is_array(value):
            if memory.is_meant_to_be_shared(value):
                return None
            self._bytes -= (size := value.nbytes)
            small = size <= memory.SMALL_BYTES and self._bytes >= 0
            return memory.duplicate(value) if small else memory.signature(value)
        if kind is Kind.STAND_IN:
            return value._is_changed() if isinstance(value, View) else value._lender.is_private
        if type(value) is Replay:
            return value.position
        return operator.length_hint(value) if kind is Kind.ITERATOR else None

    def changes(self) -> list[Change]:
        """A write of an equal value is no change."""
        return [
            change
            for place, before in self._records.values()
            if before is not None
            for change in self._compare(place, before)
        ]

    def _compare(self, place: Place, before: Any) -> Iterator[Change]:
        value = place.value
        if type(before) is dict:
            now = value if type(value) is dict else parts.contents(value)
            if not _is_identical(before, now):
                yield from _differences(place, before, dict(now))
        elif not self._is_unchanged(value, before):
            yield Change(place, WHOLE, before, value)

    def _is_unchanged(self, value: Any, before: Any) -> bool:
        if type(before) is list:
            now = parts.items_of(value)
            same = len(now) == len(before) and all(map(operator.is_, now, before))
            return same or (len(now) == len(before) <= walking.LONG and data.is_equal(now, before))
        if kind_of(type(value)) is not Kind.ARRAY:
            return bool(self._state_of(value) == before)
        if memory.is_array(before):
            return memory.is_same(value, before)
        return bool(memory.signature(value) == before)


def _is_identical(before: dict[Any, Any], now: dict[Any, Any]) -> bool:
    if len(before) != len(now):
        return False
    return not now or (
        all(map(operator.is_, before.values(), list(now.values())))
        and all(map(operator.is_, before, list(now)))
    )


def _differences(place: Place, before: dict[Any, Any], now: dict[Any, Any]) -> Iterator[Change]:
    for key, after in now.items():
        old = before.get(key, ABSENT)
        if old is not after and not data.is_equal(old, after):
            yield Change(place, key, old, after)
    for key in before.keys() - now.keys():
        yield Change(place, key, before[key], ABSENT)


def is_sequential(change: Change) -> bool:
    """Whether a list, queue or iterator has moved on, as a buffer of earlier samples does."""
    value = change.after
    listed = isinstance(value, list | collections.deque) and change.before is not None
    moved = type(value) is Replay or kind_of(type(value)) is Kind.ITERATOR
    return moved or listed
