"""Lets torchvision's transforms draw their parameters without entering a Python kernel.

Those entries cost 4% of a JPEG pipeline. So the modules of the transforms in use get a stand-in
for the name `torch`, with three functions that write the numbers which the kernels would have.
Any call but the usual ones goes on to torch, and torch itself is not touched.
"""

import contextlib
import functools
import importlib
import sys
from collections import defaultdict, deque
from collections.abc import Iterable
from ctypes import c_float, c_int64
from types import ModuleType
from typing import Any

import torch
from torch import float32, get_default_dtype
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _len_torch_dispatch_stack,
)
from torch.compiler import is_dynamo_compiling

from aioloader._rng.contexts import RngContext, current
from aioloader._rng.single_draws import begin, write_integer, write_uniform
from aioloader._rng.torch_draws import draw_with

_BATCH = 64
_DTYPES = {c_float: float32, c_int64: torch.int64}

_stock: defaultdict[tuple[Any, Any], deque[tuple[Any, Any]]] = defaultdict(deque)
"""Any thread takes from it, with no lock: a deque's `pop` and `extend` are atomic."""


def adapt(modules: Iterable[str]) -> None:
    for name in modules:
        if name and name.startswith("torchvision.transforms."):
            module: Any = sys.modules.get(name)
            if getattr(module, "torch", None) is torch:
                module.torch = _stand_in()


class _Forwarder(ModuleType):
    def __getattr__(self, name: str) -> Any:
        """Each lookup that ends here has raised an exception, so later ones get a property."""
        value = getattr(torch, name)
        if not name.startswith("__"):
            setattr(_Forwarder, name, property(functools.partial(getattr, torch, name)))
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle sends a lambda from these modules with the globals that it names."""
        return importlib.import_module, ("torch",)


@functools.cache
def _stand_in() -> ModuleType:
    module = _Forwarder("torch.stand_in")  # `torch.compile` knows torch's modules by their name
    for name, function in (("empty", _empty), ("rand", _rand), ("randint", _randint)):
        setattr(module, name, function)
        with contextlib.suppress(AttributeError):  # TorchScript is deprecated, and may go
            jit: Any = torch.jit._builtins
            jit._register_builtin(function, f"aten::{name}")
    return module


def _context() -> RngContext | None:
    """The context that draws go to, unless something else watches or changes torch's calls."""
    if is_dynamo_compiling() or (context := current()) is None or not context.routed:
        return None
    # One look at the thread's dispatch keys would tell the same, at the cost of a kernel.
    watched = (
        _is_torch_function_mode_enabled()
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
    )
    return None if watched or get_default_dtype() is not float32 else context


def _blank(shape: tuple[int, ...], kind: Any) -> tuple[Any, Any]:
    """An unused tensor and its one cell. Made singly, each would release the GIL."""
    stock = _stock[shape, kind]
    while True:
        try:
            return stock.pop()
        except IndexError:
            with torch.inference_mode(False):
                rows = torch.empty(_BATCH, *shape, dtype=_DTYPES[kind])
                made: Any = torch.unbind_copy(rows)  # type: ignore[func-returns-value]
            stock.extend([(out, kind.from_address(out.data_ptr())) for out in made])


def _rand(*args: Any, **kwargs: Any) -> Any:
    if (context := _context()) is None or kwargs:
        return torch.rand(*args, **kwargs)
    if not begin(context):
        return draw_with(context.generator("torch"), torch.rand, args, kwargs)
    if args not in ((1,), ((),)):
        return torch.rand(*args)
    out, cell = _blank(args if args[0] else (), c_float)
    write_uniform(cell, 0.0, 1.0)
    return out


def _randint(*args: Any, **kwargs: Any) -> Any:
    if (context := _context()) is None or len(kwargs) != ("size" in kwargs):
        return torch.randint(*args, **kwargs)
    if not begin(context):
        return draw_with(context.generator("torch"), torch.randint, args, kwargs)
    if 2 <= len(args) + len(kwargs) <= 3:
        low, high, size = (0, *args, *kwargs.values())[-3:]
        if type(low) is type(high) is int and size in ((1,), ()):
            out, cell = _blank(size, c_int64)
            if write_integer(cell, low, high):
                return out
    return torch.randint(*args, **kwargs)


def _empty(*args: Any, **kwargs: Any) -> Any:
    """torchvision follows each `torch.empty(1)` with `uniform_` at once."""
    if (context := _context()) is None or args != (1,) or kwargs or not begin(context):
        return torch.empty(*args, **kwargs)
    out, cell = _blank(args, c_float)
    out.uniform_ = functools.partial(_uniform, out, cell)
    return out


def _uniform(out: Any, cell: c_float, /, *bounds: Any, **kwargs: Any) -> Any:
    del out.uniform_
    if len(bounds) == 2 and not kwargs and write_uniform(cell, *map(float, bounds)):
        return out
    return out.uniform_(*bounds, **kwargs)
