"""Takes objects apart and puts them together again, without running any of their code."""

import collections
import contextlib
import copy
import functools
from collections.abc import Callable
from types import CellType, FunctionType, MemberDescriptorType, MethodType
from typing import Any, TypeVar, cast

Parts = dict[Any, Any]

MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict)
SEQUENCES = (list, collections.deque)
CALLABLES = (FunctionType, MethodType, functools.partial)

_NO_INSTANCES = 1 << 7
_HEAP_TYPE = 1 << 9

Function = TypeVar("Function", bound=Callable[..., Any])


def cached(function: Function) -> Function:
    """Remember answers about classes, but not so many that short-lived classes pile up."""
    return cast(Function, functools.lru_cache(maxsize=1024)(function))


@cached
def is_plain(kind: type) -> bool:
    """Whether all of an instance's state is in attributes, and none in native code."""
    return not kind.__flags__ & _NO_INSTANCES and all(
        base.__flags__ & _HEAP_TYPE and isinstance(vars(base).get("__new__"), staticmethod | None)
        for base in kind.__mro__[:-1]
    )


def has_only_a_dict(kind: type) -> bool:
    """Whether `vars` gives all the attributes of an instance."""
    return bool(kind.__dictoffset__) and not _slots(kind)


def parts_of(value: Any) -> Parts:
    kind = type(value)
    if kind in MAPPINGS:
        return dict(value)
    if kind in SEQUENCES or issubclass(kind, tuple):
        return dict(enumerate(value))
    if kind is MethodType:
        return {"__self__": value.__self__}
    if kind is functools.partial:
        return {"": value.func, **dict(enumerate(value.args)), **value.keywords}
    found: Parts = {}
    if kind is FunctionType:
        for name, cell in _cells(value).items():
            with contextlib.suppress(ValueError):  # not assigned yet
                found[name] = cell.cell_contents
        return found
    for name, slot in _slots(kind).items():
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(value)
    with contextlib.suppress(AttributeError):
        found.update(object.__getattribute__(value, "__dict__"))
    return found


def contents(value: Any) -> Parts:
    """Like `parts_of`, also for subclasses of the containers, whose own methods are not called."""
    if isinstance(value, dict):
        ordered = isinstance(value, collections.OrderedDict)
        return dict((collections.OrderedDict if ordered else dict).items(value))
    for base in (tuple, *SEQUENCES):
        if isinstance(value, base):
            return dict(enumerate(list(base.__iter__(value))))  # type: ignore[arg-type]
    return {} if isinstance(value, set | bytearray) else parts_of(value)


def same(one: Parts, other: Parts) -> bool:
    return one.keys() == other.keys() and all(part is other[key] for key, part in one.items())


def assign(value: Any, key: Any, part: Any) -> bool:
    """Set one part of `value` in place. Return False if it cannot be changed."""
    kind = type(value)
    if isinstance(value, (dict, *SEQUENCES)):
        value[key] = part
    elif kind is FunctionType:
        _cells(value)[key].cell_contents = part
    elif kind is functools.partial:
        changed = assemble(value, {**parts_of(value), key: part})
        value.__setstate__((changed.func, changed.args, changed.keywords, vars(value)))
    elif kind in CALLABLES or issubclass(kind, tuple):
        return False
    elif issubclass(kind, type):
        type.__setattr__(value, key, part)
    elif key in _slots(kind):
        _slots(kind)[key].__set__(value, part)
    else:
        object.__getattribute__(value, "__dict__")[key] = part
    return True


def blank(value: Any, parts: Parts, own: list[Any]) -> Any:
    """Make a twin of a mutable `value` that has `parts`. Those in `own` can then be assigned."""
    kind = type(value)
    if kind is FunctionType:
        cells = tuple(CellType() if n in own else cell for n, cell in _cells(value).items())
        twin = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, cells)
        twin.__kwdefaults__ = value.__kwdefaults__
        twin.__name__, twin.__qualname__ = value.__name__, value.__qualname__
        vars(twin).update(vars(value))
        return twin
    if kind in MAPPINGS or kind in SEQUENCES:
        container = copy.copy(value)
        container.clear()
        if kind in MAPPINGS:
            container.update(parts)
        else:
            container.extend(parts.values())
        return container
    instance = object.__new__(kind) if is_plain(kind) else kind()
    for key, part in parts.items():
        assign(instance, key, part)
    return instance


def is_frozen(value: Any) -> bool:
    return type(value) in (MethodType, functools.partial) or issubclass(type(value), tuple)


def assemble(value: Any, parts: Parts) -> Any:
    """Make a twin of a frozen `value` from `parts`."""
    if type(value) is MethodType:
        return MethodType(value.__func__, parts["__self__"])
    if type(value) is functools.partial:
        args = [parts[number] for number in range(len(value.args))]
        named = {key: part for key, part in parts.items() if isinstance(key, str) and key}
        return functools.partial(parts[""], *args, **named)
    return tuple.__new__(type(value), parts.values())


def _cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


@cached
def _slots(kind: type) -> dict[str, MemberDescriptorType]:
    return {
        name: slot
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if isinstance(slot, MemberDescriptorType)
    }
