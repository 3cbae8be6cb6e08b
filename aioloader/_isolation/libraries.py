"""Libraries that assume a worker is a process of its own."""

import importlib
import os
import sys
import threading
from collections.abc import Container
from typing import Any, Self
from weakref import WeakValueDictionary

from aioloader._isolation import patching
from aioloader._isolation.worker_info import IDENTITY

_adapted: set[str] = set()


def adapt(names_used: Container[str]) -> None:
    """Adapt the libraries that are loaded, or that the dataset's methods will import."""
    if "lmdb" not in _adapted and ("lmdb" in sys.modules or "lmdb" in names_used):
        try:
            lmdb = importlib.import_module("lmdb")
        except ImportError:
            pass
        else:
            _adapted.add("lmdb")
            lmdb.open = _LmdbOpener(lmdb.open)  # type: ignore[attr-defined]
    if "fsspec" not in _adapted and hasattr(sys.modules.get("fsspec.asyn"), "reset_lock"):
        _adapted.add("fsspec")
        patching.redirect(sys.modules["fsspec.asyn"].reset_lock, _keep_fsspec_loop)


def _keep_fsspec_loop(original: Any) -> None:
    """Hugging Face streams discard fsspec's loop in a worker, as is needed after a fork."""
    if IDENTITY.get() is None:
        original()


class _LmdbOpener:
    """`lmdb.open` for workers: a process may open an environment only once, so they share it."""

    def __init__(self, original: Any) -> None:
        self.__wrapped__ = original
        self._lock = threading.RLock()
        self._open: WeakValueDictionary[tuple[int, str], Any] = WeakValueDictionary()

    def __call__(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        key = (os.getpid(), os.path.realpath(os.fsdecode(path)))
        with self._lock:
            opened = self._open.get(key)
            if opened is None:
                environment = self.__wrapped__(path, *args, **kwargs)
                if IDENTITY.get() is None:
                    return environment
                opened = self._open[key] = _Opened(environment, self._lock)
            return _LmdbUser(opened)


class _Opened:
    """Closes the environment when its last user lets go."""

    def __init__(self, environment: Any, lock: threading.RLock) -> None:
        self.environment = environment
        self.lock = lock

    def __del__(self) -> None:
        with self.lock:
            self.environment.close()


class _LmdbUser:
    def __init__(self, opened: _Opened) -> None:
        self._opened: _Opened | None = opened

    def __getattr__(self, name: str) -> Any:
        if self._opened is None:
            raise sys.modules["lmdb"].Error("Attempt to operate on a closed environment")
        return getattr(self._opened.environment, name)

    def close(self) -> None:
        if self._opened is not None:
            with self._opened.lock:
                self._opened = None

    __del__ = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
