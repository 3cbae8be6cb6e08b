"""One file on disk or in a store: which version it is, and any range of its bytes."""

import asyncio
import itertools
import os
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from obstore.store import LocalStore, ObjectStore

from aioloader._sources.shards.parts import Changed
from aioloader._util.seeds import derive
from aioloader.datasets import _aws
from aioloader.datasets._messages import STORE_ERRORS, explain, name_of
from aioloader.datasets._stores import check_process

ODD_KEY = re.compile(r"^/|//|(?:^|/)\.\.?(?:/|$)|[\x00-\x1f\x7f\ud800-\udfff]")
"""obstore cannot name these."""

_IDLE_ATTEMPTS = 5
_SAMPLES, _SAMPLE_BYTES = 16, 1 << 15


class Version(NamedTuple):
    size: int
    tag: str | None
    modified: float

    def is_like(self, other: "Version") -> bool:
        """Servers behind one name may disagree on the time."""
        return self[:2] == other[:2] if self.tag else self == other


class File(ABC):
    name: str
    """For messages, and with the version for the cache. It holds no secret."""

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


def file_in(store: ObjectStore, key: str, name: str | None = None) -> File:
    odd = ODD_KEY.search(key)
    # Only the store knows what a relative prefix stood for when it was made.
    if isinstance(store, LocalStore) and (odd or os.path.isabs(store.prefix or "/")):
        return LocalFile(os.path.join(store.prefix or "/", key))
    if not odd:
        return StoredFile(store, key, name)
    if _aws.can_reach(store):
        return OddS3File(store, key, name)
    raise ValueError(
        f"obstore cannot name {key!r} in {name_of(store)}; check it for a stray slash, dot or "
        "control character. On S3, aioloader's [aws] extra reads such keys"
    )


class StoredFile(File):
    def __init__(self, store: ObjectStore, key: str, name: str | None) -> None:
        self._store, self._key, self.name = store, key, name or f"{key!r} in {name_of(store)}"

    async def _asked(self, function: Any, *args: Any, **options: Any) -> Any:
        check_process()
        try:
            return await function(*args, **options)
        except STORE_ERRORS as error:
            failure = explain(error, f"read {self._key!r} from", self._store)
        raise failure

    async def head(self) -> Version:
        return _version(await self._asked(self._store.head_async, self._key))

    async def whole(self) -> tuple[Version, memoryview]:
        response = await self._asked(self._store.get_async, self._key)
        return _version(response.meta), memoryview(await self._asked(response.bytes_async))

    async def get(self, start: int, end: int, version: Version) -> memoryview:
        """obstore tries a request again by itself, and mostly a reply that breaks off as well."""
        response = await self._response(start, end, version)
        try:
            if len(data := memoryview(await response.bytes_async())) == end - start:
                return data
        except STORE_ERRORS:
            pass
        return await self._get_in_parts(start, end, version)

    async def _get_in_parts(self, start: int, end: int, version: Version) -> memoryview:
        """Keep what arrives, for as long as some does."""
        data, idle = bytearray(), 0
        while (before := start + len(data)) < end:
            response, failure = await self._response(before, end, version), None
            try:
                async for part in response.stream(min_chunk_size=1):
                    data += part
            except STORE_ERRORS as error:
                failure = explain(error, f"read {self._key!r} past {before:,} from", self._store)
            idle = 0 if start + len(data) > before else idle + 1
            if idle == _IDLE_ATTEMPTS:
                raise failure or OSError(f"the store sends nothing of {self.name} past {before:,}")
            await asyncio.sleep(0.05 * (2**idle - 1))
        if len(data) > end - start:
            raise OSError(f"the store sent more of {self.name} than was asked for")
        return memoryview(data)

    async def _response(self, start: int, end: int, version: Version) -> Any:
        try:
            options = {"range": (start, end)}
            response = await self._asked(self._store.get_async, self._key, options=options)
        except OSError as error:
            if re.search("status code: 416|Wanted range starting", str(error)):
                raise self.changed() from None
            raise
        if not version.is_like(_version(response.meta)):
            raise self.changed()
        return response


def _version(meta: Mapping[str, Any]) -> Version:
    return Version(meta["size"], meta["e_tag"], meta["last_modified"].timestamp())


class OddS3File(StoredFile):
    async def _called(self, method: Any, **options: str) -> Any:
        def call() -> Any:
            return method(_aws.Bucket(self._store), self._key, **options)  # type: ignore[arg-type]

        return await self._asked(asyncio.to_thread, call)

    async def head(self) -> Version:
        reply = await self._called(_aws.Bucket.head)
        return Version(reply["ContentLength"], reply["ETag"], reply["LastModified"].timestamp())

    async def get(self, start: int, end: int, version: Version) -> memoryview:
        reply, data = await self._called(_aws.Bucket.get, Range=f"bytes={start}-{end - 1}")
        if reply["ETag"] != version.tag:
            raise self.changed()
        return memoryview(data)

    whole = File.whole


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
