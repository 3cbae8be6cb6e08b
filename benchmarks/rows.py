"""The rows of the table, and their targets."""

from dataclasses import dataclass, field
from typing import Any

BEST = "the best peer"
DATALOADER = "DataLoader"
BARE = "the bare client"
SERIAL = "num_workers=0"
THREADS = "aioloader on threads"


@dataclass(frozen=True)
class Row:
    name: str
    workload: str
    targets: dict[str, float] = field(default_factory=dict)
    """The least that aioloader's rate may be, as a multiple of each of these."""
    options: dict[str, Any] = field(default_factory=dict)
    """aioloader's arguments, besides the dataset, batch size, shuffle and transform."""
    python: str | None = None
    """The interpreter that it needs, if not the one that was started."""


ROWS = (
    Row("async", "async", {BEST: 1.05, BARE: 0.9, DATALOADER: 3}),
    Row("blocking", "blocking", {BEST: 1.1, DATALOADER: 3}),
    Row("tail", "tail", {BEST: 3}, {"hedge": True}),
    Row("tail-unhedged", "tail"),
    Row("jpeg", "jpeg", {BEST: 1, DATALOADER: 1.2}),
    Row("tiny", "tiny", {BEST: 5, DATALOADER: 1}),
    Row("rows", "rows", {BEST: 1.5}),
    Row("large", "large", {BEST: 2.5, DATALOADER: 1}),
    Row("python", "python"),
    Row("train-jpeg", "train-jpeg", {BEST: 1}),
    Row("train-blocking", "train-blocking", {BEST: 1.1}),
    Row("train-python", "train-python", {SERIAL: 0.95}),
    Row("python-3.14t", "python", {BEST: 1}, python="3.14t"),
    Row("train-python-3.14t", "train-python", {BEST: 1}, python="3.14t"),
    Row(
        "interpreters-3.14", "python-transform", {THREADS: 1.6}, {"executor": "interpreter"}, "3.14"
    ),
)
