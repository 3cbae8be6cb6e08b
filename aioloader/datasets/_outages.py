"""Repeats a request while its store is refusing or gone, and sends such a store few requests."""

import asyncio
import logging
import math
import os
import random
import threading
import time
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable
from numbers import Real
from typing import Any, NamedTuple, Self, TypeVar

from aioloader._engine.complaints import explain_timeouts_with

T = TypeVar("T")

RETRY_FOR = 300
STALL_SECONDS = 30.0
"""A request that brings nothing for this long has failed."""

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
_FAILURES_OF_AN_OUTAGE = 3
"""Fewer failures in a row are everyday faults, which hold up no other request."""
_ATTEMPTS_IF_NEVER_REACHED = 3
_CALM_SECONDS = 10.0
"""A store that fails again sooner than this is still in the same outage."""
_POLL_SECONDS = 0.2

_log = logging.getLogger("aioloader")
_jitter = random.SystemRandom()


class Unavailable(Exception):
    """A failure that may pass. The user sees only `error`, and only if it does not."""

    def __init__(self, error: OSError, answered: bool, retry_after: float = 0.0) -> None:
        """`answered` says that the store sent a reply, so its address is right."""
        self.error, self.answered, self.retry_after = error, answered, retry_after


def may_pass(status: int) -> bool:
    """501 and 505 say that the server lacks a feature, which waiting does not change."""
    return status in (408, 429) or (status >= 500 and status not in (501, 505))


class _Records:
    """What this process knows of its stores. Datasets hold none of it, so copies of one agree."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.stores: dict[str, Health] = {}
        self.retries = Counter[str]()


_records = _Records()


def _start_afresh() -> None:
    """A lock may have been held at a fork, so the child makes its own records."""
    global _records
    _records = _Records()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)


def _outages() -> list[str]:
    return [line for health in _records.stores.copy().values() if (line := health.outage())]


explain_timeouts_with(_outages)


class Health:
    """Whether one store is answering. During an outage, one request at a time finds out."""

    def __init__(self) -> None:
        self.reached = False
        self.throttles = False
        """Whether the latest reply was a refusal that may have come with Retry-After."""
        self._lock = threading.Lock()
        self._failures = self._probes = 0
        self._next_probe = self._not_before = 0.0
        self._last_down = -math.inf
        self._latest = "", -math.inf
        """The latest failure's message, and when another attempt would have ended."""

    @staticmethod
    def of(store: str) -> "Health":
        return _records.stores.get(store) or _records.stores.setdefault(store, Health())

    def take_turn(self) -> float:
        """Return 0 if a request may be sent now, or else the seconds until one may."""
        if not (self._failures or self._not_before):
            return 0.0
        with self._lock:
            if (now := time.monotonic()) < self._not_before:
                return self._not_before - now
            self._not_before = 0.0
            if self._failures < _FAILURES_OF_AN_OUTAGE or not self.reached:
                return 0.0
            if now < self._next_probe:
                return self._next_probe - now
            self._probes += 1
            self._next_probe = now + _pause(self._probes)
            return 0.0

    def outage(self) -> str:
        """Empty unless the store is failing and is still being asked."""
        cause, until = self._latest
        if not self._failures or time.monotonic() > until:
            return ""
        return f"A store is failing, and is tried again for as long as retry_for allows: {cause}"

    def note_throttling(self, throttles: bool) -> None:
        self.throttles = throttles

    def note_answer(self) -> None:
        if self._failures or not self.reached:
            with self._lock:
                self.reached, self._failures, self._probes, self._next_probe = True, 0, 0, 0.0

    def note_failure(self, answered: bool, retry_after: float, cause: str = "") -> bool:
        """Return whether this failure begins an outage."""
        with self._lock:
            now, was_down = time.monotonic(), self._failures >= _FAILURES_OF_AN_OUTAGE
            self.reached |= answered
            self._latest = cause, now + retry_after + _LONGEST_PAUSE + STALL_SECONDS
            self._failures += _FAILURES_OF_AN_OUTAGE if retry_after else 1
            if retry_after:
                self._not_before = max(self._not_before, now + retry_after)
            if self._failures < _FAILURES_OF_AN_OUTAGE or not self.reached:
                return False
            begins = not was_down and now > self._last_down + _CALM_SECONDS
            self._last_down = now + retry_after
            return begins


def _pause(failures: int) -> float:
    return min(_FIRST_PAUSE * 2.0 ** min(failures, 10), _LONGEST_PAUSE) * _jitter.uniform(0.5, 1)


class Patience(NamedTuple):
    """A dataset's `retry_for`, and the name under which its retries are counted."""

    seconds: float
    account: str

    @classmethod
    def of(cls, retry_for: Any = RETRY_FOR) -> Self:
        if isinstance(retry_for, bool) or not isinstance(retry_for, Real):
            raise TypeError(
                f"retry_for must be seconds, or math.inf for no limit, not {retry_for!r}"
            )
        if not float(retry_for) >= 0:
            raise ValueError(f"retry_for must be 0 or more, not {retry_for}")
        return cls(float(retry_for), uuid.uuid4().hex)

    def retries(self) -> int:
        return _records.retries[self.account]

    def note_retry(self) -> None:
        with _records.lock:
            _records.retries[self.account] += 1

    async def ask(self, health: Health, request: Callable[..., Awaitable[T]], *args: Any) -> T:
        """Await `request` until it ends in something other than `Unavailable`."""
        attempts = _Attempts(self, health)
        while True:
            while pause := attempts.pause():
                await asyncio.sleep(pause)
            with attempts:
                return await request(*args)
            attempts.raise_if_over()

    def ask_blocking(self, health: Health, request: Callable[..., T], *args: Any) -> T:
        attempts = _Attempts(self, health)
        while True:
            while pause := attempts.pause():
                time.sleep(pause)
            with attempts:
                return request(*args)
            attempts.raise_if_over()


class _Attempts:
    """The attempts at one request. Each is made in a `with` block, which takes its failure."""

    __slots__ = ("_deadline", "_due", "_failure", "_failures", "_health", "_patience")
    _failure: Unavailable

    def __init__(self, patience: Patience, health: Health) -> None:
        self._patience, self._health, self._failures = patience, health, 0
        self._due = time.monotonic()
        self._deadline = self._due + patience.seconds

    def pause(self) -> float:
        """The seconds to sleep before asking again. At the deadline there is one last attempt."""
        if (now := time.monotonic()) >= self._deadline:
            return 0.0
        wait = self._due - now if now < self._due else self._health.take_turn()
        return wait and min(wait, _POLL_SECONDS, self._deadline - now)

    def __enter__(self) -> None:
        if self._failures:
            self._patience.note_retry()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Unavailable):
            self._failure = Unavailable(error.error, error.answered, error.retry_after)
            return True
        if error is None:
            self._health.note_answer()
        return False

    def raise_if_over(self) -> None:
        failure, seconds, now = self._failure, self._patience.seconds, time.monotonic()
        self._failures += 1
        self._due = now + _pause(self._failures - 1)
        in_time = now + failure.retry_after < self._deadline
        wait = min(failure.retry_after, seconds)
        begins = self._health.note_failure(failure.answered, wait, str(failure.error))
        if not self._health.reached:
            if self._failures >= _ATTEMPTS_IF_NEVER_REACHED or not in_time:
                raise failure.error
        elif not in_time:
            asked = f", and it asks for {failure.retry_after:.0f} s more" * bool(
                failure.retry_after
            )
            raise type(failure.error)(
                f"{failure.error}. The store was not back within retry_for={seconds:g} s{asked}"
            )
        elif begins:
            _log.warning("%s; trying again for up to %g s", failure.error, seconds)
