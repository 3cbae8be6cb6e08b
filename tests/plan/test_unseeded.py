"""Without `seed=`, a state from before the first batch or between epochs fixes the next shuffle."""

import pytest
import torch

from aioloader import AioLoader, Shuffle
from tests.resuming import stored
from tests.sources import Shuffled, draw, shards
from tests.support import Numbers, flat

LOADERS = {
    "shuffle=True": lambda: AioLoader(Numbers(30, draw), 4, shuffle=True),
    "persistent": lambda: AioLoader(range(30), 4, True, num_workers=2, persistent_workers=True),
    "Shuffle": lambda: AioLoader(range(30), 4, transform=[Shuffle(9)]),
    "shards": lambda: AioLoader(shards(), 4, shuffle=True),
    "stream": lambda: AioLoader(Shuffled(), 4),
}


@pytest.mark.parametrize("epochs", [0, 1])
@pytest.mark.parametrize("name", LOADERS)
def test_the_next_pass_is_the_one_that_the_saving_loader_made(name, epochs):
    torch.manual_seed(0)
    with LOADERS[name]() as loader:
        for _ in range(epochs):
            list(loader)
        state, due = stored(loader), flat(loader)
    for seed in (None, 0, 1):  # The generator has run on, starts again, or is unrelated.
        if seed is not None:
            torch.manual_seed(seed)
        with LOADERS[name]() as resumed:
            resumed.load_state_dict(state)
            assert stored(resumed) == state
            assert flat(resumed) == due
            assert seed != 1 or flat(resumed) != due


def test_a_state_saved_after_iter_keeps_the_loaded_shuffle():
    first, second, third = (LOADERS["shuffle=True"]() for _ in range(3))
    state, due = stored(first), flat(first)
    second.load_state_dict(state)
    batches = iter(second)
    third.load_state_dict(stored(second))
    assert flat(third) == flat(batches) == due


@pytest.mark.parametrize("restores_first", [False, True])
def test_a_program_that_restores_the_generator_makes_its_own_draws(restores_first):
    def run(loaders):
        torch.rand(5)
        return [flat(loader) for loader in loaders]

    loaders = [LOADERS["shuffle=True"]() for _ in range(2)]
    states, generator = [stored(loader) for loader in loaders], torch.get_rng_state()
    due = run(loaders)
    if restores_first:
        torch.set_rng_state(generator)
    for loader, state in zip(loaders, states, strict=True):
        loader.load_state_dict(state)
    torch.set_rng_state(generator)
    assert run(loaders) == due and due[0] != due[1]
