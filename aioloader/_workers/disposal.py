"""Ends a worker's copies: closes what they opened, and nothing that the originals use."""

import asyncio
import contextlib
import ctypes
import sys
from typing import Any

from aioloader._workers import handles, parts
from aioloader._workers.kinds import Kind, kind_of
from aioloader._workers.parts import cached
from aioloader._workers.walking import Place


def dispose(twins: list[Any]) -> None:
    for twin in twins:
        if kind_of(type(twin)) not in (Kind.OBJECT, Kind.CONTAINER):
            continue
        held = parts.contents(twin)
        kinds = {kind for kind in set(map(type, held.values())) if _may_close(kind)}
        opened = {key: part for key, part in held.items() if type(part) in kinds} if kinds else {}
        del held
        for key in opened:
            parts.assign(twin, key, None)
        _close_unshared(opened)
    disarm(twins)


def forget_connections(places: list[Place]) -> None:
    """Close the connections that this thread opened on the originals, which refuse all others."""
    known = {id(place.value) for place in places}
    for holder in [at.value for at in places if kind_of(type(at.value)) is Kind.OBJECT]:
        for key, part in parts.parts_of(holder).items():
            if id(part) not in known and handles.needs_this_thread(part):
                parts.assign(holder, key, None)
                with contextlib.suppress(Exception):
                    part.close()


def disarm(twins: list[Any]) -> None:
    """Keep the twins' `__del__` from ending what their originals still use."""
    for twin in twins:
        if hasattr(type(twin), "__del__") and parts.is_plain(type(twin)):
            _disarm(twin)


@cached
def _may_close(kind: type) -> bool:
    return handles.is_unsafe_kind(kind) or issubclass(kind, asyncio.AbstractEventLoop)


def _close_unshared(candidates: parts.Parts) -> None:
    """Close the handles that nothing but `candidates` refers to."""
    candidates[_close_unshared] = object()
    alone = sys.getrefcount(candidates[_close_unshared])
    own = {key: _self_references(type(candidates[key])) for key in candidates}
    for key in sorted(own, key=own.__getitem__):  # cursors first, as they hold their connection
        others = sys.getrefcount(candidates[key]) - alone - own[key]
        if _may_close(type(candidates[key])) and others <= 0:
            with contextlib.suppress(Exception):
                candidates[key].close()
        del candidates[key]


@cached
def _self_references(kind: type) -> int:
    """A sqlite3 connection is held by its own statement cache, and a loop by its own reader."""
    if ("sqlite3", "Connection") in handles.names_of(kind):
        fresh: list[Any] = [sys.modules["sqlite3"].connect(":memory:"), object()]
    elif issubclass(kind, asyncio.SelectorEventLoop):
        fresh = [asyncio.SelectorEventLoop(), object()]
    else:
        return 0
    count = sys.getrefcount(fresh[0]) - sys.getrefcount(fresh[1])
    fresh[0].close()
    return count


def _disarm(twin: Any) -> None:
    try:
        object.__setattr__(twin, "__class__", _without_finaliser(type(twin)))
    except Exception:
        # The class refuses a subclass, so an emptied twin is kept alive for good instead.
        for key in parts.parts_of(twin):
            parts.assign(twin, key, None)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(twin))


@cached
def _without_finaliser(kind: type) -> type:
    namespace = {"__slots__": (), "__del__": lambda self: None, "__module__": kind.__module__}
    return type(kind)(kind.__name__, (kind,), namespace)
