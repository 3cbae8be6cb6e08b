"""`pin_memory` and `device=`: done by the worker that collated the batch."""

import warnings
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from aioloader._options import Options
from aioloader._tree import map_leaves


class Placement:
    """Made on the consumer's thread, whose current accelerator is the one meant."""

    def __init__(self, options: Options) -> None:
        self._pin = options.pin_memory and _can_pin()
        self._index = _current_accelerator() if self._pin else None
        self._device = None if options.device is None else torch.device(options.device)
        self._stream: torch.cuda.Stream | None = None
        if self._device is not None and self._device.type == "cuda":
            if self._device.index is None:
                self._device = torch.device("cuda", torch.cuda.current_device())
            self._stream = torch.cuda.Stream(self._device)
            self._index = self._device.index

    @property
    def active(self) -> bool:
        return self._pin or self._device is not None

    def send(self, batch: Any) -> Any:
        if self._index is not None:
            _set_accelerator(self._index)
        if self._pin:
            batch = pin_memory(batch)
        if self._device is None:
            return batch
        if self._stream is None:
            return map_leaves(batch, self._move)
        with torch.cuda.stream(self._stream):
            moved = map_leaves(batch, self._move)
        self._stream.synchronize()  # here, so that the host memory can be reused at once
        return moved

    def receive(self, batch: Any) -> None:
        """Tell the allocator that the consumer's stream uses memory from the side stream."""
        if self._stream is not None:
            self._record(batch, torch.cuda.current_stream(self._device), depth=3)

    def _record(self, value: Any, stream: torch.cuda.Stream, depth: int) -> None:
        def record(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                if leaf.is_cuda:
                    leaf.record_stream(stream)
            elif depth and hasattr(leaf, "to"):
                fields = list(leaf) if isinstance(leaf, tuple) else getattr(leaf, "__dict__", {})
                self._record(fields, stream, depth - 1)
            return leaf

        map_leaves(value, record)

    def _move(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.to(self._device, non_blocking=self._stream is not None)
        return leaf.to(self._device) if callable(getattr(leaf, "to", None)) else leaf


def _can_pin() -> bool:
    if torch.accelerator.is_available() and not torch.backends.mps.is_available():
        return True
    # The category and the sense are DataLoader's, so that existing filters still apply.
    warnings.warn(
        "'pin_memory' argument is set as true but no accelerator that can pin memory is found",
        stacklevel=2,
    )
    return False


def _current_accelerator() -> int:
    accelerator: Any = torch.accelerator
    return int(
        (getattr(accelerator, "current_device_index", None) or accelerator.current_device_idx)()
    )


def _set_accelerator(index: int) -> None:
    accelerator: Any = torch.accelerator
    (getattr(accelerator, "set_device_index", None) or accelerator.set_device_idx)(index)
