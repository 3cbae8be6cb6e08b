"""`Shuffle`, `Pack`, `Budget` and `max_wait`."""

import asyncio
import itertools
import json
import queue
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from aioloader import AioLoader, Budget, Pack, Shuffle
from tests.resuming import stored
from tests.support import KINDS, PATIENCE, Numbers, Stream, flat

ALL = pytest.mark.parametrize("kind", KINDS)


@ALL
def test_shuffle_mixes_within_its_window_by_seed_and_epoch(kind):
    def make(seed, **settings):
        return AioLoader(kind(500), 8, transform=[Shuffle(20)], seed=seed, **settings)

    loader = make(0)
    first, second = flat(loader), flat(loader)
    assert sorted(first) == sorted(second) == list(range(500))
    assert all(value < at + 20 for at, value in enumerate(first))
    assert sum(a + 1 == b for a, b in itertools.pairwise(first)) < 60
    assert flat(make(0, num_workers=0)) == first not in (second, flat(make(1)))
    assert (len(loader), len(make(0, drop_last=True))) == (63, 62)
    assert len(list(make(0, drop_last=True))) == 62


def test_a_window_as_long_as_the_data_gives_every_order_alike():
    loader = AioLoader(range(3), 3, num_workers=0, transform=[Shuffle(3)], seed=0)
    orders = [tuple(flat(loader)) for _ in range(300)]
    assert all(30 < orders.count(order) < 70 for order in itertools.permutations(range(3)))


@pytest.mark.parametrize("drop_last", [False, True])
def test_ranks_stay_in_step_through_shuffle(drop_last):
    loaders = [
        AioLoader(range(23), 2, transform=[Shuffle(5)], shard=(rank, 3), drop_last=drop_last)
        for rank in range(3)
    ]
    assert {len(list(loader)) for loader in loaders} == {len(loaders[0])}


@settings(max_examples=40)
@given(
    lengths=st.lists(st.integers(0, 12), max_size=12),
    length=st.integers(1, 9),
    form=st.sampled_from([list, np.int32, torch.tensor, bytes, lambda ids: {"input_ids": ids}]),
)
def test_pack_equals_joining_and_cutting(lengths, length, form):
    counter = itertools.count()
    documents = [list(itertools.islice(counter, count)) for count in lengths]
    ids, positions = flat(documents), flat(map(range, lengths))
    expected = []
    for at in range(0, len(ids) - length + 1, length):
        within = [min(position, n) for n, position in enumerate(positions[at : at + length])]
        expected.append({"input_ids": ids[at : at + length], "position_ids": within})
    blocks = list(AioLoader(documents, None, transform=[form, Pack(length)]))
    assert [{key: part.tolist() for key, part in block.items()} for block in blocks] == expected
    assert all(part.dtype == torch.int64 for block in blocks for part in block.values())


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ("text", "put a tokeniser before it"),
        ({"ids": [1]}, r"this one has \['ids'\]"),
        (torch.ones(1, 4, dtype=torch.int64), "adds a batch dimension"),
        ([0.5], "sequence of integers"),
    ],
)
def test_pack_explains_a_sample_that_it_cannot_take(sample, message):
    with pytest.raises(TypeError, match=message) as raised:
        list(AioLoader([[1], sample], transform=[Pack(4)]))
    assert raised.value.__notes__ == ["aioloader: raised in the Pack stage, at index 1"]


def sentence(index):
    return [index] * min(999, max(1, int(random.Random(index).lognormvariate(4, 0.8))))


@ALL
def test_budget_keeps_to_its_limit_with_little_padding(kind):
    loader = AioLoader(kind(2000, sentence), budget=Budget(4096), collate_fn=list)
    batches = list(loader)
    padded = [len(batch) * max(map(len, batch)) for batch in batches]
    assert max(padded) <= 4096
    assert sorted(flat(batches)) == [sentence(index) for index in range(2000)]
    assert sum(map(len, flat(batches))) > 0.85 * sum(padded) > 0.7 * 4096 * len(batches)
    sizes = [len(batch) for batch in batches[:15]]
    assert sorted(sizes) != sizes != sorted(sizes, reverse=True)
    with pytest.raises(TypeError, match="with budget=, the number of batches is not known"):
        len(loader)


def test_a_sample_over_the_budget_is_an_error_that_names_it():
    def make(**settings):
        return AioLoader(["a", "b" * 9, "c"], budget=Budget(4), collate_fn=list, **settings)

    with pytest.raises(ValueError, match="size 9 is larger than the whole Budget of 4") as raised:
        list(make())
    assert "at index 1" in raised.value.__notes__[0]
    assert list(make(on_error="drop")) == [["a", "c"]]


@pytest.mark.parametrize("sample", [{"input_ids": [1, 2, 3]}, ([1, 2, 3], 0), (torch.ones(3), 0)])
def test_budget_does_not_take_a_records_fields_for_its_size(sample):
    with pytest.raises(TypeError, match="is its number of fields"):
        list(AioLoader([sample], budget=Budget(8)))


@pytest.mark.parametrize("batching", [{"batch_size": 4}, {"budget": Budget(4, lambda _: 1, 4)}])
@pytest.mark.parametrize("awaits", [False, True])
async def test_max_wait_delivers_what_a_quiet_stream_has_given(batching, awaits):
    feed = asyncio.Queue() if awaits else queue.SimpleQueue()

    class Live:
        def __iter__(self):
            return iter(feed.get, None)

    async def live():
        while (item := await feed.get()) is not None:
            yield item

    async with AioLoader(live() if awaits else Live(), max_wait=0.05, **batching) as loader:
        batches = aiter(loader)
        for items in ([1], [2, 3, 4, 5, 6, 7], [8]):
            got = []
            for item in items:
                feed.put_nowait(item)
            while len(got) < len(items):
                got += (await asyncio.wait_for(anext(batches), PATIENCE)).tolist()
            assert got == items
        feed.put_nowait(None)
        assert [batch async for batch in batches] == []


def test_max_wait_leaves_batches_full_while_samples_keep_coming():
    loader = AioLoader(Stream(10), 4, max_wait=PATIENCE)
    assert [len(batch) for batch in loader] == [4, 4, 2]


def test_a_checkpoint_holds_positions_and_only_what_was_held_is_read_again():
    read = []

    def make():
        dataset = Numbers(5000, lambda index: read.append(index) or ("x" * 1000, index))
        return AioLoader(dataset, 10, num_workers=0, transform=[Shuffle(100)], seed=0)

    first, second = make(), make()
    head = flat(indices for _, indices in itertools.islice(first, 300))
    assert len(json.dumps(first.state_dict())) < 4000
    second.load_state_dict(stored(first))
    read.clear()
    rest = flat(indices for _, indices in second)
    assert sorted(head + rest) == list(range(5000))
    assert sorted(read) == sorted(rest)


def test_a_held_sample_that_fails_on_resume_is_reported_and_the_rest_go_on():
    def make(broken):
        dataset = Numbers(30, lambda index: 1 // (index != broken) * index)
        return AioLoader(dataset, 2, transform=[Shuffle(9)], seed=0, on_error="drop")

    first = make(None)
    head = flat(itertools.islice(first, 4))
    second = make(broken := min(set(range(30)) - set(head)))
    second.load_state_dict(stored(first))
    assert sorted([*head, *flat(second), broken]) == list(range(30))
    assert [failure.index for failure in second.stats().failures] == [broken]


def test_a_generator_that_gives_less_on_resume_is_refused():
    first, second = (
        AioLoader(range(9), 2, transform=[lambda n, c=count: (yield from [n] * c), Shuffle(9)])
        for count in (3, 1)
    )
    next(iter(first))
    second.load_state_dict(stored(first))
    with pytest.raises(RuntimeError, match=r"cannot resume: .* did not come again"):
        list(second)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"transform": [Shuffle(5)]}, r"were \[Shuffle\(window=4\), batches\] and are now"),
        ({"transform": None}, r"are now \[none\]"),
        ({"shard": (1, 2)}, "load each rank's own state"),
        ({"steps": 4}, "saved without steps="),
        ({"even": False}, "saved without even=False"),
    ],
)
def test_a_state_from_other_stages_or_another_rank_is_refused(other, message):
    arguments = {"dataset": range(20), "transform": [Shuffle(4)], "shard": (0, 2)}
    first = AioLoader(**arguments)
    next(iter(first))
    with pytest.raises(ValueError, match=message):
        AioLoader(**arguments | other).load_state_dict(stored(first))
