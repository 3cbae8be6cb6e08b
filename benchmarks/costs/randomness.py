"""The cost of giving each sample its own random generators."""

import math
import multiprocessing
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from aioloader import AioLoader

from ..fixtures import Fixtures
from ..isolate import in_child
from ..lines import Line
from ..workloads import WORKLOADS, Workload

_ON, _OFF = {"isolate_rng": True}, {"isolate_rng": False}
_PAIRS, _SITTINGS, _EPOCH = 42, 2, 128


def jpeg(fixtures: Fixtures) -> Iterator[Line]:
    """A machine's speed drifts by more than the cost, so short epochs are compared in pairs."""
    sitting = partial(_paired_costs, WORKLOADS["jpeg"](fixtures))
    costs = sorted(cost for _ in range(_SITTINGS) for cost in in_child(sitting, timeout=300))
    cost, margin = statistics.median(costs), round(0.98 * math.sqrt(_PAIRS))
    low, high = costs[_PAIRS // 2 - margin], costs[_PAIRS // 2 + margin]
    yield Line(
        f"`isolate_rng=True` against `False`, jpeg; median of {_PAIRS} pairs of {_EPOCH} samples",
        f"{cost:.1%} (95% interval {low:.1%} to {high:.1%})",
    )


def _paired_costs(workload: Workload) -> list[float]:
    on, off = (_timer(workload, options) for options in (_ON, _OFF))
    costs = []
    for turn in range(_PAIRS // _SITTINGS + 1):
        seconds = {timer: timer() for timer in (on, off)[:: -1 if turn % 2 else 1]}
        costs.append(1 - seconds[off] / seconds[on])
    return costs[1:]  # the first pair warms up


def _timer(workload: Workload, options: dict[str, bool]) -> Callable[[], float]:
    """Times epochs in a process of their own, which the other loader's patches do not slow."""
    ours, theirs = multiprocessing.Pipe()

    def serve() -> None:
        loader = AioLoader(workload.dataset(_EPOCH), workload.batch_size, True, **options)
        while theirs.recv():
            start = time.perf_counter()
            deque(loader, maxlen=0)
            theirs.send(time.perf_counter() - start)

    def timer() -> float:
        ours.send(True)
        return ours.recv()

    multiprocessing.get_context("fork").Process(target=serve).start()
    return timer
