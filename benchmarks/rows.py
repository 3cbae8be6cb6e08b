"""The rows of the table."""

from dataclasses import dataclass, field
from typing import Any

BEST = "the best peer"
DATALOADER = "DataLoader"
CROWDED = "DataLoader with two workers a core"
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


_EVERYDAY = ("cifar", "windows", "frame", "numpy", "audio", "text", "graphs")
_FAST = ("fast-500x375", "fast-1600x1200", "fast-cifar")

GROUPS = {"everyday": _EVERYDAY, "fast": _FAST}
"""Names that `--only` takes for several rows."""

ROWS = (
    *(Row(name, name, (SERIAL,)) for name in _EVERYDAY),
    *(Row(name, name) for name in _FAST),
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
    Row("windows-3.14t", "windows", (SERIAL,), python="3.14t"),
    Row("numpy-3.14t", "numpy", (SERIAL,), python="3.14t"),
    Row("python-3.14t", "python", python="3.14t"),
    Row("train-python-3.14t", "train-python", python="3.14t"),
    Row("interpreters-3.14", "python-transform", (THREADS,), {"executor": "interpreter"}, "3.14"),
)
