"""A hook on one call, which learns which functions it enters. It sees no lines."""

import contextlib
import gc
import io
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

from aioloader._workers import process
from aioloader._workers.kinds import FOUNDATION, WELL_KNOWN
from aioloader._workers.variables import Variable, Variables, package_in

_MOST_EVENTS = 12_000
"""About 10 ms. What is left of the call runs freely, and the next observed call goes on."""
_MOST_GLANCES = 64
_ASIDES = ("<module>", "__del__")
_TOKENIZER_SETTERS = frozenset(
    {"enable_truncation", "no_truncation", "enable_padding", "no_padding"}
)
_FOREIGN, _LIBRARY, _USERS = range(3)
_WAIT = threading.Condition.wait.__code__


class Listener(Protocol):
    def note_cached(self, cache: Variable, result: Any) -> None:
        """An `lru_cache` is about to keep `result`."""

    def glance(self) -> None:
        """Called between the steps of the user's code, for changes that the call will undo."""


class CallHook:
    def __init__(self, variables: Variables, listener: Listener) -> None:
        self._variables, self._listener = variables, listener
        self._whose: dict[int, int] = {}
        self._events, self._glances = _MOST_EVENTS, _MOST_GLANCES
        self._aside: int | None = None
        """The id of the frame of an import or a finaliser, which is no part of the call."""
        self._collecting = {id(getattr(each, "__code__", None)) for each in gc.callbacks}
        self.waits = False
        """Whether the call is waiting for another thread. Any thread may read it."""
        self.process_calls = process.Calls()
        self.configured: list[tuple[int, str]] = []
        """Each has a tokenizer's id, and which of its native settings was changed."""
        self.error: Exception | None = None
        """An error of the hook's own, which must not reach the user's code."""

    @property
    def saw_all(self) -> bool:
        return self._events > 0

    def run(self, function: Callable[..., Any], args: Any) -> Any:
        theirs = sys.getprofile()
        if theirs is not None:  # A profiler that is written in C cannot be put back.
            return function(*args)
        try:
            sys.setprofile(self._on_event)
            return function(*args)
        finally:
            sys.setprofile(None)

    def _on_event(self, frame: FrameType, event: str, arg: Any) -> None:
        self._events -= 1
        if self._events <= 0:
            sys.setprofile(None)
        elif self._aside is not None:
            self._aside = None if event == "return" and id(frame) == self._aside else self._aside
        elif event != "c_return":
            try:
                self._follow(frame, event, arg)
            except Exception as error:
                self._events, self.error = 0, error

    def _follow(self, frame: FrameType, event: str, arg: Any) -> None:
        if frame.f_code is _WAIT:
            self.waits = event != "return"
        if event == "return":
            if (cache := self._variables.caches.get(id(frame.f_code))) is not None:
                self._listener.note_cached(cache, arg)
        elif event == "call":
            self._enter(frame)
        elif event == "c_call":
            owner = getattr(arg, "__self__", None)
            if isinstance(owner, io.IOBase):
                self.process_calls.note_file(owner)
            elif arg.__name__ in _TOKENIZER_SETTERS:
                self.configured.append((id(owner), arg.__name__.partition("_")[2]))
            if self._owner_of(frame) == _USERS:
                self._note_users_call(frame, f"{arg.__module__}.{arg.__name__}")

    def _enter(self, frame: FrameType) -> None:
        code, caller = frame.f_code, frame.f_back
        if code.co_name in _ASIDES or id(code) in self._collecting:
            self._aside = id(frame)
            return
        if id(code) not in self._variables.codes and self._owner_of(frame) != _FOREIGN:
            self._variables.add_code(code, frame.f_globals)
        if caller is not None and self._owner_of(caller) == _USERS:
            self._note_users_call(caller, f"{frame.f_globals.get('__name__')}.{code.co_qualname}")

    def _note_users_call(self, caller: FrameType, name: str) -> None:
        self.process_calls.note(name, caller)
        if self._glances:
            self._glances -= 1
            with contextlib.suppress(RuntimeError):  # Another thread has resized a container.
                self._listener.glance()

    def _owner_of(self, frame: FrameType) -> int:
        key = id(frame.f_globals)
        if key not in self._whose:
            package, module = package_in(frame.f_globals), str(frame.f_globals.get("__name__"))
            # A module outside any package is a helper beside the user's script.
            alone = package == module and not frame.f_globals.get("__package__")
            users = package in self._variables.packages or (alone and package not in WELL_KNOWN)
            self._whose[key] = _FOREIGN if package in FOUNDATION else _USERS if users else _LIBRARY
        return self._whose[key]
