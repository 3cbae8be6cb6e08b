"""A pool of sub-interpreters, each with its own GIL, for pure-Python transforms."""

import concurrent.futures
import functools
import importlib
import io
import marshal
import os
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from types import CodeType, FunctionType, ModuleType
from typing import Any

try:
    import cloudpickle
except ImportError:
    raise ImportError(
        "executor='interpreter' needs cloudpickle; install aioloader with its [interpreters] extra"
    ) from None

from aioloader._rng.contexts import RngContext
from aioloader._rng.global_draws import Routed
from aioloader._rng.kept_generators import Kept
from aioloader._runners import guest
from aioloader._runners.executors import Done, with_remote_traceback

_BOOTSTRAP = """
import importlib.util, sys
sys.path[:] = {path!r}
spec = importlib.util.spec_from_file_location("aioloader_guest", {file!r})
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
sys.modules[spec.name].begin()
"""
_CALL = "__import__('aioloader_guest').run(*arguments)"
_THREADS = "aioloader-interpreter"

_fork_lock = threading.Lock()
_started: weakref.WeakSet[Executor] = weakref.WeakSet()
_registry_lock = threading.Lock()  # cloudpickle's list of modules to send by value is global


class _Pool(Executor):
    """Python crashes in a child that is forked while a sub-interpreter exists.

    So a fork ends the interpreters, once their work is done, and the next chunk starts new ones.
    """

    def __init__(self, size: int) -> None:
        self._size, self._closed = size, False
        self._source = _BOOTSTRAP.format(path=list(map(str, sys.path)), file=guest.__file__)
        self._inner: Any = None

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        with _fork_lock:
            if self._closed:
                raise RuntimeError("the loader's interpreters have been shut down")
            if self._inner not in _started:
                self._inner = getattr(concurrent.futures, "InterpreterPoolExecutor")(  # noqa: B009
                    self._size, _THREADS, initializer=exec, initargs=(self._source, {})
                )
                _started.add(self._inner)
            future: Future[Any] = self._inner.submit(fn, *args, **kwargs)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._closed = True
        if self._inner is not None:
            self._inner.shutdown(wait, cancel_futures=cancel_futures)


def start_pool(size: int) -> Executor:
    _watch_forks()
    return _Pool(size)


@functools.cache
def _watch_forks() -> None:
    if hasattr(os, "register_at_fork"):
        # Hooks run in reverse. That of concurrent.futures takes a lock that `submit` needs.
        importlib.import_module("concurrent.futures.thread")
        release = _fork_lock.release
        os.register_at_fork(before=_end_all, after_in_parent=release, after_in_child=release)


def _end_all() -> None:
    _fork_lock.acquire()
    for pool in list(_started):
        pool.shutdown(wait=False)
    _started.clear()
    for thread in threading.enumerate():  # each ends its interpreter, those of closed pools too
        if thread.name.startswith(_THREADS):
            thread.join()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends the program's own code by value, since its modules may import torch."""

    def __init__(self, subject: str, classes: dict[str, type], kept: list[Kept]) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file)
        self._subject, self._classes, self._kept = subject, classes, kept
        self._registered: list[ModuleType] = []

    def dumps(self, value: Any) -> bytes:
        with _registry_lock:
            try:
                self.dump(value)
            finally:
                for module in self._registered:
                    cloudpickle.unregister_pickle_by_value(module)
        return self._file.getvalue()

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, Kept) or value.kind != "python":
            return None
        if value not in self._kept:
            self._kept.append(value)
        return self._kept.index(value)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle drops the file's name
        if isinstance(value, ModuleType):
            name = value.__name__
        elif isinstance(value, Routed):
            name = value.__reduce__()[1][0].partition(":")[0]
        else:
            name = getattr(value, "__module__", None) or type(value).__module__
        if (package := name.partition(".")[0]) in guest.UNLOADABLE:
            raise TypeError(f"{self._subject} needs {package}, {guest.UNLOADABLE_ADVICE}")
        if isinstance(value, type | FunctionType) and _is_users(name):
            module = sys.modules.get(name)
            if module is not None and name not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                self._registered.append(module)
        if isinstance(value, type) and (_is_users(name) or "<locals>" in value.__qualname__):
            self._classes[guest.class_name(value)] = value
        return super().reducer_override(value)


def _is_users(module: str) -> bool:
    """Whether a module is the program's own, which an interpreter may not be able to import."""
    if module.partition(".")[0] in sys.stdlib_module_names:
        return False
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    return "site-packages" not in path and "dist-packages" not in path


class _Unpickler(pickle.Unpickler):
    def __init__(self, raw: bytes, classes: dict[str, type]) -> None:
        super().__init__(io.BytesIO(raw))
        self._classes = classes

    def persistent_load(self, name: str) -> type:
        return self._classes[name]


class OnInterpreters:
    def __init__(self, pool: Executor, transform: Any, routed: bool) -> None:
        self._pool = pool
        self._routed = routed
        self._classes: dict[str, type] = {}
        self._kept: list[Kept] = []
        self._transform = _Pickler("the transform", self._classes, self._kept).dumps(transform)

    def submit(
        self, transform: Any, samples: list[Any], key: int, positions: Sequence[int]
    ) -> Future[Any]:
        salts = ["", *(kept.salt for kept in self._kept)] if self._routed else []
        seeds = ([RngContext(key, at).seed("python", salt) for salt in salts] for at in positions)
        pairs = list(zip(samples, seeds, strict=True))
        chunk = _Pickler("a sample", self._classes, []).dumps(pairs)
        arguments = (self._transform, chunk, " ".join(self._classes.copy()))
        return self._pool.submit(eval, _CALL, {"arguments": arguments})

    def unpack(self, result: bytes) -> Done:
        values, pickled_error, text, seconds = _Unpickler(result, self._classes).load()
        try:
            error = _Unpickler(pickled_error, self._classes).load()
        except Exception:  # a constructor that does not take the exception's own args
            error = RuntimeError(text.strip().splitlines()[-1])
        return values, with_remote_traceback(error, text), seconds
