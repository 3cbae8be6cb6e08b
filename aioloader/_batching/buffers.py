"""Memory for large batches. Fresh pages cost more than the copy, so buffers are reused."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from aioloader._util.sizes import LARGE_BYTES

LARGE_ROW_BYTES = 1 << 16
"""Moving a smaller tensor by itself costs more than it saves."""

_ALIGNMENT = 64
_SPARE = 8


class Buffers:
    """A buffer comes back only when the last tensor, view or array over it has gone."""

    def __init__(self, most_spare_bytes: int) -> None:
        self._spare: deque[NDArray[np.uint8]] = deque(maxlen=_SPARE)  # finalisers append: no lock
        self._most_spare_bytes = most_spare_bytes

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        raw = self._reuse(size + _ALIGNMENT)
        start = -raw.ctypes.data % _ALIGNMENT
        lease = raw[start : start + size]  # the tensor's storage holds the only reference
        weakref.finalize(lease, self._take_back, raw).atexit = False
        return torch.from_numpy(lease).view(dtype).view(shape).detach()

    def batch(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """An empty tensor, which is reused only if it is large."""
        if math.prod(shape) * dtype.itemsize >= LARGE_BYTES:
            return self.empty(shape, dtype)
        return torch.empty(shape, dtype=dtype, device="cpu")

    def _reuse(self, size: int) -> NDArray[np.uint8]:
        for _ in range(len(self._spare)):
            try:
                raw = self._spare.pop()
            except IndexError:
                break
            if size <= raw.size <= 1.25 * size:
                return raw
            self._spare.appendleft(raw)
        return np.empty(size, np.uint8)  # numpy asks for huge pages; torch does not

    def _take_back(self, raw: NDArray[np.uint8]) -> None:
        if len(self._spare) * raw.size < self._most_spare_bytes:
            self._spare.append(raw)

    def close(self) -> None:
        self._most_spare_bytes = 0
        self._spare.clear()


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is ordinary dense CPU data, with no history."""
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)
    )


class Rows:
    """Moves each large tensor into its row of the batch as soon as its sample is made.

    The sample's own memory is then free for the next one while it is still in the cache.
    """

    def __init__(self, buffers: Buffers, count: int) -> None:
        self._buffers, self._count = buffers, count
        self._columns: dict[tuple[Any, ...], tuple[torch.Tensor, list[Any]]] = {}
        self._lock = threading.Lock()

    def place(self, slot: int, value: Any, path: tuple[Any, ...] = ()) -> Any:
        """Return an equal sample whose large tensors are rows. `value` is not changed."""
        kind = type(value)
        if kind is torch.Tensor or kind is np.ndarray:
            return self._place_leaf(slot, value, path)
        if kind is dict and len(value) <= 64:
            return {key: self.place(slot, part, (*path, key)) for key, part in value.items()}
        if (kind is tuple or kind is list) and len(value) <= 64:
            return kind([self.place(slot, part, (*path, at)) for at, part in enumerate(value)])
        return value

    def _place_leaf(self, slot: int, value: Any, path: tuple[Any, ...]) -> Any:
        tensor = as_plain_tensor(value)
        if (
            tensor is None
            or tensor.nbytes < max(LARGE_ROW_BYTES, LARGE_BYTES / self._count)
            or not tensor.is_contiguous()
        ):
            return value
        with self._lock:
            if path not in self._columns:
                stacked = self._buffers.empty((self._count, *tensor.shape), tensor.dtype)
                self._columns[path] = (stacked, [None] * self._count)
        stacked, rows = self._columns[path]
        row = stacked[slot]
        if row.shape != tensor.shape or row.dtype != tensor.dtype:
            return value
        row.copy_(tensor)
        rows[slot] = row if tensor is value else row.numpy()
        return rows[slot]

    def stacked(self, column: Sequence[Any]) -> torch.Tensor | None:
        """The finished tensor, if `column` is exactly the rows of one."""
        for stacked, rows in self._columns.values():
            if len(column) == len(rows) and all(a is b for a, b in zip(column, rows, strict=True)):
                return stacked
        return None


_NUMERIC = {np.dtype(code) for code in "?bBhiqlefdFD"}


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype in _NUMERIC


def as_plain_tensor(value: Any) -> torch.Tensor | None:
    if type(value) is np.ndarray:
        usable = is_numeric(value.dtype) and value.flags.c_contiguous and value.flags.writeable
        return torch.from_numpy(value) if usable and min(value.strides, default=0) >= 0 else None
    return value if is_plain(value) else None
