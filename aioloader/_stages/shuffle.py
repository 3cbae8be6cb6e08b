"""`Shuffle`: mixes samples within a buffer."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from aioloader._engine.protocols import Item, Window
from aioloader._options import check_int
from aioloader._plan.permutation import mix
from aioloader._stages.chain import OrderedStage

_DRAWN_TOGETHER = 1024


@dataclass(frozen=True)
class Shuffle(OrderedStage):
    """A stage that mixes the samples within a buffer of `window`, by the seed and the epoch."""

    keeps_count = True

    window: int

    def __post_init__(self) -> None:
        check_int("Shuffle's window", self.window, least=1)
        object.__setattr__(self, "window", int(self.window))

    def open(self, seed: int) -> Window:
        return _Buffer(self.window, seed)


class _Buffer(Window):
    """Once full, it gives out a random sample for each that it takes in."""

    def __init__(self, capacity: int, seed: int) -> None:
        self._capacity, self._seed = capacity, seed
        self._items: list[Item] = []
        self._count = 0
        self._draws: list[int] = []
        # A snapshot is an earlier list of keys and the changes since, so it costs no copy.
        self._keys: Sequence[Any] = ()
        self._changes: list[tuple[int, Any]] = []

    def put(self, item: Item) -> None:
        self._items.append(Item(*item[:-1], None))
        self._changes.append((-1, item.key))
        self.size += item.size

    def take(self, flush: bool) -> Item | None:
        items = self._items
        if len(items) < (1 if flush else self._capacity):
            return None
        if not self._draws:
            counts = np.arange(self._count, self._count + _DRAWN_TOGETHER, dtype=np.uint64)
            self._draws = mix(counts, self._seed)[::-1].tolist()
        place, self._count = self._draws.pop() % len(items), self._count + 1
        items[place], items[-1] = items[-1], items[place]
        item = items.pop()
        self.size = self.size - item.size if items else 0.0
        self._changes.append((place, None))
        if len(self._changes) > 4 * self._capacity:
            self._keys, self._changes = [held.key for held in items], []
        return item

    def snapshot(self) -> Any:
        return functools.partial(_keys, self._count, self._keys, self._changes, len(self._changes))

    @staticmethod
    def joined(snapshots: Sequence[Any]) -> Any:
        count = snapshots[0][0] if snapshots else 0
        return count, tuple(key for _, keys in snapshots for key in keys)

    def needs(self, saved: Any, wanted: set[Any]) -> set[Any]:
        return wanted.union(saved[1])

    def restore(self, saved: Any, wanted: set[Any], found: dict[Any, Item]) -> Iterator[Item]:
        self._count, keys = saved
        for key in keys:
            if key in found:
                self.put(found.pop(key))
        while found:
            yield found.popitem()[1]


def _keys(count: int, base: Sequence[Any], changes: list[tuple[int, Any]], length: int) -> Any:
    keys = list(base)
    for place, key in changes[:length]:
        if place < 0:
            keys.append(key)
        else:
            keys[place] = keys[-1]
            keys.pop()
    return count, keys
