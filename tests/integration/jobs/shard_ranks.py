"""Trains on shards under torchrun, from the latest checkpoint if there is one.

After step `sys.argv[2]`, each rank kills itself.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from aioloader import AioLoader, Shuffle
from aioloader.datasets import Shards


def number(sample):
    return int(sample["cls"])


dist.init_process_group("gloo")
saved = Path("checkpoint.json")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
stages = [Shuffle(10), number]
loader = AioLoader(Shards(sys.argv[1]), 4, True, seed=0, shard=True, even=False, transform=stages)
trained = []
if saved.exists():
    loader.load_state_dict([state for state, _ in json.loads(saved.read_text())])


def save(path):
    ranks = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, (loader.state_dict(), trained))
    if dist.get_rank() == 0:
        path.write_text(json.dumps(ranks))
    dist.barrier()


with model.join():
    for step, batch in enumerate(loader, 1):
        model(batch.float()[:, None]).sum().backward()
        trained += batch.tolist()
        if step == 4 and not saved.exists():
            save(saved)
        if step == int(sys.argv[2]):
            os.kill(os.getpid(), signal.SIGKILL)
save(Path("end.json"))
dist.destroy_process_group()
