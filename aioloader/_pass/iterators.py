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
from torch.autograd import profiler

from aioloader._engine.protocols import Signal
from aioloader._pass.delivery import Offer, Pass
from aioloader._runners import pool
from aioloader._runners.loop import call_soon

_LONGEST_BLOCK = 0.5
"""Ctrl-C does not interrupt a blocked wait on Windows, nor an idle loop in Jupyter."""
_SPAN = "enumerate(DataLoader)#AioLoader.__next__"
"""Tools that read a profile know the time spent on data by this form of name."""
_NO_SPAN = contextlib.nullcontext()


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
        return self._pass.run.timed_out(self._timeout)


class Iterator(_Handle):
    def __init__(self, loader: Sized, work: Pass) -> None:
        super().__init__(loader, work)
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._wake = _ringer(self._bell)
        self._turn = threading.RLock()

    def __iter__(self) -> Self:
        return self

    def _copy_dataset(self) -> None:
        self._pass.copy_dataset()

    def _start(self) -> None:
        self._pass.start(self._wake)

    def _finish(self, batches: int) -> None:
        """Make so many more batches, as workers that have been handed them do, and drop them."""
        self._pass.end_after(batches)
        for _ in range(batches):
            with contextlib.suppress(Exception):
                if next(self, self) is self:
                    return

    def __next__(self) -> Any:
        work, offer = self._pass, None
        try:
            with self._turn, _span():
                work.begin_wait()
                deadline = monotonic() + self._timeout
                while (offer := work.poll(self._wake, None, True)) is Signal.WAIT:
                    left = deadline - monotonic()
                    if left <= 0:
                        work.end_wait()
                        raise self._timed_out()
                    try:  # noqa: SIM105 - Ctrl-C inside suppress() would be chained to Empty
                        self._bell.get(timeout=min(left, _LONGEST_BLOCK, work.patience()))
                    except Empty:
                        pass
            if offer is not Signal.END:
                # Python runs no signal handler between the end of this call and the return.
                offer.cursor.advance(offer.progress)
                return offer.value
        except BaseException as error:
            _interrupted(work, offer, error)
            del self, offer  # a traceback that is kept must not keep the pass running
            raise
        pool.join(work.run.idle_threads() if work.run else ())
        raise StopIteration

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
        work, bell, offer = self._pass, self._bell, None
        try:
            await anyio.lowlevel.checkpoint()  # first, so that a cancellation loses no batch
            work.begin_wait()
            deadline = monotonic() + self._timeout
            loop = bell.attach()
            while (offer := work.poll(bell.ring, loop, False)) is Signal.WAIT:
                if (left := deadline - monotonic()) <= 0:
                    raise self._timed_out()
                await bell.wait(min(left, _LONGEST_BLOCK, work.patience()))
            if offer is not Signal.END:
                offer.cursor.advance(offer.progress)
                return offer.value
        except BaseException as error:
            _interrupted(work, offer, error)
            work.end_wait()
            raise
        finally:
            self._busy = False
            del self, offer  # a traceback that is kept must not keep the pass running
        await _wind_down(work)
        raise StopAsyncIteration

    async def aclose(self) -> None:
        """Stop this pass now, as dropping the iterator would."""
        self._pass.stop()
        await _wind_down(self._pass)


def _span() -> contextlib.AbstractContextManager[object]:
    """A span costs as much as a small batch, so there is none unless a profiler runs."""
    return profiler.record_function(_SPAN) if profiler._is_profiler_enabled else _NO_SPAN


def _interrupted(work: Pass, offer: Offer | Signal | None, error: BaseException) -> None:
    """A batch that an exception keeps from the consumer stays due, so the pass cannot go on."""
    if isinstance(offer, Offer):
        offer.cursor.take_back(offer.progress)
    if isinstance(offer, Offer) or isinstance(error, KeyboardInterrupt):
        work.abort()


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
            # Under asyncio.run, Ctrl-C cancels the waiting task at once, even within this call.
            with contextlib.suppress(asyncio.InvalidStateError):
                self._event.set()

    async def wait(self, seconds: float) -> None:
        """A ring is handled on this thread, so none is missed between a poll and this call."""
        self._event = anyio.Event()
        try:
            if isinstance(self._native, asyncio.AbstractEventLoop):
                # An older anyio's timeout swallows a cancellation that comes in the same turn.
                timer = self._native.call_later(seconds, self._sound)
                try:
                    await self._event.wait()
                finally:
                    timer.cancel()
            else:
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
