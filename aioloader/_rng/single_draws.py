"""Kernels that draw one uniform number without a generator, or a second call into torch.

Most augmentation draws its parameters one at a time: `torch.rand(1)`, `torch.randint(n, (1,))`.
Between two image decodes everything runs from a cold cache, so these touch as little code as they
can. Even a `hashlib` call for each number costs 3% of a JPEG pipeline.
"""

from collections.abc import Callable
from ctypes import c_float, c_int64
from typing import Any

from torch import Generator, Tensor, float32, int64
from torch._C import _len_torch_dispatch_stack

from aioloader._rng.contexts import RngContext, current

Kernel = Callable[..., Any]

_NAME = "single draws"
_WORD = 2**64 - 1
_SPARE = slice(5016, 5024)
"""`normal_x` in a CPU generator's state, which torch writes as zero and never reads."""


def _uniform(general: Kernel) -> Kernel:
    def kernel(out: Tensor, low: float = 0.0, high: float = 1.0, generator: Any = None) -> Any:
        address = generator is None and out.dtype is float32 and _address(out)
        if address and write_uniform(c_float.from_address(address), low, high):
            return out
        return general(out, low, high, generator=generator)

    return kernel


def _integer(general: Kernel) -> Kernel:
    def kernel(out: Tensor, low: int, high: Any, generator: Any = None) -> Any:
        address = generator is None and high is not None and out.dtype is int64 and _address(out)
        if address and write_integer(c_int64.from_address(address), low, high):
            return out
        return general(out, low, high, generator=generator)

    return kernel


SHORTCUTS = {"uniform_": _uniform, "random_.from": _integer}
"""By op. Each is given the kernel to fall back on."""


def _address(out: Tensor) -> int:
    """Where to write the number, or 0 if `out` must be filled from a generator."""
    context = current()
    if context is None or not begin(context) or _len_torch_dispatch_stack():
        return 0
    try:
        single = type(out) is Tensor and out.numel() == 1 and out.is_cpu and not out.requires_grad
        return out.data_ptr() if single else 0
    except RuntimeError:  # it has no memory of its own, as under vmap
        return 0


def begin(context: RngContext) -> int:
    """The state of the context's stream of single draws, or 0 if they come from a generator."""
    if context.imitates or not context.routed:
        return 0
    if context.made is None:
        context.made = {}
    state: int | None = context.made.get(_NAME)
    if state is None:
        state = context.made[_NAME] = (
            context.key + context.position * 0xD1B54A32D192ED03
        ) & _WORD or 1
    return state


def write_uniform(cell: c_float, low: float, high: float) -> bool:
    """Draw from the stream that was begun. Return False for bounds left to torch."""
    if not -1e37 < low < high < 1e37:
        return False
    cell.value = low + (high - low) * (_bits() >> 40) * 2.0**-24
    if cell.value >= high:  # by rounding
        cell.value = low
    return True


def write_integer(cell: c_int64, low: int, high: int) -> bool:
    """Likewise. In a wider range, the remainder would be biased."""
    if not (0 < high - low <= 2**32 and abs(low) < 2**62):
        return False
    cell.value = low + _bits() % (high - low)
    return True


def _bits() -> int:
    """The next 64 bits, by SplitMix64. Stored checkpoints depend on these values."""
    made: Any = current().made  # type: ignore[union-attr]
    bits: int = (made[_NAME] + 0x9E3779B97F4A7C15) & _WORD
    made[_NAME] = bits
    bits = ((bits ^ bits >> 30) * 0xBF58476D1CE4E5B9) & _WORD
    bits = ((bits ^ bits >> 27) * 0x94D049BB133111EB) & _WORD
    return bits ^ bits >> 31


def save(context: RngContext) -> Tensor:
    """The state of the context's torch generator, with that of its single draws inside."""
    state: Tensor = context.generator("torch").get_state()
    state.numpy()[_SPARE] = list(begin(context).to_bytes(8, "little"))
    return state


def adopt(context: RngContext, generator: Generator, saved: Tensor | None = None) -> None:
    """Draw from `generator`. Single draws do too, as in torch, unless `save` made its state."""
    context.adopt("torch", generator)
    context.adopt(_NAME, 0 if saved is None else int.from_bytes(saved[_SPARE].tolist(), "little"))


def has_room(state: Tensor) -> bool:
    return len(state) == 5056 and not state[_SPARE].any()
