"""Estimates the memory that samples hold, whatever their type."""

import io
import itertools
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, strided

from aioloader._util.tree import fields_of

_FLAT = frozenset({bytes, int, float, str, bool, bytearray, type(None)})
_SEQUENCES = (list, tuple)
_NOT_DATA = (type, ModuleType, FunctionType, torch.utils.data.Dataset)
_EVERY_UP_TO = 32
_EVERY_FIELD_UP_TO = 1024
_SAMPLED = 7
_LARGE = 1 << 15
"""Measuring costs nothing beside making something of this size."""
_SECONDS_A_MEASUREMENT = 2e-4
_DEEPEST = 12
_MOST_OBJECTS = 4096


def size_of(value: Any) -> float:
    """Long runs of small things are judged by a few of them."""
    try:
        if type(value) in _SEQUENCES and len(value) <= _EVERY_UP_TO:  # the usual sample, quickly
            total = 0.0
            for part in value:
                plain = type(part) is Tensor and part.layout is strided
                total += part.nbytes if plain else _size(part, 1, set())
            return total
        return _size(value, 0, set())
    except Exception:  # an estimate must not fail a sample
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


def _size(value: Any, depth: int, seen: set[int]) -> float:
    kind = type(value)
    if kind in _FLAT:
        return sys.getsizeof(value)
    if kind is Tensor and value.layout is strided:
        return value.nbytes  # type: ignore[no-any-return]
    if kind is np.ndarray and value.base is None and not value.dtype.hasobject:
        return value.nbytes  # type: ignore[no-any-return]
    if depth > _DEEPEST:
        return sys.getsizeof(value)
    if kind is dict:
        return _of_parts(list(value.values()), _EVERY_FIELD_UP_TO, depth, seen)
    if isinstance(value, _SEQUENCES):
        return _of_parts(value, _EVERY_UP_TO, depth, seen)
    if isinstance(value, Tensor):
        return _of_tensor(value)
    if isinstance(value, np.ndarray):
        if value.dtype == object:
            return _of_parts(value.ravel(), _EVERY_UP_TO, depth, seen)
        # A slice keeps the whole array, which is the sample's own if nothing else refers to that.
        alone = isinstance(value.base, np.ndarray) and sys.getrefcount(value.base) <= 2
        return value.base.nbytes if alone else value.nbytes  # type: ignore[union-attr]
    if isinstance(value, Mapping):
        return _of_parts(list(value.values()), _EVERY_FIELD_UP_TO, depth, seen)
    if isinstance(value, set | frozenset | deque):
        some = list(itertools.islice(value, _EVERY_FIELD_UP_TO))
        return _of_parts(some, _EVERY_UP_TO, depth, seen) * len(value) / (len(some) or 1)
    return _of_object(value, depth, seen)


def _of_tensor(tensor: torch.Tensor) -> float:
    if tensor.layout is not torch.strided:
        sparse = tensor._values() if tensor.is_sparse else tensor.values()
        return sparse.numel() * (sparse.element_size() + 8)
    return tensor.numel() * tensor.element_size()


def _of_parts(parts: Any, every_up_to: int, depth: int, seen: set[int]) -> float:
    count = len(parts)
    if count > every_up_to:
        sizes = [_size(part, depth + 1, seen) for part in parts[:: count // _SAMPLED | 1]]
        sizes.append(_size(parts[-1], depth + 1, seen))
        if max(sizes) <= _LARGE:
            return (sum(sizes) / len(sizes) + 8) * count
        seen = set()
    total = 0.0
    for part in parts:
        total += sys.getsizeof(part) if type(part) in _FLAT else _size(part, depth + 1, seen)
    return total


def _of_object(value: Any, depth: int, seen: set[int]) -> float:
    if isinstance(value, memoryview):
        return value.nbytes
    if isinstance(value, io.BytesIO):
        return len(value.getvalue())
    if hasattr(type(value), "getbands"):  # a Pillow image
        return int(value.width * value.height * len(value.getbands()))
    if id(value) in seen or len(seen) > _MOST_OBJECTS or isinstance(value, _NOT_DATA):
        return 0
    seen.add(id(value))
    own = sys.getsizeof(value)  # data frames, Arrow tables and the like count their contents
    if own > _EVERY_FIELD_UP_TO:
        return own
    return own + _of_parts(list(fields_of(value).values()), _EVERY_FIELD_UP_TO, depth, seen)
