"""Installs the patches that workers rely on, once a process."""

import os
import threading
from collections.abc import Iterable
from types import FunctionType

from aioloader._compat import compiler, environment, libraries, main_thread, patching, worker_info
from aioloader._rng import (
    contexts,
    generators,
    global_draws,
    kept_generators,
    seed_sequences,
    single_draws,
    stream_draws,
    torch_draws,
    torchvision_draws,
)
from aioloader._util import seeds
from aioloader._workers import calls, child_threads, routing
from aioloader._workers.kinds import WELL_KNOWN, package_of

_NEVER_COMPILED = (
    *(calls, contexts, generators, global_draws, kept_generators, seed_sequences, seeds),
    *(single_draws, stream_draws, torch_draws, torchvision_draws, worker_info),
)

_lock = threading.RLock()
_installed: set[str] = set()


def install(route_draws: bool) -> None:
    with _lock:
        if "workers" not in _installed:
            _installed.add("workers")
            for patch in (worker_info, main_thread, environment, child_threads):
                patch.install()
            for module in _NEVER_COMPILED:
                compiler.exempt_module(module)
            if hasattr(os, "register_at_fork"):
                os.register_at_fork(after_in_child=_after_fork)
        if route_draws and "draws" not in _installed:
            _installed.add("draws")
            global_draws.install()
            torch_draws.install()
        if route_draws:
            patching.rebind(["__main__"])


def adapt_libraries(classes: Iterable[type]) -> None:
    """Adapt the libraries that are loaded, or that methods of these classes will import."""
    own = (kind for kind in classes if package_of(kind) not in WELL_KNOWN)
    methods = (m for kind in own for m in vars(kind).values() if type(m) is FunctionType)
    with _lock:
        libraries.adapt({name for method in methods for name in method.__code__.co_names})


def _after_fork() -> None:
    """A process forked from a worker thread is not that worker."""
    global _lock
    _lock = threading.RLock()
    patching.after_fork()
    routing.after_fork()
    contexts.RNG_CONTEXT.set(None)
    worker_info.IDENTITY.set(None)
