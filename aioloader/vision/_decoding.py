"""Encoded images, read as `ImageFolder` reads them: as RGB, with no regard to EXIF rotation."""

import contextlib
import importlib
import io
import math
import sysconfig
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from aioloader.vision._edits import Crop, Edit, Pixels, Resize, Size

_LARGE_PIXELS = 500_000
"""A smaller JPEG gains too little from being decoded at a reduced scale."""
_MOST_ERROR = 2
"""In levels of 255. An image that a reduced scale blurs by more is decoded again, in full."""
_ERROR_FOR_DETAIL, _FALLOFF = 0.11, 1.25
"""Fitted to photographs, text and noise. The error falls with the shrinking that is left to do."""
_DETAILED_BITS, _MARGIN = 1.5, 1.5
"""A file with more bits a pixel would often be decoded twice, so it is reduced less."""
_PILLOW_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}


def _find_simplejpeg() -> Any:
    """It gives Pillow's pixels, straight into an array. Importing it would switch the GIL on."""
    if not sysconfig.get_config_var("Py_GIL_DISABLED"):
        with contextlib.suppress(ImportError):
            return importlib.import_module("simplejpeg")
    return None


_simplejpeg = _find_simplejpeg()


class Decoded:
    """A Pillow image in mode RGB or L."""

    def __init__(self, image: Image.Image) -> None:
        self._image = image
        self.size: Size = (image.height, image.width)
        self.channels = len(image.mode)

    def info(self) -> dict[Any, Any]:
        return self._image.info.copy()

    def read(self, edits: Sequence[Edit]) -> tuple[Pixels, Sequence[Edit]]:
        """The pixels, and those of `edits` that are still to be applied to them."""
        image = self._image
        if edits and type(edits[0]) is Crop:
            (top, left, height, width), edits = edits[0], edits[1:]
            image = image.crop((left, top, left + width, top + height))
        return _pixels(image), edits


class Encoded:
    """A file's contents, of which only the header is read until the edits are known."""

    channels = 3

    def __init__(self, data: bytes, name: str | None = None) -> None:
        self._data, self._name = data, name
        self._opened: Image.Image | None = None
        self._usual = _size_of_usual_jpeg(data)
        self.size: Size = self._usual or self._open().size[::-1]

    def info(self) -> dict[Any, Any]:
        return self._open().info.copy()

    def image(self) -> Image.Image:
        """What torchvision's own loader gives."""
        image = self._open()
        with self._named():
            return image.convert("RGB")

    def read(self, edits: Sequence[Edit]) -> tuple[Pixels, Sequence[Edit]]:
        if self.size[0] * self.size[1] >= _LARGE_PIXELS and (reduced := self._read_reduced(edits)):
            return reduced
        if self._usual:
            with contextlib.suppress(ValueError):  # Pillow decides whether the damage is an error
                return _simplejpeg.decode_jpeg(self._data, strict=True)[None], edits
        return Decoded(self._load()).read(edits)

    def _read_reduced(self, edits: Sequence[Edit]) -> tuple[Pixels, Sequence[Edit]] | None:
        """Decode a JPEG at 1/2, 1/4 or 1/8 of its size, if the edits shrink it by more anyway."""
        height, width = self.size
        crop = Crop(0, 0, height, width)
        if edits and type(edits[0]) is Crop:
            crop, edits = edits[0], edits[1:]
        if not edits or type(resize := edits[0]) is not Resize:
            return None
        shrinks = min(crop.height / resize.height, crop.width / resize.width)
        margin = _MARGIN if 8 * len(self._data) > _DETAILED_BITS * height * width else 1
        factor = next((factor for factor in (8, 4, 2) if factor * margin <= shrinks), None)
        if factor is None or (reduced := self._reduced(factor)) is None:
            return None
        # Only Pillow resizes from a box that falls between pixels, as the crop now does.
        corners = crop.left, crop.top, crop.left + crop.width, crop.top + crop.height
        box: Any = tuple(corner / factor for corner in corners)
        size, how = (resize.width, resize.height), _PILLOW_FILTERS[resize.filter]
        pixels = _pixels(reduced.resize(size, how, box))
        error = _ERROR_FOR_DETAIL * _detail(pixels[0]) / (shrinks / factor) ** _FALLOFF
        return (pixels, edits[1:]) if error <= _MOST_ERROR else None

    def _reduced(self, factor: int) -> Image.Image | None:
        height, width = self.size
        if self._usual:
            with contextlib.suppress(ValueError):
                rows, columns = -(-height // factor), -(-width // factor)
                # Pillow keeps four bytes for each pixel, so it can use these where they are.
                pixels = _simplejpeg.decode_jpeg(
                    self._data, "RGBX", min_height=rows, min_width=columns, strict=True
                )
                if pixels.shape[:2] == (rows, columns):
                    return Image.frombuffer("RGBX", (columns, rows), pixels, "raw", "RGBX", 0, 1)
        if not self._open().draft(None, (width // factor, height // factor)):
            return None
        reduced, self._opened = self._load(), None
        return reduced

    def _open(self) -> Image.Image:
        if self._opened is None:
            with self._named():
                self._opened = Image.open(io.BytesIO(self._data))
        return self._opened

    def _load(self) -> Image.Image:
        image = self._open()
        if image.mode != "RGB":
            return self.image()
        with self._named():
            image.load()
        return image

    @contextlib.contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            what = self._name or f"an image of {len(self._data):,} bytes"
            unknown = isinstance(error, UnidentifiedImageError)
            why = "it is cut short, or in no format that Pillow reads" if unknown else error
            raise type(error)(f"cannot decode {what}: {why}") from error


def _size_of_usual_jpeg(data: bytes) -> Size | None:
    """`None` for a file that is left to Pillow, which includes any over its limit on pixels."""
    if _simplejpeg is None or data[:3] != b"\xff\xd8\xff":
        return None
    try:
        height, width, colours, _ = _simplejpeg.decode_jpeg_header(data, strict=True)
    except (ValueError, KeyError):
        return None
    allowed = Image.MAX_IMAGE_PIXELS is None or height * width <= Image.MAX_IMAGE_PIXELS
    return (height, width) if allowed and colours in ("YCbCr", "Gray") else None


def _pixels(image: Image.Image) -> Pixels:
    data = image.tobytes("raw", "L" if image.mode == "L" else "RGB")
    return np.frombuffer(data, np.uint8).reshape(1, image.height, image.width, -1)


def _detail(image: Pixels) -> float:
    """The mean size of the Laplacian, on every eleventh row."""
    if min(image.shape[:2]) < 3:
        return math.inf
    above, at, below = (image[first : len(image) - 2 + first : 11] for first in range(3))
    laplacian = 4 * at[:, 1:-1].astype(np.int16)
    for neighbour in (above[:, 1:-1], below[:, 1:-1], at[:, :-2], at[:, 2:]):
        laplacian -= neighbour
    return float(np.abs(laplacian).mean())
