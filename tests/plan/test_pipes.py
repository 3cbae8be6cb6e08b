"""DataPipes are shuffled and sharded as DataLoader does it."""

import pytest
import torch
from torch.utils.data import DataLoader
from torch.utils.data.datapipes.iter import IterableWrapper

from aioloader import AioLoader
from tests.isolation.tools import forks
from tests.support import flat, run_script


def noisy(item):
    return item + torch.rand(()).item()


def pipe():
    return IterableWrapper(range(23)).shuffle(buffer_size=9).sharding_filter().map(noisy).shuffle()


@forks
@pytest.mark.parametrize("shuffle", [None, False, True])
@pytest.mark.parametrize("workers", [1, 3])
def test_workers_give_dataloaders_batches(workers, shuffle):
    def run(kind):
        torch.manual_seed(4)
        loader = kind(pipe(), 4, shuffle, num_workers=workers, multiprocessing_context="fork")
        return [[batch.tolist() for batch in loader] for _ in range(2)], torch.rand(()).item()

    assert run(AioLoader) == run(DataLoader)


@forks
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"num_workers": 0},) * 2,
        ({"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"},) * 2,
    ],
)
def test_the_order_is_dataloaders_over_epochs(ours, theirs):
    def run(kind, settings):
        loader = kind(pipe(), 4, generator=torch.Generator().manual_seed(4), **settings)
        return [[int(item) for item in flat(loader)] for _ in range(3)]

    assert run(AioLoader, ours) == run(DataLoader, theirs)


@pytest.mark.parametrize("workers", [None, 2])
@pytest.mark.parametrize("seed", [None, 1])
def test_shard_splits_a_pipe_once(workers, seed):
    settings = {"num_workers": workers, "seed": seed, "even": False}
    shares = [flat(AioLoader(pipe(), 2, shard=(rank, 3), **settings)) for rank in range(3)]
    assert sorted(map(int, flat(shares))) == list(range(23))


def test_a_pipe_that_cannot_be_sharded_gives_each_item_once():
    assert flat(AioLoader(IterableWrapper(range(9)), 2, num_workers=3)) == list(range(9))


def test_ranks_of_a_process_group(tmp_path):
    run_script(
        """
        import os, random, warnings, torch, torch.distributed as dist
        from torch.utils.data import DataLoader, IterableDataset
        from aioloader import AioLoader
        from aioloader._plan import ranks
        from tests.plan.test_pipes import pipe
        from tests.support import PATIENCE, flat

        ranks.PATIENCE = PATIENCE
        warnings.simplefilter("ignore")
        torch.multiprocessing.set_start_method("fork")
        rank = int(os.fork() == 0)
        dist.init_process_group("gloo", f"file://{os.getcwd()}/group", rank=rank, world_size=2)

        def gathered(value):
            values = [None, None]
            dist.all_gather_object(values, value)
            return values

        def order(kind, **settings):
            torch.manual_seed(rank)
            return [int(item) for item in flat(kind(pipe(), 2, **settings))]

        for workers in (0, 2):
            assert order(AioLoader, num_workers=workers) == order(DataLoader, num_workers=workers)
        for settings in ({}, {"seed": 1}, {"shard": True, "even": False}):
            assert sorted(flat(gathered(order(AioLoader, **settings)))) == list(range(23))
        draws = flat(AioLoader(pipe(), seed=0, transform=lambda _: random.random()))
        assert len(set(flat(gathered(draws)))) == 23

        # Each rank can go on from rank 0's state.
        first, second = (AioLoader(pipe(), 2) for _ in "12")
        batches = iter(first)
        next(batches)
        second.load_state_dict(gathered(first.state_dict())[0])
        assert list(map(int, flat(second))) == list(map(int, flat(batches)))

        # Only one rank asks for a state, which would hang if that began a collective.
        loader = AioLoader(range(8), shuffle=True, shard=True)
        batches = iter(loader)
        if rank == 0:
            loader.state_dict()
        assert sorted(flat(gathered(flat(batches)))) == list(range(8))

        class SeededApart(IterableDataset):
            def __iter__(self):
                return iter(random.Random(rank).sample(range(50), 50))

        try:
            list(AioLoader(SeededApart(), 4, shard=True))
        except RuntimeError as error:
            assert "the ranks disagree on the digest" in str(error)
        else:
            raise AssertionError("the ranks split different streams")
        dist.barrier()
        if rank:
            os._exit(0)
        assert os.wait()[1] == 0
        dist.destroy_process_group()
        """,
        tmp_path,
    )
