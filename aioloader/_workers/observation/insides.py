"""Looks into a library's object, whose methods are not stepped through."""

import gc
import inspect
from collections.abc import Iterator
from types import CodeType, MethodType, ModuleType
from typing import Any

from aioloader._rng import generators
from aioloader._workers import parts
from aioloader._workers.private import ATOMS, is_changeable, is_table

_MOST_OBJECTS = 400
_MOST_CELLS = 200_000
_NOT_INSIDE = (type, ModuleType, CodeType, *parts.CALLABLES)

State = list[tuple[Any, Any]]


def walk(value: Any) -> Iterator[Any]:
    """`value` and the nearest objects that it refers to."""
    found, seen = [value], {id(value)}
    for each in found:
        yield each
        for part in gc.get_referents(each)[:_MOST_OBJECTS] if len(found) < _MOST_OBJECTS else ():
            if not (type(part) in ATOMS or id(part) in seen or isinstance(part, _NOT_INSIDE)):
                seen.add(id(part))
                found.append(part)


def holds(holder: Any, value: Any) -> bool:
    if not is_table(holder):
        return id(value) in map(id, walk(holder))
    if not 0 < len(holder) <= _MOST_CELLS:
        return False
    columns = [holder] if holder.ndim == 1 else [column for _, column in holder.items()]
    nested = (c.values for c in columns if c.dtype == object and is_changeable(c.values[0]))
    return any(id(value) in map(id, cells) for cells in nested)


def binds_methods(holder: Any, ids: set[int]) -> bool:
    """Whether `holder` keeps a bound method of one of those objects, or a part that points back."""
    plain = (each for each in walk(holder) if parts.is_plain(type(each)))
    methods = (m for each in plain for m in parts.parts_of(each).values() if type(m) is MethodType)
    owners = {id(method.__self__): method.__self__ for method in methods}
    behind = (part for owner in owners.values() for part in parts.parts_of(owner).values())
    return not ids.isdisjoint([*owners, *map(id, filter(_is_object, behind))])


def _is_object(value: Any) -> bool:
    return parts.is_plain(type(value))


def state_of(value: Any) -> State:
    plain = (each for each in walk(value) if _has_state(type(each)))
    return [(each, _state(each)) for each in plain]


def has_changed(state: State) -> bool:
    """Filling an attribute that was unset is no change, nor is a cached property's value."""
    for each, old in state:
        new = _state(each)
        if type(each) in generators.KINDS:
            if new != old:
                return True
        elif any(
            part is not None and new.get(key) is not part and not _is_cached(type(each), key)
            for key, part in old.items()
        ):
            return True
    return False


def _is_cached(kind: type, name: str) -> bool:
    """Threads that miss a cached property together each store a value, the last over the first."""
    member = inspect.getattr_static(kind, name, None)
    return inspect.ismethoddescriptor(member) and not isinstance(member, staticmethod | classmethod)


def _has_state(kind: type) -> bool:
    return kind in generators.KINDS or parts.is_plain(kind)


def _state(value: Any) -> Any:
    return generators.dump(value) if type(value) in generators.KINDS else parts.parts_of(value)
