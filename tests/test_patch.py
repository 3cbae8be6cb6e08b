"""`patch()` and `from_dataloader`, with the same DataLoader unpatched as the oracle."""

import contextlib
import copy
import gc
import itertools
import os
import pickle
import random
import threading
import weakref

import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader, get_worker_info
from torch.utils.data.dataloader import _BaseDataLoaderIter, _MultiProcessingDataLoaderIter
from torch.utils.data.datapipes.iter import IterableWrapper

import aioloader
from aioloader import AioLoader, Budget
from aioloader._patch.served import PatchedIterator
from tests.isolation.tools import draws, forks, global_states, seed_all
from tests.support import (
    AsyncNumbers,
    Numbers,
    flat,
    plain,
    wait_for_threads_to_end,
)

pytestmark = forks
WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}
PERSISTENT = {**WORKERS, "persistent_workers": True}


class Eager:
    """Draws in `__iter__` itself, so it matters when and how often that is called."""

    def __iter__(self):
        return iter(torch.randperm(8).view(4, 2).tolist())


class Lazy:
    """Draws for every batch, between the trainer's draws."""

    def __iter__(self):
        return ([random.randrange(12), torch.randint(12, ()).item()] for _ in range(9))


class Rewinds:
    """Its own iterator, as is the one that Lightning puts around a batch sampler to predict."""

    def __iter__(self):
        self.rest = iter(torch.randperm(12).view(6, 2).tolist())
        return self

    def __next__(self):
        return next(self.rest)


class RewindsAtItsEnd:
    at = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.at = (self.at + 1) % 7
        if not self.at:
            raise StopIteration
        return [self.at]


class Shares(data.IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        return iter(range(info.id, 11, info.num_workers) if info else range(11))


ORDERS = {
    "shuffle": lambda: {"batch_size": 2, "shuffle": True},
    "generator": lambda: {"batch_size": 2, "shuffle": True, "generator": torch.Generator()},
    "unbatched": lambda: {"batch_size": None, "sampler": data.SubsetRandomSampler(range(7))},
    "eager": lambda: {"batch_sampler": Eager()},
    "lazy": lambda: {"batch_sampler": Lazy()},
    "stream": lambda: {"dataset": Shares(), "batch_size": 2, "drop_last": True},
    "pipe": lambda: {"dataset": IterableWrapper(range(9)).shuffle().sharding_filter()},
}


def make(order, **settings):
    return DataLoader(**{"dataset": range(12), **ORDERS[order](), **settings})


def train(loader):
    """A pass that is cut short and a whole one, with draws at every moment that a trainer has."""
    seen = []
    seed_all(1)
    for most in (2, None):
        batches = iter(loader)
        seen.append(draws())
        seen += [(plain(batch), draws()) for batch in itertools.islice(batches, most)]
    return seen, global_states()


def where(_):
    return os.getpid(), threading.current_thread().name


def served(loader):
    """Whether a loader of `where` runs on our threads. Otherwise it must run in processes."""
    places = {(pid == os.getpid(), name.startswith("aioloader")) for pid, name in loader}
    assert places in ({(True, True)}, {(False, False)})
    return (True, True) in places


def placed(kind=DataLoader, **settings):
    return kind(Numbers(3, where), None, **{**WORKERS, "num_workers": 1, **settings})


@pytest.mark.parametrize(
    ("order", "settings"),
    [
        *((order, {}) for order in ORDERS),
        *((order, WORKERS) for order in ("generator", "eager", "lazy", "stream")),
        *((order, PERSISTENT) for order in ("shuffle", "eager", "pipe")),
    ],
)
def test_batches_and_the_trainers_draws_are_dataloaders(order, settings):
    expected = train(make(order, **settings))
    with aioloader.patch():
        assert train(make(order, **settings)) == expected


@pytest.mark.parametrize("settings", [{}, PERSISTENT])
def test_other_workers_keep_the_order(settings):
    expected = train(make("shuffle", **settings))
    for options in ({"num_workers": None}, {"num_workers": 0}, {**PERSISTENT, "num_workers": 3}):
        with aioloader.patch(**options):
            assert train(make("shuffle", **settings)) == expected


def test_without_workers_the_dataset_draws_from_the_trainers_generators():
    expected = train(make("shuffle", dataset=Numbers(12, draws)))
    with aioloader.patch():
        assert train(make("shuffle", dataset=Numbers(12, draws))) == expected


def test_a_loader_stays_as_it_was_and_can_be_collected():
    class Bound(DataLoader):
        def __init__(self):
            super().__init__(range(4), 2, num_workers=2, collate_fn=self.add)

        def add(self, samples):
            return sum(samples)

    loader, simple = Bound(), make("shuffle")
    before = dict(vars(loader))
    with aioloader.patch(num_workers=None):
        assert (list(loader), len(iter(loader)), vars(loader)) == ([1, 5], 2, before)
        loader.collate_fn = max
        assert list(loader) == [1, 3]
        list(simple)
        assert b"aioloader" not in pickle.dumps(simple)
        assert len(list(copy.deepcopy(simple))) == 6
        gone = weakref.ref(simple)
        del simple
        gc.collect()
        assert gone() is None


def test_persistent_workers_end_with_a_loader_whose_method_they_call():
    class Bound(DataLoader):
        def __init__(self):
            super().__init__(range(4), 2, collate_fn=self.add, **PERSISTENT)

        def add(self, samples):
            return sum(samples) * self.batch_size

    with aioloader.patch():
        assert list(iter(Bound())) == [2, 10]
        wait_for_threads_to_end()


def test_a_subclass_that_wraps_the_iterator_still_does():
    class Wraps(DataLoader):
        def _get_iterator(self):
            return (-batch for batch in super()._get_iterator())

        def __iter__(self):
            yield from (batch * 10 for batch in super().__iter__())

    with aioloader.patch():
        assert flat(Wraps(AsyncNumbers(3), **WORKERS)) == [0, -10, -20]


@pytest.mark.parametrize("by_patch", [False, True])
def test_persistent_workers_start_once(by_patch):
    started = []
    settings = WORKERS if by_patch else PERSISTENT
    loader = make("shuffle", worker_init_fn=lambda number: started.append(number), **settings)
    with aioloader.patch(**{"persistent_workers": True} if by_patch else {}):
        first = iter(loader)
        next(first)
        assert iter(loader) is first
        assert sorted(flat(first)) == sorted(flat(loader)) == list(range(12))
    assert sorted(started) == [0, 1]


def test_persistent_workers_follow_the_patch_in_and_out():
    loader = placed(persistent_workers=True)
    assert not served(loader)
    with aioloader.patch():
        assert served(loader)
    assert not served(loader)


def test_patches_nest_and_end_in_any_order():
    before = dict(vars(DataLoader)), dict(vars(_BaseDataLoaderIter))
    loader = DataLoader(range(4))
    outer = aioloader.patch(batch_size=2, transform=lambda i: -i)
    with aioloader.patch(batch_size=4) as inner:
        assert (len(loader), plain(list(loader))) == (1, plain([-torch.arange(4)]))
        outer.undo()
        outer.undo()
        assert (len(loader), flat(loader), loader.batch_size) == (1, [0, 1, 2, 3], 1)
    inner.undo()
    assert (dict(vars(DataLoader)), dict(vars(_BaseDataLoaderIter))) == before


@pytest.mark.parametrize("settings", [WORKERS, PERSISTENT])
def test_a_pass_goes_on_when_the_patch_ends_or_begins(settings):
    loader = DataLoader(range(20), **settings)
    with aioloader.patch():
        batches = iter(loader)
        next(batches)
    assert flat(batches) == list(range(1, 20))
    batches = iter(loader)
    with aioloader.patch():
        assert flat(loader) == flat(batches) == list(range(20))


def test_another_librarys_patch_on_top_survives_undo(monkeypatch):
    handle, calls = aioloader.patch(), []
    ours = DataLoader._get_iterator
    with monkeypatch.context() as theirs:
        theirs.setattr(DataLoader, "_get_iterator", lambda self: calls.append(1) or ours(self))
        handle.undo()
        assert not served(placed())
        with aioloader.patch():
            assert served(placed())
    aioloader.patch().undo()
    assert calls == [1, 1] and DataLoader._get_iterator is ours.__wrapped__


def test_a_seed_gives_a_new_order_each_epoch_as_on_an_aioloader():
    ours, loader = AioLoader(range(12), 2, True, seed=4), make("shuffle")
    with aioloader.patch(seed=4):
        assert [flat(loader), flat(loader)] == [flat(ours), flat(ours)]


def test_a_loader_with_its_own_processes_is_named_once():
    class Own(DataLoader):
        def _get_iterator(self):
            return _MultiProcessingDataLoaderIter(self)

    loader = placed(Own, persistent_workers=True)
    with aioloader.patch():
        with pytest.warns(RuntimeWarning, match=r"\.Own runs as it would without patch") as caught:
            first = list(loader)
        assert list(loader) == first and not served(first)
    assert sum("aioloader" in str(each.message) for each in caught) == 1


def test_arguments_that_aioloader_refuses_fall_back_aloud():
    loader = DataLoader(range(3), worker_init_fn="unused without workers")
    refusal = pytest.warns(RuntimeWarning, match="worker_init_fn must be")
    with aioloader.patch(retries=1), refusal as caught:
        assert flat(loader) == flat(loader) == [0, 1, 2]
    assert len(caught) == 1


@pytest.mark.parametrize("settings", [{}, WORKERS])
@pytest.mark.parametrize("options", [{}, {"num_workers": None}])
def test_a_sampler_that_is_its_own_iterator_is_read_once_a_pass(settings, options):
    def epochs(sampler):
        seed_all(1)
        loader = DataLoader(range(12), batch_sampler=sampler, **settings)
        return [flat(itertools.islice(loader, 20)) for _ in range(2)]

    expected = epochs(Rewinds())
    with aioloader.patch(**options):
        assert epochs(Rewinds()) == expected
        assert epochs(RewindsAtItsEnd()) == [[1, 2, 3, 4, 5, 6]] * 2


@pytest.mark.parametrize("settings", [WORKERS, PERSISTENT])
def test_workers_may_be_switched_off_after_the_loader_is_made(settings):
    loader = make("shuffle", **settings)
    loader.num_workers = 0
    expected = train(loader)
    with aioloader.patch():
        assert train(loader) == expected
    with aioloader.patch(retries=1):
        assert isinstance(iter(loader), PatchedIterator)
        assert train(loader) == expected
    assert sorted(flat(AioLoader.from_dataloader(loader))) == list(range(12))


def test_as_a_decorator_it_is_refused_and_leaves_no_patch():
    before = DataLoader._get_iterator
    with pytest.raises(TypeError, match=r"not a decorator.*with aioloader"):
        aioloader.patch()(train)
    assert DataLoader._get_iterator is before


def test_a_batch_sampler_may_reuse_its_list():
    def batches(batch):
        for batch[0] in range(6):
            yield batch

    with aioloader.patch():
        assert flat(DataLoader(range(6), batch_sampler=batches([0]), **WORKERS)) == list(range(6))


def test_errors_keep_their_place():
    with aioloader.patch():
        batches = iter(DataLoader(Numbers(3, lambda i: 1 // (1 - i)), **WORKERS))
        assert next(batches) == 1
        with pytest.raises(ZeroDivisionError):
            next(batches)
        assert flat(batches) == [-1]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"workers": 2}, TypeError, "'workers' is not an argument"),
        ({"dataset": []}, TypeError, "dataset= cannot"),
        ({"num_workers": "auto"}, TypeError, "num_workers must be an int or None"),
        ({"transform": 3}, TypeError, "transform"),
    ],
)
def test_bad_options_are_refused_at_once(options, error, words):
    before = DataLoader._get_iterator
    with pytest.raises(error, match=words):
        aioloader.patch(**options)
    assert DataLoader._get_iterator is before


def test_an_option_that_does_not_fit_a_loader_names_both():
    with aioloader.patch(retries=1), pytest.raises(ValueError, match="map-style") as caught:
        iter(make("stream"))
    assert "gave retries to a DataLoader of Shares" in caught.value.__notes__[0]


@pytest.mark.parametrize("order", [order for order in ORDERS if order != "eager"])
def test_from_dataloader_gives_the_same_epochs(order):
    def epochs(loader):
        seed_all(2)
        return [plain(list(loader)) for _ in range(2)]

    assert epochs(AioLoader.from_dataloader(make(order))) == epochs(make(order))


def test_from_dataloader_keeps_settings_and_drops_those_that_options_rule_out():
    settings = {"timeout": 9, "prefetch_factor": 3, "worker_init_fn": abs, "in_order": False}
    loader = make("shuffle", drop_last=True, collate_fn=sum, **PERSISTENT, **settings)
    same = AioLoader.from_dataloader(loader, retries=2)
    names = [*settings, "dataset", "drop_last", "collate_fn", "num_workers", "persistent_workers"]
    assert [getattr(same, name) for name in names] == [getattr(loader, name) for name in names]
    assert AioLoader.from_dataloader(same, seed=1).retries == 2

    def read(**options):
        return list(AioLoader.from_dataloader(loader, num_workers=0, **options))

    assert read(shuffle=False, batch_size=5) == [10, 35]
    assert read(sampler=[7, 8, 9]) == [15]
    assert read(batch_sampler=[[1], [2, 3]]) == [1, 5]
    assert read(shuffle=False, budget=Budget(12, size=lambda _: 1)) == [66]
    assert list(AioLoader.from_dataloader(DataLoader("ab", 2), batch_size=None)) == ["a", "b"]
    assert flat(AioLoader.from_dataloader(DataLoader(range(3), None), batch_size=3)) == [0, 1, 2]


def test_from_dataloader_refuses_or_warns_of_what_it_would_lose():
    class Doubles(DataLoader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    with pytest.raises(TypeError, match="expected a DataLoader, not range"):
        AioLoader.from_dataloader(range(3))
    with pytest.raises(TypeError, match=r"never ran DataLoader\.__init__"):
        AioLoader.from_dataloader(DataLoader.__new__(DataLoader))
    with pytest.raises(ValueError, match="a SubsetRandomSampler, decides"):
        AioLoader.from_dataloader(make("unbatched"), shuffle=False)
    with pytest.raises(ValueError, match="batch_size= cannot be overridden"):
        AioLoader.from_dataloader(make("lazy"), batch_size=1)
    with pytest.warns(RuntimeWarning, match="Doubles has its own __iter__"):
        AioLoader.from_dataloader(Doubles(range(3)))


@pytest.mark.parametrize("batch_size", [1, None])
def test_a_dataloader_as_the_dataset_warns_if_it_is_batched_again(batch_size):
    warns = pytest.warns(RuntimeWarning, match="from_dataloader")
    with warns if batch_size else contextlib.nullcontext():
        loader = AioLoader(DataLoader(range(4), 2), batch_size)
    assert [batch.dim() for batch in loader] == [2 if batch_size else 1] * 2
