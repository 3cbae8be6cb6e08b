"""`patch()`: the methods of DataLoader that it replaces, and the options in force."""

import contextlib
import functools
import inspect
import threading
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn, Self

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from aioloader import _conversion
from aioloader._loader import AioLoader
from aioloader._options import Options
from aioloader._patch import served
from aioloader._stages import chain
from aioloader._util.errors import warn

_lock = threading.RLock()
_active: list["Patch"] = []
_replaced: dict[tuple[type, str], tuple[Any, Any]] = {}
"""By class and method, the original and what stands in for it."""
_reported: weakref.WeakSet[type] = weakref.WeakSet()


class Patch:
    """What `patch()` returns. Leaving its `with` block undoes it."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options

    def undo(self) -> None:
        """End this patch, and no other. A pass that has begun goes on to its end."""
        with _lock:
            if self in _active:
                _active.remove(self)
                if not _active:
                    _restore()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.undo()

    def __call__(self, function: object) -> NoReturn:
        self.undo()
        raise TypeError("patch() is not a decorator; put `with aioloader.patch():` in the function")


def patch(**options: Any) -> Patch:
    """From now on, have every DataLoader iterate on aioloader: subclasses and existing ones too.

    Each keeps its class, attributes and arguments. The result is a context manager that undoes the
    patch, and has `undo()`.

    Args:
        **options: Any of AioLoader's arguments, in place of each loader's own and of an earlier
            patch's. `num_workers=None` tunes every loader.
    """
    _conversion.check_names(options, AioLoader)
    defaults = {name: p.default for name, p in inspect.signature(AioLoader).parameters.items()}
    chain.parse(Options.of(SimpleNamespace(**defaults | options)))
    with _lock:
        _replace()
        _active.append(handle := Patch(options))
    return handle


def _options() -> dict[str, Any]:
    return {name: value for each in _active.copy() for name, value in each.options.items()}


def _get_iterator(original: Callable[..., Any], loader: DataLoader[Any]) -> Any:
    if served.needs_nothing(loader, _options()):
        return original(loader)
    try:
        return served.iterator_for(loader, _options())
    except served.Unservable as refusal:
        _report(loader, f"aioloader cannot read it ({refusal})")
    return original(loader)


def _iter(original: Callable[..., Any], loader: DataLoader[Any]) -> Any:
    """With persistent workers, DataLoader asks for an iterator only if it has none."""
    served.history_of(loader, _options())
    return original(loader)


def _len(original: Callable[..., Any], loader: DataLoader[Any]) -> Any:
    options = _options()
    stock = type(loader) is not DataLoader and type(loader) in _reported
    if served.resamples(options) and not (stock or isinstance(loader, AioLoader)):
        with contextlib.suppress(served.Unservable):
            return len(served.twin_of(loader, options))
    return original(loader)


def _check_workers(original: Callable[..., Any], loader: DataLoader[Any]) -> None:
    """Its warning of too many processes would be untrue."""
    if type(loader) in _reported:
        original(loader)


def _stock_iterator(
    original: Callable[..., Any], iterator: Any, loader: Any, *args: Any, **kwargs: Any
) -> None:
    if not served.needs_nothing(loader, _options()):
        _report(loader, f"it makes its own iterator, a {type(iterator).__name__}")
    original(iterator, loader, *args, **kwargs)


def _report(loader: Any, reason: str) -> None:
    if (kind := type(loader)) not in _reported:
        _reported.add(kind)
        warn(
            f"{kind.__module__}.{kind.__qualname__} runs as it would without patch(), worker "
            f"processes included, because {reason}. Use an AioLoader in its place"
        )


_METHODS: dict[tuple[type, str], Callable[..., Any]] = {
    (DataLoader, "_get_iterator"): _get_iterator,
    (DataLoader, "__iter__"): _iter,
    (DataLoader, "__len__"): _len,
    (DataLoader, "check_worker_number_rationality"): _check_workers,
    (_BaseDataLoaderIter, "__init__"): _stock_iterator,
}


def _replace() -> None:
    for (kind, name), replacement in _METHODS.items():
        if (kind, name) not in _replaced:
            original = vars(kind)[name]
            _replaced[kind, name] = original, (method := _stand_in(original, replacement))
            setattr(kind, name, method)


def _stand_in(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs) if _active else original(*args, **kwargs)

    return method


def _restore() -> None:
    """A method that other code has since wrapped stays in place, and only passes calls on."""
    for (kind, name), (original, method) in list(_replaced.items()):
        if vars(kind)[name] is method:
            setattr(kind, name, original)
            del _replaced[kind, name]
    served.forget_all()
    _reported.clear()
