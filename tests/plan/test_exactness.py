"""Resumes and shards that would lose or repeat samples are exact, or raise."""

import collections
import dataclasses
import io
import itertools
import json
import pickle
import queue
import random
import threading
import warnings

import pytest
import torch
from torch.utils import data

from aioloader import AioLoader
from tests.resuming import stored
from tests.sources import CountsReads, Deferred, N, Position, StatefulSampler
from tests.support import PATIENCE, AsyncStream, Numbers, Stream, flat


def rest_and_resumed(make, steps, prepare=lambda loader: None):
    loader, again = make(), make()
    prepare(loader)
    batches = iter(loader)
    list(itertools.islice(batches, steps))
    again.load_state_dict(loader.state_dict())
    return flat(batches), flat(again)


class ByEpoch(data.IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(8), 8))


class Entropy(data.IterableDataset):
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(100), 100))


class AsyncEntropy:
    async def __aiter__(self):
        for item in Entropy():
            yield item


def order(epoch):
    return random.Random(epoch).sample(range(8), 8)


@pytest.mark.parametrize("arguments", [{}, {"generator": torch.Generator()}, {"seed": 1}])
def test_a_tensor_is_a_dataset_that_can_be_shuffled(arguments):
    loader = AioLoader(torch.arange(5000), 700, shuffle=True, **arguments)
    assert sorted(flat(loader)) == list(range(5000))


def test_the_epoch_that_the_dataset_was_told_is_told_again_and_never_advanced():
    loader, again = AioLoader(ByEpoch(), 4, seed=0), AioLoader(ByEpoch(), 4, seed=0)
    loader.set_epoch(3)
    assert flat(loader) == order(3)
    next(iter(loader))
    again.load_state_dict(stored(loader))
    assert [flat(again), flat(again)] == [order(3)[4:], order(3)]


def test_an_epoch_that_the_program_told_the_dataset_itself_stands():
    loader, again = AioLoader(ByEpoch(), 4, seed=0), AioLoader(ByEpoch(), 4, seed=0)
    loader.set_epoch(3)
    loader.dataset.set_epoch(5)
    next(iter(loader))
    again.dataset.set_epoch(5)
    again.load_state_dict(stored(loader))
    assert flat(again) == order(5)[4:]


def test_persistent_workers_hear_of_a_new_epoch():
    with AioLoader(ByEpoch(), 4, num_workers=1, persistent_workers=True) as loader:
        for epoch in (2, 0, 7):
            loader.set_epoch(epoch)
            assert flat(loader) == order(epoch)


@dataclasses.dataclass
class Record:
    at: int


Pair = collections.namedtuple("Pair", "at other")


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (Record, lambda state: state.at),
        (lambda at: Pair(at, {1, 2}), lambda state: state.at),
        (lambda at: collections.defaultdict(int, at=at), lambda state: state["at"] + state["new"]),
        (lambda at: {"a": [Record(at)], (1, 2): b""}, lambda state: state["a"][0].at),
        (torch.tensor, int),
        (int, int),
    ],
)
def test_a_state_of_any_type_comes_back_as_it_was_given(wrap, unwrap):
    class Wrapped(Deferred):
        def state_dict(self):
            return wrap(self.at)

        def load_state_dict(self, state):
            assert type(state) is type(wrap(0))
            self.start = unwrap(state)

    first, second = (AioLoader(Wrapped(), 2, seed=0) for _ in "12")
    batches = iter(first)
    next(batches)
    second.load_state_dict(pickle.loads(pickle.dumps(first.state_dict())))
    assert flat(second) == flat(batches)


@pytest.mark.parametrize("workers", [None, 0, 2])
@pytest.mark.parametrize("steps", [0, 2, None])
def test_a_setting_in_a_map_style_datasets_state_is_restored(workers, steps):
    class Curriculum(Numbers):
        level = 0

        def __getitem__(self, index):
            return self.level

        def state_dict(self):
            return {"level": self.level}

        def load_state_dict(self, state):
            self.level = state["level"]

    first, second = (AioLoader(Curriculum(4), num_workers=workers) for _ in "12")
    first.dataset.level = 3
    batches = iter(first)
    list(itertools.islice(batches, steps))
    first.dataset.level = 5
    second.load_state_dict(stored(first))
    rest = flat(batches)
    assert flat(second) == (rest or [5] * 4)
    assert flat(second) == flat(first) == [5] * 4


def test_readers_whose_states_differ_need_their_number():
    first = AioLoader(CountsReads(N), num_workers=2)
    list(itertools.islice(first, 3))
    with pytest.raises(ValueError, match="resume with num_workers=2"):
        AioLoader(CountsReads(N), num_workers=3).load_state_dict(stored(first))


def test_a_state_on_the_samplers_iterator_is_used_where_a_replay_cannot_be():
    class Indices(Position):
        def __next__(self):
            if not self.left:
                raise StopIteration
            return self.left.pop()

    class Sampler:
        def __iter__(self):
            indices = Indices()
            indices.left = list(Entropy())
            return indices

    rest, resumed = rest_and_resumed(lambda: AioLoader(range(100), 7, sampler=Sampler()), 3)
    assert resumed == rest
    assert len(rest) == 79


@pytest.mark.parametrize(("every", "calls", "replayed"), [(1, 6, 0), (3, 2, 1), (0, 0, 7)])
def test_snapshot_every_n_steps(every, calls, replayed):
    saved, read = [], []

    class Logged(Deferred):
        def __iter__(self):
            return (read.append(item) or item for item in super().__iter__())

        def state_dict(self):
            saved.extend([self.at] if self.at else [])
            return super().state_dict()

    first, second = (
        AioLoader(Logged(), num_workers=0, seed=0, snapshot_every_n_steps=every) for _ in "12"
    )
    list(itertools.islice(first, 7))
    assert len(saved) == calls  # never after the first item, which does not show how it draws
    second.load_state_dict(stored(first))
    read.clear()
    assert len(flat(second)) == N - 7 == len(read) - replayed


@pytest.mark.parametrize("kind", [Entropy, AsyncEntropy])
def test_a_stream_that_replays_differently_is_refused(kind):
    first, second = AioLoader(kind(), 10), AioLoader(kind(), 10)
    list(itertools.islice(first, 5))
    second.load_state_dict(stored(first))
    batches = iter(second)
    with pytest.raises(RuntimeError, match="first 50 items are not those that it gave"):
        next(batches)
    with pytest.raises(RuntimeError, match="closed or interrupted"):
        next(batches)


@pytest.mark.parametrize(
    "item",
    [
        lambda n: torch.full((3, 40, 40), n / 1000),
        lambda n: {"id": f"sample {n}", "label": 0},
        lambda n: (b"header" * 100 + b"%d" % n, 0),
        lambda n: Record(n),
        lambda n: torch.zeros(9000).index_fill(0, torch.tensor(n), 1),
        lambda n: io.BytesIO(b"%d" % n),
    ],
)
def test_an_item_that_has_gone_from_a_stream_is_noticed(item):
    first = AioLoader(Stream(400, item), 99, collate_fn=list)
    second = AioLoader(Stream(399, lambda n: item(n + (n > 290))), 5, collate_fn=list)
    same = AioLoader(Stream(400, item), 5, collate_fn=list)
    list(itertools.islice(first, 3))
    for loader in (second, same):
        loader.load_state_dict(stored(first))
    assert len(flat(same)) == 103
    with pytest.raises(RuntimeError, match="cannot resume"):
        list(second)


def test_the_replay_check_can_be_waived():
    first, second = (AioLoader(Stream(6, lambda n, e=e: n + e), 2) for e in (0.0, 1e-9))
    next(iter(first))
    state = stored(first)
    del state["digests"]
    second.load_state_dict(state)
    assert [round(item) for item in flat(second)] == [2, 3, 4, 5]


@pytest.mark.parametrize("kind", [Entropy, AsyncEntropy])
@pytest.mark.parametrize("workers", [None, 0])
def test_a_stream_that_would_differ_between_ranks_is_refused(kind, workers):
    with pytest.raises(RuntimeError, match="gives every rank the same items"):
        next(iter(AioLoader(kind(), 10, shard=(0, 2), num_workers=workers)))


@pytest.mark.parametrize("holds", ["generator", "queue", "nothing"])
def test_checking_a_split_stream_uses_none_of_it_up(holds):
    class Once(data.IterableDataset):
        def __init__(self):
            self.passes, self.items = 0, (n for n in range(50)) if holds == "generator" else None
            if holds == "queue":
                self.queue = queue.SimpleQueue()
                for item in [*range(50), None]:
                    self.queue.put(item)

        def __iter__(self):
            self.passes += 1
            if holds == "queue":
                return iter(self.queue.get, None)
            return self.items or iter(range(50 * self.passes))

    assert flat(AioLoader(Once(), 4, shard=(1, 2), num_workers=0)) == list(range(1, 50, 2))


SAMPLINGS = [
    lambda: {"shuffle": True},
    lambda: {"shuffle": True, "shard": (0, 2)},
    lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    lambda: {"shuffle": True, "seed": 1},
    lambda: {"sampler": data.SubsetRandomSampler(range(N))},
    lambda: {"sampler": StatefulSampler()},
]


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("epoch", [None, 5])
def test_state_dict_changes_nothing(sampling, epoch):
    def run(peek):
        torch.manual_seed(0)
        loader = AioLoader(Numbers(N, lambda i: i + random.random()), 5, **sampling())
        peek(loader)
        batches = iter(loader)
        peek(loader)
        drawn = torch.rand(()).item()
        if epoch is not None:
            loader.set_epoch(epoch)
        passes = [(batch.tolist(), peek(loader))[0] for batch in batches]
        return drawn, passes, flat(loader), torch.rand(()).item()

    assert run(AioLoader.state_dict) == run(lambda loader: None)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_a_state_from_between_iter_and_next_leaves_later_epochs_as_they_were(sampling):
    first, second = (
        AioLoader(Numbers(N, lambda i: i + random.random()), 5, **sampling()) for _ in "12"
    )
    batches = iter(first)
    state, trainers = stored(first), torch.get_rng_state()
    expected = [flat(batches), flat(first)]
    second.load_state_dict(state)
    torch.set_rng_state(trainers)
    assert [flat(second), flat(second)] == expected


def test_an_assigned_seed_is_used():
    loader = AioLoader(range(12), 4, shuffle=True, seed=0)
    loader.seed = 1
    assert flat(loader) == flat(AioLoader(range(12), 4, shuffle=True, seed=1))
    with pytest.raises(ValueError, match="make a new one with seed=None"):
        loader.seed = None


@pytest.mark.parametrize("slow", [1, 2, 3])
def test_substitutes_from_the_batch_do_not_depend_on_which_sample_fails_first(slow):
    def run(workers):
        others_failed = threading.Semaphore(0)
        waited = []

        def read(index):
            if workers and index == slow and not waited:
                waited.append(True)
                for _ in range(2):
                    others_failed.acquire(timeout=PATIENCE)
            if index in (1, 2, 3):
                others_failed.release()
                raise OSError
            return index

        settings = {"num_workers": workers, "on_error": "replace", "seed": 0}
        return flat(AioLoader(Numbers(N, read), 6, sampler=StatefulSampler(), **settings))

    assert run(6) == run(0)


@pytest.mark.parametrize(
    "make", [lambda: (n for n in range(5)), lambda: iter(range(5)), lambda: aiter(AsyncStream(5))]
)
def test_a_spent_generator_is_an_error(make):
    with AioLoader(make(), 2) as loader:
        assert flat(loader) == list(range(5))
        with pytest.raises(RuntimeError, match="has been used up"):
            list(loader)


def test_a_half_used_generator_warns_of_what_was_read_ahead():
    loader = AioLoader(itertools.count(), 2)
    next(iter(loader))
    with pytest.warns(RuntimeWarning, match="had read ahead are missing"):
        next(iter(loader))
    inline = AioLoader(itertools.count(), 2, num_workers=0)
    assert flat([next(iter(inline)), next(iter(inline))]) == [0, 1, 2, 3]


@pytest.mark.parametrize("loader", [data.DataLoader, AioLoader])
@pytest.mark.parametrize("asked", [False, True])
def test_a_stream_that_outruns_its_len_warns_as_in_torch(loader, asked):
    class Long(data.IterableDataset):
        def __len__(self):
            return 3

        def __iter__(self):
            return iter(range(5))

    stream = loader(Long())
    assert not asked or len(stream) == 3
    counts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in stream:
            counts.append(len(caught))
    assert counts == ([0, 0, 0, 1, 2] if asked else [0] * 5)
    for warning in caught:
        assert "was reported to be 3" in str(warning.message)
        assert warning.category is UserWarning
        assert warning.filename == __file__ or loader is data.DataLoader  # torch 2.6 names itself


@pytest.mark.parametrize("transform", [None, [lambda n: (yield n)]])
@pytest.mark.parametrize("batch_size", [2, 512])
def test_out_of_order_a_stalled_reader_holds_back_no_other(transform, batch_size):
    release, count = threading.Event(), 30 * batch_size

    class Stalls(data.IterableDataset):
        def __iter__(self):
            if data.get_worker_info().id == 0:
                release.wait(PATIENCE)
                yield from range(-batch_size, 0)
            else:
                yield from range(count)

    def make():
        settings = {"num_workers": 2, "in_order": False, "transform": transform}
        return AioLoader(Stalls(), batch_size, timeout=PATIENCE / 2, **settings)

    first, second = make(), make()
    batches = iter(first)
    assert flat(itertools.islice(batches, 30)) == list(range(count))
    second.load_state_dict(stored(first))
    release.set()
    assert flat(batches) == flat(second) == list(range(-batch_size, 0))


def test_damage_to_what_format_2_adds_is_noticed():
    loader = AioLoader(ByEpoch(), 4)
    loader.set_epoch(3)
    state = stored(loader)
    assert state["version"] == 2
    with pytest.raises(ValueError, match="its checksum does not match"):
        loader.load_state_dict(json.loads(json.dumps(state).replace('_epoch": 3', '_epoch": 4')))
