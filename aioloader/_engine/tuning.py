"""Policies that turn measurements into settings. They read no clock and take no lock."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from aioloader._stats.meters import percentile

_HEADROOM = 2.0
"""A width settles where latency is this many times the unloaded latency."""
_TIGHT_HEADROOM = 1.35
_FULL_LOAD = 1.1
"""Over 1, so that a width still grows while latency holds, if other work fills the cores."""
_BUSY = 0.7
_COMPUTING = 0.75
_ONE_CORE = 1.35
"""Threads that take turns with the GIL use up to this many cores, system calls included."""
_OVERLOADED = 2.6
_THROTTLED = 0.15
_CHEAP_SECONDS = 50e-6
_HEAVY_SECONDS = 1e-3
_RECHECK_SECONDS = 30.0
_HICCUP_SECONDS = 0.04
_LARGEST_CHUNK = 256
_BUNDLE = 6


class Tick(NamedTuple):
    """What the process did while the governor slept."""

    now: float
    seconds: float
    delay: float
    """How late the governor woke."""
    cores_used: float
    sleeps: int
    """How often the governor gave up its core, or 0 if that is not known."""

    @property
    def gil_delay(self) -> float:
        """Waiting for the GIL is a second sleep. Waiting for a core on a busy machine is not."""
        return 0.0 if self.sleeps == 1 else self.delay

    @property
    def computes(self) -> bool:
        """Threads that use a whole core may be computing, and more would only queue."""
        return self.cores_used >= 0.85

    @property
    def quiet(self) -> bool:
        """After a late wake, low CPU use may only mean that the process was not scheduled."""
        return self.cores_used < 0.4 and self.delay < self.seconds / 2


class Window(NamedTuple):
    """What a lane did since its width was last judged. Times are seconds a sample."""

    seconds: float
    latency: float
    cpu: float
    cores_used: float
    pressed: bool
    """The lane was full while the consumer waited."""
    retried: float = 0.0
    load: float = 0.0
    """The share of its cores that the process used, or 0 if the consumer may have used them."""


@dataclass(slots=True)
class Width:
    """How many jobs a lane runs at once.

    While more jobs add throughput, latency stays at its unloaded value, `base`. Past that point
    they only queue, and latency grows in proportion. So the ratio says how far off the width is.
    """

    limit: int
    most: int
    opening: int
    """The width to try first for work that is seen to wait."""
    cores: int | None
    """`None` on an event loop, where jobs are not threads."""
    gil: bool = True
    base: float | None = None
    computing: bool = False
    descent: float | None = None
    """While halving the width in search of `base`, the latency before the last halving."""
    ceiling: float = math.inf
    unchecked: float = math.inf
    overloads: int = 0
    cpu: float = 0.0
    """Smoothed, since a window's figure is noisy."""
    strains: tuple[float, ...] = ()
    """Load times latency in the last three windows. Growing on each lucky one would add up."""

    @property
    def bundle(self) -> int:
        """How many waiting samples a thread should take at once."""
        crowded = self.cores and self.base and self.limit >= 2 * self.opening and self.gil
        return _BUNDLE if crowded and self.limit * self.cpu > _BUSY * (self.base or 0) else 1

    def stall(self, idle: float) -> None:
        """The lane is full and the consumer waits. No job has computed for `idle` seconds."""
        if self.base is None:
            waits = idle > 0 or self.limit >= self.opening
        else:  # work that was seen to compute may only have been kept off the CPU for a moment
            waits = self.computing and idle > _HICCUP_SECONDS + self.base
        if waits and self.limit < 4 * self.opening:
            self._set(min(max(self.opening, 2 * self.limit), 4 * self.opening))
            self.base, self.computing, self.descent = None, False, None

    def observe(self, window: Window) -> None:
        self.unchecked += window.seconds
        if window.retried > _THROTTLED:
            self.ceiling = max(2.0, 0.6 * self.limit)
            self._set(self.limit)
            return
        self.ceiling *= 1 + min(window.seconds, 1.0) / 2
        if self.descent is not None and self.cores and window.cpu > _COMPUTING * window.latency:
            self.descent = None  # no thread waits any more, so this latency is the unloaded one
        if self.descent is not None:
            self._descend(window.latency)
            return
        first = self.base is None
        self.cpu = window.cpu if first else (self.cpu + window.cpu) / 2
        self.base = base = max(min(self.base or math.inf, window.latency), window.cpu, 1e-9)
        if self.cores is not None and self._fit_threads(window, base, first):
            return
        inflation = window.latency / base
        self.strains = (window.load * max(window.latency, base), *self.strains[: 0 if first else 2])
        if window.load > 0.5:
            self.unchecked = 0.0  # the queue is for the CPU, so there is none to look for
        queues_elsewhere = inflation > 1.7 and window.pressed and window.cores_used < 0.5
        self.overloads = self.overloads + 1 if inflation > _OVERLOADED else 0
        if self.overloads > 1 or (queues_elsewhere and self.unchecked > _RECHECK_SECONDS):
            self._descend(window.latency)
        elif window.cores_used > _BUSY and not self.overloads:
            self._trim(window, base)
        elif window.pressed and inflation < 0.9 * _HEADROOM:
            self._grow(4 if inflation < 1.2 else _HEADROOM / inflation, window, base)

    def _trim(self, window: Window, base: float) -> None:
        """Near the CPU's limit, each job too many slows the others down."""
        inflation = max(window.latency / base, 1)
        factor = _TIGHT_HEADROOM / inflation
        if factor < 0.85:
            self._set(max(self.limit * math.sqrt(factor), min(self.limit, self.cores or 1)))
        elif factor > 1 and window.pressed:
            self._grow(_HEADROOM if inflation < 1.2 else factor, window, base)

    def _grow(self, factor: float, window: Window, base: float) -> None:
        """Grow, but not far past the width that would keep the usable cores busy."""
        if self.cores is None:
            cores = 1.3
            if window.load:  # a native client does most of its work on threads of its own
                factor = min(factor, _FULL_LOAD * base / max(self.strains))
        elif self.gil and window.cores_used < _ONE_CORE:
            cores = 1.3 * max(1, window.cores_used)
        else:
            cores = 1.4 * self.cores
        self._set(max(self.limit, min(self.limit * factor, cores * base / max(self.cpu, 1e-9))))

    def _fit_threads(self, window: Window, base: float, first: bool) -> bool:
        """Apply what only holds for threads. Return True if that settles the width."""
        assert self.cores is not None
        self.computing = window.cpu > _COMPUTING * base
        idle = window.cores_used < 0.4 and window.latency > _CHEAP_SECONDS
        if window.pressed and idle and self.limit < self.opening:
            self.base, self.computing = window.latency, False
            self._set(self.opening)
        elif self.gil and window.cpu < _CHEAP_SECONDS and window.latency < 4 * window.cpu:
            self.computing = True
            self._set(1)  # a second thread would spend more on passing the GIL than it saves
        elif self.computing and (self.limit >= self.cores or self.limit == 1):
            self._set(min(self.cores, 4 * self.limit))
        elif self._may_be_computing(window) and (first or self.unchecked > _RECHECK_SECONDS):
            self._descend(window.latency)
        else:
            return False
        return True

    def _may_be_computing(self, window: Window) -> bool:
        """With many threads, waiting for a core or the GIL looks the same as waiting for I/O."""
        crowded = self.cores is not None and self.limit > 2 * self.cores
        return crowded and window.cpu > _HEAVY_SECONDS and window.cores_used > 0.8

    def _descend(self, latency: float) -> None:
        """Halve the width for as long as latency falls with it, which costs no throughput."""
        before, self.unchecked, self.overloads = self.descent, 0.0, 0
        as_known = self.base is not None and 0.85 < latency / self.base < 1.25
        if self.limit > 1 and (before is None or (latency < 0.75 * before and not as_known)):
            self.descent = latency
            self._set(self.limit // 2)
        else:
            self.base, self.descent = min(latency, before or latency), None
            self._set(2 * self.limit)

    def _set(self, limit: float) -> None:
        self.limit = max(1, math.ceil(min(limit, self.most, self.ceiling)))


@dataclass(slots=True)
class GilWatch:
    """Decides whether a lane's work holds the GIL, from how late a sleeping thread wakes."""

    bound: bool = False
    evidence: int = 0
    rest_until: float = 0.0
    rest: float = 1.0

    def probe(self, now: float, delay: float, cores_used: float, switch_interval: float) -> None:
        """`delay` was measured while the lane worked and the consumer only waited."""
        held = delay > 0.4 * switch_interval and 0.5 < cores_used < _ONE_CORE
        weight = 3 if delay > 4 * switch_interval else 1  # a starved prober gets few chances
        self.evidence = max(0, min(self.evidence + (weight if held else -1), 6))
        if self.evidence >= 3 and now >= self.rest_until:
            self.bound = True
        elif self.evidence == 0:
            self.bound = False

    def refute(self, now: float) -> None:
        """Run alone, the work turned out to wait for something else most of the time."""
        self.bound, self.evidence = False, 0
        self.rest_until, self.rest = now + self.rest, 2 * self.rest


def step_needs_gil(wall: float, cpu: float) -> bool:
    """A step that only sleeps or waits is not slowed by Python code beside it."""
    return cpu > 1e-3 or cpu > 0.1 * wall


def chunk_size(seconds_a_sample: float, target: float) -> int:
    return max(1, min(int(target / max(seconds_a_sample, 1e-9)), _LARGEST_CHUNK))


def typical_latency(jobs: list[tuple[float, int]]) -> float:
    """Mean seconds a sample over `(seconds, samples)` pairs, less the slowest 3% of jobs."""
    kept = sorted(jobs)[: len(jobs) - math.ceil(0.03 * len(jobs))] or jobs
    return sum(seconds for seconds, _ in kept) / sum(samples for _, samples in kept)


def hedge_after(latencies: Iterable[float]) -> float:
    """The age at which a fetch is unusually slow. Infinite until there is enough to go on."""
    ordered = sorted(latencies)
    if len(ordered) < 20:
        return math.inf
    return max(percentile(ordered, 0.95) * 1.2, percentile(ordered, 0.5) * 2, 0.005)


def may_hedge(hedges: int, fetches: int) -> bool:
    return 20 * (hedges + 1) <= fetches


def backoff(attempt: int, jitter: float) -> float:
    """Seconds before retry number `attempt`, for a `jitter` between 0 and 1."""
    return min(5.0, 0.05 * 2.0 ** min(attempt - 1, 10)) * (0.5 + jitter / 2)
