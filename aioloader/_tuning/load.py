"""What has been measured of one queue's jobs."""

import copy
import math
from dataclasses import dataclass, field, replace
from typing import Self

from aioloader._tuning.gil import GilWatch
from aioloader._tuning.limit import ConcurrencyLimit
from aioloader._tuning.pacer import Pacer
from aioloader._tuning.width import WidthSearch
from aioloader._workers.precautions import Precautions


@dataclass(slots=True)
class Learnt:
    """What a queue hands on to the same queue of the next pass."""

    limit: ConcurrencyLimit | None
    """`None` where the user has fixed it."""
    pacer: Pacer | None = None
    gil: GilWatch = field(default_factory=GilWatch)
    cost: float | None = None
    """Seconds a sample."""
    cpu: float = 0.0
    """Seconds a sample, in the latest job."""
    quickest: float = math.inf
    """The least that a sample has taken, which includes no waiting for the GIL."""
    computes: float = 0.0
    """The share of recent jobs that spent their time on the CPU."""
    search: WidthSearch | None = None
    precautions: Precautions | None = None
    """These two are for the pass as a whole."""

    def note_job(self, cost: float, cpu: float, computed: bool) -> float:
        self.computes += (computed - self.computes) / 32
        self.cpu, self.quickest = cpu, min(self.quickest, cost)
        self.cost = (cost + (self.cost or cost)) / 2
        return self.cost

    def handed_on(self, fresh: Self) -> Self:
        """A copy, since the pass that learnt this may still be running. The rate is shared."""
        limit = copy.copy(self.limit)
        if limit is not None and fresh.limit is not None:
            limit.fit(fresh.limit)
        return replace(self, limit=limit, gil=copy.copy(self.gil), search=copy.copy(self.search))


@dataclass(slots=True)
class Tally:
    """A queue's work since its limit was last judged."""

    since: float
    waited: float
    """How long the consumer had waited in all, at that time."""
    changed: float
    """When the limit was last changed."""
    busy: float = 0.0
    cpu: float = 0.0
    process_cpu: float = 0.0
    collating: float = 0.0
    samples: int = 0
    retried: int = 0
    jobs: list[tuple[float, int]] = field(default_factory=list)
    """Seconds and samples of jobs that began under the present limit."""

    def add(self, began: float, seconds: float, cpu: float, samples: int) -> None:
        """`samples` is 0 for a job that failed."""
        self.busy += seconds
        self.cpu += cpu
        if samples:
            self.samples += samples
            if began >= self.changed:
                self.jobs.append((seconds, samples))

    def add_collate(self, seconds: float, cpu: float) -> None:
        self.busy += seconds
        self.cpu += cpu
        self.collating += seconds

    def add_retry(self) -> None:
        self.retried += 1

    def add_process_cpu(self, seconds: float) -> None:
        self.process_cpu += seconds
