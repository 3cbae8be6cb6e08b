from functools import partial

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from aioloader import AioLoader, Shuffle
from aioloader.integrations.distributed import AllRanks
from tests.integration.jobs import Indices, augment, mixed, report, train_two_epochs
from tests.support import AsyncStream, flat


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.epochs = {}
        self.validated = []

    def training_step(self, batch):
        self.epochs.setdefault(self.current_epoch, []).extend(batch.tolist())
        return self.layer(batch.float()[:, None]).square().mean()

    def validation_step(self, batch):
        self.validated += batch.tolist()

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)

    def result(self):
        weights = torch.nn.utils.parameters_to_vector(self.parameters()).tolist()
        return {"epochs": list(self.epochs.values()), "weights": weights, "before": None}


def make_trainer(checkpoints=None, **settings):
    callbacks = []
    if checkpoints:
        callbacks = [ModelCheckpoint(checkpoints, "{step}", every_n_train_steps=1, save_top_k=-1)]
    return lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        logger=False,
        callbacks=callbacks,
        enable_checkpointing=bool(checkpoints),
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        **settings,
    )


def fit(loader, checkpoints=None, resume=None, **settings):
    model = Recorder()
    make_trainer(checkpoints, **settings).fit(model, loader, ckpt_path=resume)
    return model.result()


def shuffled(**options):
    return AioLoader(Indices(24), 4, shuffle=True, transform=augment, **options)


def windowed(dataset, **options):
    return AioLoader(dataset, 4, True, seed=5, transform=[Shuffle(5), augment], **options)


def seeded(**options):
    return shuffled(seed=5, **options)


def resume_in_fabric(fabric, path, step, make=seeded, wrap=lambda loader: loader):
    """Return the rest of three epochs after `step`, from a resumed loader and from the first."""
    loader, whole = make(shard=True), []
    batches = fabric.setup_dataloaders(loader, use_distributed_sampler=False)
    for _ in range(3):
        for batch in batches:
            whole += batch.tolist()
            if len(whole) == 4 * step:
                fabric.save(path, {"loader": wrap(loader)})
    loader = make(shard=True)
    batches = fabric.setup_dataloaders(loader, use_distributed_sampler=False)
    fabric.load(path, {"loader": wrap(loader)})
    return flat(flat(batches) for _ in range(step // len(loader), 3)), whole[4 * step :]


if __name__ == "__main__":
    ddp = {"strategy": "ddp", "devices": 2}
    lightning.seed_everything(1, workers=True)
    results = {
        "default": fit(shuffled(), "default", **ddp),
        "seed": fit(shuffled(seed=5), "seed", **ddp),
        "shard": fit(shuffled(shard=True), **ddp),
    }
    resumed = {
        "default": fit(shuffled(), resume="default/step=4.ckpt", **ddp),
        "seed": fit(shuffled(seed=5), resume="seed/step=4.ckpt", **ddp),
    }
    own = {"window": partial(windowed, Indices(24)), "mix": partial(windowed, mixed(), steps=3)}
    own_states = {
        name: [
            fit(make(shard=True), name, **ddp),
            fit(make(shard=True), resume=f"{name}/step=4.ckpt", **ddp),
        ]
        for name, make in own.items()
    }
    split = AioLoader(AsyncStream(8), 2, shard=True)
    stream = fit(split, use_distributed_sampler=False, **ddp)["epochs"]
    model, trainer = Recorder(), make_trainer(**ddp)
    trainer.validate(model, AioLoader(Indices(8), 2, transform=lambda i: -i), verbose=False)
    predicted = trainer.predict(model, AioLoader(Indices(7), 2, transform=lambda i: -i))
    fabric = lightning.Fabric(accelerator="cpu", **ddp)
    fabric.launch()
    for name, options in {"fabric": {}, "fabric-seed": {"seed": 5}}.items():
        loader = fabric.setup_dataloaders(shuffled(**options))
        results[name] = train_two_epochs(
            fabric.setup(torch.nn.Linear(1, 1)), loader, fabric.backward
        )
    report(
        trained=results,
        stream=stream,
        fabric_resumed=resume_in_fabric(fabric, "fabric.ckpt", 4),
        fabric_all_ranks=resume_in_fabric(fabric, "all.ckpt", 4, own["mix"], AllRanks),
        own_states=own_states,
        resumed=resumed,
        validated=model.validated,
        predicted=torch.cat(predicted).tolist(),
    )
