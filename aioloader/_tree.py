"""Walks over the nested containers that samples and batches are made of."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from hashlib import blake2b
from typing import Any

import numpy as np
import torch

_MEASURED_PER_LIST = 8
_DEEPEST = 8


def size_of(value: Any, depth: int = 0) -> int:
    """Estimate the bytes that `value` holds. Long lists are judged by a few elements."""
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size()
    if isinstance(value, np.ndarray | memoryview):
        return value.nbytes
    if isinstance(value, int | float | str | bytes | bytearray) or depth > _DEEPEST:
        return sys.getsizeof(value)
    if isinstance(value, Mapping):
        value = list(value.values())
    elif not isinstance(value, list | tuple):
        if hasattr(type(value), "getbands"):  # a Pillow image
            return int(value.width * value.height * len(value.getbands()))
        fields = getattr(value, "__dict__", ())
        return sys.getsizeof(value) + (size_of(fields, depth + 3) if fields else 0)
    some = value[:: len(value) // _MEASURED_PER_LIST or 1]
    return sum([size_of(part, depth + 1) for part in some]) * len(value) // (len(some) or 1)


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """Rebuild `value` with `change` applied to everything in it that is not a container."""
    if isinstance(value, Mapping):
        changed = {key: map_leaves(part, change) for key, part in value.items()}
        if not isinstance(value, MutableMapping):
            return changed
        clone = copy.copy(value)
        clone.update(changed)
        return clone
    if type(value) in (list, tuple):
        return type(value)(map_leaves(part, change) for part in value)
    if isinstance(value, tuple) and hasattr(value, "_fields") and not hasattr(value, "to"):
        return type(value)(*(map_leaves(part, change) for part in value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and not hasattr(value, "to"):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, map_leaves(getattr(value, field.name), change))
        return record
    return change(value)


def fingerprints(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, bytes]]:
    """Yield the path and a digest of the contents of each leaf in `value`."""
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from fingerprints(part, f"{path}[{key!r}]", depth)
    elif isinstance(value, list | tuple):
        for number, part in enumerate(value):
            yield from fingerprints(part, f"{path}[{number}]", depth)
    elif isinstance(value, torch.Tensor):
        dense = value.detach().to_dense().cpu().contiguous()
        raw = dense.reshape(-1).view(torch.uint8).numpy().tobytes()
        yield path, blake2b(f"{value.dtype}{value.shape}".encode() + raw).digest()
    elif hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__"):
        array = np.asarray(value)
        raw = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
        yield path, blake2b(f"{array.dtype}{array.shape}".encode() + raw).digest()
    elif isinstance(value, bytes | bytearray | memoryview):
        yield path, blake2b(bytes(value)).digest()
    elif getattr(value, "__dict__", None) and not callable(value) and depth < _DEEPEST:
        for name, part in vars(value).items():
            yield from fingerprints(part, f"{path}.{name}", depth + 1)
    else:
        yield path, blake2b(repr(value).encode(errors="backslashreplace")).digest()
