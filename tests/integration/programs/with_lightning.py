"""Trains on two ranks. Lightning starts the second by running this file again."""

import json
from pathlib import Path

import lightning
import torch
from torch.utils.data import DataLoader


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(1, 1))
        self.seen = []

    def training_step(self, batch):
        self.seen.append(batch.tolist())
        return self.model(batch.float()[:, None]).square().mean()

    def validation_step(self, batch):
        self.seen.append(batch.tolist())

    def predict_step(self, batch):
        self.seen.append(batch.tolist())
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)


lightning.seed_everything(0, workers=True)
settings = {"num_workers": 2, "multiprocessing_context": "fork"}
train = DataLoader(range(24), 4, shuffle=True, persistent_workers=True, **settings)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_epochs=2,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(task := Task(), train, DataLoader(range(8), 2, **settings))
for options in ({}, settings):
    trainer.predict(task, DataLoader(range(24), 2, **options))
result = task.seen, [p.tolist() for p in task.parameters()], torch.rand(()).item()
Path(f"result-{trainer.global_rank}.json").write_text(json.dumps(result))
trainer.strategy.barrier()
