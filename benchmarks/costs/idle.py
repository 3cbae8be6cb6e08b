"""CPU time that the loader itself takes, on datasets that do nothing, or nothing but draw."""

import random
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from aioloader import AioLoader

from ..datasets import Virtual
from ..fixtures import Fixtures
from ..isolate import child
from ..lines import Line

ROUNDS = 7
BATCH_SIZE, BATCHES, PASSES = 256, 256, 100
FURTHER = 32

_DRAWS = {
    "random.random()": lambda: random.random(),
    "np.random.random()": lambda: np.random.random(),
    "torch.rand(1)": lambda: torch.rand(1),
    "torch.randn(3)": lambda: torch.randn(3),
}


class Case(NamedTuple):
    dataset: Any
    batch_size: int
    passes: int = 1


class Draws(Virtual):
    def __init__(self, length: int, draw: Callable[[], object], count: int) -> None:
        super().__init__(length)
        self.draw, self.count = draw, count

    def __getitem__(self, index: int) -> int:
        for _ in repeat(None, self.count):
            self.draw()
        return index


def engine(fixtures: Fixtures) -> Iterator[Line]:
    cases = [
        Case(Virtual(1), 1, PASSES),
        Case(Virtual(BATCHES), 1, 8),
        Case(Virtual(BATCHES * BATCH_SIZE), BATCH_SIZE, 4),
    ]
    rounds = _microseconds(cases)
    costs = {
        "a sample": lambda lone, short, full: (full - short) / (BATCHES * (BATCH_SIZE - 1)),
        "a batch": lambda lone, short, full: (short - lone) / (BATCHES - 1),
        "a pass": lambda lone, short, full: lone,
    }
    for what, cost in costs.items():
        pairs = [(cost(*ours), cost(*theirs)) for ours, theirs in rounds]
        ours, theirs = map(statistics.median, zip(*pairs, strict=True))
        ratios = [one / other for one, other in pairs]
        yield Line(
            f"CPU time of {what} with nothing to do, aioloader and `DataLoader(num_workers=0)`",
            f"{ours:,.2f} and {theirs:,.2f} µs; ratio {_spread(ratios, '.2f')}",
        )


def draws(fixtures: Fixtures) -> Iterator[Line]:
    for name, draw in _DRAWS.items():
        length = 1024 if name.startswith("torch") else 4096
        passes = {0: 4, 1: 4, 1 + FURTHER: 1}
        cases = [Case(Draws(length, draw, count), BATCH_SIZE, n) for count, n in passes.items()]
        rounds = _microseconds(cases)
        added = [np.subtract(ours, theirs) / length for ours, theirs in rounds]
        first = [one - none for none, one, _ in added]
        further = [(many - one) / FURTHER for _, one, many in added]
        plain = statistics.median((many - one) / FURTHER / length for _, (_, one, many) in rounds)
        yield Line(
            f"µs added to a sample's first `{name}`, and to each further one",
            f"{_spread(first, '.1f')}, and {_spread(further, '.2f')}; "
            f"the plain call takes {plain:.2f}",
        )


def _microseconds(cases: Sequence[Case]) -> list[tuple[list[float], list[float]]]:
    """Each round's CPU time for a pass of each case, under aioloader and under DataLoader.

    DataLoader has a process of its own, where no draw is routed.
    """
    sides = [partial(next, _passes(kind, cases)) for kind in (AioLoader, DataLoader)]
    with child(sides[0], timeout=60) as ours, child(sides[1], timeout=60) as theirs:
        return [(ours(), theirs()) for _ in range(1 + ROUNDS)][1:]


def _passes(kind: type[DataLoader], cases: Sequence[Case]) -> Iterator[list[float]]:
    loaders = [(kind(case.dataset, case.batch_size, shuffle=True), case.passes) for case in cases]
    while True:
        yield [_one_pass(*each) for each in loaders]


def _one_pass(loader: DataLoader, passes: int) -> float:
    start = time.process_time()
    for _ in range(passes):
        deque(loader, maxlen=0)
    return 1e6 * (time.process_time() - start) / passes


def _spread(values: Sequence[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"
