"""Walks over the nested containers that samples and batches are made of."""

import copy
import dataclasses
import enum
import functools
import io
import operator
import re
from collections import UserDict, UserList, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, MutableSequence
from hashlib import blake2b
from inspect import ismemberdescriptor
from typing import Any, cast

import numpy as np
import torch

_DEEPEST = 8


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """Rebuild `value` with `change` applied to everything in it that is not a container.

    An object with a `to` method is no container, whatever it holds: only it knows how it moves. A
    container in which nothing changes is returned as it is.
    """
    parts = _parts(value)
    if parts is None:
        return change(value)
    changed = {key: map_leaves(part, change) for key, part in parts.items()}
    if all(map(operator.is_, changed.values(), parts.values())):
        return value
    if isinstance(value, tuple):
        kind: Any = type(value)
        return kind(*changed.values()) if hasattr(kind, "_fields") else kind(changed.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return changed
    clone = copy.copy(value)
    if isinstance(value, MutableMapping):
        clone.update(changed)
        return clone
    put = operator.setitem if isinstance(value, MutableSequence) else object.__setattr__
    for key, part in changed.items():
        put(clone, key, part)
    return clone


def _parts(value: Any) -> dict[Any, Any] | None:
    """A container's items by key, index or field name."""
    kind = type(value)
    # The `to` of transformers' BatchEncoding works in place, waits, and passes over nested lists.
    if hasattr(kind, "to") and not (issubclass(kind, UserDict) and _is_transformers(kind)):
        return None
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, list | tuple | deque | UserList):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
    return None


def _is_transformers(kind: Any) -> bool:
    return str(getattr(kind.to, "__module__", "")).startswith("transformers.")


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
