"""Calls and settings that belong to the whole process, and so to a forked worker alone."""

import contextlib
import os
import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from aioloader._compat.worker_info import IDENTITY

_OUTPUT = "Leave the output alone, or redirect it around the loop"
_ONCE = "Set it once, before the loop"
_PATHS = "Use absolute paths"
_DTYPE = "Give dtype= where tensors are made"
_PYPLOT = "Draw on a matplotlib.figure.Figure made in the call, without pyplot"
_NAMES = "Take the name from tempfile, or from get_worker_info().id"
_FILTERS = ("warnings.filterwarnings", "warnings.simplefilter")

_CALLS = {
    "contextlib._RedirectStream.__enter__": ("redirect_stdout or redirect_stderr", _OUTPUT),
    "posix.dup2": ("os.dup2", _OUTPUT),
    "warnings.catch_warnings.__enter__": ("warnings.catch_warnings", _ONCE),
    **{name: (name, _ONCE) for name in _FILTERS},
    "torch.set_default_dtype": ("torch.set_default_dtype", _DTYPE),
    "torch.set_default_tensor_type": ("torch.set_default_tensor_type", _DTYPE),
    "torch._tensor_str.set_printoptions": ("torch.set_printoptions", _ONCE),
    "contextlib.chdir.__enter__": ("contextlib.chdir", _PATHS),
    "posix.chdir": ("os.chdir", _PATHS),
    "locale.setlocale": ("locale.setlocale", _ONCE),
    "unittest.mock._patch.__enter__": ("mock.patch", "Patch once, around the loop"),
}
_IDENTIFYING = {
    "posix.getpid": "os.getpid()",
    "multiprocessing.process.current_process": "current_process()",
}
_WRITING = frozenset({"tofile", "imwrite", "system", "run", "call", "check_call", "check_output"})


class Calls:
    """Those that one call of the user's code has made, and that reach every thread."""

    def __init__(self) -> None:
        self.found: dict[str, str] = {}
        """The remedy for each cause."""
        self.written: set[str] = set()
        """The files that have been written from their start."""
        self._identified: str | None = None
        self._writes = False

    def note(self, name: str, caller: FrameType) -> None:
        name = name.replace("_py_warnings", "warnings")
        known = _CALLS.get(name) or (
            (name, _PYPLOT) if name.startswith("matplotlib.pyplot") else ()
        )
        where = f"({caller.f_code.co_filename}:{caller.f_lineno})"
        if known:
            self.found[f"{known[0]} {where} reaches every thread"] = known[1]
        elif name in _IDENTIFYING:
            self._identified = f"{_IDENTIFYING[name]} {where}"
        else:
            last = name.rpartition(".")[2]
            self._writes = self._writes or last in _WRITING or last.startswith("save")

    def note_file(self, file: Any) -> None:
        mode, name = getattr(file, "mode", None), getattr(file, "name", None)
        if isinstance(mode, str) and "w" in mode and isinstance(name, str) and name[:1] != "<":
            self.written |= set() if name == os.devnull else {name}

    def hazards(self, written_before: set[str]) -> dict[str, str]:
        """`written_before` has the files that the function's earlier calls wrote."""
        found = dict(self.found)
        if self._identified and (self._writes or self.written):
            found[f"a name made from {self._identified} is the same in every worker"] = _NAMES
        for name in self.written & written_before:
            found[f"the file {name!r} is written by one call after another"] = _NAMES
        return found


def is_about_filters(cause: str) -> bool:
    return cause.startswith(_FILTERS)


def _set_filters(filters: list[Any]) -> None:
    warnings.filters[:] = filters  # type: ignore[index]
    warnings._filters_mutated()  # type: ignore[attr-defined]


_SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[Any], object], str]] = {
    "sys.stdout": (lambda: sys.stdout, lambda stream: setattr(sys, "stdout", stream), _OUTPUT),
    "sys.stderr": (lambda: sys.stderr, lambda stream: setattr(sys, "stderr", stream), _OUTPUT),
    "the default dtype": (torch.get_default_dtype, torch.set_default_dtype, _DTYPE),
    "the working directory": (os.getcwd, os.chdir, _PATHS),
    "filters": (lambda: list(warnings.filters), _set_filters, _ONCE),
}


class Settings:
    """What one worker has changed of the process's settings. It holds only during its calls."""

    def __init__(self) -> None:
        self._own: dict[str, Any] = {}
        self._outer: dict[str, Any] | None = None

    def enter(self) -> None:
        if self._outer is None:
            self._outer = {name: get() for name, (get, *_) in _SETTINGS.items()}
            for name, value in self._own.items():
                _SETTINGS[name][1](value)

    def changes(self) -> dict[str, str]:
        """The remedy for each setting that differs from the trainer's. Imports add filters too."""
        return {
            f"{name} is changed, for every thread": fix
            for name, (get, _, fix) in _SETTINGS.items()
            if self._outer is not None and name != "filters" and get() != self._outer[name]
        }

    def leave(self) -> None:
        """Give the trainer its settings back."""
        outer, self._outer = self._outer, None
        if outer is not None:
            now = {name: get() for name, (get, *_) in _SETTINGS.items()}
            self._own = {name: value for name, value in now.items() if value != outer[name]}
            for name in self._own:
                _SETTINGS[name][1](outer[name])

    def forget(self) -> None:
        """Leave the settings as they now are."""
        self._outer = None

    def keep_only_filters(self) -> None:
        """The trainer has run meanwhile, so any other change may be its own."""
        if self._outer is not None:
            self._outer |= {n: get() for n, (get, *_) in _SETTINGS.items() if n != "filters"}

    def scope_filters(self) -> None:
        """Make the worker's new warning filters apply at any time, and to this worker alone."""
        added = [each for each in self._own.pop("filters", ()) if each not in warnings.filters]
        if added:
            scoped = [(each[0], _ForWorker(each[1]), *each[2:]) for each in added]
            _set_filters([*scoped, *warnings.filters])


def withdraw_filters(identity: object) -> None:
    for each in list(warnings.filters):
        if isinstance(each[1], _ForWorker) and each[1].identity is identity:
            with contextlib.suppress(ValueError):
                warnings.filters.remove(each)


class _ForWorker:
    """Stands for the message pattern of a warning filter."""

    def __init__(self, pattern: Any) -> None:
        self._pattern, self.identity = pattern, IDENTITY.get()
        self.pattern = getattr(pattern, "pattern", "")

    def match(self, text: str) -> bool:
        mine = IDENTITY.get() is self.identity
        return mine and (self._pattern is None or bool(self._pattern.match(text)))
