"""Cheap digests that tell one sample from another, alike in every process."""

import io
import itertools
import os
from collections.abc import Mapping
from numbers import Number
from typing import Any
from zlib import crc32

import numpy as np
import torch

from aioloader._util.tree import fields_of

_WHOLE_BYTES = 1 << 20
_ELEMENTS = 256
_PARTS = 16
_FIELDS = 64
_DEEPEST = 4


def digest(value: Any, before: int = 0, depth: int = 0) -> int:
    """Large values are judged by evenly spread parts. What cannot be read counts for nothing."""
    kind = type(value)
    if kind is int or kind is float or value is None or isinstance(value, Number):
        return (
            crc32(str(value).encode(), before) if kind is not int else crc32(b"%x" % value, before)
        )
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str | bytes | bytearray):
        some = value[:: len(value) // _ELEMENTS + 1] + value[-_PARTS:]  # type: ignore[operator]
        raw = some.encode(errors="surrogatepass") if isinstance(some, str) else some
        return crc32(raw, before + len(value))
    if depth > _DEEPEST:
        return before
    try:
        return _of_parts(value, before, depth + 1)
    except Exception:
        return before


def _of_parts(value: Any, before: int, depth: int) -> int:
    if isinstance(value, torch.Tensor):
        if not value.is_cpu:
            return before
        value = (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    elif hasattr(type(value), "to_numpy"):  # a row or column of a table
        value = value.to_numpy()
    elif isinstance(value, io.BytesIO | io.StringIO):
        return digest(value.getvalue(), before)
    if isinstance(value, np.ndarray | np.generic):
        whole = value.nbytes <= _WHOLE_BYTES and not value.dtype.hasobject
        some = value if whole else value.flat[:: value.size // _ELEMENTS + 1]
        if not some.dtype.hasobject:
            return crc32(some.tobytes(), before + value.size)
        value = some.tolist()
    if isinstance(value, list | tuple):
        for part in value[:: len(value) // _PARTS + 1]:
            before = digest(part, before, depth)
        return before + len(value) & 0xFFFFFFFF
    if hasattr(type(value), "getbands"):
        return digest(_image_content(value), digest((value.mode, value.size), before))
    if not isinstance(value, Mapping):
        # Private attributes often hold what belongs to one process, such as caches and ids.
        value = {name: part for name, part in fields_of(value).items() if name[0] != "_"}
    # The sum, because keys that came from a set have another order in each process.
    fields = value.items() if len(value) <= _FIELDS else ()
    total = sum(digest(part, digest(key), depth) for key, part in itertools.islice(fields, _FIELDS))
    return crc32(b"%x" % (total + len(value)), before)


def _image_content(image: Any) -> Any:
    """A Pillow image is never decoded here, since that would undo a later `draft()`."""
    if name := getattr(image, "filename", None):
        return os.path.basename(name)
    if getattr(image, "tile", None):
        return image.fp if isinstance(image.fp, io.BytesIO) else None
    return image.resize((8, 8), 0).tobytes()
