"""Bytecode is read back as the source says, on each Python."""

import argparse
import ast
import inspect
import tarfile
import textwrap
from types import FunctionType

import pytest

from aioloader._workers.statements import asks_for_keys, sets_attributes, statements_of

ARITY = {"attr": 1, "item": 2, "binary": 2, "compare": 2, "test": 2}


def chain(expr):
    """`a.b[...]` for an expression or syntax tree that is such a chain, and otherwise `?`."""
    if isinstance(expr, ast.AST):
        if isinstance(expr, ast.Attribute | ast.Subscript):
            return chain(expr.value) + (f".{expr.attr}" if hasattr(expr, "attr") else "[]")
        return expr.id if isinstance(expr, ast.Name) else "?"
    if expr.op in ("attr", "item"):
        return chain(expr.args[0]) + (f".{expr.name}" if expr.op == "attr" else "[]")
    return expr.name if expr.op in ("local", "global") else "?"


def methods_of(module):
    classes = [each for each in vars(module).values() if isinstance(each, type)]
    found = [m for kind in classes for m in vars(kind).values() if isinstance(m, FunctionType)]
    return [m for m in found if m.__code__.co_filename == module.__file__]


@pytest.mark.parametrize("module", [argparse, tarfile], ids=lambda module: module.__name__)
def test_every_store_in_real_code_is_found_on_its_line(module):
    compared = 0
    for method in methods_of(module):
        source = inspect.getsource(method)
        tree = ast.parse(f"if 1:\n{source}").body[0].body[0]
        if sum(isinstance(node, ast.FunctionDef) for node in ast.walk(tree)) > 1:
            continue
        program = statements_of(method.__code__)
        every = [(line, each) for line, listed in program.items() for each in listed]
        for _, statement in every:
            for expr in [*statement.target.walk(), *(statement.value or statement.target).walk()]:
                assert len(expr.args) == ARITY.get(expr.op, len(expr.args))
        found = {(line, chain(each.target)) for line, each in every if each.kind == "store"}
        for node in ast.walk(tree):
            stored = isinstance(getattr(node, "ctx", None), ast.Store)
            if stored and isinstance(node, ast.Attribute | ast.Subscript):
                line = node.lineno + method.__code__.co_firstlineno - 2
                assert (line, chain(node)) in found or "__" in chain(node), method
                compared += 1
    assert compared > 50


def code_of(body):
    namespace = {}
    exec(f"def method(self, key):\n{textwrap.indent(body, '    ')}", namespace)
    return namespace["method"].__code__


@pytest.mark.parametrize(
    ("body", "sets"),
    [
        ("self.hits += 1", False),
        ("self.peak = max(self.peak, key)", False),
        ("self.table[key] = 1", False),
        ("if key:\n    self.file = open(key)", True),
        ("self.size *= 2", True),
    ],
)
def test_counting_is_not_setting(body, sets):
    assert sets_attributes(code_of(body)) is sets


@pytest.mark.parametrize(
    ("body", "asks"),
    [
        ("if key not in self.table:\n    pass", True),
        ("return self.table.get(key)", True),
        ("self.table[0] = key\nreturn self.table[0] in self.other", False),
    ],
)
def test_a_memo_is_known_by_its_lookups(body, asks):
    assert asks_for_keys(code_of(body), "table") is asks
