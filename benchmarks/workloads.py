"""Each workload: a dataset, a batch size and what the consumer does with a batch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from . import datasets
from .fixtures import Fixtures
from .spin import spin


@dataclass(frozen=True)
class Workload:
    kind: str
    """What it is bound by, which decides the settings that the peers try."""
    dataset: Callable[[int], Any]
    """Builds the dataset at a given length."""
    blocking: Callable[[int], Any] | None = None
    """Where `dataset` is async, its twin for the loaders that cannot await."""
    transform: Callable[[Any], Any] | None = None
    step: Callable[[], None] | None = None
    batch_size: int = 32
    longest_epoch: int = 2**16
    """A run of more samples than this is split into epochs."""


def _store(fixtures: Fixtures, kind: str) -> Workload:
    blocking = partial(datasets.BlockingStore, fixtures.port, kind)
    if kind == "blocking":
        return Workload(kind, blocking)
    return Workload(kind, partial(datasets.AsyncStore, fixtures.port, kind), blocking)


def _in_memory(dataset: Callable[[int], Any]) -> Workload:
    return Workload("cheap", dataset, batch_size=256, longest_epoch=2**18)


def _training(name: str, fixtures: Fixtures) -> Workload:
    return replace(WORKLOADS[name](fixtures), step=fixtures.step)


WORKLOADS: dict[str, Callable[[Fixtures], Workload]] = {
    "async": partial(_store, kind="async"),
    "blocking": partial(_store, kind="blocking"),
    "tail": partial(_store, kind="tail"),
    "jpeg": lambda fixtures: Workload("cpu", datasets.image_folder(fixtures.jpegs)),
    "tiny": lambda fixtures: _in_memory(datasets.tiny),
    "rows": lambda fixtures: _in_memory(datasets.rows),
    "large": lambda fixtures: Workload("large", datasets.Large),
    "python": lambda fixtures: Workload("cpu", partial(datasets.PurePython, fixtures.turns)),
    "python-transform": lambda fixtures: Workload(
        "cpu", datasets.Virtual, transform=partial(spin, fixtures.turns)
    ),
    "train-jpeg": partial(_training, "jpeg"),
    "train-blocking": partial(_training, "blocking"),
    "train-python": partial(_training, "python"),
}
