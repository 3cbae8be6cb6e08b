"""A light copy of a dataset, in which every transform that can be reached is a fast one."""

import functools
from collections import defaultdict
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import torch
from torch.utils.data import Dataset

from aioloader._workers import data, parts
from aioloader._workers.kinds import Kind, acts, kind_of
from aioloader.vision import _datasets, _transform

_FEW = 32


def is_dataset(value: Any) -> bool:
    kind = type(value)
    indexed = hasattr(kind, "__getitem__") and hasattr(kind, "__len__") and parts.is_plain(kind)
    return isinstance(value, Dataset) or (indexed and not isinstance(value, torch.nn.Sequential))


def accelerate(dataset: Any) -> Any:
    """`None` if `dataset` has no transform."""
    holders = _holders(dataset)
    return _Copy(holders).of(dataset) if holders else None


def _holders(dataset: Any) -> dict[int, parts.Parts]:
    """By id, the parts to follow of each object through which a transform is reached."""
    followed = {id(dataset): _followed(dataset)}
    outer, waiting, reached = defaultdict[int, list[int]](list), [id(dataset)], []
    for key in waiting:
        for part in followed[key].values():
            outer[id(part)].append(key)
            if _transform.is_transform(part):
                reached.append(key)
            elif id(part) not in followed:
                followed[id(part)] = _followed(part)
                waiting.append(id(part))
    holders = {}
    for key in reached:
        if key not in holders:
            holders[key] = followed[key]
            reached += outer[key]
    return holders


def _followed(holder: Any) -> parts.Parts:
    """A closure's other variables belong to the code around it, which may set them again."""
    wanted = is_dataset if type(holder) is FunctionType else _may_lead_to_transform
    return {key: part for key, part in parts.contents(holder).items() if wanted(part)}


def _may_lead_to_transform(value: Any) -> bool:
    kind = type(value)
    if _transform.is_transform(value) or issubclass(kind, Dataset) or _is_function(kind):
        return True
    if kind in parts.MAPPINGS or kind in (list, tuple):  # bulk data is judged by its first item
        first = next(iter(value.values() if kind in parts.MAPPINGS else value), None)
        return len(value) <= _FEW or _transform.is_transform(first) or isinstance(first, Dataset)
    if issubclass(kind, torch.nn.Module) or hasattr(kind, "__del__"):
        return False  # a module's copy would miss `eval()` and `to()`
    return kind_of(kind) is Kind.OBJECT and acts(kind)


def _is_function(kind: type) -> bool:
    return kind in (FunctionType, MethodType, BuiltinMethodType, functools.partial)


class _Copy:
    """What was one object stays one, and methods are bound to the copies."""

    def __init__(self, holders: dict[int, parts.Parts]) -> None:
        self._holders = holders
        self._twins: dict[int, Any] = {}

    def of(self, value: Any) -> Any:
        if id(value) in self._twins:
            return self._twins[id(value)]
        if _transform.is_transform(value):
            return self._twins.setdefault(id(value), _transform.accelerate(value, in_use=True))
        if id(value) not in self._holders:
            return value
        fields, followed = parts.contents(value), self._holders[id(value)]
        if parts.is_frozen(value):
            fields |= {key: self.of(part) for key, part in followed.items()}
            return self._twins.setdefault(id(value), parts.assemble(value, fields))
        own = [key for key, part in followed.items() if self._changes(part)]
        twin = self._twins[id(value)] = _twin(value, fields, own)
        for key in own:
            parts.assign(twin, key, self.of(fields[key]))
        return twin

    def _changes(self, value: Any) -> bool:
        return id(value) in self._holders or _transform.is_transform(value)


def _twin(value: Any, fields: parts.Parts, own: list[Any]) -> Any:
    kind = type(value)
    if kind is FunctionType:
        return parts.with_cells(value, own)
    if not is_dataset(value):
        data.fill(twin := parts.blank(value), value, lambda part: part)
        return twin
    if hasattr(kind, "__del__") or not parts.is_plain(kind):
        raise TypeError(
            f"a {kind.__name__} cannot be copied safely, since it has a __del__ or native state; "
            "give it fast(compose) as its transform instead"
        )
    twin = _datasets.blank_like(kind)
    for name, part in fields.items():
        parts.assign(twin, name, part)
    return twin
