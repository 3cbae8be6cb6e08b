"""Streams that shard, shuffle or resume by rules of their own: DataPipes and Hugging Face's."""

import itertools
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, IterDataPipe, graph_settings

from aioloader._workers import parts

_WIDEST = 256

_graph_lock = threading.Lock()  # torch walks a graph of pipes by hooks on their base class


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def streams_in(dataset: Any) -> Iterator[Any]:
    """Yield `dataset` and the streams that it wraps, directly or in a list, tuple or dict."""
    found, seen = [dataset], {id(dataset)}
    for stream in found:
        yield stream
        for part in parts.parts_of(stream).values():
            inner = part.values() if type(part) is dict else part
            many = type(part) in (dict, list, tuple)
            for each in itertools.islice(inner, _WIDEST) if many else (part,):
                if IterableDataset in type(each).__mro__ and id(each) not in seen:
                    seen.add(id(each))
                    found.append(each)


def is_pipe(dataset: Any) -> bool:
    return isinstance(dataset, IterDataPipe)


def is_sharding_pipe(dataset: Any) -> bool:
    return is_pipe(dataset) and any(hasattr(type(p), "apply_sharding") for p in streams_in(dataset))


def set_up_pipe(pipe: Any, seed: int | None, instances: int, instance: int) -> None:
    """Seed and shard a reader's pipe as DataLoader does."""
    with _graph_lock:
        if seed is not None:
            graph_settings.apply_random_seed(pipe, torch.Generator().manual_seed(seed))
        if instances > 1:
            graph_settings.apply_sharding(pipe, instances, instance)


def node_share(dataset: Any) -> tuple[int, int] | None:
    """The rank and world size that `split_dataset_by_node` gave a stream."""
    for stream in streams_in(dataset):
        if (split := getattr(stream, "_distributed", None)) is not None:
            return int(getattr(split, "rank", 0)), int(getattr(split, "world_size", 1))
    return None


def omits_buffer(dataset: Any) -> bool:
    """Whether the stream shuffles in a buffer that its `state_dict` leaves out."""
    steps = [getattr(stream, "__dict__", {}).get("_ex_iterable") for stream in streams_in(dataset)]
    for step in steps:
        if type(step).__name__ == "BufferShuffledExamplesIterable":
            return True
        if step is not None:
            steps += [getattr(step, "ex_iterable", None), *getattr(step, "ex_iterables", ())]
    return False


def forget_position(dataset: Any) -> None:
    """Hugging Face's streams start every later iteration from a state that was loaded once."""
    for stream in streams_in(dataset):
        if getattr(stream, "__dict__", {}).get("_starting_state_dict") is not None:
            stream._starting_state_dict = None
