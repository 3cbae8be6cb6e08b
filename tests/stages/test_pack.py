"""`Pack` with whole examples, and with fields other than `"input_ids"`."""

import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler

from aioloader import AioLoader, Mix, Pack, Shuffle, Stage
from tests.resuming import stored
from tests.support import KINDS, Numbers, plain

PAD = {"input_ids": 0, "labels": -100}


def example(number, length):
    return {"input_ids": [number + 1] * length, "labels": [number + 1] * length, "text": "unused"}


def blocks(dataset, *stages, **options):
    return list(AioLoader(dataset, None, transform=list(stages), **options))


def numbers_of(block):
    starts = block["input_ids"][block["position_ids"] == 0].tolist()
    return [token - 1 for token in starts if token]


@pytest.mark.parametrize("kind", KINDS)
def test_a_block_has_the_oldest_example_and_then_the_longest_that_fit(kind):
    lengths = [2, 4, 0, 3, 1, 5]
    first, *others = blocks(
        kind(6, lambda n: example(n, lengths[n])), Pack(7, split=False, pad=PAD)
    )
    assert [numbers_of(block) for block in (first, *others)] == [[0, 5], [1, 3], [4]]
    assert first["labels"].tolist() == [-100, 1, -100, 6, 6, 6, 6]
    assert plain(others[-1]) == plain(
        {
            "input_ids": torch.tensor([5, 0, 0, 0, 0, 0, 0]),
            "labels": torch.tensor([-100] * 7),
            "position_ids": torch.tensor([0, 0, 1, 2, 3, 4, 5]),
        }
    )


@pytest.mark.parametrize(("window", "count"), [(1, 40), (7, 200), (256, 1500)])
def test_every_example_comes_whole_and_once_and_soon(window, count):
    dice = random.Random(window)
    lengths = [min(128, int(dice.lognormvariate(3, 0.8)) + 1) for _ in range(count)]
    dataset = Numbers(count, lambda n: example(n, lengths[n]))
    packed = blocks(dataset, Pack(128, split=False, pad=PAD, window=window))
    tokens = torch.cat([block["input_ids"] for block in packed])
    assert tokens.bincount()[1:].tolist() == lengths
    order = [(n, place) for place, block in enumerate(packed) for n in numbers_of(block)]
    assert sorted(n for n, _ in order) == list(range(count)) and all(at <= n for n, at in order)
    assert window < 256 or sum(lengths) > 0.99 * len(tokens)


@pytest.mark.parametrize("how", ["one rank", "shard", "sampler", "mix"])
def test_under_steps_a_round_comes_whole_before_the_next(how):
    dice = random.Random(0)
    data = [example(n, dice.randint(5, 60)) for n in range(200)]
    stages = [Stage(list, batch=7), Pack(128, split=False, pad=PAD)]

    def make(**options):
        options |= {"seed": 0, "transform": stages}
        if how == "sampler":
            options["sampler"] = DistributedSampler(data, 2, 1, shuffle=False)
        if how == "shard":
            options["shard"] = (1, 2)
        dataset = Mix([data[:150], data[150:]], [3, 1]) if how == "mix" else data
        return AioLoader(dataset, None, **options)

    packed = list(make(steps=150))
    numbers = [n for block in packed for n in numbers_of(block)]
    due = range(1, 200, 2) if how in ("shard", "sampler") else range(200)
    for part in [due[:150], due[150:]] if how == "mix" else [due]:
        own = [n for n in numbers if n in part]
        assert sorted(own[: len(part)]) == sorted(own[len(part) : 2 * len(part)]) == list(part)
    assert sum(block["input_ids"].count_nonzero() for block in packed) > 0.97 * 150 * 128

    first, second = make(steps=150), make(steps=150)
    list(itertools.islice(first, 45))
    second.load_state_dict(stored(first))
    assert plain(list(second)) == plain(packed[45:])


def test_an_example_that_is_too_long_is_named():
    dataset, stage = [[1], [2] * 5, [3]], Pack(4, split=False, pad={"input_ids": 0})
    with pytest.raises(ValueError, match=r"(?s)5 tokens does not fit.*at index 1"):
        blocks(dataset, stage)
    assert blocks(dataset, stage, on_error="drop")[0]["input_ids"].tolist() == [1, 3, 0, 0]


def test_fields_are_cut_together_and_have_their_pad_values_type():
    sample = {
        "input_ids": np.arange(3, dtype=np.uint16),
        "labels": torch.arange(3),
        "weight": [0.5, 1, 2],
        "mask": [True, False, True],
    }
    pad = {"labels": np.int64(-100), "weight": 0.0, "mask": False}
    assert plain(blocks([sample] * 3, Pack(4, pad=pad))[1]) == plain(
        {
            "input_ids": torch.tensor([1, 2, 0, 1]),
            "labels": torch.tensor([1, 2, -100, 1]),
            "weight": torch.tensor([1, 2, 0.5, 1]),
            "mask": torch.tensor([False, True, True, False]),
            "position_ids": torch.tensor([0, 1, 0, 1]),
        }
    )
    assert sample["labels"].tolist() == [0, 1, 2]


def test_leaving_out_labels_warns_once():
    with pytest.warns(RuntimeWarning, match='leaves out the samples\' "labels"') as caught:
        assert len(blocks([example(0, 2)] * 4, Pack(2))) == 4
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ([1, 2], 'needs "labels" in a dict'),
        ({"input_ids": [1, 2], "labels": [1]}, "has 1 for 2"),
        ({"input_ids": [1], "labels": 1}, "1-D sequence"),
        ({"input_ids": [1], "labels": [0.5]}, "type of its pad value"),
    ],
)
def test_a_field_that_does_not_fit_is_never_dropped(sample, message):
    with pytest.raises(TypeError, match=message):
        blocks([sample], Pack(4, split=False, pad=PAD), on_error="drop")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"split": False}, ValueError, "token that fills"),
        ({"split": False, "pad": {"labels": -100}}, ValueError, "token that fills"),
        ({"split": "no"}, TypeError, "True or False"),
        ({"pad": 0}, TypeError, "each field by name"),
        ({"pad": {"input_ids": None}}, TypeError, "no pad token"),
        ({"pad": {"input_ids": 1 << 63}}, ValueError, "int64"),
        ({"pad": {"position_ids": 0}}, ValueError, "itself"),
        ({"pad": {"attention_mask": 0}}, ValueError, "attend to each other"),
        ({"window": 8}, ValueError, "add split=False"),
        ({"split": False, "pad": PAD, "window": 0}, ValueError, "at least 1"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        Pack(4, **arguments)


def test_the_window_must_fit_in_the_memory_bound():
    stage = Pack(100, split=False, pad=PAD)
    with pytest.raises(ValueError, match="Pack's window smaller"):
        blocks(Numbers(500, lambda n: example(n, 90)), stage, max_buffer_bytes=100_000)


def test_a_state_from_other_settings_is_refused():
    stage = Pack(4, split=False, pad=PAD)
    assert {pickle.loads(pickle.dumps(stage))} == {stage}
    next(iter(loader := AioLoader([example(0, 3)] * 9, transform=[stage])))
    with pytest.raises(ValueError, match="split=False"):
        AioLoader(loader.dataset, transform=[Pack(4, pad=PAD)]).load_state_dict(stored(loader))


@pytest.mark.parametrize("worlds", [(2, 3), (3, 1)])
def test_every_example_comes_once_at_another_world_size(worlds):
    def encode(numbers):
        return [example(n, n % 5 + 1) for n in numbers]

    stages = [Stage(encode, batch=4), Pack(8, split=False, pad=PAD, window=6), Shuffle(3)]
    options = {"transform": stages, "even": False, "seed": 0}
    seen, states = [], []
    for rank in range(worlds[0]):
        loader = AioLoader(Mix([range(200)]), None, shard=(rank, worlds[0]), **options)
        seen += [n for _, block in zip(range(5), loader, strict=False) for n in numbers_of(block)]
        states.append(stored(loader))
    for rank in range(worlds[1]):
        loader = AioLoader(Mix([range(200)]), None, shard=(rank, worlds[1]), **options)
        loader.load_state_dict(states)
        seen += [n for block in loader for n in numbers_of(block)]
    assert sorted(seen) == list(range(200))
