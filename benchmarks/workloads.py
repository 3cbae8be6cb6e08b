"""Each workload: a dataset, a batch size and what the consumer does with a batch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from . import datasets, everyday
from .fixtures import Fixtures
from .spin import spin


@dataclass(frozen=True)
class Workload:
    kind: str
    """What it is bound by, which decides the settings that the peers try."""
    dataset: Callable[[int], Any]
    """Builds the dataset at a given length."""
    blocking: Callable[[int], Any] | None = None
    """What the peers read instead, where `dataset` is async or uses `vision.fast`."""
    transform: Callable[[Any], Any] | None = None
    step: Callable[[], None] | None = None
    batch_size: int = 32
    longest_epoch: int = 2**16
    """A run of more samples than this is split into epochs."""
    collate: Callable[[list[Any]], Any] | None = None

    @property
    def steady(self) -> bool:
        """Whether a round is a later epoch of one loader, and not a fresh process's first."""
        return self.kind in ("everyday", "fast")

    @property
    def on_store(self) -> bool:
        return self.kind in ("async", "blocking", "tail")

    @property
    def schedule(self) -> tuple[int, float]:
        """How many rounds, of how many seconds. Shorter ones would mostly time start-up."""
        if self.on_store:
            return (3, 3.0) if self.kind == "tail" else (5, 2.5)
        return (5, 1.5) if self.kind == "cpu" else (7, 0.7)


def _store(fixtures: Fixtures, kind: str) -> Workload:
    blocking = partial(datasets.BlockingStore, fixtures.port, kind)
    if kind == "blocking":
        return Workload(kind, blocking)
    return Workload(kind, partial(datasets.AsyncStore, fixtures.port, kind), blocking)


def _in_memory(dataset: Callable[[int], Any]) -> Workload:
    return Workload("cheap", dataset, batch_size=256, longest_epoch=2**18)


def _everyday(dataset: Callable[[int], Any], **options: Any) -> Workload:
    return Workload("everyday", dataset, **{"batch_size": 128, **options})


def _fast(stock: Callable[[int], Any], **options: Any) -> Workload:
    def build(length: int) -> Any:
        from aioloader.vision import fast  # It is imported here, from the commit being timed.

        return fast(stock(length))

    return replace(_everyday(build, blocking=stock, **options), kind="fast")


def _fast_folder(fixtures: Fixtures, size: tuple[int, int]) -> Workload:
    return _fast(datasets.image_folder(fixtures.jpegs(size)), batch_size=32)


def _training(name: str, fixtures: Fixtures) -> Workload:
    return replace(WORKLOADS[name](fixtures), step=fixtures.step)


WORKLOADS: dict[str, Callable[[Fixtures], Workload]] = {
    "async": partial(_store, kind="async"),
    "blocking": partial(_store, kind="blocking"),
    "tail": partial(_store, kind="tail"),
    "jpeg": lambda fixtures: Workload("cpu", datasets.image_folder(fixtures.jpegs())),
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
    "cifar": lambda fixtures: _everyday(everyday.cifar()),
    "windows": lambda fixtures: _everyday(everyday.Windows),
    "frame": lambda fixtures: _everyday(everyday.frame()),
    "numpy": lambda fixtures: _everyday(everyday.Jittered),
    "audio": lambda fixtures: _everyday(everyday.Audio),
    "text": lambda fixtures: _everyday(everyday.Text, collate=everyday.pad),
    "graphs": lambda fixtures: _everyday(everyday.Graphs, collate=everyday.join),
    "masked": lambda fixtures: _everyday(everyday.Masked),
    "fast-500x375": partial(_fast_folder, size=(500, 375)),
    "fast-1600x1200": partial(_fast_folder, size=(1600, 1200)),
    "fast-cifar": lambda fixtures: _fast(everyday.cifar()),
}
