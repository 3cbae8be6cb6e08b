"""`Stage(fn, batch=N)`: a function of a list of samples."""

import asyncio
import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from aioloader import AioLoader, Shuffle, Stage
from tests.resuming import Planted, steps_of
from tests.sources import draw
from tests.support import KINDS, Numbers, Stream, flat


def read(dataset, *stages, **options):
    with AioLoader(dataset, 3, collate_fn=list, transform=list(stages), **options) as loader:
        return flat(loader)


def with_group(values):
    noise = random.random()
    return [(value, tuple(values), noise) for value in values]


def all_but_5(values):
    if 5 in values:
        raise Planted(5)
    return values


async def all_but_5_awaited(values):
    await asyncio.sleep(0)
    return all_but_5(values)


@pytest.mark.parametrize("kind", KINDS)
def test_groups_and_draws_are_fixed_by_position(kind):
    stage = Stage(with_group, batch=4)
    first, *others = (read(kind(10), stage, seed=0, num_workers=n) for n in (None, 0, 1))
    groups = [(0, 1, 2, 3)] * 4 + [(4, 5, 6, 7)] * 4 + [(8, 9)] * 2
    assert [sample[:2] for sample in first] == list(enumerate(groups))
    assert len({sample[2] for sample in first}) == 3
    assert others == [first, first]


def test_an_executor_gives_the_same():
    with ThreadPoolExecutor(2) as executor:
        remote = read(range(10), Stage(with_group, batch=4, executor=executor), seed=0)
    assert remote == read(range(10), Stage(with_group, batch=4), seed=0, num_workers=3)


def test_later_stages_shuffle_and_draw_as_they_would_without_it():
    later = Shuffle(4), draw
    together = read(range(20), Stage(np.negative, batch=6), *later, seed=0)
    assert together == read(range(20), np.negative, *later, seed=0)


def test_the_length_is_known_and_stats_count_calls():
    loader = AioLoader(range(10), 3, transform=[Stage(list, batch=4)])
    assert len(loader) == len(list(loader)) == 4
    assert list(loader.stats().stages) == ["fetch", "list", "batch", "collate"]
    assert loader.stats().stages["list"].count == 3


@pytest.mark.parametrize("function", [all_but_5, all_but_5_awaited])
def test_drop_leaves_out_only_the_bad_sample(function):
    stage = Stage(function, batch=4, name="check")
    loader = AioLoader(range(10), 3, transform=[stage], on_error="drop")
    assert flat(loader) == [0, 1, 2, 3, 4, 6, 7, 8, 9]
    assert [(each.index, each.stage) for each in loader.stats().failures] == [(5, "check")]


def test_a_retry_is_of_the_whole_group():
    calls = []

    def flaky(values):
        calls.append(values)
        if len(calls) == 1:
            raise Planted
        return values

    assert read(range(3), Stage(flaky, batch=3, retries=1), on_error="drop", num_workers=0)
    assert calls == [[0, 1, 2]] * 2


def test_an_error_names_its_group():
    with pytest.raises(Planted, match=r"all_but_5 stage, at index \[4, 5, 6, 7\]"):
        read(range(10), Stage(all_but_5, batch=4))


def test_an_earlier_stages_error_keeps_its_place():
    dataset = Numbers(8, lambda index: all_but_5([index])[0])
    loader = AioLoader(dataset, None, transform=[Stage(list, batch=100)])
    assert list(steps_of(loader)) == [0, 1, 2, 3, 4, "raised 5", 6, 7]


@pytest.mark.parametrize("on_error", ["raise", "drop"])
@pytest.mark.parametrize("function", [lambda xs: xs[1:], dict.fromkeys, set, sum])
def test_it_must_return_one_result_for_each(function, on_error):
    with pytest.raises(TypeError, match="one result for each sample, and for 4"):
        read(range(10), Stage(function, batch=4), on_error=on_error)


def test_a_state_stores_each_group_once():
    loader = AioLoader(range(9000), 4, transform=[Stage(list, batch=500), Shuffle(2000)])
    next(iter(loader))
    state = loader.state_dict()
    assert state["version"] == 3 and len(json.dumps(state)) < 100 * 2500


def test_a_group_must_fit_in_the_memory_bound():
    with pytest.raises(ValueError, match="smaller batch="):
        read(Numbers(99, lambda _: bytes(1000)), Stage(list, batch=50), max_buffer_bytes=20_000)


def test_combinations_that_cannot_work():
    def generator(values):
        yield from values

    stages = [Stage(list, batch=2)]
    with pytest.raises(ValueError, match="return a list"):
        Stage(generator, batch=2)
    with pytest.raises(ValueError, match="at least 1"):
        Stage(list, batch=0)
    with pytest.raises(ValueError, match="max_wait= could not hold"):
        AioLoader(Stream(4), transform=stages, max_wait=1)
    with pytest.raises(ValueError, match=r"which Stage\(batch=\) would undo"):
        AioLoader(range(4), batch_sampler=[[0]], transform=stages)
    with pytest.raises(ValueError, match="use on_error='drop'"):
        AioLoader(range(4), transform=stages, on_error="replace")
