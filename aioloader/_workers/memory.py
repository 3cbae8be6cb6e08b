"""Arrays, tensors and images as blocks of memory: who shares them, and private copies."""

import mmap
import os
import tempfile
import threading
import weakref
import zlib
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

SMALL_BYTES = 1 << 20
"""An array up to this size is simply copied."""

_MAPPED_FROM = 16 << 20
_PIECES, _PIECE_BYTES = 256, 256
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


def is_small_and_private(array: Any) -> bool:
    """Whether a plain array or tensor is one that a worker simply gets a copy of."""
    if not is_array(array) or array.nbytes > SMALL_BYTES:
        return False
    if type(array) is torch.Tensor:
        return not (array.requires_grad or array.untyped_storage().is_shared())
    return bool(array.flags.writeable) if array.base is None else not is_meant_to_be_shared(array)


def duplicate(value: Any) -> Any:
    if type(value) is torch.nn.Parameter:
        return torch.nn.Parameter(value.detach().clone(), value.requires_grad)
    if isinstance(value, torch.Tensor):
        return value.detach().clone().requires_grad_() if value.requires_grad else value.clone()
    if isinstance(value, np.ndarray):
        return np.array(value, order="K", subok=not isinstance(value, np.memmap))
    image = value.copy()
    image.format = value.format
    return image


def bytes_of(array: Any) -> NDArray[np.uint8]:
    """The whole block that `array` is a part of. `Tensor.numpy` would forbid resizing it."""
    low, high = bounds(array)
    interface = {"data": (low, False), "shape": (high - low,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


def address_of(array: Any) -> int:
    return int(array.data_ptr() if isinstance(array, torch.Tensor) else array.ctypes.data)


def rebased(array: Any, low: int, block: NDArray[np.uint8]) -> Any:
    """An array that lies in `block` as `array` lies in the block that begins at address `low`."""
    offset = address_of(array) - low
    if isinstance(array, np.ndarray):
        return np.ndarray(array.shape, array.dtype, block.data, offset, array.strides)
    storage, twin = torch.from_numpy(block).untyped_storage(), array.new_empty(0)
    return twin.set_(storage, offset // array.element_size(), array.shape, array.stride())


def in_own_block(array: Any, blocks: dict[int, NDArray[np.uint8]]) -> Any:
    """A copy. Views of one small block become views of one copy of it, which `blocks` keeps."""
    low, high = bounds(array)
    if not 0 < high - low <= SMALL_BYTES:
        return duplicate(array)
    if low in blocks and len(blocks[low]) == high - low:
        return rebased(array, low, blocks[low])
    whole = array.is_contiguous() if isinstance(array, torch.Tensor) else array.flags.carray
    if whole and array.nbytes == high - low:
        blocks[low] = bytes_of(twin := duplicate(array))
        return twin
    blocks[low] = bytes_of(array).copy()
    return rebased(array, low, blocks[low])


def is_same(one: Any, other: Any) -> bool:
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    if isinstance(one, torch.Tensor):
        return torch.equal(one, other) or _raw(one) == _raw(other)  # NaN is unequal to itself.
    return bool(one.tobytes() == other.tobytes())


def _raw(tensor: torch.Tensor) -> bytes:
    flat = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return flat.flatten().view(torch.uint8).numpy().tobytes()


def overwrite(array: Any, values: Any) -> None:
    if isinstance(array, torch.Tensor):
        array.data = array.data if array.shape == values.shape else array.data.resize_(values.shape)
        array.data.copy_(values.detach())
    else:
        array[...] = values


def signature(array: Any) -> tuple[int, int]:
    """A tensor's count of writes, and a checksum of evenly spread pieces of the array's block."""
    block = bytes_of(array)
    if len(block) > _PIECES * _PIECE_BYTES:
        step = len(block) // _PIECES
        block = block[: step * _PIECES].reshape(_PIECES, step)[:, :_PIECE_BYTES]
    return version_of(array), zlib.crc32(block.tobytes())


def version_of(array: Any) -> int:
    counts = isinstance(array, torch.Tensor) and not array.is_inference()
    return int(array._version) if counts else 0


class PrivateBlocks:
    """Makes the workers' copies of large blocks, which share the pages that none has changed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._files: dict[int, tuple[Any, int]] = {}

    def copy(self, block: NDArray[np.uint8]) -> NDArray[np.uint8]:
        if len(block) < _MAPPED_FROM:
            return block.copy()
        with self._lock:
            if (low := address_of(block)) not in self._files:
                self._files[low] = block, _written(block)
                weakref.finalize(self, os.close, self._files[low][1]).atexit = False
        return np.frombuffer(mmap.mmap(self._files[low][1], 0, access=mmap.ACCESS_COPY), np.uint8)


def _written(block: NDArray[np.uint8]) -> int:
    """Return the descriptor of a file that holds `block` and has no name."""
    in_memory = getattr(os, "memfd_create", None)
    with open(in_memory("aioloader"), "w+b") if in_memory else tempfile.TemporaryFile() as file:
        file.write(block.data)
        file.flush()
        return os.dup(file.fileno())
