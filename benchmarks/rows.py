"""The rows of the table."""

from dataclasses import dataclass, field
from typing import Any

BEST = "the best peer"
DATALOADER = "DataLoader"
CROWDED = "DataLoader with two workers a core"
BARE = "the bare client"
SERIAL = "num_workers=0"
THREADS = "aioloader on threads"
POOL = "bare threads"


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


_EVERYDAY = ("cifar", "windows", "frame", "numpy", "audio", "text", "graphs", "masked")
_FAST = ("fast-500x375", "fast-1600x1200", "fast-cifar")
_PATCHED = {"patched": True, "num_workers": 2}


def _everyday(reference: str, python: str | None = None) -> list[Row]:
    """Each everyday dataset with aioloader's defaults, and under a patched DataLoader."""
    suffix = f"-{python}" if python else ""
    return [
        Row(f"{name}{way}{suffix}", name, (reference,), options, python)
        for name in _EVERYDAY
        for way, options in (("", {}), ("-patched", _PATCHED))
    ]


ROWS = (
    *_everyday(SERIAL),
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
    *_everyday(POOL, "3.14t"),
    Row("python-3.14t", "python", python="3.14t"),
    Row("train-python-3.14t", "train-python", python="3.14t"),
    Row("interpreters-3.14", "python-transform", (THREADS,), {"executor": "interpreter"}, "3.14"),
)

GROUPS = {
    "everyday": [row.name for row in _everyday(SERIAL)],
    "everyday-3.14t": [row.name for row in _everyday(POOL, "3.14t")],
    "fast": list(_FAST),
    "stores": ["async", "blocking", "train-blocking"],
}
"""Names that `--only` takes for several rows."""
