import os

import torch
from transformers import TrainingArguments

from aioloader.integrations.transformers import AioTrainer
from tests.integration.jobs import Indices, augment, mixed, report


class Recorder(torch.nn.Module):
    """Predicts its input, and notes what it was trained on."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.seen = []

    def forward(self, x, labels=None):
        if self.training:
            self.seen += x.tolist()
        error = torch.nn.functional.dropout(x * self.weight, 0.5, self.training) - labels
        return {"loss": error.square().mean(), "logits": x}


def as_features(index):
    return {"x": augment(index), "labels": float(index), "unused": object()}


def arguments(folder, **settings):
    defaults = {
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "num_train_epochs": 2,
        "save_steps": 1,
        "learning_rate": 0.01,
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
    }
    return TrainingArguments(str(folder), **{**defaults, **settings})


def make_trainer(folder, dataset, **settings):
    return AioTrainer(
        Recorder(),
        arguments(folder, **settings),
        train_dataset=dataset,
        loader_options={"transform": as_features},
    )


def train(folder, dataset, checkpoint=None, **settings):
    trainer = make_trainer(folder, dataset, **settings)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    trainer.accelerator.wait_for_everyone()
    return {"seen": trainer.model.seen, "weight": trainer.model.weight.item()}


if __name__ == "__main__":
    whole = train("whole", Indices(16), ddp_backend="gloo")
    dataset = Indices(16)
    resumed = train("resumed", dataset, "whole/checkpoint-5", ddp_backend="gloo")
    predicted = make_trainer("predict", None, ddp_backend="gloo").predict(Indices(9))
    mix = [
        train(folder, mixed(), checkpoint, max_steps=8, ddp_backend="gloo")
        for folder, checkpoint in [("mix", None), ("resumed", "mix/checkpoint-3")]
    ]
    report(
        mix=mix,
        folder=os.getcwd(),
        whole=whole,
        resumed=resumed,
        reads=dataset.reads,
        labels=predicted.label_ids.tolist(),
    )
    torch.distributed.destroy_process_group()
