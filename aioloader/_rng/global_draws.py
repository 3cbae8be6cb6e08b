"""Routes the module-level functions of `random` and `numpy.random` to the current context."""

import pkgutil
import random
from collections.abc import Callable
from typing import Any

import numpy as np
from torch.compiler import is_dynamo_compiling

from aioloader._compat import patching
from aioloader._rng import kept_generators
from aioloader._rng.contexts import STATE_METHODS, call, current
from aioloader._rng.generators import GLOBALS, Kind
from aioloader._util.errors import warn

_NUMPY_ALIASES = {"seed": "seed", "ranf": "random_sample", "sample": "random_sample"}

_programs_calls = 0
"""Moves when the program itself draws, so that `LeakWatch` does not blame the dataset."""


class Routed:
    """Stands in for one function. It equals the original, which `torch.compile` looks up."""

    def __init__(self, original: Any, address: str) -> None:
        self.__wrapped__ = original
        self.__doc__ = original.__doc__
        self.__module__ = original.__module__
        self._address = address

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    @staticmethod
    def of(original: Any, kind: Kind, method: str, address: str) -> "Routed":
        """Each has a class of its own, whose `__call__` is a closure: that is the cheapest call."""
        namespace = {"__call__": _routing(kind, method)}
        routed: Routed = type("Routed", (Routed,), namespace)(original, address)
        return routed

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other is self or bool(other == self.__wrapped__)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._address,)

    def __deepcopy__(self, memo: Any) -> "Routed":
        return self


def _routing(kind: Kind, method: str) -> Callable[..., Any]:
    draws = method not in STATE_METHODS
    draw = getattr(type(GLOBALS[kind]), method)

    def routed(self: Routed, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            context = current()
            if context is not None and context.routed:
                if not draws:
                    return call(context, kind, kind, "", method, args, kwargs)
                made = context.made
                generator = (made and made.get(kind)) or context.generator(kind)
                return draw(generator, *args, **kwargs) if args or kwargs else draw(generator)
            global _programs_calls
            _programs_calls += 1
        return self.__wrapped__(*args, **kwargs)

    return _random if (kind, method) == ("python", "random") else routed


def _random(self: Routed) -> Any:
    """`random.random` is often called for each token, and packing arguments would cost a third."""
    if not is_dynamo_compiling():
        context = current()
        if context is not None and context.routed:
            made = context.made
            return ((made and made.get("python")) or context.generator("python")).random()
        global _programs_calls
        _programs_calls += 1
    return self.__wrapped__()


def install() -> None:
    modules: tuple[tuple[Kind, Any], ...] = (("python", random), ("numpy", np.random))
    for kind, module in modules:
        aliases = _NUMPY_ALIASES if kind == "numpy" else {}
        for name in module.__all__:
            function = getattr(module, name)
            if name in aliases or getattr(function, "__self__", None) is GLOBALS[kind]:
                address = f"{module.__name__}:{name}"
                patching.replace(
                    function, Routed.of(function, kind, aliases.get(name, name), address)
                )
    # scikit-learn and scipy take this object when they are given no seed.
    patching.replace(GLOBALS["numpy"], kept_generators.stand_in(GLOBALS["numpy"], ""))


class LeakWatch:
    """Reports draws that reach a global generator by a way that cannot be routed.

    It looks at the generators before and after a wait for a batch, when the trainer is not
    drawing.
    """

    def __init__(self) -> None:
        self._calls = _programs_calls
        self._before = self._states()

    def report(self) -> bool:
        moved = [name for name, state in self._states().items() if state != self._before[name]]
        if self._calls != _programs_calls or not moved:
            return False
        warn(
            f"something drew from the global generator of {' and '.join(moved)} while a batch was "
            "loading, by a way that cannot be routed to the sample, so those draws are not "
            "reproducible. Usual causes: a function that was bound early, or scipy.stats, in "
            "async code, a library's rare branch or the call that first imports it. Import it at "
            "the top and call it through its module, or pass aioloader.rng() as the random state"
        )
        return True

    @staticmethod
    def _states() -> dict[str, object]:
        legacy = GLOBALS["numpy"].get_state(legacy=False)["state"]
        return {
            "random": GLOBALS["python"].getstate(),
            "numpy.random": [np.asarray(part).tobytes() for part in legacy.values()],
        }
