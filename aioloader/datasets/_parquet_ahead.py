"""Decodes a row group on another thread, from a copy of its bytes. pyarrow needs no GIL for it."""

import asyncio
import io
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from aioloader._sources.shards.background import Background
from aioloader.datasets._contents import Contents, Reader
from aioloader.datasets._downloads import Range

Decode = Callable[[io.RawIOBase], Iterator[Any]]
"""Gives a row group's record batches from a file."""


class Ahead:
    def __init__(
        self,
        contents: Contents,
        ranges: Sequence[Range],
        decode: Decode,
        background: Background,
        most_bytes: float,
    ) -> None:
        columns = {start: Reader(contents, start, end).read() for start, end in ranges}
        file, self._background = _Columns(columns, contents.size), background
        self._future: Future[Iterator[Any] | None]
        self._future = background.submit(asyncio.to_thread, _decoded, decode, file, most_bytes)

    def batches(self) -> Iterator[Any] | None:
        """`None` if it failed. Which rows come before a fault must not depend on who met it."""
        return self._background.wait(self._future)


def _decoded(decode: Decode, file: io.RawIOBase, most_bytes: float) -> Iterator[Any] | None:
    """A dictionary can make a row group much larger than its footer says, so it may stop early."""
    try:
        batches, done = decode(file), []
        while most_bytes > 0 and (batch := next(batches, None)) is not None:
            done.append(batch)
            most_bytes -= batch.get_total_buffer_size()
    except Exception:
        return None
    return itertools.chain((done.pop(0) for _ in range(len(done))), batches)


class _Columns(io.RawIOBase):
    """A file of which only whole column chunks can be read, each once."""

    def __init__(self, columns: dict[int, bytes], size: int) -> None:
        self._columns, self._size, self._offset = columns, size, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._size)[whence]
        return self._offset

    def read(self, size: int = -1) -> bytes:
        return self._columns.pop(self._offset)
