"""Reads a function's bytecode back into statements, line by line. It needs no source file."""

import dis
import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple


@dataclass(slots=True)
class Expr:
    op: str
    """One of const, local, global, attr, item, call, binary, compare, test, tuple, slice, other,
    or each, which is any part of what a loop goes through."""
    name: Any = None
    args: tuple["Expr", ...] = ()
    line: int = field(default=1 << 30, compare=False)

    def walk(self) -> Iterator["Expr"]:
        yield self
        for part in self.args:
            yield from part.walk()


class Branch(NamedTuple):
    jumps_if: str
    """TRUE, FALSE, NONE or NOT_NONE."""
    body: frozenset[int]
    """The lines that a jump passes over."""
    orelse: frozenset[int]
    """The lines that only a jump leads to."""
    returns: bool
    """The body ends the function."""


class Statement(NamedTuple):
    kind: str
    """One of store, delete, use, drop, branch."""
    target: Expr
    value: Expr | None = None
    branch: Branch | None = None


UNREADABLE = Expr("other")
_NULL = Expr("null")

_IGNORED = ("PRECALL", "KW_NAMES", "TO_BOOL", "NOT_TAKEN", "EXTENDED_ARG", "NOP", "RESUME")
_MAKES_A_VALUE = ("BUILD_", "FORMAT_", "UNARY_", "CONVERT_VALUE", "GET_ITER", "CALL_INTRINSIC")
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_GOES = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_SCOPES = {"FAST": "local", "DEREF": "local", "GLOBAL": "global", "NAME": "global"}


@functools.lru_cache(maxsize=2048)
def statements_of(code: CodeType) -> dict[int, list[Statement]]:
    """By the first line of each, in the order of those lines."""
    return dict(sorted(_Reader(code).read().items()))


class _Reader:
    """Runs the instructions once, from top to bottom, on a stack of expressions."""

    def __init__(self, code: CodeType) -> None:
        self._code = list(dis.get_instructions(code))
        self._lines = [(each.positions and each.positions.lineno) or 0 for each in self._code]
        self._numbers = {each.offset: number for number, each in enumerate(self._code)}
        self._stack: list[Expr] = []
        self._found: dict[int, list[Statement]] = {}
        self._line = 0

    def read(self) -> dict[int, list[Statement]]:
        at_targets: dict[int, list[Expr]] = {}
        ended = False
        for number, each in enumerate(self._code):
            if ended:
                self._stack = at_targets.get(each.offset, [])
            self._line = self._lines[number] or self._line
            if each.opname.startswith(("POP_JUMP", "JUMP_IF")):
                self._branch(number, each)
            elif each.opname not in _IGNORED:
                self._step(each)
            if each.opcode in dis.hasjrel:
                at_targets.setdefault(each.argval, self._stack.copy())
            ended = each.opname in _ENDS or each.opname in _GOES
            if self._stack and each.opname == "JUMP_FORWARD":  # one arm of `a if b else c`
                self._emit("use", self._stack[-1])
        return self._found

    def _pop(self, count: int = 1) -> list[Expr]:
        stack = self._stack
        taken = [stack.pop() if stack else UNREADABLE for _ in range(count)]
        return taken[::-1]

    def _expr(self, op: str, name: Any = None, args: list[Expr] | None = None) -> Expr:
        parts = tuple([part for part in args or () if part is not _NULL])
        return Expr(op, name, parts, min([self._line, *[part.line for part in parts]]))

    def _push(self, op: str, name: Any = None, count: int = 0) -> None:
        self._stack.append(self._expr(op, name, self._pop(count)))

    def _emit(
        self, kind: str, target: Expr, value: Expr | None = None, branch: Branch | None = None
    ) -> None:
        if target is not UNREADABLE and target is not _NULL:
            line = min(self._line, target.line, (value or target).line)
            self._found.setdefault(line, []).append(Statement(kind, target, value, branch))

    def _step(self, each: dis.Instruction) -> None:
        name, value, arg = each.opname, each.argval, each.arg or 0
        words = name.split("_")
        effect = dis.stack_effect(each.opcode, each.arg, jump=False)
        if words[0] in ("LOAD", "STORE", "DELETE") and words[1] in _SCOPES:
            self._variable(words, value, effect)
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            self._push("const", value)
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            self._push("attr", value, 1)
            self._stack += [_NULL] * effect
        elif name in ("BINARY_SUBSCR", "BINARY_SLICE") or each.argrepr == "[]":
            self._stack.append(self._item(name))
        elif name in ("STORE_ATTR", "DELETE_ATTR"):
            self._write(words[0], self._expr("attr", value, self._pop()))
        elif name in ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"):
            self._write(words[0], self._item(name))
        elif name in ("BINARY_OP", "COMPARE_OP"):
            self._push(words[0].lower(), each.argrepr, 2)
        elif name in ("IS_OP", "CONTAINS_OP"):
            self._push("test", words[0], 2)
        elif name in ("BUILD_TUPLE", "BUILD_SLICE"):
            self._push(words[1].lower(), None, arg)
        elif name in ("CALL", "CALL_KW", "CALL_FUNCTION_EX"):
            taken = self._pop(arg + 2 if name == "CALL" else 1 - effect)
            self._stack.append(self._expr("call", None, taken[:-1] if "KW" in name else taken))
        elif name == "PUSH_NULL":
            self._stack.append(_NULL)
        elif name in ("COPY", "SWAP"):
            stack = self._stack = [UNREADABLE] * (arg - len(self._stack)) + self._stack
            if name == "COPY":
                stack.append(stack[-arg])
            else:
                stack[-1], stack[-arg] = stack[-arg], stack[-1]
        elif name.startswith(_MAKES_A_VALUE):
            self._push("other", name, 1 - effect)
        else:
            self._anything_else(name, effect)

    def _variable(self, words: list[str], names: Any, effect: int) -> None:
        """One instruction may name two, as STORE_FAST_LOAD_FAST does."""
        actions = [word for word in words if word in ("LOAD", "STORE", "DELETE")]
        for action, name in zip(actions, names if len(actions) > 1 else [names], strict=True):
            variable = self._expr(_SCOPES[words[1]], name)
            if action == "LOAD":
                self._stack.append(UNREADABLE if "CLEAR" in words else variable)
            else:
                self._write(action, variable)
        if words[:2] == ["LOAD", "GLOBAL"] and effect == 2:
            self._stack.insert(len(self._stack) - (sys.version_info < (3, 13)), _NULL)

    def _item(self, name: str) -> Expr:
        if name.endswith("SLICE"):
            self._push("slice", None, 2)
        return self._expr("item", None, self._pop(2))

    def _write(self, action: str, target: Expr) -> None:
        self._emit(action.lower(), target, self._pop()[0] if action == "STORE" else None)

    def _anything_else(self, name: str, effect: int) -> None:
        peeks = name.startswith(("UNPACK", "FOR_ITER", "BEFORE_WITH", "YIELD", "LOAD_SPECIAL"))
        count = max(-effect, peeks or name == "RETURN_VALUE")
        taken, given = self._pop(count), [UNREADABLE] * (count + effect)
        for each in taken:
            self._emit("drop" if name == "POP_TOP" else "use", each)
        if name == "FOR_ITER" and taken[0].name == "GET_ITER":
            given[-1] = self._expr("each", None, list(taken[0].args))
        elif name == "UNPACK_SEQUENCE" and taken[0].op in ("each", "item", "local", "attr"):
            places = [[taken[0], Expr("const", number)] for number in range(len(given))]
            given = [self._expr("item", None, place) for place in reversed(places)]
        self._stack += given

    def _branch(self, number: int, each: dis.Instruction) -> None:
        target, end = self._numbers[each.argval], len(self._code)
        last = self._code[target - 1]
        returns = target > number and last.opname in _ENDS
        if last.opname == "JUMP_FORWARD":
            end = self._numbers[last.argval]
        elif not returns:
            end = target
        body = frozenset(self._lines[number:target]) - {self._line, 0}
        orelse = frozenset(self._lines[target:end]) - body - {self._line, 0}
        condition = each.opname.partition("IF_")[2].removesuffix("_OR_POP")
        self._emit("branch", self._pop()[0], None, Branch(condition, body, orelse, returns))


@functools.lru_cache(maxsize=2048)
def sets_attributes(code: CodeType) -> bool:
    """Whether a function assigns an attribute, other than to count something."""
    if dis.opmap["STORE_ATTR"] not in code.co_code[::2]:
        return False
    return any(
        kind == "store" and target.op == "attr" and not accumulates(target, value)
        for line in statements_of(code).values()
        for kind, target, value, _ in line
    )


def asks_for_keys(code: CodeType, attribute: str) -> bool:
    """As in `key in self.attribute` and `self.attribute.get(key)`."""
    lines = statements_of(code).values() if attribute in code.co_names else ()
    roots = (root for line in lines for each in line for root in each[1:3] if root is not None)
    return any(
        (expr.op == "test" or expr.name in ("get", "setdefault"))
        and expr.args[-1].name == attribute
        for root in roots
        for expr in root.walk()
        if expr.args
    )


@functools.lru_cache(maxsize=2048)
def conditional_lines(code: CodeType) -> frozenset[int]:
    """Those that some calls pass over, in whole or in part."""
    branches = [(line, each.branch) for line, all in statements_of(code).items() for each in all]
    return frozenset(n for line, b in branches if b for n in (line, *b.body, *b.orelse))


def accumulates(target: Expr, value: Expr | None) -> bool:
    """As in `n += 1`, `peak = max(peak, n)` and `seen[k] = seen.get(k, 0) + 1`."""
    if value is None or value.op not in ("binary", "call"):
        return False
    if value.op == "call":
        return value.args[0].name in ("max", "min") and target in value.args
    own = Expr("attr", "get", target.args[:1])
    first = value.args[0]
    got = first.op == "call" and first.args[0] == own
    return value.name in ("+", "+=", "-", "-=") and (first == target or got)
