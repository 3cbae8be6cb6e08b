"""Start-up, memory and what each feature costs.

To add a row, write a generator that takes the fixtures and yields `Line`s, and list it in
`__main__.ROWS`. `compare` and `overhead` do the usual with-and-without measurement.
"""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .. import contenders, measure
from ..workloads import Workload


def compare(runs: Sequence[Callable[[], float]], rounds: int) -> list[float]:
    """The median of each run over interleaved rounds, in alternating order."""
    values: list[list[float]] = [[] for _ in runs]
    for turn in range(rounds):
        for index in range(len(runs))[:: -1 if turn % 2 else 1]:
            values[index].append(runs[index]())
    return [statistics.median(series) for series in values]


def overhead(
    workload: Workload, on: dict[str, Any], off: dict[str, Any], rounds: int, seconds: float
) -> list[float]:
    """aioloader's rates under two sets of arguments, over the same number of samples."""
    loaders = [partial(contenders.aioloader, **options) for options in (on, off)]
    pilot = measure.rate(workload, loaders[1], 1000 * workload.longest_epoch, seconds / 2)
    runs = [partial(measure.rate, workload, each, pilot * seconds, 3 * seconds) for each in loaders]
    return compare(runs, rounds)
