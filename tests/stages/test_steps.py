"""`steps=` and `even=False`."""

import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

from aioloader import AioLoader, Pack
from tests.resuming import stored
from tests.sources import N, Shuffled, StatefulSampler
from tests.support import KINDS, AsyncStream, Numbers, Stream, flat

ORDERS = {
    "seeded": lambda: {"dataset": range(N), "shuffle": True, "seed": 1},
    "unseeded": lambda: {"dataset": range(N), "shuffle": True},
    "sampler": lambda: {"dataset": range(N), "sampler": data.SubsetRandomSampler(range(N))},
    "by epoch": lambda: {"dataset": range(N), "sampler": data.DistributedSampler(range(N), 1, 0)},
    "stateful": lambda: {"dataset": range(N), "sampler": StatefulSampler()},
    "stream": lambda: {"dataset": Shuffled()},
    "streams": lambda: {"dataset": Shuffled(), "num_workers": 3},
}


@pytest.mark.parametrize("name", ORDERS)
def test_further_rounds_are_whole_and_reshuffled_and_batches_full(name):
    loader = AioLoader(**ORDERS[name](), batch_size=4, steps=N)
    batches = list(loader)
    assert [len(batch) for batch in batches] == [4] * len(loader) == [4] * N
    samples = list(map(int, flat(batches)))
    rounds = [tuple(samples[at : at + N]) for at in range(0, 4 * N, N)]
    assert [sorted(each) for each in rounds] == [list(range(N))] * 4
    assert len(set(rounds)) == 4


@pytest.mark.parametrize("kind", KINDS)
def test_a_pass_that_is_cut_short_begins_as_a_whole_one_and_counts_as_an_epoch(kind):
    cut, whole = (
        AioLoader(kind(40, lambda n: n + random.random()), 4, seed=0, steps=steps)
        for steps in (3, None)
    )
    for _ in range(2):
        assert flat(cut) == flat(whole)[:12]


def test_nothing_is_fetched_beyond_the_last_step():
    read = []
    assert len(list(AioLoader(Numbers(999, read.append), 4, steps=3, collate_fn=len))) == 3
    assert sorted(read) == list(range(12))


@pytest.mark.parametrize("kind", KINDS)
def test_ranks_take_the_same_steps_whatever_their_stages_give(kind):
    for rank in range(3):
        stages = [lambda n: [n] * n * (n % 3), Pack(5)]
        dataset = kind(12, lambda n: max(n, 1) if n % 3 else 1)
        loader = AioLoader(dataset, 2, transform=stages, shard=(rank, 3), steps=7)
        assert len(list(loader)) == len(loader) == 7


def test_a_batch_that_loses_every_sample_is_no_step():
    dataset = Numbers(4, lambda n: n // (n != 2))
    assert flat(AioLoader(dataset, on_error="drop", shard=(0, 2), steps=3)) == [0, 0, 0]


def test_steps_go_on_at_another_world_size():
    def make(rank, world):
        return AioLoader(range(12), 2, shuffle=True, seed=0, shard=(rank, world), steps=5)

    ranks = [make(rank, 3) for rank in range(3)]
    seen = flat(flat(itertools.islice(loader, 2)) for loader in ranks)
    for rank in range(2):
        loader = make(rank, 2)
        loader.load_state_dict(stored(ranks[0]))
        seen += flat(loader)
    assert sorted(seen) == sorted([*range(12)] * 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: {"dataset": []}, "the sampler gives no index"),
        (lambda: {"dataset": [1], "sampler": iter([0])}, "the sampler gives no index"),
        (lambda: {"dataset": Stream(0)}, "the stream gave no item"),
        (lambda: {"dataset": iter([1, 2])}, "the stream gave no item"),
        (lambda: {"dataset": range(9), "transform": [lambda _: (yield from ())]}, "gave nothing"),
    ],
)
def test_steps_that_cannot_be_reached_are_an_error(arguments, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        list(AioLoader(**arguments(), batch_size=64, steps=5))


@settings(max_examples=60)
@given(
    length=st.integers(1, 20),
    world=st.integers(1, 5),
    batch_size=st.integers(1, 4),
    source=st.sampled_from(["shuffle", "sampler", Stream, AsyncStream]),
)
def test_uneven_ranks_give_each_sample_once(length, world, batch_size, source):
    arguments = {
        "shuffle": {"dataset": range(length), "shuffle": True},
        "sampler": {"dataset": range(length), "sampler": data.SubsetRandomSampler(range(length))},
    }.get(source) or {"dataset": source(length)}
    shares = []
    for rank in range(world):
        loader = AioLoader(**arguments, batch_size=batch_size, shard=(rank, world), even=False)
        batches = list(loader)
        assert len(batches) == len(loader)
        shares += flat(batches)
    assert sorted(shares) == list(range(length))


def test_a_distributed_sampler_cannot_be_uneven():
    with pytest.raises(ValueError, match="Remove the DistributedSampler"):
        AioLoader(range(4), sampler=data.DistributedSampler(range(4), 2, 0), shard=True, even=False)


def test_a_state_from_beyond_the_last_step_is_refused():
    loader = AioLoader(range(9), steps=9)
    list(itertools.islice(loader, 2))
    with pytest.raises(ValueError, match="is from step 2 of its pass"):
        AioLoader(range(9), steps=1).load_state_dict(stored(loader))
