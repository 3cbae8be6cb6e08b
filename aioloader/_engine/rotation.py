"""A queue that gives batch k to worker k mod N, as DataLoader does. The scheduler's lock guards it.

N fixes who makes each batch. How many of them run at once is the queue's limit, as for any other.
"""

from aioloader._engine.admission import Candidate
from aioloader._engine.queue import StageQueue
from aioloader._engine.work import Block, Job
from aioloader._workers.demands import Demands


class RotatingQueue(StageQueue):
    """Its `full_limit` is N."""

    _working: frozenset[int] = frozenset()
    """The workers that have a job under way."""

    def worker_for(self, block: Block) -> int:
        return block.number % self.full_limit if block.reader is None else block.reader

    def _demands(self) -> Demands:
        """Each worker already has its own batches, and has them in order."""
        return super()._demands()._replace(one_worker=False, in_order=False)

    def _startable(self) -> dict[int, Job]:
        """By worker, the earliest jobs that there is room for."""
        found: dict[int, Job] = {}
        room = self.limit - self.running
        self.jobs[:] = sorted(entry for entry in self.jobs if not entry[2].block.ready)
        for *_, job in self.jobs:
            if len(found) >= room:
                break
            if (worker := self.worker_for(job.block)) not in self._working:
                found.setdefault(worker, job)
        return found

    def peek(self, worker: Candidate | None = None) -> Job | None:
        startable = self._startable()
        if worker is None or worker.id is None:
            return next(iter(startable.values()), None)
        return startable.get(worker.id)

    def admits(self, worker: Candidate | None) -> bool:
        return super().admits(worker) and (worker is None or self.peek(worker) is not None)

    def _take_chunk(self, job: Job, worker: Candidate) -> Job:
        self.withdraw(job)
        self._working |= {self.worker_for(job.block)}
        return job

    def lend(self, job: Job) -> Job:
        self._working |= {self.worker_for(job.block)}
        return super().lend(job)

    def _end(self, job: Job) -> None:
        super()._end(job)
        self._working -= {self.worker_for(job.block)}
