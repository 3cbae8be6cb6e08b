"""Walks over the nested containers that samples and batches are made of."""

import copy
import dataclasses
import enum
import functools
import io
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping
from hashlib import blake2b
from inspect import ismemberdescriptor
from typing import Any, cast

import numpy as np
import torch

_DEEPEST = 8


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


def fingerprints(value: Any, *, addresses: bool = True) -> Iterator[tuple[str, bytes]]:
    """Yield the path and a digest of the contents of each leaf in `value`.

    An object that shows no contents is known by its address, or without `addresses` by its type.
    """
    pending: list[tuple[str, Any, tuple[int, ...]]] = [("", value, ())]
    while pending:
        path, value, above = pending.pop()
        members = [] if id(value) in above or len(above) > 2 * _DEEPEST else _members(value)
        pending += [(path + step, part, (*above, id(value))) for step, part in reversed(members)]
        if not members:
            try:
                contents = _contents(value, addresses)
            except Exception:  # such as a tensor on the meta device
                contents = f"{type(value)}{getattr(value, 'shape', '')}".encode()
            yield path, blake2b(contents).digest()


def _members(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", part) for key, part in value.items()]
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object):
        parts = value.ravel() if isinstance(value, np.ndarray) else value
        return [(f"[{number}]", part) for number, part in enumerate(parts)]
    plain = isinstance(value, str | bytes | int | float | enum.Enum | io.BytesIO)
    if plain or callable(value) or _is_array(value):
        return []
    return [(f".{name}", part) for name, part in fields_of(value).items()]


def fields_of(value: Any) -> dict[str, Any]:
    """An object's attributes, in slots or not."""
    slotted = {name: getattr(value, name, None) for name in _slots(cast(Hashable, type(value)))}
    return {**slotted, **getattr(value, "__dict__", {})}


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> list[str]:
    bases = kind.__mro__ if hasattr(kind, "__slots__") else ()
    return [name for base in bases for name, m in vars(base).items() if ismemberdescriptor(m)]


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__")


def _contents(value: Any, addresses: bool) -> bytes:
    if isinstance(value, torch.Tensor):
        dense = value.detach().to_dense().cpu()
        copied = torch.empty(dense.numel(), dtype=dense.dtype, device="cpu").copy_(dense.flatten())
        return f"{value.dtype}{value.shape}".encode() + copied.view(torch.uint8).numpy().tobytes()
    if _is_array(value):
        array = np.asarray(value)
        raw = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
        return f"{array.dtype}{array.shape}".encode() + raw
    if isinstance(value, bytes | bytearray | memoryview | io.BytesIO):
        return value.getvalue() if isinstance(value, io.BytesIO) else bytes(value)
    text = repr(value)
    if not addresses and not isinstance(value, str):
        text = re.sub(" at 0x[0-9a-fA-F]+", "", text)
    return text.encode(errors="backslashreplace")
