"""Collects what one call does to the whole process."""

import multiprocessing
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from aioloader._workers.observation import process
from aioloader._workers.observation.scope import Scope, is_users
from aioloader._workers.observation.stored import Where
from aioloader._workers.statements import Expr


class Effect(NamedTuple):
    """A call or assignment that reaches the whole process."""

    what: str
    where: Where
    fix: str


class Effects:
    def __init__(self, before: Callable[[], None]) -> None:
        """`before` is called ahead of each effect that is about to happen."""
        self._before = before
        self._settings: dict[tuple[int, Any], Any] = {}
        self.found: list[Effect] = []
        self.asked_for_pid = ""
        """The function that told the call which process it is in."""

    def close(self) -> None:
        self._before = lambda: None

    def note_pid(self, function: str) -> None:
        self.asked_for_pid = function

    def check_call(self, function: Any, scope: Scope) -> None:
        if (fix := process.fix_for(function)) is not None and is_users(scope.globals):
            self.note(Effect(f"{process.name_of(function)}()", scope.where, fix), scope.runs)

    def check_name(self, expr: Expr, arguments: list[Any], scope: Scope) -> None:
        """The process id tells worker processes' scratch files apart, and not threads'."""
        pid, callee = os.getpid(), expr.args[0]
        inner = [part for argument in expr.args[1:] for part in argument.walk()]
        values = [scope.locals.get(part.name) for part in inner if part.op == "local"]
        formats = any(str(part.name).startswith("FORMAT") for part in inner)
        direct = any(part.name in ("getpid", "current_process") for part in inner)
        direct = direct or any(type(value) is int and value == pid for value in values)
        texts = (str(each) for each in (*arguments, *values) if isinstance(each, str | os.PathLike))
        marks = str(pid), multiprocessing.current_process().name
        named = any(mark in text for text in texts for mark in marks)
        if named or (direct and (formats or callee.name == "format")):
            effect = Effect(
                f"a name made from {self.asked_for_pid}()", scope.where, process.PID_FIX
            )
            self.note(effect, scope.runs)

    def note(self, effect: Effect, runs: bool) -> None:
        if runs:
            self._before()
        self.found.append(effect)

    def check_setting(self, target: Expr, source: Expr, holder: Any, scope: Scope) -> None:
        """A library's setting is harmless while every call gives it the same value."""
        root, names = target, list[str]()
        while root.op == "attr":
            names, root = [root.name, *names], root.args[0]
        if not (names and root.op in ("global", "local") and is_users(scope.globals)):
            return
        module = (scope.globals if root.op == "global" else scope.locals).get(root.name)
        if isinstance(module, ModuleType) and module is not sys and not is_users(vars(module)):
            first = self._settings.setdefault((id(holder), target.name), source)
            if source.op != "const" or source != first:
                what = f"{'.'.join([root.name, *names])} = ..."
                self.note(Effect(what, scope.where, process.SETTING_FIX), scope.runs)

    def check_write(self, holder: Any, key: Any, scope: Scope) -> bool:
        """Return whether the write is such an effect."""
        output = holder is vars(sys) and key in ("stdout", "stderr")
        if wide := (output or holder is os.environ) and is_users(scope.globals):
            what = f"sys.{key} = ..." if output else "os.environ[...] = ..."
            self.note(Effect(what, scope.where, process.SETTING_FIX), scope.runs)
        return wide
