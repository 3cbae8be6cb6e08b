"""Copies and compares plain data, such as a sample or the value of a memo."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from aioloader._workers import kinds, memory, parts
from aioloader._workers.kinds import ATOMS, Kind, kind_of

_DEEPEST = 12
_FIRST_PARTS = 16


def is_record(value: Any) -> bool:
    """Whether it is an object that only holds data, so that a copy of it is as good."""
    kind = type(value)
    if kind_of(kind) is not Kind.OBJECT or hasattr(kind, "__del__") or hasattr(kind, "__next__"):
        return False
    holds_data = not (hasattr(kind, "__getitems__") or kinds.is_callable(kind))
    holds_data = holds_data or hasattr(kind, "keys")
    return holds_data and bool(fields := parts.parts_of(value)) and not kinds.has_lock(fields)


def detached(sample: Any) -> Any:
    """A sample that shares no data with its dataset, as one from a worker process does."""
    return sample if type(sample) in ATOMS else _detach({}, 0, sample)


def _detach(made: dict[int, Any], depth: int, value: Any) -> Any:
    if type(value) in ATOMS or depth > _DEEPEST:
        return value
    kind = kind_of(type(value))
    if kind is Kind.STAND_IN:
        return _detach(made, depth, value._real())
    if kind is Kind.ARRAY and memory.is_array(value):
        stays = isinstance(value, np.memmap) if isinstance(value, np.ndarray) else value.grad_fn
        return value if stays else memory.duplicate(value)
    if kind is Kind.IMAGE:
        return value if kinds.is_unsafe(value) else memory.duplicate(value)
    if kind is Kind.REFERENCE and id(value()) in made:  # It is a part's way back to its owner.
        return weakref.ref(made[id(value())])
    each = functools.partial(_detach, made, depth + 1)
    if kind in (Kind.ARRAY, Kind.TABLE, Kind.TUPLE):
        return with_cells(value, each)
    if id(value) not in made and (kind is Kind.CONTAINER or is_record(value)):
        made[id(value)] = twin = parts.blank(value)
        fill(twin, value, each)
    return made.get(id(value), value)


def fill(twin: Any, value: Any, each: Callable[[Any], Any]) -> None:
    """Give a blank container or object what `value` holds, with `each` applied."""
    kind = type(value)
    if kind is dict:
        keyed = ATOMS.issuperset(map(type, value))
        twin.update({k if keyed else each(k): each(v) for k, v in value.copy().items()})
        return
    if kind is list:
        twin.extend(value if ATOMS.issuperset(map(type, value)) else map(each, value))
        return
    for name, part in parts.parts_of(value).items():
        parts.set_attribute(twin, name, each(part))
    if issubclass(kind, dict):
        parts.refill(twin, [(each(k), each(v)) for k, v in parts.items_of(value)])
    elif issubclass(kind, bytearray):
        parts.refill(twin, value)
    elif issubclass(kind, kinds.CONTAINERS):
        parts.refill(twin, list(map(each, parts.items_of(value))))


def with_cells(value: Any, each: Callable[[Any], Any]) -> Any:
    """A tuple, table or array of objects like `value`, with `each` applied to what it holds."""
    if isinstance(value, tuple):
        made = {number: each(part) for number, part in enumerate(tuple.__iter__(value))}
        same = all(made[number] is part for number, part in enumerate(tuple.__iter__(value)))
        return value if same else parts.assemble(value, made)
    if kind_of(type(value)) is Kind.TABLE:
        table = value.copy()
        if table.ndim == 1:
            return table.map(each) if table.dtype == object else table
        for name in columns_of_objects(table):
            table[name] = table[name].map(each)
        return table
    if not isinstance(value, np.ndarray):
        return value  # It is a sparse tensor, or on another device.
    twin = value.copy()
    for at, part in np.ndenumerate(value) if value.dtype == object else ():
        twin[at] = each(part)
    return twin


def columns_of_objects(table: Any) -> list[Any]:
    """The names of the columns whose cells can be changed in place, judged by the first cells."""
    names = table.columns[(table.dtypes == object).to_numpy()]  # noqa: E721
    return [name for name in names if not kinds.is_flat(list(table[name].array[:_FIRST_PARTS]))]


def is_equal(one: Any, other: Any, depth: int = 0) -> bool:
    """Whether two values hold the same data. Anything that is not data must be the same object."""
    if one is other:
        return True
    if type(one) is not type(other) or depth > _DEEPEST:
        return False
    kind = kind_of(type(one))
    if kind is Kind.SHARED:
        return (type(one) in ATOMS or isinstance(one, np.generic)) and bool(one == other)
    if kind is Kind.ARRAY and memory.is_array(one):
        return memory.is_same(one, other)
    if kind is Kind.IMAGE and not (kinds.is_unsafe(one) or kinds.is_unsafe(other)):
        return bool((one.size, one.tobytes()) == (other.size, other.tobytes()))
    if kind is Kind.TABLE:
        return bool(one.equals(other))
    if kind is Kind.REFERENCE:
        return True
    if isinstance(one, set | bytearray):
        return bool(one == other)
    if kind not in (Kind.CONTAINER, Kind.TUPLE, Kind.OBJECT):
        return False
    ours, theirs = parts.contents(one), parts.contents(other)
    return ours.keys() == theirs.keys() and all(
        is_equal(part, theirs[key], depth + 1) for key, part in ours.items()
    )


def changeable_in(sample: Any, depth: int = 0) -> Iterator[Any]:
    """The first containers, arrays and records in a sample."""
    kind = kind_of(type(sample))
    if kind in (Kind.SHARED, Kind.FUNCTION) or depth > _DEEPEST:
        return
    if kind is not Kind.TUPLE:
        yield sample
    if kind in (Kind.CONTAINER, Kind.TUPLE) or is_record(sample):
        for part in list(parts.contents(sample).values())[:_FIRST_PARTS]:
            yield from changeable_in(part, depth + 1)
