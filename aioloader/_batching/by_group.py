"""`group_by=`: batches whose samples all have the same key, by count or by budget."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from aioloader._batching.by_budget import Budget, BudgetBatcher
from aioloader._batching.by_count import CountBatcher, group_of
from aioloader._engine.protocols import Item, Window
from aioloader._rng import torch_draws
from aioloader._rng.contexts import RngContext, run_in

_FEWER_GROUPS = "Have group_by= give fewer different keys, or make batches smaller"


class GroupBy(NamedTuple):
    """The user's function, whose draws are the sample's own, as a stage's are."""

    function: Callable[[Any], Any]
    key: int
    routed: bool

    def __call__(self, item: Item) -> Hashable:
        context = RngContext(self.key, item.position, self.routed)
        with torch_draws.switched_on(self.routed):
            return _group_name(run_in(context, self.function, item.value))


class GroupedCountBatcher(Window):
    """A group's batch goes out when it is full. The remainders follow, oldest first."""

    if_too_large = _FEWER_GROUPS

    def __init__(
        self, group_by: GroupBy, count: int, drop_last: bool, max_wait: float | None
    ) -> None:
        self._group_by, self._count = group_by, count
        self._drop_last, self._max_wait = drop_last, max_wait
        self._open: dict[Hashable, list[Item]] = {}
        self._keys: dict[Hashable, tuple[Any, ...]] = {}
        """Each open group's keys as `(earlier ones, latest)`, which a snapshot need not copy."""
        self._full: deque[list[Item]] = deque()

    def put(self, item: Item) -> None:
        name = self._group_by(item)
        items = self._open.setdefault(name, [])
        items.append(Item(*item[:-1], None))
        self._keys[name] = self._keys.get(name, ()), item.key
        self.size += item.size
        if len(items) == self._count:
            self._close(name)

    def _close(self, name: Hashable) -> None:
        self._full.append(self._open.pop(name))
        del self._keys[name]

    def take(self, flush: bool) -> Item | None:
        if flush and self._open and not (self._full or self._drop_last):
            self._close(next(iter(self._open)))
        if not self._full:
            return None
        items = self._full.popleft()
        self.size = max(0.0, self.size - sum([item.size for item in items]))
        return group_of(items)

    def deadline(self) -> float | None:
        if self._max_wait is None or not self._open:
            return None
        return next(iter(self._open.values()))[0].origin.fetched.read_at + self._max_wait

    def snapshot(self) -> Any:
        full = [item.key for items in self._full for item in items]
        return functools.partial(_keys, full, list(self._keys.values()))

    joined = staticmethod(CountBatcher.joined)

    def needs(self, saved: Any, wanted: set[Any]) -> set[Any]:
        return set(saved)

    def restore(self, saved: Any, wanted: set[Any], found: dict[Any, Item]) -> Iterator[Item]:
        for key in saved:
            if key in found:
                self.put(found.pop(key))
        return iter(())


class GroupedBudgetBatcher(BudgetBatcher):
    """Each group's unfilled batch stays in the window, to be sorted again with later samples."""

    if_too_large = f"Make Budget's window smaller. {_FEWER_GROUPS}"

    def __init__(self, group_by: GroupBy, budget: Budget, max_wait: float | None) -> None:
        super().__init__(budget, max_wait)
        self._group_by = group_by
        self._names: list[Hashable] = []
        """The group of each sample that waits to be sorted."""
        self._due = False
        """The number of waiting samples has just reached a multiple of the window."""

    def put(self, item: Item) -> None:
        name = self._group_by(item)
        super().put(item)
        self._names.append(name)
        self._due = self._due or not len(self._names) % self._budget.window

    def _is_full(self) -> bool:
        return self._due

    def restore(self, saved: Any, wanted: set[Any], found: dict[Any, Item]) -> Iterator[Item]:
        outputs = super().restore(saved, wanted, found)
        self._due = False  # Any sort that these samples made due was done before the save.
        return outputs

    def _cut(self, sizes: list[float], flush: bool) -> tuple[list[list[int]], list[int]]:
        by_name: dict[Hashable, list[int]] = {}
        for number, name in enumerate(self._names):
            by_name.setdefault(name, []).append(number)
        cuts = [self._fill(numbers, sizes) for numbers in by_name.values()]
        kept = [] if flush else sorted(number for batches in cuts for number in batches.pop())
        self._names, self._due = [self._names[number] for number in kept], False
        return list(itertools.chain(*cuts)), kept


def _group_name(key: Any) -> Hashable:
    """Tensors hash by identity, and arrays and lists not at all, so these go by their values."""
    if isinstance(key, torch.Tensor | np.ndarray):
        key = key.tolist()
    if isinstance(key, list | tuple):
        return tuple(map(_group_name, key))
    if not isinstance(key, Hashable) or key != key:
        raise TypeError(
            f"group_by must give a key such as a number, text or a tuple of them, not {key!r:.100}"
        )
    return key


def _keys(full: list[Any], groups: list[tuple[Any, ...]]) -> list[Any]:
    keys: list[Any] = []
    for linked in reversed(groups):
        while linked:
            linked, key = linked
            keys.append(key)
    return full + keys[::-1]
