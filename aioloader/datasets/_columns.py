"""Makes stretches of Parquet rows into one dict of columns, for `Shards(batch=N)`."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from aioloader.datasets._format import Misread

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)

Order = NDArray[np.int64] | None


class _Decoded:
    """Rows of one file from number `first` on, as pyarrow decoded them together."""

    def __init__(self, rows: Any, name: str, first: int) -> None:
        self.name, self.first = name, first
        self.arrays = dict(zip(rows.schema.names, rows.columns, strict=True))
        self.numbers = {
            name: memoryview(array.to_numpy(zero_copy_only=False))
            for name, array in self.arrays.items()
            if _is_number(array.type) and _fits_a_tensor(array)
        }
        """Columns of single numbers. A memoryview is sliced and copied with no call to pyarrow."""
        self.kinds = {name: view.format for name, view in self.numbers.items()}


class ArrowChunk(NamedTuple):
    """Neighbouring rows of one file."""

    decoded: _Decoded
    first: int
    stop: int

    @classmethod
    def of(cls, rows: Any, name: str, first: int) -> Self:
        return cls(_Decoded(rows, name, first), first, first + len(rows))

    def cut(self, start: int, stop: int) -> Self:
        return type(self)(self.decoded, start, stop)

    @property
    def span(self) -> slice:
        return slice(self.first - self.decoded.first, self.stop - self.decoded.first)

    def copied(self) -> Self:
        arrays, span = self.decoded.arrays, self.span
        copies = [pa.concat_arrays([array[span]]) for array in arrays.values()]
        return self.of(pa.record_batch(copies, list(arrays)), self.decoded.name, self.first)

    @classmethod
    def joined(cls, chunks: Sequence[Self], order: Order) -> dict[str, Any]:
        first, spans = chunks[0].decoded, [(chunk.decoded.numbers, chunk.span) for chunk in chunks]
        simple: set[tuple[str, Any]] = set(first.kinds.items())
        batch = {}
        for other, _, _ in chunks[1:]:
            _check_names(first, other)
            if other.kinds != first.kinds:
                simple &= other.kinds.items()
        for name in first.arrays:
            if (name, kind := first.kinds.get(name)) in simple:
                data = bytearray().join([numbers[name][span] for numbers, span in spans])
                values = np.frombuffer(data, kind)
                batch[name] = torch.from_numpy(values if order is None else values.take(order))
            else:
                batch[name] = _column(name, chunks, order)
        return batch


def _check_names(first: _Decoded, other: _Decoded) -> None:
    if first.arrays.keys() != other.arrays.keys():
        raise Misread(
            f"only one of {first.name} and {other.name} has the column "
            f"{min(first.arrays.keys() ^ other.arrays.keys())!r}, so their rows cannot share a "
            "batch. Name the common columns with columns="
        )


def _column(name: str, chunks: Sequence[ArrowChunk], order: Order) -> Any:
    """A column of any type, as a tensor or a list."""
    try:
        array = _whole(name, chunks)
        if (found := _numbers_in(array)) is None:
            return (array if order is None else array.take(_indices(order))).to_pylist()
    except Misread:
        raise
    except (pa.ArrowException, ValueError, OverflowError, KeyError) as error:
        files = ", ".join(dict.fromkeys(chunk.decoded.name for chunk in chunks))
        raise Misread(
            f"pyarrow cannot make one batch of the column {name!r} from {files}: {error}. Leave "
            "it out with columns="
        ) from None
    values, shape = found
    if not _fits_a_tensor(values):
        raise _null_in(name, values, len(values) // len(array), chunks)
    numbers = values.to_numpy(zero_copy_only=False).reshape(shape)
    # Both make a copy, which the program may write to and which keeps no other rows alive.
    return torch.from_numpy(numbers.copy() if order is None else numbers.take(order, axis=0))


def _whole(name: str, chunks: Sequence[ArrowChunk]) -> Any:
    """Files may store strings and lists in different ways, but must agree on types of numbers."""
    arrays = [_plain(chunk.decoded.arrays[name][chunk.span]) for chunk in chunks]
    if any(array.type != arrays[0].type for array in arrays[1:]):
        kinds = {_innermost(a.type): c.decoded.name for a, c in zip(arrays, chunks, strict=True)}
        if len(found := [f"{k} in {file}" for k, file in kinds.items() if _is_number(k)]) > 1:
            raise Misread(
                f"the column {name!r} has {' and '.join(found)}, so their rows cannot share a "
                "batch. Write them with one type, or leave it out with columns="
            )
        tables = [pa.table([array], [name]) for array in arrays]
        arrays = pa.concat_tables(tables, promote_options="permissive")[name].chunks
    return arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays)


def _plain(array: Any) -> Any:
    return array.dictionary_decode() if isinstance(array, pa.DictionaryArray) else array


def _fits_a_tensor(numbers: Any) -> bool:
    return not numbers.null_count or bool(pa.types.is_floating(numbers.type))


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
    file, row = [(c.decoded.name, row) for c in chunks for row in range(c.first, c.stop)][place]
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
