"""Concurrency, order and bounded look-ahead."""

import asyncio
import itertools
import threading

import pytest
import torch

from aioloader import AioLoader
from aioloader._tuning.limit import ConcurrencyLimit
from tests.support import KINDS, PATIENCE, AsyncNumbers, Numbers, Stream, flat, wait_until


def settled(loader, batches):
    """Wait until every batch that the loader has planned is ready."""
    lookahead = batches._pass.run.scheduler.segments[-1]
    wait_until(lambda: loader.stats().buffered_batches == len(lookahead.blocks))


@pytest.mark.parametrize("workers", [None, 16])
@pytest.mark.usefixtures("on_threads")
def test_blocking_reads_run_together(workers):
    together = threading.Barrier(16, timeout=PATIENCE)
    dataset = Numbers(16, lambda index: (together.wait(), index)[1])
    assert flat(AioLoader(dataset, batch_size=4, num_workers=workers)) == list(range(16))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.usefixtures("on_threads")
def test_transforms_run_together_off_the_consumers_thread(kind):
    together = threading.Barrier(4, timeout=PATIENCE)

    def transform(_):
        together.wait()
        return threading.get_ident()

    threads = set(flat(AioLoader(kind(4), batch_size=4, transform=transform)))
    assert len(threads - {threading.get_ident()}) == 4


def test_one_slow_fetch_does_not_idle_the_rest():
    far_ahead = asyncio.Event()

    async def read(index):
        if index == 0:
            await asyncio.wait_for(far_ahead.wait(), PATIENCE)
        if index == 1500:
            far_ahead.set()
        return index

    assert flat(AioLoader(AsyncNumbers(2000, read), batch_size=8)) == list(range(2000))


def test_concurrency_is_the_number_of_fetches_in_flight():
    full, flying, most = asyncio.Event(), set(), []

    async def read(index):
        flying.add(index)
        most.append(len(flying))
        if len(flying) == 5:
            full.set()
        await full.wait()
        await asyncio.sleep(0)
        flying.remove(index)
        return index

    assert flat(AioLoader(AsyncNumbers(60, read), batch_size=2, concurrency=5)) == list(range(60))
    assert max(most) == 5


@pytest.mark.parametrize("kind", KINDS)
def test_no_workers_means_the_iterating_thread(kind):
    loader = AioLoader(kind(9), 2, num_workers=0, transform=lambda _: threading.get_ident())
    assert set(flat(loader)) == {threading.get_ident()}


def test_no_workers_reads_nothing_ahead():
    read = []
    batches = iter(AioLoader(Numbers(99, lambda i: read.append(i) or i), 3, num_workers=0))
    next(batches)
    assert read == [0, 1, 2]


def test_in_order_false_delivers_what_is_ready():
    release = threading.Event()
    dataset = Numbers(4, lambda index: index if index or not release.wait(PATIENCE) else 0)
    batches = iter(AioLoader(dataset, num_workers=2, in_order=False))
    assert flat(itertools.islice(batches, 3)) == [1, 2, 3]
    release.set()
    assert flat(batches) == [0]


def test_the_sampler_is_read_on_the_consumers_thread_only():
    threads = set()

    def sampler():
        for index in range(300):
            threads.add(threading.get_ident())
            yield index

    assert flat(AioLoader(AsyncNumbers(300), 4, sampler=sampler())) == list(range(300))
    assert threads == {threading.get_ident()}


def test_cheap_samples_travel_in_chunks(tmp_path):
    loader = AioLoader(list(range(25_600)), batch_size=256)
    with loader.trace(tmp_path / "trace.json"):
        assert flat(loader) == list(range(25_600))
    assert (tmp_path / "trace.json").read_text().count('"fetch"') < 2560


@pytest.mark.usefixtures("on_threads")
def test_prefetch_factor_is_batches_for_each_worker():
    read = []
    dataset = Numbers(999, lambda index: read.append(index) or index)
    loader = AioLoader(dataset, batch_size=2, num_workers=2, prefetch_factor=3)
    batches = iter(loader)
    next(batches)
    settled(loader, batches)
    assert sorted(read) == list(range(2 * (1 + 2 * 3)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.usefixtures("on_threads")
def test_a_stalled_consumer_stops_the_look_ahead(kind):
    read = []
    loader = AioLoader(kind(10**9, lambda index: read.append(index) or index), batch_size=8)
    batches = iter(loader)
    next(batches)
    settled(loader, batches)
    assert 8 < len(read) < 20_000


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("budget", [1, 5])
@pytest.mark.usefixtures("on_threads")
def test_max_buffer_bytes(kind, budget):
    read = []
    dataset = kind(40, lambda index: read.append(index) or torch.zeros(2**18, dtype=torch.uint8))
    loader = AioLoader(dataset, batch_size=2, max_buffer_bytes=budget * 2**18)
    batches = iter(loader)
    for count in range(1, 21):
        next(batches)
        settled(loader, batches)
        assert len(read) <= 2 * (count + max(1, budget // 2))
    assert loader.stats().peak_buffered_bytes <= max(2, budget) * 2**18


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("persistent", [False, True])
def test_two_iterators_are_independent(kind, persistent):
    with AioLoader(kind(300), batch_size=3, persistent_workers=persistent) as loader:
        first, second = iter(loader), iter(loader)
        head = [next(first), next(first)]
        assert next(second).tolist() == [0, 1, 2]
        assert flat([*head, *first]) == list(range(300))
        assert flat(second) == list(range(3, 300))


def test_persistent_workers_keep_their_threads():
    dataset = Stream(4, lambda _: threading.current_thread())
    with AioLoader(dataset, collate_fn=list, persistent_workers=True) as loader:
        first = set(flat(loader))
        next(iter(loader))
        assert set(flat(loader)) == first
    thread = first.pop()
    assert thread not in threading.enumerate()
    thread.join(PATIENCE)  # Python unlists a thread a moment before it stops being alive
    assert not thread.is_alive()


def test_threads_may_share_an_iterator():
    batches, got = iter(AioLoader(Numbers(2000), batch_size=4)), []
    threads = [threading.Thread(target=lambda: got.extend(flat(batches))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(got) == list(range(2000))


def test_the_width_of_async_fetches_is_told_the_load_of_the_process(monkeypatch):
    loads, observe = [], ConcurrencyLimit.observe

    def watched(self, window):
        if self.cores is None:
            loads.append(window.load)
        observe(self, window)

    async def read(index):
        return await asyncio.sleep(0.2, index)

    monkeypatch.setattr(ConcurrencyLimit, "observe", watched)
    for _ in AioLoader(AsyncNumbers(20_000, read), 32):
        if any(loads):
            break
    assert max(loads) > 0
