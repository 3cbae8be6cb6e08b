"""Two ranks, of which one sometimes iterates alone."""

import warnings

import torch
import torch.distributed as dist
from torch.utils.data import SubsetRandomSampler
from torch.utils.data.datapipes.iter import IterableWrapper

from aioloader import AioLoader
from aioloader._plan import ranks
from tests.integration import jobs
from tests.support import Numbers, Stream, flat

dist.init_process_group("gloo")
rank = dist.get_rank()
ranks.PATIENCE = 0.01  # no outcome below may depend on who comes first


def loaders():
    return {
        "shuffle": AioLoader(range(8), 2, shuffle=True, shard=True),
        "sampler": AioLoader(range(8), 2, sampler=SubsetRandomSampler(range(8)), shard=True),
        "stream": AioLoader(Stream(8), 2, shard=True),
        "pipe": AioLoader(IterableWrapper(range(8)).shuffle().sharding_filter(), 2),
    }


def train(loader):
    seen = []
    for batch in loader:
        dist.all_reduce(torch.ones(1))
        seen += batch.tolist()
    return seen


def outcome(loader, read):
    """The error and the warnings. Both ranks make the same collectives, whichever raises."""
    error = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            read(iter(loader))
        except RuntimeError as raised:
            error = str(raised)
    dist.barrier()
    return error, [str(each.message) for each in caught]


def one_step(batches):
    next(batches)
    dist.barrier()
    next(batches)


warnings.simplefilter("error")
torch.manual_seed(rank)
alone = {name: flat(loader) for name, loader in loaders().items()} if rank == 0 else {}
dist.barrier()
together = {name: train(loader) for name, loader in loaders().items()}

if rank == 0:  # with no barrier, while the other rank has begun to train
    list(AioLoader(Numbers(6), 2, shuffle=True, shard=True, seed=9))
together["no barrier"] = train(loaders()["shuffle"])

ranks.SEED_PATIENCE = 0.01
second = outcome(loaders()["pipe"], list if rank else id)

behind = loaders()["shuffle"]
behind.set_epoch(rank)
jobs.report(
    alone=alone,
    together=together,
    second=second,
    seed=outcome(AioLoader(range(8), 2, shuffle=True, shard=True, seed=rank), next),
    length=outcome(AioLoader(range(8 + rank), 2, shuffle=True, shard=True), one_step),
    epoch=outcome(behind, one_step),
)
dist.destroy_process_group()
