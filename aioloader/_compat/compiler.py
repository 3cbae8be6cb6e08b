"""Keeps `torch.compile` out of the routing code.

After a graph break, it takes up each function that is called as a graph of its own, our kernels
included, and then fails on a generator or treats a sample's stream as a constant. Code that is
marked here can still be traced as part of its caller.
"""

import contextlib
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch


def exempt(code: CodeType) -> None:
    """Mark `code` and the functions defined in it. Importing `torch._dynamo` takes a second."""
    with contextlib.suppress(AttributeError):  # this private API must not stop every loader
        frames: Any = torch._C._dynamo.eval_frame
        if hasattr(frames, "skip_code"):  # torch 2.6
            frames.skip_code(code)
        else:
            strategy = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
            frames.set_code_exec_strategy(code, frames._FrameExecStrategy(*strategy))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            exempt(constant)


def exempt_module(module: ModuleType) -> None:
    values = list(vars(module).values())
    own = [value for value in values if getattr(value, "__module__", None) == module.__name__]
    own += [part for value in own if isinstance(value, type) for part in vars(value).values()]
    for value in own:
        if isinstance(value, FunctionType):
            exempt(value.__code__)
