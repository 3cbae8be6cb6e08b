"""How memory and rate depend on the dataset's size and on the number of workers."""

import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import psutil
from torch.utils.data import DataLoader

from aioloader import AioLoader

from .. import datasets
from ..fixtures import Fixtures
from ..isolate import in_child
from ..lines import Line

MIB = 2**20
PATHS = 3_000_000


def scale(fixtures: Fixtures) -> Iterator[Line]:
    """Without `seed=` the order is DataLoader's, whose sampler holds every index in a list."""
    store = partial(datasets.AsyncStore, fixtures.port, "async")
    cases = [
        ("the async store", store, 6_400, 32, {}, 1),
        ("integers", datasets.Virtual, 256_000, 256, {}, 3),
        ("integers, with `seed=`", datasets.Virtual, 256_000, 256, {"seed": 0}, 3),
    ]
    for label, build, length, batch_size, options, rounds in cases:
        epoch = partial(_epoch, build, batch_size=batch_size, **options)
        runs = [
            in_child(partial(epoch, length)) + in_child(partial(epoch, 10 * length))
            for _ in range(rounds)
        ]
        rate, peak, rate10, peak10 = map(statistics.median, zip(*runs, strict=True))
        sizes = f"an epoch of {length:,} and of {10 * length:,}, {label}"
        yield Line(
            f"Rate over {sizes}",
            f"{rate:,.0f}/s and {rate10:,.0f}/s",
        )
        yield Line(
            f"Peak anonymous memory over {sizes}",
            f"{peak / MIB:,.0f} and {peak10 / MIB:,.0f} MiB",
        )


def _epoch(build: Callable[[int], Any], length: int, **options: Any) -> tuple[float, int]:
    dataset, process = build(length), psutil.Process()
    peak = batches = 0
    start = due = time.perf_counter()
    for _ in AioLoader(dataset, shuffle=True, **options):
        batches += 1
        if time.perf_counter() >= due:
            memory = process.memory_info()
            peak = max(peak, memory.rss - memory.shared)
            due = time.perf_counter() + 0.02
    if batches * options["batch_size"] != length:
        raise AssertionError(f"{batches} batches delivered from {length} samples")
    return length / (time.perf_counter() - start), peak


class Paths:
    def __init__(self) -> None:
        self.paths = [f"train/class_{i % 1000:04d}/image_{i:09d}.jpg" for i in range(PATHS)]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> int:
        return len(self.paths[index])


def paths(fixtures: Fixtures) -> Iterator[Line]:
    for name, loader in {"aioloader": AioLoader, "DataLoader": DataLoader}.items():
        none, eight = (in_child(partial(_pss, loader, workers)) for workers in (0, 8))
        yield Line(
            f"PSS over a list of {PATHS:,} paths, `num_workers=0` and 8, {name}",
            f"{none / MIB:,.0f} and {eight / MIB:,.0f} MiB ({eight / none - 1:+.1%})",
        )


def _pss(loader_class: type[DataLoader], workers: int) -> int:
    """Nine tenths through an epoch. The parent counts too, as it shares the imports' pages."""
    warnings.filterwarnings("ignore", "This DataLoader will create")
    context = "fork" if workers else None
    loader = loader_class(
        Paths(), 1000, shuffle=True, num_workers=workers, multiprocessing_context=context
    )
    batches = iter(loader)
    for _ in range(len(loader) * 9 // 10):
        next(batches)
    process = psutil.Process()
    family = [process.parent(), process, *process.children(recursive=True)]
    return sum(member.memory_full_info().pss for member in family)
