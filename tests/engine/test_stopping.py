"""Nothing is left behind, however iteration ends. The collector is off, so cycles would show."""

import asyncio
import contextlib
import copy
import gc
import pickle
import sysconfig
import threading
import weakref

import psutil
import pytest
import torch

from aioloader import AioLoader
from tests.support import (
    KINDS,
    PATIENCE,
    AsyncNumbers,
    Numbers,
    await_until,
    flat,
    loader_threads,
    wait_until,
)


@pytest.fixture(autouse=True)
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def settle():
    """Without the GIL, an object from a thread that sleeps is freed by the next collection."""
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        gc.collect()
    return True


def workers():
    return [thread for thread in loader_threads() if thread.name != "aioloader-loop"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ending", ["break", "exception", "failed sample", "end"])
def test_no_thread_or_descriptor_is_left(kind, ending):
    with AioLoader(AsyncNumbers(1)) as loader:
        list(loader)  # libuv opens a pipe once in a process
    descriptors = psutil.Process().num_fds()
    loader = AioLoader(kind(500, lambda i: 1 / (ending != "failed sample")), 4, transform=abs)
    kept = None
    try:
        for _ in loader:
            if ending == "break":
                break
            if ending == "exception":
                raise ZeroDivisionError
    except ZeroDivisionError as error:
        kept = error
    wait_until(lambda: not workers(), workers)
    assert (kept is None) == (ending in ("break", "end"))
    loader.close()
    assert loader_threads() == []
    assert psutil.Process().num_fds() == descriptors


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.usefixtures("on_threads")
def test_dropping_the_loader_ends_everything(kind):
    loader = AioLoader(kind(500), batch_size=4, persistent_workers=True)
    next(iter(loader))
    assert loader_threads()
    del loader
    wait_until(lambda: not loader_threads(), loader_threads)


async def test_a_cancellation_that_comes_as_the_consumers_wait_runs_out_is_kept(monkeypatch):
    """A loop that was busy runs both timers in one turn, the wait's own first."""
    loop, release = asyncio.get_running_loop(), threading.Event()
    call_at = loop.call_at

    def with_cancellation(when, callback, *args, **options):
        def both():
            monkeypatch.undo()
            callback(*args)
            task.cancel()
            release.set()

        return call_at(when, both, **options)

    async with AioLoader(Numbers(1, lambda _: release.wait(PATIENCE))) as loader:
        monkeypatch.setattr(loop, "call_at", with_cancellation)
        task = asyncio.create_task(anext(aiter(loader)))
        await asyncio.wait([task])
    assert task.cancelled()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ending", ["break", "cancel"])
async def test_no_task_is_left(kind, ending):
    loader = AioLoader(kind(10**6), batch_size=4)
    started = asyncio.Event()

    async def consume():
        async for _ in loader:
            started.set()
            if ending == "break":
                break

    task = asyncio.create_task(consume())
    await started.wait()
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task
    await await_until(lambda: len(asyncio.all_tasks()) == 1 and not loader_threads())


@pytest.mark.parametrize("event_loop", ["auto", "private"])
async def test_break_cancels_the_fetches_in_flight(event_loop):
    started, cancelled = set(), set()

    async def read(index):
        if index:
            started.add(index)
            try:
                await asyncio.Event().wait()
            finally:
                cancelled.add(index)
        return index

    async for _ in AioLoader(AsyncNumbers(99, read), event_loop=event_loop):
        await await_until(lambda: started)
        break
    await await_until(lambda: started == cancelled and not loader_threads())


def test_break_closes_a_stream_on_the_thread_or_task_that_read_it():
    closed = []

    class Blocking:
        def __iter__(self):
            reader = threading.get_ident()
            try:
                yield from range(10**9)
            finally:
                closed.append(reader == threading.get_ident())

    class Awaiting:
        async def __aiter__(self):
            reader = asyncio.current_task()
            try:
                for item in range(10**9):
                    yield item
            finally:
                await asyncio.sleep(0)
                closed.append(reader is asyncio.current_task())

    for dataset in (Blocking(), Awaiting()):
        next(iter(AioLoader(dataset)))
    wait_until(lambda: closed == [True, True], lambda: closed)


def test_close_returns_although_a_read_is_stuck():
    stuck, release = threading.Event(), threading.Event()
    dataset = Numbers(9, lambda index: index and (stuck.set(), release.wait(PATIENCE))[1])
    with AioLoader(dataset, num_workers=1) as loader:
        batches = iter(loader)
        next(batches)
        assert stuck.wait(PATIENCE)
    assert len(loader_threads()) == 1
    release.set()
    with pytest.raises(RuntimeError, match="closed or interrupted before its end"):
        next(batches)


def test_close_from_another_thread_wakes_the_consumer():
    def read(index):
        threading.Thread(target=loader.close).start()
        return asyncio.Event().wait()

    loader = AioLoader(AsyncNumbers(1, read))
    with pytest.raises(RuntimeError, match="closed"):
        list(loader)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("num_workers", [None, 0])
@pytest.mark.parametrize("size", [4, 2**18])
def test_a_delivered_batch_is_freed_once_dropped(kind, num_workers, size):
    batches = iter(AioLoader(kind(24, lambda _: torch.zeros(size)), 4, num_workers=num_workers))
    for _ in range(6):
        batch = weakref.ref(next(batches))
        wait_until(lambda batch=batch: settle() and batch() is None)


@pytest.mark.parametrize("kind", KINDS)
def test_a_pass_leaves_no_sample_or_dataset_in_a_cycle(kind):
    made = weakref.WeakSet()

    def read(_):
        made.add(sample := torch.zeros(1))
        return sample

    loader = AioLoader(kind(999, read), 4, collate_fn=list)
    next(iter(loader))
    wait_until(lambda: settle() and not made and not workers())
    dataset = weakref.ref(loader.dataset)
    del loader
    wait_until(lambda: settle() and dataset() is None)


@pytest.mark.parametrize("event_loop", ["auto", "private"])
async def test_stopping_frees_fetches_that_are_stuck_or_unreported(event_loop):
    made, stuck = weakref.WeakSet(), []

    async def read(index):
        if index >= 14:
            stuck.append(index)
            await asyncio.Future()
        made.add(sample := torch.zeros(1))
        return sample

    options = {"concurrency": 6, "prefetch_factor": 20, "event_loop": event_loop}
    loader = AioLoader(AsyncNumbers(400, read), 4, collate_fn=list, **options)
    batches = aiter(loader)
    await anext(batches)
    await await_until(lambda: len(stuck) == 6)
    assert len(made) >= 10
    dataset = weakref.ref(loader.dataset)
    del loader, batches
    await await_until(lambda: settle() and not made and dataset() is None)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("duplicate", [lambda x: pickle.loads(pickle.dumps(x)), copy.copy])
def test_a_loader_pickles_before_and_after_use(kind, duplicate):
    shuffle = issubclass(kind, AsyncNumbers) or kind is Numbers
    with AioLoader(kind(20, abs), 4, shuffle, seed=3, persistent_workers=True) as loader:
        with duplicate(loader) as unused:
            first = flat(loader)
            assert flat(unused) == first
        with duplicate(loader) as used:
            assert flat(used) == flat(loader)
            assert used._spec().options == loader._spec().options
