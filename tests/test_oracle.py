"""DataLoader is the oracle: under the same seed, the batches are the same."""

import inspect
import random
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import aioloader
from aioloader import AioLoader
from tests.support import (
    AsyncBatched,
    AsyncNumbers,
    AsyncStream,
    Batched,
    Numbers,
    Stream,
    flat,
    plain,
)


def sample(index):
    return {"x": torch.full((2,), float(index)), "n": np.arange(3) + index, "s": (str(index), 0.5)}


class TorchStream(Stream, data.IterableDataset):
    pass


class GlobalShuffle:
    """Draws from all three global generators, some of it only as it goes."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __iter__(self):
        order = np.random.permutation(self.length).tolist()
        while order:
            yield order.pop((random.randrange(99) + int(torch.randint(9, ()))) % len(order))


ORDERS = {
    "sequential": lambda n: {},
    "shuffle": lambda n: {"shuffle": True},
    "generator": lambda n: {"shuffle": True, "generator": torch.Generator().manual_seed(5)},
    "replacement": lambda n: {"sampler": data.RandomSampler(range(n), True, 2 * n + 33)},
    "weighted": lambda n: {"sampler": data.WeightedRandomSampler([1.0] * n, n)},
    "subset": lambda n: {"sampler": data.SubsetRandomSampler(range(0, n, 2))},
    "distributed": lambda n: {"sampler": data.DistributedSampler(range(n), 3, 1)},
    "list": lambda n: {"sampler": [n - 1, 0, 0]},
    "globals": lambda n: {"sampler": GlobalShuffle(n)},
}


def epochs(loader, count=3):
    """Each epoch's batches, and then what the trainer would draw next."""
    torch.manual_seed(1)
    random.seed(1)
    np.random.seed(1)
    seen = []
    for epoch in range(count):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        seen.append([plain(batch) for batch in loader])
    return seen, torch.rand(1).item(), random.random(), np.random.rand()


@settings(max_examples=120)
@given(
    kind=st.sampled_from([Numbers, AsyncNumbers, Batched, AsyncBatched]),
    length=st.integers(1, 40),
    batch_size=st.none() | st.integers(1, 9),
    drop_last=st.booleans(),
    order=st.sampled_from(sorted(ORDERS)),
    workers=st.sampled_from([None, 0, 1, 3]),
    collate=st.sampled_from([None, repr]),
)
def test_map_style_batches_equal_dataloaders(
    kind, length, batch_size, drop_last, order, workers, collate
):
    shared = {"batch_size": batch_size, "drop_last": drop_last and batch_size is not None}
    shared["collate_fn"] = collate
    theirs = data.DataLoader(Numbers(length, sample), **shared, **ORDERS[order](length))
    with AioLoader(
        kind(length, sample), num_workers=workers, **shared, **ORDERS[order](length)
    ) as ours:
        assert len(ours) == len(theirs)
        assert epochs(ours) == epochs(theirs)


@settings(max_examples=50)
@given(
    kind=st.sampled_from([Stream, AsyncStream, TorchStream]),
    length=st.integers(0, 30),
    batch_size=st.none() | st.integers(1, 9),
    drop_last=st.booleans(),
    workers=st.sampled_from([None, 0, 1]),
)
def test_stream_batches_equal_dataloaders(kind, length, batch_size, drop_last, workers):
    shared = {"batch_size": batch_size, "drop_last": drop_last and batch_size is not None}
    theirs = data.DataLoader(TorchStream(length, sample), **shared)
    with AioLoader(kind(length, sample), num_workers=workers, **shared) as ours:
        assert len(ours) == len(theirs)
        assert epochs(ours) == epochs(theirs)


@pytest.mark.parametrize("kind", [Numbers, AsyncNumbers, Batched])
def test_a_custom_batch_sampler(kind):
    batches = [[4, 1], [0], [], [3, 3, 2]]
    ours = AioLoader(kind(5), batch_sampler=batches, collate_fn=list)
    assert list(ours) == list(data.DataLoader(Numbers(5), batch_sampler=batches, collate_fn=list))


def test_a_batch_sampler_that_reuses_its_list():
    def batches():
        batch = []
        for index in range(8):
            batch[:] = [index, index]
            yield batch

    assert flat(AioLoader(Numbers(8), batch_sampler=batches())) == sorted([*range(8)] * 2)


@pytest.mark.parametrize("ending", ["break", "the trainer draws"])
def test_a_sampler_that_draws_as_it_goes_does_not_repeat_itself(ending):
    class AsItGoes:
        def __iter__(self):
            return (random.randrange(10**12) for _ in range(400))

    loader, seen = AioLoader(range(10**12), batch_size=4, sampler=AsItGoes()), []
    for _ in range(3):
        for step, batch in enumerate(loader):
            seen += batch.tolist() if step else []
            if ending == "break" and step == 90:
                break
            if ending == "the trainer draws":
                random.random()
    assert len(set(seen)) == len(seen)


def test_a_sampler_that_is_its_own_iterator_is_started_once():
    class Restarting:
        def __iter__(self):
            self.rest = iter(range(5))
            return self

        def __next__(self):
            return next(self.rest)

    assert flat(AioLoader(range(5), batch_size=2, sampler=Restarting())) == list(range(5))


def test_a_batch_sampler_given_as_the_sampler_indexes_with_lists():
    dataset = data.TensorDataset(torch.arange(10))
    arguments = {"batch_size": None, "sampler": data.BatchSampler(range(10), 4, False)}
    assert epochs(AioLoader(dataset, **arguments)) == epochs(data.DataLoader(dataset, **arguments))


def test_getitems_may_return_a_finished_batch():
    class Columns(Numbers):
        def __getitems__(self, indices):
            return {"x": torch.tensor(indices)}

    loader = AioLoader(Columns(5), batch_size=3, collate_fn=lambda batch: batch["x"].tolist())
    assert list(loader) == [[0, 1, 2], [3, 4]]


def test_keys_need_not_be_ints():
    assert flat(AioLoader({"a": 1, "b": 2}, sampler=["b", "a", "b"], batch_size=2)) == [2, 1, 2]


def test_a_large_shuffle_is_dataloaders():
    arguments = {"dataset": range(100_000), "batch_size": 10_000, "shuffle": True}
    assert epochs(AioLoader(**arguments), 1) == epochs(data.DataLoader(**arguments), 1)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_persistent_workers_shuffle_as_dataloaders_do():
    arguments = {"batch_size": 4, "shuffle": True, "num_workers": 1, "persistent_workers": True}
    theirs = data.DataLoader(Numbers(20), multiprocessing_context="fork", **arguments)
    with AioLoader(Numbers(20), multiprocessing_context="spawn", **arguments) as ours:
        assert epochs(ours) == epochs(theirs)


def test_wrappers_around_an_async_dataset():
    train, _ = data.random_split(AsyncNumbers(10), [7, 3], torch.Generator().manual_seed(0))
    mixed = data.ConcatDataset([train, Numbers(3, lambda i: 100 + i), AsyncNumbers(2)])
    assert flat(AioLoader(train, batch_size=3)) == train.indices
    assert flat(AioLoader(mixed, batch_size=4)) == [*train.indices, 100, 101, 102, 0, 1]
    assert flat(AioLoader(data.Subset(mixed, [-1, 8]), batch_size=2)) == [1, 101]
    assert flat(AioLoader(data.Subset(AsyncBatched(9), [8, 2]), batch_size=2)) == [8, 2]


def test_the_signature_starts_as_dataloaders_does():
    ours = list(inspect.signature(AioLoader.__init__).parameters.values())
    theirs = list(inspect.signature(data.DataLoader.__init__).parameters.values())
    assert [(p.name, p.kind) for p in ours[: len(theirs)]] == [(p.name, p.kind) for p in theirs]
    differing = [a.name for a, b in zip(ours, theirs, strict=False) if a.default != b.default]
    assert differing == ["num_workers"]
    loader = AioLoader(range(3))
    for parameter in ours[len(theirs) :]:
        assert parameter.kind is parameter.KEYWORD_ONLY
        assert vars(loader)[parameter.name] == parameter.default
    assert isinstance(loader, data.DataLoader)


def test_the_public_names():
    classes = ["AioLoader", "Budget", "CheckReport", "Mix", "Pack", "Shuffle", "Stage", "Stats"]
    assert aioloader.__all__ == [*classes, "check", "patch", "rng"]


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_workers": -1},
        {"timeout": -1},
        {"batch_size": 0},
        {"batch_size": None, "drop_last": True},
        {"shuffle": True, "sampler": [0]},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"batch_sampler": [[0]], "shuffle": True},
        {"num_workers": 0, "prefetch_factor": 2},
        {"num_workers": 0, "persistent_workers": True},
        {"num_workers": 1, "prefetch_factor": -1},
    ],
)
@pytest.mark.parametrize("seed", [None, 1])
def test_dataloaders_bad_arguments_are_refused(arguments, seed):
    with pytest.raises(ValueError):
        data.DataLoader(range(4), **arguments)
    with pytest.raises(ValueError):
        AioLoader(range(4), seed=seed, **arguments)


@pytest.mark.parametrize(
    ("dataset", "arguments", "error", "message"),
    [
        (object(), {}, TypeError, "not a dataset"),
        (Numbers, {}, TypeError, "pass an instance"),
        (Stream(3), {"shuffle": True}, ValueError, "shuffle"),
        (Stream(3), {"retries": 1}, ValueError, "retries needs a map-style"),
        (AsyncStream(3), {"hedge": True}, ValueError, "hedge needs a map-style"),
        (Stream(3), {"sample_timeout": 1}, ValueError, "sample_timeout needs a map-style"),
        (Stream(3), {"on_error": "replace"}, ValueError, "needs a map-style"),
        (Stream(3), {"on_error": "drop"}, ValueError, "covers transform= only"),
        (range(3), {"num_workers": 2.0}, TypeError, "num_workers must be an int"),
        (range(3), {"num_workers": 0, "timeout": 1}, ValueError, "cannot interrupt"),
        (range(3), {"num_workers": 0, "hedge": True}, ValueError, "cannot interrupt"),
        (range(3), {"isolation": "serial", "sample_timeout": 1}, ValueError, "forbids"),
        (range(3), {"prefetch_factor": 0}, ValueError, "prefetch_factor"),
        (range(3), {"transform": 3}, TypeError, "callable"),
        (range(3), {"collate_fn": AsyncNumbers.__getitem__}, TypeError, "cannot be async"),
        (range(3), {"executor": "process", "transform": str}, ValueError, "executor must be"),
        (range(3), {"concurrency": 0}, ValueError, "concurrency must be at least 1"),
        (range(3), {"event_loop": "mine"}, ValueError, "'auto', 'private'"),
        (range(3), {"max_buffer_bytes": "1GB"}, TypeError, "max_buffer_bytes"),
        (range(3), {"isolation": True}, ValueError, "isolation must be"),
        (range(3), {"seed": 1.5, "shuffle": True}, TypeError, "seed must be an int"),
        (range(3), {"generator": 7}, TypeError, "use seed="),
        (range(3), {"shard": (2, 2)}, ValueError, "rank < world_size"),
        (range(3), {"shard": 1}, TypeError, "shard must be"),
        (range(3), {"retries": -1}, ValueError, "retries"),
        (range(3), {"sample_timeout": 0}, ValueError, "above 0"),
        (range(3), {"hedge": 0.1}, TypeError, "True or False"),
        (range(3), {"on_error": "skip"}, ValueError, "'raise', 'drop', 'replace'"),
        (range(3), {"catch": OSError()}, TypeError, "catch must be"),
        (range(3), {"device": "gpu"}, ValueError, "device='gpu'"),
    ],
)
def test_bad_arguments_fail_in_the_constructor(dataset, arguments, error, message):
    with pytest.raises(error, match=message):
        AioLoader(dataset, **arguments)


def test_a_loader_rebuilt_from_its_attributes_is_still_tuned():
    loader = AioLoader(range(4), batch_size=2)
    assert loader.num_workers >= 2
    again = AioLoader(
        range(4), 2, num_workers=loader.num_workers, prefetch_factor=loader.prefetch_factor
    )
    assert again._spec().options == loader._spec().options
    assert again._spec().options.num_workers is None


def test_pin_memory_pins_or_warns_as_dataloader_does():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (batch,) = AioLoader(range(4), batch_size=4, pin_memory=True)
    assert batch.tolist() == [0, 1, 2, 3]
    assert (
        batch.is_pinned() if torch.cuda.is_available() else "pin_memory" in str(caught[0].message)
    )


def test_pin_memory_device_has_no_effect_and_says_so():
    with pytest.warns(UserWarning, match="pin_memory_device is deprecated"):
        assert flat(AioLoader(range(2), pin_memory_device="cuda")) == [0, 1]
