"""`loader.origins()`: which samples of the source the latest batch was made from."""

import json
from pathlib import Path

import pytest
import torch
from torch.utils.data import TensorDataset

from aioloader import AioLoader, Budget, Mix, Pack, Shuffle, Stage
from aioloader.datasets import Shards
from tests.resuming import Planted, stored
from tests.sources import shards
from tests.support import KINDS, Batched, Numbers, Stream

SETTINGS = [
    {},
    {"shard": (1, 2), "even": False},
    {"transform": [Stage(list, batch=4), Shuffle(5)]},
    {"group_by": lambda value: value % 2},
    {"batch_size": 1, "budget": Budget(9, lambda value: value % 4 + 1)},
]


def not_4(value):
    if value == 4:
        raise Planted
    return value


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("kind", [*KINDS, Batched])
def test_an_index_or_a_position_for_each_sample(kind, settings):
    loader = AioLoader(kind(11), **{"batch_size": 3, "collate_fn": list} | settings)
    assert loader.origins() == []
    pairs = [(batch, loader.origins()) for batch in loader]
    assert pairs and all(batch == origins for batch, origins in pairs)
    assert loader.origins() == pairs[-1][0]


def test_a_batch_that_is_gathered_at_once():
    loader = AioLoader(TensorDataset(torch.arange(9)), 4, shuffle=True)
    assert all(batch.tolist() == loader.origins() for (batch,) in loader)


def twice(value):
    yield from (value, value)


@pytest.mark.parametrize("stages", [[], [Shuffle(3)], [twice]])
@pytest.mark.parametrize("on_error", ["drop", "replace"])
def test_a_sample_that_failed_is_absent_and_its_substitute_is_named(on_error, stages):
    loader = AioLoader(Numbers(9, not_4), 2, transform=stages, on_error=on_error, seed=0)
    for batch in loader:
        assert set(loader.origins()) == set(batch.tolist())


def test_a_batch_that_raises_leaves_the_one_before():
    loader = AioLoader(Numbers(9, not_4), 3)
    batches = iter(loader)
    next(batches)
    with pytest.raises(Planted):
        next(batches)
    assert loader.origins() == [0, 1, 2]
    next(batches)
    assert loader.origins() == [6, 7, 8]


def test_packed_blocks_name_each_document_once_also_after_a_resume():
    def make():
        stages = [Stage(lambda ns: [[n] * (n + 1) for n in ns], batch=3), Pack(4), Shuffle(2)]
        return AioLoader(range(12), 2, transform=stages, seed=0)

    loader = make()
    next(iter(loader))
    (resumed := make()).load_state_dict(stored(loader))
    assert resumed.origins() == []
    for batch in resumed:
        assert resumed.origins() == list(dict.fromkeys(batch["input_ids"].flatten().tolist()))


def record(file, number):
    return json.loads(Path(file).read_text().splitlines()[number])


@pytest.mark.parametrize("stages", [[], [Shuffle(4)]])
def test_shards_give_the_file_and_the_records_number(stages):
    loader = AioLoader(shards(), 2, shuffle=True, collate_fn=list, transform=stages)
    for batch in loader:
        assert [record(*origin) for origin in loader.origins()] == batch


def test_lines_are_counted_far_into_a_file_that_ranks_share(tmp_path):
    lines = (json.dumps([number, "x" * (number % 700)]) + "\n" for number in range(3000))
    (tmp_path / "a.jsonl").write_text("".join(lines))
    options = {"shard": (1, 2), "even": False, "collate_fn": list, "transform": [Shuffle(900)]}
    loader = AioLoader(Shards(tmp_path / "a.jsonl"), 100, **options)
    for batch in loader:
        assert [number for _, number in loader.origins()] == [number for number, _ in batch]


def test_a_mix_gives_the_part_and_its_own_entry():
    inner = Mix([Stream(9, lambda n: n + 100), Numbers(9, lambda n: n + 200)])
    loader = AioLoader(Mix([range(5), shards(), inner], [0, 1, 2]), 4, shuffle=True, steps=9)
    for batch in loader:
        assert batch.tolist() == [
            record(*entry) if part == 1 else 100 * (entry[0] + 1) + entry[1]
            for part, entry in loader.origins()
        ]
