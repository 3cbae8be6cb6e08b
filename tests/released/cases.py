"""The loaders whose output and states are on record. Stored pickles name these classes."""

import asyncio
import random

import numpy as np
import torch
from torch.utils import data

import aioloader
from aioloader import AioLoader

N = 7


def draws(value):
    """Draws from each source, by calls whose streams the libraries keep stable."""
    drawn = [random.getrandbits(10), np.random.randint(2**10), torch.randint(2**10, ())]
    drawn += [torch.randint(2**10, (2,))[1], aioloader.rng().bit_generator.random_raw() >> 54]
    return [value, *map(int, drawn)]


def odd_fails(value):
    if (value[0] if isinstance(value, list) else value) in (1, 5):
        raise OSError
    return draws(value)


def share(length):
    info = data.get_worker_info()
    return range(length) if info is None else range(info.id, length, info.num_workers)


class Plain:
    def __init__(self, read=draws):
        self.read = read

    def __len__(self):
        return N

    def __getitem__(self, index):
        return self.read(index)


class Async(Plain):
    async def __getitem__(self, index):
        await asyncio.sleep(0)
        return self.read(index)


class Batched(Plain):
    def __getitems__(self, indices):
        return [self.read(index) for index in indices]


class AsyncBatched(Plain):
    async def __getitems__(self, indices):
        return [self.read(index) for index in indices]


class Stream(data.IterableDataset):
    def __iter__(self):
        return map(draws, random.sample(share(N), len(share(N))))


class AsyncStream:
    async def __aiter__(self):
        for index in range(N):
            yield draws(index)


class Resumable(data.IterableDataset):
    start = at = 0

    def __iter__(self):
        self.at, self.start = self.start, 0
        for index in share(N)[self.at :]:
            self.at += 1
            yield draws(index)

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


class OwnIterator(Resumable):
    def __iter__(self):
        self.at, self.start = self.start, 0
        return self

    def __next__(self):
        if self.at >= N:
            raise StopIteration
        self.at += 1
        return draws(self.at)


class Position:
    at = 0

    def __iter__(self):
        return self

    __next__ = OwnIterator.__next__

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class StateOnIterator(data.IterableDataset):
    def __iter__(self):
        return Position()


class Keeper:
    """Keeps one generator of each kind, and two that were seeded alike."""

    def __init__(self):
        self.python, self.twin = random.Random(1), random.Random(1)
        self.legacy, self.numpy = np.random.RandomState(2), np.random.default_rng(3)
        self.torch = torch.Generator().manual_seed(4)

    def draw(self, value):
        drawn = [self.python.getrandbits(10), self.twin.getrandbits(10), self.legacy.randint(999)]
        drawn += [self.numpy.bit_generator.random_raw() >> 54]
        return [value, *map(int, drawn), int(torch.randint(999, (), generator=self.torch))]


class KeepingDataset(Keeper):
    __len__, __getitem__ = Plain.__len__, Keeper.draw


class KeepingTransform(Keeper):
    __call__ = Keeper.draw


class GlobalSampler:
    def __iter__(self):
        return iter(random.sample(range(N), N))


class OwnGenerator:
    def __init__(self):
        self.rng = random.Random(0)

    def __iter__(self):
        return iter(self.rng.sample(range(N), N))


class StatefulSampler:
    at = round = 0

    def __iter__(self):
        while self.at < N:
            self.at += 1
            yield (self.at + self.round) % N
        self.at, self.round = 0, self.round + 1

    def state_dict(self):
        return {"at": self.at, "round": self.round}

    def load_state_dict(self, state):
        vars(self).update(state)


def only_3_fails(index):
    return 1 // (index - 3) * 0 + index


def pipe():
    return data.datapipes.iter.IterableWrapper(range(N)).shuffle()


CASES = {
    "sequential": dict,
    "shuffle": lambda: {"shuffle": True, "transform": draws},
    "drop_last": lambda: {"shuffle": True, "drop_last": True},
    "unbatched": lambda: {"batch_size": None, "shuffle": True},
    "collate": lambda: {"collate_fn": draws},
    "persistent": lambda: {"shuffle": True, "persistent_workers": True, "num_workers": 2},
    "no workers": lambda: {"shuffle": True, "num_workers": 0, "transform": draws},
    "async": lambda: {"dataset": Async(), "shuffle": True, "transform": draws},
    "getitems": lambda: {"dataset": Batched(), "shuffle": True},
    "async getitems": lambda: {"dataset": AsyncBatched(), "transform": draws},
    "tensors": lambda: {
        "dataset": data.TensorDataset(torch.arange(N)),
        "shuffle": True,
        "collate_fn": None,
    },
    "generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(2)},
    "with replacement": lambda: {"sampler": data.RandomSampler(range(N), True)},
    "subset": lambda: {"sampler": data.SubsetRandomSampler(range(1, N))},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler([1.0] * N, N)},
    "distributed": lambda: {"sampler": data.DistributedSampler(range(N), 2, 1), "batch_size": 2},
    "global sampler": lambda: {"sampler": GlobalSampler()},
    "own generator": lambda: {"sampler": OwnGenerator()},
    "stateful sampler": lambda: {"sampler": StatefulSampler()},
    "batch_sampler": lambda: {"batch_size": 1, "batch_sampler": [[3], [1, 4, 1], [5, 6]]},
    "shard": lambda: {"shuffle": True, "shard": (1, 2), "batch_size": 2},
    "shard, cut": lambda: {"shuffle": True, "shard": (0, 2), "batch_size": 1, "drop_last": True},
    "shard of a sampler": lambda: {"sampler": GlobalSampler(), "shard": (1, 2), "batch_size": 2},
    "shard of batches": lambda: {
        "batch_size": 1,
        "batch_sampler": [[3], [1, 4], [5, 6], [0], [2]],
        "shard": (1, 2),
    },
    "drop": lambda: {"dataset": Plain(odd_fails), "on_error": "drop", "shuffle": True},
    "replace": lambda: {"dataset": Plain(odd_fails), "on_error": "replace", "shuffle": True},
    "replace in transform": lambda: {"transform": odd_fails, "on_error": "replace"},
    "replace in getitems": lambda: {"dataset": Batched(odd_fails), "on_error": "replace"},
    "replace from a sampler": lambda: {
        "dataset": Async(odd_fails),
        "sampler": OwnGenerator(),
        "on_error": "replace",
    },
    "replace from the batch": lambda: {
        "dataset": Plain(only_3_fails),
        "sampler": StatefulSampler(),
        "batch_size": 4,
        "on_error": "replace",
    },
    "kept on a dataset": lambda: {"dataset": KeepingDataset(), "shuffle": True},
    "kept on a transform": lambda: {"transform": KeepingTransform()},
    "kept on a stream's transform": lambda: {"dataset": Stream(), "transform": KeepingTransform()},
    "stream": lambda: {"dataset": Stream(), "transform": draws, "collate_fn": draws},
    "stream, no workers": lambda: {"dataset": Stream(), "num_workers": 0},
    "three streams": lambda: {"dataset": Stream(), "num_workers": 3, "batch_size": 2},
    "sharded stream": lambda: {"dataset": Stream(), "shard": (1, 2), "transform": draws},
    "drop in a stream": lambda: {"dataset": Stream(), "transform": odd_fails, "on_error": "drop"},
    "async stream": lambda: {"dataset": AsyncStream(), "transform": draws},
    "sharded async stream": lambda: {"dataset": AsyncStream(), "shard": (0, 2)},
    "stateful stream": lambda: {"dataset": Resumable(), "transform": draws},
    "stateful streams": lambda: {"dataset": Resumable(), "num_workers": 2, "batch_size": 2},
    "sharded stateful stream": lambda: {"dataset": Resumable(), "shard": (1, 2), "num_workers": 0},
    "own iterator": lambda: {"dataset": OwnIterator()},
    "state on the iterator": lambda: {"dataset": StateOnIterator()},
    "data pipe": lambda: {"dataset": pipe()},
}
NAMES = [f"{case}/{seed}" for case in CASES for seed in ("seeded", "unseeded")]


def seed_globals(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def make(name):
    case, _, seed = name.partition("/")
    defaults = {"dataset": Plain(), "batch_size": 3, "collate_fn": list}
    return AioLoader(**defaults | CASES[case](), seed=2024 if seed == "seeded" else None)


def listed(value):
    if isinstance(value, list):
        return [listed(part) for part in value]
    return value.tolist() if torch.is_tensor(value) else value


def epoch(loader, number):
    """The trainer's generators are in a known state whenever an epoch begins."""
    seed_globals(number)
    return listed(list(loader))
