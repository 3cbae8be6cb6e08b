"""The snapshot that `loader.stats()` returns."""

import reprlib
import sys
from dataclasses import dataclass, field
from typing import Any, Self

from aioloader._stats.meters import Failure, Meter, Meters, percentile

_KEEPING_UP = 0.1
_FAILURES_SHOWN = 3
_LONGEST_NAME = 4096
_KEEPS_UP = "The loader keeps up with the training step, so there is nothing to change here."


def gil_enabled() -> bool:
    return sys.version_info < (3, 13) or bool(sys._is_gil_enabled())  # type: ignore[attr-defined,unused-ignore]


def verdict(waited: float, gil_bound: bool, loads: dict[str, float]) -> str:
    """Name what limits the rate, from the consumer's share of waiting and each stage's load."""
    if waited < _KEEPING_UP:
        return "consumer"
    return "gil" if gil_bound else max(loads, key=loads.__getitem__)


@dataclass(frozen=True, slots=True)
class StageStats:
    """Percentiles are seconds a sample, or for collate a batch, over the most recent work."""

    count: int
    p50: float
    p95: float
    p99: float
    concurrency: float
    """How many ran at once, on average."""
    limit: int

    @classmethod
    def of(cls, meter: Meter, seconds: float) -> Self:
        ordered = sorted(meter.recent)
        p50, p95, p99 = (percentile(ordered, share) for share in (0.5, 0.95, 0.99))
        return cls(meter.count, p50, p95, p99, meter.busy / seconds, meter.limit)


@dataclass(frozen=True, slots=True)
class SourceStats:
    """What one part of a `Mix` has delivered on this rank since the pass began."""

    samples: int
    size: float
    """The sum of the mix's `size` over those samples. Without `size=`, each counts 1."""
    rounds: int
    """The number of rounds that it has begun. Above 1, its samples are repeating."""


@dataclass(frozen=True, slots=True)
class Stats:
    """The current or latest pass."""

    samples: int
    batches: int
    seconds: float
    rate: float
    """Samples a second."""
    waited: float
    """The share of time that the consumer waited, after the first batch."""
    fetch: StageStats
    transform: StageStats
    """Of several stages, the one that needs the most time."""
    collate: StageStats
    buffered_batches: int
    buffered_bytes: int
    peak_buffered_bytes: int
    max_buffer_bytes: int
    retries: int
    hedges: int
    abandoned_threads: int
    failures: tuple[Failure, ...]
    slowest: tuple[tuple[Any, float], ...]
    """Pairs of index and seconds, slowest first."""
    gil_enabled: bool
    bottleneck: str
    """`"consumer"`, `"gil"`, or the name of a stage."""
    advice: str
    stages: dict[str, StageStats] = field(default_factory=dict, hash=False)
    """Every stage by name, in the order in which they run."""
    sources: dict[str | int, SourceStats] = field(default_factory=dict, hash=False)
    """The parts of a `Mix`, by name or number."""

    @classmethod
    def of(cls, meters: Meters, now: float) -> Self:
        seconds = max((meters.ended or now) - meters.began, 1e-9)
        start_up = meters.first_wait if meters.batches > 1 else 0.0
        waited = min(1.0, (meters.waited - start_up) / max(seconds - start_up, 1e-9))
        stages = {name: StageStats.of(meter, seconds) for name, meter in meters.stages.items()}
        loads = {name: meter.load for name, meter in meters.stages.items()}
        between = [name for name in stages if name not in ("fetch", "collate")]
        busiest = max(between, key=loads.__getitem__, default=None)
        fetch, collate = stages["fetch"], stages["collate"]
        transform = stages[busiest] if busiest else StageStats.of(Meter(), seconds)
        bottleneck = verdict(waited, meters.gil_bound, loads)
        tail = bottleneck == "fetch" and fetch.p99 > max(10 * fetch.p50, 0.01) and not meters.hedges
        advice = {name: info.advice for name, info in meters.advice.stages.items()}
        advice |= {"consumer": _KEEPS_UP, "gil": meters.advice.gil}
        slowest = sorted(meters.slowest, key=lambda slow: slow[:2], reverse=True)
        return cls(
            samples=meters.samples,
            batches=meters.batches,
            seconds=seconds,
            rate=meters.samples / seconds,
            waited=waited,
            fetch=fetch,
            transform=transform,
            collate=collate,
            buffered_batches=meters.buffered_batches,
            buffered_bytes=meters.buffered_bytes,
            peak_buffered_bytes=meters.peak_bytes,
            max_buffer_bytes=meters.buffer_limit,
            retries=meters.retries + meters.store_retries(),
            hedges=meters.hedges,
            abandoned_threads=meters.abandoned,
            failures=tuple(meters.failures.copy()),
            slowest=tuple((index, took) for took, _, index in slowest),
            gil_enabled=gil_enabled(),
            bottleneck=bottleneck,
            advice=(tail and meters.advice.tail) or advice[bottleneck],
            stages=stages,
        )

    def __str__(self) -> str:
        width = max(10, *(len(name) + 1 for name in self.stages), 0)
        lines = [
            f"{self.samples:,} samples in {self.batches:,} batches, {_time(self.seconds)}: "
            f"{self.rate:,.0f} samples/s; the consumer waited {self.waited:.0%} of the time",
            f"{'stage':<{width}}{'count':>10}{'p50':>10}{'p95':>10}{'p99':>10}   at once",
        ]
        for name, stage in self.stages.items():
            if stage.count:
                times = "".join(f"{_time(p):>10}" for p in (stage.p50, stage.p95, stage.p99))
                lines.append(
                    f"{name:<{width}}{stage.count:>10,}{times}"
                    f"   {stage.concurrency:.1f} of {stage.limit}"
                )
        total = sum(source.size for source in self.sources.values()) or 1
        lines += [
            f"source      {label!r}: {source.samples:,} samples, {source.size / total:.1%} of the "
            f"mix, in round {source.rounds}"
            for label, source in self.sources.items()
        ]
        slowest = ", ".join(f"{_named(index)} ({_time(took)})" for index, took in self.slowest)
        lines += [
            f"buffer      {self.buffered_batches} batches, {_size(self.buffered_bytes)}; "
            f"peak {_size(self.peak_buffered_bytes)} of {_size(self.max_buffer_bytes)}",
            f"faults      {self.retries} retries, {self.hedges} hedges, "
            f"{len(self.failures)} failures, {self.abandoned_threads} threads abandoned",
            *(
                f"            index {_named(f.index)}: {f.error!r:.60}"
                for f in self.failures[:_FAILURES_SHOWN]
            ),
            f"slowest     {slowest or 'none'}",
            f"GIL         {'on' if self.gil_enabled else 'off'}",
            f"bottleneck  {self.bottleneck}",
            self.advice,
        ]
        return "\n".join(lines)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def _named(index: Any) -> str:
    """A long list of indices is shortened. The name of a record or a key is shown whole."""
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = _LONGEST_NAME
    return shortener.repr(index)


def _time(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"


def _size(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"
