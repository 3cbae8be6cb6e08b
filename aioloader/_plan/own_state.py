"""The state of datasets, samplers and iterators that have `state_dict` and `load_state_dict`."""

import copy
from collections.abc import AsyncIterator, Iterator
from typing import Any

import torch

from aioloader._rng.contexts import RngContext, run_in
from aioloader._util.tree import fingerprints


def is_stateful(source: Any) -> bool:
    saves = all(hasattr(type(source), name) for name in ("state_dict", "load_state_dict"))
    return saves and not isinstance(source, torch.nn.Module)


def is_iterator(source: Any) -> bool:
    return isinstance(source, Iterator | AsyncIterator)


def save(source: Any) -> Any:
    return copy.deepcopy(source.state_dict())


def load(source: Any, state: Any) -> None:
    source.load_state_dict(copy.deepcopy(state))


def same(one: Any, other: Any) -> bool:
    return dict(fingerprints(one, addresses=False)) == dict(fingerprints(other, addresses=False))


def save_at_rest(dataset: Any, routed: bool) -> Any:
    """A dataset's state outside an iteration, where the global generators play no part in it."""
    if not is_stateful(dataset):
        return None
    try:
        return run_in(RngContext(0, routed=routed), save, dataset)
    except Exception:
        if hasattr(type(dataset), "__iter__") or hasattr(type(dataset), "__aiter__"):
            return None  # many streams have no state until they are iterated, or in a worker
        raise


def load_at_rest(dataset: Any, state: Any, routed: bool) -> bool:
    """Give back what `save_at_rest` gave, unless the dataset has that state.

    Return whether it has put off taking the state up until it is iterated.
    """
    if state is None or same(before := save_at_rest(dataset, routed), state):
        return False
    if not is_stateful(dataset):
        raise ValueError(
            f"the state holds the dataset's own, and {type(dataset).__name__} has no "
            "load_state_dict(); make the loader with the same kind of dataset"
        )
    context = RngContext(0, routed=routed)
    if before is None and is_iterator(dataset):
        run_in(context, begin, dataset)
    run_in(context, load, dataset, state)
    return not same(save_at_rest(dataset, routed), state)


def begin(stream: Any) -> Any:
    return aiter(stream) if hasattr(type(stream), "__aiter__") else iter(stream)


def begin_at(stream: Any, state: Any, iterator_state: Any) -> Any:
    """Return an iterator that goes on from the middle of an earlier one.

    A stream gets its state before `__iter__`, and an iterator after. One that is both may reset
    itself in `__iter__` or take up its state only there, which its `state_dict` shows.
    """
    if state is not None and is_iterator(stream) and begin(stream) is stream:
        load(stream, state)
        if not same(stream.state_dict(), state):
            begin(stream)
            if not same(stream.state_dict(), state):
                load(stream, state)
        return stream
    if state is not None:
        load(stream, state)
    iterator = begin(stream)
    if iterator_state is not None:
        load(iterator, iterator_state)
    return iterator
