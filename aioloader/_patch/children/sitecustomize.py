"""Python runs this at start-up in the processes that a program under `aioloader run` starts.

It calls `patch()` once the process has imported torch, so one that never does pays nothing.
"""

import importlib.util
import json
import os
import sys
import warnings
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


class _Finder:
    """Each of torch and aioloader may be imported first. The patch needs both to be whole."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in ("torch", "aioloader"):
            return None
        others = (each for each in sys.meta_path if each is not self)
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, inner: Any, finder: _Finder) -> None:
        self._inner, self._finder = inner, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._inner
        outermost = self._finder in sys.meta_path
        if outermost:
            sys.meta_path.remove(self._finder)
        self._inner.exec_module(module)
        if outermost:
            _patch()


def _patch() -> None:
    try:
        import aioloader
    except ImportError as error:
        message = f"aioloader: DataLoaders in this child process are not patched ({error})"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    else:
        aioloader.patch(**json.loads(os.environ["AIOLOADER_RUN"]))


def _keep_gil_off() -> None:
    """Python takes the setting only at start-up, so a free-threaded child starts again with it."""
    chosen = os.environ.get("PYTHON_GIL") or "gil" in sys._xoptions
    if "t" in getattr(sys, "abiflags", "") and os.name != "nt" and not chosen:
        os.execv(sys.executable, [sys.executable, "-X", "gil=0", *sys.orig_argv[1:]])


def _start() -> None:
    if "AIOLOADER_GIL_OFF" in os.environ:
        _keep_gil_off()
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    if "AIOLOADER_RUN" in os.environ:
        sys.meta_path.insert(0, _Finder())
    # This file has hidden any other of its name.
    spec = PathFinder.find_spec(__name__)
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = hidden = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(hidden)


if __name__ == "sitecustomize":
    _start()
