"""Every kind of source, under seeded draws of stages and settings, resumes at every step."""

import asyncio
import itertools
import os
import random

import pytest

from aioloader import AioLoader, Budget, Pack, Shuffle, Stage
from tests.resuming import Planted, assert_resumes_at_every_step
from tests.sources import (
    MANY_READERS,
    MAP_STYLE,
    ONE_READER,
    SHARDED,
    WEIGHED,
    CountsReads,
    N,
    draw,
)

pytestmark = pytest.mark.filterwarnings("ignore:.* ranks get unequal shares")

SOURCES = MAP_STYLE | ONE_READER | MANY_READERS | SHARDED
ROUNDS = int(os.environ.get("AIOLOADER_RESUME_ROUNDS", 3))


async def awaited(value):
    await asyncio.sleep(0)
    return draw(value)


def many(value):
    for _ in range(int(value) % 3):
        yield draw(value)


async def many_awaited(value):
    for output in many(value + 1):
        yield await awaited(output)


def fails(value):
    if int(value) == 4:
        raise Planted(4)
    return value


def fails_midway(value):
    yield value
    yield fails(value) / 2


def tokens(value):
    return [int(value * 1000) + n for n in range(int(value) % 6)]


def total(block):
    return draw(int(block["input_ids"].sum() + block["position_ids"].sum()) % 9)


def together(values):
    """Each result depends on its whole group, and on the group's draws."""
    return [draw(fails(value + 1) - 1) + int(sum(values)) % 2 / 8 for value in values]


async def together_awaited(values):
    await asyncio.sleep(0)
    return together(values)


STAGES = [
    [draw],
    [awaited],
    [Stage(draw, concurrency=1)],
    [many],
    [many_awaited],
    [fails],
    [fails_midway],
    [Shuffle(4)],
    [Shuffle(50)],
    [tokens, Pack(3), total],
    [tokens, Pack(2), Shuffle(3), total],
]


def settings_for(name, dice):
    """The first round of each source has no stages."""
    settings = {"batch_size": dice.choice([1, 2, 3, 4]), "seed": dice.choice([None, 3])}
    stages = [stage for part in dice.sample(STAGES, dice.randint(1, 3)) for stage in part]
    if name in MANY_READERS:
        settings["num_workers"] = dice.choice([None, 0, 2, 3])
        settings["persistent_workers"] = settings["num_workers"] != 0 and dice.random() < 0.4
    if name not in MAP_STYLE | SHARDED:
        settings["snapshot_every_n_steps"] = dice.choice([1, 1, 1, 3, None])
    if dice.random() < 0.25:
        settings |= {"shard": (dice.randrange(2), 2), "even": False}
    if dice.random() < 0.3:
        settings |= {"steps": dice.choice([2, 9]), "even": True}
    if dice.random() < 0.2:
        settings |= {"batch_size": 1, "budget": Budget(9, lambda x: int(x) % 4 + 1, window=5)}
    if dice.random() < 0.3:
        settings["max_buffer_bytes"] = 4000
    errors = ["raise", "drop"] + ["replace"] * (name in MAP_STYLE and "steps" in settings)
    return settings, {"transform": stages, "on_error": dice.choice(errors)}


@pytest.mark.parametrize("round", range(ROUNDS))
@pytest.mark.parametrize("name", SOURCES)
def test_resuming_at_every_step(name, round):
    settings, staged = settings_for(name, random.Random(f"{name}/{round}"))
    settings |= staged if round else {}
    print(settings)

    def maker(workers):
        arguments = {"num_workers": workers, "collate_fn": list, **settings}
        return lambda: AioLoader(**SOURCES[name](), **arguments)

    counts = [None, 0, 3] if name in MAP_STYLE | SHARDED else [None, 0, 1]
    # What is read ahead of a pass that steps= cuts short moves a state that outlasts the pass.
    lasting = "steps" in settings and name in ("counts epochs", "stateful sampler")
    assert_resumes_at_every_step(*map(maker, counts), epochs=1 if lasting else 2)


def chat(value):
    return {"input_ids": tokens(value), "labels": tokens(value)}


def total_of_labels(block):
    return total(block) + int(block["labels"].sum()) % 7 / 8


PAD = {"input_ids": 1, "labels": -100}
RECIPES = {
    "whole examples": {
        "transform": [chat, Pack(4, split=False, pad=PAD, window=3), Shuffle(2), total_of_labels],
        "on_error": "drop",
    },
    "whole examples in rounds": {
        "transform": [chat, Pack(8, split=False, pad=PAD, window=30), total_of_labels],
        "steps": 9,
    },
    "cut examples": {"transform": [chat, Pack(4, pad=PAD), Shuffle(2), total_of_labels]},
    "lists": {"transform": [Stage(together, batch=3), Shuffle(3)]},
    "lists that fail": {"transform": [many, Stage(together_awaited, batch=4)], "on_error": "drop"},
    "lists of lists": {
        "transform": [Stage(together, batch=2), Stage(together, batch=5), tokens, Pack(3), total],
        "on_error": "drop",
    },
    "groups": {"group_by": lambda value: int(value) % 3},
    "full groups": {"group_by": lambda value: int(value) % 2, "drop_last": True, "steps": 7},
    "groups on a budget": {
        "batch_size": 1,
        "budget": Budget(9, lambda value: int(value) % 4 + 1, window=4),
        "group_by": lambda value: int(value) % 2,
    },
}


RECIPE_SOURCES = ["named mix by size", "getitems", "balanced shards", "deferred state"]
# The sources take turns. More rounds than the default try every pair.
PAIRS = (
    itertools.product(RECIPES, RECIPE_SOURCES)
    if ROUNDS > 3
    else zip(RECIPES, itertools.cycle(RECIPE_SOURCES))
)


@pytest.mark.parametrize(("recipe", "name"), list(PAIRS))
def test_recipes_resume_at_every_step(recipe, name):
    def maker(workers):
        arguments = {"batch_size": 2, "num_workers": workers, "collate_fn": list, "seed": 3}
        return lambda: AioLoader(**(SOURCES | WEIGHED)[name]() | arguments | RECIPES[recipe])

    assert_resumes_at_every_step(*map(maker, [None, 0, 1 if name in MANY_READERS else 3]), epochs=1)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_workers": 0},
        {"num_workers": 2},
        {"num_workers": 3, "persistent_workers": True, "transform": draw},
        {"num_workers": 0, "shard": (1, 2)},
    ],
)
def test_a_map_style_dataset_whose_reads_change_its_state(settings):
    def make():
        return AioLoader(CountsReads(N), 2, shuffle=True, seed=0, **settings)

    assert_resumes_at_every_step(make, epochs=3)
