"""Reads from a DataLoader the arguments that make an equal AioLoader."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SequentialSampler,
    default_collate,
    default_convert,
)
from torch.utils.data.datapipes.datapipe import _DataPipeSerializationWrapper

from aioloader._plan.permutation import SeededSampler
from aioloader._shape import is_stream
from aioloader._util.errors import warn

BATCHED_AGAIN = (
    "the dataset is a DataLoader, so its batches are batched again, and it still uses its own "
    "workers. To read the same batches on aioloader, use AioLoader.from_dataloader(loader); to "
    "take each of its batches as a sample, pass batch_size=None"
)

_SAMPLING = ("dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "drop_last")
_NEED_WORKERS = {"prefetch_factor": None, "persistent_workers": False, "timeout": 0}
_STOCK_PREFETCH = 2


def arguments_of(loader: Any, options: Mapping[str, Any], kind: type) -> dict[str, Any]:
    """The arguments of the class `kind`, with `options` in place of those that they rule out."""
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"expected a DataLoader, not {type(loader).__name__}; a dataset goes to AioLoader()"
        )
    check_names(options, kind)
    names = inspect.signature(kind if isinstance(loader, kind) else DataLoader).parameters
    if not hasattr(loader, "_dataset_kind"):
        raise TypeError(
            f"this {type(loader).__name__} never ran DataLoader.__init__, so it has no arguments "
            "to read. Pass the loader that it wraps, or iterate over it under aioloader.patch()"
        )
    own = {name: getattr(loader, name) for name in names if name not in _SAMPLING}
    own |= {"dataset": _unwrapped(loader.dataset), "multiprocessing_context": None}
    if own["collate_fn"] is (default_collate if loader._auto_collation else default_convert):
        own["collate_fn"] = None  # `options` may switch batching on or off
    if not options.get("pin_memory", own["pin_memory"]):
        own["pin_memory_device"] = ""
    workers = options.get("num_workers", own["num_workers"])
    if workers == 0 and ("num_workers" in options or not isinstance(loader, kind)):
        own |= _NEED_WORKERS  # DataLoader's `num_workers` may be set to 0 after the checks
    elif workers is None and own["prefetch_factor"] == _STOCK_PREFETCH:
        own["prefetch_factor"] = None
    return own | _sampling(loader, own["dataset"], options) | dict(options)


def check_names(options: Mapping[str, Any], kind: type) -> None:
    known = inspect.signature(kind).parameters
    for name in options:
        if name == "dataset":
            raise TypeError("dataset= cannot be overridden; make an AioLoader of the other dataset")
        if name not in known:
            raise TypeError(f"{name!r} is not an argument of AioLoader")


def warn_of_overrides(loader: DataLoader[Any], known: tuple[type, ...]) -> None:
    for method in ("__iter__", "_get_iterator"):
        if all(getattr(type(loader), method, None) is not getattr(k, method) for k in known):
            warn(
                f"{type(loader).__name__} has its own {method}, and what that adds is left out of "
                "the new loader. To keep it, iterate over the original under aioloader.patch()"
            )
            return


def _unwrapped(dataset: Any) -> Any:
    wrapped = isinstance(dataset, _DataPipeSerializationWrapper)
    return vars(dataset)["_datapipe"] if wrapped else dataset


def _sampling(loader: DataLoader[Any], dataset: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    if options.get("batch_sampler") is not None:
        return {}
    source: Any = loader._index_sampler
    found: dict[str, Any] = {"batch_size": None}
    if loader._auto_collation and type(source) is not BatchSampler:
        _refuse(options, ("batch_size", "shuffle", "sampler", "drop_last"), "batch_sampler", source)
        return {"batch_sampler": source}
    if loader._auto_collation:
        found = {"batch_size": source.batch_size, "drop_last": source.drop_last}
        source = source.sampler
    if options.get("budget") is not None:
        found = {}
    elif "batch_size" in options and options["batch_size"] is None:
        found.pop("drop_last", None)
    if "sampler" in options or is_stream(dataset):
        return found
    shuffle = _as_shuffle(source, loader, dataset)
    if shuffle is None:
        _refuse(options, ("shuffle",), "sampler", source)
        return found | {"sampler": source}
    return found | {"shuffle": shuffle}


def _as_shuffle(sampler: Any, loader: DataLoader[Any], dataset: Any) -> bool | None:
    """The `shuffle=` that makes such a sampler, if any does."""
    if getattr(sampler, "data_source", None) is not dataset:
        return None
    if type(sampler) is RandomSampler:
        plain = not sampler.replacement and sampler._num_samples is None
        return True if plain and sampler.generator is loader.generator else None
    return {SequentialSampler: False, SeededSampler: True}.get(type(sampler))


def _refuse(options: Mapping[str, Any], names: tuple[str, ...], role: str, source: Any) -> None:
    for name in names:
        if name in options:
            raise ValueError(
                f"{name}= cannot be overridden, since the loader's {role}, a "
                f"{type(source).__name__}, decides that; leave it out, or pass another {role}="
            )
