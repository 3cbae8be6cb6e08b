"""Further attempts at a job: a retry after it has failed, or a hedge while it is slow.

The scheduler's lock guards them.
"""

import heapq
import itertools
import math

from aioloader._engine.work import Job
from aioloader._tuning.policies import backoff
from aioloader._util.seeds import derive


class Retries:
    """The jobs that wait out their back-off."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Job]] = []
        self._order = itertools.count()

    def __len__(self) -> int:
        return len(self._heap)

    @property
    def due(self) -> float:
        """When the next one may start."""
        return self._heap[0][0] if self._heap else math.inf

    def add(self, job: Job, now: float) -> None:
        jitter = derive(job.block.number, int(now * 1e9)) / 2**63
        heapq.heappush(self._heap, (now + backoff(job.attempt, jitter), next(self._order), job))
        if job.queue.tally is not None:
            job.queue.tally.add_retry()

    def release(self, now: float) -> None:
        """Queue those that have come due."""
        while self.due <= now:
            job = heapq.heappop(self._heap)[2]
            job.queue.put(job, urgent=True)

    def clear(self) -> None:
        self._heap.clear()


class Hedges:
    """Pairs each hedged job with its copy. The first of the two to succeed counts."""

    def __init__(self) -> None:
        self.twins: dict[Job, Job] = {}
        """Each pair is entered both ways."""

    def add(self, job: Job) -> Job:
        """Queue a copy of `job`, which has no twin, and return it."""
        copy = job.again(job.slots, job.attempt)
        self.twins.update({job: copy, copy: job})
        job.queue.count_hedged(1)
        job.queue.put(copy, urgent=True)
        return copy

    def separate(self, job: Job) -> Job | None:
        """End the pair that `job` is in, if any, and return its twin."""
        if (twin := self.twins.pop(job, None)) is not None:
            del self.twins[twin]
            job.queue.count_hedged(-1)
        return twin

    def clear(self) -> None:
        self.twins.clear()
