"""A patched DataLoader gives the bytes that its worker processes give."""

import contextlib
import itertools
import multiprocessing
import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import aioloader
from tests import widths
from tests.isolation import test_copies, test_observation, test_workers
from tests.isolation.patterns import COUNT, PATTERNS, pause, reading
from tests.isolation.tools import draws, forks, seed_all
from tests.support import PATIENCE, Batched, Numbers, Stream, flat, plain

pytestmark = forks


def epochs(dataset, count=2, most=None, **options):
    """The batches of each epoch, and what the trainer draws after it."""
    seed_all(0)
    options = {"batch_size": 4, "num_workers": 2, "multiprocessing_context": "fork"} | options
    loader = DataLoader(dataset, **options)
    return [(plain(list(itertools.islice(loader, most))), draws()) for _ in range(count)]


def assert_same(make, loud=False, **options):
    expected = epochs(make(), **options)
    with aioloader.patch(), warnings.catch_warnings():
        if loud:
            warnings.simplefilter("ignore", RuntimeWarning)
        assert epochs(make(), **options) == expected


# A file that was open before the fork has one offset for all processes, so they race for it.
RACES_IN_PROCESSES = {"loop_kept_on_the_dataset"}


@pytest.mark.parametrize("name", PATTERNS)
def test_every_pattern(name, tmp_path):
    make, warning = PATTERNS[name]
    made = []
    workers = 1 if name in RACES_IN_PROCESSES else 2
    assert_same(
        lambda: made.append(make(tmp_path)) or made[-1], warning, shuffle=True, num_workers=workers
    )
    for dataset in made:
        with contextlib.suppress(AttributeError):
            dataset.loop.close()


class Counting:
    """A sampler that counts the epochs in its dataset, at once or at the first index."""

    def __init__(self, dataset, lazily):
        self.dataset, self.lazily = dataset, lazily

    def __iter__(self):
        indices = self.indices()
        return indices if self.lazily else iter(list(indices))

    def indices(self):
        self.dataset.epoch += 1
        yield from range(COUNT)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("lazily", [False, True])
def test_workers_begin_before_a_sampler_changes_the_dataset(lazily, persistent):
    def run():
        dataset = reading(lambda self, index: self.epoch, epoch=0)
        return epochs(dataset, sampler=Counting(dataset, lazily), persistent_workers=persistent)

    expected = run()
    with aioloader.patch():
        assert run() == expected


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_do_not_see_the_trainer_reorder_a_long_list(persistent):
    def run():
        rows = [{"number": number} for number in range(1000)]
        dataset = reading(lambda self, index: self.rows[index]["number"], rows=rows)
        options = {"persistent_workers": persistent, "multiprocessing_context": "fork"}
        loader = DataLoader(dataset, 2, num_workers=2, **options)
        return [rows.reverse() or batch.tolist() for _ in range(2) for batch in loader]

    expected = run()
    with aioloader.patch():
        assert run() == expected


class TorchStream(Stream, IterableDataset):
    pass


def unmet(wrap):
    inner = test_copies.Echo()
    inner.meet = pause
    return wrap(inner)


OTHERS = {
    **test_observation.HISTORIES,
    **test_observation.ESCAPES,
    **test_observation.RECORDS,
    **{f"held by {k}": lambda w=w: unmet(w) for k, w in test_copies.WRAPPERS.items()},
    "draws": lambda: Numbers(COUNT, draws),
    "batched draws": lambda: Batched(COUNT, draws),
    "stream": lambda: TorchStream(9, draws),
    "stream that shards": test_workers.ShardsItself,
    "stream that writes": lambda: test_observation.Halves(2),
    "stream that counts epochs": lambda: test_observation.Epochs(),
}


@pytest.mark.parametrize("name", OTHERS)
def test_every_other_dataset_of_these_tests(name):
    assert_same(OTHERS[name], loud=name.startswith("stream"), most=20)


@pytest.mark.parametrize("name", test_observation.REFILLS)
def test_a_stream_that_refills_its_buffers(name):
    def make():
        return test_observation.refilled(*test_observation.REFILLS[name])

    assert_same(make, num_workers=1)


class Deck:
    """Deals from a shuffled deck, with generators of each kind."""

    def __init__(self):
        self.cards, self.rng = [], np.random.default_rng(1)
        self.own, self.torchs = random.Random(2), torch.Generator().manual_seed(3)

    def __len__(self):
        return 30

    def __getitem__(self, index):
        if not self.cards:
            self.cards = self.rng.permutation(7).tolist()
        own = self.own.random(), torch.rand((), generator=self.torchs)
        return self.cards.pop(), get_worker_info().id, get_worker_info().seed, own, draws()


def seed_worker(worker):
    np.random.seed(torch.initial_seed() % 2**32)
    get_worker_info().dataset.own.seed(worker)


def noisy(samples):
    return samples, draws(), get_worker_info().id


@pytest.mark.parametrize(
    "options",
    [
        {"worker_init_fn": seed_worker, "shuffle": True},
        {"collate_fn": noisy, "num_workers": 3, "drop_last": True},
        {"batch_size": None},
        {"persistent_workers": True, "shuffle": True, "count": 3},
        {"persistent_workers": True, "batch_size": 1, "most": 3, "count": 3},
    ],
    ids=["init", "collate", "unbatched", "persistent", "persistent and broken off"],
)
@pytest.mark.parametrize("width", [None, widths.FLAPPING], ids=["threads", "any width"])
def test_workers_keep_their_own_state_and_draws(options, width, monkeypatch):
    if width:
        widths.follow(monkeypatch, *width)
    assert_same(Deck, **options)


def test_a_dataset_whose_generators_an_aioloader_has_routed():
    def make():
        dataset = Deck()
        list(aioloader.AioLoader(dataset, sampler=[0]))
        return dataset

    assert_same(make)


def test_a_persistent_stream_that_is_broken_off():
    assert_same(lambda: TorchStream(99, draws), loud=True, persistent_workers=True, most=3, count=3)


@pytest.mark.parametrize("mode", test_workers.MODES.values(), ids=test_workers.MODES)
def test_workers_inherit_the_trainers_modes(mode):
    with mode():
        assert_same(lambda: Numbers(4, lambda n: str(test_workers.under_modes(n))), count=1)


def test_threads_that_a_dataset_starts_are_its_worker():
    def ask(_=None):
        return get_worker_info().id, draws()

    def read(_):
        got = []
        thread = threading.Thread(target=lambda: got.append(ask()))
        thread.start()
        thread.join()
        with ThreadPoolExecutor(1) as pool:
            return *got, *pool.map(ask, range(2))

    assert_same(lambda: Numbers(16, read))


def test_a_library_can_tell_a_worker_by_its_process():
    def read(_):
        return multiprocessing.current_process().name != "MainProcess"

    assert_same(lambda: Numbers(8, read))
    assert read(0) is False


def test_nothing_is_asked_for_its_state():
    class Refuses(list):
        def state_dict(self):
            raise AssertionError("asked")

        load_state_dict = state_dict

    class Rows(IterableDataset):
        state_dict = load_state_dict = Refuses.state_dict

        def __iter__(self):
            return iter(range(4))

    for options in ({}, {"isolate_rng": True}, {"progress": False}):
        with aioloader.patch(**options):
            for workers in (0, 1):
                loader = DataLoader(
                    Refuses(range(4)), 2, sampler=Refuses(range(4)), num_workers=workers
                )
                assert (
                    flat(loader) == flat(DataLoader(Rows(), 2, num_workers=workers)) == [0, 1, 2, 3]
                )


def test_an_error_in_worker_init_fn_comes_with_that_workers_first_batch():
    def init(worker):
        if worker == 1:
            raise KeyError("no such shard")

    with aioloader.patch():
        batches = iter(DataLoader(range(8), 2, num_workers=2, worker_init_fn=init))
        assert next(batches).tolist() == [0, 1]
        with pytest.raises(KeyError, match="no such shard"):
            next(batches)
        del batches


def test_out_of_order_a_slow_first_sample_holds_nobody_back():
    def read(index):
        assert index or others_came.wait(PATIENCE)
        return index

    others_came, got = threading.Event(), []
    with aioloader.patch():
        for batch in DataLoader(Numbers(8, read), num_workers=2, in_order=False):
            got += batch.tolist()
            if len(got) == 5:
                others_came.set()
    assert sorted(got) == list(range(8))
    assert 0 not in got[:5]


# Datasets made of random parts


def records(count):
    return [{"box": [float(n), 1.0], "size": np.full(2, 8.0)} for n in range(count)]


STORED = {
    "array": (lambda: np.full((COUNT, 2), 8.0), lambda data, n: data[n]),
    "large array": (lambda: np.full((COUNT, 3000), 8.0), lambda data, n: data[n][:2]),
    "tensor": (lambda: torch.full((COUNT, 2), 8.0), lambda data, n: data[n]),
    "large tensor": (lambda: torch.full((COUNT, 6000), 8.0), lambda data, n: data[n, 5:7]),
    "records": (lambda: records(COUNT), lambda data, n: data[n]["box"]),
    "many records": (lambda: records(600), lambda data, n: data[10 * n]["size"]),
    "by name": (lambda: dict(enumerate(records(600))), lambda data, n: data[n]["box"]),
    "memo": (dict, lambda data, n: data.setdefault(n // 4, np.full(2, 8.0))),
    "slots": (lambda: [None] * COUNT, lambda data, n: _filled(data, n // 2)),
}


def _filled(slots, number):
    if slots[number] is None:
        slots[number] = [8.0, float(number)]
    return slots[number]


def halve(row, index):
    row[0] /= 2


WRITES = [lambda row, index: None, halve, lambda row, index: index % 11 == 10 and halve(row, index)]


def count(self, index):
    self.calls += 1
    return self.calls


def recent(self, index):
    self.recent = [*self.recent[-2:], index]
    return sum(self.recent)


def lazily(self, index):
    self.lazy = self.lazy or np.random.default_rng(get_worker_info().seed)
    return self.lazy.random()


def reseeding(self, index):
    seed_all(np.random.randint(1000))
    return random.random()


STEPS = [
    *(count, recent, lazily, reseeding),
    lambda self, index: next(self.cycle),
    lambda self, index: random.gauss(0, 1),
    lambda self, index: np.random.normal(),
    lambda self, index: torch.randn(3).sum().item(),
    lambda self, index: torch.randint(9, (1,)).item(),
    lambda self, index: self.rng.random(),
]


def mixed(stored, steps):
    def read(self, index):
        values = []
        for data, (name, write) in zip(self.data, stored, strict=True):
            write(row := STORED[name][1](data, index), index)
            values.append(float(row[0]))
        return torch.tensor([*values, *(step(self, index) for step in steps)], dtype=torch.float64)

    state = {"calls": 0, "recent": [], "lazy": None, "cycle": itertools.cycle(range(5))}
    data = [STORED[name][0]() for name, _ in stored]
    return reading(read, data=data, rng=np.random.default_rng(0), **state)


@settings(max_examples=30)
@given(
    stored=st.lists(
        st.tuples(st.sampled_from(sorted(STORED)), st.sampled_from(WRITES)), max_size=3
    ),
    steps=st.lists(st.sampled_from(STEPS), min_size=1, max_size=4),
    num_workers=st.integers(1, 3),
    batch_size=st.sampled_from([1, 5]),
    persistent_workers=st.booleans(),
    shuffle=st.booleans(),
)
def test_any_mix_of_data_writes_state_and_draws(stored, steps, **options):
    assert_same(lambda: mixed(stored, steps), **options)
