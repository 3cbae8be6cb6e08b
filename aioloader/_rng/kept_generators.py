"""Stand-ins for generator objects that a dataset or transform keeps, such as `self.rng`.

Inside the loader's work a stand-in draws from a stream of the current sample. Anywhere else it
is the generator that it replaced, and it pickles as that generator.
"""

import copy
import itertools
import pickle
import random
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch

from aioloader._rng import generators, torch_draws
from aioloader._rng.contexts import KEPT, STATE_METHODS, call, routing
from aioloader._rng.generators import Kind

_numbers = itertools.count(1)


class Kept:
    kind: Kind
    original: Any
    salt: str
    name: Hashable
    """With no salt, it stands for a global generator, and shares that one's name and stream."""

    def current(self) -> Any:
        context = routing()
        return (
            self.original if context is None else context.generator(self.kind, self.name, self.salt)
        )

    def fork(self) -> Any:
        """A plain generator in the state that this one has outside the loader's work."""
        return copy.deepcopy(self.original)

    def __eq__(self, other: object) -> bool:
        """Faker tells its shared generator from an instance's own by comparing them."""
        return self.original is (other.original if isinstance(other, Kept) else other)

    def __hash__(self) -> int:
        return hash(self.original)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return pickle.loads, (pickle.dumps(self.current()),)


def _forward(method: str) -> Callable[..., Any]:
    def forwarded(self: Kept, *args: Any, **kwargs: Any) -> Any:
        context = routing()
        if context is None:
            return getattr(self.original, method)(*args, **kwargs)
        if draws:
            return getattr(context.generator(self.kind, self.name, self.salt), method)(
                *args, **kwargs
            )
        return call(context, self.kind, self.name, self.salt, method, args, kwargs)

    draws = method not in STATE_METHODS
    forwarded.__name__ = method
    return forwarded


def _forwarding(base: type, kind: Kind) -> type:
    names = [n for n in dir(base) if not n.startswith("_") and callable(getattr(base, n))]
    namespace: dict[str, Any] = {name: _forward(name) for name in names}
    if kind == "rng":
        namespace["bit_generator"] = property(lambda self: self.current().bit_generator)
    return type(base.__name__, (Kept, base), {**namespace, "kind": kind, "__module__": __name__})


class _KeptTorch(Kept, torch.Generator):
    """Ops read a torch generator natively, so outside a context this one holds the state itself."""

    kind: Kind = "torch"

    def _target(self) -> Any:
        return self.current() if routing() else super()

    def fork(self) -> Any:
        return torch.Generator().set_state(torch.Generator.get_state(self))

    def manual_seed(self, seed: int) -> Any:
        self._target().manual_seed(seed)
        return self

    def seed(self) -> int:
        return self.initial_seed() if routing() else super().seed()

    def initial_seed(self) -> int:
        return int(self._target().initial_seed())

    def get_state(self) -> Any:
        return self._target().get_state()

    def set_state(self, _new_state: torch.Tensor) -> Any:
        self._target().set_state(_new_state)
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return torch.Generator().set_state(self.get_state()).__reduce__()


_FORWARDING = {
    kind: _forwarding(base, kind) for base, kind in generators.KINDS.items() if kind != "torch"
}


def can_stand_in(generator: Any) -> bool:
    """The kernels know torch's global generator, and draws on a GPU are not routed."""
    if isinstance(generator, torch.Generator):
        return generator.device.type == "cpu" and not generators.is_global(generator)
    return True


def stand_in(generator: Any, salt: str) -> Any:
    """Wrap `generator`. Stand-ins with equal `salt` give equal draws within a sample."""
    kind = generators.KINDS[type(generator)]
    kept: Any
    if kind == "torch":
        kept = _KeptTorch()
        torch.Generator.set_state(kept, generator.get_state())
        torch_draws.kept[kept._cdata] = kept
    elif kind == "python":
        kept = random.Random.__new__(_FORWARDING[kind])
    else:
        # numpy's own functions look at the global generator's bits without calling it.
        kept = _FORWARDING[kind](np.random.PCG64(0) if salt else generator._bit_generator)
    kept.original, kept.salt = generator, salt
    kept.name = next(_numbers) if salt else kind
    KEPT[kept.name] = kept
    return kept


def forked(generator: Any) -> Any:
    """What a forked worker has in place of `generator`. The global ones stay, and are routed."""
    if isinstance(generator, Kept):
        return generator.fork() if generator.salt else generator
    if generators.is_global(generator):
        return stand_in(generator, "") if can_stand_in(generator) else generator
    if isinstance(generator, torch.Generator):
        on_cpu = generator.device.type == "cpu"
        return torch.Generator().set_state(generator.get_state()) if on_cpu else generator
    return generator if isinstance(generator, random.SystemRandom) else copy.deepcopy(generator)
