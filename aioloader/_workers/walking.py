"""The one walk over what a dataset, function or variable holds."""

import collections
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

import torch

from aioloader._workers import kinds, parts
from aioloader._workers.kinds import ATOMS, Kind, kind_of

LONG = 256
"""A container with more items than this is bulk data."""

_SAMPLED = 4
_MOST_PLACES = 4096
_MOST_PARTS = 1024
_OPENED = (Kind.CONTAINER, Kind.TUPLE, Kind.OBJECT, Kind.FUNCTION)


class Place(NamedTuple):
    """Where a value was found. A root has no `outer`, and its `key` is its name."""

    value: Any
    key: Any
    outer: "Place | None" = None

    @property
    def holder(self) -> Any:
        return None if self.outer is None else self.outer.value

    @property
    def path(self) -> str:
        return str(self.key) if self.outer is None else self.outer.path_to(self.key)

    def path_to(self, key: Any) -> str:
        keyed = kind_of(type(self.value)) in (Kind.CONTAINER, Kind.TUPLE)
        return f"{self.path}[{key!r:.40}]" if keyed else f"{self.path}.{key}".rstrip(".")

    @property
    def root(self) -> "Place":
        return self if self.outer is None else self.outer.root

    @property
    def owner(self) -> "Place":
        """The nearest plain object at or above this place, or else the root."""
        place = self
        while place.outer is not None and kind_of(type(place.value)) is not Kind.OBJECT:
            place = place.outer
        return place

    @property
    def is_captured(self) -> bool:
        """Whether it is data that a closure captures, which is left shared, as globals are."""
        return type(self.holder) is FunctionType and not kinds.acts(type(self.value))


def walk(root: Place, enters: Callable[[Place], bool] | None = None) -> Iterator[Place]:
    """Yield, depth first, each place that holds something other than a number or text.

    Bulk data is judged by its first items, so a walk costs the same at any size. Places that
    `enters` refuses are passed over.
    """
    pending, seen = [root], {}
    while pending:
        place = pending.pop()
        if enters is not None and not enters(place):
            continue
        yield place
        value = place.value
        if id(value) not in seen and kind_of(type(value)) in _OPENED:
            seen[id(value)] = value
            held = _held_by(value, len(seen) < _MOST_PLACES)
            pending += [Place(v, k, place) for k, v in reversed(held) if type(v) not in ATOMS]


def _held_by(value: Any, thorough: bool) -> list[tuple[Any, Any]]:
    kind = type(value)
    if kind_of(kind) in (Kind.OBJECT, Kind.FUNCTION):
        fields = parts.parts_of(value)
        shared = kind_of(kind) is Kind.OBJECT and kinds.stays_shared(value, fields)
        if shared or kind is kinds.CACHE or kinds.is_shared_method(value):
            return []
        if issubclass(kind, torch.nn.Module):
            return [(k, v) for k, v in fields.items() if not (is_torchs(kind, k) and _is_empty(v))]
        return list(fields.items())
    base = parts.base_of(kind)
    if base in (set, bytearray):
        return []
    first = _first_items(value, _SAMPLED)
    found = {kind_of(type(part)) for _, part in first}
    code = any(kinds.acts(type(part)) for _, part in first) and base.__len__(value) <= LONG
    if code or Kind.GENERATOR in found or (thorough and base.__len__(value) <= LONG):
        return _first_items(value, _MOST_PARTS)
    return first if thorough else []


def _first_items(container: Any, most: int) -> list[tuple[Any, Any]]:
    items = parts.listed(container, most)
    return items if issubclass(type(container), dict) else list(enumerate(items))


def is_torchs(kind: type, name: str) -> bool:
    """Every `torch.nn.Module` has a dozen empty tables, which it looks at in each call."""
    return name.startswith("_") and issubclass(kind, torch.nn.Module)


def _is_empty(value: Any) -> bool:
    return type(value) in (dict, collections.OrderedDict, set) and not value


def unsafe_in(value: Any, name: str) -> Place | None:
    """The first place in `value` that threads cannot share."""
    return next((at for at in walk(Place(value, name)) if kinds.is_unsafe(at.value)), None)
