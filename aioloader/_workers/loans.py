"""The copies that a worker is lent for one job, and whether the job has changed them."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

from aioloader._workers import data, parts
from aioloader._workers.kinds import Kind, kind_of
from aioloader._workers.views import VIEWS, View


class Loans:
    def __init__(self) -> None:
        self.made: list[tuple[Any, Any]] = []
        """Each copy, after its source."""
        self.checks: list[tuple[Callable[[Any, Any], bool], Any, Any]] = []
        """Each has a test of whether a copy is unchanged, the copy, and what to compare it with."""

    def __bool__(self) -> bool:
        return bool(self.made or self.checks)

    def compare_with_source(self, twin: Any, source: Any) -> None:
        """For a container of numbers and text, an array or an image."""
        self.checks.append((operator.eq if type(twin) in VIEWS else data.is_equal, twin, source))

    def compare_parts(self, twin: Any) -> None:
        """For an object or container whose parts are checked by themselves."""
        self.checks.append((_has_parts, twin, _parts_of(twin)))

    def are_changed(self) -> bool:
        for is_unchanged, twin, before in self.checks:
            if not is_unchanged(twin, before):
                return True
        return any(map(_is_written, self._stand_ins()))

    def _stand_ins(self) -> Iterator[Any]:
        return (twin for _, twin in self.made if kind_of(type(twin)) is Kind.STAND_IN)


def _is_written(stand_in: Any) -> bool:
    if isinstance(stand_in, View):
        return bool(stand_in._own or stand_in._log) or stand_in._copy is not None
    return bool(stand_in._lender.is_private)


def _parts_of(twin: Any) -> list[Any]:
    kind = type(twin)
    if kind is dict:
        return [*twin, *twin.values()]
    if kind is list:
        return twin.copy()  # type: ignore[no-any-return]
    if issubclass(kind, set | bytearray):
        return list(twin)
    held = parts.contents(twin)
    return [*held.values(), *(held if issubclass(kind, dict) else ())]


def _has_parts(twin: Any, before: list[Any]) -> bool:
    now = _parts_of(twin)
    return len(now) == len(before) and all(map(operator.is_, now, before))
