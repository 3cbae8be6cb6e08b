"""Python raises KeyboardInterrupt as a function starts or a C call returns, wherever that is."""

import asyncio
import gc
import itertools
import signal
import sys
import threading
import traceback

import pytest
import torch

import aioloader
from aioloader import AioLoader, Shuffle
from aioloader._engine import scheduler
from tests import widths
from tests.support import (
    PATIENCE,
    AsyncNumbers,
    Numbers,
    Stream,
    flat,
    loader_threads,
    plain,
    wait_until,
)


def interrupt_at(moment, where=scheduler.__file__, handler=lambda: None):
    """Interrupt this thread at its `moment`-th chance in the code under `where`."""
    chances = itertools.count()

    def watch(frame, event, _):
        here = frame.f_code.co_filename.startswith(where) and event in ("call", "c_return")
        if here and next(chances) == moment:
            handler()
            raise KeyboardInterrupt

    sys.setprofile(watch)


def tracebacks_shown_for(error):
    return "".join(traceback.format_exception(error)).count("Traceback (most recent call last)")


@pytest.mark.parametrize("kind", [Numbers, AsyncNumbers])
@pytest.mark.parametrize("delivered", [0, 1])
def test_a_loader_outlives_an_interrupt_at_any_moment(kind, delivered):
    with AioLoader(kind(2000), 50) as loader:
        for moment in range(40):
            batches = iter(loader)
            for _ in range(delivered):
                next(batches)
            with pytest.raises(KeyboardInterrupt):
                interrupt_at(moment)
                try:
                    list(batches)
                finally:
                    sys.setprofile(None)
            wait_until(lambda: all("loop" in t.name for t in loader_threads()), loader_threads)
            assert loader.stats().samples < 2000
        assert flat(loader) == list(range(2000))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("dataset", "settings"),
    [
        (Numbers(12), {"num_workers": 0}),
        (Numbers(12), {"num_workers": 1, "sampler": list(range(12))}),
        (Numbers(12), {}),
        (Stream(12), {"num_workers": 0}),
        (Numbers(12), {"num_workers": 0, "transform": [Shuffle(3)]}),
    ],
)
@pytest.mark.parametrize("delivered", [1, 3])
def test_an_interrupt_inside_next_loses_no_batch(dataset, settings, delivered, monkeypatch):
    """Neither for a handler that saves a state at once, nor for code that catches it."""
    widths.follow(monkeypatch, 0)

    def make():
        return AioLoader(dataset, 3, seed=0, **settings)

    expected, threads = flat(make()), torch.get_num_threads()
    for moment in itertools.count():
        loader, states = make(), []
        batches = iter(loader)
        head = flat(itertools.islice(batches, delivered))
        try:
            save = lambda: states.append(loader.state_dict())  # noqa: B023, E731
            interrupt_at(moment, aioloader.__path__[0], save)
            for _ in batches:
                break
        except KeyboardInterrupt:
            assert torch.get_num_threads() == threads
            later = loader.state_dict()
            for state in states + [later] * (plain(later) != plain(states[0])):
                loader.load_state_dict(state)
                assert head + flat(loader) == expected, moment
        finally:
            sys.setprofile(None)
        if not states:
            break
    assert moment > 20
    gc.collect()  # a half-made object's warning belongs to this test


def test_an_interrupt_that_does_not_end_the_wait_is_chained_to_nothing():
    release = threading.Event()

    def read(index):
        wait_until(lambda: batches._pass.run.scheduler.hungry)
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        release.wait(PATIENCE)

    batches = iter(AioLoader(Numbers(1, read)))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as raised:
            next(batches)
    finally:
        signal.signal(signal.SIGINT, before)
        release.set()
    assert tracebacks_shown_for(raised.value) == 1


def test_ctrl_c_while_an_async_consumer_is_woken_logs_nothing(caplog):
    """`asyncio.run` cancels its task from the signal handler, and so within any callback."""

    def press_ctrl_c(frame, event, called):
        in_set = frame.f_code is asyncio.Event.set.__code__
        if in_set and event == "c_return" and called.__name__ == "done":
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    async def main():
        sys.setprofile(press_ctrl_c)
        async for _ in AioLoader(Numbers(10**7), 1000):
            pass

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            asyncio.run(main())
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, before)
    assert [record.exc_info for record in caplog.records if record.exc_info] == []


@pytest.mark.parametrize("victim", ["worker", "monitor"])
def test_an_interrupt_that_breaks_the_start_of_a_thread(victim, monkeypatch):
    """Python's own `Event.wait` then fails to release its lock, though the thread has started."""
    loader = AioLoader(Numbers(4), num_workers=1, persistent_workers=True)
    assert flat(AioLoader(Numbers(4))) == [0, 1, 2, 3]  # The first pass redirects `Thread.start`.
    real = threading.Thread.start

    def start(thread):
        real(thread)
        if victim in thread.name:
            try:
                raise KeyboardInterrupt
            finally:
                threading.Lock().release()

    with loader:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as raised:
            patch.setattr(threading.Thread, "start", start)
            list(loader)
        assert tracebacks_shown_for(raised.value) == 1
        assert flat(loader) == [0, 1, 2, 3]
    wait_until(lambda: not loader_threads(), loader_threads)
