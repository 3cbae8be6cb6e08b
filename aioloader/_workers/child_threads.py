"""Gives the threads that a worker's code starts that worker's identity, and draws of their own."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

from aioloader._compat import patching, thread_state
from aioloader._compat.worker_info import IDENTITY, Identity
from aioloader._rng import torch_draws
from aioloader._rng.contexts import RNG_CONTEXT, RngContext
from aioloader._workers.kinds import THREAD_SAFE

_INTERPRETERS = "InterpreterPoolExecutor"
_SERVICES = (THREAD_SAFE | {"aioloader"}) - {"multiprocessing", "threading"}
"""Packages whose threads serve the whole process, whoever happens to start them."""


def install() -> None:
    patching.redirect(threading.Thread.start, _start)
    patching.redirect(ThreadPoolExecutor.submit, _submit)


def _start(original: Any, thread: threading.Thread) -> None:
    if _is_in_worker():
        target = getattr(thread, "_target", None)
        starters = (getattr(target, "__module__", None), type(thread).__module__)
        if _SERVICES.isdisjoint(str(module).partition(".")[0] for module in starters):
            vars(thread)["run"] = functools.partial(_run_once, thread, _bound(thread.run))
        # On free-threaded Python a thread inherits its starter's context, and may outlive the call.
        variables = copy_context()
        variables.run(IDENTITY.set, None)
        variables.run(RNG_CONTEXT.set, None)
        variables.run(original, thread)
    else:
        original(thread)


def _run_once(thread: threading.Thread, run: Callable[[], object]) -> None:
    vars(thread).pop("run", None)  # It refers to the thread, which would then never be freed.
    run()


def _submit(original: Any, pool: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A pool may serve several workers and the trainer, so each task is bound and no thread."""
    # A pool of sub-interpreters derives from this class, and must be able to pickle its tasks.
    binds = _is_in_worker() and all(k.__name__ != _INTERPRETERS for k in type(pool).__mro__)
    return original(pool, _bound(fn) if binds else fn, *args, **kwargs)


def _is_in_worker() -> bool:
    return IDENTITY.get() is not None or RNG_CONTEXT.get() is not None


def _bound(function: Callable[..., Any]) -> Callable[..., Any]:
    context = RNG_CONTEXT.get()
    return functools.partial(_call, IDENTITY.get(), context and context.for_thread(), function)


def _call(
    identity: Identity | None, draws: RngContext | None, function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    variables = copy_context()
    variables.run(IDENTITY.set, identity)
    variables.run(RNG_CONTEXT.set, draws)
    with torch_draws.switched_on(bool(draws and draws.routed)), thread_state.single_threaded():
        return variables.run(function, *args, **kwargs)
