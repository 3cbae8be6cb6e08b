"""A small GPT-2 is fine-tuned on packed chats, and learns from each chat as it would alone."""

import random

import pytest
import torch
from accelerate.state import AcceleratorState, GradientState
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

from aioloader import AioLoader, Pack
from aioloader.integrations.transformers import AioTrainer

END, IGNORED = 128, -100
PACK = Pack(64, split=False, pad={"input_ids": END, "labels": IGNORED}, window=16)


@pytest.fixture(autouse=True)
def forget_accelerators_state():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def chats():
    dice = random.Random(0)
    words = [dice.choice("abc") * dice.randint(1, 9) for _ in range(80)]
    return [{"user": f"say {word}:", "assistant": word.upper()} for word in words]


def encode(chat):
    prompt, reply = list(chat["user"].encode()), [*chat["assistant"].encode(), END]
    return {"input_ids": prompt + reply, "labels": [IGNORED] * len(prompt) + reply}


def encode_with_every_label(chat):
    ids = encode(chat)["input_ids"]
    return {"input_ids": ids, "labels": ids}


def summed_loss(model, batch):
    """transformers tells packed examples apart by `position_ids` only if it keeps no cache."""
    with torch.no_grad():
        return model(**batch, use_cache=False, num_items_in_batch=1).loss.item()


@pytest.mark.parametrize("function", [encode, encode_with_every_label])
def test_a_packed_blocks_loss_is_that_of_its_examples_one_by_one(tmp_path, function):
    torch.manual_seed(0)
    sizes = {"vocab_size": END + 1, "n_positions": 64, "n_embd": 32, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(bos_token_id=END, eos_token_id=END, **sizes))
    settings = {"max_steps": 20, "per_device_train_batch_size": 4, "learning_rate": 0.01}
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "logging_steps": 5}
    arguments = TrainingArguments(str(tmp_path), use_cpu=True, **settings, **quiet)
    data, stages, seen = chats(), [function, PACK], []
    hook = model.register_forward_pre_hook(lambda _, a, k: seen.append(k), with_kwargs=True)
    trainer = AioTrainer(model, arguments, train_dataset=data, loader_options={"transform": stages})
    trainer.train()
    hook.remove()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert len(seen) == 20 and losses[-1] < 0.7 * losses[0]
    assert all("position_ids" in given and "attention_mask" not in given for given in seen)
    assert not model.config.use_cache

    model.eval()
    loader, examples = AioLoader(data[:12], transform=stages), 0
    for block in loader:
        alone = [function(data[index]) for index in loader.origins()]
        tensors = [{name: torch.tensor([ids]) for name, ids in one.items()} for one in alone]
        due = sum(summed_loss(model, one) for one in tensors)
        assert summed_loss(model, block) == pytest.approx(due, rel=1e-5)
        if len(alone) > 1:  # Without the positions, one example would see the ones before it.
            del block["position_ids"]
            assert summed_loss(model, block) != pytest.approx(due, rel=1e-4)
        examples += len(alone)
    assert examples == 12
