"""`pin_memory` and `device=`. Workers pin, and only the consumer copies to an accelerator."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from aioloader._batching.buffers import is_plain
from aioloader._compat import thread_state
from aioloader._options import Options
from aioloader._util import devices
from aioloader._util.tree import map_leaves

_HOST = ("cpu", "meta")


class Parcel:
    """A batch that the consumer has yet to place."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.event: Any = None
        """It is set once the copy has been queued."""

    def dispatch(self, stream: devices.CopyStream, move: Callable[[Any], Any]) -> None:
        if self.event is None:
            self.value, self.event = stream.copy(functools.partial(move, self.value))


class Placement:
    """Made on the consumer's thread, whose current device is the one meant."""

    def __init__(self, options: Options) -> None:
        self._backend = backend = devices.backend
        device = None if options.device is None else torch.device(options.device)
        self._stream: devices.CopyStream | None = None
        self._pin_for = _pinning_device() if options.pin_memory else None
        self._pin_all = self._pin_for is not None
        if device is not None and backend.has_streams(device):
            device = backend.indexed(device)
            if options.overlap_copies:
                self._stream = devices.copy_stream(device)
            if self._pin_all or self._stream is not None:
                self._pin_for = device  # a copy from pageable memory would make the consumer wait
        self._device = device
        self.active = self._pin_for is not None or device is not None
        self._worker_pins = self._pin_for is None or backend.pins_on_any_thread(self._pin_for)
        self._worker_moves = self._worker_pins and (device is None or device.type in _HOST)
        self._ahead: Parcel | None = None

    def send(self, batch: Any) -> Any:
        """The part of the worker that collated the batch."""
        if self._worker_pins:
            batch = self._pin(batch)
        return self._move(batch) if self._worker_moves else Parcel(batch)

    def receive(self, sent: Any) -> Any:
        """The consumer's part. Work that it queues afterwards runs after the copy."""
        if not isinstance(sent, Parcel):
            return sent
        if sent is self._ahead:
            self._ahead = None
        if self._stream is None:
            return self._finish(sent.value)
        sent.dispatch(self._stream, self._finish)
        self._stream.receive(sent.event)
        return sent.value

    @property
    def looks_ahead(self) -> bool:
        """Whether `send_ahead` has room for a batch."""
        return self._stream is not None and self._ahead is None

    def send_ahead(self, sent: Any) -> None:
        """Start the next batch's copy, so that it runs beside the consumer's step."""
        if isinstance(sent, Parcel) and self._stream is not None:
            self._ahead = sent
            with contextlib.suppress(Exception):  # `receive` tries again, at the batch's place
                sent.dispatch(self._stream, self._finish)

    def close(self) -> None:
        self._ahead = None

    def _finish(self, batch: Any) -> Any:
        with thread_state.default_modes():
            return self._move(batch if self._worker_pins else self._pin(batch))

    def _pin(self, batch: Any) -> Any:
        if self._pin_for is None:
            return batch
        batch = map_leaves(batch, _compact)
        with self._backend.pinning(self._pin_for):
            return self._backend.pin(batch) if self._pin_all else map_leaves(batch, self._pin_dense)

    def _pin_dense(self, leaf: Any) -> Any:
        return self._backend.pin(leaf) if is_plain(leaf) else leaf

    def _move(self, batch: Any) -> Any:
        if (device := self._device) is None:
            return batch
        queued = self._stream is not None
        return map_leaves(batch, lambda leaf: self._backend.move(leaf, device, queued))


def _compact(leaf: Any) -> Any:
    """Pinning keeps strides, so it fails on an expanded tensor, and pins the gaps in a slice."""
    if not isinstance(leaf, torch.Tensor) or leaf.layout is not torch.strided or leaf.is_nested:
        return leaf
    if leaf.is_contiguous():
        return leaf
    by_stride = sorted(range(leaf.ndim), key=leaf.stride, reverse=True)
    return leaf if leaf.permute(by_stride).is_contiguous() else leaf.clone()


def _pinning_device() -> torch.device | None:
    if (device := devices.backend.for_pinning()) is None:
        # The category and the sense are DataLoader's, so that existing filters still apply.
        warnings.warn(
            "'pin_memory' argument is set as true but no accelerator that can pin memory is found",
            stacklevel=2,
        )
    return device
