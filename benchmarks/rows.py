"""The rows of the table."""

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
    references: tuple[str, ...] = ()
    """What aioloader's rate is also divided by, besides the best peer's."""
    options: dict[str, Any] = field(default_factory=dict)
    """aioloader's arguments, besides the dataset, batch size, shuffle and transform."""
    python: str | None = None
    """The interpreter that it needs, if not the one that was started."""


ROWS = (
    Row("async", "async", (BARE, DATALOADER)),
    Row("blocking", "blocking", (BARE, DATALOADER)),
    Row("tail", "tail", options={"hedge": True}),
    Row("tail-unhedged", "tail"),
    Row("jpeg", "jpeg", (DATALOADER,)),
    Row("tiny", "tiny", (DATALOADER,)),
    Row("rows", "rows"),
    Row("large", "large", (DATALOADER,)),
    Row("python", "python"),
    Row("train-jpeg", "train-jpeg"),
    Row("train-blocking", "train-blocking"),
    Row("train-python", "train-python", (SERIAL,)),
    Row("python-3.14t", "python", python="3.14t"),
    Row("train-python-3.14t", "train-python", python="3.14t"),
    Row("interpreters-3.14", "python-transform", (THREADS,), {"executor": "interpreter"}, "3.14"),
)
