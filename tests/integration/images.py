"""Pictures for the tests of `vision.fast`, and a measure of how far apart two results are."""

import io

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def picture(size=(64, 48), seed=0, grain=40):
    """Blotches of colour, with so much grain that a crop one pixel off is many levels off."""
    draw = np.random.default_rng(seed)
    blotches = Image.fromarray(draw.integers(256, size=(6, 8, 3), dtype=np.uint8)).resize(size)
    if not grain:
        return blotches
    pixels = np.asarray(blotches) + draw.normal(0, grain, (*size[::-1], 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def encode(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def levels_apart(got, expected):
    """The mean difference in 255ths of the range, which is 1 unless `expected` shows it is more."""
    got, expected = (x if torch.is_tensor(x) else pil_to_tensor(x) for x in (got, expected))
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    span = 255 if got.dtype is torch.uint8 else max(1, float(expected.max() - expected.min()))
    return float((got.double() - expected.double()).abs().mean()) * 255 / span
