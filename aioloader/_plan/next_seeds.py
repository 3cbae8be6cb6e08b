"""Lets a state from between passes fix the next shuffle of a loader that has no `seed=`.

Such a loader draws its seeds from torch's global generator. A state records what those draws would
be, without making them. A program that restores the generator too needs no help, and may draw from
it before the pass begins, as for a second loader. So the record then goes unused.
"""

from typing import NamedTuple, Self

import torch

from aioloader._plan.orders import draw_seed

_MOST_SEEDS_A_PASS = 3
_LANDMARK_DISTANCE = 4096


class NextSeeds(NamedTuple):
    seeds: tuple[int, ...]
    landmark: int
    """The number that the generator would have given `_LANDMARK_DISTANCE` draws after the save."""
    draws_at_load: int | None = None
    """What `draws_since_save` gave when the state was loaded."""

    @classmethod
    def peek(cls) -> Self:
        generator = _copy_of_global()
        seeds = tuple(draw_seed(generator) for _ in range(_MOST_SEEDS_A_PASS))
        return cls(seeds, int(_numbers_ahead()[-1]))

    def draws_since_save(self) -> int | None:
        """How far the global generator is past the point of the save, or `None` if not near it."""
        places = (_numbers_ahead().numpy() == self.landmark).nonzero()[0]
        return _LANDMARK_DISTANCE - int(places[-1]) if len(places) else None

    def loaded(self) -> "NextSeeds":
        return self._replace(draws_at_load=self.draws_since_save())

    def generator_was_restored(self) -> bool:
        """Whether the program set the generator back to the save, before the load or since."""
        then, now = self.draws_at_load, self.draws_since_save()
        return now is not None and (then is None or then == 0 or now < then)


def _copy_of_global() -> torch.Generator:
    return torch.Generator().set_state(torch.default_generator.get_state())


def _numbers_ahead() -> torch.Tensor:
    numbers = torch.empty(_LANDMARK_DISTANCE + 1, dtype=torch.int32, device="cpu")
    return numbers.random_(generator=_copy_of_global())
