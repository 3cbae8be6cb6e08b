"""What a rank downloads, how soon the first batch comes, and the memory for a large shard."""

import itertools
import resource
import statistics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from aioloader import AioLoader, Shuffle
from aioloader.datasets import Shards

from ..fixtures import Fixtures
from ..isolate import in_child
from ..lines import Line
from ..stages import pairs
from . import files, server

RANKS, BATCH_SIZE, WINDOW = 8, 64, 1000


def _loader(source: str, window: int = WINDOW, **options: Any) -> AioLoader[Any]:
    stages = [Shuffle(window)] if window else None
    return AioLoader(
        Shards(source), BATCH_SIZE, True, seed=0, collate_fn=len, transform=stages, **options
    )


def _source(root: str, path: Path, count: int) -> str:
    return f"{root}/{{1..{count}}}/{path.name}"


def share(fixtures: Fixtures) -> Iterator[Line]:
    tar, parquet = files.tar(fixtures), files.parquet(fixtures, 8 * files.ROWS_A_SHARD)
    cases = [
        ("32 tar shards", tar, 32, files.IMAGES_A_SHARD),
        ("one Parquet file", parquet, 1, 8 * files.ROWS_A_SHARD),
    ]
    with server.serve(fixtures.folder) as root:
        for name, path, count, length in cases:
            samples, shares = 0, []
            for rank in range(RANKS):
                loader = partial(
                    _loader, _source(root, path, count), shard=(rank, RANKS), even=False
                )
                samples += in_child(lambda loader=loader: sum(loader()))
                shares.append(server.sent(root) * RANKS / (count * path.stat().st_size))
            if samples != count * length:
                raise AssertionError(f"{samples} samples delivered of {count * length}")
            yield Line(
                f"Bytes downloaded by each of {RANKS} ranks, over an even share of {name}",
                f"{min(shares):.3f} to {max(shares):.3f}",
            )


def _first_batch(source: str, window: int, state: Any = None) -> float:
    start = time.perf_counter()
    loader = _loader(source, window)
    if state is not None:
        loader.load_state_dict(state)
    next(iter(loader))
    return time.perf_counter() - start


def _state_after(source: str, window: int, batches: int) -> Any:
    loader = _loader(source, window)
    if sum(itertools.islice(loader, batches)) != batches * BATCH_SIZE:
        raise AssertionError("the epoch is too short")
    return loader.state_dict()


def _times(figures: list[tuple[float, float]]) -> str:
    one, other = map(statistics.median, zip(*figures, strict=True))
    ratios = [a / b for a, b in figures]
    return (
        f"{one * 1000:,.0f} and {other * 1000:,.0f} ms; ratio {statistics.median(ratios):.2f} "
        f"({min(ratios):.2f} to {max(ratios):.2f})"
    )


def resume(fixtures: Fixtures) -> Iterator[Line]:
    tar = "tar", files.tar(fixtures), files.IMAGES_A_SHARD
    parquet = "Parquet", files.parquet(fixtures), files.ROWS_A_SHARD
    with server.serve(fixtures.folder) as root:
        for (name, path, length), window in itertools.product([tar, parquet], [0, WINDOW]):
            source, batches = _source(root, path, 16), int(0.9 * 16 * length / BATCH_SIZE)
            state = in_child(partial(_state_after, source, window, batches))
            first = partial(_first_batch, source, window)
            yield Line(
                f"First batch after resuming at 90% and afresh, 16 {name} shards"
                + f", `Shuffle({window})`" * bool(window),
                _times(pairs(partial(first, state), first, 5)),
            )


def start(fixtures: Fixtures) -> Iterator[Line]:
    path = files.tar(fixtures)
    with server.serve(fixtures.folder) as root:
        many, few = (partial(_first_batch, _source(root, path, n), 0) for n in (10_000, 10))
        yield Line(
            "From `Shards(...)` to the first batch, with 10,000 tar shards and with 10",
            _times(pairs(many, few)),
        )


def _growth(source: str) -> float:
    before = psutil.Process().memory_info().rss
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    sum(_loader(source, 0))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before


def memory(fixtures: Fixtures) -> Iterator[Line]:
    import pyarrow.parquet  # noqa: F401 - its code is not part of the growth

    images = int(2e9 / files.tar(fixtures).stat().st_size * files.IMAGES_A_SHARD)
    sizes = {"tar": (files.tar, images), "Parquet": (files.parquet, 1_600_000)}
    with server.serve(fixtures.folder) as root:
        for name, (make, count) in sizes.items():
            paths = [make(fixtures, count), make(fixtures, count // 5)]
            peaks = [in_child(partial(_growth, f"{root}/{path.name}")) for path in paths]
            large, small = (path.stat().st_size / 1e9 for path in paths)
            yield Line(
                f"Peak memory growth over one {name} shard of {large:.1f} GB and of {small:.1f} GB",
                f"{peaks[0] / 2**20:.0f} and {peaks[1] / 2**20:.0f} MiB",
            )
