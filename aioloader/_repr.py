"""A loader's `repr`: its dataset's type, and the arguments that differ from their defaults."""

import inspect
from concurrent.futures import Executor
from typing import Any

import torch
from torch.utils.data import DataLoader, RandomSampler

from aioloader._options import Auto
from aioloader._stages.chain import Stage

_SHOWN_APART = ("self", "dataset", "batch_size", "sampler", "batch_sampler", "collate_fn")


def describe(loader: DataLoader[Any], signature: inspect.Signature) -> str:
    shown, attributes = [type(loader.dataset).__name__], vars(loader)
    if loader.batch_size is not None and attributes.get("budget") is None:
        shown.append(f"batch_size={loader.batch_size}")
    if isinstance(loader.sampler, RandomSampler) or attributes.get("_shuffles_files"):
        shown.append("shuffle=True")
    for name, parameter in signature.parameters.items():
        value = attributes.get(name, parameter.default)
        if name not in _SHOWN_APART and not isinstance(value, Auto) and value != parameter.default:
            shown.append(f"{name}={_short(value)}")
    return f"{type(loader).__name__}({', '.join(shown)})"


def _short(value: Any) -> str:
    """Functions and large objects are shown by name."""
    if isinstance(value, list):
        return f"[{', '.join(map(_short, value))}]"
    if isinstance(value, Stage):
        return f"Stage({value.name or _short(value.fn)})"
    named = callable(value) or isinstance(value, Executor | torch.Generator)
    return getattr(value, "__name__", type(value).__name__) if named else repr(value)
