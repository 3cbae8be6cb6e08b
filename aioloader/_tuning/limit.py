"""How many jobs a queue runs at once. The policy reads no clock and takes no lock."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from aioloader._tuning.gil import ONE_CORE

_HEADROOM = 2.0
"""A limit settles where latency is this many times the unloaded latency."""
_TIGHT_HEADROOM = 1.35
_FULL_LOAD = 1.1
"""Over 1, so that a limit still grows while latency holds, if other work fills the cores."""
_BUSY = 0.7
_COMPUTING = 0.75
_SOMETIMES = 0.03
_OVERLOADED = 2.6
_THROTTLED = 0.15
_CHEAP_SECONDS = 50e-6
_HEAVY_SECONDS = 1e-3
_RECHECK_SECONDS = 30.0
_HICCUP_SECONDS = 0.04
_BUNDLE = 4


class Measurement(NamedTuple):
    """What a queue did since its limit was last judged. Times are seconds a sample."""

    seconds: float
    latency: float
    cpu: float
    cores_used: float
    pressed: bool
    """The queue was full while the consumer waited."""
    retried: float = 0.0
    load: float = 0.0
    """The share of its cores that the process used, or 0 if the consumer may have used them."""
    pass_cores: float = 0.0
    """The cores that all the queues of the pass used."""
    computes: float = 0.0
    """The share of its recent jobs that never waited."""


@dataclass(slots=True)
class ConcurrencyLimit:
    """How many jobs a queue runs at once.

    While more jobs add throughput, latency stays at its unloaded value, `base`. Past that point
    they only queue, and latency grows in proportion. So the ratio says how far off the limit is.
    """

    limit: int
    most: int
    opening: int
    """The limit to try first for work that is seen to wait."""
    cores: int | None
    """`None` on an event loop, where jobs are not threads."""
    gil: bool = True
    base: float | None = None
    computing: bool = False
    contended: bool = False
    """Its jobs seem to wait, but for the GIL, so more threads would only make them wait longer."""
    descent: float | None = None
    """While halving the limit in search of `base`, the latency before the last halving."""
    ceiling: float = math.inf
    unchecked: float = math.inf
    overloads: int = 0
    cpu: float = 0.0
    """Smoothed, since an observation's figure is noisy."""
    strains: tuple[float, ...] = ()
    """Load times latency in the last three observations. Growing on each lucky one would add up."""

    @property
    def bundle(self) -> int:
        """How many waiting samples a worker should take at once."""
        crowded = self.base and self.limit >= 2 * self.opening and (self.gil or not self.cores)
        return _BUNDLE if crowded and self.limit * self.cpu > _BUSY * (self.base or 0) else 1

    @property
    def waits(self) -> bool:
        """Whether its jobs have been seen to wait for something other than the CPU or the GIL."""
        return not self.computing and self.limit >= min(self.opening, self.most)

    def fit(self, fresh: "ConcurrencyLimit") -> None:
        """Keep what was learnt, within the bounds that the machine sets now."""
        self.most, self.cores = fresh.most, fresh.cores
        self.limit = min(self.limit, self.most)

    def stall(self, idle: float) -> None:
        """The queue is full and the consumer waits. No job has computed for `idle` seconds."""
        if self.base is None:
            waits = idle > 0 or self.limit >= self.opening
        else:  # work that was seen to compute may only have been kept off the CPU for a moment
            waits = self.computing and idle > _HICCUP_SECONDS + self.base
        if waits and self.limit < 4 * self.opening:
            self._set(min(max(self.opening, 2 * self.limit), 4 * self.opening))
            self.base, self.computing, self.descent = None, False, None

    def observe(self, seen: Measurement) -> None:
        self.unchecked += seen.seconds
        if seen.retried > _THROTTLED:
            self.ceiling = max(2.0, 0.6 * self.limit)
            self._set(self.limit)
            return
        self.ceiling *= 1 + min(seen.seconds, 1.0) / 2
        if self.descent is not None and self.cores and seen.cpu > _COMPUTING * seen.latency:
            self.descent = None  # no thread waits any more, so this latency is the unloaded one
        if self.descent is not None:
            self._descend(seen.latency)
            return
        first = self.base is None
        self.cpu = seen.cpu if first else (self.cpu + seen.cpu) / 2
        self.base = base = max(min(self.base or math.inf, seen.latency), seen.cpu, 1e-9)
        if self.cores is not None and self._fit_threads(seen, base, first):
            return
        inflation = seen.latency / base
        self.strains = (seen.load * max(seen.latency, base), *self.strains[: 0 if first else 2])
        if seen.load > 0.5:
            self.unchecked = 0.0  # the queue is for the CPU, so there is none to look for
        queues_elsewhere = inflation > 1.7 and seen.pressed and seen.cores_used < 0.5
        self.overloads = self.overloads + 1 if inflation > _OVERLOADED else 0
        if self.overloads > 1 or (queues_elsewhere and self.unchecked > _RECHECK_SECONDS):
            self._descend(seen.latency)
        elif seen.cores_used > _BUSY and not self.overloads:
            self._trim(seen, base)
        elif seen.pressed and inflation < 0.9 * _HEADROOM:
            self._grow(4 if inflation < 1.2 else _HEADROOM / inflation, seen, base)

    def _trim(self, seen: Measurement, base: float) -> None:
        """Near the CPU's limit, each job too many slows the others down."""
        inflation = max(seen.latency / base, 1)
        factor = _TIGHT_HEADROOM / inflation
        if factor < 0.85:
            self._set(max(self.limit * math.sqrt(factor), min(self.limit, self.cores or 1)))
        elif factor > 1 and seen.pressed:
            self._grow(_HEADROOM if inflation < 1.2 else factor, seen, base)

    def _grow(self, factor: float, seen: Measurement, base: float) -> None:
        """Grow, but not far past the limit that would keep the usable cores busy."""
        if self.cores is None:
            cores = 1.3
            if seen.load:  # a native client does most of its work on threads of its own
                factor = min(factor, _FULL_LOAD * base / max(self.strains))
        elif self.gil and seen.cores_used < ONE_CORE:
            cores = 1.3 * max(1, seen.cores_used)
        else:
            cores = 1.4 * self.cores
        self._set(max(self.limit, min(self.limit * factor, cores * base / max(self.cpu, 1e-9))))

    def _fit_threads(self, seen: Measurement, base: float, first: bool) -> bool:
        """Apply what only holds for threads. Return True if that settles the limit."""
        assert self.cores is not None
        self.computing = seen.cpu > _COMPUTING * base
        idle = seen.cores_used < 0.4 and seen.latency > _CHEAP_SECONDS
        light = self.gil and _CHEAP_SECONDS <= seen.cpu < _HEAVY_SECONDS
        self.contended = light and seen.pass_cores > _BUSY and seen.computes > _SOMETIMES
        if self.contended and not (self.computing and self.limit == 1):
            self.computing = True
            self._set(min(self.limit, self.cores))
        elif seen.pressed and idle and self.limit < self.opening:
            self.base, self.computing = seen.latency, False
            self._set(self.opening)
        elif self.gil and seen.cpu < _CHEAP_SECONDS and seen.latency < 4 * seen.cpu:
            self.computing = True
            self._set(1)  # a second thread would spend more on passing the GIL than it saves
        elif self.computing and (self.limit >= self.cores or self.limit == 1):
            self._set(min(self.cores, 4 * self.limit))
        elif self._may_be_computing(seen) and (first or self.unchecked > _RECHECK_SECONDS):
            self._descend(seen.latency)
        else:
            return False
        return True

    def _may_be_computing(self, seen: Measurement) -> bool:
        """With many threads, waiting for a core or the GIL looks the same as waiting for I/O."""
        crowded = self.cores is not None and self.limit > 2 * self.cores
        return crowded and seen.cpu > _HEAVY_SECONDS and seen.cores_used > 0.8

    def _descend(self, latency: float) -> None:
        """Halve the limit for as long as latency falls with it, which costs no throughput."""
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
