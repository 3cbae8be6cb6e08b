"""The steps that make a tensor, scale it and normalise it, folded into one pass over the pixels."""

import enum
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from aioloader.vision._edits import Pixels


class Form(enum.Enum):
    PILLOW = enum.auto()
    TENSOR = enum.auto()
    TV_IMAGE = enum.auto()


def _by_channel(values: Any) -> NDArray[np.float32]:
    return np.array(values, np.float32).reshape(-1, 1, 1)


@dataclass(frozen=True, eq=False)
class Conversion:
    """What the steps so far make of a Pillow image. A float is `byte / divisor - offset`."""

    form: Form = Form.PILLOW
    floating: bool = False
    divisor: NDArray[np.float32] = field(default_factory=lambda: _by_channel(1))
    offset: NDArray[np.float32] | None = None

    @property
    def normalised(self) -> bool:
        return self.offset is not None

    def then(self, step: Any) -> "Conversion | None":
        """The conversion that ends with `step`, if that can be folded in."""
        kind = type(step)
        if kind is v2.ToImage:
            return replace(self, form=Form.TV_IMAGE)
        if self.form is Form.PILLOW:
            if kind in (v1.ToTensor, v2.ToTensor):
                return Conversion(Form.TENSOR, True, _by_channel(255))
            return Conversion(Form.TENSOR) if kind in (v1.PILToTensor, v2.PILToTensor) else None
        if kind is v2.ToPureTensor:
            return replace(self, form=Form.TENSOR)
        if self.form is Form.TV_IMAGE and not isinstance(step, v2.Transform):
            return None  # a v1 step may or may not keep the subclass
        if kind in (v1.ConvertImageDtype, v2.ConvertImageDtype, v2.ToDtype):
            return self._as(step.dtype, scale=getattr(step, "scale", True))
        if kind in (v1.Normalize, v2.Normalize) and self.floating and not self.normalised:
            return self._normalised(step.mean, step.std)
        return None

    def _as(self, dtype: Any, scale: bool) -> "Conversion | None":
        if dtype is (torch.float32 if self.floating else torch.uint8):
            return self
        if dtype is torch.float32:
            return Conversion(self.form, True, _by_channel(255 if scale else 1))
        return None

    def _normalised(self, *statistics: Any) -> "Conversion | None":
        mean, std = (torch.as_tensor(each, device="cpu").detach().double() for each in statistics)
        if any(each.shape not in ((), (1,), (3,)) for each in (mean, std)) or not std.all():
            return None
        mean, std = torch.broadcast_tensors(mean, std)
        divisor = _by_channel(std.numpy() * self.divisor.item())
        return Conversion(self.form, True, divisor, _by_channel((mean / std).numpy()))

    def fits(self, channels: int) -> bool:
        return len(self.divisor) in (1, channels)

    def write(self, pixels: Pixels, out: NDArray[Any]) -> None:
        """Fill `out`, which is shaped `(images, channels, height, width)`."""
        np.copyto(out, pixels.transpose(0, 3, 1, 2))
        if self.floating:
            out /= self.divisor
        if self.offset is not None:
            out -= self.offset

    def sample(self, pixels: Pixels) -> Any:
        _, height, width, channels = pixels.shape
        if self.form is Form.PILLOW:
            return Image.fromarray(pixels[0] if channels > 1 else pixels[0, :, :, 0].copy())
        out = np.empty((channels, height, width), np.float32 if self.floating else np.uint8)
        self.write(pixels, out[None])
        tensor = torch.from_numpy(out)
        return tensor.as_subclass(tv_tensors.Image) if self.form is Form.TV_IMAGE else tensor
