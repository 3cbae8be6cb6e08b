"""The private event loop.

There is one for the process, so that loaders over the same dataset can share its clients. It
lasts as long as anything holds it.
"""

import asyncio
import contextlib
import contextvars
import functools
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

from aioloader._runners.inherited import Inherited
from aioloader._runners.pool import Thread

if sys.platform == "win32":
    new_event_loop = asyncio.new_event_loop
else:
    try:
        from uvloop import new_event_loop
    except ImportError:
        new_event_loop = asyncio.new_event_loop  # type: ignore[assignment]

_MOST_HELPERS = 256


class _Errand:
    pass


class PrivateLoop:
    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop = new_event_loop()
        self.holders: set[object] = set()
        self.pid = os.getpid()
        self.lock = threading.RLock()  # a finaliser may release while this thread acquires
        self.ending = False
        self._end = self.loop.create_future()
        self.thread = Thread("loop", self._run)

    def _run(self) -> None:
        self.loop.set_default_executor(_DaemonExecutor())
        with contextlib.closing(self.loop):
            try:
                self.loop.run_until_complete(self._end)
            finally:
                _wind_down(self.loop)

    def extend(self) -> Callable[..., None]:
        """Keep the loop, which the caller holds, until the function returned is called."""
        token = _Errand()
        self.holders.add(token)
        return lambda *_: self.release(token)

    @property
    def abandoned(self) -> bool:
        """Whether it only has work to wind down."""
        return all(isinstance(holder, _Errand) for holder in self.holders.copy())

    def release(self, holder: object) -> None:
        if self.pid != os.getpid():
            return
        with self.lock:
            self.holders.discard(holder)
            if self.holders or self.ending:
                return
            self.ending = True
        call_soon(self.loop, self._end.set_result, None)


def _wind_down(loop: asyncio.AbstractEventLoop) -> None:
    """As `asyncio.run` ends, but without starting a thread, which Python may refuse at exit."""
    if tasks := asyncio.all_tasks(loop):
        for task in tasks:
            task.cancel()
        loop.run_until_complete(asyncio.wait(tasks))
    for task in tasks:
        if not task.cancelled() and (error := task.exception()) is not None:
            message = "unhandled exception while aioloader's event loop was ending"
            loop.call_exception_handler({"message": message, "exception": error, "task": task})
    loop.run_until_complete(loop.shutdown_asyncgens())


_current: dict[int, PrivateLoop] = {}
_starting: dict[int, threading.Lock] = {}


def acquire(holder: object) -> PrivateLoop:
    pid = os.getpid()
    with _starting.setdefault(pid, threading.Lock()):
        private = _current.get(pid)
        if private is not None:
            with private.lock:
                private.holders.add(holder)
                if not private.ending:
                    return private
        private = _current[pid] = PrivateLoop()
        private.holders.add(holder)
        private.thread.start()
        return private


def call_soon(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: Any) -> bool:
    """Schedule `callback` from any thread. Return False if the loop is closed."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, *args, context=contextvars.Context())
        return True
    return False


def _settle(future: Future[Any], call: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
            del future, call  # the traceback holds this frame


class _DaemonExecutor(ThreadPoolExecutor):
    """Serves `asyncio.to_thread`. Python would wait at exit for the standard pool's threads."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._started = 0

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        item = future, functools.partial(Inherited().run, lambda: fn(*args, **kwargs))
        if not self._idle.acquire(blocking=False) and self._started < _MOST_HELPERS:
            with contextlib.suppress(RuntimeError):  # Python may refuse new threads at exit
                Thread("loop-helper", self._serve).start()
                self._started += 1
        if self._started:
            self._calls.put(item)
        else:
            _settle(*item)
        return future

    def _serve(self) -> None:
        while (item := self._calls.get()) is not None:
            _settle(*item)
            del item
            self._idle.release()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for _ in range(self._started):
            self._calls.put(None)
