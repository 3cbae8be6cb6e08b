"""`Pack(split=False)` on log-normal lengths, against Grain's first-fit packing and a bare loop."""

import bisect
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from aioloader import AioLoader, Pack

from ..fixtures import Fixtures
from ..isolate import in_child
from ..lines import Line
from ..stages import fastest, versus

LENGTH, BATCH_SIZE, COUNT = 4096, 4, 8000
MEDIAN, SIGMA = 400, 1.0
PAD = {"input_ids": 0, "labels": -100}
_WINDOW = 1024

Examples = list[dict[str, np.ndarray]]
Packer = Callable[[Examples], Iterator[Any]]
"""Yields batches of blocks."""


def whole_examples(fixtures: Fixtures) -> Iterator[Line]:
    import grain  # noqa: F401  (Children then need not import it while they are timed.)

    examples = _examples()
    peers = {f"{bins} bins": partial(_grain, bins=bins) for bins in (8, 32, 128)}
    fills = {name: in_child(partial(_fill, examples, peer)) for name, peer in peers.items()}
    yield Line(
        f"Share of tokens that are not padding: `Pack({LENGTH}, split=False)`, and Grain's "
        f"first-fit; {COUNT:,} log-normal lengths, median {MEDIAN}, sigma {SIGMA:g}",
        f"{in_child(partial(_fill, examples, _aioloader)):.2%}, and "
        + ", ".join(f"{fill:.2%} with {name}" for name, fill in fills.items()),
    )
    rates = {name: partial(_rate, examples, peer) for name, peer in peers.items()}
    best, ours = fastest(rates), partial(_rate, examples, _aioloader)
    yield Line(f"`Pack` and Grain at its fastest ({best})", versus(ours, rates[best], "examples"))


def against_bare_loop(fixtures: Fixtures) -> Iterator[Line]:
    ours, bare = (partial(_rate, _examples(), side) for side in (_aioloader, _bare))
    yield Line("`Pack` and a bare loop", versus(ours, bare, "examples"))


def _examples() -> Examples:
    dice = np.random.default_rng(0)
    lengths = dice.lognormal(math.log(MEDIAN), SIGMA, COUNT).round().clip(1, LENGTH).astype(int)
    tokens = np.split(dice.integers(1, 50_000, lengths.sum()), lengths.cumsum()[:-1])
    return [{"input_ids": ids, "labels": ids} for ids in tokens]


def _fill(examples: Examples, packer: Packer) -> float:
    blocks = np.concatenate([batch["input_ids"] for batch in packer(examples)])
    if np.count_nonzero(blocks) != sum(len(example["input_ids"]) for example in examples):
        raise AssertionError("the blocks do not hold the examples' tokens")
    return np.count_nonzero(blocks) / blocks.size


def _rate(examples: Examples, packer: Packer) -> float:
    """A short pass comes first, so that nothing is set up for the first time in the timed one."""
    for _ in packer(examples[:100]):
        pass
    start = time.perf_counter()
    for _ in packer(examples):
        pass
    return len(examples) / (time.perf_counter() - start)


def _aioloader(examples: Examples) -> Iterator[Any]:
    return iter(AioLoader(examples, BATCH_SIZE, transform=[Pack(LENGTH, split=False, pad=PAD)]))


def _grain(examples: Examples, bins: int) -> Iterator[Any]:
    import grain

    # Grain's manual says to switch its reading threads off for data that is in memory.
    source = grain.MapDataset.source(examples).to_iter_dataset(grain.ReadOptions(0, 0))
    blocks = grain.experimental.FirstFitPackIterDataset(
        source,
        length_struct=dict.fromkeys(PAD, LENGTH),
        num_packing_bins=bins,
        shuffle_bins=False,
        padding_struct=PAD,
    )
    return iter(blocks.batch(BATCH_SIZE))


def _bare(examples: Examples) -> Iterator[Any]:
    """The same choice of examples and the same arrays, with no checks and no checkpoint."""
    waiting: dict[int, int] = {}
    by_length: list[tuple[int, int]] = []
    arrivals, positions = enumerate(examples), np.arange(LENGTH)
    while True:
        batch = {name: np.full((BATCH_SIZE, LENGTH), fill) for name, fill in PAD.items()}
        batch["position_ids"] = np.zeros((BATCH_SIZE, LENGTH), np.int64)
        for row in range(BATCH_SIZE):
            while len(waiting) < _WINDOW and (arrival := next(arrivals, None)):
                waiting[arrival[0]] = len(arrival[1]["input_ids"])
                bisect.insort(by_length, (waiting[arrival[0]], -arrival[0]))
            if not waiting:
                yield batch
                return
            oldest, used = next(iter(waiting)), 0
            place = bisect.bisect_left(by_length, (waiting[oldest], -oldest))
            while place >= 0:
                length, negated = by_length.pop(place)
                del waiting[-negated]
                for name in PAD:
                    batch[name][row, used : used + length] = examples[-negated][name]
                batch["labels"][row, used] = PAD["labels"]
                batch["position_ids"][row, used : used + length] = positions[:length]
                used += length
                place = bisect.bisect_right(by_length, (LENGTH - used, 0)) - 1
        yield batch
