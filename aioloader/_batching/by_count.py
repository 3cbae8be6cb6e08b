"""Batches of a number of samples, or of as many as come in time."""

from collections.abc import Iterator, Sequence
from typing import Any

from aioloader._engine.protocols import Item, Window


def group_of(items: list[Item]) -> Item:
    """A batcher's output. No later stage holds it, so it needs no key."""
    return Item(items, None, 0, items[0].origin, 0.0, None)


class CountBatcher(Window):
    def __init__(self, count: int, drop_last: bool, max_wait: float | None) -> None:
        self.count, self._least = count, count if drop_last else 1
        self._max_wait = max_wait
        self._items: list[Item] = []

    def put(self, item: Item) -> None:
        self._items.append(item)

    def take(self, flush: bool) -> Item | None:
        if len(self._items) < (self._least if flush else self.count):
            return None
        items, self._items = self._items[: self.count], self._items[self.count :]
        return group_of(items)

    def deadline(self) -> float | None:
        if self._max_wait is None or not self._items:
            return None
        return self._items[0].origin.fetched.read_at + self._max_wait

    def snapshot(self) -> Any:
        return [item.key for item in self._items]

    @staticmethod
    def joined(snapshots: Sequence[Any]) -> Any:
        return tuple(key for keys in snapshots for key in keys)

    def needs(self, saved: Any, wanted: set[Any]) -> set[Any]:
        return set(saved)

    def restore(self, saved: Any, wanted: set[Any], found: dict[Any, Item]) -> Iterator[Item]:
        self._items = [found.pop(key) for key in saved if key in found]
        return iter(())
