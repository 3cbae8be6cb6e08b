"""A failure arrives at its place in the order, as itself, and iteration goes on."""

import asyncio
import threading
import traceback

import pytest

from aioloader import AioLoader
from tests.support import PATIENCE, AsyncNumbers, AsyncStream, Numbers, Stream, flat


class Corrupt(Exception):
    def __init__(self, index, why):
        super().__init__(f"{index} is {why}")


def failing_at(*bad, error=None):
    def explode(index):
        if index in bad:
            raise error or Corrupt(index, "corrupt")
        return index

    return explode


@pytest.mark.parametrize("workers", [None, 0, 3])
@pytest.mark.parametrize("kind", [Numbers, AsyncNumbers])
@pytest.mark.parametrize("stage", ["fetch", "transform"])
def test_the_original_error_arrives_in_its_place(kind, stage, workers):
    explode = failing_at(5, 7)
    dataset = kind(12, explode if stage == "fetch" else None)
    transform = explode if stage == "transform" else None
    batches = iter(AioLoader(dataset, batch_size=4, num_workers=workers, transform=transform))
    assert next(batches).tolist() == [0, 1, 2, 3]
    with pytest.raises(Corrupt, match="5 is corrupt") as raised:
        next(batches)
    assert raised.value.__notes__ == [f"aioloader: raised in the {stage} stage, at index 5"]
    assert traceback.extract_tb(raised.value.__traceback__)[-1].name == "explode"
    assert flat(batches) == [8, 9, 10, 11]


def test_the_first_bad_sample_is_reported_whichever_fails_first():
    later_failed = threading.Event()

    def read(index):
        if index == 0:
            later_failed.wait(PATIENCE)
        later_failed.set()
        raise Corrupt(index, "corrupt")

    with pytest.raises(Corrupt, match="0 is"):
        list(AioLoader(Numbers(2, read), batch_size=2, num_workers=2))


def test_an_error_is_not_held_up_by_a_stuck_sibling():
    release = threading.Event()
    dataset = Numbers(2, lambda index: release.wait(PATIENCE) if index else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        list(AioLoader(dataset, batch_size=2, num_workers=2, timeout=PATIENCE / 2))
    release.set()


def test_a_bad_index_into_a_list_is_named():
    with pytest.raises(IndexError) as raised:
        list(AioLoader([1, 2], batch_sampler=[[0, 1]] * 9 + [[1, 7, 0]]))
    assert raised.value.__notes__ == ["aioloader: raised in the fetch stage, at index 7"]


def test_a_collate_error_names_the_batch():
    batches = iter(AioLoader(Numbers(6, lambda i: [0] * (1 + (i == 3))), batch_size=2))
    next(batches)
    with pytest.raises(RuntimeError, match="equal size") as raised:
        next(batches)
    assert raised.value.__notes__ == ["aioloader: raised in the collate stage, at indices [2, 3]"]
    assert len(list(batches)) == 1


def test_a_sampler_error_arrives_after_the_batches_before_it():
    def sampler():
        yield from range(4)
        raise Corrupt("the sampler", "broken")

    batches = iter(AioLoader(Numbers(9), 2, sampler=sampler()))
    assert flat([next(batches), next(batches)]) == [0, 1, 2, 3]
    with pytest.raises(Corrupt):
        next(batches)
    assert list(batches) == []


@pytest.mark.parametrize("kind", [Stream, AsyncStream])
def test_a_stream_that_raises_has_ended(kind):
    batches = iter(AioLoader(kind(9, failing_at(5)), batch_size=2))
    assert flat([next(batches), next(batches)]) == [0, 1, 2, 3]
    with pytest.raises(Corrupt) as raised:
        next(batches)
    assert "fetch stage, at item 5 of worker 0's stream" in raised.value.__notes__[0]
    assert list(batches) == []


@pytest.mark.parametrize("kind", [Numbers, AsyncNumbers])
@pytest.mark.parametrize("error", [StopIteration, StopAsyncIteration, asyncio.CancelledError])
def test_exceptions_that_would_end_a_loop_do_not_end_the_epoch(kind, error):
    batches = iter(AioLoader(kind(3, failing_at(1, error=error()))))
    next(batches)
    with pytest.raises(RuntimeError) as raised:
        next(batches)
    assert isinstance(raised.value.__cause__, error)
    assert flat(batches) == [2]


@pytest.mark.parametrize("kind", [Numbers, AsyncNumbers])
def test_system_exit_reaches_the_consumer(kind):
    with pytest.raises(SystemExit):
        list(AioLoader(kind(3, failing_at(1, error=SystemExit(3))), on_error="drop"))


def test_timeout_names_the_indices_and_the_stuck_threads_stack():
    release = threading.Event()

    def stuck_in_here(index):
        return index if index != 5 or not release.wait(PATIENCE) else 5

    batches = iter(AioLoader(Numbers(8, stuck_in_here), 8, num_workers=8, timeout=1))
    with pytest.raises(RuntimeError, match=r"(?s)timed out after 1 sec.*5.*in stuck_in_here"):
        next(batches)
    release.set()
    assert flat(batches) == list(range(8))


async def test_timeout_names_the_stuck_tasks_stack():
    async def stuck_in_here(index):
        if index == 5:
            await asyncio.Event().wait()
        return index

    with pytest.raises(RuntimeError, match=r"(?s)indices \[5\].*in stuck_in_here"):
        async for _ in AioLoader(AsyncNumbers(8, stuck_in_here), 8, timeout=0.5):
            pass


def test_timeout_names_a_stuck_stream():
    release = threading.Event()
    with pytest.raises(RuntimeError, match=r"(?s)worker 0's stream.*in __iter__"):
        list(AioLoader(Stream(8, lambda _: release.wait(PATIENCE)), timeout=0.5))
    release.set()
