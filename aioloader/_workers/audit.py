"""Checks that large data, which workers read without a copy, is still as the pass found it."""

import itertools
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from aioloader._util.digests import digest
from aioloader._workers import data, memory, parts
from aioloader._workers.kinds import Kind, kind_of
from aioloader._workers.precautions import Precautions
from aioloader._workers.walking import Place

_ROWS = 64


class Audit:
    def __init__(self, uncopied: list[Any], places: list[Place], precautions: Precautions) -> None:
        paths = {id(place.value): place for place in places}
        self._precautions = precautions
        self._watched = [(v, paths.get(id(v)), _watch(v)) for v in uncopied]

    def check(self) -> None:
        watched, self._watched = self._watched, []
        for value, place, is_unchanged in watched:
            if is_unchanged():
                self._watched.append((value, place, is_unchanged))
                continue
            path = place.path if place else f"a large {type(value).__name__} of the dataset's"
            report(path, self._precautions)


def report(path: str, precautions: Precautions) -> None:
    precautions.trust_arrays(False)
    precautions.note(path, f"{path} is changed during a pass")
    precautions.warn_once(
        path,
        f"{path} is changed during a pass, and was too costly to copy for each worker, so samples "
        "of this and later epochs may be wrong. In the dataset, change only a copy of what it "
        "reads; in the training loop, change it between epochs",
    )


def _watch(value: Any) -> Callable[[], bool]:
    """Return a test of whether `value` is as it is now."""
    if isinstance(value, dict):
        first = parts.listed(value, _ROWS)
        return lambda: all(_is_kept(item, value.get(key)) for key, item in first)
    if isinstance(value, list):
        count, step = len(value), 1 + len(value) // _ROWS
        items = value[::step]
        return lambda: len(value) == count and all(map(_is_kept, items, value[::step]))
    before = _signature(value)
    return lambda: bool(_signature(value) == before)


def _is_kept(before: Any, now: Any) -> bool:
    """To fill an empty place, as a memo does, is no change."""
    return before is None or data.is_equal(before, now)


def _signature(value: Any) -> Any:
    if isinstance(value, tuple | set):
        return len(value)
    if memory.is_array(value):
        return memory.signature(value)
    if isinstance(value, bytearray):
        return zlib.crc32(value[:: max(1, len(value) >> 16)])
    if kind_of(type(value)) is Kind.TABLE:
        rows = value.iloc[:: max(1, len(value) // _ROWS)]
        if rows.ndim == 1:
            return digest(rows.tolist())
        columns = data.columns_of_objects(rows)
        return digest([rows[name].tolist() for name in columns] or rows.to_numpy().tolist())
    cells = np.asarray(value).ravel()
    return digest(list(itertools.islice(cells[:: max(1, cells.size // _ROWS)], _ROWS)))
