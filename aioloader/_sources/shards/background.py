"""An event loop on a thread of its own, which works ahead of a blocking reader."""

import asyncio
import atexit
import contextlib
import functools
import weakref
from collections.abc import Callable, Coroutine, Sequence
from concurrent import futures
from concurrent.futures import Future
from typing import Any, TypeVar

from aioloader._runners.pool import Thread, join

T = TypeVar("T")

_NAP = 0.05


class Stopped(BaseException):
    """Unwinds a reader whose pass is over, past any handler for a bad file."""


class Background:
    """The thread starts with the first `submit`."""

    def __init__(self, owner: object = None) -> None:
        self._thread = Thread("downloads", self._serve, owner)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._ending = asyncio.Event()
        self.stopped = False

    def submit(self, function: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> Future[T]:
        """Cancelling the future cancels the call."""
        if self._loop is None and not self.stopped:
            self._loop = asyncio.new_event_loop()
            _started().add(self)
            self._thread.start()
        future: Future[T] = Future()
        self.call(self._start, future, function, args)
        return future

    def call(self, function: Callable[..., object], *args: Any) -> None:
        if self._loop is not None:
            with contextlib.suppress(RuntimeError):  # it has been stopped
                self._loop.call_soon_threadsafe(function, *args)

    def wait(self, future: Future[T]) -> T:
        self.wait_for_any([future])
        return future.result()

    def wait_for_any(self, some: Sequence[Future[Any]]) -> None:
        while not (self.stopped or any(future.done() for future in some)):
            futures.wait(some, _NAP, futures.FIRST_COMPLETED)
        if self.stopped:
            raise Stopped

    def stop(self) -> None:
        """It only signals, so a finaliser may call it."""
        self.stopped = True
        self.call(self._ending.set)

    def close(self) -> None:
        """Stop, and wait a moment for the connections to be closed."""
        self.stop()
        join([self._thread])

    def _serve(self) -> None:
        loop = self._loop
        assert loop is not None
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            if not self.stopped:
                runner.run(self._ending.wait())

    def _start(self, future: Future[Any], function: Callable[..., Any], args: Any) -> None:
        if self.stopped or future.cancelled():
            return

        def report(task: asyncio.Task[Any]) -> None:
            self._tasks.discard(task)
            with contextlib.suppress(futures.InvalidStateError):  # it is no longer wanted
                if task.cancelled():
                    future.cancel()
                elif (error := task.exception()) is not None:
                    future.set_exception(error)
                else:
                    future.set_result(task.result())

        task = asyncio.create_task(function(*args))
        self._tasks.add(task)
        task.add_done_callback(report)
        future.add_done_callback(lambda done: self.call(task.cancel) if done.cancelled() else None)


@functools.cache
def _started() -> weakref.WeakSet[Background]:
    """These end before Python does, which would report their tasks and connections as lost."""
    started = weakref.WeakSet[Background]()

    @atexit.register
    def close_all() -> None:
        for background in list(started):
            background.close()

    return started
