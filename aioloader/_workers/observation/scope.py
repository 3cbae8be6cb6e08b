"""Where a statement is evaluated, and whose code that is."""

from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

import torch

from aioloader._workers import roles
from aioloader._workers.observation.stored import Stored, Where, is_foundation


@dataclass(slots=True)
class Scope:
    code: CodeType
    globals: dict[str, Any]
    locals: dict[str, Any]
    closure: Stored | None
    """Holds the function's free variables, if they outlast the call."""
    line: int = 0
    runs: bool = True
    """Otherwise the line is being passed over, and `locals` is a copy."""
    depth: int = 0
    vacant: list[tuple[Stored, Any]] = field(default_factory=list)
    """Attributes and variables that the line found unset."""

    @property
    def where(self) -> Where:
        return Where(self.code.co_filename, self.line)


def is_users(namespace: dict[str, Any]) -> bool:
    module = str(namespace.get("__name__"))
    return roles.is_users(module) and not is_foundation(module)


def is_watched(function: Any) -> bool:
    return type(function) is FunctionType and is_users(function.__globals__)


def entry_of(value: Any, name: str = "") -> FunctionType | None:
    """The method that calling `value` runs, or else the one with that `name`."""
    name = name or ("forward" if isinstance(value, torch.nn.Module) else "__call__")
    function = next((vars(b)[name] for b in type(value).__mro__ if name in vars(b)), None)
    return function if type(function) is FunctionType else None
