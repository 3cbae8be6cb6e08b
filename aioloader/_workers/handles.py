"""Open handles that give wrong answers when two threads use them at once."""

import asyncio
import contextlib
import io
import os
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakValueDictionary

from aioloader._workers.parts import cached

# Top-level package and class name, so that nothing has to be imported to recognise one.
_UNSAFE = {
    ("av", "InputContainer"),
    ("cv2", "VideoCapture"),
    ("decord", "VideoReader"),
    ("ftplib", "FTP"),
    ("http", "HTTPConnection"),
    ("lmdb", "Cursor"),
    ("lmdb", "Transaction"),
    ("mmap", "mmap"),
    ("netCDF4", "Dataset"),
    ("psycopg", "Cursor"),
    ("psycopg2", "cursor"),
    ("pymysql", "Connection"),
    ("pysam", "HTSFile"),
    ("rasterio", "DatasetBase"),
    ("socket", "socket"),
    ("soundfile", "SoundFile"),
    ("sqlite3", "Connection"),
    ("sqlite3", "Cursor"),
    ("tarfile", "TarFile"),
    ("tempfile", "_TemporaryFileWrapper"),
    ("torchcodec", "VideoDecoder"),
    ("torchvision", "VideoReader"),
}

# A ZipFile has a lock, but counts its open members outside it, which only the GIL makes atomic.
# In these releases it also skips a member's header from wherever another thread left the file.
SHARES_ZIP_FILES = not (
    sysconfig.get_config_var("Py_GIL_DISABLED")
    or (3, 12) <= sys.version_info < (3, 12, 9)
    or (3, 13) <= sys.version_info < (3, 13, 2)
)
if not SHARES_ZIP_FILES:
    _UNSAFE.add(("zipfile", "ZipFile"))


@cached
def names_of(kind: type) -> frozenset[tuple[str, str]]:
    return frozenset((str(c.__module__).partition(".")[0], c.__name__) for c in kind.__mro__)


def is_unsafe_kind(kind: type) -> bool:
    return issubclass(kind, io.IOBase | subprocess.Popen) or not _UNSAFE.isdisjoint(names_of(kind))


def is_unsafe(value: object) -> bool:
    kind: type = type(value)
    if issubclass(kind, io.IOBase):
        try:
            return not value.closed and bool(value.readable())  # type: ignore[attr-defined]
        except (OSError, ValueError):
            return False
    if issubclass(kind, subprocess.Popen):  # a reply goes to whichever thread reads first
        return bool(vars(value).get("stdin") and vars(value).get("stdout"))
    return not _UNSAFE.isdisjoint(names_of(kind))


def is_sqlite(value: object) -> bool:
    return any(package == "sqlite3" for package, _ in names_of(type(value)))


def minds_its_thread(value: object) -> bool:
    """Whether it may work only on the thread that made it."""
    return is_sqlite(value) or isinstance(value, asyncio.AbstractEventLoop)


def needs_this_thread(handle: Any) -> bool:
    """Whether `handle` works on the calling thread and refuses others, as sqlite3 does."""
    if not is_sqlite(handle):
        return False
    accepted = []

    def attempt() -> None:
        with contextlib.suppress(Exception):
            getattr(handle, "connection", handle).cursor().close()
            accepted.append(threading.get_ident())

    attempt()
    other = threading.Thread(target=attempt, name="aioloader-probe", daemon=True)
    other.start()
    other.join()
    return accepted == [threading.get_ident()]


class HandleLock:
    """The right to use one object, among all the loaders and passes that read it serially."""

    def __init__(self) -> None:
        self.lock = threading.RLock()


_locks: "WeakValueDictionary[tuple[int, int], HandleLock]" = WeakValueDictionary()


def locks_for(objects: Iterable[object]) -> list[HandleLock]:
    keys = sorted({(os.getpid(), id(value)) for value in objects})
    return [_locks.setdefault(key, HandleLock()) for key in keys]


@contextlib.contextmanager
def holding(locks: list[HandleLock]) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        for each in locks:
            held.enter_context(each.lock)
        yield
