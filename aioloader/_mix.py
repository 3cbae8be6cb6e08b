"""`Mix`: several datasets as one, in set proportions."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from numbers import Real
from typing import Any, NoReturn

from aioloader._composites import awaitable
from aioloader._plan import own_state
from aioloader._shape import Path, Sharded, identity_of, is_sharded, is_stream
from aioloader._sources.shards.sharded import iterate
from aioloader._util.seeds import derive


def _refuse_change(*_: Any, **__: Any) -> NoReturn:
    raise AttributeError(
        "a Mix's datasets and weights cannot be changed. Make a new Mix and a new loader, and give "
        "that the old loader's state_dict(). If the parts have names, as in "
        "Mix({'web': web}, {'web': 3}), each goes on from where it was"
    )


class _FixedList(list[Any]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse_change
    append = extend = insert = pop = remove = clear = sort = reverse = _refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class _FixedDict(dict[Any, Any]):
    __setitem__ = __delitem__ = __ior__ = _refuse_change
    update = setdefault = pop = popitem = clear = _refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Mix(Sharded):
    """Interleaves datasets of any kind, in proportions that hold over every stretch of a pass.

    A pass ends when any part runs out. With `steps=`, that part starts a new round instead, and
    with `even=False` the others go on to their ends.

    Args:
        datasets: `Shards`, map-style or iterable datasets, sync or async, or other mixes. Given as
            a dict by name, a checkpoint also loads with other weights and other parts.
        weights: Each one's share, on any scale, in a list or by name. By default they are equal.
        size: A function of one sample. The weights then count its result, and not samples.
    """

    def __init__(
        self,
        datasets: Iterable[Any] | Mapping[str, Any],
        weights: Iterable[float] | Mapping[str, float] | None = None,
        size: Callable[[Any], float] | None = None,
    ) -> None:
        self._datasets = _labelled(datasets)
        self._named = isinstance(datasets, Mapping)
        self._weights = _weights_for(list(self._datasets), weights)
        self._size = _checked_size(size)
        self._flatten()

    def _flatten(self) -> None:
        """Find the datasets inside any nested mixes, and the share of each."""
        self._leaves: list[Any] = []
        self._proportions: list[float] = []
        self._paths: list[Path] = []
        total = sum(self._weights.values())
        for label, dataset in self._datasets.items():
            parts, weight = _leaves_in(dataset, self._size), self._weights[label]
            # A named part with no weight stays, so that checkpoints keep its position.
            for leaf, share, path in parts if weight or self._named else ():
                self._leaves.append(leaf)
                self._proportions.append(share * weight / total)
                self._paths.append((label, *path))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_weights" not in state:  # It was pickled before parts could have names.
            own = vars(self)
            Mix.__init__(self, own.pop("datasets"), own.pop("weights"))

    @property
    def datasets(self) -> Any:
        """The parts, in a list or by name, as they were given."""
        return self._as_given(self._datasets)

    @datasets.setter
    def datasets(self, datasets: Any) -> None:
        self._check_unchanged("_datasets", datasets)

    @property
    def weights(self) -> Any:
        """The weights, in a list or by name. They cannot be changed."""
        return self._as_given(self._weights)

    @weights.setter
    def weights(self, weights: Any) -> None:
        self._check_unchanged("_weights", weights)

    def _as_given(self, values: dict[Any, Any]) -> Any:
        return _FixedDict(values) if self._named else _FixedList(values.values())

    def _check_unchanged(self, attribute: str, values: Any) -> None:
        """A subclass's constructor may store the arguments that it passes on to this one."""
        if attribute not in vars(self) or values is None:
            return
        labelled = dict(values.items() if isinstance(values, Mapping) else enumerate(values))
        if labelled != vars(self)[attribute]:
            _refuse_change()

    @property
    def leaves(self) -> list[Any]:
        return self._leaves

    @property
    def proportions(self) -> list[float]:
        return self._proportions

    @property
    def leaf_paths(self) -> list[Path]:
        return self._paths

    @property
    def part_labels(self) -> list[str | int]:
        return list(self._datasets)

    @property
    def has_names(self) -> bool:
        return self._named

    @property
    def size_of_sample(self) -> Callable[[Any], float] | None:
        return self._size

    @property
    def file_counts(self) -> tuple[int, ...]:
        return tuple(leaf.file_counts[0] if is_sharded(leaf) else 1 for leaf in self._leaves)

    @property
    def identity(self) -> int:
        shares = [f"{share:.12g}" for share in self._proportions]
        names = map(repr, self._paths if self._named else ())
        unit = ["by size"] if self._size is not None else []
        return derive(*map(identity_of, self._leaves), *shares, *names, *unit)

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
        kinds = {label: type(dataset).__name__ for label, dataset in self._datasets.items()}
        if self._named:
            parts = "{" + ", ".join(f"{label!r}: {kind}" for label, kind in kinds.items()) + "}"
        else:
            parts = f"[{', '.join(kinds.values())}]"
        size = "" if self._size is None else f", size={getattr(self._size, '__name__', '...')}"
        return f"Mix({parts}, weights={self.weights}{size})"


def _labelled(datasets: Any) -> dict[Any, Any]:
    """The datasets by name or by number."""
    if isinstance(datasets, Mapping):
        for name in datasets:
            if not isinstance(name, str):
                raise TypeError(f"the names of a Mix's parts must be text, not {name!r:.100}")
        labelled: dict[Any, Any] = dict(datasets)
    elif isinstance(datasets, list | tuple | Iterator):
        labelled = dict(enumerate(datasets))
    else:
        raise TypeError(
            f"Mix needs a list of datasets, or a dict by name, not {type(datasets).__name__}"
        )
    if not labelled:
        raise ValueError("Mix needs at least one dataset")
    return labelled


def _weights_for(labels: list[Any], weights: Any) -> dict[Any, float]:
    if weights is None:
        return dict.fromkeys(labels, 1.0)
    if isinstance(labels[0], str) and not isinstance(weights, Mapping):
        raise TypeError(
            f"this Mix's parts have names, so give its weights by name: {dict.fromkeys(labels, 1)}"
        )
    given = dict(weights.items() if isinstance(weights, Mapping) else enumerate(weights))
    if given.keys() != set(labels):
        raise ValueError(
            f"Mix has the datasets {labels} and weights for {list(given)}; give one weight for each"
        )
    for weight in given.values():
        if isinstance(weight, bool) or not isinstance(weight, Real):
            raise TypeError(f"Mix's weights must be numbers, not {weight!r}")
    numbers = [float(given[label]) for label in labels]
    if not (all(0 <= weight < math.inf for weight in numbers) and any(numbers)):
        raise ValueError(f"Mix's weights must be finite, at least 0 and not all 0: {numbers}")
    return dict(zip(labels, numbers, strict=True))


def _checked_size(size: Callable[[Any], float] | None) -> Callable[[Any], float] | None:
    if size is not None and (not callable(size) or inspect.iscoroutinefunction(size)):
        raise TypeError(
            "Mix's size must be a plain function of one sample, as in "
            f"size=lambda row: len(row['text']), not {size!r:.100}"
        )
    return size


def _leaves_in(dataset: Any, size: Any) -> list[tuple[Any, float, Path]]:
    """Each leaf of one part, with its share of that part and its path within it."""
    if not is_sharded(dataset):
        return [(awaitable(_checked_part(dataset)), 1.0, ())]
    if isinstance(dataset, Mix) and dataset.size_of_sample != size:
        raise ValueError(
            "a Mix inside another must count what the outer one counts; give both the same "
            "function as size=, or list all the parts in one Mix"
        )
    return list(zip(dataset.leaves, dataset.proportions, dataset.leaf_paths, strict=True))


def _checked_part(dataset: Any) -> Any:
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
