"""The copies that a worker is lent for one job, and whether the job has changed them."""

import operator
from collections.abc import Callable, Container
from typing import Any

import numpy as np
from torch import Tensor

from aioloader._workers import data, memory, parts
from aioloader._workers.kinds import ATOMS, StandIn
from aioloader._workers.views import VIEWS, View

LONGEST = 4096
"""A container with more items is not copied for one job, and gets a view."""


class Loans:
    def __init__(
        self, taken: tuple[Container[int], ...], general: Callable[[Any], Any], trusts: bool
    ) -> None:
        """`general` copies whatever is not plain data, and whatever has its id in `taken`.

        With `trusts`, tensors are not copied, and only their counts of writes are compared.
        """
        self._taken, self._general, self._trusts = taken, general, trusts
        self.tensors: list[Tensor] = []
        """The copies that are tensors."""
        self._versions: list[tuple[Tensor, int]] = []
        self.twins: dict[int, Any] = {}
        """Each copy, by the id of its source."""
        self.sources: list[Any] = []
        """In the order of `twins`."""
        self.adopted: list[int] = []
        """The keys of the copies that `general` has made, and has entered in its own tables."""
        self._checks: list[tuple[Callable[[Any, Any], bool], Any, Any]] = []
        """Each has a test of whether a copy is unchanged, the copy, and what to compare it with."""

    def __bool__(self) -> bool:
        return bool(self.twins)

    def add(self, source: Any, twin: Any) -> None:
        if id(source) not in self.twins:
            self.sources.append(source)
            self.adopted.append(id(source))
        self.twins[id(source)] = twin
        if isinstance(twin, StandIn):
            self._checks.append((_is_unwritten, twin, None))

    def lend(self, value: Any) -> Any:
        """Copy a record of containers, numbers, text and small arrays. It runs for each sample."""
        kind, key = type(value), id(value)
        if key in self.twins:
            return self.twins[key]
        for ids in self._taken:
            if key in ids:
                return self._general(value)
        if kind is dict or kind is list:
            if len(value) > LONGEST or (kind is dict and not ATOMS.issuperset(map(type, value))):
                return self._general(value)
            self.twins[key] = twin = value.copy()
            self.sources.append(before := value)
            if not ATOMS.issuperset(map(type, value.values() if kind is dict else value)):
                for at, part in value.items() if kind is dict else enumerate(value):
                    if type(part) not in ATOMS:
                        twin[at] = self.lend(part)
                before = twin.copy()
            self._checks.append((operator.eq, twin, before))
            return twin
        if kind is tuple and len(value) <= LONGEST:
            if ATOMS.issuperset(map(type, value)):
                return value
            return tuple([part if type(part) in ATOMS else self.lend(part) for part in value])
        if kind is Tensor and self._trusts and not value.is_inference():
            self._versions.append((value, value._version))
            return value
        if (kind is Tensor or kind is np.ndarray) and memory.is_small_and_private(value):
            self.twins[key] = twin = value.clone() if kind is Tensor else value.copy("K")
            self.sources.append(value)
            self._checks.append((memory.is_same, twin, value))
            self.tensors += [twin] * (kind is Tensor)
            return twin
        return self._general(value)

    def compare_with_source(self, twin: Any, source: Any) -> None:
        """For a container of numbers and text, an array or an image."""
        self._checks.append((operator.eq if type(twin) in VIEWS else data.is_equal, twin, source))

    def compare_parts(self, twin: Any) -> None:
        """For an object or container whose parts are checked by themselves."""
        self._checks.append((_has_parts, twin, _parts_of(twin)))

    def has_changed_originals(self) -> bool:
        return any(t._version != version and not t.is_shared() for t, version in self._versions)

    def are_changed(self) -> bool:
        try:
            for is_unchanged, twin, before in self._checks:
                if not is_unchanged(twin, before):
                    return True
        except Exception:  # A container has been given an array, and `==` has no answer for that.
            return True
        return False


def _is_unwritten(stand_in: Any, _: None) -> bool:
    if isinstance(stand_in, View):
        return not (stand_in._own or stand_in._log) and stand_in._copy is None
    return not stand_in._lender.is_private


def _parts_of(twin: Any) -> list[Any]:
    kind = type(twin)
    if issubclass(kind, set | bytearray):
        return list(twin)
    held = parts.contents(twin)
    return [*held.values(), *(held if issubclass(kind, dict) else ())]


def _has_parts(twin: Any, before: list[Any]) -> bool:
    now = _parts_of(twin)
    return len(now) == len(before) and all(map(operator.is_, now, before))
