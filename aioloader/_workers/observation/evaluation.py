"""Works out what a statement is about to do to stored objects, without running it."""

import asyncio
import builtins
import contextlib
import itertools
import multiprocessing
import operator
import os
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from aioloader._compat.worker_info import IDENTITY
from aioloader._workers import memory
from aioloader._workers.observation import insides, process
from aioloader._workers.observation.effects import Effects
from aioloader._workers.observation.reach import UNKNOWN, Method, Reach, is_dataset
from aioloader._workers.observation.scope import Scope, entry_of, is_watched
from aioloader._workers.observation.stored import (
    ABSENT,
    FEW,
    Change,
    Stored,
    Where,
    Write,
    is_foundation,
    is_vacant,
)
from aioloader._workers.private import ATOMS, CACHE
from aioloader._workers.statements import (
    Expr,
    Statement,
    accumulates,
    conditional_lines,
    statements_of,
)

_ARITHMETIC = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
}
_METHODS = {
    **dict.fromkeys(("append", "appendleft", "extend", "extendleft", "insert"), Change.ADD),
    **dict.fromkeys(("add", "setdefault"), Change.FILL),
    **dict.fromkeys(("pop", "popleft", "popitem", "remove", "discard"), Change.REMOVE),
    "clear": Change.CLEAR,
    **dict.fromkeys(("move_to_end", "update", "sort", "reverse", "rotate", "fill"), Change.SET),
}
_MEASURES = ("shape", "dtype", "ndim", "nbytes")
_LOOKS = (len, bool, isinstance, type, id)
_MOST_STATEMENTS = 2500
_DEEPEST_CALL = 4
_NEIGHBOURS = 16


class Evaluator:
    def __init__(
        self,
        reach: Reach,
        on_danger: Callable[[bool], None],
        on_blind_write: Callable[[Stored], None],
    ) -> None:
        """`on_danger` is called before shared state changes, with whether it is the process's.

        `on_blind_write` is called before a part changes that only a guess stands for.
        """
        self._reach, self._on_danger, self._on_blind_write = reach, on_danger, on_blind_write
        self._calls: dict[tuple[CodeType, int], tuple[FunctionType, list[Any]]] = {}
        """Those that a line which ran may have made, and those of the callees' neighbours."""
        self._guards: dict[tuple[CodeType, int], frozenset[str]] = {}
        self._dropped: Expr | None = None
        self._preparing: list[tuple[Stored, Where, insides.State]] = []
        self.effects = Effects(lambda: on_danger(True))
        self.exposed: list[Stored] = []
        """Shared data that was handed to a transform, which may change it in another call."""
        self.entered: set[CodeType] = set()
        self._stores: list[tuple[Any, Any]] = []
        self.statements = 0
        self.fills = False
        """It has put something in a shared place, which may turn out to be a handle."""

    @property
    def spent(self) -> bool:
        return self.statements >= _MOST_STATEMENTS

    def run(self, statement: Statement, scope: Scope) -> frozenset[int]:
        """Return the lines that a setting keeps every call from."""
        self.statements += 1
        kind, target, value, branch = statement
        if kind == "store" and value is not None:
            self._store(target, value, scope)
        elif kind == "delete":
            self._write(*self._place(target, scope), Change.REMOVE, scope)
        elif branch is not None:
            found = self._value(target, scope, looks=True)
            tested = frozenset(part.name for part in target.walk() if part.op == "attr")
            for line in branch.body if tested else ():
                self._guards[scope.code, line] = tested.union(
                    self._guards.get((scope.code, line), ())
                )
            if _is_setting(target, scope) and (type(found) in ATOMS or callable(found)):
                tests = {"TRUE": bool(found), "FALSE": not found, "NONE": found is None}
                jumps = tests.get(branch.jumps_if, found is not None)
                return branch.body if jumps else branch.orelse
        elif kind == "use":
            self._hand_over(self._value(target, scope), scope)
        else:
            self._dropped = target
            self._value(target, scope)
        return frozenset()

    def settle(self) -> None:
        """Record what the last line stored, before a later one can change it."""
        stores, self._stores = self._stores, []
        while self._preparing:
            prepared, where, state = self._preparing.pop()
            if insides.has_changed(state):
                prepared.note_prepared(where)
        for holder, key in stores:
            self._reach.forget_strangers()
            if (record := self._reach.records.get(id(holder))) is not None:
                part = self._reach.item(holder, key) if record.keyed else record.part(key)
                self._reach.add(part, record, key)

    def close(self) -> None:
        self.effects.close()
        self._on_danger, self.exposed, self._stores = lambda process_wide: None, [], []
        self._on_blind_write, self._calls, self._preparing = lambda record: None, {}, []

    def imagine_missed_calls(self) -> None:
        for function, arguments in list(self._calls.values()):
            if function.__code__ not in self.entered:
                self.imagine(function, arguments, 1)

    def _may_call(self, callee: Any, arguments: list[Any], scope: Scope, method: str = "") -> None:
        """Another call may take another function, transform or dataset from the same container."""
        group, others = self._reach.neighbours.pop(id(callee), None), [callee]
        if group is not None and not isinstance(group.value, CACHE):
            members = itertools.islice(group.members(), FEW)
            kinds = {_kind_of(part): (key, part) for key, part in members}
            added = [self._reach.add(part, group, key) for key, part in kinds.values()]
            others += added[:_NEIGHBOURS]
        for other in others:
            function, given = other, arguments
            if type(other) is MethodType:
                function, given = other.__func__, [other.__self__, *arguments]
            elif type(other) is not FunctionType:
                function, given = entry_of(other, method), [other, *arguments]
            if type(function) is not FunctionType:
                continue
            if scope.runs:
                self._calls.setdefault((function.__code__, id(other)), (function, given))
            else:
                self.imagine(function, given, scope.depth + 1)

    def imagine(self, function: FunctionType, arguments: list[Any], depth: int) -> None:
        """Go through a function that this call passed over."""
        code = function.__code__
        reads = code.co_name == "__getitem__" and not is_foundation(function.__module__)
        if depth > _DEEPEST_CALL or not (is_watched(function) or reads):
            return
        names = code.co_varnames[: code.co_argcount]
        scope = Scope(code, function.__globals__, dict(zip(names, arguments, strict=False)), None)
        scope.closure = self._reach.root(function, "") if code.co_freevars else None
        scope.runs, scope.depth = False, depth
        dead: set[int] = set()
        for scope.line, statements in statements_of(code).items():
            for statement in statements if scope.line not in dead and not self.spent else ():
                dead |= self.run(statement, scope)

    # Reading

    def _value(self, expr: Expr, scope: Scope, looks: bool = False) -> Any:
        """`looks`: the value only decides a branch, or counts."""
        op, reach = expr.op, self._reach
        if op == "const":
            return expr.name
        if op in ("local", "global", "attr", "item"):
            holder, key = self._place(expr, scope)
            found = self._part(expr, holder, key, scope)
            if (record := reach.records.get(id(holder))) is not None:
                if any(map(_is_held, reach.locks.values())):
                    record.note_locked()
                if op == "attr" and type(found) is not Method:
                    for kind in reach.classes_behind(holder, key):
                        kind.note_read(key, looks)
                if type(found) is not Method and not (op == "attr" and key in _MEASURES):
                    record.note_read(
                        key if op != "attr" or not memory.is_array(holder) else None, looks
                    )
                if not record.keyed and (found is ABSENT or (type(found) in ATOMS and not found)):
                    scope.vacant.append((record, key))
            return found
        if op == "call":
            return self._call(expr, scope, looks)
        if op == "each":
            self._hand_over(part := reach.one_of(self._value(expr.args[0], scope)), scope)
            return part
        if op == "test":
            left, right = (self._value(part, scope, looks=True) for part in expr.args)
            if (record := reach.records.get(id(right))) is not None:
                record.note_read(left if type(left) is str else None, only_looks=True)
            return UNKNOWN
        values = [self._value(part, scope, looks) for part in expr.args]
        known = all(type(value) in ATOMS for value in values)
        if op == "slice" and known:
            return slice(*values)
        if op == "tuple":
            return tuple(values)
        if op == "binary" and known and (apply := _ARITHMETIC.get(expr.name)):
            with contextlib.suppress(Exception):
                return apply(*values) if expr.name != "*" or type(values[0]) is int else UNKNOWN
        for value in values if not looks else ():
            self._hand_over(value, scope)
        return UNKNOWN

    def _place(self, expr: Expr, scope: Scope) -> tuple[Any, Any]:
        if expr.op == "global":
            return scope.globals, expr.name
        if expr.op == "local":
            free = scope.closure is not None and expr.name in scope.code.co_freevars
            return scope.closure.value if scope.closure and free else None, expr.name
        if expr.op not in ("attr", "item"):
            return None, None
        holder = self._value(expr.args[0], scope)
        if expr.op == "item":
            return holder, self._value(expr.args[1], scope)
        return vars(holder) if isinstance(holder, ModuleType) else holder, expr.name

    def _part(self, expr: Expr, holder: Any, key: Any, scope: Scope) -> Any:
        reach = self._reach
        if expr.op == "item":
            if is_dataset(holder):
                self._may_call(holder, [key], scope, "__getitem__")
            found = reach.item(holder, key)
            # Where a line runs, an array's part is known by its address once it has a name.
            blind = key is UNKNOWN and not memory.is_array(holder)
            guess = (blind or not scope.runs) and (found is UNKNOWN or found is ABSENT)
            if not (guess and id(holder) in reach.records):
                return found
            copied = expr.args[1].op == "slice" and not memory.is_array(holder)
            return [reach.one_of(holder)] if copied else reach.one_of(holder)
        if expr.op == "local" and holder is None:
            reach.find(found := scope.locals.get(key, UNKNOWN))
            return found
        if expr.op == "local" and scope.closure is not None:
            return reach.add(scope.closure.part(key), scope.closure, key)
        if expr.op == "global" and key not in holder and key in vars(builtins):
            return vars(builtins)[key]
        if expr.op == "global" or _is_namespace(holder):
            return reach.variable(holder, key)
        return reach.attribute(holder, key)

    def _hand_over(self, value: Any, scope: Scope) -> list[Stored]:
        return self._reach.hand_over(value, scope.where) if type(value) not in ATOMS else []

    # Calling

    def _call(self, expr: Expr, scope: Scope, looks: bool) -> Any:
        callee = self._value(expr.args[0], scope)
        if type(callee) is MethodType:
            callee = Method(callee.__self__, callee.__name__, callee.__func__)
        function: Any
        receiver, name, function = callee if type(callee) is Method else (None, "", callee)
        harmless = any(function is each for each in _LOOKS)
        harmless = harmless or (_is_function(function) and process.only_reports(receiver, function))
        arguments = [self._value(part, scope, harmless or looks) for part in expr.args[1:]]
        if harmless:
            if function is len and (measured := self._reach.find((*arguments, None)[0])):
                measured.note_read(None, only_looks=True)
            return len(arguments[0]) if function is len and _is_sized(*arguments) else UNKNOWN
        if _is_function(function):
            self.effects.check_call(function, scope)
        if (found := self._builtin(function, arguments, scope)) is not UNKNOWN:
            return found
        appends = function is open and any(type(a) is str and a in ("a", "ab") for a in arguments)
        if self.effects.asked_for_pid and not (name.endswith("seed") or appends):
            self.effects.check_name(expr, arguments, scope)
        record = self._reach.find(receiver)
        if record is not None and (record.keyed or not is_watched(function)):
            self._check_order(record, expr is self._dropped, scope)
            return self._method(record, name, arguments, scope, looks)
        if type(function) is CACHE and (cache := self._reach.records.get(id(function))):
            # A method's entries are keyed by its object, so a worker's own copy has its own.
            holder = self._reach.find(receiver)
            if not (holder and holder.own and id(type(receiver).__hash__) == id(object.__hash__)):
                self._reach.open(cache)
                cache.note_read(None, only_looks=False)
                cache.note_passed(scope.where)
            return UNKNOWN
        if type(function) is FunctionType or not _is_function(function):
            self._may_call(
                function, arguments if receiver is None else [receiver, *arguments], scope
            )
        if is_watched(function):
            self._reach.functions[function.__code__] = function
            return UNKNOWN
        transform = function is UNKNOWN or not _is_function(function)
        self._hand_over(function, scope)
        for argument in arguments if not looks else ():
            reached = self._hand_over(argument, scope)
            self.exposed += [r for r in reached[:4] if transform and r.element and not r.own]
        return UNKNOWN

    def _check_order(self, record: Stored, dropped: bool, scope: Scope) -> None:
        """A library's object may be told something by one method, and asked by the next."""
        record.note_call(dropped)
        if (
            dropped
            and scope.runs
            and not (record.own or record.element or record.keyed or record.variables)
        ):
            self._preparing.append((record, scope.where, insides.state_of(record.value)))

    def _builtin(self, function: Any, arguments: list[Any], scope: Scope) -> Any:
        first = arguments[0] if arguments else UNKNOWN
        record = self._reach.find(first)
        if function is torch.utils.data.get_worker_info:
            return (identity := IDENTITY.get()) and identity.info
        if function is os.getpid or function is multiprocessing.current_process:
            self.effects.note_pid("os.getpid" if function is os.getpid else "current_process")
            return os.getpid() if function is os.getpid else UNKNOWN
        if function is enumerate or function is zip:
            some = tuple(map(self._reach.one_of, arguments))
            for argument in arguments:
                self._hand_over(argument, scope)
            return [some if function is zip else (0, *some[:1])]
        if function in (int, str) if type(function) is type else False:
            with contextlib.suppress(Exception):
                return function(first) if type(first) in ATOMS else UNKNOWN
        named = len(arguments) > 1 and type(arguments[1]) is str
        if named and (function is getattr or function is hasattr):
            place = Expr("attr", arguments[1], (Expr("const", first),))
            return self._value(place, scope, looks=function is hasattr)
        if named and function is setattr:
            self._write(first, arguments[1], Change.SET, scope)
        elif function is next and record and not isinstance(first, itertools.count):
            self._write(first, None, Change.ADVANCE, scope)
        return UNKNOWN

    def _method(
        self, record: Stored, name: str, arguments: list[Any], scope: Scope, looks: bool
    ) -> Any:
        value, first = record.value, arguments[0] if arguments else UNKNOWN
        mutable = record.keyed or memory.is_array(value)
        if isinstance(value, dict) and name in ("get", "setdefault", "pop"):
            record.note_read(first, looks or name == "pop")
        elif record.keyed and name in ("pop", "popleft", "popitem"):
            record.note_read(None, only_looks=True)
            self._reach.open(record)
        if name == "get" and isinstance(value, dict):
            return self._reach.item(value, first)
        if isinstance(value, torch.Tensor) and name.endswith("_") and not name.startswith("_"):
            self._write(value, None, Change.SET, scope)
            return value
        if mutable and name in _METHODS and not isinstance(value, torch.Tensor):
            self._write(value, first if isinstance(value, dict) else None, _METHODS[name], scope)
            if name in ("setdefault", "pop"):
                return self._reach.item(value, first if arguments else -1)
        else:
            drives = name == "run_until_complete" and isinstance(value, asyncio.AbstractEventLoop)
            if name == "seek" or drives or record.is_handle:
                self._endanger(record, scope)
                record.note_seek()
            self._hand_over(value, scope)
            for argument in arguments:
                self._hand_over(argument, scope)
            if isinstance(value, dict) and name in ("values", "items"):
                part = self._reach.one_of(value)
                return [part if name == "values" else (UNKNOWN, part)]
        return UNKNOWN

    # Writing

    def _store(self, target: Expr, source: Expr, scope: Scope) -> None:
        holder, key = self._place(target, scope)
        counts = accumulates(target, source)
        if counts or (source.op == "binary" and source.name.endswith("=")):
            old, value = self._part(target, holder, key, scope), UNKNOWN
            for part in source.args[1:]:
                self._value(part, scope, looks=part == target)
            if type(old) not in ATOMS and source.op == "binary" and source.name.endswith("="):
                grows = isinstance(old, list) and source.name == "+="
                self._write(old, None, Change.ADD if grows else Change.SET, scope)
                if self._reach.find(old) is not None and not memory.is_array(holder):
                    return  # the same object is stored again
                counts = counts and (old is UNKNOWN or old is ABSENT or memory.is_array(holder))
        else:
            value = self._value(source, scope)
        if holder is None:
            scope.locals[key] = value
            return
        self.effects.check_setting(target, source, holder, scope)
        record = self._reach.find(holder)
        fixed_key = target.op != "item" or target.args[1].op == "const"
        fills = record is not None and record.was_read(key, looks=True)
        if fills and record is not None and fixed_key:  # a tag, or a sample's field, is no memo
            taken = record.element and not is_vacant(record.before(key))
            fills = not (taken or type(value) in (int, float, str, bytes))
        fills = fills and target not in source.walk() and not memory.is_array(holder)
        change = Change.COUNT if counts else Change.FILL if fills else Change.SET
        if holder is not os.environ or source.op != "const":
            self._write(holder, key, change, scope)
        if scope.runs and not memory.is_array(holder):
            self._stores.append((holder, key))
        if record is None:
            self._hand_over(value, scope)

    def _write(self, holder: Any, key: Any, change: Change, scope: Scope) -> None:
        if self.effects.check_write(holder, key, scope):
            return
        if type(holder).__module__ == "pandas.core.indexing":  # as in `frame.loc[row] = value`
            holder, key, change = holder.obj, None, Change.SET
        if isinstance(holder, type) and not is_foundation(holder.__module__):
            self._reach.root(holder, holder.__qualname__)
        elif _is_namespace(holder):
            self._reach.variable(holder, key)
        if (record := self._reach.find(holder)) is None:
            if (record := self._reach.holder_of(holder)) is None:
                return
            holder, key, change = record.value, None, Change.SET
        guessed = any(id(each.value) in self._reach.guessed for each in record.lineage())
        if guessed and scope.runs and not record.own and change in (Change.SET, Change.COUNT):
            self._on_blind_write(record)
        if change not in (Change.COUNT, Change.FILL, Change.ADD):
            self._endanger(record, scope)
        self.fills = self.fills or (change is Change.FILL and scope.runs and not record.own)
        if record.variables:
            record.part(key)
        if any(map(_is_held, self._reach.locks.values())):
            record.note_locked()
        view = UNKNOWN
        if memory.is_array(holder) and key is not None and scope.runs:  # what undoing will need
            view = self._reach.item(holder, (*key, None) if type(key) is tuple else (key, None))
        always = scope.runs and scope.line not in conditional_lines(scope.code)
        follows = always and type(key) is str and key in record.reads
        guards = self._guards.get((scope.code, scope.line), frozenset())
        write = Write(change, key, scope.where, scope.runs, follows, guards)
        record.note(write, view is not UNKNOWN)

    def _endanger(self, record: Stored, scope: Scope) -> None:
        if scope.runs and not record.own and not any(map(_is_held, self._reach.locks.values())):
            self._on_danger(False)


def _kind_of(callee: Any) -> Any:
    return callee.__code__ if type(callee) is FunctionType else type(callee)


def _is_function(value: Any) -> bool:
    kind = type(value)
    return kind is FunctionType or issubclass(kind, type) or kind.__module__ == "builtins"


def _is_namespace(holder: Any) -> bool:
    module = sys.modules.get(holder.get("__name__", "")) if type(holder) is dict else None
    return module is not None and vars(module) is holder


def _is_sized(value: Any = None, *_: Any) -> bool:
    return type(value) in (dict, list, str, tuple, range)


def _is_setting(expr: Expr, scope: Scope) -> bool:
    """Whether it is a plain attribute of `self`, or a global, so that every call finds the same."""
    while expr.op == "attr":
        expr = expr.args[0]
        if expr.op == "local" and expr.name == scope.code.co_varnames[0]:
            return True
    return expr.op == "global"


def _is_held(lock: Any) -> bool:
    test = getattr(lock, "_is_owned", None) or getattr(lock, "locked", None)
    return test is not None and bool(test())
