"""One file on disk or in a store: which version it is, and any range of its bytes."""

import asyncio
import itertools
import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

from aioloader._sources.shards.parts import Changed
from aioloader._util.seeds import derive
from aioloader.datasets._outages import Health, Patience, Unavailable

_SAMPLES, _SAMPLE_BYTES = 16, 1 << 15


class Version(NamedTuple):
    size: int
    tag: str | None
    modified: float

    def is_like(self, other: "Version") -> bool:
        """Servers behind one name may disagree on the time, or leave a tag out or weaken it."""
        if self.size != other.size:
            return False
        if self.tag and other.tag:
            return self.tag.removeprefix("W/") == other.tag.removeprefix("W/")
        return self.modified == other.modified or not (self.modified and other.modified)


class File(ABC):
    name: str
    """For messages. It holds no secret."""

    @property
    def identity(self) -> str:
        """What tells it from other files. The cache stores only a hash of this."""
        return self.name

    @abstractmethod
    async def head(self) -> Version: ...

    @abstractmethod
    async def get(self, start: int, end: int, version: Version) -> memoryview:
        """Exactly those bytes of that version."""

    async def whole(self) -> tuple[Version, memoryview]:
        version = await self.head()
        data = await self.get(0, version.size, version) if version.size else memoryview(b"")
        return version, data

    async def stamp(self, version: Version) -> int:
        """What a checkpoint knows the contents by."""
        if version.tag or version.modified:
            return derive(version.size, version.tag or str(version.modified))
        samples = (self.get(*each, version) for each in _sampled(version.size))
        return _stamp_of(version.size, await asyncio.gather(*samples))

    def changed(self) -> Changed:
        return Changed(f"{self.name} changed while it was being read; start the epoch again")


class RemoteFile(File):
    """Every request rides out an outage, and a reply that breaks off goes on from its offset."""

    def __init__(self, name: str, patience: Patience, health: Health) -> None:
        self.name, self._patience, self._health = name, patience, health

    @abstractmethod
    async def _head(self) -> Version:
        """One attempt, which raises `Unavailable` if another may succeed."""

    @abstractmethod
    async def _range(self, start: int, end: int, version: Version) -> memoryview:
        """One attempt. It returns what arrived from `start` on, which may be less than all."""

    async def _whole(self) -> tuple[Version, memoryview] | None:
        """One attempt at the file in a single request. `None` leaves it to be read by ranges."""
        return None

    async def head(self) -> Version:
        return await self._patience.ask(self._health, self._head)

    async def whole(self) -> tuple[Version, memoryview]:
        return await self._patience.ask(self._health, self._whole) or await super().whole()

    async def get(self, start: int, end: int, version: Version) -> memoryview:
        parts: list[memoryview] = []
        while start < end:
            if parts:
                self._patience.note_retry()
            parts.append(await self._patience.ask(self._health, self._some, start, end, version))
            start += len(parts[-1])
        return parts[0] if len(parts) == 1 else memoryview(b"".join(parts))

    async def _some(self, start: int, end: int, version: Version) -> memoryview:
        if not (data := await self._range(start, end, version)):
            error = OSError(f"the store sends nothing of {self.name} past offset {start:,}")
            raise Unavailable(error, answered=True)
        if len(data) > end - start:
            raise OSError(f"the store sent more of {self.name} than was asked for")
        return data


class LocalFile(File):
    def __init__(self, path: str) -> None:
        self.name = path

    async def head(self) -> Version:
        return local_version(await asyncio.to_thread(os.stat, self.name))

    async def get(self, start: int, end: int, version: Version) -> memoryview:
        def read() -> memoryview:
            with open(self.name, "rb") as file:
                file.seek(start)
                data = file.read(end - start)
                if not version.is_like(local_version(os.fstat(file.fileno()))):
                    raise self.changed()
            return memoryview(data)

        return await asyncio.to_thread(read)

    async def stamp(self, version: Version) -> int:
        def read() -> int:
            with open(self.name, "rb", buffering=0) as file:
                return local_stamp(file, version.size)

        return await asyncio.to_thread(read)


def local_version(status: os.stat_result) -> Version:
    """A copy may restore mtime, so a cache also goes by ctime. `chmod` moves that, harmlessly."""
    return Version(status.st_size, f"{status.st_ino}-{status.st_mtime_ns}", status.st_ctime)


def local_stamp(file: Any, size: int) -> int:
    """By samples of the contents and not by the time, so that a copy on another host is alike."""

    def read(start: int, end: int) -> Any:
        file.seek(start)
        return file.read(end - start)

    return _stamp_of(size, itertools.starmap(read, _sampled(size)))


def _sampled(size: int) -> list[tuple[int, int]]:
    count, last = min(_SAMPLES, size // _SAMPLE_BYTES + 1), max(0, size - _SAMPLE_BYTES)
    starts = [last * number // max(1, count - 1) for number in range(count if size else 0)]
    return [(start, min(start + _SAMPLE_BYTES, size)) for start in starts]


def _stamp_of(size: int, samples: Iterable[bytes | memoryview]) -> int:
    checksum = 0
    for sample in samples:
        checksum = zlib.crc32(sample, checksum)
    return derive(size, checksum)
