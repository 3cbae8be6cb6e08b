"""Reads a DataLoader's sampler at the moments at which DataLoader would.

A sampler may draw from the trainer's generators at any index, so when it is read decides both its
order and the trainer's later draws.
"""

import collections
import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader


def _steps_of(source: Iterator[Any]) -> Iterator[Any]:
    """Only call `next`, and not past the end. A sampler that is its own iterator may rewind."""
    return itertools.chain(map(next, itertools.repeat(source)))


class Feed:
    """Stands in for the sampler. What is asked for before it is due is read then and there."""

    def __init__(self, loader: DataLoader[Any], paced: bool) -> None:
        """Unless `paced`, the look-ahead is not DataLoader's, and alone decides when to read."""
        self.sampler: Any = loader._index_sampler
        self._lists, self._paced = loader._auto_collation, paced
        self._ahead = loader.num_workers * (loader.prefetch_factor or 2)
        self._source: Iterator[Any] = iter(())
        self._ready = collections.deque[Any]()

    def open(self) -> None:
        self._source, self._ready = _steps_of(iter(self.sampler)), collections.deque()

    def close(self) -> None:
        """Give only what has been read already."""
        self._source = iter(())

    def fill(self) -> None:
        self._read(self._ahead)

    def advance(self) -> None:
        self._read(1)

    def _read(self, count: int) -> None:
        if self._paced:
            units = itertools.islice(self._source, count)
            self._ready.extend(map(list, units) if self._lists else units)  # it may reuse its list

    def __iter__(self) -> Iterator[Any]:
        ready = self._ready
        while True:
            if not ready and ready is self._ready:
                ready.extend(itertools.islice(self._source, 1))
            if not ready:
                return
            yield ready.popleft()

    def __len__(self) -> int:
        return len(self.sampler)
