"""Async forms of torch's `StackDataset` and `ChainDataset`, which cannot await their parts."""

import contextlib
import copy
import inspect
from collections.abc import AsyncIterator
from typing import Any

from torch.utils.data import ChainDataset, ConcatDataset, Dataset, StackDataset, Subset

from aioloader._shape import Composite, is_plain_concat, is_plain_subset, shape_of

_WRAPPERS = ChainDataset, ConcatDataset, StackDataset, Subset


def awaitable(dataset: Any) -> Any:
    """Return `dataset`, or an equal one in which such wrappers of async parts are replaced."""
    if is_plain_subset(dataset):
        inner = awaitable(dataset.dataset)
        return dataset if inner is dataset.dataset else _with(dataset, dataset=inner)
    kind = type(dataset)
    stack = getattr(kind, "__getitem__", None) is StackDataset.__getitem__
    chain = getattr(kind, "__iter__", None) is ChainDataset.__iter__
    if not (stack or chain or is_plain_concat(dataset)) or hasattr(kind, "__aiter__"):
        return dataset
    given = dataset.datasets
    if not isinstance(given, dict | list | tuple):
        return dataset  # looking at a generator of parts would use it up
    originals = list(given.values()) if isinstance(given, dict) else given
    kinds = set(map(type, originals))  # a concatenation may have very many parts
    wrappers = {kind for kind in kinds if issubclass(kind, _WRAPPERS)}
    parts = [awaitable(part) if type(part) in wrappers else part for part in originals]
    if not (stack or chain):
        same = all(part is original for part, original in zip(parts, originals, strict=True))
        return dataset if same else _with(dataset, datasets=parts)
    if not any(map(_awaits, parts)):
        return dataset
    if chain:
        return AsyncChain(parts)
    return AsyncStack(parts, list(given) if isinstance(given, dict) else None)


def _awaits(part: Any) -> bool:
    with contextlib.suppress(TypeError):  # torch's own code says what is wrong with it
        return bool(shape_of(part, batching=True).awaited)
    return False


def _with(wrapper: Any, **attributes: Any) -> Any:
    twin = copy.copy(wrapper)
    vars(twin).update(attributes)
    return twin


class AsyncStack(Composite, Dataset[Any]):
    """A sample's parts are read one after another, so that its draws have one order."""

    def __init__(self, parts: list[Any], names: list[str] | None) -> None:
        self.parts, self._names = parts, names
        self._batched = [shape_of(part, batching=True).batched for part in parts]

    def __len__(self) -> int:
        return len(self.parts[0])

    async def __getitem__(self, index: Any) -> Any:
        values = []
        for part, batched in zip(self.parts, self._batched, strict=True):
            value = part.__getitems__([index]) if batched else part[index]
            value = await value if inspect.iscoroutine(value) else value
            values.append(value[0] if batched else value)
        return tuple(values) if self._names is None else dict(zip(self._names, values, strict=True))


class AsyncChain(Composite, Dataset[Any]):
    def __init__(self, parts: list[Any]) -> None:
        self.parts = parts

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    async def __aiter__(self) -> AsyncIterator[Any]:
        for part in self.parts:
            if not hasattr(type(part), "__aiter__"):
                for item in part:
                    yield item
                continue
            async with contextlib.AsyncExitStack() as stack:
                items = aiter(part)
                if items is not part and hasattr(items, "aclose"):
                    stack.push_async_callback(items.aclose)
                async for item in items:
                    yield item
