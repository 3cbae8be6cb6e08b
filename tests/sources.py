"""Every kind of source, as strangers write them. A sample is a number, or a list that starts so."""

import asyncio
import atexit
import collections
import functools
import gzip
import random
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.utils import data

from aioloader import Mix
from aioloader.datasets import Shards, Tokens
from tests.support import AsyncBatched, AsyncNumbers, AsyncStream, Batched, Numbers, Stream

N = 11


def draw(index):
    return index + (random.random() + np.random.rand() + torch.rand(()).item()) / 4


def share():
    info = data.get_worker_info()
    return range(N) if info is None else range(info.id, N, info.num_workers)


class Shuffled(data.IterableDataset):
    def __iter__(self):
        return map(draw, random.sample(share(), len(share())))


class Deferred(data.IterableDataset):
    """Takes up its state in `__iter__`, and stays at its end afterwards."""

    start = at = 0

    def __iter__(self):
        self.at, self.start = self.start, 0
        for index in share()[self.at :]:
            self.at += 1
            yield draw(index)

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


class AsyncDeferred:
    start = at = 0
    state_dict, load_state_dict = Deferred.state_dict, Deferred.load_state_dict

    async def __aiter__(self):
        for item in Deferred.__iter__(self):
            await asyncio.sleep(0)
            yield item


class OpeningShuffle(Deferred):
    """Shuffles by a global generator as it begins, and saves only how far it has come."""

    def __iter__(self):
        order = random.sample(share(), len(share()))
        self.at, self.start = self.start, 0
        for index in order[self.at :]:
            self.at += 1
            yield index + torch.rand(()).item()


class CountsEpochs(data.IterableDataset):
    """Starts again by itself, in another order."""

    at = epoch = 0

    def __iter__(self):
        order = random.Random(self.epoch).sample(share(), len(share()))
        while self.at < len(order):
            self.at += 1
            yield order[self.at - 1]
        self.at, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return collections.OrderedDict(at=self.at, epoch=self.epoch)

    def load_state_dict(self, state):
        vars(self).update(state)


class Position:
    """An iterator with a state, which holds the global generators' if `saves_draws`."""

    def __init__(self, saves_draws=False):
        self.left, self.saves_draws = list(share()), saves_draws

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return draw(self.left.pop())

    def state_dict(self):
        drawn = torch.get_rng_state(), random.getstate(), np.random.get_state()
        return {"left": list(self.left), "draws": drawn if self.saves_draws else None}

    def load_state_dict(self, state):
        self.left[:] = state["left"]
        if self.saves_draws:
            torch.set_rng_state(state["draws"][0])
            random.setstate(state["draws"][1])
            np.random.set_state(state["draws"][2])


class StateOnIterator(data.IterableDataset):
    def __init__(self, saves_draws=False):
        self.saves_draws = saves_draws

    def __iter__(self):
        return Position(self.saves_draws)


class OwnIterator(Position, data.IterableDataset):
    """Has no state before `__iter__`, which resets it."""

    def __init__(self, saves_draws=False):
        self.saves_draws = saves_draws

    def __iter__(self):
        self.left = list(share())
        return self


class OwnDeferredIterator(Deferred):
    def __iter__(self):
        self.at, self.start = self.start, 0
        return self

    def __next__(self):
        if self.at >= len(share()):
            raise StopIteration
        self.at += 1
        return draw(share()[self.at - 1])


class SetsDrawsLate(data.IterableDataset):
    """Gives the global generators their state back only when it is iterated."""

    saved = position = None

    def __iter__(self):
        self.position, saved, self.saved = Position(True), self.saved, None
        if saved is not None:
            self.position.load_state_dict(saved)
        yield from self.position
        self.position = None

    def state_dict(self):
        return {"position": self.position and self.position.state_dict()}

    def load_state_dict(self, state):
        self.saved = state["position"]


class SeedsItself(OwnIterator):
    def __iter__(self):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(5)
        return super().__iter__()

    def state_dict(self):
        return {**super().state_dict(), "left": self.left}  # which it goes on changing


class CountsReads(Numbers):
    """A map-style dataset whose samples depend on its state."""

    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return index + self.reads / 1000

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]


class SavesDraws(Numbers):
    def state_dict(self):
        return {"torch": torch.get_rng_state()}

    def load_state_dict(self, state):
        torch.set_rng_state(state["torch"])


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


class Pairs(Numbers):
    def __getitem__(self, index):
        assert type(index) is tuple
        return draw(index[0])


def pipe():
    return data.datapipes.iter.IterableWrapper(range(N)).shuffle().sharding_filter().map(draw)


@functools.cache
def shard_folder():
    """The numbers below N in files of unequal size, one of them empty, and all in one file."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    files = {"0": range(2), "1": range(2, 7), "2": (), "3": range(7, 8), "4": range(8, N)}
    for name, numbers in (files | {"all": range(N)}).items():
        lines = b"".join(b"%d\n" % number for number in numbers)
        (folder / f"{name}.jsonl").write_bytes(lines)
        (folder / f"{name}.jsonl.gz").write_bytes(gzip.compress(lines))
        np.array(numbers, "uint16").tofile(folder / f"{name}.bin")
    return folder


def shards(pattern="?.jsonl", **options):
    return Shards(shard_folder() / pattern, **options)


def tokens():
    return Tokens(shard_folder() / "?.bin", 1, dtype="uint16")


def drawn_lines(file):
    for line in file:
        yield draw(int(line))


MAP_STYLE = {
    "list": lambda: {"dataset": list(range(N)), "shuffle": True},
    "blocking": lambda: {"dataset": Numbers(N, draw)},
    "shuffled": lambda: {"dataset": Numbers(N, draw), "shuffle": True},
    "async": lambda: {"dataset": AsyncNumbers(N, draw), "shuffle": True},
    "getitems": lambda: {"dataset": Batched(N, draw), "shuffle": True},
    "getitems, no draws": lambda: {"dataset": Batched(N), "shuffle": True},
    "async getitems": lambda: {"dataset": AsyncBatched(N, draw)},
    "mixed": lambda: {"dataset": data.ConcatDataset([Numbers(5, draw), AsyncNumbers(6, draw)])},
    "sampler": lambda: {
        "dataset": Numbers(N, draw),
        "sampler": data.WeightedRandomSampler([1.0] * N, N),
    },
    "stateful sampler": lambda: {"dataset": Numbers(N, draw), "sampler": StatefulSampler()},
    "tuple indices": lambda: {"dataset": Pairs(N), "sampler": [(n, "a") for n in range(N)]},
    "tokens": lambda: {"dataset": tokens(), "shuffle": True},
    "saves its draws": lambda: {"dataset": SavesDraws(N, draw), "shuffle": True},
}
ONE_READER = {
    "stream": lambda: {"dataset": Stream(N, draw)},
    "async stream": lambda: {"dataset": AsyncStream(N, draw)},
    "async stream with state": lambda: {"dataset": AsyncDeferred()},
}
MANY_READERS = {
    "shuffled stream": lambda: {"dataset": Shuffled()},
    "deferred state": lambda: {"dataset": Deferred()},
    "opening shuffle": lambda: {"dataset": OpeningShuffle()},
    "counts epochs": lambda: {"dataset": CountsEpochs()},
    "state on the iterator": lambda: {"dataset": StateOnIterator()},
    "iterator saves its draws": lambda: {"dataset": StateOnIterator(True)},
    "own iterator": lambda: {"dataset": OwnIterator()},
    "own iterator saves its draws": lambda: {"dataset": OwnIterator(True)},
    "own deferred iterator": lambda: {"dataset": OwnDeferredIterator()},
    "sets draws late": lambda: {"dataset": SetsDrawsLate()},
    "seeds itself": lambda: {"dataset": SeedsItself()},
    "data pipe": lambda: {"dataset": pipe()},
}
"""These take a share by their worker info."""
SHARDED = {
    "shards": lambda: {"dataset": shards()},
    "shuffled shards": lambda: {"dataset": shards(), "shuffle": True},
    "compressed shards": lambda: {"dataset": shards("?.jsonl.gz"), "shuffle": True},
    "one shard": lambda: {"dataset": shards("all.jsonl")},
    "shards with read=": lambda: {"dataset": shards(read=drawn_lines), "shuffle": True},
    "mix of shards": lambda: {
        "dataset": Mix([shards(), shards("all.jsonl.gz")], [2, 1]),
        "shuffle": True,
    },
    "mix of map-style": lambda: {
        "dataset": Mix([Numbers(N, draw), AsyncNumbers(N, draw), list(range(5))], [2, 2, 1]),
        "shuffle": True,
    },
    "mix of streams": lambda: {"dataset": Mix([Stream(N, draw), AsyncStream(6, draw), shards()])},
}
WEIGHED = {
    "named mix by size": lambda: {
        "dataset": Mix(
            {"a": shards(), "b": AsyncNumbers(7, draw), "c": Numbers(5, draw), "d": range(3)},
            {"a": 3, "b": 1, "c": 1, "d": 0},
            size=lambda value: value % 3,
        ),
        "shuffle": True,
    },
    "balanced shards": lambda: {
        "dataset": shards(balance=True),
        "shard": (1, 2),
        "steps": 7,
        "shuffle": True,
    },
}
