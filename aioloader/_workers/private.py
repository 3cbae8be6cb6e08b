"""Copies of nested data, made without running the user's code."""

import collections
import copy
import functools
import itertools
import operator
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from aioloader._workers import memory, parts, roles

CONTAINERS = (dict, list, collections.deque, set, bytearray)
CACHE: Any = type(functools.lru_cache(len))
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
LAZY_FROM = 256
_DEEPEST = 12
_FIRST_PARTS = 16

Mapper = Callable[[Any], Any]


def is_image(value: object) -> bool:
    return hasattr(type(value), "getbands") and hasattr(type(value), "tobytes")


def is_table(value: object) -> bool:
    return hasattr(type(value), "iloc") and hasattr(type(value), "dtypes")


def rebuilt(container: Any, each: Mapper) -> Any:
    """A container or table of the same type, with `each` applied to what it holds."""
    if isinstance(container, tuple):
        made = list(map(each, container))
        same = all(map(operator.is_, made, container))
        return container if same else tuple.__new__(type(container), made)
    if is_table(container):
        table = container.copy()
        if table.ndim == 1:
            return table.map(each) if table.dtype == object else table
        for name in table.columns[table.dtypes == object]:  # noqa: E721
            table[name] = table[name].map(each)
        return table
    twin = container.copy() if isinstance(container, np.ndarray) else copy.copy(container)
    refill(twin, each)
    return twin


def refill(container: Any, each: Mapper) -> None:
    if isinstance(container, set | bytearray):
        return
    cells = container.flat if isinstance(container, np.ndarray) else container
    if ATOMS.issuperset(map(type, cells.values() if isinstance(cells, dict) else cells)):
        return
    for key, part in list(cells.items() if isinstance(cells, dict) else enumerate(cells)):
        if type(part) not in ATOMS and (made := each(part)) is not part:
            if isinstance(container, np.ndarray):
                container[np.unravel_index(key, container.shape)] = made
            else:
                container[key] = made


def detached(sample: Any) -> Any:
    """A sample that shares no data with its dataset, as one from a worker process does."""
    return sample if type(sample) in ATOMS else _detach({}, 0, sample)


def _detach(made: dict[int, Any], depth: int, value: Any) -> Any:
    kind = type(value)
    if kind in ATOMS or depth > _DEEPEST:
        return value
    if memory.is_array(value):
        tensor = not isinstance(value, np.ndarray)
        stays = value.is_shared() or value.grad_fn if tensor else not value.flags.writeable
        return value if stays else memory.duplicate(value)
    each = functools.partial(_detach, made, depth + 1)
    if isinstance(value, (*CONTAINERS, tuple, np.ndarray)) or is_table(value):
        return rebuilt(value, each)
    if is_image(value):
        return value if getattr(value, "tile", None) else memory.duplicate(value)
    if kind is weakref.ref and id(value()) in made:  # a part's way back to its owner
        return weakref.ref(made[id(value())])
    if id(value) not in made and roles.is_record(value):
        fields = parts.parts_of(value)
        twin = made[id(value)] = parts.blank(value, fields, [])
        for key, part in fields.items():
            parts.assign(twin, key, each(part))
    return made.get(id(value), value)


def is_held_elsewhere(box: list[Any]) -> bool:
    """Whether anything else refers to changeable data in a sample. The caller has only `box`."""
    pending, control = [(box, 0)], [object()]
    while pending:
        holder, depth = pending.pop()
        inside = list(itertools.islice(_parts_of_sample(holder), _FIRST_PARTS))
        inside.append(control[0])
        *counts, alone = map(sys.getrefcount, inside)
        for count, part in zip(counts, inside, strict=False):
            if count > alone and is_changeable(part):
                return True
            pending += [(part, depth + 1)] * (type(part) not in ATOMS and depth < _DEEPEST)
    return False


def _parts_of_sample(value: Any) -> Iterable[Any]:
    if isinstance(value, np.ndarray):
        return [value.base] if isinstance(value.base, np.ndarray) else []
    if isinstance(value, dict | list | tuple):
        return value.values() if isinstance(value, dict) else value
    return parts.parts_of(value).values() if roles.is_record(value) else []


def is_changeable(value: Any) -> bool:
    if isinstance(value, CONTAINERS) or memory.is_array(value) or is_image(value):
        return True
    return is_table(value) or (type(value) not in ATOMS and roles.is_record(value))


class Lazy:
    """A large list or dict whose parts go through `each` when they are first asked for."""

    each: Mapper
    put: dict[Any, int]
    """The identity of what has been stored under each key since."""

    def __getitem__(self: Any, key: Any) -> Any:
        if isinstance(key, slice):
            return [self[number] for number in range(*key.indices(len(self)))]
        part = super().__getitem__(key)  # type: ignore[misc]
        if self.put.get(key) != id(part):
            self[key] = part = self.each(part)
        return part

    def __setitem__(self: Any, key: Any, part: Any) -> None:
        super().__setitem__(key, part)  # type: ignore[misc]
        if not isinstance(key, slice):
            self.put[key] = id(part)

    def pop(self: Any, *args: Any) -> Any:
        return self.each(super().pop(*args))  # type: ignore[misc]

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return (dict, (list(self.items()),)) if isinstance(self, dict) else (list, (list(self),))


class LazyList(Lazy, list[Any]):
    def __iter__(self) -> Iterator[Any]:
        number = 0
        while number < len(self):
            yield self[number]
            number += 1

    def copy(self) -> list[Any]:
        return list(self)


class _LazyMapping(Lazy):
    def get(self: Any, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def values(self: Any) -> list[Any]:
        return [self[key] for key in list(self)]

    def items(self: Any) -> list[tuple[Any, Any]]:
        return [(key, self[key]) for key in list(self)]


_LAZY: dict[type, Any] = {
    list: LazyList,
    **{
        base: type(base.__name__, (_LazyMapping, base), {})
        for base in (dict, collections.defaultdict)
    },
}


def lazily(container: Any, each: Mapper) -> Any:
    """Like `rebuilt`. `each` must give back unchanged what it has made."""
    kind = _LAZY.get(type(container))
    if kind is None or len(container) <= LAZY_FROM:
        return rebuilt(container, each)
    if ATOMS.issuperset(map(type, container.values() if kind is not LazyList else container)):
        return copy.copy(container)
    factory = [container.default_factory] if isinstance(container, collections.defaultdict) else []
    twin = kind(*factory, container)
    twin.each, twin.put = each, {}
    return twin
