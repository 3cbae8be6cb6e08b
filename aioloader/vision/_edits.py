"""Changes of geometry, with their parameters drawn. Each works on one image or a batch."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch.nn.functional import interpolate

Pixels = NDArray[np.uint8]
"""Shaped `(images, height, width, channels)`."""
Size = tuple[int, int]
"""Height and width."""
Filter = Literal["bilinear", "bicubic"]


class Crop(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    def apply(self, pixels: Pixels) -> Pixels:
        top, left, height, width = self
        return pixels[:, top : top + height, left : left + width]


class Flip(NamedTuple):
    axis: int
    taken: bool

    def apply(self, pixels: Pixels) -> Pixels:
        if not self.taken:
            return pixels
        return pixels[:, ::-1] if self.axis == 1 else pixels[:, :, ::-1]


class Pad(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int
    mode: Any = "constant"
    fill: int | tuple[int, ...] = 0

    def grown(self, size: Size) -> Size:
        return size[0] + self.top + self.bottom, size[1] + self.left + self.right

    def apply(self, pixels: Pixels) -> Pixels:
        left, top, right, bottom, mode, fill = self
        if mode != "constant":
            return np.pad(pixels, ((0, 0), (top, bottom), (left, right), (0, 0)), mode)
        count, height, width, channels = pixels.shape
        padded = np.full((count, *self.grown((height, width)), channels), fill, np.uint8)
        padded[:, top : top + height, left : left + width] = pixels
        return padded


class Resize(NamedTuple):
    height: int
    width: int
    filter: Filter

    def apply(self, pixels: Pixels) -> Pixels:
        """torch's kernel for interleaved bytes is Pillow's algorithm with vector instructions."""
        size = self.height, self.width
        if pixels.shape[1:3] == size:
            return pixels
        if not (pixels.flags.c_contiguous and pixels.flags.writeable) or min(pixels.strides) < 0:
            pixels = pixels.copy()
        planes = torch.from_numpy(pixels.transpose(0, 3, 1, 2))
        resized: Pixels = interpolate(planes, size, mode=self.filter, antialias=True).numpy()
        return resized.transpose(0, 2, 3, 1)


Edit = Crop | Flip | Pad | Resize


def apply_each(pixels: Pixels, edits: Sequence[Any]) -> Pixels:
    """Apply `edits[n]` to image `n`. They are of one kind, and give images of one size."""
    first = edits[0]
    if edits.count(first) == len(edits):
        return first.apply(pixels)  # type: ignore[no-any-return]
    if type(first) is Flip:
        taken, flipped = np.array([edit.taken for edit in edits]), pixels.copy()
        # Whole pixels move faster as single items than as runs of three bytes.
        whole: Any = flipped.view(f"V{pixels.shape[3]}")
        whole[taken] = Flip(first.axis, True).apply(whole[taken])
        return flipped
    tops, lefts, _, _ = zip(*edits, strict=True)
    windows = sliding_window_view(pixels, (first.height, first.width, pixels.shape[3]), (1, 2, 3))
    return windows[np.arange(len(edits)), tops, lefts, 0]
