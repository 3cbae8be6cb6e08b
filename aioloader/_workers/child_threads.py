"""Gives the threads that a worker's code starts that worker's identity, and draws of their own."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, copy_context
from typing import Any

from aioloader._compat import patching, thread_state
from aioloader._compat.worker_info import IDENTITY, Identity
from aioloader._rng import torch_draws
from aioloader._rng.contexts import RNG_CONTEXT, RngContext
from aioloader._workers.kinds import THREAD_SAFE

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
            vars(thread)["run"] = functools.partial(_run_once, thread, _Bound(thread.run))
        # On free-threaded Python a thread inherits its starter's context, and may outlive the call.
        _context_of(None, None).run(original, thread)
    else:
        original(thread)


def _run_once(thread: threading.Thread, run: Callable[[], object]) -> None:
    vars(thread).pop("run", None)  # It refers to the thread, which would then never be freed.
    run()


def _submit(original: Any, pool: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A pool may serve several workers and the trainer, so each task is bound and no thread."""
    return original(pool, _Bound(fn) if _is_in_worker() else fn, *args, **kwargs)


def _is_in_worker() -> bool:
    return IDENTITY.get() is not None or RNG_CONTEXT.get() is not None


def _context_of(identity: Identity | None, draws: RngContext | None) -> Context:
    variables = copy_context()
    variables.run(IDENTITY.set, identity)
    variables.run(RNG_CONTEXT.set, draws)
    return variables


class _Bound:
    """Calls a function as the worker that made this object, on whichever thread."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._identity = function, IDENTITY.get()
        self._draws = (context := RNG_CONTEXT.get()) and context.for_thread()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        routed = bool(self._draws and self._draws.routed)
        with torch_draws.switched_on(routed), thread_state.single_threaded():
            return _context_of(self._identity, self._draws).run(self._function, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker exists in this interpreter alone, so a task that is sent away goes unbound."""
        return functools.partial, (self._function,)
