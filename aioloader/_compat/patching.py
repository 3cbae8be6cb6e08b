"""Two ways to reach callers that imported a function by name before it was patched."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any, ParamSpec

from aioloader._compat import compiler

_P = ParamSpec("_P")
_FOUNDATION = (sys.stdlib_module_names - {"random", "signal"}) | {"numpy", "sympy", "torch"}

_replacements: dict[int, tuple[object, object]] = {}
_scanned: list[str] = []
_bound: dict[tuple[int, str], tuple[dict[str, Any], str, object, object]] = {}
_users: set[object] = set()
_lock = threading.RLock()


def _locked(function: Callable[_P, None]) -> Callable[_P, None]:
    """On Python 3.14, Ctrl-C as a `with` statement begins would leave the lock held."""

    @functools.wraps(function)
    def locked(*args: _P.args, **kwargs: _P.kwargs) -> None:
        lock, taken = _lock, list[bool]()
        try:
            taken.extend(map(lock.acquire, [True]))
            function(*args, **kwargs)
        finally:
            if taken:
                lock.release()

    return locked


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
    template: Any = _async_trampoline if inspect.iscoroutinefunction(function) else _trampoline
    template = _yielding_trampoline if inspect.isgeneratorfunction(function) else template
    function.__wrapped__ = original
    function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), "_to": (replacement, original)}
    function.__code__ = template.__code__.replace(
        co_name=function.__name__, co_qualname=function.__qualname__
    )
    compiler.exempt(function.__code__)


def _trampoline(*args: Any, _to: Any, **kwargs: Any) -> Any:
    return _to[0](_to[1], *args, **kwargs)


def _yielding_trampoline(*args: Any, _to: Any, **kwargs: Any) -> Any:
    yield from _to[0](_to[1], *args, **kwargs)


async def _async_trampoline(*args: Any, _to: Any, **kwargs: Any) -> Any:
    return await _to[0](_to[1], *args, **kwargs)


def replace(original: object, replacement: object) -> None:
    """Have `rebind` put `replacement` wherever a module's global is `original`."""
    with _lock:
        _replacements[id(original)] = _replacements[id(replacement)] = (original, replacement)
        _scanned.clear()


def replacement_for(value: object) -> object | None:
    pair = _replacements.get(id(value))
    return pair[1] if pair and pair[0] is value else None


@_locked
def rebind(again: Iterable[str] = ()) -> None:
    """Find the globals to replace in modules not yet scanned, and in those named in `again`."""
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
                    _bound[id(namespace), key] = (namespace, key, *_replacements[id(value)])
    _scanned[:] = loaded
    _apply()


@_locked
def hold(user: object) -> None:
    """Keep the replacements in place until `release`. At other times they cost nothing."""
    idle = not _users
    _users.add(user)
    if idle:
        _apply()


@_locked
def release(user: object) -> None:
    """It may run in a finaliser, inside the lock."""
    held = user in _users
    _users.discard(user)
    if held and not _users:
        _apply()


def _apply() -> None:
    for namespace, key, original, replacement in list(_bound.values()):
        old, new = (original, replacement) if _users else (replacement, original)
        if namespace.get(key) is old:
            namespace[key] = new


def after_fork() -> None:
    global _lock
    _lock = threading.RLock()


def _may_bind(name: str) -> bool:
    """Most loaded modules are Python's and torch's own, and none of those augments a sample."""
    return name.partition(".")[0] not in _FOUNDATION or name.startswith("numpy.random")
