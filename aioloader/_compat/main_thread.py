"""Lets a worker do what code may do in a forked worker, whose one thread is its main one."""

import asyncio
import functools
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

from aioloader._compat import patching
from aioloader._compat.worker_info import IDENTITY, Identity

_TIMERS = ("alarm", "setitimer")


def install() -> None:
    patching.redirect(signal.signal, _signal)
    if sys.version_info < (3, 14):  # later, a main thread gets no loop unasked either
        patching.redirect(asyncio.events.BaseDefaultEventLoopPolicy.get_event_loop, _get_event_loop)


def _caller() -> Identity | None:
    """The worker that calls. On the main thread, which may stand in for one, handlers run too."""
    identity = IDENTITY.get()
    if identity is None or threading.current_thread() is threading.main_thread():
        return None
    identity.precautions.bind_to_threads()
    return identity


def _get_event_loop(original: Any, policy: Any) -> Any:
    identity = _caller()
    if identity is not None and policy._local._loop is None and not policy._local._set_called:
        policy.set_event_loop(loop := policy.new_event_loop())
        identity.on_exit.callback(loop.close)
    return original(policy)


def _signal(original: Any, /, signalnum: int, handler: Any) -> Any:
    """A signal goes to the process, whose handlers are the trainer's."""
    identity = _caller()
    if identity is None:
        return original(signalnum, handler)
    if signalnum == getattr(signal, "SIGALRM", None) and callable(handler):
        _silence_timers()
        caller = sys._getframe(2)
        identity.precautions.warn_once(
            "alarm",
            f"signal.signal(SIGALRM) ({caller.f_code.co_filename}:{caller.f_lineno}) cannot "
            "interrupt a thread, so that alarm never rings. Limit a read with sample_timeout=",
        )
    return identity.set_handler(signalnum, handler, signal.getsignal(signalnum))


@functools.cache
def _silence_timers() -> None:
    """With no handler, an alarm would end the process."""
    for name in _TIMERS:
        patching.replace(original := getattr(signal, name), _unless_in_worker(original))
    patching.rebind(["signal"])


def _unless_in_worker(timer: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(timer)
    def wrapper(*args: Any) -> Any:
        return timer(*args) if _caller() is None else 0 if len(args) == 1 else (0.0, 0.0)

    return wrapper
