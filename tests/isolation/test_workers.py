"""Worker info, worker_init_fn, iterable datasets and torch's per-thread settings."""

import io
import random
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, default_collate, get_worker_info

from aioloader import AioLoader
from tests.isolation.tools import Meeting, draws, forks, samples, stock
from tests.support import KINDS, AsyncNumbers, Numbers, Stream, flat, plain, run_script


class Who(Numbers):
    def __getitem__(self, index):
        self.read()
        info = get_worker_info()
        return info.id, info.num_workers, info.seed, info.dataset is self, threading.get_ident()


def test_each_worker_has_its_own_info_and_the_trainer_none():
    torch.manual_seed(3)
    base = torch.empty((), dtype=torch.int64).random_().item()
    torch.manual_seed(3)
    seen = set()
    for sample in AioLoader(Who(12, Meeting(4)), None, num_workers=4, collate_fn=tuple):
        assert get_worker_info() is None
        seen.add(sample)
    assert sorted(s[:4] for s in seen) == [(id, 4, base + id, True) for id in range(4)]
    assert len({s[4] for s in seen}) == 4


def test_info_with_tuned_workers():
    seen = samples(Who(12, Meeting()))
    assert all(0 <= id < count == 256 and own for id, count, _, own, _ in seen)
    stream = Stream(2, lambda _: (get_worker_info().id, get_worker_info().num_workers))
    assert samples(stream) == [(0, 1), (0, 1)]


def test_no_workers_means_no_info_and_no_worker_init_fn():
    called = []
    dataset = Numbers(2, lambda _: get_worker_info())
    assert samples(dataset, num_workers=0, worker_init_fn=called.append) == [None, None]
    assert not called


@pytest.mark.parametrize(("persistent", "times"), [(False, 2), (True, 1)])
def test_worker_init_fn_runs_once_a_worker_and_one_at_a_time(persistent, times):
    called, busy = [], threading.Lock()

    def init(id):
        assert busy.acquire(blocking=False)
        torch.ones(300, 300).mm(torch.ones(300, 300))  # lets other threads run
        called.append((id, get_worker_info().id))
        busy.release()

    settings = {"num_workers": 4, "worker_init_fn": init, "persistent_workers": persistent}
    with AioLoader(Numbers(2), **settings) as loader:
        assert flat(loader) == flat(loader) == [0, 1]
    assert sorted(called) == sorted([(id, id) for id in range(4)] * times)


@pytest.mark.parametrize("workers", [None, 3])
def test_worker_init_fn_may_change_its_dataset(workers):
    class Marked(Numbers):
        mark = None

        def __getitem__(self, index):
            self.read()
            return self.mark == get_worker_info().id

    def init(id):
        get_worker_info().dataset.mark = id

    dataset = Marked(9, Meeting())
    assert samples(dataset, num_workers=workers, worker_init_fn=init) == [True] * 9
    assert dataset.mark is None


@pytest.mark.parametrize("kind", [Numbers, Stream])
@pytest.mark.parametrize(("workers", "failing"), [(None, 0), (3, 0), (3, 2)])
def test_an_error_in_worker_init_fn_reaches_the_consumer(kind, workers, failing):
    def init(id):
        if id == failing:
            raise KeyError("no such shard")

    with pytest.raises(KeyError, match="no such shard") as caught:
        samples(kind(1), num_workers=workers, worker_init_fn=init)
    assert "worker_init_fn" in caught.value.__notes__[0]


def test_no_batch_lands_in_shared_memory():
    def collate(batch):
        return default_collate([{"x": x, "y": x.numpy()} for x in batch])

    dataset = Numbers(4, lambda index: torch.full((3,), index))
    for batch in AioLoader(dataset, 2, num_workers=2, collate_fn=collate):
        assert batch["x"].shape == (2, 3)
        assert not batch["x"].is_shared() and not batch["y"].is_shared()
    assert [b.is_shared() for b in AioLoader(dataset, 2, num_workers=2)] == [False, False]


@forks
def test_real_workers_are_unaffected():
    def collate(batch):
        return batch, default_collate([torch.ones(1)]).is_shared()

    dataset = Numbers(4, lambda _: (get_worker_info().id, get_worker_info().seed, *draws()))
    running = iter(AioLoader(Numbers(100), num_workers=2))
    next(running)
    generator = torch.Generator().manual_seed(0)
    base = torch.empty((), dtype=torch.int64).random_(generator=generator).item()
    got = stock(dataset, num_workers=2, collate_fn=collate, generator=generator.manual_seed(0))
    for id in range(2):
        batch, shared = got[1][id][1]
        assert shared
        assert batch[1][0][1][:3] == [id, base + id, random.Random(base + id).random()]


class ShardsItself(IterableDataset):
    def __init__(self):
        self.order = list(range(23))
        self.rng = np.random.default_rng(1)

    def __iter__(self):
        info = get_worker_info()
        self.rng.shuffle(self.order)
        for item in self.order[info.id :: info.num_workers][: 3 + 4 * info.id]:
            yield item, *draws()


class ShardedByInit(IterableDataset):
    def __init__(self):
        self.items = list(range(23))

    def __iter__(self):
        return ((item, *draws()) for item in self.items)


def take_share(id):
    info = get_worker_info()
    info.dataset.items[:] = info.dataset.items[id :: info.num_workers]
    np.random.seed(torch.initial_seed() % 2**32)


@forks
@pytest.mark.parametrize(("kind", "init"), [(ShardsItself, None), (ShardedByInit, take_share)])
@pytest.mark.parametrize("settings", [{"batch_size": 2}, {"batch_size": 3, "drop_last": True}])
def test_streams_give_dataloaders_batches_and_draws(kind, init, settings):
    settings = {**settings, "num_workers": 3, "worker_init_fn": init}
    dataset = kind()
    torch.manual_seed(5)
    expected = stock(dataset, **settings)
    for _ in range(2):
        torch.manual_seed(5)
        assert plain(list(AioLoader(dataset, **settings))) == expected


@pytest.mark.parametrize("read", [None, lambda index: get_worker_info() and index])
def test_a_stream_that_does_not_shard_is_reported(read):
    with pytest.warns(RuntimeWarning, match="every item repeats 3 times") as caught:
        assert sorted(samples(Stream(4, read), num_workers=3)) == sorted([0, 1, 2, 3] * 3)
    assert len(caught) == 1


def test_with_default_workers_each_item_arrives_once():
    assert samples(Stream(50), batch_size=4) == list(range(50))
    items = samples(ShardedByInit(), worker_init_fn=take_share, transform=lambda item: item[0])
    assert items == list(range(23))


def test_a_generator_object_is_read_once_by_any_number_of_workers():
    assert samples((n for n in range(9)), num_workers=3) == list(range(9))


def test_a_stream_may_yield_any_tensor():
    def read(index):
        column = torch.full((1, 3), get_worker_info().id)[:, 0]
        return column, torch.ones(1, dtype=torch.cfloat).conj(), torch.empty(2, device="meta")

    assert [item[0].item() for item in samples(Stream(1, read), num_workers=2)] == [0, 1]


def test_workers_are_single_threaded_and_other_threads_are_not(tmp_path):
    run_script(
        """
        from concurrent.futures import ThreadPoolExecutor
        import torch
        from torch.utils.data import get_worker_info
        from aioloader import AioLoader
        from tests.support import KINDS, AsyncNumbers, Numbers

        def in_new_thread():
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(torch.get_num_threads).result()

        def read(index):
            torch.ones(100_000).sum()
            return torch.get_num_threads()

        torch.set_num_threads(3)
        for kind in KINDS:
            for workers in (None, 0, 1):
                for count in AioLoader(kind(3, read), None, num_workers=workers):
                    assert (count, torch.get_num_threads(), in_new_thread()) == (1, 3, 3)
        assert (torch.get_num_threads(), in_new_thread()) == (3, 3)

        # Passes share the private loop, and the first to begin may be the first to end.
        first, second = (AioLoader(AsyncNumbers(2000, read), None, concurrency=1) for _ in "12")
        early, late = iter(first), iter(second)
        assert next(early) == next(late) == 1
        first.close()
        assert set(late) == {1}

        ids = AioLoader(Numbers(1, lambda _: get_worker_info().id), None, num_workers=1)
        assert list(ids) == [0]
        """,
        tmp_path,
    )


MODES = {
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
}


def under_modes(_):
    product = torch.ones(2, 2, requires_grad=True) @ torch.ones(2, 2)
    return product.dtype, product.requires_grad, product.is_inference()


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.parametrize("workers", [None, 0])
@pytest.mark.parametrize("kind", KINDS)
def test_the_trainers_modes_do_not_change_samples(kind, workers, mode):
    with mode():
        own = under_modes(0)
        assert samples(kind(2, under_modes), num_workers=workers) == [under_default()] * 2
        assert under_modes(0) == own != under_default()


def under_default():
    return torch.float32, True, False


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
async def test_the_trainers_modes_do_not_reach_fetches_on_its_loop(mode):
    with mode():
        loader = AioLoader(AsyncNumbers(2, under_modes), 2, collate_fn=list)
        assert [batch async for batch in loader] == [[under_default()] * 2]


def test_containers_that_worker_init_fn_changes_become_the_workers_own():
    class Configured(Numbers):
        def __getitem__(self, index):
            self.read()
            mine = [self.settings["id"], *self.log, self.files["a"].getvalue()[0]]
            return mine == [get_worker_info().id] * 3

    def init(id):
        dataset = get_worker_info().dataset
        dataset.settings["id"] = id
        dataset.log.append(id)
        dataset.files["a"] = io.BytesIO(bytes([id]))

    dataset = Configured(12, Meeting(3))
    dataset.settings, dataset.log, dataset.files = {"id": -1}, [], {}
    got = samples(dataset, num_workers=3, worker_init_fn=init)
    assert got == [True] * 12
    assert (dataset.settings, dataset.log, dataset.files) == ({"id": -1}, [], {})


class AsyncShardedByInit:
    def __init__(self):
        self.items = list(range(23))

    async def __aiter__(self):
        for item in self.items:
            yield (item,)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (ShardedByInit, {}),
        (ShardedByInit, {"isolation": "shared"}),
        (ShardedByInit, {"isolation": "serial", "num_workers": 3}),
        (AsyncShardedByInit, {"num_workers": 3}),
    ],
)
def test_workers_that_only_transform_take_no_share_of_a_stream(kind, settings):
    got = samples(kind(), worker_init_fn=take_share, transform=lambda item: item[0], **settings)
    assert got == list(range(23))
