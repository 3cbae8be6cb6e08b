"""Programs that the framework tests run in other processes, and what those share."""

import asyncio
import json
import os
import random
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

from aioloader import AioLoader, Mix
from tests.support import PROGRAM_PATIENCE, ROOT, flat

forks = []
os.register_at_fork(before=lambda: forks.append(1))


def run_job(name, folder, *arguments, ranks=1, env=None):
    """Run `jobs/<name>.py` as `ranks` processes. Return what each gave to `report`."""
    from tests.integration.conftest import free_port

    env = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", **(env or {})}
    if ranks > 1:
        env |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        env |= {"MASTER_PORT": str(free_port())}
    command = [sys.executable, "-m", f"{__name__}.{name}", *map(str, arguments)]
    logs = [folder / f"log-{rank}.txt" for rank in range(ranks)]
    with ExitStack() as stack:
        processes = []
        for rank, log in enumerate(logs):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {}
            own["JOB_REPORT"] = str(folder / f"report-{rank}.json")
            file = stack.enter_context(log.open("w"))
            process = subprocess.Popen(command, cwd=folder, env=env | own, stdout=file, stderr=file)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        deadline = time.monotonic() + PROGRAM_PATIENCE
        # A rank that fails leaves the others waiting for it, so watch them all.
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
    assert codes == [0] * ranks, "\n".join(log.read_text()[-5000:] for log in logs)
    return [json.loads((folder / f"report-{rank}.json").read_text()) for rank in range(ranks)]


def report(**results):
    Path(os.environ["JOB_REPORT"]).write_text(json.dumps({**results, "forks": len(forks)}))


class Indices:
    """Sample `i` is `i`. Notes what was read."""

    def __init__(self, length):
        self.length = length
        self.reads = []

    def __len__(self):
        return self.length

    async def __getitem__(self, index):
        await asyncio.sleep(0)
        self.reads.append(index)
        return index


def augment(index):
    """Adds a fraction that depends on all three global generators."""
    return index + (random.random() + np.random.rand() + torch.rand(()).item()) / 3.1


def indices(values):
    return [int(value) for value in values]


def seeded_loader(**options):
    return AioLoader(Indices(24), 4, shuffle=True, seed=3, transform=augment, **options)


def read_epoch():
    return flat(seeded_loader())


async def read_epoch_async():
    return flat([batch async for batch in seeded_loader()])


def read_with_dataloader():
    """Return the error of a DataLoader that has workers, in this process."""
    try:
        list(torch.utils.data.DataLoader(range(4), num_workers=1))
    except AssertionError as error:
        return str(error)


def read_third_party():
    """Code that knows nothing of aioloader."""
    order = torch.Generator().manual_seed(0)
    loader = torch.utils.data.DataLoader(range(12), 4, True, num_workers=2, generator=order)
    return [flat(loader), flat(loader)]


def train_two_epochs(model, loader, backward=torch.Tensor.backward):
    """Return the samples of each epoch, and the weights before and after."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    weights = torch.nn.utils.parameters_to_vector
    before, epochs = weights(model.parameters()).tolist(), []
    for _ in range(2):
        epochs.append([])
        for batch in loader:
            epochs[-1] += batch.tolist()
            optimizer.zero_grad()
            backward(model(batch.float()[:, None]).square().mean())
            optimizer.step()
    return {"epochs": epochs, "before": before, "weights": weights(model.parameters()).tolist()}


def assert_shared_out(ranks, length):
    """`ranks` holds each rank's samples of each epoch."""
    for epoch in zip(*ranks, strict=True):
        assert sorted(indices(flat(epoch))) == list(range(length))
        assert len({len(share) for share in epoch}) == 1
    for epochs in ranks:
        assert len({tuple(indices(epoch)) for epoch in epochs}) == len(epochs) > 1


def assert_trained_together(results, length):
    assert_shared_out([result["epochs"] for result in results], length)
    first, second = results
    assert first["weights"] == second["weights"] != first["before"]


class Placed:
    """Stands in for a tensor, to show without a GPU where a batch was sent."""

    def __init__(self, samples):
        self.device = None

    def to(self, device):
        self.device = str(device)
        return self


def mixed():
    """A dataset of which each rank has a position of its own."""
    return Mix([Indices(16), range(16, 32)])
