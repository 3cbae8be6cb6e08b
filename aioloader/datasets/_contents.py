"""A file's bytes as the formats read them."""

import io
import os
import weakref
from abc import ABC, abstractmethod
from typing import Any

from aioloader._sources.shards.background import Background, Stopped
from aioloader._sources.shards.parts import Changed
from aioloader.datasets._files import LocalFile, local_stamp, local_version

_BUFFER_BYTES = 1 << 18


class Contents(ABC):
    """Used by the reader alone."""

    size = 0
    """Known once it is open."""
    failure: Exception | None = None
    """The disk or the store failed, which says nothing about the file."""

    def open(self) -> int:
        """Return the stamp. It may be called again."""
        return self._noting_failure(self._open)

    def read_into(self, buffer: memoryview, offset: int) -> int:
        """At least one byte, unless `offset` is the end."""
        return self._noting_failure(self._read_into, buffer, offset) if offset < self.size else 0

    def _noting_failure(self, function: Any, *args: Any) -> int:
        try:
            return int(function(*args))
        except Exception as error:
            self.failure = error
            raise

    @abstractmethod
    def _open(self) -> int: ...

    @abstractmethod
    def _read_into(self, buffer: memoryview, offset: int) -> int: ...

    @abstractmethod
    def close(self) -> None: ...

    def has(self, start: int, end: int) -> bool:
        """Whether those bytes can be read without waiting for a store."""
        return 0 <= start < end <= self.size

    def pass_over(self, offset: int) -> None:  # noqa: B027
        """Nothing before `offset` will be read."""

    def stream(self, start: int = 0, end: int | None = None, name: str = "") -> io.BufferedReader:
        """A file that stands at `start`. It reads nothing past `end`."""
        size = _BUFFER_BYTES if end is None else max(1, min(_BUFFER_BYTES, end - start))
        return io.BufferedReader(Reader(self, start, end, name), size)


class Reader(io.RawIOBase):
    mode = "rb"

    def __init__(
        self, contents: Contents, start: int = 0, end: int | None = None, name: str = ""
    ) -> None:
        self._contents, self._offset, self.name = contents, start, name
        self._end = contents.size if end is None else end

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        offset += (0, self._offset, self._contents.size)[whence]
        if offset < 0:
            raise OSError("cannot seek to before the start of the file")
        self._offset = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        view, count = memoryview(buffer).cast("B"), 0
        if (room := min(len(view), self._end - self._offset)) > 0:
            count = self._contents.read_into(view[:room], self._offset)
        self._offset += count
        return count

    def read(self, size: int = -1) -> Any:
        """All of `size` if the file has it, as pyarrow expects."""
        left = max(0, self._end - self._offset)
        view, count = memoryview(data := bytearray(left if size < 0 else min(size, left))), 0
        while count < len(data):
            count += self.readinto(view[count:])
        return data

    def readall(self) -> bytes:
        return bytes(self.read())


class OnDisk(Contents):
    def __init__(self, file: LocalFile, background: Background) -> None:
        self._file, self._background = file, background
        self._handle: Any = None

    def _open(self) -> int:
        if self._handle is None:
            handle = open(self._file.name, "rb", buffering=0)  # noqa: SIM115
            weakref.finalize(self, handle.close)  # a pass on the consumer's thread is just dropped
            self._version = local_version(os.fstat(handle.fileno()))
            self.size = self._version.size
            self._stamp, self._handle = local_stamp(handle, self.size), handle
        return self._stamp

    def _read_into(self, buffer: memoryview, offset: int) -> int:
        if self._background.stopped:
            raise Stopped
        self._handle.seek(offset)
        count: int = self._handle.readinto(buffer)
        if not count or not self._version.is_like(local_version(os.fstat(self._handle.fileno()))):
            raise self._file.changed()
        return count

    def close(self) -> None:
        if self._handle is not None:
            self._handle.close()


def check_stamp(name: str, saved: int | None, now: int) -> None:
    if saved not in (None, now):
        raise Changed(
            f"cannot resume: {name} has changed since the state was saved. Put it back, or start "
            "an epoch of the new data with set_epoch()"
        )
