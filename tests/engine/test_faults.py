"""retries, sample_timeout, hedge, on_error, catch and max_errors."""

import asyncio
import gc
import json
import random
import threading
import weakref
from collections import Counter

import pytest
import torch

from aioloader import AioLoader
from aioloader._runners import threads
from aioloader._tuning import policies
from tests.store import BlockingHttpDataset, HttpDataset, Store
from tests.support import (
    PATIENCE,
    AsyncBatched,
    AsyncNumbers,
    Batched,
    Numbers,
    Stream,
    flat,
    wait_until,
)

BOTH = pytest.mark.parametrize("kind", [Numbers, AsyncNumbers])


def bad(*indices, error=OSError):
    def read(index):
        if index in indices:
            raise error(f"bad {index}")
        return index

    return read


def attempts():
    """Return a function that counts, across threads, the calls for each index."""
    seen, lock = Counter(), threading.Lock()

    def count(index):
        with lock:
            seen[index] += 1
            return seen[index]

    return count, seen


def draw(index):
    return index + random.random() + torch.rand(()).item()


@pytest.mark.parametrize("kind", [Numbers, AsyncNumbers, Batched, AsyncBatched])
@pytest.mark.parametrize("workers", [None, 0])
def test_retries_replay_the_samples_randomness(kind, workers):
    count, _ = attempts()

    def flaky(index):
        value = draw(index)
        if index % 8 == 3 and count(index) < 3:
            raise ConnectionError
        return value

    loader = AioLoader(kind(16, flaky), 4, num_workers=workers, retries=2, seed=1)
    assert flat(loader) == flat(AioLoader(kind(16, draw), 4, seed=1))
    assert loader.stats().retries == 4


@BOTH
@pytest.mark.parametrize(
    ("error", "catch", "tries"),
    [(OSError, None, 3), (TypeError, None, 1), (OSError, KeyError, 1), (TypeError, [TypeError], 3)],
)
def test_what_is_retried(kind, error, catch, tries):
    count, seen = attempts()
    dataset = kind(1, lambda index: count(index) and bad(0, error=error)(index))
    with pytest.raises(error, match="bad 0"):
        list(AioLoader(dataset, retries=2, catch=catch))
    assert seen[0] == tries


@BOTH
def test_a_bug_is_never_dropped(kind):
    with pytest.raises(AttributeError):
        list(AioLoader(kind(4, bad(2, error=AttributeError)), on_error="drop"))


def test_a_timed_out_coroutine_is_cancelled_and_retried():
    count, _ = attempts()
    cancelled = []

    async def read(index):
        value = draw(index)
        if count(index) == 1 and index == 2:
            try:
                await asyncio.Event().wait()
            finally:
                cancelled.append(index)
        return value

    loader = AioLoader(AsyncNumbers(6, read), 3, sample_timeout=0.2, retries=5, seed=0)
    assert flat(loader) == flat(AioLoader(AsyncNumbers(6, draw), 3, seed=0))
    assert cancelled == [2]


def test_a_stuck_thread_is_replaced_and_its_copy_never_used_again():
    release, stuck, later = threading.Event(), [], []

    class Sticky(Numbers):
        def __getitem__(self, index):
            if index == 1 and not stuck:
                stuck.append(self)
                release.wait(PATIENCE)
                return -1
            later.append((index, self, torch.utils.data.get_worker_info().id))
            if index == 3:
                release.set()
            return index

    loader = AioLoader(Sticky(50), 2, num_workers=1, sample_timeout=0.2, retries=5)
    assert flat(loader) == list(range(50))
    assert all(copy is not stuck[0] and id == 0 for index, copy, id in later if index)
    assert loader.stats().abandoned_threads >= 1


@BOTH
def test_a_timeout_without_retries_is_raised_with_the_stack(kind):
    release = threading.Event()

    def stuck_in_here(index):
        return asyncio.Event().wait() if kind is AsyncNumbers else release.wait(PATIENCE)

    with pytest.raises(TimeoutError, match=r"sample_timeout=0\.2") as raised:
        list(AioLoader(kind(1, stuck_in_here), sample_timeout=0.2))
    release.set()
    assert "in __getitem__" in raised.value.__notes__[0]
    assert "at index 0" in raised.value.__notes__[1]


def test_abandoned_threads_have_a_cap(monkeypatch):
    monkeypatch.setattr(threads, "MOST_ABANDONED", 3)
    release = threading.Event()
    dataset = Numbers(99, lambda _: release.wait(PATIENCE))
    loader = AioLoader(dataset, num_workers=2, sample_timeout=0.05, on_error="drop")
    with pytest.raises(RuntimeError, match="3 threads are stuck"):
        list(loader)
    release.set()
    assert loader.stats().abandoned_threads == 3


@BOTH
@pytest.mark.parametrize("workers", [None, 2])
@pytest.mark.parametrize("stuck", [1, 2])
def test_a_hedge_answers_for_a_stuck_fetch(kind, workers, stuck, monkeypatch):
    if stuck > 1:  # On a busy machine, a copy can be replaced before it has begun to read.
        monkeypatch.setattr("aioloader._engine.deadlines._MOST_COPIES", 8)
    count, seen = attempts()
    release, cancelled = threading.Event(), []

    async def hang():
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(True)

    def read(index):
        value = draw(index)
        if count(index) <= stuck and index == 300:
            return hang() if kind is AsyncNumbers else release.wait(PATIENCE)
        return value

    loader = AioLoader(kind(2000, read), 50, num_workers=workers, hedge=True, seed=0, timeout=20)
    assert flat(loader) == flat(AioLoader(kind(2000, draw), 50, seed=0))
    release.set()
    assert seen[300] > stuck
    assert 1 <= loader.stats().hedges <= 100
    assert cancelled == [True] * stuck * (kind is AsyncNumbers)


def test_a_stuck_fetch_is_hedged_though_the_allowance_is_spent():
    assert not policies.may_hedge(5, 100, overdue=3)
    assert policies.may_hedge(5, 100, overdue=101)


def test_hedges_add_at_most_five_percent(monkeypatch):
    monkeypatch.setattr(policies, "hedge_after", lambda latencies: 0.0)
    count, seen = attempts()
    dataset = AsyncNumbers(600, lambda index: asyncio.sleep(0.004, index * bool(count(index))))
    loader = AioLoader(dataset, 8, hedge=True, concurrency=16)
    assert flat(loader) == list(range(600))
    assert 0 < loader.stats().hedges <= 30
    assert seen.total() <= 630


@pytest.mark.parametrize("kind", [Numbers, AsyncNumbers, Batched, AsyncBatched])
@pytest.mark.parametrize("stage", ["fetch", "transform"])
def test_drop_leaves_out_the_bad_samples_and_any_empty_batch(kind, stage, caplog):
    read = bad(1, 4, 5)
    dataset = kind(8, read if stage == "fetch" else None)
    loader = AioLoader(
        dataset, 2, on_error="drop", transform=read if stage == "transform" else None
    )
    assert [batch.tolist() for batch in loader] == [[0], [2, 3], [6, 7]]
    failures = [(f.index, str(f.error), f.stage) for f in loader.stats().failures]
    assert failures == [(index, f"bad {index}", stage) for index in (1, 4, 5)]
    assert [record.name for record in caplog.records] == ["aioloader"] * 3
    assert "dropped index 1" in caplog.text and "in read" in caplog.text


def test_drop_covers_a_streams_transform():
    assert flat(AioLoader(Stream(6), 2, transform=bad(2, 3, 4), on_error="drop")) == [0, 1, 5]


def test_drop_does_not_let_ranks_fall_out_of_step_unannounced():
    loader = AioLoader(Numbers(8, bad(4, 6)), 2, shard=(0, 2), on_error="drop")
    with pytest.raises(RuntimeError, match="fewer steps than the others"):
        list(loader)


@pytest.mark.parametrize("stage", ["fetch", "transform"])
def test_replace_is_full_and_the_same_at_any_worker_count_and_across_resume(stage):
    broken = set(range(0, 40, 3))

    def make(kind, workers, batch_size=4):
        def read(index):
            return draw(bad(*broken)(index))

        dataset, transform = (kind(40, read), None) if stage == "fetch" else (kind(40), read)
        return AioLoader(
            dataset,
            batch_size,
            True,
            num_workers=workers,
            transform=transform,
            on_error="replace",
            seed=7,
        )

    expected = flat(make(Numbers, 0))
    assert len(expected) == 40
    assert flat(make(Numbers, 5)) == flat(make(AsyncNumbers, None, batch_size=7)) == expected
    first, second = make(Numbers, 2), make(Numbers, None)
    batches = iter(first)
    head = [next(batches) for _ in range(4)]
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert flat([*head, *second]) == expected


@pytest.mark.parametrize("kind", [Batched, AsyncBatched])
def test_replace_finds_the_bad_sample_in_getitems(kind):
    loader = AioLoader(kind(8, bad(5)), 4, on_error="replace", seed=0)
    got = flat(loader)
    assert got[:5] + got[6:] == [0, 1, 2, 3, 4, 6, 7]
    assert got[5] != 5
    assert {failure.index for failure in loader.stats().failures} == {5}


def test_substitutes_come_only_from_what_the_sampler_yields():
    sampler = torch.utils.data.SubsetRandomSampler(range(0, 1000, 100))
    got = flat(AioLoader(Numbers(1000, bad(0, 100, 200)), sampler=sampler, on_error="replace"))
    assert len(got) == 10
    assert set(got) <= set(range(300, 1000, 100))


def test_replace_gives_up_when_everything_fails():
    with pytest.raises(OSError) as raised:
        list(AioLoader(Numbers(4, bad(0, 1, 2, 3)), on_error="replace"))
    assert "32 substitutes in a row failed" in raised.value.__notes__[-1]


@BOTH
def test_the_budget_counts_in_delivery_order_and_across_resume(kind):
    def make():
        dataset = kind(40, lambda index: bad(1, 9, 30)(bad(17, error=KeyError)(index)))
        return AioLoader(dataset, 4, on_error="drop", max_errors=2)

    loader, resumed, got = make(), make(), []
    with pytest.raises(RuntimeError, match=r"(?s)max_errors=2.*2 x OSError.*1 x KeyError"):
        for batch in loader:
            got.append(batch)
    assert len(got) == 4
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(RuntimeError, match="3 samples have failed"):
        next(iter(resumed))


def test_the_budget_starts_again_each_epoch():
    loader = AioLoader(Numbers(4, bad(1)), on_error="drop", max_errors=1)
    assert flat(loader) == flat(loader) == [0, 2, 3]


def test_failures_do_not_keep_their_frames():
    locals_ = weakref.WeakSet()

    def inner():
        locals_.add(big := torch.zeros(1))
        raise KeyError(len(big))

    def read(index):
        try:
            inner()
        except KeyError as error:
            raise OSError from error

    loader = AioLoader(Numbers(3, read), on_error="drop")
    assert list(loader) == []
    wait_until(lambda: gc.collect() >= 0 and not locals_)
    assert len(loader.stats().failures) == 3


@pytest.mark.parametrize("kind", [BlockingHttpDataset, HttpDataset])
def test_chaos_gives_the_clean_runs_bytes(kind):
    def fault(index, attempt):
        dice = random.Random(f"{index}/{attempt}")
        return dice.choice(["reset", "truncate", "503", "hang"]) if dice.random() < 0.05 else None

    def augment(raw):
        return torch.frombuffer(bytearray(raw), dtype=torch.uint8) + torch.rand(256)

    def epoch(store, **arguments):
        with AioLoader(
            kind(store, 600), 16, True, transform=augment, seed=5, **arguments
        ) as loader:
            return torch.cat(list(loader))

    with Store() as clean, Store(fault) as faulty:
        survived = epoch(faulty, retries=8, sample_timeout=1.5, hedge=True)
        assert torch.equal(survived, epoch(clean))
    assert set(faulty.faults) == {None, "reset", "truncate", "503", "hang"}
