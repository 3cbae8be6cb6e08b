"""Resuming at any step gives the very bytes of an unbroken run."""

import copy
import itertools
import json
import random
import signal
import threading

import numpy as np
import pytest
import torch
from torch.utils import data

from aioloader import AioLoader
from tests.support import (
    PATIENCE,
    AsyncNumbers,
    AsyncStream,
    Numbers,
    Stream,
    flat,
    run_script,
    start_script,
)
from tests.test_oracle import GlobalShuffle

N = 11


def draw(index):
    return index + (random.random() + np.random.rand() + torch.rand(()).item()) / 3


def stored(loader):
    return json.loads(json.dumps(loader.state_dict()))


class Counting:
    """A sampler with its own state, which starts again when it runs out."""

    def __init__(self):
        self.at = self.round = 0

    def __len__(self):
        return N

    def __iter__(self):
        while self.at < N:
            self.at += 1
            yield (self.at + self.round) % N
        self.at, self.round = 0, self.round + 1

    def state_dict(self):
        return {"at": self.at, "round": self.round}

    def load_state_dict(self, state):
        vars(self).update(state)


class Yielded:
    """A sampler whose state, as torchdata's does, stays at the end until it is iterated again."""

    yielded = skip = 0

    def __iter__(self):
        self.yielded, self.skip = self.skip, 0
        while self.yielded < N:
            self.yielded += 1
            yield N - self.yielded

    def state_dict(self):
        return {"yielded": self.yielded}

    def load_state_dict(self, state):
        self.skip = state["yielded"]


class OwnGenerator:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.rng.permutation(N).tolist())


class Sharded(Stream):
    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        return (draw(i) for i in range(self.length) if i * i % info.num_workers == info.id)


class Stateful(Stream):
    def __init__(self, length):
        super().__init__(length)
        self.start = self.at = 0

    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        self.at, self.start = self.start, 0
        while self.at < self.length:
            self.at += 1
            if info is None or self.at % info.num_workers == info.id:
                yield self.read(draw(self.at))

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


LOADERS = {
    "sequential": dict,
    "shuffle": lambda: {"shuffle": True},
    "drop_last": lambda: {"shuffle": True, "drop_last": True},
    "unbatched": lambda: {"shuffle": True, "batch_size": None, "collate_fn": lambda x: [x]},
    "async": lambda: {"dataset": AsyncNumbers(N, draw), "shuffle": True, "transform": draw},
    "collate": lambda: {"shuffle": True, "collate_fn": lambda s: [draw(x) for x in s]},
    "generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(2)},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler([1.0] * N, N)},
    "globals": lambda: {"sampler": GlobalShuffle(N)},
    "own generator": lambda: {"sampler": OwnGenerator()},
    "stateful sampler": lambda: {"sampler": Counting()},
    "stateful and even": lambda: {"sampler": Counting(), "batch_size": 1},
    "stateful at its end": lambda: {"sampler": Yielded()},
    "stateful and sharded": lambda: {"sampler": Counting(), "shard": (1, 2)},
    "batch_sampler": lambda: {"batch_size": 1, "batch_sampler": [[3], [1, 4, 1], [5, 9]]},
    "shard": lambda: {"shuffle": True, "shard": (2, 3), "batch_size": 2},
    "persistent": lambda: {"shuffle": True, "persistent_workers": True, "num_workers": 2},
    "stream": lambda: {"dataset": Stream(N, draw), "transform": draw, "num_workers": None},
    "async stream": lambda: {"dataset": AsyncStream(N, draw)},
    "three streams": lambda: {"dataset": Sharded(N), "num_workers": 3, "batch_size": 2},
    "stateful stream": lambda: {"dataset": Stateful(N), "transform": draw, "num_workers": None},
    "stateful streams": lambda: {"dataset": Stateful(N), "num_workers": 2},
    "sharded stream": lambda: {"dataset": Stateful(N), "shard": (1, 2), "num_workers": 0},
}


def generators():
    return torch.get_rng_state(), random.getstate(), np.random.get_state()


def restore(states):
    torch.set_rng_state(states[0])
    random.setstate(states[1])
    np.random.set_state(states[2])


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("seed", [None, 5])
def test_resuming_at_every_step(name, seed):
    def make(workers):
        defaults = {"dataset": Numbers(N, draw), "batch_size": 3, "num_workers": workers}
        return AioLoader(**{**defaults, **LOADERS[name]()}, seed=seed)

    torch.manual_seed(0)
    steps, saves = [], []
    with make(None) as loader:
        for _ in range(3):
            saves.append((len(steps), stored(loader), generators()))
            for batch in loader:
                steps.append(flat([batch]))
                saves.append((len(steps), stored(loader), generators()))

    for (done, state, trainers), workers in zip(saves[:-1], itertools.cycle([0, 2, None])):
        with make(workers) as resumed:
            resumed.load_state_dict(state)
            restore(trainers)
            rest = []
            while len(rest) < len(steps) - done:
                rest += (epoch := [flat([batch]) for batch in resumed])
                assert epoch
        assert rest == steps[done:]


@pytest.mark.parametrize("name", ["shuffle", "weighted", "globals", "generator", "stream"])
@pytest.mark.parametrize("steps", [0, 2])
def test_the_interrupted_epoch_needs_none_of_the_trainers_generators(name, steps):
    first, second = (AioLoader(**{"dataset": Numbers(N, draw), **LOADERS[name]()}) for _ in "12")
    batches = iter(first)
    list(itertools.islice(batches, steps))
    second.load_state_dict(stored(first))
    expected = flat(batches)
    torch.manual_seed(123)
    random.seed(123)
    np.random.seed(123)
    assert flat(second) == expected


def test_the_state_is_small_and_counts_only_what_was_delivered():
    read = []
    dataset = Numbers(100_000, lambda index: read.append(index) or index)
    first, second = (AioLoader(dataset, 1000, shuffle=True) for _ in "12")
    head = flat(itertools.islice(first, 60))
    first.close()
    assert len(json.dumps(first.state_dict())) < 700
    second.load_state_dict(stored(first))
    read.clear()
    rest = flat(second)
    assert sorted(head + rest) == list(range(100_000))
    assert sorted(read) == sorted(rest)


def test_a_stream_with_state_is_not_replayed():
    first, second = (AioLoader(Stateful(N), 3, num_workers=0) for _ in "12")
    next(iter(first))
    read = []
    second.dataset.read = lambda value: read.append(int(value)) or value
    second.load_state_dict(stored(first))
    list(second)
    assert read == list(range(4, N + 1))


def test_after_an_epochs_last_batch_the_epoch_number_decides():
    loader = AioLoader(range(4), 2, shuffle=True, seed=1)
    list(itertools.islice(loader, 2))
    state, following = stored(loader), flat(loader)
    for told, expected in ((None, following), (0, []), (1, following)):
        loader.load_state_dict(state)
        if told is not None:
            loader.set_epoch(told)
        assert flat(loader) == expected


@pytest.mark.parametrize("tell", [True, False])
def test_a_distributed_samplers_epoch_is_kept(tell):
    def make():
        sampler = data.DistributedSampler(range(20), 2, 1)
        return AioLoader(Numbers(20, draw), 2, sampler=sampler, seed=0)

    first, second = make(), make()
    first.sampler.set_epoch(3)
    batches = iter(first)
    next(batches)
    second.load_state_dict(stored(first))
    if tell:
        second.sampler.set_epoch(3)
    assert flat(second) == flat(batches)
    for loader in (first, second):
        loader.sampler.set_epoch(4)
    assert flat(second) == flat(first)


def test_every_rank_can_load_rank_0s_state():
    first, second, third = (
        AioLoader(range(24), 4, sampler=data.DistributedSampler(range(24), 2, rank))
        for rank in (0, 1, 1)
    )
    next(iter(first))
    second.load_state_dict(stored(first))
    assert flat(second) == flat(third)[4:]


@pytest.mark.parametrize(
    "arguments", [{"shuffle": True}, {"sampler": data.SubsetRandomSampler(range(48))}]
)
def test_another_batch_size_and_world_size(arguments):
    def make(batch_size, rank, world):
        return AioLoader(Numbers(48, draw), batch_size, seed=2, shard=(rank, world), **arguments)

    seen, state = [], None
    for world, batch_size, steps in ((2, 3, 2), (2, 1, 3), (3, 2, 1), (1, 4, 2), (4, 3, None)):
        ranks = [make(batch_size, rank, world) for rank in range(world)]
        for loader in ranks:
            if state is not None:
                loader.load_state_dict(state)
            seen += flat(itertools.islice(loader, steps))
        state = stored(ranks[0])
    assert sorted(seen) == sorted(flat(make(5, 0, 1)))


@pytest.mark.parametrize("batch_size", [2, 3])
@pytest.mark.parametrize("arguments", [dict, lambda: {"sampler": Counting()}])
def test_out_of_order_delivery_loses_and_repeats_nothing(batch_size, arguments):
    release = threading.Event()

    def read(index):
        if index in (3, 8):
            release.wait(PATIENCE)
        return draw(index)

    def make(size, **more):
        return AioLoader(Numbers(N, read), size, seed=1, **arguments(), **more)

    first, second = make(2, in_order=False, num_workers=6), make(batch_size, in_order=False)
    head = flat(itertools.islice(first, 3))
    second.load_state_dict(stored(first))
    release.set()
    assert sorted(head + flat(second)) == sorted(flat(make(2)))


def test_a_batch_that_raised_is_tried_again_on_resume():
    first, second = AioLoader(Numbers(4, lambda i: 1 // (i - 2))), AioLoader(Numbers(4))
    with pytest.raises(ZeroDivisionError):
        list(first)
    second.load_state_dict(stored(first))
    assert flat(second) == [2, 3]


def changed(state, path, value):
    state = inner = copy.deepcopy(state)
    for key in path[:-1]:
        inner = inner[key]
    inner[path[-1]] = value
    return state


@pytest.mark.parametrize(
    ("spoil", "other", "message"),
    [
        (lambda s: [s], {}, "expected the dict"),
        (lambda s: {}, {}, "no version"),
        (lambda s: changed(s, ["version"], 4), {}, "newer"),
        (lambda s: changed(s, ["cursor", "anchor"], 4), {}, "damaged: its checksum"),
        (lambda s: changed(s, ["epoch"], "0"), {}, "damaged"),
        (lambda s: changed(s, ["foreign"], None), {}, "damaged"),
        (
            lambda s: {k: v for k, v in s.items() if k != "cursor"},
            {},
            "damaged: it has no 'cursor'",
        ),
        (dict, {"dataset": range(21)}, "length 21 and this one has length 20"),
        (dict, {"seed": 2}, "same seed"),
        (dict, {"shuffle": False}, "'sequential' order"),
        (dict, {"shard": (0, 2), "in_order": False}, "each rank's own state"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(spoil, other, message):
    arguments = {"dataset": range(20), "batch_size": 2, "shuffle": True, "seed": 1}
    source, loader = AioLoader(**{**arguments, **other}), AioLoader(**arguments)
    next(iter(source))
    list(itertools.islice(loader, 3))
    before = stored(loader)
    with pytest.raises((ValueError, TypeError), match=message):
        loader.load_state_dict(spoil(stored(source)))
    assert stored(loader) == before


@pytest.mark.parametrize(("saved", "now"), [(3, 2), (3, None), (None, 3)])
def test_streams_need_their_worker_count(saved, now):
    source = AioLoader(Sharded(N), num_workers=saved)
    next(iter(source))
    loader = AioLoader(Sharded(N), num_workers=now)
    with pytest.raises(ValueError, match=f"resume with num_workers={saved or 1}"):
        loader.load_state_dict(stored(source))


def test_a_sampler_that_cannot_be_replayed_is_reported():
    class Entropy:
        def __iter__(self):
            return iter(random.SystemRandom().sample(range(1000), 1000))

    first, second = (AioLoader(range(1000), 8, sampler=Entropy()) for _ in "12")
    next(iter(first))
    second.load_state_dict(stored(first))
    with pytest.raises(RuntimeError, match="does not repeat the order"):
        list(second)


def test_a_stream_that_has_become_shorter_is_reported():
    first, second = AioLoader(Stream(9), 4), AioLoader(Stream(3), 4)
    next(iter(first))
    second.load_state_dict(stored(first))
    with pytest.raises(RuntimeError, match="stream ended after 3 items"):
        list(second)


TRAIN = """
    import hashlib, os, random, sys, threading, numpy as np, torch
    from aioloader import AioLoader

    workers, pause_at = map(int, sys.argv[1:])

    class Noisy:
        def __len__(self):
            return 96

        def __getitem__(self, index):
            x = torch.linspace(0, index % 3, 8) * random.uniform(0.5, 1.5) + torch.randn(8)
            return x.roll(np.random.randint(3)), index % 3

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(), torch.nn.Linear(16, 3))
    optimiser = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    loader = AioLoader(Noisy(), batch_size=8, shuffle=True, num_workers=workers)
    parts, step = {"model": model, "optimiser": optimiser, "loader": loader}, 0
    if os.path.exists("checkpoint"):
        saved = torch.load("checkpoint")
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        torch.set_rng_state(saved["rng"])
        step = saved["step"]
    print(step, flush=True)
    while step < 36:
        for x, y in loader:
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimiser.step()
            step += 1
            if pause_at and step % 5 == 0:
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save({**states, "rng": torch.get_rng_state(), "step": step}, "checkpoint")
            if step == pause_at:
                print("paused", flush=True)
                threading.Event().wait()
    weights = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
    print(hashlib.sha256(weights).hexdigest())
"""


def test_killed_training_resumes_to_identical_weights(tmp_path):
    unbroken = run_script(TRAIN, tmp_path, 2, 0)[0].split()
    with start_script(TRAIN, tmp_path, 4, 17) as process:
        lines = [process.stdout.readline(), process.stdout.readline()]
        process.send_signal(signal.SIGKILL)
    assert lines == ["0\n", "paused\n"]
    assert run_script(TRAIN, tmp_path, 1, 0)[0].split() == ["15", unbroken[1]]
