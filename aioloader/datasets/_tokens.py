"""`Tokens`: windows of one length over flat files of token ids."""

import io
import itertools
import math
import operator
import os
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from obstore.store import ObjectStore
from torch.utils.data import Dataset

from aioloader._batching.buffers import Buffers
from aioloader._batching.collate import Gatherable
from aioloader._options import check_int
from aioloader._shape import Retrying
from aioloader._util.sizes import LARGE_BYTES
from aioloader.datasets._cache import Cache
from aioloader.datasets._files import File, Version
from aioloader.datasets._outages import RETRY_FOR, Patience
from aioloader.datasets._patterns import Catalog
from aioloader.datasets._ranges import Range, RangeReader, for_each_file

_NPY_MAGIC = b"\x93NUMPY"
_NPY_HEADER_BYTES = 1 << 12
_COMPRESSED = (".gz", ".zst", ".bz2", ".xz", ".zip", ".npz")

_Name = str | os.PathLike[str]


class _Layout(NamedTuple):
    """Where a file's tokens are."""

    version: Version
    dtype: np.dtype[Any]
    offset: int
    tokens: int


class Tokens(Dataset[torch.Tensor], Retrying, Gatherable):
    """A map-style dataset over flat files of token ids, on a disk or in a store.

    A sample is an int64 tensor of `length` tokens from one file. A file's short remainder is left
    out.

    Args:
        source: A path or URL, a glob, a brace range, or a list of those, as for `Shards`.
        length: The tokens in a sample.
        dtype: The type of a stored token, such as `"uint16"`. A `.npy` file gives its own.
        header: The bytes to pass over at the start of each file.
        overlap: The tokens that neighbours in a file share.
        store: An obstore store that the names are relative to.
        cache: A local folder that keeps what is downloaded. Processes may share it.
        cache_bytes: The most that the cache may hold. By default it grows until the disk is full.
        retry_for: The seconds for which a store that throttles, fails or has gone is tried again.
    """

    def __init__(
        self,
        source: _Name | Iterable[_Name],
        length: int,
        *,
        dtype: Any = None,
        header: int = 0,
        overlap: int = 0,
        store: ObjectStore | None = None,
        cache: _Name | None = None,
        cache_bytes: int | None = None,
        retry_for: float = RETRY_FOR,
    ) -> None:
        check_int("length", length, least=1)
        check_int("header", header, least=0)
        check_int("overlap", overlap, least=0)
        if overlap >= length:
            raise ValueError(f"overlap must be less than length, which is {length}, not {overlap}")
        stored = None if dtype is None else _checked_dtype(dtype)
        self._length, self._stride = int(length), int(length - overlap)
        self._catalog = catalog = Catalog(source, store, Patience.of(retry_for))
        _check_names(catalog.keys, stored)
        kept = Cache.of(cache, cache_bytes)
        layouts = for_each_file(catalog, lambda key, file: _layout(key, file, stored, int(header)))
        counts = [max(0, each.tokens - int(overlap)) // self._stride for each in layouts]
        self._firsts = tuple(itertools.accumulate(counts, initial=0))
        """The index of each file's first sample, and lastly the length."""
        if not self._firsts[-1]:
            longest = max(each.tokens for each in layouts)
            raise ValueError(f"length is {length:,}, and the longest file has {longest:,} tokens")
        self._dtypes = tuple(each.dtype for each in layouts)
        self._spacings = tuple(map(self._spacing_of, itertools.count(), layouts))
        self._reader = RangeReader(catalog, [each.version for each in layouts], kept)

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> torch.Tensor:
        return self._samples([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[torch.Tensor]:
        """A batch's ranges are downloaded together, unless a subclass makes its own samples."""
        if type(self).__getitem__ is not Tokens.__getitem__:
            return [self[index] for index in indices]
        return self._samples(indices)

    def can_gather(self) -> bool:
        """A subclass may make its own samples, and `.npy` files may differ in type."""
        return type(self) is Tokens and len(set(self._dtypes)) == 1

    def gather(self, indices: list[int], scopes: Iterable[None], buffers: Buffers) -> torch.Tensor:
        """A whole batch with one conversion, and no tensor for each sample."""
        data = b"".join(self._reader.read(self._ranges_of(indices)))
        stored = _decoded(data, self._dtypes[0]).reshape(len(indices), self._length)
        if stored.size * torch.int64.itemsize < LARGE_BYTES:
            return torch.from_numpy(stored.astype(np.int64))
        batch = buffers.empty(stored.shape, torch.int64)
        batch.numpy()[:] = stored
        return batch

    def _samples(self, indices: Sequence[int]) -> list[torch.Tensor]:
        ranges = self._ranges_of(indices)
        return [
            torch.from_numpy(_decoded(data, self._dtypes[file]).astype(np.int64))
            for (file, _, _), data in zip(ranges, self._reader.read(ranges), strict=True)
        ]

    def _spacing_of(self, file: int, layout: _Layout) -> tuple[int, int, int, int]:
        """A file's number, and in bytes: where sample 0 would lie, a sample's step and its size."""
        step = self._stride * layout.dtype.itemsize
        origin = layout.offset - self._firsts[file] * step
        return file, origin, step, self._length * layout.dtype.itemsize

    def _ranges_of(self, indices: Sequence[int]) -> list[Range]:
        firsts, count, spacings, ranges = self._firsts, self._firsts[-1], self._spacings, []
        for index in map(operator.index, indices):
            if not -count <= index < count:
                raise IndexError(f"index {index} is out of range for {count} samples")
            file, origin, step, size = spacings[bisect_right(firsts, index := index % count) - 1]
            ranges.append((file, start := origin + index * step, start + size))
        return ranges

    def _count_retries(self) -> int:
        return self._catalog.patience.retries()

    def __repr__(self) -> str:
        first = self._catalog[0]
        files = f"{len(self._catalog)} files from {first.root}{first.key}"
        return f"<Tokens: {len(self)} samples of {self._length} in {files}>"


def _decoded(data: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    stored: NDArray[Any] = np.frombuffer(data, dtype)
    if dtype.itemsize == 8 and (most := int(stored.max())) >= 2**63:
        raise ValueError(f"the token {most} does not fit an int64; check dtype= and header=")
    return stored


def _checked_dtype(dtype: Any) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype
    try:
        if (stored := np.dtype(name)).kind in "iu":
            return stored
    except TypeError:
        pass
    raise ValueError(f"dtype must be a type of integer, such as 'uint16', not {dtype!r}")


def _check_names(keys: Sequence[str], dtype: np.dtype[Any] | None) -> None:
    for key in keys:
        if key.lower().endswith(_COMPRESSED):
            raise ValueError(f"Tokens reads by offset, so it cannot read {key}; unpack it first")
        if key.lower().endswith(".parquet"):
            raise ValueError(f"{key} is a table, and no flat file of tokens; read it with Shards")
        if dtype is None and not key.lower().endswith(".npy"):
            raise ValueError(f"{key} is not a .npy file; say what it holds, as in dtype='uint16'")


async def _layout(key: str, file: File, dtype: np.dtype[Any] | None, header: int) -> _Layout:
    """Some tokenisers save bare arrays as `.npy`, and those are read like any other flat file."""
    version = await file.head()
    if key.lower().endswith(".npy") and version.size:
        start = bytes(await file.get(0, min(version.size, _NPY_HEADER_BYTES), version))
        if start.startswith(_NPY_MAGIC):
            return _npy_layout(file.name, version, io.BytesIO(start), dtype, header)
    if dtype is None:
        raise ValueError(f"{file.name} has no .npy header; say what it holds, as in dtype='uint16'")
    tokens, rest = divmod(version.size - header, dtype.itemsize)
    if tokens < 0 or rest:
        raise ValueError(
            f"{file.name} has {version.size:,} bytes, which is not a header of {header:,} and "
            f"whole {dtype} tokens; check dtype= and header="
        )
    return _Layout(version, dtype, header, tokens)


def _npy_layout(
    name: str, version: Version, start: io.BytesIO, dtype: np.dtype[Any] | None, header: int
) -> _Layout:
    npy = np.lib.format
    try:
        is_first = npy.read_magic(start) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        shape, by_columns, own = read_header(start)
    except ValueError as error:
        raise ValueError(f"cannot read the .npy header of {name}: {error}") from None
    if header:
        raise ValueError(f"{name} is a .npy file, whose header is known; leave header= out")
    if own.kind not in "iu":
        raise ValueError(f"{name} holds {own}, and tokens are integers")
    if dtype is not None and dtype != own:
        raise ValueError(f"{name} holds {own}, not {dtype}; leave dtype= out")
    if by_columns and len(shape) > 1:
        raise ValueError(f"{name} is stored column by column; save it with ascontiguousarray")
    if start.tell() + (tokens := math.prod(shape)) * own.itemsize > version.size:
        raise ValueError(f"{name} is truncated: its header says that it has {tokens:,} tokens")
    return _Layout(version, own, start.tell(), tokens)
