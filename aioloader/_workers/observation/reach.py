"""Follows attributes and items from a call's roots, and keeps a record of each object reached.

None of the user's code runs here. What cannot be looked up without it is `UNKNOWN`.
"""

import contextlib
import itertools
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from aioloader._rng.global_draws import Routed
from aioloader._rng.kept_generators import Kept
from aioloader._workers import handles, memory, parts, roles
from aioloader._workers.observation import insides
from aioloader._workers.observation.stored import (
    ABSENT,
    FEW,
    Stored,
    Unbound,
    Where,
    is_foundation,
)
from aioloader._workers.private import ATOMS, CACHE, CONTAINERS, is_table

UNKNOWN: Any = object()
_SEARCHED = 200_000
_SPREAD = 32
_MOST_RECORDS = 1024
_DEEPEST = 6
_TABLE_ATTRIBUTES = ("at", "iat", "iloc", "loc", "values")


class Owner(Protocol):
    def owns(self, value: Any, holder: Any = None, key: Any = None) -> bool:
        """Whether only this worker has `value`. `holder`, if given, is known to be its own."""


class Method(NamedTuple):
    receiver: Any
    name: str
    function: Any


class Reach:
    def __init__(self, owner: Owner, route: Callable[[Stored, Any, Any], bool]) -> None:
        """`route` may replace a part that is a random generator."""
        self._owner, self._route = owner, route
        self.records: dict[int, Stored] = {}
        self.functions: dict[CodeType, FunctionType] = {}
        self.locks: dict[int, Any] = {}
        self._blocks: list[tuple[int, int, Stored]] = []
        self._open: dict[int, Stored] = {}
        """Containers that gave out parts under keys that are not known."""
        self._strangers: dict[int, Any] = {}
        self._spread: dict[int, list[Stored]] = {}
        self._handed: set[int] = set()
        self._sealed: dict[int, Stored] = {}
        """Tables and libraries' objects, which give out parts by ways that are not followed."""
        self.guessed: set[int] = set()
        """Parts that stand for another of the same container."""
        self.neighbours: dict[int, Stored] = {}
        """The container that each function, transform or dataset was taken from."""

    def root(self, value: Any, name: str, variables: bool = False) -> Stored:
        if (known := self.records.get(id(value))) is None:
            own = type(value) is not FunctionType and self._owner.owns(value)
            known = self._keep(Stored(value, None, name, own, variables))
        return known

    def add_root(self, value: Any, name: str) -> None:
        if type(value) is MethodType:
            self.add_root(value.__func__, name)
            value = value.__self__
        if type(value) is FunctionType:
            self.functions[value.__code__] = value
        elif type(value) not in ATOMS and not isinstance(value, type | ModuleType):
            self.root(value, name)

    def _keep(self, record: Stored) -> Stored:
        self.records[id(record.value)] = record
        if memory.is_array(record.value) and not record.view:
            self._blocks.append((*memory.bounds(record.value), record))
        elif is_table(record.value) and not record.element:
            self._sealed[id(record.value)] = record
        return record

    def add(self, value: Any, parent: Stored | None, key: Any) -> Any:
        """Record `value` as a part of `parent`, and return it."""
        kind = type(value)
        if kind in ATOMS or parent is None or id(value) in self.records or value is ABSENT:
            return value
        if self._route(parent, key, value):
            return UNKNOWN
        if parent.keyed and (callable(value) or is_dataset(value)):
            self.neighbours[id(value)] = parent
        if kind is FunctionType:
            self.functions[value.__code__] = value
        elif kind is MethodType:
            self.add(value.__func__, parent, key)
            self.add(value.__self__, parent, key)
        elif issubclass(kind, threading.local):
            self.records[id(value)] = Stored(value.__dict__, parent, key, own=True, variables=True)
        elif issubclass(kind, roles.LOCKS):
            self.locks[id(value)] = value
        elif len(self.records) < _MOST_RECORDS and _may_be_state(value):
            holder = parent.value if parent.own else None
            self._keep(Stored(value, parent, key, self._owner.owns(value, holder, key)))
            if kind is CACHE:
                self.add(value.__wrapped__, parent, key)
        return value

    def find(self, value: Any) -> Stored | None:
        """The record of a value that may have been reached by a way that was not followed."""
        if type(value) in ATOMS or value is UNKNOWN:
            return None
        if id(value) not in self.records and id(value) not in self._strangers:
            self._strangers[id(value)] = value
            self._identify(value)
        return self.records.get(id(value))

    def _identify(self, value: Any) -> None:
        for record in self._open.values():
            cells = record.value.values() if isinstance(record.value, dict) else record.value
            quick = type(record.value) in (dict, list, tuple)
            with contextlib.suppress(RuntimeError):  # another thread is changing it
                if not quick or (len(cells) <= _SEARCHED and id(value) in map(id, cells)):
                    for key, part in record.members():
                        if part is value:
                            self.add(value, record, key)
                            return
        tables = [record for record in self._sealed.values() if is_table(record.value)]
        for record in tables if isinstance(value, CONTAINERS) or memory.is_array(value) else ():
            if insides.holds(record.value, value):
                self.add(value, record, "cell")
                return
        if memory.is_array(value):
            low, high = memory.bounds(value)
            for start, end, block in self._blocks:
                if low < end and start < high:
                    self._keep(Stored(value, block, None, block.own))
                    return

    def holder_of(self, value: Any) -> Stored | None:
        """The record of the table or library's object that has `value` somewhere inside it."""
        sealed = self._sealed.values() if type(value) not in ATOMS and value is not UNKNOWN else ()
        return next((each for each in sealed if insides.holds(each.value, value)), None)

    def one_of(self, container: Any) -> Any:
        """A part that stands for any. An empty container borrows one from another like it."""
        record = self.records.get(id(container))
        if (
            record is not None
            and record.keyed
            and not isinstance(container, CACHE)
            and not container
        ):
            record = self._filled_twin(record) or record
            container = record.value
        keys = dict.keys(container) if isinstance(container, dict) else [0]
        part = self.item(container, next(iter(keys), UNKNOWN))
        if record is not None and id(part) in self.records:
            self.guessed.add(id(part))
        return UNKNOWN if part is ABSENT else part

    def _filled_twin(self, record: Stored) -> Stored | None:
        """The same part of another sample, where it is not empty."""
        steps = record.lineage()
        at = next((n for n, each in enumerate(steps) if each.element), 0)
        if not at or not steps[at - 1].keyed:
            return None
        samples, way = steps[at - 1].value, [each.key for each in steps[at + 1 :]]
        keys = dict.keys(samples) if isinstance(samples, dict) else range(len(samples))
        for key in itertools.islice(keys, 0, _SEARCHED, 1 + min(len(keys), _SEARCHED) // FEW):
            found = samples
            for step in (key, *way):
                found = _peek(found, step)
            if type(found) is type(record.value) and found:
                found = samples
                for step in (key, *way):
                    found = self.add(_peek(found, step), self.records.get(id(found)), step)
                return self.records.get(id(found))
        return None

    def open(self, record: Stored) -> None:
        if isinstance(record.value, CACHE) or record.keyed or isinstance(record.value, np.ndarray):
            self._open[id(record.value)] = record

    def close(self) -> None:
        """Let go at once, since a worker closes only the handles that nothing else holds."""
        for table in vars(self).values():
            if isinstance(table, dict | list | set):
                table.clear()

    def forget_guesses(self) -> None:
        """A new line's locals are the frame's real ones."""
        self.guessed.clear()

    def forget_strangers(self) -> None:
        """A local value may have been stored since."""
        self._strangers.clear()

    def attribute(self, holder: Any, name: str) -> Any:
        kind, record = type(holder), self.records.get(id(holder))
        if holder is UNKNOWN or kind is Method:
            return UNKNOWN
        if issubclass(kind, ModuleType):
            return self.variable(vars(holder), name)
        if issubclass(kind, type):
            return self._of_class(holder, name, holder)
        if record is not None and issubclass(kind, threading.local):
            return self.add(record.part(name), record, name)
        if record is not None and is_table(holder) and _is_column(holder, name):
            return self.add(getattr(holder, name), record, name)
        inherited = next((vars(b)[name] for b in kind.__mro__ if name in vars(b)), ABSENT)
        overrides = hasattr(type(inherited), "__set__") and hasattr(type(inherited), "__get__")
        if not overrides or type(inherited) is MemberDescriptorType:
            part = _own_attribute(holder, name, inherited)
            if part is not ABSENT:
                return self.add(part, record, name)
        if inherited is not ABSENT:
            return self._of_class(kind, name, holder)
        if isinstance(holder, torch.nn.Module):
            for table in ("_buffers", "_modules", "_parameters"):
                if name in (found := self.attribute(holder, table)):
                    return self.item(found, name)
        return UNKNOWN if hasattr(kind, "__getattr__") else ABSENT

    def classes_behind(self, holder: Any, name: str) -> list[Stored]:
        """The records of the user's classes whose attribute `name` an object falls back on."""
        kind = holder if isinstance(holder, type) else type(holder)
        if kind is not holder and _own_attribute(holder, name, None) is not ABSENT:
            return []
        return [self.records[id(base)] for base in kind.__mro__ if id(base) in self.records]

    def add_defaults(self, function: FunctionType) -> None:
        code, given = function.__code__, function.__defaults__ or ()
        names = code.co_varnames[code.co_argcount - len(given) : code.co_argcount]
        defaults = {**dict(zip(names, given, strict=False)), **(function.__kwdefaults__ or {})}
        if any(
            isinstance(value, CONTAINERS) or memory.is_array(value) for value in defaults.values()
        ):
            record = self.root(Unbound(defaults), function.__qualname__, variables=True)
            for name, value in defaults.items():
                self.add(value, record, name)

    def _of_class(self, kind: type, name: str, receiver: Any) -> Any:
        base = next((base for base in kind.__mro__ if name in vars(base)), None)
        if base is None:
            return ABSENT
        part = vars(base)[name]
        if isinstance(part, staticmethod):
            part, receiver = part.__func__, None
        function = part.__func__ if isinstance(part, classmethod) else part
        if not is_foundation(base.__module__):
            self.add(function, (record := self.root(base, base.__qualname__)), name)
            record.part(name)
        if not hasattr(type(part), "__get__") or receiver is None:
            return part
        return Method(receiver, name, function) if callable(function) else UNKNOWN

    def variable(self, namespace: dict[str, Any], name: str) -> Any:
        module = str(namespace.get("__name__"))
        if not roles.is_users(module) or is_foundation(module):
            return namespace.get(name, UNKNOWN)
        record = self.root(namespace, "" if module == "__main__" else module, variables=True)
        return self.add(record.part(name), record, name)

    def item(self, holder: Any, key: Any) -> Any:
        record = self.records.get(id(holder))
        if record is not None and (not _is_plain_key(key) or isinstance(holder, CACHE)):
            self.open(record)
            return UNKNOWN
        with contextlib.suppress(Exception):
            if isinstance(holder, dict):
                kept = type(holder).__module__.startswith("aioloader") and key in holder
                return self.add(holder[key] if kept else dict.get(holder, key, ABSENT), record, key)
            if isinstance(holder, list | tuple | deque) and is_foundation(type(holder).__module__):
                if isinstance(key, slice) and record is not None:
                    self.open(record)
                    for number, part in enumerate(itertools.islice(holder, _SPREAD)):
                        self.add(part, record, number) if callable(part) else None
                    return list(itertools.islice(holder[key], _SPREAD))  # type: ignore[index]
                return self.add(holder[key], record, key)
            if _is_indexed_freely(holder) and _is_plain_key(key):
                part = holder[key]
                return part.item() if isinstance(part, np.generic) else self.add(part, record, key)
        return UNKNOWN

    def hand_over(self, value: Any, where: Where, depth: int = 0) -> list[Stored]:
        """Code that is not watched gets `value`. Return the records of all that it reaches."""
        if not depth:
            self._handed.clear()
        record = self.find(value) if not depth else self.records.get(id(value))
        if record is None:
            if depth and id(value) in self._handed:
                return []
            self._handed.add(id(value))
            held = [
                each for each in _first_parts(value) if depth < _DEEPEST and type(each) not in ATOMS
            ]
            for part in held:
                self.find(part)
            return [found for part in held for found in self.hand_over(part, where, depth + 1)]
        whole = record.variables or isinstance(value, torch.utils.data.Dataset) or not record.parent
        if whole and not (record.keyed or type(value) in parts.CALLABLES):
            return []  # its own methods are watched
        record.note_passed(where)
        if id(value) in self._spread:
            return self._spread[id(value)].copy()
        reached = self._spread[id(value)] = [record]
        if record.element and not (memory.is_array(value) or _is_transparent(value)):
            self._sealed[id(value)] = record
        if depth < _DEEPEST and _is_transparent(value):
            if isinstance(value, Mapping | list | tuple | deque) and len(value) > _SPREAD:
                self.open(record)
                if len(value) > FEW:
                    return [record]
            for key, part in itertools.islice(record.members(), 2 * _SPREAD):
                if type(part) not in ATOMS and not _is_hook_table(value, key):
                    reached += self.hand_over(self.add(part, record, key), where, depth + 1)
        return reached.copy()


def is_dataset(value: Any) -> bool:
    return roles.role_of(type(value), "") is roles.Role.DATASET


def _peek(holder: Any, key: Any) -> Any:
    with contextlib.suppress(LookupError, TypeError):
        for base in (dict, list, tuple):
            if isinstance(holder, base):
                return base.__getitem__(holder, key)  # type: ignore[index]
        return parts.parts_of(holder)[key]
    return ABSENT


def _first_parts(value: Any) -> list[Any]:
    if isinstance(value, dict | list | tuple):
        return list(
            itertools.islice(dict.values(value) if isinstance(value, dict) else value, _SPREAD)
        )
    data = type(value) not in ATOMS and not memory.is_array(value) and roles.is_record(value)
    return list(parts.parts_of(value).values())[:_SPREAD] if data else []


def _own_attribute(holder: Any, name: str, inherited: Any) -> Any:
    with contextlib.suppress(AttributeError):
        if type(inherited) is MemberDescriptorType:
            return inherited.__get__(holder)
        return object.__getattribute__(holder, "__dict__").get(name, ABSENT)
    return ABSENT


def _may_be_state(value: Any) -> bool:
    """What has a lock of its own, or lies in shared memory, was made to be shared."""
    kind = type(value)
    if issubclass(kind, type | ModuleType | np.generic) or kind.__name__.endswith("method"):
        return False
    if isinstance(value, np.ndarray | torch.Tensor):
        usable = memory.is_array(value) or isinstance(value, np.ndarray)
        return usable and not memory.is_meant_to_be_shared(value)
    if parts.is_plain(kind) and not handles.is_unsafe(value):
        foreign = kind.__module__.partition(".")[0] in ("logging", "multiprocessing", "aioloader")
        dataset = roles.role_of(kind, "") in (roles.Role.DATASET, roles.Role.TRANSFORM)
        locked = not dataset and (
            roles.has_lock(parts.parts_of(value)) or roles.has_class_lock(kind)
        )
        return not (foreign or locked)
    return not issubclass(kind, Kept | Routed)


def _is_transparent(value: Any) -> bool:
    """Whether its parts are the user's, and not a library's private workings."""
    if isinstance(value, (dict, list, tuple, deque, np.ndarray, torch.nn.Module, *parts.CALLABLES)):
        return True
    return roles.role_of(type(value), "") is not roles.Role.SHARED


def _is_hook_table(holder: Any, key: Any) -> bool:
    return isinstance(holder, torch.nn.Module) and ("hook" in key or key.endswith("_set"))


def _is_column(table: Any, name: str) -> bool:
    labels = table.columns if table.ndim == 2 else table.index[:FEW]
    return name in _TABLE_ATTRIBUTES or name in labels


def _is_indexed_freely(holder: Any) -> bool:
    if type(holder) in (np.ndarray, np.memmap, torch.Tensor, torch.nn.Parameter, range):
        return True
    return "pandas" in sys.modules and type(holder).__module__.startswith("pandas")


def _is_plain_key(key: Any) -> bool:
    if type(key) is slice:
        key = key.start, key.stop, key.step
    if type(key) is tuple:
        return all(map(_is_plain_key, key))
    return type(key) in ATOMS or key is ... or isinstance(key, np.generic)
