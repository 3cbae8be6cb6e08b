"""Light copies of datasets, with fast transforms. torchvision's own also read their data faster."""

import functools
import os
from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate
from torchvision.datasets import CIFAR10, MNIST, DatasetFolder
from torchvision.datasets.folder import default_loader, pil_loader
from torchvision.datasets.vision import StandardTransform

from aioloader._batching.buffers import Buffers
from aioloader._batching.collate import Gatherable
from aioloader._isolation import parts
from aioloader.vision import _transform
from aioloader.vision._decoding import Encoded
from aioloader.vision._edits import Pixels
from aioloader.vision._transform import FastTransform


class _Mixin:
    """Goes ahead of a dataset's own class. It reads attributes each time, as they may be set."""

    transform: Any
    target_transform: Any

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """The combined class cannot be found by its name."""
        return _blank, type(self).__bases__, self.__getstate__()


class _Folder(_Mixin):
    """Hands the transform a file's contents, so that it can choose how to decode them."""

    samples: Any
    loader: Any

    def __getitem__(self, index: int) -> Any:
        usual = self.loader is default_loader or self.loader is pil_loader
        if not usual or type(self.transform) is not FastTransform:
            return DatasetFolder.__getitem__(self, index)
        path, target = self.samples[index]
        with open(path, "rb", buffering=0) as file:
            data = file.readall()
        image = self.transform(Encoded(data, os.fsdecode(path)))
        return image, target if self.target_transform is None else self.target_transform(target)


class _Arrays(_Mixin, Gatherable):
    """Makes a whole batch at once from images that are all in one array."""

    data: Any
    targets: Any

    def can_gather(self) -> bool:
        fused = self.transform.whole if type(self.transform) is FastTransform else None
        if fused is None or self.target_transform is not None:
            return False
        pixels = self._pixels()
        return pixels is not None and not fused.resizes and fused.takes(pixels.shape[3])

    def gather(self, indices: list[int], scopes: Iterable[None], buffers: Buffers) -> list[Any]:
        pixels = self._pixels()
        if pixels is None or not self.can_gather():
            raise TypeError("the dataset has changed since the pass began")
        images = self.transform.whole.batch(pixels[indices], scopes, buffers)
        if isinstance(self, MNIST):
            return [images, torch.from_numpy(np.asarray(self.targets)[indices].astype(np.int64))]
        return [images, default_collate([self.targets[index] for index in indices])]

    def _pixels(self) -> Pixels | None:
        data = self.data
        if isinstance(self, MNIST):
            data = data.numpy()[..., None] if type(data) is torch.Tensor and data.is_cpu else None
        usual = isinstance(data, np.ndarray) and data.dtype == np.uint8 and data.ndim == 4
        return data if usual and data.shape[3] == (1 if isinstance(self, MNIST) else 3) else None


_MIXINS = {
    DatasetFolder.__getitem__: _Folder,
    CIFAR10.__getitem__: _Arrays,
    MNIST.__getitem__: _Arrays,
}


@functools.cache
def _combine(mixin: type, kind: type) -> type:
    return type(kind)(kind.__name__, (mixin, kind), {"__module__": kind.__module__})


def _blank(mixin: type, kind: type) -> Any:
    return object.__new__(_combine(mixin, kind))


def is_dataset(value: Any) -> bool:
    kind = type(value)
    indexed = hasattr(kind, "__getitem__") and hasattr(kind, "__len__") and parts.is_plain(kind)
    return isinstance(value, Dataset) or indexed


def accelerate(holder: Any, outer: tuple[int, ...] = ()) -> Any:
    """A copy of `holder` with fast transforms, or `None` if it has no transform."""
    kind, fields = type(holder), parts.parts_of(holder)
    faster = {name: _faster(value, (*outer, id(holder))) for name, value in fields.items()}
    faster = {name: value for name, value in faster.items() if value is not None}
    if not faster:
        return None
    if hasattr(kind, "__del__") or not parts.is_plain(kind):
        raise TypeError(
            f"a {kind.__name__} cannot be copied safely, since it has a __del__ or native state; "
            "give it fast(compose) as its transform instead"
        )
    mixin = _MIXINS.get(getattr(kind, "__getitem__", None))
    plain = mixin is None or issubclass(kind, _Mixin) or hasattr(kind, "__getitems__")
    twin = object.__new__(kind) if plain or mixin is None else _blank(mixin, kind)
    for name, value in (fields | faster).items():
        parts.assign(twin, name, value)
    return twin


def _faster(value: Any, outer: tuple[int, ...]) -> Any:
    if _transform.is_transform(value):
        return _transform.accelerate(value, in_use=True)
    if id(value) in outer:
        return None
    if isinstance(value, Dataset | StandardTransform):
        return accelerate(value, outer)
    if type(value) in (list, tuple) and value and isinstance(value[0], Dataset):
        pairs = [(part, _faster(part, outer)) for part in value]
        if any(twin is not None for _, twin in pairs):
            return type(value)(part if twin is None else twin for part, twin in pairs)
    return None
