"""Keeps datasets that are async context managers entered, on one loop at a time.

Loaders over the same dataset, as after `random_split`, share one entry.
"""

import asyncio
import concurrent.futures
import contextvars
import logging
import os
import threading
from typing import Any

from aioloader._runners.loop import call_soon

_HANDOVER_SECONDS = 5.0

_log = logging.getLogger("aioloader")
_contexts: dict[tuple[int, int], "SharedAsyncContext"] = {}
_locks: dict[int, threading.RLock] = {}


def _lock() -> threading.RLock:
    return _locks.setdefault(os.getpid(), threading.RLock())


class _Keeper(asyncio.Task[None]):
    exiting = False

    def cancel(self, msg: Any = None) -> bool:
        # asyncio.run cancels what is left once its loop has stopped. Let __aexit__ finish.
        if self.exiting and not self.get_loop().is_running():
            return False
        return super().cancel(msg)


class SharedAsyncContext:
    """`holders` keep the dataset entered between passes. `users` are passes that fetch from it."""

    def __init__(self, dataset: Any) -> None:
        self.loop = asyncio.get_running_loop()
        self.holders: set[object] = set()
        self.users: set[object] = set()
        self.leaving = False
        self.entered = asyncio.Event()
        self.error: BaseException | None = None
        self.left: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._key = (os.getpid(), id(dataset))
        self._leave = asyncio.Event()
        self._task = _Keeper(
            self._keep(dataset), name="aioloader-dataset", context=contextvars.Context()
        )
        self._task.add_done_callback(self._done)

    async def _keep(self, dataset: Any) -> None:
        try:
            await dataset.__aenter__()
        except Exception as error:
            self.error = error
            return
        self.entered.set()
        try:
            await self._leave.wait()
        finally:
            self._task.exiting = self.leaving = True
            try:
                await dataset.__aexit__(None, None, None)
            except Exception:
                _log.exception("the __aexit__ of %s failed", type(dataset).__name__)

    def _done(self, task: asyncio.Task[None]) -> None:
        with _lock():
            self.leaving = True
            if _contexts.get(self._key) is self:
                del _contexts[self._key]
        self.entered.set()
        self.left.set_result(None)

    def release(self, party: object) -> None:
        """Callable from any thread, and from a finaliser."""
        if self._key[0] != os.getpid():
            return
        with _lock():
            self.holders.discard(party)
            self.users.discard(party)
            if self.holders or self.users or self.leaving:
                return
            self.leaving = True
        call_soon(self.loop, self._ask_to_leave)

    def _ask_to_leave(self) -> None:
        self._leave.set()
        if not self.entered.is_set():
            self._task.cancel()


class Holder:
    """One loader's hold on the contexts that its passes have joined."""

    def __init__(self) -> None:
        self.contexts: set[SharedAsyncContext] = set()
        self.released = False

    def release(self) -> None:
        self.released = True
        for shared in self.contexts.copy():
            shared.release(self)


async def join_context(dataset: Any, holder: Holder, user: object) -> SharedAsyncContext:
    """Join or begin the dataset's context on this loop. The caller then awaits `entered`."""
    loop, key = asyncio.get_running_loop(), (os.getpid(), id(dataset))
    deadline = loop.time() + _HANDOVER_SECONDS
    while True:
        with _lock():
            shared = _contexts.get(key)
            if shared is None or (shared.loop is not loop and not shared.loop.is_running()):
                shared = _contexts[key] = SharedAsyncContext(dataset)
            if shared.loop is loop and not shared.leaving:
                shared.users.add(user)
                shared.holders.add(holder)
                holder.contexts = {
                    shared,
                    *(known for known in holder.contexts if not known.leaving),
                }
                if holder.released:
                    shared.holders.discard(holder)
                return shared
            shared.holders.clear()
        shared.release(None)
        left = asyncio.Event()
        shared.left.add_done_callback(lambda _, left=left: call_soon(loop, left.set))  # type: ignore[misc]
        try:
            async with asyncio.timeout_at(deadline):
                await left.wait()
        except TimeoutError:
            raise RuntimeError(
                f"{type(dataset).__name__} is still entered on another event loop, which is using "
                "it or is blocked. Pass event_loop='private' to every loader over this dataset, or "
                "`await loader.aclose()` before changing from `async for` to `for`"
            ) from None
