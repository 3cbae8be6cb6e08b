"""torch's per-thread settings: how many threads an op uses, grad mode and autocast."""

import contextlib
import ctypes
import functools
import threading
import types
from collections.abc import Callable, Coroutine, Generator, Iterator
from typing import Any, TypeVar

import torch

T = TypeVar("T")

Modes = tuple[bool, bool, bool, torch.dtype]
"""Inference mode, grad mode, and whether and to which type the CPU autocasts."""


class _Cap(threading.local):
    def __init__(self) -> None:
        self.users: set[object] = set()
        self.openmp = 0
        """The thread's own count while it is capped, and otherwise 0."""
        self.mkl: list[int] = []


_cap = _Cap()


@functools.cache
def _native(name: str) -> Callable[[int], int]:
    """Find a setter in the OpenMP or MKL runtime that torch itself is linked to."""
    try:
        return getattr(ctypes.PyDLL(torch._C.__file__), name)  # type: ignore[no-any-return]
    except (OSError, AttributeError):
        return lambda threads: 0


@contextlib.contextmanager
def single_threaded() -> Iterator[None]:
    """Run this thread's ops on one core. `torch.set_num_threads` would reach other threads.

    Uses may overlap in any order, as passes on one loop do.
    """
    user, users = object(), _cap.users
    try:
        limit_threads(user)
        yield
    finally:
        users.discard(user)  # It is the set of the thread that began, whichever finalises this.
        restore_threads(user)


def limit_threads(user: object) -> None:
    cap = _cap
    cap.users.add(user)
    if not cap.openmp:
        cap.mkl = []
        cap.openmp = torch.get_num_threads()  # This also makes torch initialise the thread now.
        _native("omp_set_num_threads")(1)
        # A loop in C stores the old count, so Ctrl-C cannot land between the call and that.
        cap.mkl.extend(map(_native("MKL_Set_Num_Threads_Local"), [1]))


def restore_threads(user: object) -> None:
    """End `user`'s limit on this thread, however far an interrupt let it get."""
    cap = _cap
    cap.users.discard(user)
    if cap.openmp and not cap.users:
        _native("omp_set_num_threads")(cap.openmp)
        for count in cap.mkl:
            _native("MKL_Set_Num_Threads_Local")(count)
        cap.openmp = 0


_UNCHANGED = contextlib.nullcontext()


def default_modes() -> contextlib.AbstractContextManager[None]:
    """Give code on the trainer's thread the grad mode and autocast that a new thread has."""
    if torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu"):
        return _UNCHANGED
    return _reset_modes()


@contextlib.contextmanager
def _reset_modes() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        yield


def in_modes(wanted: Modes | None) -> contextlib.AbstractContextManager[None]:
    """Give this thread another's `modes`, or with `None` those that a new thread has."""
    if wanted is None or wanted[:3] == (False, True, False):
        return default_modes()
    return _other_modes(wanted)


@contextlib.contextmanager
def _other_modes(wanted: Modes) -> Iterator[None]:
    inference, grad, casts, dtype = wanted
    casting = torch.autocast("cpu", dtype, enabled=casts)
    with torch.inference_mode(inference), torch.set_grad_enabled(grad), casting:
        yield


class GeneratorModes:
    """Keeps the grad mode and autocast that a generator set to itself, while it is paused."""

    def __init__(self) -> None:
        self._outer = self._own = modes()
        self._guard: torch.inference_mode | None = None

    def resume(self) -> None:
        self._outer = modes()
        if self._guard is not None:
            self._guard.__exit__(None, None, None)
        self._guard = None
        _set_modes(self._own)

    def pause(self) -> None:
        self._own = modes()
        if self._own[0] != self._outer[0]:
            self._guard = torch.inference_mode(self._outer[0])
            self._guard.__enter__()
        _set_modes(self._outer)


def modes() -> Modes:
    return (
        torch.is_inference_mode_enabled(),
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.get_autocast_dtype("cpu"),
    )


def _set_modes(modes: Modes) -> None:
    torch._C._set_grad_enabled(modes[1])
    torch.set_autocast_enabled("cpu", modes[2])
    torch.set_autocast_dtype("cpu", modes[3])


@types.coroutine
def in_default_modes(coroutine: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
    """Await `coroutine` with `default_modes` around each of its steps."""
    step: Callable[[Any], Any] = coroutine.send
    value: Any = None
    while True:
        try:
            with default_modes():
                awaited = step(value)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        finally:
            value = None  # an error's traceback holds this frame
        try:
            step, value = coroutine.send, (yield awaited)
        except BaseException as error:
            step, value = coroutine.throw, error
