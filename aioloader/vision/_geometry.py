"""torchvision's crops, flips and resizes, as steps that draw edits from an image's size alone.

Each makes the same draws in the same order as the step that it stands for.
"""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from aioloader.vision import _draws
from aioloader.vision._conversion import Conversion, Form
from aioloader.vision._edits import Crop, Edit, Filter, Flip, Pad, Resize, Size

_FILTERS: dict[Any, Filter] = {
    "bilinear": "bilinear",
    "bicubic": "bicubic",
    v1.InterpolationMode.BILINEAR: "bilinear",
    v1.InterpolationMode.BICUBIC: "bicubic",
}
_ATTEMPTS = 10


class Geometry(Protocol):
    def draw(self, size: Size, edits: list[Edit]) -> Size:
        """Append the edits for an image of `size`, and return its size after them."""


@dataclass(frozen=True)
class RandomFlip:
    axis: int
    chance: float

    def draw(self, size: Size, edits: list[Edit]) -> Size:
        edits.append(Flip(self.axis, _draws.uniform(0.0, 1.0) < self.chance))
        return size


@dataclass(frozen=True)
class Padding:
    pad: Pad

    def draw(self, size: Size, edits: list[Edit]) -> Size:
        edits.append(self.pad)
        return self.pad.grown(size)


@dataclass(frozen=True)
class CenterCrop:
    size: Size

    def draw(self, size: Size, edits: list[Edit]) -> Size:
        rows, columns = max(0, self.size[0] - size[0]), max(0, self.size[1] - size[1])
        if rows or columns:
            pad = Pad(columns // 2, rows // 2, columns - columns // 2, rows - rows // 2)
            size = Padding(pad).draw(size, edits)
        top, left = round((size[0] - self.size[0]) / 2), round((size[1] - self.size[1]) / 2)
        edits.append(Crop(top, left, *self.size))
        return self.size


@dataclass(frozen=True)
class RandomCrop:
    size: Size
    pad: Pad
    pad_if_needed: bool
    v2: bool

    def draw(self, size: Size, edits: list[Edit]) -> Size:
        for pad in self._pads(size) if self.pad_if_needed else (self.pad,):
            if any(pad[:4]):
                edits.append(pad)
                size = pad.grown(size)
        rows, columns = size[0] - self.size[0], size[1] - self.size[1]
        if rows < 0 or columns < 0:
            raise ValueError(
                f"RandomCrop's size {self.size} is larger than the image's, {size}; resize it "
                "first, or pass pad_if_needed=True"
            )
        both = not self.v2 and (rows or columns)  # v1 draws for a side that has no choice
        top = _draws.below(rows + 1) if rows or both else 0
        left = _draws.below(columns + 1) if columns or both else 0
        edits.append(Crop(top, left, *self.size))
        return self.size

    def _pads(self, size: Size) -> tuple[Pad, ...]:
        """v1 pads a padded image, so it reflects other pixels than v2, which pads once."""
        left, top, right, bottom, *how = self.pad
        height, width = self.pad.grown(size)
        y, x = max(0, self.size[0] - height), max(0, self.size[1] - width)
        if self.v2:
            return (Pad(left + x, top + y, right + x, bottom + y, *how),)
        return self.pad, Pad(x, y, x, y, *how)


@dataclass(frozen=True)
class Resizing:
    size: tuple[int, ...]
    """Height and width, or the length of the shorter side."""
    longest: int | None
    filter: Filter

    def draw(self, size: Size, edits: list[Edit]) -> Size:
        if len(self.size) == 2:
            size = self.size
        else:
            short, long = self.size[0], int(self.size[0] * max(size) / min(size))
            if self.longest is not None and long > self.longest:
                short, long = int(self.longest * short / long), self.longest
            size = (long, short) if size[1] <= size[0] else (short, long)
        edits.append(Resize(*size, self.filter))
        return size


@dataclass(frozen=True)
class RandomResizedCrop:
    resize: Resize
    scale: tuple[float, ...]
    ratio: tuple[float, ...]
    log_ratio: tuple[float, ...]

    def draw(self, size: Size, edits: list[Edit]) -> Size:
        edits += self._crop(*size), self.resize
        return self.resize[:2]

    def _crop(self, height: int, width: int) -> Crop:
        for _ in range(_ATTEMPTS):
            area = height * width * _draws.uniform(*self.scale)
            rows, columns = _sides(area, _draws.uniform(*self.log_ratio))
            if 0 < rows <= height and 0 < columns <= width:
                top = _draws.below(height - rows + 1)
                return Crop(top, _draws.below(width - columns + 1), rows, columns)
        narrowest, widest = self.ratio
        rows = round(width / narrowest) if width / height < narrowest else height
        columns = round(height * widest) if width / height > widest else width
        return Crop((height - rows) // 2, (width - columns) // 2, rows, columns)


def _sides(area: float, log_ratio: float) -> Size:
    """torchvision takes the exponential in float32, which matters only beside a rounding tie."""
    ratio = math.exp(log_ratio)
    rows, columns = math.sqrt(area / ratio), math.sqrt(area * ratio)
    if abs(rows % 1 - 0.5) < rows * 1e-6 or abs(columns % 1 - 0.5) < columns * 1e-6:
        ratio = torch.tensor([log_ratio]).exp().item()
        rows, columns = math.sqrt(area / ratio), math.sqrt(area * ratio)
    return round(rows), round(columns)


def resizes(step: Geometry) -> bool:
    return isinstance(step, Resizing | RandomResizedCrop)


def geometry_of(step: Any, before: Conversion) -> Geometry | None:
    """What can stand for `step` if it comes after `before`, on the bytes ahead of that."""
    kind = type(step)
    if before.normalised:
        return None
    if kind in (v1.RandomHorizontalFlip, v2.RandomHorizontalFlip):
        return RandomFlip(2, float(np.float32(step.p)))
    if kind in (v1.RandomVerticalFlip, v2.RandomVerticalFlip):
        return RandomFlip(1, float(np.float32(step.p)))
    if kind in (v1.CenterCrop, v2.CenterCrop) and _are_lengths(step.size, 2):
        return CenterCrop(tuple(step.size))
    if kind in (v1.Pad, v2.Pad) and (pad := _pad(step, step.padding, before)):
        return Padding(pad)
    if kind in (v1.RandomCrop, v2.RandomCrop) and _are_lengths(step.size, 2):
        padding, newer = step.padding or 0, kind is v2.RandomCrop
        if newer and padding:  # it keeps them as left, right, top, bottom
            padding = [step.padding[side] for side in (0, 2, 1, 3)]
        pad = _pad(step, padding, before)
        return pad and RandomCrop(tuple(step.size), pad, step.pad_if_needed, newer)
    if kind in (v1.Resize, v2.Resize) and (how := _filter(step, before)):
        size, longest = [step.size] if type(step.size) is int else step.size, step.max_size
        exact = _are_lengths(size, 2) and longest is None
        if exact or (_are_lengths(size, 1) and (longest is None or longest > size[0])):
            return Resizing(tuple(size), longest, how)
    if kind in (v1.RandomResizedCrop, v2.RandomResizedCrop) and (how := _filter(step, before)):
        scale, ratio = tuple(step.scale), tuple(step.ratio)
        ordered = all(len(pair) == 2 and 0 <= pair[0] <= pair[1] for pair in (scale, ratio))
        if ordered and ratio[0] and _are_lengths(step.size, 2):
            logs = torch.tensor(ratio, dtype=torch.float32, device="cpu").log()
            log_ratio = tuple(getattr(step, "_log_ratio", logs).tolist())  # v2 keeps its first
            return RandomResizedCrop(
                Resize(step.size[0], step.size[1], how), scale, ratio, log_ratio
            )
    return None


def _are_lengths(value: Any, count: int, least: int = 1) -> bool:
    listed = isinstance(value, list | tuple) and len(value) == count
    return listed and all(type(length) is int and length >= least for length in value)


def _filter(step: Any, before: Conversion) -> Filter | None:
    how = _FILTERS.get(step.interpolation)
    antialiased = step.antialias is True or (step.antialias is None and before.form is Form.PILLOW)
    overshoots = how == "bicubic" and before.floating  # bytes would clip what floats keep
    return how if antialiased and not overshoots else None


def _pad(step: Any, padding: Any, before: Conversion) -> Pad | None:
    sides = [padding] if type(padding) is int else padding
    fill = tuple(step.fill) if isinstance(step.fill, list) else step.fill
    levels = fill if isinstance(fill, tuple) else (fill,) * 3
    if (
        any(_are_lengths(sides, count, least=0) for count in (1, 2, 4))
        and step.padding_mode in ("constant", "edge", "reflect", "symmetric")
        and _are_lengths(levels, 3, least=0)
        and max(levels) <= (0 if before.floating else 255)
    ):
        left, top, right, bottom = (list(sides) * 4)[:4]
        return Pad(left, top, right, bottom, step.padding_mode, fill)
    return None
