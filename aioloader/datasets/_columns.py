"""Makes stretches of Parquet rows into one dict of columns, for `Shards(batch=N)`."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from aioloader.datasets._format import Misread

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


class ArrowChunk(NamedTuple):
    """Neighbouring rows of one file, as pyarrow decoded them."""

    rows: Any
    name: str
    first: int

    def cut(self, start: int, stop: int) -> Self:
        return type(self)(self.rows.slice(start - self.first, stop - start), self.name, start)

    @property
    def stop(self) -> int:
        return self.first + len(self.rows)

    def copied(self) -> Self:
        return self._replace(rows=self.rows.take(_indices(np.arange(len(self.rows)))))

    @classmethod
    def joined(cls, chunks: Sequence[Self], order: NDArray[np.int64] | None) -> dict[str, Any]:
        try:
            table = _table_of(chunks)
            return {
                name: _column(_whole(column), order, name, chunks)
                for name, column in zip(table.schema.names, table.columns, strict=True)
            }
        except Misread:
            raise
        except (pa.ArrowException, ValueError, OverflowError, KeyError) as error:
            names = ", ".join(dict.fromkeys(chunk.name for chunk in chunks))
            raise Misread(
                f"pyarrow cannot make one batch of rows from {names}: {error}. Leave the column "
                "out with columns="
            ) from None


def _table_of(chunks: Sequence[ArrowChunk]) -> Any:
    """Files may differ in their columns' order, and in how they store strings and lists."""
    try:
        return pa.Table.from_batches([chunk.rows for chunk in chunks])
    except pa.ArrowInvalid:
        _check_alike(chunks)
    tables = [
        pa.table(list(map(_decoded, chunk.rows.columns)), chunk.rows.schema.names)
        for chunk in chunks
    ]
    return pa.concat_tables(tables, promote_options="permissive")


def _check_alike(chunks: Sequence[ArrowChunk]) -> None:
    """pyarrow would fill a missing column with nulls, and widen one file's numbers."""
    first, kinds = chunks[0], dict[str, tuple[Any, str]]()
    for chunk in chunks:
        if odd := set(chunk.rows.schema.names) ^ set(first.rows.schema.names):
            raise Misread(
                f"only one of {first.name} and {chunk.name} has the column {min(odd)!r}, so their "
                "rows cannot share a batch. Name the common columns with columns="
            )
        for field in chunk.rows.schema:
            if _is_number(kind := _innermost(field.type)):
                usual, name = kinds.setdefault(field.name, (kind, chunk.name))
                if kind != usual:
                    raise Misread(
                        f"the column {field.name!r} has {usual} in {name} and {kind} in "
                        f"{chunk.name}, so their rows cannot share a batch. Write both with one "
                        "type, or leave it out with columns="
                    )


def _whole(column: Any) -> Any:
    arrays = [_decoded(array) for array in column.chunks]
    return arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays)


def _decoded(array: Any) -> Any:
    return array.dictionary_decode() if isinstance(array, pa.DictionaryArray) else array


def _column(
    array: Any, order: NDArray[np.int64] | None, name: str, chunks: Sequence[ArrowChunk]
) -> Any:
    if (found := _numbers_in(array)) is None:
        return (array if order is None else array.take(_indices(order))).to_pylist()
    values, shape = found
    if values.null_count and not pa.types.is_floating(values.type):
        raise _null_in(name, values, len(values) // len(array), chunks)
    numbers = values.to_numpy(zero_copy_only=False).reshape(shape)
    # Both make a copy, which the program may write to and which keeps no other rows alive.
    return torch.from_numpy(numbers.copy() if order is None else numbers.take(order, axis=0))


def _numbers_in(array: Any) -> tuple[Any, list[int]] | None:
    """The flat values and their shape, if `array` has numbers or lists of one length of them."""
    shape = [len(array)]
    if not _is_number(_innermost(array.type)):
        return None
    while isinstance(array.type, _LISTS):
        if array.null_count or not len(array):
            return None
        if isinstance(array.type, pa.FixedSizeListType):
            shape.append(array.type.list_size)
        elif np.ptp(lengths := np.diff(array.offsets.to_numpy())):
            return None
        else:
            shape.append(int(lengths[0]))
        array = array.flatten()
    return array, shape


def _null_in(name: str, values: Any, per_row: int, chunks: Sequence[ArrowChunk]) -> Misread:
    place = values.is_null().to_pylist().index(True) // per_row
    file, row = [(c.name, row) for c in chunks for row in range(c.first, c.stop)][place]
    return Misread(
        f"the column {name!r} has a null in row {row} of {file}, which a tensor of {values.type} "
        "cannot hold. Fill the nulls, store it as floats, or leave it out with columns="
    )


def _innermost(kind: Any) -> Any:
    while isinstance(kind, (*_LISTS, pa.DictionaryType)):
        kind = kind.value_type
    return kind


def _is_number(kind: Any) -> bool:
    return bool(
        pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)
    )


def _indices(numbers: NDArray[np.int64]) -> Any:
    """`pa.array` would import pandas, which takes seconds."""
    return pa.Array.from_buffers(pa.int64(), len(numbers), [None, pa.py_buffer(numbers)])
