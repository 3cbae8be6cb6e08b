"""Running totals for one pass. The engine writes them under its lock."""

import heapq
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_FAILURES_KEPT = 10_000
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


class StageInfo(NamedTuple):
    """What the report needs to know of a stage."""

    advice: str
    """What would make it faster, in settings that its loader accepts."""
    rate: float | None = None


class Advice(NamedTuple):
    stages: Mapping[str, StageInfo]
    """By name, in the order in which they run."""
    tail: str = ""
    gil: str = ""


@dataclass(slots=True)
class Meter:
    rate: float | None = None
    count: int = 0
    busy: float = 0.0
    load: float = 0.0
    """Busy time divided by how many could have run at once: the time that the stage needs."""
    limit: int = 0
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=1024))

    def record(self, count: int, seconds: float, limit: int) -> None:
        self.count += count
        self.busy += seconds
        self.load += max(seconds / limit, count / self.rate) if self.rate else seconds / limit
        self.limit = limit
        if count:
            self.recent.append(seconds / count)


class Meters:
    def __init__(
        self,
        began: float,
        buffer_limit: int,
        advice: Advice,
        spans: list[Span] | None,
        store_retries: Callable[[], int] = int,
    ) -> None:
        """`store_retries` counts the requests that the dataset has repeated during this pass."""
        self.store_retries = store_retries
        self.began, self.buffer_limit, self.advice, self.spans = began, buffer_limit, advice, spans
        self.ended: float | None = None
        self.stages = {name: Meter(info.rate) for name, info in advice.stages.items()}
        self.samples = self.batches = self.retries = self.hedges = self.abandoned = 0
        self.waited = self.first_wait = 0.0
        self.buffered_bytes = self.buffered_batches = self.peak_bytes = 0
        self.gil_bound = False
        self.failures: deque[Failure] = deque(maxlen=_FAILURES_KEPT)
        self.slowest: list[tuple[float, int, Any]] = []
        self.slow_from = 1e-4
        """The time that a sample must take to be among `slowest`."""

    def note_job(
        self, names: Sequence[str], shares: Sequence[float], count: int, seconds: float, limit: int
    ) -> None:
        """`shares` has the seconds of each stage, for a job that ran several."""
        if not shares:
            self.stages[names[0]].record(count, seconds, limit)
        for name, share in zip(names, shares, strict=False):
            self.stages[name].record(count, share, limit)

    def note_span(
        self,
        names: Sequence[str],
        shares: Sequence[float],
        track: str,
        began: float,
        ended: float,
        indices: list[Any],
    ) -> None:
        """Stages that took turns in one job are shown one after the other."""
        if (spans := self.spans) is not None:
            for name, share in zip(names, shares or [ended - began], strict=False):
                spans.append(Span(name, track, began, began := began + share, indices))

    def note_wait(self, began: float, ended: float) -> None:
        self.waited += ended - began
        if self.spans is not None:
            self.spans.append(Span("wait", "consumer", began, ended, []))

    def note_ready(self, size: float) -> None:
        self.buffered_batches += 1
        self.buffered_bytes += int(size)
        self.peak_bytes = max(self.peak_bytes, self.buffered_bytes)

    def note_taken(self, size: float) -> None:
        self.buffered_batches -= 1
        self.buffered_bytes -= int(size)

    def empty_buffer(self) -> None:
        self.buffered_bytes = self.buffered_batches = 0

    def note_batch(self, samples: int) -> None:
        if not self.batches:
            self.first_wait = self.waited
        self.batches += 1
        self.samples += samples

    def note_retry(self) -> None:
        self.retries += 1

    def note_hedge(self) -> None:
        self.hedges += 1

    def note_abandoned(self) -> None:
        self.abandoned += 1

    def note_failure(self, failure: Failure) -> None:
        self.failures.append(failure)

    def note_gil_bound(self, bound: bool) -> None:
        self.gil_bound = bound

    def record_into(self, spans: list[Span] | None) -> None:
        self.spans = spans

    def end(self, now: float) -> None:
        self.ended = self.ended or now
        self.retries += self.store_retries()
        self.store_retries = int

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
