"""Calls and settings that belong to the whole process, and so to a forked worker alone."""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

from aioloader._compat.worker_info import IDENTITY

_CALLS = {
    "builtins.breakpoint": "",
    "pdb.set_trace": "",
    "ipdb.__main__.set_trace": "",
    "contextlib.redirect_stdout": "Leave the output alone, or redirect it around the loop",
    "contextlib.redirect_stderr": "Leave the output alone, or redirect it around the loop",
    "posix.dup2": "Leave the output alone, or redirect it around the loop",
    "warnings.catch_warnings": "Set the filter once, before the loop",
    "warnings.filterwarnings": "Set the filter once, before the loop",
    "warnings.simplefilter": "Set the filter once, before the loop",
    "torch.set_default_dtype": "Give dtype= where tensors are made",
    "torch.set_default_tensor_type": "Give dtype= where tensors are made",
    "torch._tensor_str.set_printoptions": "Set the options once, before the loop",
    "contextlib.chdir": "Use absolute paths",
    "posix.chdir": "Use absolute paths",
    "_locale.setlocale": "Set the locale once, before the loop",
    "locale.setlocale": "Set the locale once, before the loop",
    "unittest.mock.patch": "Patch once, around the loop",
}
PYPLOT = "matplotlib.pyplot"
PYPLOT_FIX = "Draw on a matplotlib.figure.Figure made in the call, without pyplot"
SETTING_FIX = "Set it once, before the loop"
PID_FIX = "Take the name from tempfile, or from get_worker_info().id"
REDIRECTING = contextlib.redirect_stdout.__enter__.__code__

_REPORTING = ("builtins.print", "warnings.warn", "_warnings.warn")


def name_of(function: Any) -> str:
    module = getattr(function, "__module__", None)
    module = "warnings" if module == "_py_warnings" else module
    return f"{module}.{getattr(function, '__qualname__', '')}"


def fix_for(function: Any) -> str | None:
    """What to do in place of a call that reaches every thread. `None` for any other call."""
    name = name_of(function)
    return PYPLOT_FIX if name.startswith(f"{PYPLOT}.") else _CALLS.get(name)


def only_reports(receiver: Any, function: Any) -> bool:
    loggers = logging.Logger, logging.LoggerAdapter
    name = name_of(function)
    streams = receiver is sys.stdout or receiver is sys.stderr
    return isinstance(receiver, loggers) or streams or name in _REPORTING or "logging." in name


def _set_filters(filters: list[Any]) -> None:
    warnings.filters[:] = filters  # type: ignore[index]
    warnings._filters_mutated()  # type: ignore[attr-defined]


def _set_environment(wanted: dict[str, str]) -> None:
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update({k: v for k, v in wanted.items() if os.environ.get(k) != v})


_SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {
    "stdout": (lambda: sys.stdout, lambda stream: setattr(sys, "stdout", stream)),
    "stderr": (lambda: sys.stderr, lambda stream: setattr(sys, "stderr", stream)),
    "filters": (lambda: list(warnings.filters), _set_filters),
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "folder": (os.getcwd, os.chdir),
    "environment": (lambda: dict(os.environ), _set_environment),
}


class Settings:
    """What one worker has changed of the process's settings. It holds only during its calls."""

    def __init__(self) -> None:
        self.own: dict[str, Any] = {}
        self._outer: dict[str, Any] | None = None

    def enter(self) -> None:
        if self._outer is None:
            self._outer = {name: get() for name, (get, _) in _SETTINGS.items()}
            for name, value in self.own.items():
                _SETTINGS[name][1](value)

    def leave(self) -> None:
        outer, self._outer = self._outer, None
        if outer is not None:
            now = {name: get() for name, (get, _) in _SETTINGS.items()}
            self.own = {name: value for name, value in now.items() if value != outer[name]}
            for name in self.own:
                _SETTINGS[name][1](outer[name])

    def spread(self) -> None:
        """Make what is harmless to others apply at any time, so that calls need not be serial.

        New warning filters then match on this worker only. Variables of the environment are set
        for all, unless they had been set to something else.
        """
        wanted = self.own.get("environment", {})
        if all(os.environ.get(name, text) == text for name, text in wanted.items()):
            os.environ.update(self.own.pop("environment", {}))
        added = [each for each in self.own.pop("filters", ()) if each not in warnings.filters]
        if added:
            scoped = [(each[0], _ForWorker(each[1]), *each[2:]) for each in added]
            _set_filters([*scoped, *warnings.filters])

    def withdraw(self) -> None:
        for each in list(warnings.filters):
            if isinstance(each[1], _ForWorker) and each[1].identity is IDENTITY.get():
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
