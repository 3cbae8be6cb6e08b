"""Samples a second against the number of cores that a process may use."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from .. import contenders, measure, publish
from ..fixtures import Fixtures
from ..isolate import ChildFailed
from ..workloads import WORKLOADS, Workload

NAMES = ("jpeg", "fast-500x375", "cifar", "python")
MOST_COUNTS = 6


def core_counts(available: int) -> list[int]:
    """One core, all of them, and the largest powers of two between."""
    powers = [2**n for n in range(1, available.bit_length()) if 2**n < available]
    return sorted({1, *powers[-(MOST_COUNTS - 2) :], available})


def table(
    fixtures: Fixtures, names: Sequence[str], counts: Sequence[int], seconds: float
) -> tuple[str, bool]:
    """The table, and whether every run succeeded."""
    contenders.preload("aioloader")
    lines, complete = [], True
    for name in names:
        workload = WORKLOADS[name](fixtures)
        for count in counts:
            try:
                ours, theirs = _rates(workload, count, seconds)
                cells = [f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}"]
            except ChildFailed as error:
                cells, complete = [f"failed ({error})", "", ""], False
            lines.append([name, str(count), *cells])
            print(f"Measured {name} on {count} of the cores.", file=sys.stderr)
    header = ["workload", "cores", "aioloader", "DataLoader, a worker a core", "ratio"]
    return f"{publish.table(header, lines)}\n\nSamples a second, once under way.", complete


def _rates(workload: Workload, count: int, seconds: float) -> list[float]:
    loaders = (contenders.aioloader, partial(contenders.dataloader, num_workers=count))
    with _confined(count):
        return [
            measure.settled_rate(workload, partial(_sized, each, count), seconds / 2, seconds)
            for each in loaders
        ]


def _sized(batches: measure.Batches, count: int, job: measure.Job) -> Iterator[Any]:
    """torch sized its pool on import, for the whole host."""
    torch.set_num_threads(min(count, torch.get_num_threads()))
    yield from batches(job)


@contextmanager
def _confined(count: int) -> Iterator[None]:
    """Children that are forked in this block have only the first `count` cores."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
