"""Running totals for one pass. The engine writes them under its lock."""

import heapq
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

STAGES = ("fetch", "transform", "collate")
_SLOWEST_KEPT = 5


@dataclass(frozen=True, slots=True)
class Failure:
    """A sample that was dropped or replaced. `error` has no traceback; the log has it."""

    index: Any
    error: BaseException
    stage: str


class Span(NamedTuple):
    name: str
    track: str
    began: float
    ended: float
    indices: list[Any]


@dataclass(slots=True)
class Meter:
    count: int = 0
    busy: float = 0.0
    load: float = 0.0
    """Busy time divided by how many could have run at once: the time that the stage needs."""
    limit: int = 0
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=1024))

    def record(self, count: int, seconds: float, limit: int) -> None:
        self.count += count
        self.busy += seconds
        self.load += seconds / limit
        self.limit = limit
        self.recent.append(seconds / count)

    def record_each(self, latencies: Sequence[float], limit: int) -> None:
        self.record(len(latencies), sum(latencies), limit)
        self.recent.pop()
        self.recent.extend(latencies)


@dataclass(slots=True)
class Meters:
    began: float
    buffer_limit: int
    ended: float | None = None
    stages: dict[str, Meter] = field(default_factory=lambda: {name: Meter() for name in STAGES})
    samples: int = 0
    batches: int = 0
    waited: float = 0.0
    first_wait: float = 0.0
    buffered_bytes: int = 0
    buffered_batches: int = 0
    peak_bytes: int = 0
    retries: int = 0
    hedges: int = 0
    abandoned: int = 0
    gil_bound: bool = False
    failures: list[Failure] = field(default_factory=list)
    slowest: list[tuple[float, int, Any]] = field(default_factory=list)
    slow_from: float = 1e-4
    """The time that a sample must take to be among `slowest`."""
    spans: list[Span] | None = None

    def note_slow(self, seconds: float, position: int, index: Any) -> None:
        for number, (before, known, _) in enumerate(self.slowest):
            if known == position:  # another stage or attempt of the same sample
                self.slowest[number] = (before + seconds, position, index)
                heapq.heapify(self.slowest)
                return
        heapq.heappush(self.slowest, (seconds, position, index))
        if len(self.slowest) > _SLOWEST_KEPT:
            heapq.heappop(self.slowest)
            self.slow_from = self.slowest[0][0]


def percentile(ordered: list[float], share: float) -> float:
    return ordered[max(0, math.ceil(share * len(ordered)) - 1)] if ordered else 0.0
