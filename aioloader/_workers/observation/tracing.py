"""Steps through one call, line by line, on its own thread."""

import collections
import ctypes
import functools
import itertools
import logging
import operator
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from types import CodeType, FrameType, FunctionType
from typing import Any

from aioloader._workers import roles
from aioloader._workers.observation import process
from aioloader._workers.observation.draws import Draws
from aioloader._workers.observation.effects import Effect
from aioloader._workers.observation.evaluation import Evaluator
from aioloader._workers.observation.reach import UNKNOWN, Owner, Reach
from aioloader._workers.observation.scope import Scope, entry_of, is_users
from aioloader._workers.observation.stored import ABSENT, Stored, Unbound, Where, is_foundation
from aioloader._workers.observation.verdicts import Finding, Hazard
from aioloader._workers.private import ATOMS
from aioloader._workers.statements import UNREADABLE, Statement, statements_of

_VISITS = 6
"""How often a line is evaluated in one call."""
_MOST_LINES = 1000
"""A frame that has run this many is in a hot loop, and is left to it."""
_LIBRARY_BYTECODE = 6000
_MOST_CALLS = 4000
_ENTRIES = 24
"""How often a function is stepped into in one call."""
_OPAQUE = ("importlib.", "_frozen_importlib", "logging", "torch._dynamo", "torch._inductor")
_CACHES = functools.cached_property.__get__.__code__
_WAITS = threading.Condition.wait.__code__


@dataclass(slots=True)
class _Frame:
    scope: Scope
    imagines: bool
    dead: set[int]
    lines: int = 0
    rest: Sequence[Statement] = ()
    """Those of the last line that came after a value which only running it could tell."""
    setup: tuple[frozenset[int], list[tuple[Stored, Any]], Any, Where] | None = None
    """The lines that run because something was unset, what was, the draws until then, and where."""


class Trace:
    """What one call did. Other threads may read `waits` and `sets_up` while it runs."""

    def __init__(
        self,
        owner: Owner,
        draws: Draws,
        on_danger: Callable[[bool], None],
        on_blind_write: Callable[[Stored], None],
    ) -> None:
        self.reach = Reach(owner, draws.route_part)
        self.evaluator = Evaluator(self.reach, on_danger, on_blind_write)
        self.findings: list[Finding] = []
        """Those that the records do not show."""
        self.waits = self._caches = False
        """It has waited for another thread."""
        self.overhead = 0.0
        """Seconds spent on watching."""
        self._draws = draws
        self._frames: dict[FrameType, _Frame] = {}
        self._unbound: dict[CodeType, Unbound] = {}
        self._calls: dict[CodeType, int] = {}
        self._passed_over: set[CodeType] = set()
        self._nested: set[int] = set()
        self._visits = collections.Counter[tuple[CodeType, int]]()
        self._library_left, self._calls_left = _LIBRARY_BYTECODE, _MOST_CALLS
        self._opaque: FrameType | None = None

    @property
    def sets_up(self) -> bool:
        """It seems to be making something on first use."""
        return self._caches or any(state.setup for state in self._frames.copy().values())

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        before, hook = sys.gettrace(), self._on_call
        try:
            sys.settrace(hook)
            return function(*args)
        finally:
            if sys.gettrace() in (hook, None):  # or else a debugger has taken over
                sys.settrace(before)
            self._frames.clear()
            self._opaque = None

    def close(self) -> None:
        self._unbound.clear()
        self.evaluator.close()
        self.reach.close()

    def look_again(self) -> None:
        """After waiting for another call, whose changes are not this one's."""
        for record in self.reach.records.values():
            record.forget()

    def finish(self, result: Any) -> list[Stored]:
        """Return the stored objects that are in the call's result."""
        try:
            self.evaluator.settle()
            self._imagine_the_rest()
            return self.reach.hand_over(result, Where("its result", 0))
        except Exception:
            lost_track()
            return []

    def _imagine_the_rest(self) -> None:
        """Go through the transforms that this call passed over, with the data that it exposed."""
        evaluator, reach = self.evaluator, self.reach
        evaluator.imagine_missed_calls()
        held = [(r.value, entry_of(r.value)) for r in list(reach.records.values()) if r.parent]
        held += [(None, function) for function in list(reach.functions.values())]
        data = list({id(record): record.value for record in evaluator.exposed}.values())[:4]
        for owner, function in held:
            if function is None or function.__code__ in evaluator.entered:
                continue
            self._draws.note_code(function.__code__)
            if owner is not None or "." not in function.__qualname__.rpartition(">.")[2]:
                for value in data or [None] * (owner is not None):
                    evaluator.imagine(function, [owner] * (owner is not None) + [value] * 4, 1)

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        if self._opaque is not None:
            return None
        code = frame.f_code
        calls = self._calls[code] = self._calls.get(code, 0) + 1
        self._calls_left -= 1
        if self._calls_left < 0:
            self._give_up()
        if self._calls_left < 0 or (calls > 1 and code in self._passed_over) or calls > _ENTRIES:
            return None
        began = perf_counter()
        try:
            return self._enter(frame)
        except Exception:
            lost_track()
            return None
        finally:
            self.overhead += perf_counter() - began

    def _give_up(self) -> None:
        """Watching so many calls would cost too much. The lines that are left are imagined."""
        sys.settrace(None)
        for frame in list(self._frames):
            self._on_event(frame, "return", None)

    def _enter(self, frame: FrameType) -> Any:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if module.startswith(_OPAQUE):
            self._opaque, frame.f_trace_lines = frame, False
            del self._calls[code]
            return self._on_opaque
        if module.startswith("aioloader"):
            return None
        self.waits = self.waits or code is _WAITS
        self._caches = self._caches or code is _CACHES
        if code is process.REDIRECTING or module == process.PYPLOT:
            self._note_effect(frame, module)
        users = is_users(frame.f_globals)
        first = code.co_varnames[0] if code.co_argcount else None
        known = code in self.evaluator.entered
        self.evaluator.entered.add(code)
        if is_foundation(module) and not module.startswith("scipy"):
            self._passed_over.add(code)
            return None
        inner = id(code) in self._nested and "self" in code.co_freevars
        variables = _locals_of(frame) if users or first == "self" or inner else {}
        receiver = variables.get("self" if inner else first or "")
        self._draws.route(frame, receiver, self.reach)
        if not users:
            record = self.reach.records.get(id(receiver))
            plain = record is not None and not (record.own and callable(receiver))
            if is_foundation(module) or not plain or self._library_left < len(code.co_code):
                return None
            self._library_left -= 0 if known else len(code.co_code)
        if not known and code in self.reach.functions:
            self.reach.add_defaults(self.reach.functions[code])
        self._nested.update(id(each) for each in code.co_consts if type(each) is CodeType)
        scope = Scope(code, frame.f_globals, variables, self._closure(code, variables, receiver))
        dataset = roles.role_of(type(receiver), "") is roles.Role.DATASET
        scope.line = frame.f_lineno if frame.f_lasti > 8 else 0
        frame.f_trace_lines = True
        self._frames[frame] = _Frame(scope, users or dataset, set())
        return self._on_event

    def _note_effect(self, frame: FrameType, module: str) -> None:
        caller = frame.f_back or frame
        while caller.f_back and not is_users(caller.f_globals):
            caller = caller.f_back
        where = Where(caller.f_code.co_filename, caller.f_lineno)
        effect = Effect("pyplot", where, process.PYPLOT_FIX)
        if module != process.PYPLOT:
            effect = Effect("redirected output", where, "Redirect it around the loop instead")
        self.evaluator.effects.note(effect, runs=True)

    def _closure(self, code: CodeType, variables: dict[str, Any], receiver: Any) -> Stored | None:
        if not code.co_freevars or id(code) in self._nested:
            return None
        methods = (member for base in type(receiver).__mro__ for member in vars(base).values())
        for function in itertools.chain([self.reach.functions.get(code)], methods):
            if type(function) is FunctionType and function.__code__ is code:
                return self.reach.root(function, "")
        free = Unbound({name: variables[name] for name in code.co_freevars if name in variables})
        return self.reach.root(self._unbound.setdefault(code, free), "", variables=True)

    def _on_opaque(self, frame: FrameType, event: str, arg: Any) -> Any:
        if event == "return":
            self._opaque = frame.f_trace = None

    def _on_event(self, frame: FrameType, event: str, arg: Any) -> Any:
        state = self._frames.get(frame)
        if state is None or event == "exception":
            return None
        began = perf_counter()
        try:
            state.lines += 1
            ends = event == "return" or state.lines > _MOST_LINES
            self._step(frame, state, None if ends else frame.f_lineno)
        except Exception:
            lost_track()
            ends = True
        if ends:
            del self._frames[frame]
            frame.f_trace = None
        self.overhead += perf_counter() - began
        return None

    def _step(self, frame: FrameType, state: _Frame, line: int | None) -> None:
        scope, evaluator = state.scope, self.evaluator
        evaluator.settle()
        if state.setup is not None and line not in state.setup[0]:
            self._end_setup(state)
        key, last = (scope.code, line or -1), scope.line
        self._visits[key] += 1
        if self._visits[key] > _VISITS or evaluator.spent:
            scope.line = line or last
            return
        program, guessed, scope.locals = statements_of(scope.code), scope.locals, _locals_of(frame)
        rest, state.rest = state.rest, ()
        if rest:
            again = Scope(
                scope.code, scope.globals, dict(scope.locals), scope.closure, last, runs=False
            )
            for statement in rest:
                evaluator.run(statement, again)
        if state.imagines:
            passed = [n for n in program if last < n < (line or 1 << 30)]
            imagined = Scope(
                scope.code, scope.globals, guessed | scope.locals, scope.closure, runs=False
            )
            for imagined.line in passed:
                if imagined.line not in state.dead and not self._visits[scope.code, imagined.line]:
                    for statement in program[imagined.line]:
                        state.dead |= evaluator.run(statement, imagined)
        scope.line = line or last
        statements = program.get(line or -1, [])
        self.reach.forget_guesses()
        for number, statement in enumerate(statements, 1):
            scope.vacant.clear()
            state.dead |= evaluator.run(statement, scope)
            kind, target, value, _ = statement
            named = (
                kind == "store"
                and target.op == "local"
                and value is not None
                and value.op != "each"
            )
            if named and not state.rest and scope.locals.get(target.name) is UNKNOWN:
                state.rest = [each for each in statements[number:] if each.value is not UNREADABLE]
            if (branch := statement.branch) and scope.vacant and state.setup is None:
                lines = branch.body | branch.orelse if branch.returns else branch.body
                if lines or number < len(statements):  # its body is on this line
                    state.setup = lines, scope.vacant.copy(), self._draws.mark(), scope.where

    def _end_setup(self, state: _Frame) -> None:
        assert state.setup is not None
        (_, vacant, mark, where), state.setup = state.setup, None
        if any(_is_set(record.part(key)) for record, key in vacant):
            drawn = self._draws.end_setup(mark, [record for record, _ in vacant])
            self.findings += [Finding(Hazard.DRAWN, *place, where) for place in drawn]


def lost_track() -> None:
    """An odd object must not fail the call that reaches it."""
    logging.getLogger("aioloader.observation").debug("could not follow a call", exc_info=True)


def _is_set(value: Any) -> bool:
    return value is not ABSENT and not (type(value) in ATOMS and not value)


if sys.version_info >= (3, 13):

    def _locals_of(frame: FrameType) -> dict[str, Any]:
        return dict(frame.f_locals)

else:
    _write_back = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_int)(
        ("PyFrame_LocalsToFast", ctypes.pythonapi)
    )

    def _locals_of(frame: FrameType) -> dict[str, Any]:
        """Python writes what was read back later, over other threads' changes to a closure.

        So it is written back now, by a loop in C that no other thread can interrupt.
        """
        found: list[dict[str, Any]] = []
        read = map(found.append, map(dict, map(operator.attrgetter("f_locals"), [frame])))
        list(map(_write_back, [frame], map(bool, read)))
        return found[0]
