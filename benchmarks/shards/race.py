"""Steady rates of aioloader, its peer at its best, and a bare loop, in rounds that take turns."""

import queue
import statistics
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from ..isolate import in_child
from ..lines import Line
from ..measure import kept

ROUNDS = 5
WARM_SECONDS, TIMED_SECONDS = 1.0, 1.5
SHARDS = 512

Counts = Callable[[], Iterable[int]]
"""Reads batches, and yields the size of each."""


class Rates(NamedTuple):
    """Samples a second, from the first batch on."""

    warming: float
    steady: float


def rates(counts: Counts, warm_seconds: float) -> Rates:
    batches = kept(iter(counts()))
    next(batches)
    return Rates(_rate(batches, warm_seconds), _rate(batches, TIMED_SECONDS))


def _rate(batches: Iterator[int], seconds: float) -> float:
    start, total = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        total += next(batches)
    return total / elapsed


def race(
    what: str,
    ours: Counts,
    peers: Mapping[str, Counts],
    bare: Counts,
    *,
    we_warm: float = WARM_SECONDS,
    peers_warm: float = WARM_SECONDS,
) -> Iterator[Line]:
    """Each side warms up for as long as it takes to reach its steady rate."""
    swept = {
        name: in_child(partial(rates, peer, peers_warm)).steady for name, peer in peers.items()
    }
    for name, value in swept.items():
        print(f"sweep {value:>11,.0f}/s  {name}", file=sys.stderr)
    best = max(swept, key=swept.__getitem__)
    sides = [(bare, WARM_SECONDS), (ours, we_warm), (peers[best], peers_warm)]
    rounds: list[list[Rates]] = [[] for _ in sides]
    for turn in range(ROUNDS):
        for side in range(len(sides))[:: -1 if turn % 2 else 1]:
            rounds[side].append(in_child(partial(rates, *sides[side])))
    limit, steady, theirs = ([each.steady for each in side] for side in rounds)
    yield Line(f"{what}: `Shards` and {best}", compared(steady, theirs))
    if we_warm > WARM_SECONDS:
        early = [each.warming for each in rounds[1]]
        yield Line(f"The same, over the first {we_warm:g} s of `Shards`", compared(early, theirs))
    yield Line("`Shards` and a bare loop", compared(steady, limit))


def compared(ours: Sequence[float], theirs: Sequence[float]) -> str:
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return (
        f"{statistics.median(ours):,.0f} and {statistics.median(theirs):,.0f} a second; ratio "
        f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    )


def on_threads(read: Callable[[str], Iterable[Any]], urls: list[str], count: int) -> Iterator[Any]:
    """The bare loop's engine: no order, no shuffle, no checkpoint and no checks."""
    batches: queue.Queue[Any] = queue.Queue(2 * count)

    def work(own: list[str]) -> None:
        for url in own:
            for batch in read(url):
                batches.put(batch)

    for number in range(count):
        threading.Thread(target=work, args=[urls[number::count]], daemon=True).start()
    while True:
        yield batches.get()


def under_dataloader(batches: Any, num_workers: int) -> DataLoader:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    context = "fork" if num_workers else None
    return DataLoader(
        batches, None, num_workers=num_workers, collate_fn=_same, multiprocessing_context=context
    )


def _same(batch: Any) -> Any:
    return batch
