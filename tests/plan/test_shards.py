"""Ranks get disjoint samples and equal step counts."""

import itertools
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler

from aioloader import AioLoader
from tests.support import AsyncStream, Numbers, Stream, flat, run_script

SHAPES = {
    "length": st.integers(1, 30),
    "world": st.integers(1, 5),
    "batch_size": st.integers(1, 4),
    "drop_last": st.booleans(),
}


@settings(max_examples=60)
@given(**SHAPES)
def test_unshuffled_shards_equal_distributed_samplers(length, world, batch_size, drop_last):
    for rank in range(world):
        sampler = DistributedSampler(range(length), world, rank, False, drop_last=drop_last)
        theirs = DataLoader(range(length), batch_size, sampler=sampler, drop_last=drop_last)
        ours = AioLoader(range(length), batch_size, drop_last=drop_last, shard=(rank, world))
        assert [batch.tolist() for batch in ours] == [batch.tolist() for batch in theirs]
        assert len(ours) == len(theirs)


SOURCES = {
    "seeded": lambda n: {"dataset": range(n), "shuffle": True, "seed": 3},
    "unseeded": lambda n: {"dataset": range(n), "shuffle": True},
    "sampler": lambda n: {"dataset": range(n), "sampler": SubsetRandomSampler(range(n))},
    "stream": lambda n: {"dataset": Stream(n)},
    "async stream": lambda n: {"dataset": AsyncStream(n)},
    "shuffled stream": lambda n: {"dataset": ShuffledStream(n)},
}


class ShuffledStream(Stream):
    def __iter__(self):
        return iter(random.sample(range(self.length), self.length))


@settings(max_examples=100)
@given(source=st.sampled_from(sorted(SOURCES)), **SHAPES)
def test_ranks_are_disjoint_and_in_step(source, length, world, batch_size, drop_last):
    shares = []
    for rank in range(world):
        torch.manual_seed(rank)
        loader = AioLoader(
            **SOURCES[source](length),
            batch_size=batch_size,
            drop_last=drop_last,
            shard=(rank, world),
        )
        batches = list(loader)
        assert len(batches) == len(loader)
        shares.append(flat(batches))
    assert len({len(share) for share in shares}) == 1
    together = list(itertools.chain(*zip(*shares, strict=True)))
    assert len(set(together[:length])) == len(together[:length])
    if drop_last:
        assert length - world * batch_size < len(together) <= length
    else:
        assert length <= len(together) < length + world


def test_a_batch_sampler_is_shared_out_by_batch():
    batches = [[0], [1, 2], [3, 4, 5]]
    shares = [
        AioLoader(range(6), batch_sampler=batches, collate_fn=list, shard=(r, 2)) for r in (0, 1)
    ]
    assert [list(share) for share in shares] == [[[0], [3, 4, 5]], [[1, 2], [3, 4, 5]]]
    assert len(shares[1]) == 2


def test_a_distributed_sampler_is_not_sharded_again():
    sampler = DistributedSampler(range(12), 2, 1)
    loader = AioLoader(range(12), 2, sampler=sampler, shard=(1, 2))
    assert flat(loader) == list(sampler)
    assert len(loader) == 3


@pytest.mark.parametrize("how", ["shard", "sampler"])
def test_ranks_draw_differently_and_together_as_one_rank_would(how):
    dataset = Numbers(8, lambda _: random.random())

    def share(rank):
        if how == "shard":
            return flat(AioLoader(dataset, seed=1, shard=(rank, 2)))
        return flat(AioLoader(dataset, seed=1, sampler=DistributedSampler(dataset, 2, rank)))

    whole = flat(AioLoader(dataset, seed=1))
    assert [share(0), share(1)] == [whole[::2], whole[1::2]]


def test_shard_true_without_a_process_group_is_one_rank():
    assert flat(AioLoader(range(5), shard=True)) == list(range(5))


def test_ranks_of_a_process_group_agree_or_raise(tmp_path):
    out, _ = run_script(
        """
        import os, torch, torch.distributed as dist
        from aioloader import AioLoader
        from aioloader._plan import ranks
        from tests.support import PATIENCE, flat

        ranks.PATIENCE = PATIENCE
        loader = AioLoader(range(10), 2, shuffle=True, shard=True, progress=True)
        rank = int(os.fork() == 0)
        dist.init_process_group("gloo", f"file://{os.getcwd()}/group", rank=rank, world_size=2)
        torch.manual_seed(rank)
        shares = [None, None]
        dist.all_gather_object(shares, flat(loader))
        assert sorted(shares[0] + shares[1]) == list(range(10))
        own = torch.utils.data.SubsetRandomSampler(range(10), torch.Generator().manual_seed(rank))
        for arguments in ({"shuffle": True, "seed": rank}, {"sampler": own}):
            try:
                list(AioLoader(range(10), shard=True, **arguments))
            except RuntimeError as error:
                os.write(1, str(error).partition(" (")[0].encode() + b"\\n")
        dist.barrier()
        if rank:
            os._exit(0)
        assert os.wait()[1] == 0
        dist.destroy_process_group()
        """,
        tmp_path,
    )
    assert sorted(out.splitlines()) == [
        *["the ranks disagree on the sampler's first indices"] * 2,
        *["the ranks disagree on the seed"] * 2,
    ]
