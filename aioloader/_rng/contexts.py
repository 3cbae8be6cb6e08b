"""The random generators of the sample, batch or worker that the running code serves."""

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

import numpy as np

from aioloader._compat import patching
from aioloader._rng import generators, seed_sequences
from aioloader._rng.generators import Kind
from aioloader._util.seeds import derive, derive_each

T = TypeVar("T")

STATE_METHODS = frozenset({"seed", "setstate", "set_state", "get_state"})
"""Any other method of a generator only draws."""
_FEW = 16
_THREADS = ("threads",)

Pool = dict[Hashable, Any]
"""The generators that one worker keeps for its samples, by their names in a context."""

KEPT: "WeakValueDictionary[Hashable, Any]" = WeakValueDictionary()
"""The stand-ins for generator objects, by their names in a context."""


class RngContext:
    """Generators keyed by `key` and `position`, each made on first use.

    A loop over samples reuses one context: it sets `position` and resets `made` to `None`.
    """

    __slots__ = ("key", "made", "position", "routed", "seeded")
    imitates = False
    """Its draws must equal those of a real generator in a known state."""

    def __init__(self, key: int, position: int = 0, routed: bool = True) -> None:
        self.key = key
        self.position = position
        self.routed = routed
        self.made: dict[Hashable, Any] | None = None
        self.seeded: tuple[Hashable, ...] = ()

    def seed(self, kind: Kind, salt: str = "") -> int:
        return derive(self.key, self.position, kind, salt)

    def create(self, kind: Kind, salt: str) -> Any:
        return generators.create(kind, self.seed(kind, salt))

    def generator(self, kind: Kind, name: Hashable = None, salt: str = "") -> Any:
        """Return the stand-in for a global generator, or for the generator object `name`."""
        if self.made is None:
            self.made = {}
        generator = self.made.get(name or kind)
        if generator is None:
            generator = self.made[name or kind] = self.create(kind, salt)
        return generator

    def for_thread(self) -> "RngContext":
        """The context of the next thread or task that the sample's code starts."""
        made = self.made = self.made or {}
        made[_THREADS] = number = made.get(_THREADS, 0) + 1
        return RngContext(derive(self.key, self.position, "thread", number), 0, self.routed)

    def adopt(self, name: Hashable, generator: Any) -> None:
        """Use `generator`, which user code has seeded, from here on."""
        self.made = {**(self.made or {}), name: generator}
        self.seeded = tuple({*self.seeded, name})

    def go_back(self, made: dict[Hashable, Any], seeded: tuple[Hashable, ...]) -> None:
        """Forget the seeding since it had these."""
        self.made, self.seeded = made, seeded

    def dump(self) -> dict[str, Any]:
        """The states of the global generators' stand-ins that outlast a sample."""
        made = self.made or {}
        names = [name for name in (made if self.imitates else self.seeded) if isinstance(name, str)]
        return {n: made[n] if isinstance(made[n], int) else generators.dump(made[n]) for n in names}

    def load(self, states: dict[Any, Any]) -> None:
        """Go on from what `dump` gave, and forget whatever has been seeded since."""
        self.made = {
            name: state if isinstance(state, int) else generators.revive(name, state)
            for name, state in states.items()
        }
        self.seeded = tuple(states)


class ChunkRngContext(RngContext):
    """For a loop over samples. It seeds the generators of `pool` again, instead of making any.

    Once the worker has drawn, the seeds of all the samples are made together.
    """

    __slots__ = ("_pool", "_positions", "_seeds")

    def __init__(self, key: int, positions: Sequence[int], routed: bool, pool: Pool) -> None:
        super().__init__(key, 0, routed)
        self._positions, self._pool = positions, pool
        self._seeds: dict[tuple[int, Kind, str], dict[int, Any]] = {}

    def generator(self, kind: Kind, name: Hashable = None, salt: str = "") -> Any:
        made, name = self.made, name or kind
        if made is None:
            made = self.made = {}
        elif name in made:
            return made[name]
        seeds = self._seeds.get((self.key, kind, salt)) or self._seeds_of(kind, name, salt)
        seed, generator = seeds.get(self.position), self._pool.get(name)
        if kind == "rng" or generator is None or (seed is None and kind == "numpy"):
            # Code may keep a `numpy.random.Generator`, so that is never used for another sample.
            generator = generators.create(kind, (kind == "rng" and seed) or self.seed(kind, salt))
            self._pool[name] = generator
        else:
            generators.reseed(generator, kind, seed or self.seed(kind, salt))
        made[name] = generator
        return generator

    def _seeds_of(self, kind: Kind, name: Hashable, salt: str) -> dict[int, Any]:
        many: Any = ()
        if name in self._pool and len(self._positions) >= _FEW:
            many = derive_each(self.key, self._positions, kind, salt)
            if kind == "rng":
                many = seed_sequences.prepare(many)
            elif kind == "numpy":
                many = map(generators.pcg_state, seed_sequences.states_of(many).tolist())
        seeds = self._seeds[self.key, kind, salt] = dict(zip(self._positions, many, strict=False))
        return seeds


def for_chunk(
    key: int, positions: Sequence[int], slots: Sequence[int], routed: bool, pool: Pool
) -> RngContext:
    """A context for a loop over `slots`. `pool` is the worker's own."""
    whole = len(slots) == len(positions) or len(slots) < _FEW
    chosen = positions[: len(slots)] if whole else [positions[slot] for slot in slots]
    return ChunkRngContext(key, chosen, routed, pool)


class WorkerRngContext(RngContext):
    """Generators seeded as DataLoader seeds them in worker `position` from base seed `key`."""

    __slots__ = ()
    imitates = True

    def generator(self, kind: Kind, name: Hashable = None, salt: str = "") -> Any:
        if salt and name not in (self.made or ()):
            self.made = {**(self.made or {}), name: KEPT[name].fork()}
        return super().generator(kind, name, salt)

    def for_thread(self) -> RngContext:
        """The threads of a process share its generators."""
        return self

    def create(self, kind: Kind, salt: str) -> Any:
        if salt or kind == "rng":
            return super().create(kind, salt)
        if kind == "numpy":
            entropy = [self.position, self.key & 0xFFFFFFFF, self.key >> 32, 0]
            return np.random.RandomState(np.random.SeedSequence(entropy).generate_state(4))
        return generators.create(kind, self.key + self.position)


RNG_CONTEXT: ContextVar[RngContext | None] = ContextVar("aioloader.rng", default=None)
current = RNG_CONTEXT.get
"""For code that runs at each draw. Python calls a method of an imported name far more slowly."""


def routing() -> RngContext | None:
    """The context that draws go to, or `None` where they belong to the program."""
    context = RNG_CONTEXT.get()
    return context if context is not None and context.routed else None


def rng() -> np.random.Generator:
    """Return the `numpy.random.Generator` of the sample being loaded.

    In a collate function or `__getitems__`, it is the batch's.
    """
    context = RNG_CONTEXT.get()
    if context is None:
        raise RuntimeError(
            "aioloader.rng() works only in code that an AioLoader is running: a dataset, "
            "transform or collate function. Elsewhere, use numpy.random.default_rng()"
        )
    return cast(np.random.Generator, context.generator("rng"))


def call(
    context: RngContext, kind: Kind, name: Hashable, salt: str, method: str, args: Any, kw: Any
) -> Any:
    """Call `method` on the context's stand-in for a `random` or `numpy.random` generator."""
    if method in ("seed", "setstate", "set_state"):
        if all(value is None for value in (*args, *kw.values())):
            return None  # asks for fresh entropy, which the sample's stream already is
        generator = np.random.RandomState(0) if kind == "numpy" else generators.create(kind, 0)
        if method == "set_state" and isinstance(state := (*args, *kw.values())[0], dict):
            generator = np.random.RandomState(getattr(np.random, state["bit_generator"])(0))
        getattr(generator, method)(*args, **kw)
        context.adopt(name, generator)
        return None
    generator = context.generator(kind, name, salt)
    if method == "get_state" and not isinstance(generator._bit_generator, np.random.MT19937):
        # Callers expect the legacy tuple, which only the Mersenne Twister has.
        generator = as_twister(generator)
        context.made = {**(context.made or {}), name: generator}
    return getattr(generator, method)(*args, **kw)


def as_twister(generator: np.random.RandomState) -> np.random.RandomState:
    return np.random.RandomState(generator.randint(2**32, size=4, dtype=np.uint32))


def run_in(context: RngContext | None, action: Callable[..., T], *args: Any) -> T:
    """Call `action` with its draws sent to `context`, which not even Ctrl-C can leave in place."""
    variables = copy_context()
    variables.run(RNG_CONTEXT.set, context)
    try:
        patching.hold(variables.run)
        return variables.run(action, *args)
    finally:
        patching.release(variables.run)
