"""Python raises KeyboardInterrupt as a function starts or a C call returns, wherever that is."""

import itertools
import sys

import pytest

from aioloader import AioLoader
from aioloader._engine import scheduler
from tests.support import AsyncNumbers, Numbers, flat, loader_threads, wait_until


def interrupt_at(moment):
    """Interrupt this thread at its `moment`-th chance in the scheduler's code."""
    chances = itertools.count()

    def watch(frame, event, _):
        here = frame.f_code.co_filename == scheduler.__file__ and event in ("call", "c_return")
        if here and next(chances) == moment:
            raise KeyboardInterrupt

    sys.setprofile(watch)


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
