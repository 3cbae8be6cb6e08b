"""Gives each worker its own reading of an iterator that Python cannot copy, such as a generator."""

import threading
from collections import deque
from collections.abc import Iterator
from typing import Any, Self
from weakref import WeakSet

from aioloader._rng.contexts import RngContext, run_in
from aioloader._util.sizes import size_of
from aioloader._workers import data
from aioloader._workers.precautions import Precautions

_KEPT_BYTES = 64 << 20
"""Up to this much is kept, so that every pass can begin at the first item, as after a fork."""


class Recording:
    """Reads the iterator once, for all the workers and passes of a loader."""

    def __init__(self, iterator: Iterator[Any], precautions: Precautions) -> None:
        self._iterator, self._precautions = iterator, precautions
        self._lock = threading.RLock()
        self._items: deque[tuple[Any, float]] = deque()
        self._first = 0
        self._size = 0.0
        self._readers: WeakSet[Replay] = WeakSet()
        self._context = RngContext(0)

    def replay(self) -> "Replay":
        with self._lock:
            if self._first:
                self._report(
                    "has given too much to be kept, so this pass does not begin at its start"
                )
            self._readers.add(reader := Replay(self, self._first))
        return reader

    def item(self, number: int) -> Any:
        with self._lock:
            if number == self._first + len(self._items):
                item = data.detached(run_in(self._context, next, self._iterator))
                self._items.append((item, size := size_of(item) + 100))
                self._size += size
                if self._context.made:
                    self._report("draws at random, and so gives every worker the same draws")
            item = self._items[number - self._first][0]
            while self._size > _KEPT_BYTES and all(r.position > self._first for r in self._readers):
                self._size -= self._items.popleft()[1]
                self._first += 1
        return data.detached(item)

    def _report(self, what: str) -> None:
        name = getattr(self._iterator, "__qualname__", type(self._iterator).__name__)
        self._precautions.warn_once(
            f"iterator {id(self._iterator)}",
            f"the iterator that the dataset holds ({name}) cannot be copied, and {what}. Make it "
            "in __iter__ or on first use",
        )


class Replay:
    def __init__(self, recording: Recording, position: int) -> None:
        self._recording, self.position = recording, position

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        item = self._recording.item(self.position)
        self.position += 1
        return item

    def close(self) -> None:
        """A generator has this method. The other workers still need the real one."""
