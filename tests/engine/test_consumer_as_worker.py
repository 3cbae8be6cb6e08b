"""The consumer's thread as one of the widths: where a job runs changes no result."""

import asyncio
import io
import itertools
import math
import threading

import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

import aioloader
from aioloader import AioLoader, Mix, Shuffle
from aioloader._engine import tuner
from aioloader._tuning.limit import ConcurrencyLimit
from aioloader._tuning.width import UNLIMITED
from tests import widths
from tests.isolation.tools import Meeting, draws, global_states, samples
from tests.support import Batched, Numbers, Stream, flat, plain


def noisy(sample):
    return sample, draws()


def twice(sample):
    yield sample
    yield sample


def here(_):
    return threading.get_ident()


LOADERS = {
    "map": lambda: AioLoader(Numbers(200, noisy), 5, shuffle=True, seed=1),
    "batched": lambda: AioLoader(Batched(200, noisy), 5, seed=1),
    "stream": lambda: AioLoader(Stream(200), 5, seed=1, transform=noisy),
    "stages": lambda: AioLoader(Numbers(99), 5, seed=1, transform=[twice, Shuffle(9), noisy]),
    "mix": lambda: AioLoader(Mix([Numbers(99, noisy), Stream(99, noisy)]), 5, seed=1),
}


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_no_width_changes_a_byte(make, monkeypatch):
    runs, before = [], global_states()
    for script in ([UNLIMITED], [0], widths.FLAPPING):
        with monkeypatch.context() as patch, make() as loader:
            widths.follow(patch, *script)
            runs.append([plain(list(loader)) for _ in range(2)])
    assert runs[0] == runs[1] == runs[2]
    assert global_states() == before


@pytest.fixture
def inline(monkeypatch):
    widths.follow(monkeypatch, 0)
    monkeypatch.setattr(ConcurrencyLimit, "waits", False)  # on a busy machine, any read may seem to


def test_the_consumer_works_as_a_worker_and_is_none_afterwards(inline):
    def read(index):
        grad, shared = torch.is_grad_enabled(), id(get_worker_info().dataset) == original
        return here(index), shared, torch.get_num_threads(), grad

    dataset, threads = Numbers(40, read), torch.get_num_threads()
    original = id(dataset)
    with torch.no_grad():
        for batch in AioLoader(dataset, 4, collate_fn=list):
            assert set(batch) == {(threading.get_ident(), False, 1, True)}
            assert get_worker_info() is None
            assert (torch.get_num_threads(), torch.is_grad_enabled()) == (threads, False)


@pytest.mark.parametrize(
    "settings",
    [{"timeout": 60}, {"sample_timeout": 60}, {"in_order": False}, {"worker_init_fn": id}],
    ids=lambda settings: next(iter(settings)),
)
def test_work_that_it_might_have_to_leave_stays_on_a_thread(inline, settings):
    assert threading.get_ident() not in samples(Numbers(20, here), **settings)


def test_a_consumer_inside_an_event_loop_leaves_the_work_to_a_thread(inline):
    async def main():
        return samples(Numbers(20, lambda index: asyncio.run(asyncio.sleep(0, index))))

    assert asyncio.run(main()) == list(range(20))


def test_an_iterator_may_move_to_another_thread(inline):
    class Strict(Numbers):
        thread = None

        def __getitem__(self, index):
            self.thread = self.thread or threading.get_ident()
            assert self.thread == threading.get_ident()
            return index

    batches = iter(AioLoader(Strict(40), 4))
    got = flat(itertools.islice(batches, 3))
    other = threading.Thread(target=lambda: got.extend(flat(batches)))
    other.start()
    other.join()
    assert got == list(range(40))


@pytest.mark.parametrize("steps", [2, None])
def test_the_files_that_it_opened_are_closed(inline, steps, tmp_path):
    class Lazy(Numbers):
        file = None

        def __getitem__(self, index):
            self.file = self.file or io.FileIO(tmp_path / "file", "w+")
            return self.file.fileno()

    with AioLoader(Lazy(20), 4) as loader:
        (descriptor,) = set(flat(itertools.islice(loader, steps)))
    with pytest.raises(OSError, match="Bad file descriptor"):
        io.FileIO(descriptor, closefd=False)


def test_a_worker_that_joins_late_is_told_the_epoch(monkeypatch):
    class Told(Numbers):
        epoch = None

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __getitem__(self, index):
            return self.epoch

    with AioLoader(Told(40), 4, persistent_workers=True) as loader:
        for epoch, width in enumerate([0, 2, 0, UNLIMITED]):
            with monkeypatch.context() as patch:
                widths.follow(patch, width)
                loader.set_epoch(epoch)
                assert flat(loader) == [epoch] * 40


@pytest.mark.parametrize("patched", [False, True])
def test_fixed_workers_that_take_turns_overlap_once_a_read_waits(inline, patched, monkeypatch):
    meet, threads = Meeting(3), set()
    usual = {name: getattr(tuner, name) for name in ("_LONGEST_PREEMPTION", "_is_searched")}
    # On a busy machine, a pause in the first reads would pass for a wait.
    monkeypatch.setattr(tuner, "_LONGEST_PREEMPTION", math.inf)
    monkeypatch.setattr(tuner, "_is_searched", lambda queue: True)

    def read(index):
        if index == 38:
            threads.add(threading.get_ident())
            vars(tuner).update(usual)
        if index >= 40:
            meet()
        return index

    with aioloader.patch():
        loader = (DataLoader if patched else AioLoader)(Numbers(60, read), 2, num_workers=3)
        assert flat(loader) == list(range(60))
    assert threads == {threading.get_ident()}
