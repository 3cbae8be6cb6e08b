"""A folder of downloaded byte ranges, which the processes on a host share.

An entry is written under one lock and then renamed, so nobody sees a part of it. The total is
raised before the write, so after a crash it is too high, never too low. A checksum covers what a
power cut may leave. Reading takes no lock.
"""

import asyncio
import contextlib
import hashlib
import logging
import os
import re
import zlib
from pathlib import Path
from typing import Any, Self

from filelock import FileLock

from aioloader._options import check_int
from aioloader.datasets._files import File, Version

_ENTRY = re.compile("[0-9a-f]{64}")
_TOTAL_BYTES, _CHECKSUM_BYTES = 20, 4
_KEPT_SHARE = 0.9
"""Making room looks at every entry, so it makes enough for many."""
_LOCK_SECONDS = 30.0

_log = logging.getLogger("aioloader")


class Cache:
    def __init__(self, folder: Path, limit: int | None) -> None:
        self._folder, self._limit = folder, limit
        self._complained = False

    @classmethod
    def of(cls, cache: Any, cache_bytes: Any) -> Self | None:
        check_int("cache_bytes", cache_bytes, least=1, optional=True)
        if cache is None:
            if cache_bytes is not None:
                raise ValueError("cache_bytes= limits a cache; also give cache=, a local folder")
            return None
        if not isinstance(cache, str | os.PathLike):
            raise TypeError(f"cache must be the path of a local folder, not {cache!r}")
        if not (path := os.fspath(cache)) or "://" in path:
            raise ValueError("cache must be the path of a local folder, not a URL or empty text")
        folder = Path(path).expanduser().absolute() / "aioloader-1"
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            raise NotADirectoryError(f"cache= must name a folder, and {path} is not one") from None
        except PermissionError:
            raise PermissionError(f"cannot write to {path}; give cache= another folder") from None
        except OSError:
            pass  # the disk is full, which the first write reports
        return cls(folder, None if cache_bytes is None else int(cache_bytes))

    async def get(self, file: File, start: int, end: int, version: Version) -> memoryview:
        path = self._path(file.identity, _checked(file, version), start, end)
        if (data := await asyncio.to_thread(self._read, path)) is None:
            data = await file.get(start, end, version)
            await asyncio.to_thread(self._write, path, data)
        return data

    async def whole(self, file: File) -> bytes:
        """The entry begins with its version, so a file that has none costs one request."""
        path = self._path(file.identity)
        if (entry := await asyncio.to_thread(self._read, path)) is not None:
            label = _label(await file.head())
            if entry[: len(label)] == label:
                return bytes(entry[len(label) :])
        version, data = await file.whole()
        await asyncio.to_thread(self._write, path, _label(_checked(file, version)) + data)
        return bytes(data)

    def _path(self, *identity: object) -> Path:
        name = hashlib.sha256(ascii(identity).encode()).hexdigest()
        return self._folder / name[:2] / name

    def _read(self, path: Path) -> memoryview | None:
        try:
            entry = memoryview(path.read_bytes())
        except OSError:
            return None
        data = entry[:-_CHECKSUM_BYTES]
        if entry[-_CHECKSUM_BYTES:] != _checksum(path, data):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return data

    def _write(self, path: Path, data: bytes | memoryview) -> None:
        size, checksum = len(data) + _CHECKSUM_BYTES, _checksum(path, data)
        if self._limit is not None and size + _TOTAL_BYTES > self._limit:
            return
        incoming = self._folder / "incoming"
        # Without flock, a process that was killed on another host can leave the lock held for ever.
        patience = 0 if self._complained else _LOCK_SECONDS
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self._folder / "lock").acquire(patience, poll_interval=0.001):
                incoming.unlink(missing_ok=True)
                with contextlib.suppress(FileNotFoundError):  # another rank came first
                    size -= path.stat().st_size
                    path.unlink()
                self._reserve(size, len(data) + _CHECKSUM_BYTES)
                try:
                    with incoming.open("wb") as file:
                        file.writelines([data, checksum])
                    incoming.replace(path)
                finally:
                    incoming.unlink(missing_ok=True)
        except OSError as error:
            if not self._complained:
                self._complained = True
                _log.warning(
                    "reading on without adding to the cache in %s: %s", path.parents[2], error
                )

    def _reserve(self, growth: int, size: int) -> None:
        """Add `growth` to the total, for an entry of `size` that is not there yet."""
        with open(os.open(self._folder / "total", os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
            text = file.read()
            total = int(text) + growth if text.isdigit() else None
            if total is None or (self._limit is not None and total > self._limit):
                total = self._made_room(size)
            file.seek(0)
            file.write(b"%0*d" % (_TOTAL_BYTES, max(total, size)))
            file.truncate()

    def _made_room(self, size: int) -> int:
        """Count again, and remove what was used longest ago. Return the total with `size`."""
        entries = []
        for folder, _, names in os.walk(self._folder):
            for name in filter(_ENTRY.fullmatch, names):
                status = os.stat(path := os.path.join(folder, name))
                entries.append((status.st_mtime_ns, status.st_size, path))
        total = _TOTAL_BYTES + size + sum(entry[1] for entry in entries)
        if self._limit is not None and total > self._limit:
            for _, freed, path in sorted(entries):
                if total <= _KEPT_SHARE * self._limit:
                    break
                os.unlink(path)
                total -= freed
        return total


def _checked(file: File, version: Version) -> Version:
    if not (version.tag or version.modified):
        raise ValueError(
            f"the server gives {file.name} no ETag or Last-Modified, so a cache could not tell "
            "when it changes; leave cache= out"
        )
    return version


def _label(version: Version) -> bytes:
    return hashlib.sha256(ascii(tuple(version)).encode()).digest()


def _checksum(path: Path, data: bytes | memoryview) -> bytes:
    return zlib.crc32(data, zlib.crc32(path.name.encode())).to_bytes(_CHECKSUM_BYTES)
