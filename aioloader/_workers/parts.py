"""Takes objects apart and puts them together again, without running any of their code."""

import collections
import contextlib
import functools
import itertools
import struct
from collections.abc import Callable, Container
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    SimpleNamespace,
)
from typing import Any, TypeVar, cast

Parts = dict[Any, Any]

ABSENT: Any = object()
MAPPINGS = (collections.OrderedDict, collections.defaultdict, dict)
SEQUENCES = (list, collections.deque, tuple)

_ATTEMPTS = 16
_HEAP_TYPE = 1 << 9
_POINTER = struct.calcsize("P")

Function = TypeVar("Function", bound=Callable[..., Any])


def cached(function: Function) -> Function:
    """Remember answers about classes, but not so many that short-lived classes pile up."""
    return cast(Function, functools.lru_cache(maxsize=1024)(function))


@cached
def is_plain(kind: type) -> bool:
    """Whether all of an instance's state is in attributes, and none in native code."""
    pointers = len(_slots(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return kind.__basicsize__ <= object.__basicsize__ + _POINTER * pointers and all(
        base.__flags__ & _HEAP_TYPE and isinstance(vars(base).get("__new__"), staticmethod | None)
        for base in kind.__mro__[:-1]
    )


def parts_of(value: Any) -> Parts:
    """An object's attributes, or what a function, method or partial is bound to."""
    kind = type(value)
    if kind is MethodType or kind is BuiltinMethodType:
        return {"__self__": value.__self__}
    if kind is functools.partial:
        return {"": value.func, **dict(enumerate(value.args)), **value.keywords}
    found: Parts = {}
    if kind is FunctionType:
        for name, cell in cells_of(value).items():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                found[name] = cell.cell_contents
        return found
    for name, slot in _slots(kind).items():
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(value)
    if kind.__dictoffset__ and (attributes := attributes_of(value)) is not value:
        found.update(attributes)
    return found


def contents(value: Any) -> Parts:
    """A container's items, without calling a subclass's methods. Otherwise `parts_of`."""
    kind = type(value)
    if issubclass(kind, dict):
        return value.copy() if kind is dict else dict(listed(value))
    if issubclass(kind, SEQUENCES):
        return dict(enumerate(listed(value)))
    return {} if issubclass(kind, set | bytearray) else parts_of(value)


def listed(container: Any, most: int | None = None) -> list[Any]:
    """A container's first items, or a dict's as pairs, while other threads may be changing it.

    Python lists a whole plain dict or list in one step. Anything else may need another attempt.
    """
    base = base_of(type(container))

    def attempt() -> list[Any]:
        items = base.items(container) if issubclass(base, dict) else base.__iter__(container)
        return list(items if most is None else itertools.islice(items, most))

    for _ in range(_ATTEMPTS - 1):
        with contextlib.suppress(RuntimeError):
            return attempt()
    return attempt()


@cached
def base_of(kind: type) -> Any:
    """The built-in container that `kind` derives from."""
    return next(base for base in (*MAPPINGS, *SEQUENCES, set, bytearray) if issubclass(kind, base))


def get(holder: Any, key: Any) -> Any:
    """One part of a container, cell, class or object, or `ABSENT`."""
    kind = type(holder)
    try:
        if issubclass(kind, dict):
            return dict.get(holder, key, ABSENT)
        if issubclass(kind, SEQUENCES):
            return base_of(kind).__getitem__(holder, key)
        if kind is CellType:
            return holder.cell_contents
    except (IndexError, ValueError):
        return ABSENT
    return (vars(holder) if issubclass(kind, type) else parts_of(holder)).get(key, ABSENT)


def assign(holder: Any, key: Any, part: Any) -> bool:
    """Set one part in place, or with `ABSENT` remove it. Return whether that can be done."""
    kind = type(holder)
    if issubclass(kind, dict) and part is ABSENT:
        base_of(kind).pop(holder, key, None)
    elif issubclass(kind, dict | list | collections.deque):
        base_of(kind).__setitem__(holder, key, part)
    elif kind is FunctionType or kind is CellType:
        (holder if kind is CellType else cells_of(holder)[key]).cell_contents = part
    elif kind is functools.partial:
        changed = assemble(holder, {**parts_of(holder), key: part})
        holder.__setstate__((changed.func, changed.args, changed.keywords, vars(holder)))
    elif is_frozen(holder):
        return False
    elif issubclass(kind, type) and part is not ABSENT:
        type.__setattr__(holder, key, part)
    elif issubclass(kind, type):
        with contextlib.suppress(AttributeError):
            type.__delattr__(holder, key)
    else:
        set_attribute(holder, key, part)
    return True


def set_attribute(value: Any, name: str, part: Any) -> None:
    if (slot := _slots(type(value)).get(name)) is None:
        assign(attributes_of(value), name, part)
    elif part is ABSENT:
        with contextlib.suppress(AttributeError):
            slot.__delete__(value)
    else:
        slot.__set__(value, part)


def set_attributes(value: Any, fields: Parts) -> None:
    if _slots(type(value)):
        for name, part in fields.items():
            set_attribute(value, name, part)
    elif fields:
        attributes_of(value).update(fields)


def blank(value: Any) -> Any:
    """An object or container of the same class, with nothing in it."""
    kind = type(value)
    if not issubclass(kind, (dict, list, collections.deque, set, bytearray)):
        return (object if is_plain(kind) else SimpleNamespace).__new__(kind)
    twin = (base := base_of(kind)).__new__(kind)
    if base is collections.deque:
        base.__init__(twin, (), value.maxlen)
    elif base is collections.defaultdict:
        base.__init__(twin, value.default_factory)
    if kind.__dictoffset__ and attributes_of(value) is value:  # Its items are its attributes.
        object.__setattr__(twin, "__dict__", twin)
    return twin


def refill(container: Any, items: Any) -> None:
    """Put `items`, which for a mapping are pairs, in place of what `container` holds."""
    base = base_of(type(container))
    base.clear(container)
    if base is collections.OrderedDict:
        for key, part in items:
            base.__setitem__(container, key, part)
    else:
        (base.update if issubclass(base, dict | set) else base.extend)(container, items)


def items_of(container: Any) -> Any:
    """What `refill` takes to make an equal container."""
    return bytes(container) if issubclass(type(container), bytearray) else listed(container)


def with_cells(function: FunctionType, own: Container[str]) -> FunctionType:
    """A twin of `function` whose variables named in `own` have new, empty cells."""
    cells = tuple(CellType() if n in own else cell for n, cell in cells_of(function).items())
    twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    twin.__name__, twin.__qualname__ = function.__name__, function.__qualname__
    vars(twin).update(vars(function))
    return twin


def is_frozen(value: Any) -> bool:
    return issubclass(type(value), (MethodType, BuiltinMethodType, functools.partial, tuple))


def assemble(value: Any, parts: Parts) -> Any:
    """Make a twin of a frozen `value` from `parts`."""
    kind = type(value)
    if kind is MethodType:
        return MethodType(value.__func__, parts["__self__"])
    if kind is BuiltinMethodType:
        return getattr(parts["__self__"], value.__name__)
    if kind is functools.partial:
        args = [parts[number] for number in range(len(value.args))]
        named = {key: part for key, part in parts.items() if isinstance(key, str) and key}
        return functools.partial(parts[""], *args, **named)
    if hasattr(kind, "n_sequence_fields"):  # A native named tuple, such as those of `torch.max`.
        return kind(parts.values())
    return tuple.__new__(kind, parts.values())


def cells_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def attributes_of(value: Any) -> Any:
    return object.__getattribute__(value, "__dict__")


@cached
def _slots(kind: type) -> dict[str, MemberDescriptorType]:
    return {
        name: slot
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if isinstance(slot, MemberDescriptorType)
    }
