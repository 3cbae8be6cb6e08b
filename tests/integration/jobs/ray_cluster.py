import os
import tempfile

import ray
import ray.train.torch
import torch
from ray.train import RunConfig, ScalingConfig
from torch.utils.data import DistributedSampler

from aioloader import AioLoader
from aioloader.integrations.ray import prepare_data_loader
from tests.integration import jobs
from tests.support import Stream, flat


@ray.remote
class Reader:
    async def read(self):
        return await jobs.read_epoch_async()


@ray.remote(num_cpus=0)
class Results:
    def __init__(self):
        self.ranks = {}

    def add(self, rank, result):
        self.ranks[rank] = result

    def in_order(self):
        return [self.ranks[rank] for rank in sorted(self.ranks)]


def train(config):
    def shuffled():
        return AioLoader(jobs.Indices(24), 4, shuffle=True, transform=jobs.augment)

    def prepared(dataset, **options):
        return prepare_data_loader(AioLoader(dataset, 2, **options))

    forks = len(jobs.forks)
    model = ray.train.torch.prepare_model(torch.nn.Linear(1, 1))
    result = jobs.train_two_epochs(model, prepare_data_loader(shuffled()))
    loader, again = prepare_data_loader(shuffled()), prepare_data_loader(shuffled())
    batches = iter(loader)
    next(batches)
    again.load_state_dict(loader.state_dict())
    negated = AioLoader(range(4), 2, num_workers=0, transform=lambda i: -i)
    result |= {
        "rest": flat(batches),
        "resumed": flat(again),
        "sampler": flat(prepared(range(8), sampler=DistributedSampler(range(8), shuffle=False))),
        "twice": flat(prepare_data_loader(prepared(range(8)))),
        "stream": flat(prepared(Stream(4))),
        "split_stream": flat(prepared(Stream(4), shard=True)),
        "whole": flat(prepare_data_loader(negated, add_dist_sampler=False)),
        "devices": [batch.device for batch in prepared(range(4), collate_fn=jobs.Placed)],
        "overlap": [
            prepare_data_loader(negated, auto_transfer=on)._spec().options.overlap_copies
            for on in (True, False)
        ],
        "without_helper": flat(ray.train.torch.prepare_data_loader(negated)),
        "forks": len(jobs.forks) - forks,
    }
    try:
        prepare_data_loader(torch.utils.data.DataLoader(range(4)))
    except TypeError as error:
        result["refusal"] = str(error)
    ray.get(config["results"].add.remote(ray.train.get_context().get_world_rank(), result))


# Ray's sockets need a short path.
with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
    ray.init(
        address="local",
        include_dashboard=False,
        num_cpus=3,
        object_store_memory=100 << 20,
        _temp_dir=folder,
    )
    try:
        task = ray.get(ray.remote(jobs.read_epoch).remote())
        reader = Reader.remote()
        actor = ray.get([reader.read.remote(), reader.read.remote()])
        ray.kill(reader)
        results = Results.remote()
        ray.train.torch.TorchTrainer(
            train,
            train_loop_config={"results": results},
            scaling_config=ScalingConfig(num_workers=2),
            run_config=RunConfig(storage_path=os.getcwd()),
        ).fit()
        jobs.report(task=task, actor=actor, ranks=ray.get(results.in_order.remote()))
    finally:
        ray.shutdown()
