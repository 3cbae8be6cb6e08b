"""A stage's waiting jobs, and the limits on starting them. The scheduler's lock guards it."""

import heapq
import itertools
from collections.abc import Sequence

from aioloader._engine.admission import Admission, Candidate, Observed, RunsOn
from aioloader._engine.work import Block, Job, Outcome
from aioloader._stats.report import gil_enabled
from aioloader._tuning.costs import Allowance
from aioloader._tuning.load import Learnt, Tally
from aioloader._tuning.pacer import Pacer
from aioloader._tuning.policies import chunk_size
from aioloader._tuning.width import UNLIMITED

_COMPUTING = 15
"""Samples that only compute gain nothing from being spread out, so their chunks are longer."""
_WHOLE_BLOCK = UNLIMITED


class StageQueue(Admission):
    """Jobs start earliest block first, a chunk of samples at a time."""

    def __init__(
        self,
        runs_on: RunsOn,
        limit: int,
        learnt: Learnt,
        *,
        chunk_seconds: float = 0.0,
        bundles: bool = False,
        whole: bool = False,
        exclusive: bool = False,
        narrows: bool = False,
        owner: int | None = None,
        pacer: Pacer | None = None,
        observers: Sequence[Observed] = (),
        allowance: Allowance | None = None,
    ) -> None:
        """Without `chunk_seconds`, a chunk is one sample, or with `bundles` a few under load."""
        super().__init__(runs_on, limit, exclusive, observers, allowance if learnt.limit else None)
        self.learnt = learnt
        self.whole = whole
        """Its jobs are whole blocks."""
        self.narrows = narrows
        """Its limit is the user's count of workers, of which fewer may run at once."""
        self.owner = owner
        """The only worker that serves it."""
        self.pacer = pacer
        self.chunk_seconds = 0.0 if self.pacer else chunk_seconds
        self.bundles = bool(self.chunk_seconds) or (bundles and not self.pacer)
        self.chunk = _WHOLE_BLOCK if whole and not (bundles or chunk_seconds or pacer) else 1
        if runs_on is RunsOn.CONSUMER and self.chunk_seconds:
            self.chunk, self.chunk_seconds = _WHOLE_BLOCK, 0.0  # there is nobody to share with
        elif self.chunk_seconds and learnt.cost is not None:
            self.chunk = chunk_size(learnt.cost, chunk_seconds)
        self.bundle = 1
        """A chunk size for slow samples, where so many wait that their jobs fill the CPU."""
        self.running = self.finished = 0
        self.parked = 0
        """Generators that are open and not running. They count towards the limit."""
        self.cpu = 0.0
        self.tally: Tally | None = None
        self.jobs: list[tuple[int, int, Job]] = []
        self.pinned: list[Job] = []
        self._order = itertools.count()

    def worker_for(self, block: Block) -> int | None:
        """The worker whose copies and generators must make `block`, if it matters."""
        return None

    def put(self, job: Job, urgent: bool = False) -> None:
        if job.pin is not None:
            self.pinned.append(job)
        else:
            order = next(self._order)
            heapq.heappush(self.jobs, (job.block.number, -order if urgent else order, job))

    def insist_on(self, block: Block, slot: int) -> None:
        """Let the slot that the consumer waits for start, though later ones fill the limit."""
        for *_, job in self.jobs:
            if job.block is block and slot in job.slots:
                self.withdraw(job)
                if rest := [other for other in job.slots if other != slot]:
                    self.put(job.again(rest, job.attempt), urgent=True)
                heapq.heappush(self.jobs, (-1, next(self._order), job.again([slot], job.attempt)))
                return

    @property
    def insists(self) -> bool:
        return bool(self.jobs) and self.jobs[0][0] < 0

    def withdraw(self, job: Job) -> None:
        self.jobs = [entry for entry in self.jobs if entry[2] is not job]
        heapq.heapify(self.jobs)

    @property
    def has_backlog(self) -> bool:
        return StageQueue.peek(self) is not None

    def peek(self, worker: Candidate | None = None) -> Job | None:
        while self.jobs:
            job = self.jobs[0][2]
            if not job.block.ready:
                return job
            heapq.heappop(self.jobs)
        return None

    def take(self, job: Job, now: float, worker: Candidate) -> Job | None:
        """Take a chunk of the `job` that `peek` gave, unless the rate forbids it."""
        if self.pacer is not None and not self.pacer.try_start(now):
            return None
        job = self._take_chunk(job, worker)
        self.running += 1
        self._note_start(worker)
        return job

    def _take_chunk(self, job: Job, worker: Candidate) -> Job:
        chunk = self.chunk
        if self.in_order and job.at and not (job.step.whole or self.insists):
            job = self._joined(job)
        if self.bundle > chunk:  # A bundle must not leave a free place without work.
            backlog = len(self.jobs) * len(job.block.indices)
            chunk = max(chunk, min(self.bundle, backlog // (self.limit - self.running)))
        if len(job.slots) > chunk and not job.step.whole:
            return job.split_off(chunk)
        heapq.heappop(self.jobs)
        return job

    def _joined(self, first: Job) -> Job:
        """Put one job, with its slots in order, in place of all those of `first`'s block."""
        alike = [job for *_, job in self.jobs if job.block is first.block and job.at == first.at]
        for job in alike:
            self.withdraw(job)
        slots = sorted(slot for job in alike for slot in job.slots)
        self.put(joined := first.again(slots, max(job.attempt for job in alike)), urgent=True)
        return joined

    def take_pinned(self, worker: Candidate) -> Job | None:
        for job in self.pinned:
            if job.pin == worker.name:
                self.pinned.remove(job)
                self.parked -= 1
                self.running += 1
                return job
        return None

    def lend(self, job: Job) -> Job:
        """Run another queue's job in the place of one that has just ended here."""
        self.running += 1
        return job.moved_to(self)

    def count_hedged(self, change: int) -> None:
        """Under a tuned limit a job and its copy count as one, so the copy can always start."""
        if self.learnt.limit is not None:
            self.running -= change

    def abandon(self, job: Job) -> None:
        self._end(job)

    def _end(self, job: Job) -> None:
        self.running -= 1

    def record(self, job: Job, outcome: Outcome, seconds: float, cpu: float, samples: int) -> None:
        """Book a job that has ended, and size the next chunks by it."""
        self._end(job)
        self.finished += 1
        self.parked += outcome.parked
        self.cpu += cpu
        self._note_end(seconds)
        failed = outcome.error is not None
        if self.chunk_seconds and not (failed or job.step.whole):
            spent = seconds if outcome.computed is None else outcome.computed
            learnt, computed = self.learnt, cpu > 0.75 * seconds
            contended = learnt.limit is not None and learnt.limit.contended
            cost = learnt.note_job((cpu if contended else spent) / samples, cpu / samples, computed)
            # Under the GIL, a long chunk of light samples could keep the trainer waiting for it.
            heavy = cost > self.chunk_seconds / 4 or not gil_enabled()
            computing = contended or self.inline or (computed and heavy)
            self.chunk = chunk_size(cost, self.chunk_seconds * (_COMPUTING if computing else 1))
        elif self.learnt.limit is None and not failed and (job.step.fetches or not job.step.whole):
            self.learnt.note_job(seconds / samples, cpu / samples, cpu > 0.75 * seconds)
        if self.tally is None:
            return
        if job.step is job.block.collate and not (self.whole and job.step.queue is self):
            self.tally.add_collate(seconds, cpu)
        else:
            self.tally.add(job.began, seconds, cpu, 0 if failed else samples)

    def record_collating(self, seconds: float) -> None:
        """For the end of a job that has been booked without it. Its CPU time has been counted."""
        if self.tally is not None:
            self.tally.add_collate(seconds, 0.0)

    def begin_tally(self, now: float, waited: float) -> None:
        self.tally = Tally(now, waited, self.tally.changed if self.tally else 0.0)

    def configure(self, width: int, bundle: int, now: float, waited: float) -> None:
        before = self.limit
        self.set_width(width)
        if self.limit != before:
            self.tally = Tally(now, waited, now)
        self.bundle = bundle if self.bundles else 1

    def clear(self) -> None:
        self.jobs.clear()
        self.pinned.clear()
