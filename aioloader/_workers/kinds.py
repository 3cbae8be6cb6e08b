"""Sorts objects by what a worker must do to have one to itself. Only the class decides."""

import collections
import enum
import functools
import numbers
import sys
import threading
from asyncio import AbstractEventLoop
from collections.abc import Iterator
from concurrent.futures import Executor
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any
from weakref import ProxyTypes, ref

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from aioloader._rng import generators
from aioloader._rng.global_draws import Routed
from aioloader._rng.kept_generators import Kept
from aioloader._workers import handles
from aioloader._workers.parts import cached, is_plain, parts_of

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
CONTAINERS = (dict, list, collections.deque, set, bytearray)
CACHE: Any = type(functools.lru_cache(len))
LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition)

THREAD_SAFE = frozenset(
    """
    _abc _asyncio _contextvars _ctypes _queue _ssl _struct _thread _weakrefset abc asyncio
    concurrent contextvars ctypes dataclasses datetime decimal importlib inspect ipaddress logging
    multiprocessing operator os pathlib posix queue re socketserver ssl subprocess sys threading
    typing unittest uuid zipfile zoneinfo
    aiobotocore aiohttp anyio azure boto3 botocore dask distributed faiss filelock fsspec gcsfs
    google grpc h5py hdfs httpcore httpx huggingface_hub jinja2 llvmlite lmdb loguru minio numba
    obstore onnxruntime pandas pfio polars pyarrow pymongo ray redis regex _regex requests s3fs
    s3transfer scipy sentencepiece shapely sqlalchemy tensorstore tiktoken tokenizers tqdm trio
    urllib3 uvloop xarray zarr
    """.split()  # noqa: SIM905
)
"""Packages whose objects threads may share, apart from tables and those in `handles`."""

FOUNDATION = sys.stdlib_module_names | {"PIL", "aioloader", "numpy", "torch"}
"""Packages whose variables hold no state of a dataset's, and no generator but the global ones."""

WELL_KNOWN = (FOUNDATION | THREAD_SAFE).union(
    """
    _pytest albucore albumentations av cv2 einops faker imageio imgaug joblib kornia lhotse librosa
    lightning lightning_fabric markupsafe matplotlib monai networkx nibabel nltk packaging pydicom
    pytest pytorch_lightning rdkit safetensors skimage sklearn soundfile sympy threadpoolctl
    tifffile timm torch_geometric torchaudio torchio torchvision transformers typing_extensions
    webdataset yaml
    """.split()  # noqa: SIM905
)
"""Packages whose own variables are only caches and registries, and so are not compared."""

_NATIVE_SAFE = frozenset(
    {"builtins", "functools", "pybind11_builtins", "numpy", "torch", "types", "weakref", "PIL"}
)
_NEVER_COPIED = (
    *(type, ModuleType, enum.Enum, BaseException, str, bytes, frozenset, numbers.Number),
    *(DataLoader, Executor, AbstractEventLoop, threading.Thread, np.generic, torch.Size, Routed),
    *ProxyTypes,
)
_FUNCTIONS = (FunctionType, MethodType, BuiltinMethodType, functools.partial, CACHE)


class Kind(enum.Enum):
    SHARED = enum.auto()
    """It cannot change, or it was made for threads to share."""
    CONTAINER = enum.auto()
    TUPLE = enum.auto()
    OBJECT = enum.auto()
    """All of its state is in attributes."""
    FUNCTION = enum.auto()
    ARRAY = enum.auto()
    IMAGE = enum.auto()
    TABLE = enum.auto()
    GENERATOR = enum.auto()
    """A random generator."""
    ITERATOR = enum.auto()
    TOKENIZER = enum.auto()
    REFERENCE = enum.auto()
    COPYABLE = enum.auto()
    """A native object that can copy itself."""
    HANDLE = enum.auto()
    """A file, connection or reader. Whether it is unsafe depends on the instance."""
    NATIVE = enum.auto()
    """Nothing is known of it, so it is unsafe."""
    STAND_IN = enum.auto()


class StandIn:
    """Takes the place, for one worker, of data that is too large to copy."""

    __slots__ = ()

    def _real(self) -> Any:
        """Return the worker's own object of the real type, copying the data if need be."""
        raise NotImplementedError


def package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


@cached
def kind_of(kind: type) -> Kind:
    by_base = (
        (StandIn, Kind.STAND_IN),
        (_NEVER_COPIED, Kind.SHARED),
        ((Kept, *generators.KINDS), Kind.GENERATOR),
        ((np.ndarray, torch.Tensor), Kind.ARRAY),
        (_FUNCTIONS, Kind.FUNCTION),
        (tuple, Kind.TUPLE),
        (CONTAINERS, Kind.CONTAINER),
        (ref, Kind.REFERENCE),
        (SimpleNamespace, Kind.OBJECT),
    )
    found = next((found for bases, found in by_base if issubclass(kind, bases)), None)
    return found or _by_behaviour(kind)


def _by_behaviour(kind: type) -> Kind:
    package = package_of(kind)
    if handles.is_unsafe_kind(kind):
        return Kind.HANDLE
    if hasattr(kind, "getbands") and hasattr(kind, "tobytes"):
        return Kind.IMAGE
    if hasattr(kind, "iloc") and ("pandas", "NDFrame") in handles.names_of(kind):
        return Kind.TABLE
    if ("tokenizers", "Tokenizer") in handles.names_of(kind):
        return Kind.TOKENIZER
    draws = str(kind.__module__).startswith("scipy.stats")  # A distribution holds a generator.
    if (package in THREAD_SAFE and not draws) or issubclass(kind, threading.local):
        return Kind.SHARED
    if is_plain(kind):
        ours = package == "aioloader" and not (is_dataset(kind) or is_callable(kind))
        return Kind.SHARED if ours else Kind.OBJECT
    if issubclass(kind, Iterator):
        return Kind.ITERATOR
    if hasattr(kind, "__deepcopy__") and package != "torch":
        return Kind.COPYABLE
    if kind is memoryview:
        return Kind.HANDLE
    compiled = hasattr(kind, "__get__") or kind.__name__ in ("fortran", "nb_func")
    return Kind.SHARED if package in _NATIVE_SAFE or compiled else Kind.NATIVE


@cached
def is_callable(kind: type) -> bool:
    return any("__call__" in vars(base) for base in kind.__mro__)


@cached
def is_dataset(kind: type) -> bool:
    indexed = hasattr(kind, "__getitem__") and hasattr(kind, "__len__")
    return issubclass(kind, Dataset) or (indexed and not hasattr(kind, "keys"))


@cached
def acts(kind: type) -> bool:
    """Whether it is a dataset, transform or function, as opposed to data or a helper."""
    found = kind_of(kind)
    doer = found is Kind.OBJECT and (is_dataset(kind) or is_callable(kind))
    return doer or found in (Kind.FUNCTION, Kind.TOKENIZER)


def has_lock(fields: dict[Any, Any]) -> bool:
    return any(issubclass(kind, LOCKS) for kind in map(type, fields.values()))


def stays_shared(value: Any, fields: dict[Any, Any]) -> bool:
    """Whether a plain object is a client with a lock, or a constant that is known by identity."""
    kind = type(value)
    if acts(kind) or hasattr(kind, "__iter__"):
        return False
    if fields:
        return has_lock(fields)
    module = sys.modules.get(kind.__module__)
    return id(value) in map(id, [*getattr(module, "__dict__", {}).values(), *vars(kind).values()])


def is_shared_method(value: Any) -> bool:
    """Whether it is a method of a global random generator, or one such as `seen.append`.

    The only use of holding a container's method is to reach the container of whoever passed it.
    """
    owner = value.__self__ if type(value) in (MethodType, BuiltinMethodType) else None
    fills = type(value) is BuiltinMethodType and value.__name__ in ("append", "add", "extend")
    return fills or generators.is_global(owner)


def is_flat(values: Any) -> bool:
    """Whether nothing in `values` needs a copy."""
    if ATOMS.issuperset(map(type, values)):
        return True
    first = kind_of(type(next(iter(values))))
    return first is Kind.SHARED and all(kind_of(k) is first for k in set(map(type, values)))


def is_unsafe(value: Any) -> bool:
    """Whether it can neither be copied nor be used by two threads at once."""
    kind = kind_of(type(value))
    if kind is Kind.HANDLE:
        return not value.readonly if type(value) is memoryview else handles.is_unsafe(value)
    if kind is Kind.IMAGE:  # An image that has yet to be decoded reads from an open file.
        return bool(parts_of(value).get("tile")) and getattr(value, "fp", None) is not None
    if issubclass(type(value), AbstractEventLoop):
        return not (value.is_running() or value.is_closed())
    return kind is Kind.NATIVE


def describe_unsafe(path: str, value: Any) -> str:
    name = type(value).__name__
    if kind_of(type(value)) is Kind.NATIVE:
        return f"{path} is a native {name} object, which threads may not be able to share"
    return f"{path} is an open {name}, which threads cannot share"
