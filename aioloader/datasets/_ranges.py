"""Reads byte ranges from anywhere in a dataset's files, for callers that block."""

import asyncio
import contextvars
import os
import threading
import uuid
import weakref
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeVar

from aioloader._sources.shards.background import Background
from aioloader.datasets._cache import Cache
from aioloader.datasets._files import File, LocalFile, Version, local_version
from aioloader.datasets._patterns import Catalog

T = TypeVar("T")

Range = tuple[int, int, int]
"""A file's number, a first offset, and the offset after the last."""

_MOST_REQUESTS = 64
_CACHED_BLOCK = 1 << 18


def for_each_file(catalog: Catalog, ask: Callable[[str, File], Awaitable[T]]) -> list[T]:
    """Await `ask(key, file)` for many files at a time, also from inside a running event loop."""
    results: dict[int, T] = {}
    numbers = iter(range(len(catalog)))

    async def work() -> None:
        for number in numbers:
            results[number] = await ask(catalog.keys[number], catalog[number].file())

    background = Background()
    try:
        background.wait(background.submit(_all_of, (work() for _ in range(_MOST_REQUESTS))))
    finally:
        background.stop()
    return [results[number] for number in range(len(catalog))]


async def _all_of(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Unlike a task group it raises the first error as it is, and unlike `gather` it cancels."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class RangeReader:
    """Any thread may use it, also after a fork. A file that is no longer `versions` is an error."""

    def __init__(self, catalog: Catalog, versions: Sequence[Version], cache: Cache | None) -> None:
        self._catalog, self._versions, self._cache = catalog, tuple(versions), cache
        files = (catalog[number].file() for number in range(len(catalog)))
        self._paths = tuple(file.name if isinstance(file, LocalFile) else None for file in files)
        self.name = uuid.uuid4().hex
        """Workers' copies of the reader have the same, and so share its connections."""
        self._on_disk = cache is None and all(self._paths)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another host has its own copies of local files, so there only the size must agree."""
        pairs = zip(self._paths, self._versions, strict=True)
        versions = [each._replace(tag=None, modified=0.0) if path else each for path, each in pairs]
        return RangeReader, (self._catalog, versions, self._cache)

    def read(self, ranges: Sequence[Range]) -> Sequence[bytes | memoryview]:
        if self._on_disk:
            return self._read_on_disk(ranges)
        downloads = _downloads_of(self)
        # Connections keep the context that opened them, and a worker's would keep its dataset.
        future = contextvars.Context().run(downloads.background.submit, downloads.read, ranges)
        try:
            return downloads.background.wait(future)
        finally:
            future.cancel()

    def start_downloads(self) -> "_Downloads":
        return _Downloads(self._catalog, self._versions, self._cache)

    def _read_on_disk(self, ranges: Sequence[Range]) -> list[bytes]:
        """Unlike a memory map, this waits for the disk without the GIL and keeps no file open."""
        places, found = defaultdict[int, list[int]](list), [b""] * len(ranges)
        for place, (number, _, _) in enumerate(ranges):
            places[number].append(place)
        for number, wanted in places.items():
            descriptor = os.open(path := str(self._paths[number]), _READ_FLAGS)
            try:
                for place in wanted:
                    _, start, end = ranges[place]
                    found[place] = _read_at(descriptor, end - start, start)
                if not self._versions[number].is_like(local_version(os.fstat(descriptor))):
                    raise LocalFile(path).changed()
            finally:
                os.close(descriptor)
        return found


def _seek_and_read(descriptor: int, size: int, offset: int) -> bytes:
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.read(descriptor, size)


_read_at = getattr(os, "pread", _seek_and_read)  # Windows has no pread
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)


class _Downloads:
    """A reader's thread for downloads in one process, which alone uses the files."""

    def __init__(self, catalog: Catalog, versions: Sequence[Version], cache: Cache | None) -> None:
        self._catalog, self._versions, self._cache = catalog, versions, cache
        self._files: dict[int, tuple[File, Version]] = {}
        self._requests = asyncio.Semaphore(_MOST_REQUESTS)
        self.background = Background()
        # The first call starts the thread, and must come before other threads can submit.
        contextvars.Context().run(self.background.submit, asyncio.sleep, 0)
        weakref.finalize(self, self.background.stop).atexit = False

    async def read(self, ranges: Sequence[Range]) -> list[memoryview]:
        blocks = [self._blocks_of(*each) for each in ranges]
        wanted = list({block for some in blocks for block in some})
        data = dict(zip(wanted, await _all_of(self._get(*each) for each in wanted), strict=True))
        return [
            _joined([data[block] for block in some])[start - some[0][1] : end - some[0][1]]
            for (_, start, end), some in zip(ranges, blocks, strict=True)
        ]

    def _blocks_of(self, number: int, start: int, end: int) -> list[Range]:
        """The cache keeps whole blocks, so that they serve any other range too."""
        if self._cache is None:
            return [(number, start, end)]
        starts = range(start - start % _CACHED_BLOCK, end, _CACHED_BLOCK)
        return [(number, at, min(at + _CACHED_BLOCK, self._versions[number].size)) for at in starts]

    async def _get(self, number: int, start: int, end: int) -> memoryview:
        async with self._requests:
            file, version = self._files.get(number) or await self._open(number)
            if self._cache is None:
                return await file.get(start, end, version)
            return await self._cache.get(file, start, end, version)

    async def _open(self, number: int) -> tuple[File, Version]:
        """The cache needs the whole version of a local file, which a pickle leaves out."""
        file, version = self._catalog[number].file(), self._versions[number]
        if isinstance(file, LocalFile) and not version.is_like(version := await file.head()):
            raise file.changed()
        return self._files.setdefault(number, (file, version))


def _joined(parts: Sequence[memoryview]) -> memoryview:
    return parts[0] if len(parts) == 1 else memoryview(b"".join(parts))


class _Started:
    """The downloads of one process. They end once no reader that has used them is left.

    They are kept here so that reading changes nothing in a dataset.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_name = weakref.WeakValueDictionary[str, _Downloads]()
        self._by_reader = weakref.WeakKeyDictionary[RangeReader, _Downloads]()

    def of(self, reader: RangeReader) -> _Downloads:
        with self._lock:
            downloads = self._by_name.get(reader.name) or reader.start_downloads()
            self._by_name[reader.name] = self._by_reader[reader] = downloads
        return downloads


_started: dict[int, _Started] = {}
"""By process id, since a forked child has none of its parent's threads."""


def _downloads_of(reader: RangeReader) -> _Downloads:
    return (_started.get(pid := os.getpid()) or _started.setdefault(pid, _Started())).of(reader)
