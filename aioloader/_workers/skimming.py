"""Looks over very many objects a level at a time, in loops that run in C."""

import itertools
from collections.abc import Iterable
from types import BuiltinMethodType, FunctionType
from typing import Any, NamedTuple

from aioloader._compat import patching
from aioloader._rng import generators
from aioloader._workers import handles, parts, roles
from aioloader._workers.private import ATOMS

_DEEPEST = 16
_SMALL_CONTAINER = 256
_ROW = 2
_DATA = frozenset({*ATOMS, tuple, dict})

_flatten = itertools.chain.from_iterable


class Skim(NamedTuple):
    classes: set[type]
    modules: set[str]


def skim(values: Iterable[Any]) -> Skim | None:
    """Return `None` if there is a handle or a random generator, whose place must be found."""
    found, level, seen = Skim(set(), set()), list(values), set[int]()
    for _ in range(_DEEPEST):
        below: list[Any] = []
        kinds = list(map(type, level))
        for kind in set(kinds) - ATOMS:
            if kind in generators.KINDS or handles.is_unsafe_kind(kind):
                return None
            opened = kind in parts.MAPPINGS or kind in parts.SEQUENCES or kind is tuple
            called = kind in parts.CALLABLES or kind is BuiltinMethodType
            shared = roles.role_of(kind, roles.package_of(kind)) is roles.Role.SHARED
            if shared and not (opened or called or parts.is_plain(kind)):
                continue
            alike = list(itertools.compress(level, map({kind}.__contains__, kinds)))
            group = dict(zip(map(id, alike), alike, strict=True))
            fresh = [group[key] for key in group.keys() - seen]
            seen.update(group)
            if opened:
                below += _contents(fresh, kind in parts.MAPPINGS)
            elif called:
                if any(map(_draws, fresh)):
                    return None
                found.modules.update(f.__module__ for f in fresh if kind is FunctionType)
                below += _flatten(map(dict.values, map(parts.parts_of, fresh)))
            elif shared:
                if any(map(roles.wrapped_handles, fresh[:_SMALL_CONTAINER])):
                    return None
            else:
                found.classes.add(kind)
                fields = vars if parts.has_only_a_dict(kind) else parts.parts_of
                below += _flatten(map(dict.values, map(fields, fresh)))  # type: ignore[arg-type]
        level = below
    return found


def _contents(containers: list[Any], mappings: bool) -> Iterable[Any]:
    """A longer list that begins with a number, a path or a row is data."""
    filled = list(filter(None, containers))
    if mappings:
        return _flatten(each.values() for each in filled if len(each) <= _SMALL_CONTAINER)
    return _flatten(each for each in filled if len(each) <= _ROW or type(each[0]) not in _DATA)


def _draws(function: Any) -> bool:
    owner = getattr(function, "__self__", None)
    return type(owner) in generators.KINDS or patching.replacement_for(function) is not None
