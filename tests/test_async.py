"""Event loops: whose loop runs the fetches, and datasets that are context managers."""

import asyncio
import threading

import aiohttp
import anyio
import pytest
import uvloop
from torch.utils.data import Subset

from aioloader import AioLoader
from tests.store import HttpDataset, Store, body
from tests.support import KINDS, PATIENCE, AsyncNumbers, Numbers, await_until, flat


async def collect(loader):
    return flat([batch async for batch in loader])


RUNNERS = {
    "asyncio": lambda main: asyncio.run(main()),
    "uvloop": lambda main: uvloop.run(main()),
    "trio": lambda main: anyio.run(main, backend="trio"),
}


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("workers", [None, 0])
def test_every_kind_of_dataset_under_every_loop(runner, kind, workers):
    loader = AioLoader(kind(50), batch_size=8, num_workers=workers, transform=lambda n: -n)
    for _ in range(2):
        assert RUNNERS[runner](lambda: collect(loader)) == [-n for n in range(50)]
    assert flat(loader) == [-n for n in range(50)]


@pytest.mark.parametrize("runner", RUNNERS)
def test_waiting_for_a_batch_does_not_block_the_loop(runner):
    reading, loop_ran = threading.Event(), threading.Event()

    def read(index):
        reading.set()
        return loop_ran.wait(PATIENCE)

    async def other():
        while not reading.is_set():
            await anyio.sleep(0.001)
        loop_ran.set()

    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(other)
            return await collect(AioLoader(Numbers(2, read)))

    assert RUNNERS[runner](main) == [True, True]


async def test_coroutines_that_never_suspend_let_other_tasks_run():
    class Eager(Numbers):
        async def __getitem__(self, index):
            return other.done()

    async def after_some_turns():
        for _ in range(20):
            await asyncio.sleep(0)

    other = asyncio.create_task(after_some_turns())
    (batch,) = [batch async for batch in AioLoader(Eager(50_000), batch_size=50_000)]
    assert batch[-1]


async def test_which_loop_fetches():
    dataset = AsyncNumbers(1, lambda _: asyncio.get_running_loop())
    arguments = {"batch_size": None, "collate_fn": lambda loop: [loop]}
    assert await collect(AioLoader(dataset, **arguments)) == [asyncio.get_running_loop()]
    async with AioLoader(dataset, event_loop="private", **arguments) as loader:
        first, second = await collect(loader), flat(loader)
    assert first == second
    assert isinstance(first[0], uvloop.Loop)
    assert first[0].is_closed()


async def test_a_session_made_on_the_callers_loop():
    with Store() as store:
        async with aiohttp.ClientSession() as session:
            dataset = HttpDataset(store, 20)
            dataset.session = session
            loader = AioLoader(AsyncNumbers(20, dataset.__getitem__), batch_size=8, collate_fn=list)
            assert await collect(loader) == [body(index) for index in range(20)]

            with pytest.raises(RuntimeError) as raised:
                list(loader)
    assert "Create it in the dataset's `async def __aenter__`" in raised.value.__notes__[-1]


async def test_a_blocking_step_does_not_stall_the_private_loop():
    last = threading.Event()
    release = threading.Event()

    async def read(index):
        if index:
            await await_until(release.is_set)
            last.set()
        return index

    async for batch in AioLoader(AsyncNumbers(2, read), event_loop="private"):
        release.set()
        assert last.wait(PATIENCE), batch


class Entered(AsyncNumbers):
    def __init__(self, length, fail=False):
        super().__init__(length)
        self.log, self.loop, self.fail = [], None, fail

    async def __aenter__(self):
        if self.fail:
            raise ConnectionError("no store")
        self.log.append("enter")
        self.loop, self.task = asyncio.get_running_loop(), asyncio.current_task()

    async def __aexit__(self, *exc_info):
        for _ in range(5):
            await asyncio.sleep(0)
        assert (self.loop, self.task) == (asyncio.get_running_loop(), asyncio.current_task())
        self.log.append("exit")
        self.loop = None

    async def __getitem__(self, index):
        assert self.loop is asyncio.get_running_loop()
        return index


def test_a_context_is_entered_once_and_left_on_close():
    dataset = Entered(6)
    with AioLoader(dataset, batch_size=4) as loader:
        assert dataset.log == []
        assert flat(loader) == flat(loader) == list(range(6))
        assert dataset.log == ["enter"]
    assert dataset.log == ["enter", "exit"]
    with loader:
        assert flat(loader) == list(range(6))
    assert dataset.log == ["enter", "exit"] * 2


async def test_aclose_leaves_the_context_on_the_callers_loop():
    dataset = Entered(6)
    async with AioLoader(dataset) as loader:
        assert await collect(loader) == await collect(loader)
    assert dataset.log == ["enter", "exit"]
    assert asyncio.all_tasks() == {asyncio.current_task()}


@pytest.mark.parametrize("keep", [True, False])
@pytest.mark.parametrize("runner", ["asyncio", "uvloop"])
def test_a_context_is_left_when_its_loop_ends(runner, keep):
    dataset = Entered(6)
    kept = AioLoader(dataset)
    for turn in (1, 2):
        RUNNERS[runner](lambda: collect(kept if keep else AioLoader(dataset)))
        assert dataset.log == ["enter", "exit"] * turn


async def test_a_context_is_left_when_the_loader_is_dropped():
    dataset = Entered(6)
    assert len(list(AioLoader(dataset))) == 6
    await await_until(lambda: dataset.log == ["enter", "exit"])


def test_splits_of_one_dataset_share_its_context():
    dataset = Entered(6)
    with AioLoader(Subset(dataset, [0, 1, 2])) as train:
        with AioLoader(Subset(dataset, [3, 4, 5])) as valid:
            assert [(int(a), int(b)) for a, b in zip(train, valid, strict=True)][-1] == (2, 5)
        assert flat(train) == [0, 1, 2]
    assert dataset.log == ["enter", "exit"]


async def test_a_context_moves_to_the_loop_that_fetches():
    dataset = Entered(6)
    async with AioLoader(dataset) as loader:
        assert flat(loader) == await collect(loader)
    assert dataset.log == ["enter", "exit"] * 2


def test_an_error_on_entering_reaches_the_consumer():
    with pytest.raises(ConnectionError, match="no store") as raised:
        list(AioLoader(Entered(3, fail=True)))
    assert "__aenter__" in raised.value.__notes__[0]


async def test_a_cancelled_wait_loses_nothing():
    release = asyncio.Event()

    async def read(index):
        await release.wait()
        return index

    batches = aiter(AioLoader(AsyncNumbers(6, read), batch_size=2))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(batches), 0.01)
    release.set()
    assert await collect(batches) == list(range(6))


async def test_two_tasks_may_not_wait_on_one_iterator():
    batches = aiter(AioLoader(AsyncNumbers(2)))
    first, second = await asyncio.gather(anext(batches), anext(batches), return_exceptions=True)
    assert first.tolist() == [0]
    assert "two tasks" in str(second)


def test_an_iterator_whose_loop_has_ended_says_so():
    batches = aiter(AioLoader(AsyncNumbers(10_000)))

    async def step():
        return await anext(batches)

    asyncio.run(step())
    with pytest.raises(RuntimeError, match="event loop that has ended"):
        asyncio.run(step())


def test_a_sync_wrapper_around_an_async_dataset_is_explained():
    inner = AsyncNumbers(3)
    with pytest.raises(TypeError, match="needs an `async def __getitem__`"):
        list(AioLoader(Numbers(1, lambda index: inner[index]), collate_fn=list))
