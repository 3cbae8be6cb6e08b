"""Checks that large data, which workers read without a copy, is still as the pass found it."""

import itertools
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from aioloader._util.digests import digest
from aioloader._workers import data, memory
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
    """Return a test of whether `value` is as it is now. Filling an empty place is no change."""
    if isinstance(value, dict):
        first = [
            pair for pair in list(itertools.islice(value.items(), _ROWS)) if pair[1] is not None
        ]
        return lambda: all(data.is_equal(value.get(key), item) for key, item in first)
    if isinstance(value, list):
        count, step = len(value), 1 + len(value) // _ROWS
        items = value[::step]
        return lambda: (
            len(value) == count
            and all(
                was is None or data.is_equal(was, now)
                for was, now in zip(items, value[::step], strict=True)
            )
        )
    before = _signature(value)
    return lambda: bool(_signature(value) == before)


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
