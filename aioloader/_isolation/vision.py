"""Lets torchvision's transforms draw their parameters without entering a Python kernel.

Those entries cost 4% of a JPEG pipeline. So the modules of the transforms in use get a stand-in
for the name `torch`, with three functions that write the numbers which the kernels would have.
Any call but the usual ones goes on to torch, and torch itself is not touched.
"""

import functools
import sys
from collections.abc import Iterable
from types import MethodType, ModuleType
from typing import Any

import torch
from torch import empty, float32, get_default_dtype, int64
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _len_torch_dispatch_stack,
)
from torch.compiler import is_dynamo_compiling

from aioloader._isolation.scope import SCOPE
from aioloader._isolation.single_draws import begin, write_integer, write_uniform

_SINGLE = (1, (1,), ())


def adapt(modules: Iterable[str]) -> None:
    for name in modules:
        if name and name.startswith("torchvision.transforms."):
            module: Any = sys.modules.get(name)
            if getattr(module, "torch", None) is torch:
                module.torch = _stand_in()


@functools.cache
def _stand_in() -> ModuleType:
    module = ModuleType("torch.stand_in")  # `torch.compile` knows torch's modules by their name
    functions = {"empty": _empty, "rand": _rand, "randint": _randint}
    vars(module).update(functions, __getattr__=functools.partial(getattr, torch))
    jit: Any = torch.jit._builtins
    for name, function in functions.items():
        jit._register_builtin(function, f"aten::{name}")
    return module


def _applies() -> bool:
    if is_dynamo_compiling() or (scope := SCOPE.get()) is None:
        return False
    # One look at the thread's dispatch keys would tell the same, at the cost of a kernel.
    watched = (
        _is_torch_function_mode_enabled()
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
    )
    return not watched and get_default_dtype() is float32 and bool(begin(scope))


def _rand(*args: Any, **kwargs: Any) -> Any:
    if not (_applies() and len(args) == 1 and args[0] in _SINGLE) or kwargs:
        return torch.rand(*args, **kwargs)
    out = empty(*args)
    write_uniform(out.data_ptr(), 0.0, 1.0)
    return out


def _randint(*args: Any, **kwargs: Any) -> Any:
    if _applies() and len(kwargs) == ("size" in kwargs) and 2 <= len(args) + len(kwargs) <= 3:
        low, high, size = (0, *args, *kwargs.values())[-3:]
        if type(low) is type(high) is int and type(size) is tuple and size in _SINGLE:
            out = empty(size, dtype=int64)
            if write_integer(out.data_ptr(), low, high):
                return out
    return torch.randint(*args, **kwargs)


def _empty(*args: Any, **kwargs: Any) -> Any:
    """torchvision follows each `torch.empty(1)` with `uniform_` at once."""
    if not (_applies() and args == (1,)) or kwargs:
        return torch.empty(*args, **kwargs)
    out: Any = empty(1)
    out.uniform_ = MethodType(_uniform, out)
    return out


def _uniform(out: Any, *bounds: Any, **kwargs: Any) -> Any:
    del out.uniform_
    if len(bounds) == 2 and not kwargs and write_uniform(out.data_ptr(), *map(float, bounds)):
        return out
    return out.uniform_(*bounds, **kwargs)
