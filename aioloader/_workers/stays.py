"""Keeps datasets that are async context managers entered, on one loop at a time.

Loaders over the same dataset, as after `random_split`, share one stay.
"""

import asyncio
import concurrent.futures
import contextvars
import logging
import os
import threading
from typing import Any

from aioloader._workers.loop import call_soon

_HANDOVER_SECONDS = 5.0

_log = logging.getLogger("aioloader")
_stays: dict[tuple[int, int], "Stay"] = {}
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


class Stay:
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
            if _stays.get(self._key) is self:
                del _stays[self._key]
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
    """One loader's hold on the stays that its passes have joined."""

    def __init__(self) -> None:
        self.stays: set[Stay] = set()
        self.released = False

    def release(self) -> None:
        self.released = True
        for stay in self.stays.copy():
            stay.release(self)


async def join_stay(dataset: Any, holder: Holder, user: object) -> Stay:
    """Join or begin the dataset's stay on this loop. The caller then awaits `entered`."""
    loop, key = asyncio.get_running_loop(), (os.getpid(), id(dataset))
    deadline = loop.time() + _HANDOVER_SECONDS
    while True:
        with _lock():
            stay = _stays.get(key)
            if stay is None or (stay.loop is not loop and not stay.loop.is_running()):
                stay = _stays[key] = Stay(dataset)
            if stay.loop is loop and not stay.leaving:
                stay.users.add(user)
                stay.holders.add(holder)
                holder.stays = {stay, *(known for known in holder.stays if not known.leaving)}
                if holder.released:
                    stay.holders.discard(holder)
                return stay
            stay.holders.clear()
        stay.release(None)
        left = asyncio.Event()
        stay.left.add_done_callback(lambda _, left=left: call_soon(loop, left.set))  # type: ignore[misc]
        try:
            async with asyncio.timeout_at(deadline):
                await left.wait()
        except TimeoutError:
            raise RuntimeError(
                f"{type(dataset).__name__} is still entered on another event loop, which is using "
                "it or is blocked. Pass event_loop='private' to every loader over this dataset, or "
                "`await loader.aclose()` before changing from `async for` to `for`"
            ) from None
