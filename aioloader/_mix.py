"""`Mix`: several datasets as one, in set proportions."""

import math
from collections.abc import Iterable, Iterator, Sized
from numbers import Real
from typing import Any

from aioloader._composites import awaitable
from aioloader._plan import own_state
from aioloader._shape import Sharded, is_sharded, is_stream
from aioloader._sources.shards.sharded import iterate
from aioloader._util.seeds import derive


class Mix(Sharded):
    """Interleaves datasets of any kind, in proportions that hold over every stretch of a pass.

    A pass ends when any part runs out. With `steps=`, that part starts a new round instead, and
    with `even=False` the others go on to their ends.

    Args:
        datasets: `Shards`, map-style or iterable datasets, sync or async, or other mixes.
        weights: Each one's share of the samples, on any scale. By default they are equal.
    """

    def __init__(self, datasets: Iterable[Any], weights: Iterable[float] | None = None) -> None:
        if not isinstance(datasets, list | tuple | Iterator):
            raise TypeError(f"Mix needs a list of datasets, not {type(datasets).__name__}")
        self.datasets = list(datasets)
        if not self.datasets:
            raise ValueError("Mix needs at least one dataset")
        self.weights = _checked([1] * len(self.datasets) if weights is None else list(weights))
        if len(self.weights) != len(self.datasets):
            raise ValueError(
                f"Mix has {len(self.datasets)} datasets and {len(self.weights)} weights; give one "
                "weight for each"
            )
        self._leaves: list[Any] = []
        self._proportions: list[float] = []
        self.paths: list[tuple[Any, ...]] = []
        for label, (dataset, weight) in enumerate(zip(self.datasets, self.weights, strict=True)):
            paths = getattr(dataset, "paths", [()]) if is_sharded(dataset) else [()]
            self.paths += [(label, *path) for path in paths] if weight else []
            nested = is_sharded(dataset)
            leaves = dataset.leaves if nested else [awaitable(_part(dataset))]
            for leaf, inner in zip(leaves, dataset.proportions if nested else [1], strict=True):
                if weight:
                    self._leaves.append(leaf)
                    self._proportions.append(inner * weight / sum(self.weights))

    @property
    def leaves(self) -> list[Any]:
        return self._leaves

    @property
    def proportions(self) -> list[float]:
        return self._proportions

    @property
    def file_counts(self) -> tuple[int, ...]:
        return tuple(leaf.file_counts[0] if is_sharded(leaf) else 1 for leaf in self._leaves)

    @property
    def identity(self) -> int:
        parts = (
            leaf.identity if is_sharded(leaf) else "stream" if is_stream(leaf) else len(leaf)
            for leaf in self._leaves
        )
        return derive(*parts, *(f"{share:.12g}" for share in self._proportions))

    def contents(self) -> int | None:
        digests = [leaf.contents() for leaf in self._leaves if is_sharded(leaf)]
        return None if None in digests else derive(*digests)

    def look_again(self) -> None:
        for leaf in filter(is_sharded, self._leaves):
            leaf.look_again()

    def set_epoch(self, epoch: int) -> None:
        """Tell the parts that have a `set_epoch`."""
        for leaf in self._leaves:
            if hasattr(type(leaf), "set_epoch"):
                leaf.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        return iterate(self)

    def __repr__(self) -> str:
        names = ", ".join(type(dataset).__name__ for dataset in self.datasets)
        return f"Mix([{names}], weights={self.weights})"


def _checked(weights: list[Any]) -> list[float]:
    for weight in weights:
        if isinstance(weight, bool) or not isinstance(weight, Real):
            raise TypeError(f"Mix's weights must be numbers, not {weight!r}")
    if not (all(0 <= weight < math.inf for weight in weights) and any(weights)):
        raise ValueError(f"Mix's weights must be finite, at least 0 and not all 0: {weights}")
    return [float(weight) for weight in weights]


def _part(dataset: Any) -> Any:
    name = type(dataset).__name__
    if isinstance(dataset, str | bytes):
        raise TypeError(f"Mix needs datasets, not names; write Shards({dataset!r})")
    if not is_stream(dataset):
        if not isinstance(dataset, Sized):
            raise TypeError(f"a map-style part of a Mix needs a __len__, and {name} has none")
    elif own_state.is_iterator(dataset):
        raise TypeError(
            f"a Mix reads its parts again for each epoch and resume, and this {name} is an "
            "iterator; pass an object whose __iter__ or __aiter__ starts afresh"
        )
    return dataset
