"""Time from the constructor to the first batch."""

import asyncio
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import default_collate

from aioloader import AioLoader

from .. import datasets
from ..fixtures import Fixtures
from ..isolate import in_child
from ..lines import Line

BATCH_SIZE = 32
LENGTH = 10_000
WAIT = 0.030
ROUNDS = 7


class Sleeps(datasets.Virtual):
    def __getitem__(self, index: int) -> int:
        time.sleep(WAIT)
        return index


class Awaits(datasets.Virtual):
    async def __getitem__(self, index: int) -> int:
        await asyncio.sleep(WAIT)
        return index


def first_batch(fixtures: Fixtures) -> Iterator[Line]:
    """A batch's own time is one wait where all its samples can wait at once, else a serial read."""
    cases = {
        "in-memory tensors": (datasets.tiny, None),
        f"async reads of {WAIT * 1000:.0f} ms": (Awaits, WAIT),
        f"blocking reads of {WAIT * 1000:.0f} ms": (Sleeps, WAIT),
    }
    for label, (build, own) in cases.items():
        runs = [in_child(partial(_excess, build, own)) for _ in range(ROUNDS)]
        medians = map(statistics.median, zip(*runs, strict=True))
        for which, excess in zip(("a process's first loader", "its second"), medians, strict=True):
            yield Line(
                f"First batch beyond its own fetch time, {label}, {which}",
                f"{excess * 1000:.1f} ms",
            )


def billion(fixtures: Fixtures) -> Iterator[Line]:
    run = partial(_first_batch, datasets.Virtual(10**9), seed=0)
    seconds = statistics.median(in_child(run, timeout=10) for _ in range(ROUNDS))
    what = "First batch of 10^9 shuffled indices, with `seed=`"
    yield Line(what, f"{seconds * 1000:.1f} ms")


def _excess(build: Callable[[int], Any], own: float | None) -> tuple[float, float]:
    dataset = build(LENGTH)
    for _ in range(2):  # The first pass faults torch's code into this new process.
        start = time.perf_counter()
        default_collate([dataset[i] if own is None else i for i in range(BATCH_SIZE)])
        serial = time.perf_counter() - start
    return _first_batch(dataset) - (own or serial), _first_batch(dataset) - (own or serial)


def _first_batch(dataset: Any, **options: Any) -> float:
    start = time.perf_counter()
    with AioLoader(dataset, batch_size=BATCH_SIZE, shuffle=True, **options) as loader:
        batches = iter(loader)
        next(batches)
        return time.perf_counter() - start
