import torch
from accelerate import Accelerator
from torch.utils.data import DistributedSampler

from aioloader import AioLoader, Shuffle
from aioloader.integrations.accelerate import prepare
from tests.integration.jobs import Indices, augment, mixed, report, train_two_epochs
from tests.support import AsyncStream, flat

accelerator = Accelerator(cpu=True)
torch.manual_seed(accelerator.process_index)


def prepared(dataset, batch_size=2, **options):
    return prepare(accelerator, AioLoader(dataset, batch_size, **options))


def two_epochs(loader):
    return [flat(loader), flat(loader)]


def gathered(length):
    return flat(accelerator.gather_for_metrics(batch) for batch in prepared(Indices(length)))


def resumed(make):
    accelerator.free_memory()
    loader, rest = make(), []
    flat(loader)
    for step, batch in enumerate(loader):
        rest += batch.tolist() if step > 1 else []
        if step == 1:
            accelerator.save_state("checkpoint")
    expected = [rest, flat(loader)]
    accelerator.wait_for_everyone()
    accelerator.free_memory()
    loader = make()
    accelerator.load_state("checkpoint")
    accelerator.wait_for_everyone()
    return two_epochs(loader), expected


def refusal(**settings):
    before = {name: getattr(accelerator.dataloader_config, name) for name in settings}
    vars(accelerator.dataloader_config).update(settings)
    try:
        prepared(Indices(24))
    except ValueError as error:
        return str(error)
    finally:
        vars(accelerator.dataloader_config).update(before)


model, loader = prepare(
    accelerator, torch.nn.Linear(1, 1), AioLoader(Indices(24), 2, True, transform=augment)
)
results = {"trained": train_two_epochs(model, loader), "length": len(loader)}
results["shared"] = {
    "seed": two_epochs(prepared(Indices(24), shuffle=True, seed=1)),
    "shard": two_epochs(prepared(Indices(24), shuffle=True, shard=True)),
    "sampler": two_epochs(prepared(Indices(24), sampler=DistributedSampler(range(24)))),
}
results["stream"] = flat(prepared(AsyncStream(24)))
results["batch_sampler"] = flat(prepared(Indices(9), 1, batch_sampler=[[0, 1], [2], [3, 4, 5]]))
results["dropped"] = flat(prepared(Indices(10), drop_last=True))
results["gathered"] = {length: gathered(length) for length in (1, 7, 10, 12)}
results["resumed"] = {
    "unseeded": resumed(lambda: prepared(Indices(24), shuffle=True, transform=augment)),
    "seeded": resumed(lambda: prepared(Indices(24), shuffle=True, transform=augment, seed=2)),
    "stream": resumed(lambda: prepared(AsyncStream(24), transform=augment, seed=2)),
    "window": resumed(lambda: prepared(Indices(24), transform=[Shuffle(5), augment], seed=2)),
    "mix": resumed(
        lambda: prepared(mixed(), shuffle=True, transform=[Shuffle(5)], steps=4, seed=2)
    ),
    "sampler": resumed(lambda: prepared(Indices(24), sampler=DistributedSampler(range(24)))),
}
results["refusals"] = [refusal(even_batches=False), refusal(split_batches=True)]
accelerator.dataloader_config.split_batches = True
results["split"] = [batch.tolist() for batch in prepared(Indices(12), 6)]
report(**results)
accelerator.end_training()
