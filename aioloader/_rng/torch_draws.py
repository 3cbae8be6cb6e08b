"""Routes torch's CPU draws, and its seeding functions, to the current context.

Every random op ends in one of a few kernels that take a `generator`. A wrapper for each is
registered under a spare dispatch key, which is switched on only for threads that run the
loader's work. Other ops, and other threads, never reach it.
"""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.utils import _python_dispatch

from aioloader._compat import patching
from aioloader._compat.patching import redirect
from aioloader._rng import generators, single_draws
from aioloader._rng.contexts import RNG_CONTEXT, RngContext, routing
from aioloader._rng.single_draws import SHORTCUTS, Kernel
from aioloader._util.errors import warn

RANDOM_OPS = (
    "_sample_dirichlet",
    "_standard_gamma",
    "bernoulli",
    "bernoulli_",
    "binomial",
    "cauchy_",
    "exponential_",
    "geometric_",
    "log_normal_",
    "multinomial",
    "normal",
    "normal_",
    "poisson",
    "random_",
    "randperm",
    "rrelu_with_noise",
    "rrelu_with_noise_",
    "uniform_",
)
_FILLING = frozenset({"normal_", "random_", "random_.from", "random_.to", "uniform_"})
"""The ops behind `randn`, `randint` and `rand`."""
_KEY_NAME = "TESTING_ONLY_GenericMode"
"""Not a backend's key: under one of those, ops would run their generic kernels, not the CPU's."""
_C: Any = torch._C
_exclude = _C._dispatch_tls_set_dispatch_key_excluded
_DEFAULT: int = torch.default_generator._cdata  # type: ignore[attr-defined]

kept: "WeakValueDictionary[int, Any]" = WeakValueDictionary()
"""Routed generator objects by native address, which is all that a kernel sees of them."""

_key: Any = None
_libraries: list[torch.library.Library] = []  # registrations last as long as these


class _Thread(threading.local):
    def __init__(self) -> None:
        self.users: set[object] = set()


_thread = _Thread()


def install() -> None:
    global _key
    _redirect_seeding()
    redirect(asyncio.to_thread, _to_thread)
    try:
        key = _C._parse_dispatch_key(_KEY_NAME)
        _register(key)
        _key = key
        _verify()
        redirect(_python_dispatch._push_mode, _push_mode)
    except Exception as error:
        _key = None
        warn(
            f"cannot route the random draws of torch {torch.__version__} ({error!r}). They come "
            "from its global generator, so they are not reproducible with more than one worker. "
            "Use num_workers=0, or draw from aioloader.rng()"
        )


def is_installed() -> bool:
    return _key is not None


@contextlib.contextmanager
def switched_on(wanted: bool = True) -> Iterator[None]:
    """Route this thread's draws. Uses may overlap in any order, as tasks on a loop do."""
    if not wanted:
        yield
        return
    user, users = object(), _thread.users
    try:
        switch_on(user)
        yield
    finally:
        users.discard(user)
        switch_off(user)


def switch_on(user: object) -> None:
    _thread.users.add(user)
    patching.hold(user)
    if _key is not None:
        _C._dispatch_tls_set_dispatch_key_included(_key, True)


def switch_off(user: object) -> None:
    """End `user`'s use on this thread, however far an interrupt let it get."""
    users = _thread.users
    users.discard(user)
    patching.release(user)
    if _key is not None:
        _C._dispatch_tls_set_dispatch_key_included(_key, bool(users))


def _register(key: Any) -> None:
    others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend((others, aten))
    others.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
    # Operators such as torch.cond dispatch in Python, and know nothing of that fallback.
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
    for operator in list(torch._ops._higher_order_ops.values()):
        operator.fallthrough(key)
    for name in RANDOM_OPS:
        for schema in _C._jit_get_schemas_for_operator(f"aten::{name}"):
            arguments = [argument.name for argument in schema.arguments]
            overload = f"{name}.{schema.overload_name}".rstrip(".")
            if "generator" in arguments and _C._dispatch_has_kernel_for_dispatch_key(
                f"aten::{overload}", "CPU"
            ):
                op = functools.cache(functools.partial(_op, name, schema.overload_name))
                if keyless := overload in _FILLING:
                    kernel = _keyless_kernel(getattr(_C.TensorBase, name), key)
                    kernel = SHORTCUTS[overload](kernel) if overload in SHORTCUTS else kernel
                else:
                    kernel = _kernel(op, arguments.index("generator"), key)
                # Library.impl would also inspect the stack and validate names, at 100x the cost.
                aten.m.impl(overload, _KEY_NAME, kernel, not keyless)  # type: ignore[union-attr]


def _op(name: str, overload: str) -> Any:
    return getattr(getattr(torch.ops.aten, name), overload or "default")


def _kernel(op: Callable[[], Any], place: int, key: Any) -> Kernel:
    cpu = _C.DispatchKey.CPU

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if keys.has(cpu) and place < len(args):
            args = (*args[:place], _generator_for(args[place]), *args[place + 1 :])
        elif keys.has(cpu):
            kwargs["generator"] = _generator_for(kwargs.get("generator"))
        return op().redispatch(keys.remove(key), *args, **kwargs)

    return kernel


def _keyless_kernel(method: Kernel, key: Any) -> Kernel:
    """For a method that fills its tensor. Being passed the keys costs more than a shortcut."""

    def kernel(out: torch.Tensor, *args: Any, generator: Any = None) -> Any:
        try:  # torch's guard object for this mask would add half a microsecond to each draw.
            _exclude(key, True)
            with _C.DisableTorchFunction():
                chosen = _generator_for(generator) if out.is_cpu else generator
                return method(out, *args, generator=chosen)
        finally:
            _exclude(key, False)

    return kernel


def draw_with(generator: torch.Generator, function: Kernel, args: Any, kwargs: Any) -> Any:
    """Call one of torch's functions with `generator`, without entering a kernel of ours."""
    with _C._SetExcludeDispatchKeyGuard(_key, True):
        return function(*args, generator=generator, **kwargs)


def _generator_for(given: Any) -> Any:
    context = routing()
    # A dispatch mode, such as a tracer, sees the call as it was made.
    if context is None or _C._len_torch_dispatch_stack():
        return given
    if given is None or given._cdata == _DEFAULT:
        return context.generator("torch")
    routed = kept.get(given._cdata)
    return given if routed is None else routed.current()


def _verify() -> None:
    before = torch.default_generator.get_state()
    if not single_draws.has_room(torch.Generator().get_state()):
        raise RuntimeError("its generators keep their state in an unknown layout")
    context = RngContext(0)
    token = RNG_CONTEXT.set(context)
    try:
        with switched_on():
            drawn = torch.rand(2, device="cpu")
    finally:
        RNG_CONTEXT.reset(token)
    if not torch.equal(drawn, torch.rand(2, device="cpu", generator=context.create("torch", ""))):
        torch.default_generator.set_state(before)
        raise RuntimeError("a test draw missed the sample's generator")


def _push_mode(original: Any, mode: Any) -> None:
    """torch masks the key while a dispatch mode runs an op, as in a compiled graph's first call."""
    tracer = getattr(mode, "_mode_key", None) is not None
    if routing() is not None and not tracer and "__torch_dispatch__" not in vars(mode):
        mode.__torch_dispatch__ = MethodType(_unmasked, mode)
    original(mode)


def _unmasked(mode: Any, *args: Any, **kwargs: Any) -> Any:
    with _C._SetExcludeDispatchKeyGuard(_key, False):
        return type(mode).__torch_dispatch__(mode, *args, **kwargs)


async def _to_thread(original: Any, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`asyncio.to_thread` carries the context over, but not the thread's dispatch key."""
    if routing() is None:
        return await original(func, *args, **kwargs)

    def call() -> Any:
        with switched_on():
            return func(*args, **kwargs)

    return await original(call)


def _redirect_seeding() -> None:
    def in_context(action: Callable[..., Any]) -> Callable[..., Any]:
        def replacement(original: Any, *args: Any, **kwargs: Any) -> Any:
            context = routing() if is_installed() else None
            return (
                original(*args, **kwargs) if context is None else action(context, *args, **kwargs)
            )

        return replacement

    def manual_seed(context: RngContext, seed: Any) -> Any:
        single_draws.adopt(context, generators.create("torch", int(seed)))
        return context.generator("torch")

    def seed(context: RngContext) -> int:
        fresh = int(
            torch.empty((), dtype=torch.int64).random_(generator=context.generator("torch"))
        )
        manual_seed(context, fresh)
        return fresh

    def set_rng_state(context: RngContext, new_state: torch.Tensor) -> None:
        single_draws.adopt(context, torch.Generator().set_state(new_state), new_state)

    actions: dict[str, Callable[..., Any]] = {
        "manual_seed": manual_seed,
        "seed": seed,
        "set_rng_state": set_rng_state,
        "get_rng_state": single_draws.save,
        "initial_seed": lambda context: context.generator("torch").initial_seed(),
    }
    for name, action in actions.items():
        redirect(getattr(torch.random, name), in_context(action))
    # Accelerators' generators are the trainer's alone.
    for backend in ("cuda", "xpu", "mps"):
        for name in ("manual_seed", "manual_seed_all", "seed", "seed_all", "set_rng_state"):
            function = getattr(getattr(torch, backend, None), name, None)
            if isinstance(function, FunctionType) and function.__closure__ is None:
                redirect(function, in_context(lambda *args, **kwargs: None))
