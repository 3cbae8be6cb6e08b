"""Faster ways for torchvision's own datasets to read their data."""

import functools
import os
from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np
import torch
from torch.utils.data import default_collate
from torchvision.datasets import CIFAR10, MNIST, DatasetFolder
from torchvision.datasets.folder import default_loader, pil_loader

from aioloader._batching.buffers import Buffers
from aioloader._batching.collate import Gatherable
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
        labels: Any = tuple(self.targets[index] for index in indices)  # text stays in a tuple
        return [images, default_collate(labels)]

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


def blank_like(kind: type) -> Any:
    """An instance of `kind` with no attributes, which reads faster if `kind` is one of those."""
    mixin = _MIXINS.get(getattr(kind, "__getitem__", None))
    if mixin is None or issubclass(kind, _Mixin) or hasattr(kind, "__getitems__"):
        return object.__new__(kind)
    return _blank(mixin, kind)
