"""Pretrains a small GPT-2 from a named mix under torchrun, from the checkpoint if there is one.

`sys.argv[1]` is the weight of code. The first run kills itself two steps after its checkpoint.
"""

import json
import os
import random
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from aioloader import AioLoader, Mix, Pack, Shuffle
from aioloader.datasets import Shards
from aioloader.integrations.distributed import AllRanks

SAVED_AT, STEPS, VOCABULARY = 6, 30, 1024


def tokenize(row):
    """A token names its document, and by a draw tells one round's reading from another's."""
    return [row["n"] + VOCABULARY * random.getrandbits(40)] * len(row["text"])


def mix_of(folder, code):
    parts = {"web": Shards(f"{folder}/*.parquet"), "code": Shards(f"{folder}/*.jsonl.gz")}
    return Mix(parts, {"web": 3, "code": code}, size=lambda row: len(row["text"]))


def loader_of(folder, code, steps=STEPS):
    stages = [Shuffle(4), tokenize, Pack(32)]
    mix = mix_of(folder, code)
    return AioLoader(mix, 2, shuffle=True, seed=0, shard=True, steps=steps, transform=stages)


def main():
    from transformers import GPT2Config, GPT2LMHeadModel

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **sizes))
    loader, first = loader_of(".", int(sys.argv[1])), not Path("checkpoint").exists()
    plain = loader if first else loader_of(".", int(sys.argv[1]))
    state = {"model": model, "loader": AllRanks(loader), "plain": plain}
    if not first:
        dcp.load(state, checkpoint_id="checkpoint")
        assert plain.state_dict() == loader.state_dict()
    seen = {"tokens": [], "weights": [model.lm_head.weight.sum().item()]}
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def save(name):
        dcp.save(state, checkpoint_id=name)
        Path(f"{name}-{dist.get_rank()}.json").write_text(json.dumps(seen))

    for step, batch in enumerate(loader, 1):
        ids = batch["input_ids"] % VOCABULARY
        parallel(input_ids=ids, position_ids=batch["position_ids"], labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seen["tokens"] += batch["input_ids"].flatten().tolist()
        seen["weights"].append(model.lm_head.weight.sum().item())
        if first and step == SAVED_AT:
            save("checkpoint")
        if first and step == SAVED_AT + 2:
            os.kill(os.getpid(), signal.SIGKILL)
        if step == STEPS - SAVED_AT:  # After the loop, a state would be of the next epoch.
            save("end")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
