"""Which of the four kinds a dataset is, seen through torch's wrappers."""

import bisect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from inspect import iscoroutinefunction
from typing import Any

from torch.utils.data import ConcatDataset, Dataset, IterableDataset, StackDataset, Subset

Path = tuple[str | int, ...]
"""The names or numbers that lead from a `Mix` to one of the datasets inside it."""


@dataclass(frozen=True, slots=True)
class Shape:
    stream: bool
    batched: bool
    """A whole batch is fetched by one `__getitems__` call."""
    sync: bool
    """Some part of the dataset blocks. A `ConcatDataset` may also have parts that await."""
    awaited: tuple[Any, ...]
    """The parts of the dataset that run on an event loop."""
    contexts: tuple[Any, ...]
    """The parts that are async context managers."""
    sharded: bool = False
    """It is `Shards` or a `Mix`: a stream whose order and shares the loader plans."""
    indexed: bool = False
    """It is a `Mix` with map-style parts that block, which many threads fetch from."""


class Sharded(IterableDataset[Any]):
    """A dataset of one or more parts, each of files that any rank can read from any record on."""

    @property
    def leaves(self) -> list[Any]:
        """The parts. Those of a nested mix stand in its place."""
        return [self]

    @property
    def proportions(self) -> list[float]:
        return [1.0]

    @property
    def leaf_paths(self) -> list[Path]:
        return [()]

    @property
    def part_labels(self) -> list[str | int]:
        """The name or number of each dataset that a `Mix` was given."""
        return []

    @property
    def has_names(self) -> bool:
        return False

    @property
    def size_of_sample(self) -> Callable[[Any], float] | None:
        """What the proportions count, if not samples."""
        return None

    @property
    def gives_batches(self) -> bool:
        """Whether a sample is already a batch of rows."""
        return False

    @property
    def is_balanced(self) -> bool:
        """Whether ranks share the files that do not divide among them."""
        return False

    @property
    def balanced_leaves(self) -> tuple[int, ...]:
        return tuple(
            n for n, leaf in enumerate(self.leaves) if is_sharded(leaf) and leaf.is_balanced
        )

    @property
    def file_counts(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def identity(self) -> int:
        """A digest of what a checkpoint's numbers refer to."""
        raise NotImplementedError

    def contents(self) -> int | None:
        """A digest of sizes or versions, kept until `look_again`. `None` if a file is missing."""
        raise NotImplementedError

    def look_again(self) -> None:
        raise NotImplementedError


class Retrying:
    """A dataset that repeats failed requests by itself, and counts them for `stats()`."""

    def _count_retries(self) -> int:
        """How many requests this dataset and its copies have repeated in this process."""
        raise NotImplementedError


def retry_counter(dataset: Any) -> Callable[[], int]:
    """Return a function that counts the requests that `dataset` repeats from now on."""
    parts = list({id(part): part for part in _retrying_parts(dataset)}.values())
    before = sum(part._count_retries() for part in parts)
    return lambda: sum(part._count_retries() for part in parts) - before


def _retrying_parts(dataset: Any) -> Iterator[Retrying]:
    for leaf in leaves_of(dataset):
        if isinstance(leaf, Retrying):
            yield leaf
        elif isinstance(leaf, Composite):
            for part in leaf.parts:
                yield from _retrying_parts(part)
        elif Sharded in type(leaf).__mro__:
            for part in leaf.leaves:
                yield from () if part is leaf else _retrying_parts(part)


def is_sharded(dataset: Any) -> bool:
    """A subclass with an `__iter__` of its own is a stream like any other."""
    if not isinstance(dataset, Sharded):
        return False
    owner = next(kind for kind in type(dataset).__mro__ if "__iter__" in vars(kind))
    return Sharded in owner.__bases__


def identity_of(leaf: Any) -> int | str:
    """What a checkpoint can check of one part of a `Mix` without looking at its files."""
    return leaf.identity if is_sharded(leaf) else "stream" if is_stream(leaf) else len(leaf)


def indexed_parts(dataset: Sharded) -> list[Shape]:
    """The shapes of the map-style parts of a `Mix` that a step after the reader fetches from."""
    if dataset.size_of_sample is not None:
        return []  # The reader needs each sample's size, so it fetches them itself.
    return [shape_of(leaf, by_batch_only(leaf)) for leaf in dataset.leaves if not is_stream(leaf)]


def by_batch_only(dataset: Any) -> bool:
    return getattr(type(dataset), "__getitem__", Dataset.__getitem__) is Dataset.__getitem__


class Composite:
    """An async dataset that reads its `parts` itself."""

    parts: list[Any]


def is_stream(dataset: Any) -> bool:
    """Tell iterable datasets from map-style ones, and refuse what is neither."""
    kind = type(dataset)
    if isinstance(dataset, IterableDataset):
        return True
    getitem = getattr(kind, "__getitem__", Dataset.__getitem__)
    if getitem is not Dataset.__getitem__ or hasattr(kind, "__getitems__"):
        return False
    if hasattr(kind, "__iter__") or hasattr(kind, "__aiter__"):
        return True
    raise TypeError(
        f"{dataset!r} is not a dataset: it needs __getitem__, __getitems__, __iter__ or __aiter__"
        + ("; pass an instance, not the class" if isinstance(dataset, type) else "")
    )


def shape_of(dataset: Any, batching: bool) -> Shape:
    if is_sharded(dataset):
        parts = indexed_parts(dataset)
        on_loop = tuple({id(leaf): leaf for part in parts for leaf in part.awaited}.values())
        entered = tuple(leaf for leaf in on_loop if hasattr(type(leaf), "__aenter__"))
        return Shape(True, False, True, on_loop, entered, True, any(part.sync for part in parts))
    stream = is_stream(dataset)
    batched = batching and not stream and _has_real_getitems(dataset)
    leaves = list({id(leaf): leaf for leaf in leaves_of(dataset)}.values())
    if stream:
        awaited = [leaf for leaf in leaves if hasattr(type(leaf), "__aiter__")]
    else:
        method = "__getitems__" if batched else "__getitem__"
        awaited = _with_async(method, leaves)
    sync = len(awaited) < len(leaves)
    for leaf in awaited.copy():
        for part in leaf.parts if isinstance(leaf, Composite) else ():
            awaited += shape_of(part, batching=True).awaited
    distinct = tuple({id(leaf): leaf for leaf in awaited}.values())
    contexts = tuple(leaf for leaf in distinct if hasattr(type(leaf), "__aenter__"))
    return Shape(stream, batched, sync, distinct, contexts)


def _with_async(method: str, leaves: list[Any]) -> list[Any]:
    """A concatenation may have very many leaves, which share a few functions."""
    reads = (getattr(leaf, method, None) for leaf in leaves)
    functions = [getattr(read, "__func__", read) for read in reads]
    distinct = dict(zip(map(id, functions), functions, strict=True))
    awaited = {key for key, function in distinct.items() if iscoroutinefunction(function)}
    return [leaf for leaf, each in zip(leaves, functions, strict=True) if id(each) in awaited]


def is_plain_subset(dataset: Any) -> bool:
    kind = type(dataset)
    return (
        issubclass(kind, Subset)
        and kind.__getitem__ is Subset.__getitem__
        and kind.__getitems__ is Subset.__getitems__
    )


def leaves_of(dataset: Any) -> Iterator[Any]:
    if is_plain_subset(dataset):
        yield from leaves_of(dataset.dataset)
    elif is_plain_concat(dataset):
        kinds = dict(zip(map(type, dataset.datasets), dataset.datasets, strict=True))
        if any(is_plain_subset(part) or is_plain_concat(part) for part in kinds.values()):
            for part in dataset.datasets:
                yield from leaves_of(part)
        else:
            yield from dataset.datasets
    else:
        yield dataset


def awaits(dataset: Any, index: Any) -> bool:
    """Whether `dataset[index]` ends up in an async `__getitem__`."""
    try:
        while True:
            if is_plain_subset(dataset):
                dataset, index = dataset.dataset, dataset.indices[index]
            elif is_plain_concat(dataset):
                index = range(len(dataset))[index]
                part = bisect.bisect_right(dataset.cumulative_sizes, index)
                index -= dataset.cumulative_sizes[part - 1] if part else 0
                dataset = dataset.datasets[part]
            else:
                return iscoroutinefunction(dataset.__getitem__)
    except (IndexError, TypeError):
        return False  # the fetch itself reports a bad index, at its place in the order


def is_plain_concat(dataset: Any) -> bool:
    return getattr(type(dataset), "__getitem__", None) is ConcatDataset.__getitem__


def _has_real_getitems(dataset: Any) -> bool:
    """`Subset` and `StackDataset` always have `__getitems__`, but may only loop in it."""
    if is_plain_subset(dataset):
        return _has_real_getitems(dataset.dataset)
    if type(dataset) is StackDataset:
        parts = dataset.datasets
        return any(map(_has_real_getitems, parts.values() if isinstance(parts, dict) else parts))
    # Looked up on the class too: a wrapper's __getattr__ would hand out the inner dataset's.
    declared = hasattr(type(dataset), "__getitems__") or "__getitems__" in getattr(
        dataset, "__dict__", ()
    )
    return declared and callable(dataset.__getitems__)
