"""A worker's light copy of what a survey found, and its disposal."""

import contextlib
import copy
import ctypes
import itertools
import sys
from collections.abc import Iterator
from typing import Any

from aioloader._isolation import handles, parts
from aioloader._isolation.parts import cached
from aioloader._isolation.roles import holds_handle
from aioloader._isolation.survey import Place, Survey

_HARMLESS_AFTER = 8


class Vacancy:
    """A shared container with room in it: a cache, or a table of handles opened on first use.

    What workers put in it tells which. Caches stay shared. A table of handles must not be.
    """

    def __init__(self, place: Place) -> None:
        self.place = place
        self.empty = copy.copy(place.value)
        self._settings = {id(part) for part in parts.parts_of(self.empty).values()}
        self.unsafe: bool | None = None
        """`None` until known. Only ever set to one value, so it needs no lock."""

    def holds_handles(self) -> bool:
        container = self.place.value
        if self.unsafe is None and container:
            snapshot = container.copy()
            values = snapshot.values() if isinstance(snapshot, dict) else snapshot
            added = (v for v in values if v is not None and id(v) not in self._settings)
            filled = list(itertools.islice(added, _HARMLESS_AFTER))
            if any(map(holds_handle, filled)):
                self.unsafe = True
            elif len(filled) == _HARMLESS_AFTER:
                self.unsafe = False
        return bool(self.unsafe)

    def restore(self) -> None:
        """Take the workers' handles out of the original."""
        container = self.place.value
        snapshot = container.copy()
        if isinstance(container, dict):
            for key in snapshot.keys() - self.empty.keys():
                container.pop(key, None)
            container.update(self.empty)
        else:
            container[:] = self.empty
        strays = parts.parts_of(snapshot)
        del snapshot
        _close_unshared(strays)


class Copy:
    """Owned by one worker thread, which also disposes of it."""

    def __init__(self, survey: Survey, vacancies: list[Vacancy]) -> None:
        self._survey = survey
        self._twins: dict[int, Any] = {}
        self._watched = vacancies
        self._tables: list[Any] = []

    def of(self, value: Any) -> Any:
        node = self._survey.nodes.get(id(value))
        if node is None:
            return value
        if id(value) in self._twins:
            return self._twins[id(value)]
        if node.duplicate is not None:
            twin = node.duplicate(value)
        elif parts.is_frozen(value):
            twin = parts.assemble(value, {key: self.of(part) for key, part in node.parts.items()})
        else:
            own = [key for key, part in node.parts.items() if id(part) in self._survey.nodes]
            twin = self._twins[id(value)] = parts.blank(value, node.parts, own)
            for key in own:
                parts.assign(twin, key, self.of(node.parts[key]))
        return self._twins.setdefault(id(value), twin)

    @contextlib.contextmanager
    def keeping_changes(self) -> Iterator[None]:
        """Small shared containers that the block changes become this worker's own."""
        places = [place for place in self._survey.small if id(place.holder) in self._twins]
        trials = {id(place.value): copy.copy(place.value) for place in places}
        before = {key: parts.parts_of(trial) for key, trial in trials.items()}
        for place in places:
            parts.assign(self.of(place.holder), place.key, trials[id(place.value)])
        yield
        for place in places:
            holder, trial = self.of(place.holder), trials[id(place.value)]
            kept = parts.parts_of(holder).get(place.key) is trial
            if kept and _same(parts.parts_of(trial), before[id(place.value)]):
                parts.assign(holder, place.key, place.value)
            else:
                self._tables.append(trial)
                self._watched = [v for v in self._watched if v.place is not place]

    def unshare_handles(self) -> bool:
        """Stop sharing containers that turned out to hold handles.

        Return True if there was one. Whatever the worker has just read may then be wrong.
        """
        if not self._watched:
            return False
        found = [vacancy for vacancy in self._watched if vacancy.holds_handles()]
        self._watched = [v for v in self._watched if v not in found and v.unsafe is not False]
        for vacancy in found:
            table = copy.copy(vacancy.empty)
            self._tables.append(table)
            parts.assign(self.of(vacancy.place.holder), vacancy.place.key, table)
            vacancy.restore()
        return bool(found)

    def dispose(self) -> None:
        """Close what this copy opened, and keep its `__del__` from closing anything else."""
        owned = [twin for key, twin in self._twins.items() if not self._survey.nodes[key].duplicate]
        for twin in owned + self._tables:
            if parts.is_frozen(twin) or type(twin) in parts.CALLABLES:
                continue
            opened = {
                k: part for k, part in parts.parts_of(twin).items() if handles.is_unsafe(part)
            }
            for key in opened:
                parts.assign(twin, key, None)
            _close_unshared(opened)
            if hasattr(type(twin), "__del__"):
                _disarm(twin)
        self._twins.clear()
        self._tables.clear()


def _same(one: parts.Parts, other: parts.Parts) -> bool:
    return one.keys() == other.keys() and all(part is other[key] for key, part in one.items())


def _close_unshared(candidates: parts.Parts) -> None:
    """Close the handles that nothing but `candidates` refers to."""
    candidates[_close_unshared] = object()
    alone = sys.getrefcount(candidates[_close_unshared])
    own = {key: _self_references(type(candidates[key])) for key in candidates}
    for key in sorted(own, key=own.__getitem__):  # cursors first, as they hold their connection
        others = sys.getrefcount(candidates[key]) - alone - own[key]
        if handles.is_unsafe(candidates[key]) and others <= 0:
            with contextlib.suppress(Exception):
                candidates[key].close()
        del candidates[key]


@cached
def _self_references(kind: type) -> int:
    """A sqlite3 connection is held by its own statement cache."""
    if ("sqlite3", "Connection") not in handles.names_of(kind):
        return 0
    fresh: list[Any] = [sys.modules["sqlite3"].connect(":memory:"), object()]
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
