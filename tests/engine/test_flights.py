"""Async fetches that have finished are reported together, and none is lost or kept that way."""

import asyncio
import threading

import pytest

from aioloader import AioLoader
from aioloader._engine import reports
from tests.support import PATIENCE, AsyncNumbers, flat


@pytest.fixture
def held(monkeypatch):
    """Set once a finished batch has been held back."""
    event, finished = threading.Event(), reports.Reports.finished

    def watched(self, flight):
        finished(self, flight)
        if self._held:
            event.set()

    monkeypatch.setattr(reports.Reports, "finished", watched)
    return event


@pytest.fixture
def endless_hold(monkeypatch, held):
    monkeypatch.setattr(reports, "_HOLD_SECONDS", 100 * PATIENCE)
    yield
    assert held.is_set()


def loader(read=None, **options):
    """Far more batches wait to start than are being fetched."""
    return AioLoader(AsyncNumbers(400, read), 4, concurrency=6, prefetch_factor=20, **options)


async def take(batches, count):
    async with asyncio.timeout(PATIENCE):
        return flat([await anext(batches) for _ in range(count)])


async def stuck_from_twelve(index):
    return index if index < 12 else await asyncio.Future()


@pytest.mark.parametrize("event_loop", ["auto", "private"])
async def test_a_finished_batch_arrives_though_every_later_fetch_is_stuck(event_loop):
    async with loader(stuck_from_twelve, event_loop=event_loop) as stuck:
        assert await take(aiter(stuck), 3) == list(range(12))


@pytest.mark.usefixtures("endless_hold")
@pytest.mark.parametrize("options", [{}, {"transform": abs}, {"collate_fn": list}], ids=str)
async def test_a_pass_never_waits_for_a_hold_to_end(options):
    assert await take(aiter(loader(**options)), 100) == list(range(400))


@pytest.mark.usefixtures("endless_hold")
async def test_an_error_among_held_batches_comes_in_its_place():
    batches = aiter(loader(lambda index: index if index != 21 else 1 / 0))
    assert await take(batches, 5) == list(range(20))
    with pytest.raises(ZeroDivisionError, match="at index 21"):
        await take(batches, 1)
    assert await take(batches, 94) == list(range(24, 400))


@pytest.mark.usefixtures("endless_hold")
async def test_a_checkpoint_counts_no_held_batch():
    first, second = loader(), loader()
    batches = aiter(first)
    before = await take(batches, 3)
    second.load_state_dict(first.state_dict())
    assert before + await take(aiter(second), 97) == list(range(400))
