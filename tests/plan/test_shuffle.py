"""The seeded shuffle: a permutation, uniform, and tied to seed and epoch alone."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import WeightedRandomSampler

from aioloader import AioLoader
from aioloader._plan.permutation import Permutation
from tests.support import flat


def order(length, seed, epoch=0):
    return Permutation(length, seed, epoch)[np.arange(length)]


def assert_uniform(counts, cells):
    """Pearson's statistic lies within 4.5 standard deviations of its mean."""
    observed = np.zeros(cells)
    observed[: len(counts)] = list(counts.values())
    statistic = ((observed - observed.mean()) ** 2 / observed.mean()).sum()
    assert statistic < cells - 1 + 4.5 * math.sqrt(2 * (cells - 1))


@given(st.integers(0, 50) | st.integers(4090, 20_000), st.integers(-(2**70), 2**70))
def test_it_is_a_permutation(length, seed):
    assert np.array_equal(np.sort(order(length, seed)), np.arange(length))


@pytest.mark.parametrize("length", [2, 3, 4, 5])
@pytest.mark.parametrize("vary", ["seed", "epoch"])
def test_every_order_of_a_tiny_dataset_is_equally_likely(length, vary):
    orders = (order(length, **{"seed": 0, vary: number}) for number in range(3000))
    assert_uniform(Counter(map(tuple, orders)), math.factorial(length))


@pytest.mark.parametrize("length", [4097, 10**6, 10**12])
def test_pairs_of_positions_are_uniform_and_independent(length):
    positions = np.array([0, 1, math.isqrt(length) + 1, length - 1])
    cells = np.array([Permutation(length, s, 0)[positions] * 6 // length for s in range(2500)])
    for a, b in itertools.combinations(range(4), 2):
        assert_uniform(Counter(zip(cells[:, a], cells[:, b], strict=True)), 36)


def test_neighbours_in_one_shuffle_are_independent():
    cells = order(200_000, 1) * 20 // 200_000
    assert_uniform(Counter(zip(cells[::2], cells[1::2], strict=True)), 400)


def test_neighbouring_seeds_and_epochs_share_no_shuffle():
    assert len({tuple(order(30, seed, epoch)) for seed in range(9) for epoch in range(9)}) == 81


def test_a_huge_dataset_needs_no_table():
    batch = next(iter(AioLoader(range(10**15), batch_size=64, shuffle=True, seed=0)))
    assert len(set(batch.tolist())) == 64
    assert batch.max() > 10**14


@pytest.mark.parametrize(
    "arguments", [{"shuffle": True}, {"sampler": WeightedRandomSampler([1] * 30, 30)}]
)
def test_order_depends_on_seed_and_epoch_alone(arguments):
    def passes(global_seed):
        torch.manual_seed(global_seed)
        before = torch.get_rng_state()
        loader = AioLoader(range(30), batch_size=1 + global_seed, seed=4, **arguments)
        seen = [flat(loader) for _ in range(3)]
        assert torch.equal(torch.get_rng_state(), before)
        return seen

    assert passes(0) == passes(6)
    assert len({tuple(epoch) for epoch in passes(0)}) == 3


def test_a_pass_that_delivered_advances_the_epoch_and_set_epoch_overrides():
    expected = [order(30, 4, epoch).tolist() for epoch in range(9)]
    loader = AioLoader(range(30), batch_size=5, shuffle=True, seed=4)
    iter(loader)
    assert next(iter(loader)).tolist() == expected[0][:5]
    assert flat(loader) == expected[1]
    for _ in range(2):
        loader.set_epoch(5)
        assert flat(loader) == list(loader.sampler) == expected[5]
    assert flat(loader) == expected[6]
    batches = iter(loader)
    loader.sampler.set_epoch(2)  # after iter(), and on the sampler only, as Lightning does
    assert flat(batches) == expected[2]
    with pytest.raises(ValueError, match="epoch must be at least 0"):
        loader.set_epoch(-1)
