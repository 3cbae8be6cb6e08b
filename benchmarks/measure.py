"""Timed runs of one loader."""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import torch

from .datasets import Transformed
from .isolate import child, in_child
from .workloads import Workload

# Finalising a run would wait for its workers, and complain of open clients. The child is killed.
_never_finalised: list[object] = []

T = TypeVar("T")


def kept(value: T) -> T:
    """Hold `value` until the child is killed."""
    _never_finalised.append(value)
    return value


@dataclass(frozen=True)
class Job:
    """What a contender must deliver: `epochs` shuffled passes, batched and in order."""

    dataset: Any
    blocking: Any
    """The same samples from a plain `__getitem__`, with `transform` already applied."""
    transform: Callable[[Any], Any] | None
    batch_size: int
    epochs: int
    collate: Callable[[list[Any]], Any] | None = None


Batches = Callable[[Job], Iterator[Any]]


def rate(workload: Workload, batches: Batches, samples: float, limit: float) -> float:
    """Samples a second over about `samples` samples, or the first `limit` seconds of them."""
    return in_child(partial(_run, workload, batches, samples, limit), timeout=limit + 30)


@contextmanager
def epochs(
    workload: Workload, batches: Batches, samples: float, untimed: int = 2
) -> Iterator[Callable[[], float]]:
    """Each call gives the rate over another epoch of one loader."""
    # A DataLoader worker that had a batch fewer than the others would stand idle at the end.
    even = 2 * len(os.sched_getaffinity(0)) * workload.batch_size
    length = math.ceil(min(samples, workload.longest_epoch) / even) * even
    rates = islice(_epoch_rates(workload, batches, length), untimed, None)
    with child(partial(next, rates), timeout=60) as next_rate:
        yield next_rate


def steady_rate(workload: Workload, batches: Batches, seconds: float) -> float:
    """The rate over a second epoch of about `seconds`, when workers have started."""
    pilot = rate(workload, batches, workload.longest_epoch // 8, seconds)
    with epochs(workload, batches, pilot * seconds, untimed=1) as next_rate:
        return next_rate()


def _epoch_rates(workload: Workload, batches: Batches, length: int) -> Iterator[float]:
    job = replace(_job(replace(workload, longest_epoch=length), length), epochs=2**31)
    torch.manual_seed(0)
    endless = batches(job)
    while True:
        start = time.perf_counter()
        for batch in islice(endless, length // job.batch_size):
            _consume(batch, workload)
        yield length / (time.perf_counter() - start)


def _consume(batch: Any, workload: Workload) -> None:
    _, labels = batch.values() if isinstance(batch, dict) else batch
    if len(labels) != workload.batch_size:
        raise AssertionError(f"a batch of {len(labels)} samples, not {workload.batch_size}")
    if workload.step:
        workload.step()


def _job(workload: Workload, samples: float) -> Job:
    epochs = math.ceil(samples / workload.longest_epoch)
    length = math.ceil(samples / epochs / workload.batch_size) * workload.batch_size
    dataset = workload.dataset(length)
    blocking = workload.blocking(length) if workload.blocking else dataset
    if workload.transform:
        blocking = Transformed(blocking, workload.transform)
    return Job(dataset, blocking, workload.transform, workload.batch_size, epochs, workload.collate)


def _run(workload: Workload, batches: Batches, samples: float, limit: float) -> float:
    job = kept(_job(workload, samples))
    torch.manual_seed(0)
    delivered, so_far = 0, 0.0
    start = time.perf_counter()
    for batch in kept(batches(job)):
        _consume(batch, workload)
        delivered += job.batch_size
        elapsed = time.perf_counter() - start
        if elapsed > limit:
            # Workers deliver in bursts. Do not charge a loader for the gap that the limit fell in.
            return max(so_far, delivered / elapsed)
        so_far = delivered / elapsed
    if delivered != (expected := len(job.dataset) * job.epochs):
        raise AssertionError(f"{delivered} samples delivered, not {expected}")
    return so_far
