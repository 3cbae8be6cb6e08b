"""Draws of a stream that saves its own state, and so is not replayed on resume."""

from collections.abc import Container, Hashable
from typing import Any

from aioloader._rng import generators, single_draws
from aioloader._rng.contexts import RngContext, as_twister


class ItemRngContext(RngContext):
    """Generators keyed by the item's number. Those that the stream seeded itself go on."""

    __slots__ = ("_kept", "_resuming", "first", "opening")

    def __init__(self, key: int, routed: bool) -> None:
        super().__init__(key, -1, routed)
        self.first: int | None = None
        """The position of the iterator's first item."""
        self.opening: frozenset[str] = frozenset()
        """Generators used on the way to that item and never since, as for an opening shuffle."""
        self._resuming = False
        self._kept: Container[Hashable] | None = None

    def begin_round(self) -> None:
        self.first, self.opening, self._resuming = None, frozenset(), False

    def resume(self, states: dict[str, Any] | None, first: int, opening: frozenset[str]) -> None:
        """`states` is `None` for a checkpoint that does not say what the stream had seeded."""
        if states is not None:
            self.load(states)
        self._kept, self.first, self.opening, self._resuming = states, first, opening, True

    def begin_item(self, position: int) -> None:
        self.position = position
        if self.made:
            self.made = {name: self.made[name] for name in self.seeded}
        if self._resuming and self.opening:
            # The body of __iter__ runs again on the way to this item, and must shuffle as before.
            first = RngContext(self.key, self.first or 0, self.routed)
            single_draws.begin(first)
            for kind in generators.KINDS.values():
                if kind in self.opening:
                    first.generator(kind)
            again = {name: g for name, g in (first.made or {}).items() if name in self.opening}
            self.made = again | (self.made or {})

    def end_item(self) -> None:
        if self._resuming:
            self._resuming = False
            if self._kept is not None:  # what the stream set only to resume must not go on
                self.seeded = tuple(name for name in self.seeded if name in self._kept)
        elif self.first is None:
            drawn = (name for name in self.made or () if name not in self.seeded)
            self.first = self.position
            self.opening = frozenset(name for name in drawn if isinstance(name, str))
        elif self.opening and self.made:
            self.opening = self.opening.difference(self.made)

    def adopt(self, name: Hashable, generator: Any) -> None:
        if self._resuming and name == "numpy":
            # numpy saves a stand-in as another kind of generator, whose draws would differ.
            untouched = as_twister(self.create("numpy", ""))
            if generators.dump(generator) == generators.dump(untouched):
                return
        super().adopt(name, generator)
