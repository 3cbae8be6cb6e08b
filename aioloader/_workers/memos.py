"""Passes what workers add to a dataset's memos, logs and counters on to the originals."""

import collections
import enum
import threading
from collections.abc import Iterable
from typing import Any

from aioloader._workers.precautions import Precautions

Entry = tuple[Any, Any, Any]
"""A memo, a key and the value that a worker stored there."""

_MAY_BE_ADDED_TO = (
    *(dict, list, collections.Counter, collections.defaultdict, collections.OrderedDict),
)


class Use(enum.Enum):
    """What a container in an attribute may turn out to be."""

    DATA = enum.auto()
    MEMO = enum.auto()
    LOG = enum.auto()
    COUNTER = enum.auto()


def counts_by_type(value: Any) -> bool:
    kind = type(value)
    counts = kind is collections.defaultdict and value.default_factory in (int, float)
    return counts or kind is collections.Counter


def _is_blank_tally(value: Any) -> bool:
    """Whether it is a few named numbers that are all zero, such as hits and misses."""
    if type(value) is not dict or not 0 < len(value) <= 32:
        return False
    return all(type(k) is str and type(v) in (int, float) and not v for k, v in value.items())


class Memos:
    """One for a pass. A worker sees all that another's job has stored, or none of it."""

    def __init__(self, precautions: Precautions) -> None:
        self._precautions, self._lock = precautions, threading.Lock()
        self._uses: dict[int, tuple[Use, Any, Any]] = {}
        self.count = 0
        """How many jobs have published. A worker sees those that had when its own job began."""
        self._stamps: dict[int, dict[Any, int]] = {}

    def use_of(self, value: Any) -> Use:
        """The first answer holds for the pass, however the workers then fill the container."""
        if type(value) not in _MAY_BE_ADDED_TO:
            return Use.DATA
        if id(value) not in self._uses:
            known, listed = self._precautions.added_to.get(id(value)), type(value) is list
            use = Use.DATA if known is None else known[0]
            if counts_by_type(value) or _is_blank_tally(value):
                use = Use.COUNTER
            elif not value:
                use = Use.LOG if listed else Use.MEMO
            elif listed and value[0] is value[-1] is None:
                use = Use.MEMO
            self._uses.setdefault(
                id(value), (use, value, value.copy() if use is Use.LOG else value)
            )
        return self._uses[id(value)][0]

    def is_added_to(self, value: Any) -> bool:
        return id(value) in self._uses and self._uses[id(value)][0] in (Use.MEMO, Use.LOG)

    def start_of(self, value: Any) -> Any:
        """A log as it was when the pass began. Anything else is returned as it is."""
        return self._uses[id(value)][2] if id(value) in self._uses else value

    def stamps_of(self, memo: Any) -> dict[Any, int]:
        """By key, the `count` that each new entry of `memo` was published under."""
        return self._stamps.setdefault(id(memo), {})

    def publish(self, entries: Iterable[Entry]) -> None:
        with self._lock:
            for memo, key, value in entries:
                if (memo.get(key) if isinstance(memo, dict) else memo[key]) is None:
                    self.stamps_of(memo)[key] = self.count + 1
                    memo[key] = value
                    self._remember(memo, Use.MEMO)
            self.count += 1

    def log(self, log: list[Any], entry: Any) -> None:
        with self._lock:
            log.append(entry)
            self._remember(log, Use.LOG)

    def retract(self, log: list[Any], entries: list[Any]) -> None:
        """Take a worker's `entries` out of a list that has turned out to be no log."""
        with self._lock:
            left = list(entries)
            for number in range(len(log) - 1, -1, -1):
                if not left:
                    break
                if log[number] is left[-1]:
                    del log[number], left[-1]

    def add(self, counter: dict[Any, Any], before: dict[Any, Any], now: dict[Any, Any]) -> None:
        """Add to `counter` what a worker's copy has gained."""
        with self._lock:
            for key, number in now.items():
                if type(number) in (int, float) and number > before.get(key, 0):
                    counter[key] = counter.get(key, 0) + number - before.get(key, 0)
            self._remember(counter, Use.COUNTER)

    def _remember(self, container: Any, use: Use) -> None:
        """A later pass finds it filled, and could not tell it from data."""
        if self._uses.get(id(container), (Use.DATA,))[0] is not Use.DATA:
            self._precautions.note_addition(container, use)
