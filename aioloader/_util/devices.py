"""Every call that the loader makes to an accelerator. The tests put a fake behind `backend`."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

_WITH_STREAMS = ("cuda", "xpu")
_RELAXED = 2
"""`cudaStreamCaptureModeRelaxed`."""


class Backend:
    """Streams and events are torch's, of which only `wait_stream`, `record_event` and `wait_event`
    are used."""

    def in_use(self) -> torch.device | None:
        """This thread's current device, if the program has begun to use one. It starts nothing."""
        for kind in _WITH_STREAMS:
            if (module := getattr(torch, kind)).is_initialized():
                return torch.device(kind, module.current_device())
        return None

    def for_pinning(self) -> torch.device | None:
        """This thread's current device, if memory can be pinned for it."""
        if not torch.accelerator.is_available() or torch.backends.mps.is_available():
            return None
        return self.indexed(torch.device(torch._C._get_accelerator().type))

    def indexed(self, device: torch.device) -> torch.device:
        if device.index is not None:
            return device
        return torch.device(device.type, torch.get_device_module(device).current_device())

    def has_streams(self, device: torch.device) -> bool:
        return device.type in _WITH_STREAMS

    def choose(self, device: torch.device) -> None:
        """Make `device` this thread's current one."""
        torch.get_device_module(device).set_device(device)

    def pins_on_any_thread(self, device: torch.device) -> bool:
        """Whether `pinning` is safe while another thread captures a graph."""
        return device.type != "cuda" or _exchange_capture_mode() is not None

    @contextlib.contextmanager
    def pinning(self, device: torch.device) -> Iterator[None]:
        """Goes around `pin`.

        While any thread captures a graph, CUDA forbids allocations on all the threads that have
        not asked for its relaxed mode.
        """
        exchange = _exchange_capture_mode() if device.type == "cuda" else None
        mode = ctypes.c_int(_RELAXED)
        with torch.get_device_module(device).device(device.index):
            relaxed = exchange is not None and exchange(ctypes.byref(mode)) == 0
            try:
                yield
            finally:
                if exchange is not None and relaxed:
                    exchange(ctypes.byref(mode))

    def pin(self, value: Any) -> Any:
        return pin_memory(value)

    def new_stream(self, device: torch.device) -> Any:
        return torch.get_device_module(device).Stream(device)

    def current_stream(self, device: torch.device) -> Any:
        return torch.get_device_module(device).current_stream(device)

    @contextlib.contextmanager
    def on_stream(self, stream: Any) -> Iterator[None]:
        """Leaving torch's stream context sets the earlier device, which makes a CUDA context there.

        Leaving its device context does not, so that one goes around it.
        """
        module = torch.get_device_module(stream.device)
        with module.device(stream.device.index), module.stream(stream):
            yield

    def move(self, leaf: Any, device: torch.device, non_blocking: bool) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.to(device, non_blocking=non_blocking)
        return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf


backend = Backend()


@functools.cache
def _exchange_capture_mode() -> Callable[[Any], int] | None:
    """torch does not wrap this function, so look in the runtime that torch is linked to."""
    name = f"{'hip' if torch.version.hip else 'cuda'}ThreadExchangeStreamCaptureMode"
    with contextlib.suppress(OSError, AttributeError):
        return getattr(ctypes.CDLL(torch._C.__file__), name)  # type: ignore[no-any-return]
    return None


class CopyStream:
    """The stream on which batches go to one device.

    The allocator keeps a pool for each stream, and gives out a freed batch's memory at once, while
    kernels that read it may still be queued. So each copy waits for what the consumers have queued.
    Unlike `record_stream`, that needs no list of a batch's tensors, and works for sparse ones.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, backend.new_stream(device)
        self._consumers: dict[int, Any] = {}
        """The stream of each thread that has received a batch."""
        self._lock = threading.RLock()

    def copy(self, move: Callable[[], Any]) -> tuple[Any, Any]:
        """Queue the copies that `move` makes. Return its result, and an event for `receive`."""
        with self._lock:
            for stream in {*self._consumers.values(), backend.current_stream(self._device)}:
                self._stream.wait_stream(stream)
            with backend.on_stream(self._stream):
                return move(), self._stream.record_event()

    def receive(self, event: Any) -> None:
        """Have this thread's stream wait for a copy. The thread itself does not wait."""
        current, thread = backend.current_stream(self._device), threading.get_ident()
        with self._lock:
            if (earlier := self._consumers.get(thread, current)) != current:
                self._stream.wait_stream(earlier)
            self._consumers[thread] = current
        current.wait_event(event)


_streams: dict[tuple[Backend, torch.device], CopyStream] = {}


def copy_stream(device: torch.device) -> CopyStream:
    """All passes and loaders share it, since a new stream could not reuse the last one's memory."""
    key = backend, device
    return _streams.get(key) or _streams.setdefault(key, CopyStream(device))
