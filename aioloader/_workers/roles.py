"""Tells datasets, transforms and their helpers from bulk data and clients, by class."""

import enum
import sys
import threading
from asyncio import AbstractEventLoop
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from functools import cached_property
from threading import Thread
from types import CodeType, FunctionType, ModuleType, SimpleNamespace

from torch.utils.data import DataLoader, Dataset

from aioloader._workers.handles import is_unsafe, names_of
from aioloader._workers.parts import MAPPINGS, Parts, cached, is_plain, parts_of
from aioloader._workers.statements import asks_for_keys, sets_attributes

_BULK_PACKAGES = {"dask", "h5py", "numpy", "pandas", "polars", "pyarrow", "scipy", "xarray", "zarr"}
_NEVER_COPIED = (type, ModuleType, enum.Enum, DataLoader, Executor, AbstractEventLoop, Thread)
_FEW = 8
_CONSTRUCTORS = ("__init__", "__post_init__", "__setstate__")
_ASSIGNS = compile("self.value = value", "<cached_property>", "exec")

LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.local)


class Role(enum.Enum):
    SHARED = enum.auto()
    DATASET = enum.auto()
    TRANSFORM = enum.auto()
    HELPER = enum.auto()


def package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


@cached
def role_of(kind: type, holder_package: str) -> Role:
    """Classify an object that is held by code from `holder_package`."""
    if kind is SimpleNamespace:
        return Role.HELPER
    package = package_of(kind)
    if not is_plain(kind) or issubclass(kind, _NEVER_COPIED) or package in _BULK_PACKAGES:
        return Role.SHARED
    if issubclass(kind, Dataset):
        return Role.DATASET
    own = is_users(kind.__module__)
    if package in sys.stdlib_module_names and not own:
        return Role.SHARED
    if hasattr(kind, "__getitem__") and hasattr(kind, "__len__") and not issubclass(kind, Mapping):
        return Role.TRANSFORM if _is_callable(kind) else Role.DATASET
    if _is_callable(kind):
        return Role.TRANSFORM
    return Role.HELPER if own or package == holder_package else Role.SHARED


def has_lock(fields: Parts) -> bool:
    """An object with a lock of its own was made to be shared between threads."""
    return any(issubclass(type(part), LOCKS) for part in fields.values())


def has_class_lock(kind: type) -> bool:
    fields = (type(part) for base in kind.__mro__[:-1] for part in list(vars(base).values()))
    return any(hasattr(each, "acquire") and hasattr(each, "release") for each in fields)


def can_be_copied(value: object) -> bool:
    """Whether a new object with the same attributes can stand in for it."""
    kind = type(value)
    if kind is SimpleNamespace:
        return True
    if not is_plain(kind) or issubclass(kind, _NEVER_COPIED) or is_unsafe(value):
        return False
    own = package_of(kind) not in sys.stdlib_module_names or issubclass(kind, Mapping)
    return own and not has_lock(parts_of(value))


def is_record(value: object) -> bool:
    """Whether it is an object that only holds data, so that a copy of it is as good."""
    kind = type(value)
    acts = (
        issubclass(kind, Dataset | BaseException) or _is_callable(kind) or hasattr(kind, "__del__")
    )
    return not acts and can_be_copied(value) and bool(parts_of(value))


def wrapped_handles(value: object) -> Parts:
    """The unsafe handles that an object keeps in its own attributes, with no lock beside them."""
    if not is_plain(type(value)) or issubclass(type(value), _NEVER_COPIED):
        return {}
    fields = parts_of(value)
    safe = has_lock(fields) or package_of(type(value)) == "multiprocessing"
    return {} if safe else {k: part for k, part in fields.items() if is_unsafe(part)}


def holds_handle(value: object, depth: int = 2) -> bool:
    """Whether `value` is an unsafe handle, or a small container or reader with one in it."""
    kind = type(value)
    if is_unsafe(value):
        return True
    if kind in MAPPINGS or kind is list or issubclass(kind, tuple):
        if len(value) > _FEW:  # type: ignore[arg-type]
            return False
    elif role_of(kind, "") is Role.SHARED:
        return bool(wrapped_handles(value))
    return depth > 0 and any(holds_handle(part, depth - 1) for part in parts_of(value).values())


def is_native_tokenizer(kind: type) -> bool:
    """Hugging Face's Rust tokenizer keeps each call's truncation and padding as its state."""
    return ("tokenizers", "Tokenizer") in names_of(kind)


@cached
def changes_itself(kind: type) -> bool:
    """Whether a method other than the constructor assigns an attribute."""
    return any(map(sets_attributes, _code_of(kind)))


@cached
def is_memo(kind: type, attribute: str) -> bool:
    """Whether a method asks if `attribute` has a key."""
    return any(asks_for_keys(code, attribute) for code in _code_of(kind))


def _code_of(kind: type) -> Iterator[CodeType]:
    for base in kind.__mro__:
        for name, member in vars(base).items() if package_of(base) != "torch" else ():
            if isinstance(member, cached_property):
                yield _ASSIGNS
            function = member.fget if isinstance(member, property) else member
            while isinstance(function, FunctionType) and name not in _CONSTRUCTORS:
                yield function.__code__
                function = vars(function).get("__wrapped__")


def _is_callable(kind: type) -> bool:
    return any("__call__" in vars(base) for base in kind.__mro__)


@cached
def is_users(module: str) -> bool:
    """Whether a module is the program's own, as opposed to installed or standard."""
    if module.partition(".")[0] in sys.stdlib_module_names:
        return False
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    return "site-packages" not in path and "dist-packages" not in path
