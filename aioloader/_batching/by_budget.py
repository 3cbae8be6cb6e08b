"""`Budget`: batches of samples of like size, as many as a limit on the padded size allows."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch

from aioloader._batching.by_count import group_of
from aioloader._engine.protocols import Item, Window
from aioloader._options import check_int


@dataclass(frozen=True)
class Budget:
    """For `budget=`: batches in which the count times the largest size is at most `limit`.

    Args:
        limit: The most that a padded batch may hold, such as a number of tokens.
        size: Gives a sample's size. A sample that is larger than `limit` is an error.
        window: How many samples are sorted by size together. More means less padding.
    """

    limit: int
    size: Callable[[Any], float] = len
    window: int = 1024

    def __post_init__(self) -> None:
        check_int("Budget's limit", self.limit, least=1)
        check_int("Budget's window", self.window, least=1)
        if not callable(self.size):
            raise TypeError(f"Budget's size must be a function of one sample, not {self.size!r}")


class BudgetBatcher(Window):
    def __init__(self, budget: Budget, max_wait: float | None) -> None:
        self._budget, self._max_wait = budget, max_wait
        self._items: list[tuple[float, Item]] = []
        self._keys: list[Any] = []
        self._groups: deque[list[Item]] = deque()
        self._group_keys: Sequence[list[Any]] = ()

    def put(self, item: Item) -> None:
        self._items.append((self._size_of(item.value), item))
        self._keys.append(item.key)
        self.size += item.size

    def _size_of(self, sample: Any) -> float:
        budget = self._budget
        if budget.size is len and _is_record(sample):
            raise TypeError(
                f"the len() of this {type(sample).__name__} is its number of fields; say what to "
                'measure, as in Budget(limit, size=lambda sample: len(sample["input_ids"]))'
            )
        size = budget.size(sample)
        size = size.item() if torch.is_tensor(size) and size.ndim == 0 else size
        if not isinstance(size, Real) or not float(size) >= 0:
            raise TypeError(f"Budget's size must give a number that is at least 0, not {size!r}")
        if size > budget.limit:
            raise ValueError(
                f"a sample of size {size} is larger than the whole Budget of {budget.limit}; "
                "raise the limit, or cut or filter out such samples in a stage"
            )
        return size

    def take(self, flush: bool) -> Item | None:
        if not self._groups and self._items and (flush or self._is_full()):
            self._sort(flush)
        if not self._groups:
            return None
        group = self._groups.popleft()
        emptied = not (self._groups or self._items)
        self.size = 0.0 if emptied else self.size - sum([item.size for item in group])
        return group_of(group)

    def _is_full(self) -> bool:
        return len(self._items) >= self._budget.window

    def _sort(self, flush: bool) -> None:
        items = self._items
        groups, kept = self._cut([size for size, _ in items], flush)
        self._items = [items[number] for number in kept]
        self._keys = [item.key for _, item in self._items]
        # Each goes out when its largest came in, so that short and long batches are mixed.
        groups.sort(key=lambda group: group[-1])
        self._set_groups([[items[number][1] for number in group] for group in groups])

    def _cut(self, sizes: list[float], flush: bool) -> tuple[list[list[int]], list[int]]:
        """The numbers of the samples in each batch, and of those that stay in the window."""
        return self._fill(range(len(sizes)), sizes), []

    def _fill(self, numbers: Iterable[int], sizes: list[float]) -> list[list[int]]:
        groups: list[list[int]] = [[]]
        for number in sorted(numbers, key=sizes.__getitem__):
            if (len(groups[-1]) + 1) * sizes[number] > self._budget.limit:
                groups.append([])
            groups[-1].append(number)
        return groups

    def _set_groups(self, groups: list[list[Item]]) -> None:
        self._groups = deque(groups)
        self._group_keys = [[item.key for item in group] for group in groups]

    def deadline(self) -> float | None:
        if self._max_wait is None or not self._items:
            return None
        return self._items[0][1].origin.fetched.read_at + self._max_wait

    def snapshot(self) -> Any:
        taken = len(self._group_keys) - len(self._groups)
        return functools.partial(_keys, self._keys, len(self._keys), self._group_keys, taken)

    @staticmethod
    def joined(snapshots: Sequence[Any]) -> Any:
        unsorted = tuple(key for saved in snapshots for key in saved[0])
        return unsorted, *(group for saved in snapshots for group in saved[1:])

    def needs(self, saved: Any, wanted: set[Any]) -> set[Any]:
        return {key for keys in saved for key in keys}

    def restore(self, saved: Any, wanted: set[Any], found: dict[Any, Item]) -> Iterator[Item]:
        unsorted, *groups = ([found.pop(key) for key in keys if key in found] for keys in saved)
        self._set_groups([group for group in groups if group])
        self.size = sum([item.size for group in groups for item in group])
        for item in unsorted:
            self.put(item)
        return iter(())


def _keys(unsorted: list[Any], count: int, groups: Sequence[list[Any]], taken: int) -> Any:
    return unsorted[:count], *groups[taken:]


def _is_record(sample: Any) -> bool:
    if isinstance(sample, tuple) and sample:
        return isinstance(sample[0], list) or bool(np.ndim(sample[0]))
    return isinstance(sample, Mapping)
