"""The handles that `for` and `async for` get. Dropping one stops its pass."""

import asyncio
import contextlib
import math
import threading
import weakref
from collections.abc import Callable, Sized
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, Self

import anyio
import anyio.lowlevel

from aioloader._engine.failures import timed_out
from aioloader._passes import Pass, Signal
from aioloader._runners import pool
from aioloader._runners.loop import call_soon

_LONGEST_BLOCK = 0.5
"""Ctrl-C does not interrupt a blocked wait on Windows, nor an idle loop in Jupyter."""


class _Handle:
    def __init__(self, loader: Sized, work: Pass) -> None:
        self._loader = loader  # keeps the loop and the entered dataset while this is in use
        self._pass = work
        self._timeout = work.spec.options.timeout or math.inf
        self._busy = False
        weakref.finalize(self, work.stop).atexit = False

    def __len__(self) -> int:
        return len(self._loader)

    def __reduce__(self) -> Any:
        raise TypeError("an iterator cannot be pickled; save loader.state_dict() instead")

    def _timed_out(self) -> RuntimeError:
        assert self._pass.run is not None
        return timed_out(self._pass.run.board, self._timeout)


class Iterator(_Handle):
    def __init__(self, loader: Sized, work: Pass) -> None:
        super().__init__(loader, work)
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._ring = _ringer(self._bell)
        self._turn = threading.RLock()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        work = self._pass
        try:
            with self._turn:
                work.begin_wait()
                deadline = monotonic() + self._timeout
                while (value := work.poll(self._ring, None)) is Signal.WAIT:
                    left = deadline - monotonic()
                    if left <= 0:
                        work.end_wait()
                        raise self._timed_out()
                    with contextlib.suppress(Empty):
                        self._bell.get(timeout=min(left, _LONGEST_BLOCK))
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                work.abort()
            del self  # a traceback that is kept must not keep the pass running
            raise
        if value is Signal.END:
            pool.join(work.run.idle_threads() if work.run else ())
            raise StopIteration
        return value

    def close(self) -> None:
        """Stop this pass now, as dropping the iterator would."""
        self._pass.stop()


class AsyncIterator(_Handle):
    def __init__(self, loader: Sized, work: Pass) -> None:
        super().__init__(loader, work)
        self._bell = _AsyncBell()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if self._busy:
            raise RuntimeError("two tasks are waiting on one iterator; give each its own")
        self._busy = True
        work, bell = self._pass, self._bell
        try:
            await anyio.lowlevel.checkpoint()  # first, so that a cancellation loses no batch
            work.begin_wait()
            deadline = monotonic() + self._timeout
            loop = bell.attach()
            while (value := work.poll(bell.ring, loop)) is Signal.WAIT:
                if (left := deadline - monotonic()) <= 0:
                    raise self._timed_out()
                await bell.wait(min(left, _LONGEST_BLOCK))
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                work.abort()
            work.end_wait()
            raise
        finally:
            self._busy = False
            del self  # a traceback that is kept must not keep the pass running
        if value is Signal.END:
            await _wind_down(work)
            raise StopAsyncIteration
        return value

    async def aclose(self) -> None:
        """Stop this pass now, as dropping the iterator would."""
        self._pass.stop()
        await _wind_down(self._pass)


def _ringer(bell: SimpleQueue[None]) -> Callable[[], None]:
    def ring() -> None:
        if bell.empty():
            bell.put(None)

    return ring


class _AsyncBell:
    """Wakes a task on asyncio or trio from any thread, without blocking that thread."""

    def __init__(self) -> None:
        self._native: Any = None
        self._event: anyio.Event | None = None

    def attach(self) -> asyncio.AbstractEventLoop | None:
        self._native = anyio.lowlevel.current_token().native_token
        return self._native if isinstance(self._native, asyncio.AbstractEventLoop) else None

    def ring(self) -> None:
        if isinstance(self._native, asyncio.AbstractEventLoop):
            call_soon(self._native, self._sound)
        else:
            with contextlib.suppress(RuntimeError):  # trio.RunFinishedError
                self._native.run_sync_soon(self._sound)

    def _sound(self) -> None:
        if self._event is not None:
            self._event.set()

    async def wait(self, seconds: float) -> None:
        """A ring is handled on this thread, so none is missed between a poll and this call."""
        self._event = anyio.Event()
        try:
            with anyio.move_on_after(seconds):
                await self._event.wait()
        finally:
            self._event = None


async def until(done: Callable[[], bool], seconds: float = pool.GRACE_SECONDS) -> None:
    """Wait for a teardown without blocking the loop, or starting a thread to wait on."""
    deadline = monotonic() + seconds
    with anyio.CancelScope(shield=True):
        while not done() and monotonic() < deadline:
            await anyio.sleep(0.001)


async def _wind_down(work: Pass) -> None:
    if (run := work.run) is not None:
        await until(lambda: not (run.busy() or run.idle_threads()))
