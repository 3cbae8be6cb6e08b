"""A `Compose` in which each stretch of known steps is fused into one."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from numbers import Number
from typing import Any

import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2
from torchvision.transforms._presets import ImageClassification

from aioloader._batching.buffers import Buffers
from aioloader.vision._conversion import Conversion, Form
from aioloader.vision._decoding import Decoded, Encoded
from aioloader.vision._edits import Edit, Pixels, Size, apply_each
from aioloader.vision._geometry import Geometry, geometry_of, resizes

_BYTES = (bytes, bytearray, memoryview)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_OWN = ("_original", "_in_use", "_plan")
_WHOLE = (v1.Compose, v2.Compose, v1.ToTensor, v2.ToTensor, ImageClassification)


@dataclass(frozen=True, eq=False)
class Fused:
    """Draws all its edits, reads only the pixels that they need, and converts those once."""

    steps: tuple[Any, ...] = ()
    """torchvision's own, for any input but a file or an RGB or greyscale Pillow image."""
    geometry: tuple[Geometry, ...] = ()
    conversion: Conversion = field(default_factory=Conversion)

    def then(self, step: Any) -> "Fused | None":
        """The stretch that ends with `step`, if that is known."""
        steps = (*self.steps, step)
        if _is_customised(step):
            return None
        if conversion := self.conversion.then(step):
            return replace(self, steps=steps, conversion=conversion)
        foreign = self.conversion.form is Form.TV_IMAGE and not isinstance(step, v2.Transform)
        if not foreign and (geometry := geometry_of(step, self.conversion)):
            return replace(self, steps=steps, geometry=(*self.geometry, geometry))
        return None

    @property
    def resizes(self) -> bool:
        return any(map(resizes, self.geometry))

    @property
    def converts(self) -> bool:
        return self.conversion.form is not Form.PILLOW

    def takes(self, channels: int) -> bool:
        return self.conversion.fits(channels) and torch.get_default_dtype() is torch.float32

    def __call__(self, image: Any) -> Any:
        known = isinstance(image, Image.Image) and image.mode in ("RGB", "L") and all(image.size)
        source = Decoded(image) if known else image
        if type(source) not in (Decoded, Encoded) or not self.takes(source.channels):
            return _run(self.steps, image)
        pixels, edits = source.read(self._draw(source.size))
        for edit in edits:
            pixels = edit.apply(pixels)
        sample = self.conversion.sample(pixels)
        if not self.converts:
            sample.info = source.info()
        return sample

    def batch(self, pixels: Pixels, scopes: Iterable[None], buffers: Buffers) -> torch.Tensor:
        """The stacked samples of `pixels`, if nothing `resizes`. Each draws in its own scope."""
        size = pixels.shape[1], pixels.shape[2]
        for edits in zip(*[self._draw(size) for _ in scopes], strict=True):
            pixels = apply_each(pixels, edits)
        count, height, width, channels = pixels.shape
        dtype = torch.float32 if self.conversion.floating else torch.uint8
        out = buffers.batch((count, channels, height, width), dtype)
        self.conversion.write(pixels, out.numpy())
        return out

    def _draw(self, size: Size) -> list[Edit]:
        edits: list[Edit] = []
        for step in self.geometry:
            size = step.draw(size, edits)
        return edits


class _Plan:
    """A transform's steps, fused, and the settings that they had then."""

    def __init__(self, original: Any) -> None:
        holders: list[Any] = []
        self.parts = tuple(_fuse(_flatten(original, holders)))
        self.starts_known = bool(self.parts) and type(self.parts[0]) is Fused
        self.whole: Fused | None = None
        if self.starts_known and len(self.parts) == 1:
            self.whole = self.parts[0]
        holders += [step for part in self.parts if type(part) is Fused for step in part.steps]
        self._settings = tuple((holder, _settings_of(holder)) for holder in holders)

    def is_current(self) -> bool:
        try:
            return all(vars(holder) == settings for holder, settings in self._settings)
        except (RuntimeError, ValueError):  # an array has taken another's place
            return False


class FastTransform:
    """What `fast` makes of a `Compose`. Its attributes, and its class, are the `Compose`'s."""

    def __init__(self, original: Any, in_use: bool) -> None:
        """`in_use`: a dataset calls it already, so bytes are meant for an unknown first step."""
        self._original, self._in_use, self._plan = original, in_use, _Plan(original)

    @property
    def whole(self) -> Fused | None:
        """The only part, where every step is known."""
        return self._current().whole

    def _current(self) -> _Plan:
        """Training code may add steps or change their settings, as in progressive resizing."""
        if not self._plan.is_current():
            self._plan = _Plan(self._original)
        return self._plan

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Datasets choose how to call a transform by `isinstance`."""
        return type(self._original)

    def __getattr__(self, name: str) -> Any:
        if name in _OWN or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OWN:
            vars(self)[name] = value
        else:
            setattr(self._original, name, value)

    def __copy__(self) -> "FastTransform":
        return FastTransform(copy.copy(self._original), self._in_use)

    def __reduce__(self) -> tuple[Any, ...]:
        return FastTransform, (self._original, self._in_use)

    def __call__(self, *inputs: Any) -> Any:
        sample = inputs[0] if len(inputs) == 1 else inputs
        plan = self._current()
        if isinstance(sample, Image.Image | Encoded):
            return _run(plan.parts, sample)
        decodes = _BYTES if plan.starts_known or not self._in_use else ()
        if isinstance(sample, decodes):
            return _run(plan.parts, Encoded(bytes(sample)))
        if type(sample) not in (tuple, list) or not sample:
            return self._original(*inputs)
        image, *rest = sample
        encoded = isinstance(image, decodes)
        labelled = all(isinstance(label, Number | str) for label in rest)
        if labelled and (encoded or (plan.whole and isinstance(image, Image.Image))):
            return type(sample)([self(image), *rest])
        if encoded:  # masks and boxes must move with the image, which v2's own steps see to
            return self._original(type(sample)([Encoded(bytes(image)).image(), *rest]))
        return self._original(*inputs)

    def __repr__(self) -> str:
        return f"fast({self._original!r})"


def is_transform(value: Any) -> bool:
    return type(value) is FastTransform or type(value) in _WHOLE


def accelerate(transform: Any, in_use: bool = False) -> FastTransform:
    return transform if type(transform) is FastTransform else FastTransform(transform, in_use)


def _run(steps: Sequence[Any], image: Any) -> Any:
    if type(image) is Encoded and not (steps and type(steps[0]) is Fused):
        image = image.image()
    for step in steps:
        image = step(image)
    return image


def _is_customised(step: Any) -> bool:
    if not isinstance(step, torch.nn.Module):
        return False
    replaced = vars(step).keys() & {"forward", "get_params", "make_params", "transform"}
    return bool(replaced or step._forward_hooks or step._forward_pre_hooks)


def _settings_of(step: Any) -> dict[str, Any]:
    return {
        name: part.copy() if type(part) is list or name in _HOOKS else part
        for name, part in vars(step).items()
    }


def _flatten(step: Any, opened: list[Any]) -> Iterator[Any]:
    """The steps inside `step`. Each `Compose` on the way is added to `opened`."""
    if type(step) in (v1.Compose, v2.Compose) and not _is_customised(step):
        opened.append(step)
        for part in step.transforms:
            yield from _flatten(part, opened)
    else:
        yield step


def _fuse(steps: Iterable[Any]) -> Iterator[Any]:
    stretch = Fused()
    for step in steps:
        if longer := _extended(stretch, step):
            stretch = longer
            continue
        yield from _worthwhile(stretch)
        yield step
        stretch = Fused()
    yield from _worthwhile(stretch)


def _extended(stretch: Fused, step: Any) -> Fused | None:
    if type(step) is not ImageClassification or stretch.converts or _is_customised(step):
        return stretch.then(step)
    # What `weights.transforms()` gives. It also takes tensors, so it stays as its own fallback.
    longer: Fused | None = stretch
    for part in (
        v1.Resize(step.resize_size, step.interpolation, antialias=step.antialias),
        v1.CenterCrop(step.crop_size),
        v1.PILToTensor(),
        v1.ConvertImageDtype(torch.float32),
        v1.Normalize(step.mean, step.std),
    ):
        longer = longer and longer.then(part)
    return longer and replace(longer, steps=(*stretch.steps, step))


def _worthwhile(stretch: Fused) -> Sequence[Any]:
    """Pillow crops and flips an image in less time than it takes to copy one out and back."""
    return (stretch,) if stretch.resizes or stretch.converts else stretch.steps
