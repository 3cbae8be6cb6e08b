"""The objects that outlast a call, what the call did to each, and how to undo that."""

import contextlib
import copy
import enum
import functools
import gc
import operator
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch

from aioloader._rng.kept_generators import Kept
from aioloader._util.digests import digest
from aioloader._workers import handles, memory, parts, roles
from aioloader._workers.private import CACHE, CONTAINERS, is_image, is_table
from aioloader._workers.survey import generator_in

ABSENT: Any = object()
FEW = 256
_WHOLE_BYTES = 1 << 20
_SAMPLE_BYTES = 64 << 20


class Where(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Change(enum.Enum):
    COUNT = enum.auto()
    ADD = enum.auto()
    FILL = enum.auto()
    """Stores under a key that was looked up first, as a memo does."""
    SET = enum.auto()
    REMOVE = enum.auto()
    CLEAR = enum.auto()
    ADVANCE = enum.auto()


class Write(NamedTuple):
    change: Change
    key: Any
    where: Where
    ran: bool
    """Otherwise it is on a line that this call passed over, and another may reach."""
    follows_read: bool = False
    """Every call makes it, after using the value that it replaces."""
    guards: frozenset[str] = frozenset()
    """The attributes that decide whether its line runs."""

    @property
    def resets(self) -> bool:
        return self.ran and self.change is Change.SET and not self.follows_read


class Unbound(dict[str, Any]):
    """The free variables of a function that was not found, which can be read but not set."""


class Stored:
    """An object that a call reached from its dataset, function, class or module."""

    def __init__(
        self, value: Any, parent: "Stored | None", key: Any, own: bool, variables: bool = False
    ) -> None:
        """A root's `key` is its name. With `variables`, `value` is a module's namespace."""
        self.value, self.parent, self.key = value, parent, key
        self.own = own
        """No other worker has it."""
        self.variables = variables or isinstance(value, type | FunctionType)
        self.keyed = isinstance(value, (*CONTAINERS, tuple, CACHE)) and not variables
        self.view = parent is not None and memory.is_array(parent.value) and memory.is_array(value)
        among = parent and (parent.keyed or self.view or parent.element or is_table(parent.value))
        acts = roles.role_of(type(value), "") in (roles.Role.DATASET, roles.Role.TRANSFORM)
        self.element: bool = bool(among) and not acts
        """It is one of many, as a sample's data is."""
        self.fresh: bool = parent is not None and (parent.fresh or parent.gained(key, value))
        """This call put it there."""
        self.writes: list[Write] = []
        self.reads: set[Any] = set()
        self.looks: set[Any] = set()
        """Keys whose presence was asked for, or that were read. `None` stands for any."""
        self.passed: Where | None = None
        """Where it was handed to code that is not watched, or returned."""
        self.seeks = self.locked = False
        self.told = self.asked = False
        """One of its methods was called for its effect alone, and then one for its result."""
        self.prepared: Where | None = None
        """Where the first of those changed it."""
        self._handle = handles.is_unsafe(value) or (
            roles.role_of(type(value), "") is roles.Role.SHARED
            and bool(roles.wrapped_handles(value))
        )
        self._before: Any = {} if self.variables else None
        self._digest: int | None = None
        self.remember()

    def note(self, write: Write, through_view: bool = False) -> None:
        if write.ran and not through_view and not any(each.ran for each in self.writes):
            self.remember(whatever_its_size=True)
        self.writes.append(write._replace(key=_named(write.key)))

    def note_read(self, key: Any, only_looks: bool) -> None:
        self.looks.add(_named(key))
        if not only_looks:
            self.reads.add(_named(key))

    def was_read(self, key: Any, looks: bool = False) -> bool:
        keys, key = self.looks if looks else self.reads, _named(key)
        passed = self.passed or (
            self.element and self.parent and self.parent.element and self.parent.passed
        )
        return bool(passed) or (bool(keys) if key is None else key in keys or None in keys)

    def note_passed(self, where: Where) -> None:
        self.passed = self.passed or where

    def note_prepared(self, where: Where) -> None:
        self.prepared = self.prepared or where

    def note_call(self, for_effect: bool) -> None:
        self.told, self.asked = (
            self.told or for_effect,
            self.asked or (self.told and not for_effect),
        )

    def note_seek(self) -> None:
        self.seeks = True

    def note_locked(self) -> None:
        # The worker's own objects are touched under many locks, and need none.
        self.locked = not (self.own or self.variables)

    @property
    def is_handle(self) -> bool:
        return self._handle or self.seeks

    def lineage(self) -> list["Stored"]:
        """From its root down to itself."""
        return [*(self.parent.lineage() if self.parent else ()), self]

    def path(self, key: Any = None) -> str:
        """With `key`, the path of that attribute or variable."""
        above = self.parent
        text = str(self.key) if above is None else above.path()
        if above is not None and not self.view and not isinstance(above.value, CACHE):
            text = f"{text}[{self.key!r:.40}]" if above.keyed else f"{text}.{self.key}"
        return (text if key is None or self.keyed else f"{text}.{key}").strip(".")

    def part(self, key: Any) -> Any:
        """An attribute or variable, without running any of the object's code."""
        part = get(self.value, key)
        if self.variables:
            self._before.setdefault(key, part)
        return part

    def members(self) -> Iterator[tuple[Any, Any]]:
        value = self.value
        if isinstance(value, CACHE):
            for held in gc.get_referents(value):
                table = type(held) is dict and held is not vars(value)
                yield from ((None, part) for part in (list(held.values()) if table else [held]))
        elif isinstance(value, np.ndarray):
            yield from enumerate(value.flat if value.dtype == object else ())
        elif self.keyed or parts.is_plain(type(value)) or type(value) in parts.CALLABLES:
            yield from parts.contents(value).items()

    # Its contents before the call

    def remember(self, whatever_its_size: bool = False) -> None:
        value = self.value
        if self.variables or self._before is not None:
            return
        if memory.is_array(value) or is_image(value):
            most = _SAMPLE_BYTES if self.element or whatever_its_size else _WHOLE_BYTES
            if not self.own:
                self._before = memory.snapshot(value, most)
                self._digest = None if self._before is not None else digest(value)
        elif is_table(value):
            self._before = value.copy() if whatever_its_size and not self.own else None
        elif self.own and isinstance(value, CONTAINERS) and len(value) > FEW:
            pass
        elif isinstance(value, set | bytearray):
            few = whatever_its_size or len(value) <= _WHOLE_BYTES // 8
            self._before = copy.copy(value) if few else None
        elif isinstance(value, CONTAINERS):
            self._before = parts.contents(value) if whatever_its_size or len(value) <= FEW else None
            self._digest = _order_of(value) if self._before is None else None
        elif parts.is_plain(type(value)) and not self.keyed:
            self._before = parts.parts_of(value)

    def forget(self) -> None:
        """Take its contents afresh, unless this call has changed them."""
        if not (self.own or any(write.ran for write in self.writes)):
            self._before = {} if self.variables else None
            self.remember()

    def before(self, key: Any) -> Any:
        with contextlib.suppress(TypeError):
            return self._before.get(key, ABSENT) if isinstance(self._before, dict) else ABSENT
        return ABSENT

    def gained(self, key: Any, part: Any) -> bool:
        known = isinstance(self._before, dict)
        if self.variables:
            return self._before.get(key, part) is not part
        return known and id(part) not in map(id, self._before.values())

    def began_at_zero(self) -> bool:
        old = self._before
        if isinstance(old, dict):
            return all(type(part) in (int, float) and not part for part in old.values())
        return isinstance(old, np.ndarray | torch.Tensor) and not old.any()

    def changes(self) -> dict[Any, Any]:
        """The new value under each key that changed. Arrays and sets have the one key `None`."""
        old, value = self._before, self.value
        if self.variables:
            now = {key: self.part(key) for key in list(old)}
        elif isinstance(old, dict):
            now = parts.contents(value)
            if len(now) == len(old) and all(map(operator.is_, now.values(), old.values())):
                return {}
        elif isinstance(old, set | bytearray):
            return {} if old == value else {None: None}
        elif is_table(old):
            return {} if old.equals(value) else {None: None}
        elif old is not None:
            return {} if memory.same(old, value) else {None: None}
        else:
            now_digest = _order_of if self.keyed else digest
            return {} if self._digest is None or self._digest == now_digest(value) else {None: None}
        old.update({key: part for key, part in now.items() if _stands_for(part, old.get(key))})
        keys = {**old, **now}
        return {k: now.get(k, ABSENT) for k in keys if now.get(k, ABSENT) is not old.get(k, ABSENT)}

    def undo(self, key: Any = None) -> bool:
        """Put back `key`, or everything. Return False if what was there is not known."""
        old, value, changed = self._before, self.value, self.changes()
        if isinstance(value, CACHE):
            value.cache_clear()
        elif not changed:
            pass
        elif old is None:
            return False
        elif self.keyed:
            _refill(value, old)
        elif isinstance(old, dict):
            for each in changed if key is None else [key]:
                put(value, each, old.get(each, ABSENT))
        elif is_table(old):
            value._update_inplace(old)
        else:
            memory.restore(value, old)
        return True


def is_vacant(value: Any) -> bool:
    return value is ABSENT or value is None or value is False


def _stands_for(new: Any, old: Any) -> bool:
    """Routing a generator is the loader's change, and not the call's."""
    routed = generator_in(new)
    return isinstance(routed, Kept) and routed.original is generator_in(old)


def _order_of(container: Any) -> int | None:
    """Tells whether a long list has been shuffled or sorted."""
    return hash(tuple(map(id, container[:FEW]))) if type(container) is list else None


def _named(key: Any) -> str | None:
    """Only names are told apart. Any other key stands for all."""
    return key if type(key) is str else None


def get(holder: Any, key: Any) -> Any:
    if isinstance(holder, dict | type):
        return (vars(holder) if isinstance(holder, type) else holder).get(key, ABSENT)
    return parts.parts_of(holder).get(key, ABSENT)


def put(holder: Any, key: Any, part: Any) -> None:
    """Set an attribute or variable, or take it away."""
    if part is not ABSENT:
        parts.assign(holder, key, part)
    elif isinstance(holder, dict):
        holder.pop(key, None)
    else:
        with contextlib.suppress(AttributeError):
            (type if isinstance(holder, type) else object).__delattr__(holder, key)


def _refill(container: Any, old: Any) -> None:
    if isinstance(container, bytearray):
        container[:] = old
        return
    container.clear()
    if isinstance(container, dict):
        for key, part in old.items():
            container[key] = part
    elif isinstance(container, set):
        container.update(old)
    else:
        container.extend(old.values())


@functools.lru_cache(maxsize=4096)
def is_foundation(module: str) -> bool:
    """Code that is known to keep its own state safe, and is never stepped through."""
    package = module.partition(".")[0]
    ours = package in ("aioloader", "numpy", "pandas", "PIL", "pyarrow", "scipy", "torch")
    return (ours or package in sys.stdlib_module_names) and module != "torch.utils.data.dataset"
