"""ResNet-50 on JPEG files: the time of a step, and the share of it that the device stands idle."""

import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, repeat
from typing import Any

import torch
from torch.utils.data import DataLoader

from aioloader import AioLoader

from .. import datasets, publish
from ..fixtures import Fixtures
from ..isolate import ChildFailed, in_child

EPOCH = 2**17

Step = Callable[[Any], None]
Loader = Callable[[Any, int, torch.device], DataLoader]


def _stock(dataset: Any, batch_size: int, device: torch.device) -> DataLoader:
    return AioLoader(dataset, batch_size, shuffle=True, drop_last=True, device=device)


def _fast(dataset: Any, batch_size: int, device: torch.device) -> DataLoader:
    from aioloader.vision import fast

    return _stock(fast(dataset), batch_size, device)


def _processes(dataset: Any, batch_size: int, device: torch.device) -> DataLoader:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    return DataLoader(
        dataset,
        batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=min(len(os.sched_getaffinity(0)), 32),
        multiprocessing_context="fork",
        pin_memory=device.type == "cuda",
    )


_LOADERS: dict[str, Loader] = {
    "aioloader": _stock,
    "aioloader with `vision.fast`": _fast,
    "DataLoader, a worker a core up to 32": _processes,
}


def table(fixtures: Fixtures, device: str, batch_size: int, seconds: float) -> tuple[str, bool]:
    """The table, and whether every run succeeded."""
    build = datasets.image_folder(fixtures.jpegs())
    lines, complete = [], True
    for name, loader in _LOADERS.items():
        run = partial(_step_times, build, loader, torch.device(device), batch_size, seconds)
        try:
            alone, fed = in_child(run, timeout=120 + 10 * seconds)
            cells = [f"{1000 * fed:,.1f}", f"{1000 * alone:,.1f}", f"{1 - alone / fed:.0%}"]
        except ChildFailed as error:
            cells, complete = [f"failed ({error})", "", ""], False
        lines.append([name, *cells])
        print(f"Measured ResNet-50 with {name}.", file=sys.stderr)
    header = ["loader", "step, ms", "step with no loader, ms", "idle share"]
    where = device if device == "cpu" or not complete else in_child(partial(_gpu_name, device))
    caption = f"ResNet-50 in batches of {batch_size} on {where}."
    return f"{publish.table(header, lines)}\n\n{caption}", complete


def _gpu_name(device: str) -> str:
    return torch.cuda.get_device_name(device) if device.startswith("cuda") else device


def _step_times(
    build: Callable[[int], Any], loader: Loader, device: torch.device, size: int, seconds: float
) -> tuple[float, float]:
    """Seconds a step on one batch that stays on the device, and on the loader's batches."""
    step = _trainer(device)
    resident = torch.randn(size, 3, 224, 224).to(device), torch.randint(8, (size,)).to(device)
    alone = _mean(step, repeat(resident), device, seconds)
    batches = chain.from_iterable(repeat(loader(build(EPOCH), size, device)))
    return alone, _mean(step, batches, device, 4 * seconds)


def _trainer(device: torch.device) -> Step:
    from torchvision.models import resnet50

    torch.backends.cudnn.benchmark = True
    model = resnet50(weights=None).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)

    def step(batch: Any) -> None:
        images, labels = (part.to(device, non_blocking=True) for part in batch)
        with torch.autocast(device.type, enabled=device.type == "cuda"):
            outputs = model(images.contiguous(memory_format=torch.channels_last))
            loss = torch.nn.functional.cross_entropy(outputs, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def _mean(step: Step, batches: Iterator[Any], device: torch.device, seconds: float) -> float:
    """An untimed run comes first, in which kernels are chosen and the loader's lead is used up."""
    _timed(step, batches, device, seconds / 2)
    return _timed(step, batches, device, seconds)


def _timed(step: Step, batches: Iterator[Any], device: torch.device, seconds: float) -> float:
    steps, start = 0, time.perf_counter()
    while not steps or time.perf_counter() - start < seconds:
        step(next(batches))
        steps += 1
    torch.get_device_module(device).synchronize(device)
    return (time.perf_counter() - start) / steps
