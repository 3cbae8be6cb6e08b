"""Two ways to reach callers that imported a function by name before it was patched."""

import inspect
import sys
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any

from aioloader._isolation import compiler

_FOUNDATION = (sys.stdlib_module_names - {"random"}) | {"numpy", "sympy", "torch"}

_replacements: dict[int, tuple[object, object]] = {}
_scanned: list[str] = []


def redirect(function: Any, replacement: Callable[..., Any]) -> None:
    """Make every call of `function` run `replacement(original, *args, **kwargs)`.

    The function object stays the same, so pickle, `torch.jit` and `torch.compile`, which know
    functions by identity, see no change. It must be a plain function with no closure.
    """
    original = FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__
    )
    original.__kwdefaults__ = function.__kwdefaults__
    original.__annotations__ = function.__annotations__
    template = _async_trampoline if inspect.iscoroutinefunction(function) else _trampoline
    function.__wrapped__ = original
    function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), "_to": (replacement, original)}
    function.__code__ = template.__code__.replace(co_name=function.__name__)
    compiler.exempt(function.__code__)


def _trampoline(*args: Any, _to: Any, **kwargs: Any) -> Any:
    return _to[0](_to[1], *args, **kwargs)


async def _async_trampoline(*args: Any, _to: Any, **kwargs: Any) -> Any:
    return await _to[0](_to[1], *args, **kwargs)


def replace(original: object, replacement: object) -> None:
    """Have `rebind` put `replacement` wherever a module's global is `original`."""
    _replacements[id(original)] = (original, replacement)
    _scanned.clear()


def replacement_for(value: object) -> object | None:
    pair = _replacements.get(id(value))
    return pair[1] if pair else None


def rebind(again: Iterable[str] = ()) -> None:
    """Apply the replacements to modules not yet scanned, and to those named in `again`."""
    if not _replacements:
        return
    loaded = list(sys.modules)
    names = {*again} if loaded == _scanned else {*loaded}.difference(_scanned).union(again)
    targets = set(_replacements)
    for name in filter(_may_bind, names):
        module = sys.modules.get(name)
        if not issubclass(type(module), ModuleType):
            continue
        namespace = object.__getattribute__(module, "__dict__")  # leaves lazy modules unloaded
        if not targets.isdisjoint(map(id, list(namespace.values()))):
            for key, value in list(namespace.items()):
                if id(value) in targets:
                    namespace[key] = replacement_for(value)
    _scanned[:] = loaded


def _may_bind(name: str) -> bool:
    """Most loaded modules are Python's and torch's own, and none of those augments a sample."""
    return name.partition(".")[0] not in _FOUNDATION or name.startswith("numpy.random")
