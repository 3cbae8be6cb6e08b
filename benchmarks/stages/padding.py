"""The share of padding in batches made by `Budget`, and in batches of a fixed size."""

import math
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from aioloader import AioLoader, Budget

from ..fixtures import Fixtures
from ..isolate import in_child
from ..lines import Line
from . import ROUNDS

LIMIT, COUNT = 4096, 20_000
MEDIAN, SIGMAS = 128, (0.5, 1.0)


def padding(fixtures: Fixtures) -> Iterator[Line]:
    for sigma in SIGMAS:
        rounds = [in_child(partial(_shares, sigma, seed)) for seed in range(ROUNDS)]
        budgeted, fixed, size = map(statistics.median, zip(*rounds, strict=True))
        yield Line(
            f"Padding with `Budget({LIMIT})` and with `batch_size={size:.0f}`; log-normal lengths, "
            f"median {MEDIAN}, sigma {sigma:g}",
            f"{budgeted:.1%} and {fixed:.1%}",
        )


def _shares(sigma: float, seed: int) -> tuple[float, float, int]:
    """Both shares, and the fixed size: the one that takes as many steps as the budget does."""
    lengths = np.random.default_rng(seed).lognormal(math.log(MEDIAN), sigma, COUNT)
    samples = [range(length) for length in lengths.round().clip(1, LIMIT).astype(int)]
    tokens = sum(map(len, samples))

    def padded_sizes(**options: Any) -> list[int]:
        batches = list(AioLoader(samples, shuffle=True, seed=seed, collate_fn=_lengths, **options))
        if sum(map(sum, batches)) != tokens:
            raise AssertionError("the batches do not hold the dataset's tokens")
        return [len(batch) * max(batch) for batch in batches]

    budgeted = padded_sizes(budget=Budget(LIMIT))
    if max(budgeted) > LIMIT:
        raise AssertionError(f"a batch of {max(budgeted)} tokens")
    size = round(COUNT / len(budgeted))
    return 1 - tokens / sum(budgeted), 1 - tokens / sum(padded_sizes(batch_size=size)), size


def _lengths(samples: list[range]) -> list[int]:
    return [len(sample) for sample in samples]
