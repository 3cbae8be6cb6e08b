"""The CPU time that one more plain stage adds to a sample."""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from aioloader import AioLoader

from ..datasets import Virtual
from ..fixtures import Fixtures
from ..lines import Line
from . import pairs

FEW, MANY = 1, 9
COUNT, BATCH_SIZE, ROUNDS = 2**17, 256, 15


def stage_cost(fixtures: Fixtures) -> Iterator[Line]:
    rounds = pairs(partial(_microseconds, FEW), partial(_microseconds, MANY), ROUNDS)
    few, many = map(statistics.median, zip(*rounds, strict=True))
    each = [(b - a) / (MANY - FEW) for a, b in rounds]
    yield Line(
        f"CPU time a sample with {FEW} and with {MANY} identity stages, which draw nothing",
        f"{few:.2f} and {many:.2f} µs; each further stage {statistics.median(each):.2f} µs "
        f"({min(each):.2f} to {max(each):.2f})",
    )


def _identity(sample: Any) -> Any:
    return sample


def _microseconds(stages: int) -> float:
    """On all of the process's threads, in a loader's second epoch."""
    loader = AioLoader(Virtual(COUNT), BATCH_SIZE, transform=[_identity] * stages)
    for _ in range(2):
        start = time.process_time()
        delivered = sum(map(len, loader))
        spent = time.process_time() - start
    if delivered != COUNT:
        raise AssertionError(f"{delivered} samples delivered, not {COUNT}")
    return 1e6 * spent / COUNT
