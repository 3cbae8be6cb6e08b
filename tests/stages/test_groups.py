"""`group_by=`: batches of samples that have the same key."""

import collections
import itertools
import random
import threading

import numpy as np
import pytest
import torch

from aioloader import AioLoader, Budget
from tests.isolation.tools import global_states
from tests.resuming import Planted
from tests.support import KINDS, PATIENCE, Numbers, Stream, flat


def third(value):
    return value % 3


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("drop_last", [False, True])
def test_full_batches_come_as_they_fill_and_remainders_last(kind, drop_last):
    loader = AioLoader(kind(11), 3, collate_fn=list, group_by=third, drop_last=drop_last)
    assert list(loader) == [[0, 3, 6], [1, 4, 7], [2, 5, 8]] + [[9], [10]] * (not drop_last)


@pytest.mark.parametrize("batching", [{"batch_size": 4}, {"budget": Budget(4, lambda _: 1, 8)}])
@pytest.mark.parametrize("draw", [lambda: random.randrange(3), lambda: torch.randint(3, ())])
def test_a_key_that_is_drawn_follows_the_seed(draw, batching):
    def make(seed=0):
        return AioLoader(
            range(30), collate_fn=list, seed=seed, group_by=lambda _: draw(), **batching
        )

    before = global_states()
    expected = list(make())
    assert list(make()) == expected != list(make(1))
    assert global_states() == before
    head = list(itertools.islice(stopped := make(), 3))
    (resumed := make()).load_state_dict(stopped.state_dict())
    assert head + list(resumed) == expected


def test_images_of_several_shapes_stack():
    images = [torch.zeros(2, 1 + n % 2) for n in range(8)]
    loader = AioLoader(images, 4, group_by=lambda image: image.shape)
    assert [batch.shape for batch in loader] == [(4, 2, 1), (4, 2, 2)]


@pytest.mark.parametrize("wrap", [torch.tensor, np.array, lambda n: [n, torch.tensor([n])]])
def test_tensors_arrays_and_lists_are_keys_by_their_values(wrap):
    loader = AioLoader(range(4), 2, collate_fn=list, group_by=lambda n: wrap(n % 2))
    assert list(loader) == [[0, 2], [1, 3]]


def test_under_a_budget_only_each_groups_last_batch_is_unfilled():
    dice = random.Random(0)
    samples = [(n, dice.randrange(7)) for n in range(500)]
    budget = Budget(40, lambda _: 4, window=32)
    batches = list(AioLoader(samples, budget=budget, group_by=lambda s: s[1], collate_fn=list))
    assert sorted(flat(batches)) == samples
    assert all(len({group for _, group in batch}) == 1 and len(batch) <= 10 for batch in batches)
    short = collections.Counter(batch[0][1] for batch in batches if len(batch) < 10)
    assert set(short.values()) == {1}


def test_max_wait_delivers_groups_that_are_not_full():
    received = threading.Event()
    stream = Stream(3, lambda n: n if n < 2 or received.wait(PATIENCE) else None)
    batches = iter(AioLoader(stream, 9, collate_fn=list, group_by=third, max_wait=0.01))
    assert [next(batches), next(batches)] == [[0], [1]]
    received.set()
    assert list(batches) == [[2]]


def test_a_key_that_fails_is_that_samples_error():
    def key(value):
        if value == 2:
            raise Planted
        return 0

    assert flat(AioLoader(Stream(4), 2, group_by=key, on_error="drop")) == [0, 1, 3]
    with pytest.raises(Planted, match="at index 2"):
        list(AioLoader(range(4), 2, group_by=key))


@pytest.mark.parametrize("key", [{}, float("nan")])
def test_a_key_that_can_equal_no_other_is_refused(key):
    with pytest.raises(TypeError, match="group_by must give a key"):
        list(AioLoader(range(4), 2, group_by=lambda _: key))


@pytest.mark.parametrize("batching", [{"batch_size": 2}, {"budget": Budget(9000, window=4)}])
def test_open_groups_must_fit_in_the_memory_bound(batching):
    dataset = Numbers(99, lambda n: bytes(1000 + n))
    with pytest.raises(ValueError, match="fewer different keys"):
        list(AioLoader(dataset, group_by=len, max_buffer_bytes=20_000, **batching))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"batch_size": None}, ValueError, "give a batch_size"),
        ({"batch_sampler": [[0]]}, ValueError, "which group_by= would undo"),
        ({"shard": (0, 2)}, ValueError, "with group_by=, ranks could end at different steps"),
        ({"group_by": "shape"}, TypeError, "function of one sample"),
    ],
)
def test_combinations_that_cannot_work(arguments, error, message):
    with pytest.raises(error, match=message):
        AioLoader(range(4), **{"group_by": third} | arguments)


def test_the_length_is_not_known_and_a_state_without_groups_is_refused():
    loader, plain = AioLoader(range(9), 2, group_by=third), AioLoader(range(9), 2)
    with pytest.raises(TypeError, match="group_by="):
        len(loader)
    next(iter(plain))
    with pytest.raises(ValueError, match="batches by group"):
        loader.load_state_dict(plain.state_dict())
