"""The cost of giving each sample its own random generators."""

from collections.abc import Iterator

from ..datasets import Virtual
from ..fixtures import Fixtures
from ..workloads import WORKLOADS, Workload
from . import Line, overhead

_ON, _OFF = {"isolate_rng": True}, {"isolate_rng": False}


class Pairs(Virtual):
    def __getitem__(self, index: int) -> tuple[int, int]:
        return index, index


def jpeg(fixtures: Fixtures) -> Iterator[Line]:
    on, off = overhead(WORKLOADS["jpeg"](fixtures), _ON, _OFF, rounds=9, seconds=2.5)
    yield Line(
        "`isolate_rng=True` against `False`, jpeg",
        f"{on:,.0f}/s and {off:,.0f}/s, a cost of {1 - on / off:.1%}",
        "at most 3%",
        on >= 0.97 * off,
    )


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
