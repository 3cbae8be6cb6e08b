import json
from pathlib import Path

import torch
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    Trainer,
    TrainingArguments,
    set_seed,
)

seen = []


def make_trainer():
    set_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 32}
    config = BertConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
    model = BertForSequenceClassification(config)
    model.register_forward_pre_hook(
        lambda _, args, inputs: seen.append(inputs["input_ids"][:, 0].tolist()), with_kwargs=True
    )
    arguments = TrainingArguments(
        "output",
        num_train_epochs=2,
        per_device_train_batch_size=4,
        dataloader_num_workers=2,
        eval_strategy="epoch",
        save_steps=2,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    rows = [{"input_ids": [n, 1], "labels": n % 2} for n in range(12)]
    return Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)


weights = []
for checkpoint in (None, "output/checkpoint-4"):
    trainer = make_trainer()
    trainer.train(resume_from_checkpoint=checkpoint)
    weights.append(trainer.model.classifier.weight.tolist())
Path("result-0.json").write_text(json.dumps([seen, weights, torch.rand(()).item()]))
