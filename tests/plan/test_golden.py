"""What users have stored must go on meaning the same. Never change these values."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch

import aioloader
from aioloader import AioLoader
from tests.support import Numbers, Stream

GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_text())


def draws(value):
    """Draws from each source, by calls whose streams the libraries keep stable."""
    drawn = [random.getrandbits(20), np.random.randint(2**20), torch.randint(2**20, ())]
    drawn += [torch.rand(1) * 2**24, torch.randint(2**20, (2,))[1], torch.randint(2**20, ())]
    return [value, *map(int, drawn), int(aioloader.rng().bit_generator.random_raw() >> 44)]


class Keeping(Numbers):
    def __init__(self, length):
        super().__init__(length)
        self.rng = random.Random()

    def __getitem__(self, index):
        return [index, self.rng.getrandbits(20)]


class Batched(Numbers):
    def __getitems__(self, indices):
        return [draws(index) for index in indices]


def odd_fails(index):
    if index % 2:
        raise OSError
    return index


LOADERS = {
    "small order": lambda: {"dataset": range(10), "shuffle": True},
    "large order": lambda: {"dataset": range(10**9), "shuffle": True},
    "shard": lambda: {"dataset": Numbers(10**5, draws), "shuffle": True, "shard": (1, 4)},
    "fetch and transform": lambda: {"dataset": Numbers(10, draws), "transform": draws},
    "collate": lambda: {"dataset": range(10), "collate_fn": draws},
    "getitems": lambda: {"dataset": Batched(10)},
    "kept generator": lambda: {"dataset": Keeping(10)},
    "sampler": lambda: {
        "dataset": range(10),
        "sampler": torch.utils.data.RandomSampler(range(10), True),
    },
    "replace": lambda: {"dataset": Numbers(10, odd_fails), "on_error": "replace"},
    "stream": lambda: {"dataset": Stream(10, draws), "transform": draws},
    "unseeded": lambda: {"dataset": Numbers(10, draws), "shuffle": True, "seed": None},
}


def make(name):
    torch.manual_seed(0)
    loader = AioLoader(**{"batch_size": 2, "collate_fn": list, "seed": 2024, **LOADERS[name]()})
    loader.set_epoch(3)
    return loader


@pytest.mark.parametrize("name", LOADERS)
def test_order_and_draws(name):
    batches = iter(make(name))
    assert [next(batches), next(batches)] == GOLDEN[name]["batches"]


@pytest.mark.parametrize("name", LOADERS)
def test_a_version_1_state_resumes(name):
    loader = make(name)
    torch.manual_seed(99)
    loader.load_state_dict(GOLDEN[name]["state after one batch"])
    assert next(iter(loader)) == GOLDEN[name]["batches"][1]
