"""Arrays, tensors and images as blocks of memory: who shares them, and private copies."""

import contextlib
import mmap
import os
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

_MAPPED_FROM = 16 << 20
_LOWEST: Any = getattr(np.lib, "array_utils", np)


def is_array(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_cpu and value.layout is torch.strided and not value.is_nested
    return isinstance(value, np.ndarray) and not value.dtype.hasobject


def bounds(array: Any) -> tuple[int, int]:
    """The addresses of the whole block that `array` is a part of."""
    if isinstance(array, torch.Tensor):
        storage = array.untyped_storage()
        return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    while isinstance(array.base, np.ndarray):
        array = array.base
    low, high = _LOWEST.byte_bounds(array)
    return low, high


def is_meant_to_be_shared(array: Any) -> bool:
    """Whether a forked worker's writes would reach its parent, or there can be none."""
    if isinstance(array, torch.Tensor):
        return bool(array.is_shared())
    if not array.flags.writeable:
        return True
    while isinstance(array.base, np.ndarray):
        array = array.base
    if isinstance(array, np.memmap):
        return array.mode != "c"
    base = array.base.obj if isinstance(array.base, memoryview) else array.base
    if isinstance(base, torch.Tensor):
        return bool(base.is_shared())
    modules = {kind.__module__ for kind in type(base).__mro__}
    return not modules.isdisjoint(("mmap", "_ctypes"))


def duplicate(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().clone().requires_grad_(value.requires_grad)
    if isinstance(value, np.ndarray):
        return np.array(value, order="K", subok=not isinstance(value, np.memmap))
    image = value.copy()
    image.format = value.format
    return image


def snapshot(value: Any, most_bytes: int) -> Any:
    """A copy to compare with later, or `None` for what is too large, or not yet decoded."""
    if is_array(value):
        return duplicate(value) if value.nbytes <= most_bytes else None
    lazy = bool(getattr(value, "tile", None))
    return None if lazy or 4 * value.width * value.height > most_bytes else duplicate(value)


def same(one: Any, other: Any) -> bool:
    return _bytes(one) == _bytes(other)


def _bytes(value: Any) -> bytes:
    if isinstance(value, torch.Tensor):
        # `numpy()` on the tensor itself would forbid resizing it.
        flat = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value.detach())
        value = flat.flatten().view(torch.uint8).numpy()
    return bytes(value.tobytes())


def restore(value: Any, old: Any) -> None:
    if isinstance(value, torch.Tensor):
        value.data = value.data.resize_(old.shape) if value.shape != old.shape else value.data
        value.data.copy_(old.detach())
    elif isinstance(value, np.ndarray):
        value[...] = old
    else:
        vars(value).update(vars(old))


def is_large(array: Any) -> bool:
    return bool(array.nbytes >= _MAPPED_FROM)


def copier(array: Any) -> Callable[[], Any]:
    """Makes a copy for each worker. Those of a large array share the pages that none changes."""
    if type(array) in (np.ndarray, np.memmap, torch.Tensor):
        with contextlib.suppress(OSError, RuntimeError, TypeError):  # such as bfloat16
            return _Image(array)
    return lambda: duplicate(array)


class _Image:
    """An array's contents in a file with no name, which each worker maps copy-on-write."""

    def __init__(self, array: Any) -> None:
        self._tensor = isinstance(array, torch.Tensor)
        array = array.numpy() if self._tensor else array
        self._dtype, self._shape = array.dtype, array.shape
        in_memory = getattr(os, "memfd_create", None)
        with open(in_memory("aioloader"), "w+b") if in_memory else tempfile.TemporaryFile() as file:
            array.tofile(file)
            file.flush()
            self._descriptor = os.dup(file.fileno())

    def __call__(self) -> Any:
        mapped = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_COPY)
        array = np.frombuffer(mapped, self._dtype).reshape(self._shape)
        return torch.from_numpy(array) if self._tensor else array

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if hasattr(self, "_descriptor"):
            close(self._descriptor)
