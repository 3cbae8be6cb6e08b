"""Timed runs of one loader."""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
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

_PILOT = 0.15
"""Seconds of a trial that sizes the epochs, and of the untimed run before it."""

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


def opening_rate(workload: Workload, batches: Batches, seconds: float) -> float:
    """Samples a second over a fresh process's first `seconds`, building the loader included."""
    run = _count if workload.kind in ("async", "blocking") else _run
    return in_child(partial(run, workload, batches, _endless(workload), seconds), seconds + 30)


def settled_rate(workload: Workload, batches: Batches, untimed: float, seconds: float) -> float:
    """Samples a second within a long pass, once it has run for `untimed` seconds."""
    return in_child(partial(_window, workload, batches, untimed, seconds))


@contextmanager
def epochs(workload: Workload, batches: Batches, seconds: float) -> Iterator[Callable[[], float]]:
    """Each call gives the rate over another epoch of one loader. Its first epoch is untimed."""
    rates = islice(_epoch_rates(workload, batches, seconds), 1, None)
    with child(partial(next, rates), timeout=60) as next_rate:
        yield next_rate


def steady_rate(workload: Workload, batches: Batches, seconds: float) -> float:
    """The rate over a second epoch of about `seconds`, when workers have started."""
    with epochs(workload, batches, seconds) as next_rate:
        return next_rate()


def _endless(workload: Workload) -> int:
    return 1000 * workload.longest_epoch


def _window(workload: Workload, batches: Batches, untimed: float, seconds: float) -> float:
    """The loader is dropped at the end, so that another can follow it in this process."""
    with closing(batches(_job(workload, _endless(workload)))) as endless:
        _consume(next(endless), workload)
        _rounds_of_batches(endless, workload, untimed)
        return _rounds_of_batches(endless, workload, seconds)


def _rounds_of_batches(endless: Iterator[Any], workload: Workload, seconds: float) -> float:
    """The rate over at least `seconds`. Workers deliver in bursts, so it takes whole rounds."""
    delivered, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        for batch in islice(endless, _round()):
            _consume(batch, workload)
            delivered += workload.batch_size
    return delivered / elapsed


def _round() -> int:
    """A number of batches that gives each of DataLoader's workers the same share."""
    return 2 * len(os.sched_getaffinity(0))


def _epoch_rates(workload: Workload, batches: Batches, seconds: float) -> Iterator[float]:
    even = _round() * workload.batch_size
    short = replace(workload, longest_epoch=32 * even)
    # A process's first trial can be several times slower, and would make the epochs far too short.
    pilot = max(_window(short, batches, untimed, _PILOT) for untimed in (_PILOT, 3 * _PILOT))
    length = math.ceil(min(pilot * seconds, workload.longest_epoch) / even) * even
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


def _count(workload: Workload, batches: Batches, samples: float, seconds: float) -> float:
    """Only what has arrived by the deadline counts, so a stall that runs past it is charged."""
    job = kept(_job(workload, samples))
    torch.manual_seed(0)
    delivered, deadline = 0, time.perf_counter() + seconds
    for batch in kept(batches(job)):
        if time.perf_counter() > deadline:
            break
        _consume(batch, workload)
        delivered += job.batch_size
    if not delivered:
        raise AssertionError(f"no batch in {seconds} s")
    return delivered / seconds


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
