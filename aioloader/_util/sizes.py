"""Estimates the memory that samples keep alive, whatever their type.

A view counts the whole tensor or array that it was cut from, unless something else, such as the
dataset, refers to that.
"""

import gc
import io
import sys
import weakref
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from operator import countOf
from sys import getrefcount
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, strided

from aioloader._util.tree import fields_of

LARGE_BYTES = 1 << 20
"""A batch of this size or more is made in a buffer that is reused."""

_NUMBERS = frozenset({int, float, bool})
_NUMBER_BYTES = 28
_STRINGS = frozenset({bytes, str, bytearray})
_NOT_DATA = (type, ModuleType, FunctionType, torch.utils.data.Dataset)
_FEW = 32
_SHORT = 64
_EVERY_FIELD_UP_TO = 1024
_SAMPLED = 7
_LARGE = 1 << 15
"""Measuring costs nothing beside making something of this size."""
_LARGEST_WRAPPED = 64 << 20
"""A larger array behind `torch.from_numpy` is taken to be the dataset's, such as a memory map."""
_SECONDS_A_MEASUREMENT = 2e-4
_DEEPEST = 12
_MOST_OBJECTS = 4096

_Seen = dict[int, int]
"""How often the walk has met each object, by `id`."""

_wrapped: dict[int, tuple[int, Any]] = {}
"""For the address of each array that a measured view wraps: the `id` of the first living object
that wraps it, and a weak reference that removes the entry."""


def size_of(value: Any, thorough: bool = True) -> float:
    """Without `thorough`, a long list is judged by a few of its items while those are small."""
    try:
        return _size(value, 0, {}, thorough)
    except Exception:  # An estimate must not fail a sample.
        return sys.getsizeof(object())


def size_of_all(samples: Sequence[Any], seconds: float) -> float:
    """The size of `samples`, measuring as many as the `seconds` that they took can pay for."""
    if len(samples) <= 1:
        return size_of(samples[0]) if samples else 0.0
    if seconds < _SECONDS_A_MEASUREMENT and (size := size_of(samples[-1])) <= _LARGE:
        return size * len(samples)
    step = max(1, int(len(samples) / (1 + seconds / _SECONDS_A_MEASUREMENT)))
    sizes = [size_of(sample) for sample in samples[::-step]]
    if step > 1 and max(sizes) > _LARGE:
        return sum(map(size_of, samples))
    return sum(sizes) * len(samples) / len(sizes)


def _of_parts(parts: Collection[Any], depth: int, seen: _Seen, thorough: bool) -> float:
    total = 0.0
    for part in parts:
        kind = type(part)
        if kind is Tensor:
            total += _of_tensor(part)
        elif kind in _NUMBERS:
            total += _NUMBER_BYTES
        elif kind in _STRINGS:
            total += part.__sizeof__()
        elif part is not None:
            total += _size(part, depth, seen, thorough)
    return total


def _size(value: Any, depth: int, seen: _Seen, thorough: bool) -> float:
    kind = type(value)
    if kind is Tensor:
        return _of_tensor(value)
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.nbytes if value.base is None else _of_array(value, value.nbytes, seen)
    if kind in _NUMBERS:
        return _NUMBER_BYTES
    if kind in _STRINGS:
        return value.__sizeof__()  # type: ignore[no-any-return]
    if depth > _DEEPEST:
        return sys.getsizeof(value)
    if kind is dict:
        return _of_parts(value.values(), depth + 1, seen, thorough)
    if isinstance(value, (list, tuple)):
        measure = _of_parts if len(value) <= _FEW else _of_many
        return measure(value, depth + 1, seen, thorough)
    if isinstance(value, Tensor):
        return _of_tensor(value)
    if isinstance(value, np.ndarray):
        if value.dtype != object:
            return _of_array(value, value.nbytes, seen)
        return _size(value.ravel().tolist(), depth, seen, thorough)
    if isinstance(value, Mapping):
        return _of_parts(list(value.values()), depth + 1, seen, thorough)
    if isinstance(value, set | frozenset | deque):
        return _size(list(value), depth, seen, thorough)
    return _of_object(value, depth, seen, thorough)


def _of_many(parts: Sequence[Any], depth: int, seen: _Seen, thorough: bool) -> float:
    """A list that looks like one of numbers, such as token ids, is not read further."""
    count, kind = len(parts), type(parts[-1])
    some = [*parts[: -1 : count // _SAMPLED | 1], parts[-1]]
    if kind in _NUMBERS and _NUMBERS.issuperset(map(type, some)):
        return (_NUMBER_BYTES + 8) * count
    if not thorough and (size := _of_parts(some, depth, {}, False)) <= _LARGE:
        return (size / len(some) + 8) * count
    if kind in _STRINGS and (length := _length_of_strings(parts, some)) is not None:
        return length + (kind.__basicsize__ + 8) * count
    return _of_parts(parts, depth, seen, thorough) + 8 * count


def _length_of_strings(parts: Sequence[Any], some: list[Any]) -> int | None:
    """`None` if not all are strings. To join short ones is the quickest way to add them up."""
    empty = parts[-1][:0]
    try:
        if len(empty.join(some)) <= _SHORT * len(some):
            return len(empty.join(parts))
    except TypeError:
        return None
    return sum(map(len, parts)) if countOf(map(type, parts), type(empty)) == len(parts) else None


def _of_tensor(tensor: Tensor) -> float:
    if tensor.layout is not strided:
        values = tensor._values() if tensor.is_sparse else tensor.values()
        return values.numel() * (values.element_size() + 8)
    own, base = tensor.nbytes, tensor._base
    if base is None or getrefcount(base) > _UNSHARED_REFERENCES:
        return own
    return _share_of(base, own)


def _share_of(base: Tensor, own: int) -> float:
    """What a view of `own` bytes keeps alive of `base`, to which only views refer."""
    if base.layout is not strided or (whole := base.nbytes) - own <= _LARGE:
        return own
    if not (base.untyped_storage().resizable() or _wraps_its_own(base, base.data_ptr(), whole)):
        return own
    views: int = base._use_count() - 1  # type: ignore[attr-defined]
    return max(own, whole / max(1, views))


def _wraps_its_own(base: object, address: int, size: int) -> bool:
    """torch and Arrow do not tell who else holds their memory, so addresses are compared.

    Samples that are cut from the dataset's array share its address.
    """
    if size > _LARGEST_WRAPPED:
        return False
    forget = _wrapped.pop
    entry = id(base), weakref.ref(base, lambda _: forget(address, None))
    return _wrapped.setdefault(address, entry)[0] == id(base) and len(_wrapped) > 1


def _references_when_unshared() -> int:
    """What `_of_tensor` counts for a base that only views refer to. It varies with the versions."""
    view = torch.empty(2, device="cpu")[:1]
    base = view._base
    return getrefcount(base)


with torch.inference_mode(False):
    _UNSHARED_REFERENCES = _references_when_unshared()


def _of_array(view: Any, own: int, seen: _Seen) -> int:
    """The last of a base's views to be met counts the base, if nothing else refers to that."""
    key = id(view.base)
    seen[key] = views = seen.get(key, 0) + 1
    if getrefcount(view.base) > views + 1:
        return own
    base = view.base
    # `np.frombuffer` and `np.memmap` make an array over the memory of another object.
    while isinstance(base, np.ndarray) and base.base is not None:
        if getrefcount(base.base) > 2:
            return own
        base = base.base
    if isinstance(base, np.ndarray | bytes | bytearray):
        return max(own, base.nbytes if isinstance(base, np.ndarray) else len(base))
    if isinstance(base, Tensor):
        storage = base.untyped_storage()
        alone = torch._C._storage_Use_Count(storage._cdata) <= 2
        return storage.nbytes() if alone and storage.nbytes() <= _LARGEST_WRAPPED else own
    return own


def _of_memoryview(view: memoryview, seen: _Seen) -> int:
    """Slices refer to their object through one buffer, and the last of them to be met counts it."""
    key = id(gc.get_referents(view)[0])
    seen[key] = views = seen.get(key, 0) + 1
    # The buffer is kept in no variable, since Python versions count those differently.
    if getrefcount(gc.get_referents(view)[0]) > views + 1 or getrefcount(view.obj) > 2:
        return view.nbytes
    if isinstance(whole := view.obj, np.ndarray):
        return whole.nbytes if whole.base is None else _of_array(whole, view.nbytes, seen)
    return len(whole) if isinstance(whole, bytes | bytearray) else view.nbytes


def _of_arrow_array(array: Any) -> int:
    """A buffer that cannot be written to, such as a memory map, is taken to be the dataset's."""
    own, whole = sys.getsizeof(array), int(array.get_total_buffer_size())
    if whole - own <= _LARGE or not (buffers := list(filter(None, array.buffers()))):
        return own
    largest = max(buffers, key=len)
    return whole if largest.is_mutable and _wraps_its_own(array, largest.address, whole) else own


def _of_object(value: Any, depth: int, seen: _Seen, thorough: bool) -> float:
    if isinstance(value, memoryview):
        return _of_memoryview(value, seen)
    if isinstance(value, io.BytesIO):
        return len(value.getvalue())
    if hasattr(type(value), "getbands"):  # a Pillow image
        return int(value.width * value.height * len(value.getbands()))
    if id(value) in seen or len(seen) > _MOST_OBJECTS or isinstance(value, _NOT_DATA):
        return 0
    seen[id(value)] = 1
    if isinstance(value, getattr(sys.modules.get("pyarrow"), "Array", ())):
        return _of_arrow_array(value)
    own = sys.getsizeof(value)  # Data frames, Arrow tables and the like count their contents.
    if own > _EVERY_FIELD_UP_TO:
        return own
    return own + _of_parts(fields_of(value).values(), depth + 1, seen, thorough)
