"""The settings that each peer tries. They bracket its best, and are few enough to sweep fast."""

import os
from typing import Any, NamedTuple

from .commits import Commit
from .rows import CROWDED


class Entry(NamedTuple):
    contender: str
    setting: dict[str, Any]
    trial: float = 1
    """Length of its run in the sweep, as a share of a final run. Slow starters need all of it."""
    role: str | None = None
    """A place of its own in the final, where a sweep could not tell it from its neighbour."""
    commit: Commit | None = None
    """The version of aioloader that runs, if it is not the working tree's."""


def candidates(kind: str, training: bool) -> list[Entry]:
    """`kind` is a workload's."""
    cores = len(os.sched_getaffinity(0))
    if kind == "blocking" and training:
        return _paced_blocking()
    if kind in ("async", "blocking", "tail"):
        return {"async": _async, "blocking": _blocking, "tail": _tail}[kind]()
    crowded = Entry("DataLoader", {"num_workers": 2 * cores}, role=CROWDED)
    if kind == "everyday":
        return [*_each("DataLoader", 1, "num_workers", 0, cores), crowded]
    if kind == "fast":
        dali = _each("DALI", 1, "threads", cores, 2 * cores)
        return [*_each("DataLoader", 1, "num_workers", cores), crowded, *dali]
    if kind == "cpu":
        return _cpu(cores, trial=0.35)
    return _cheap(cores, trial=0.25 if kind == "large" else 0.15)


def _each(contender: str, trial: float, name: str, *values: int, **fixed: Any) -> list[Entry]:
    return [Entry(contender, {name: value, **fixed}, trial) for value in values]


def _async() -> list[Entry]:
    return [
        *_each("DataLoader", 1, "num_workers", 32, 64),
        *_each("SPDL", 0.5, "batches", 8, 16, 32),
        *_each("torchdata", 0.5, "workers", 128, chunk=4),
        *_each("Grain", 0.5, "threads", 96, chunk=4),
        *_each("bare", 0.5, "concurrency", 128, 192, 384),
    ]


def _blocking() -> list[Entry]:
    return [
        *_each("DataLoader", 1, "num_workers", 32, 64),
        *_each("SPDL", 0.5, "threads", 128, 160, chunk=8),
        *_each("torchdata", 0.5, "workers", 96, 128, chunk=4),
        *_each("torchdata", 0.5, "workers", 160, chunk=8),
        *_each("Grain", 0.5, "threads", 96, chunk=4),
        *_each("bare", 0.5, "concurrency", 128, 192),
    ]


def _paced_blocking() -> list[Entry]:
    """The step sets the pace, and every thread beyond those needed competes with it."""
    return [
        *_each("DataLoader", 1, "num_workers", 32, 48),
        *_each("SPDL", 0.5, "threads", 48, 96, chunk=4),
        *_each("torchdata", 0.5, "workers", 32, 48, 96, chunk=2),
        *_each("Grain", 0.5, "threads", 48, chunk=2),
    ]


def _tail() -> list[Entry]:
    """In order and without hedging, only a window a whole slow request deep keeps a loader busy."""
    return [
        *_each("DataLoader", 1, "num_workers", 32, 64, prefetch_factor=4),
        *_each("SPDL", 1, "batches", 64, 128, 256),
        *_each("torchdata", 1, "workers", 128, chunk=16),
        *_each("Grain", 1, "threads", 96, chunk=4, buffer=1024),
    ]


def _cpu(cores: int, trial: float) -> list[Entry]:
    return [
        *_each("DataLoader", trial, "num_workers", 0, cores, 2 * cores),
        *_each("SPDL", trial, "threads", cores),
        *_each("torchdata", trial, "workers", cores),
        *_each("torchdata", trial, "workers", cores, method="process"),
        *_each("Grain", trial, "threads", 0, cores),
    ]


def _cheap(cores: int, trial: float) -> list[Entry]:
    return [
        *_each("DataLoader", trial, "num_workers", 0, cores),
        *_each("SPDL", trial, "threads", 1, cores),
        *_each("torchdata", trial, "workers", 0, 1, cores),
        *_each("Grain", trial, "threads", 0, cores),
    ]
