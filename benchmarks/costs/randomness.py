"""The cost of giving each sample its own random generators."""

import math
import statistics
import time
from collections import deque
from collections.abc import Iterator
from functools import partial

from aioloader import AioLoader

from ..datasets import Virtual
from ..fixtures import Fixtures
from ..isolate import in_child
from ..workloads import WORKLOADS, Workload
from . import Line, overhead

_ON, _OFF = {"isolate_rng": True}, {"isolate_rng": False}
_PAIRS, _EPOCH = 150, 320


class Pairs(Virtual):
    def __getitem__(self, index: int) -> tuple[int, int]:
        return index, index


def jpeg(fixtures: Fixtures) -> Iterator[Line]:
    """A machine's speed drifts by more than the cost, so short epochs are compared in pairs."""
    costs = sorted(in_child(partial(_paired_costs, WORKLOADS["jpeg"](fixtures)), timeout=900))
    cost, margin = statistics.median(costs), round(0.98 * math.sqrt(_PAIRS))
    low, high = costs[_PAIRS // 2 - margin], costs[_PAIRS // 2 + margin]
    yield Line(
        f"`isolate_rng=True` against `False`, jpeg; median of {_PAIRS} pairs of {_EPOCH} samples",
        f"{cost:.1%} (95% interval {low:.1%} to {high:.1%})",
        "at most 3%",
        cost <= 0.03,
    )


def _paired_costs(workload: Workload) -> list[float]:
    dataset = workload.dataset(_EPOCH)
    on, off = (AioLoader(dataset, workload.batch_size, True, **each) for each in (_ON, _OFF))
    costs = []
    for turn in range(_PAIRS):
        seconds = {}
        for loader in (on, off)[:: -1 if turn % 2 else 1]:
            start = time.perf_counter()
            deque(loader, maxlen=0)
            seconds[loader] = time.perf_counter() - start
        costs.append(1 - seconds[off] / seconds[on])
    return costs


def idle(fixtures: Fixtures) -> Iterator[Line]:
    workload = Workload("cheap", Pairs, batch_size=256, longest_epoch=2**18)
    on, off = overhead(workload, _ON, _OFF, rounds=7, seconds=1)
    microseconds = 1e6 / on - 1e6 / off
    yield Line(
        "`isolate_rng=True` against `False`, for each sample that draws nothing",
        f"{microseconds:.2f} µs",
        "under 1 µs",
        microseconds < 1,
    )
