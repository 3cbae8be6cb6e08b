"""Checks that large data, which workers read without a copy, is still as the pass found it."""

import itertools
import zlib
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
        self._signed = [(v, paths.get(id(v)), _signature(v)) for v in uncopied]

    def check(self) -> None:
        signed, self._signed = self._signed, []
        for value, place, before in signed:
            if _signature(value) == before:
                self._signed.append((value, place, before))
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


def _signature(value: Any) -> Any:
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
