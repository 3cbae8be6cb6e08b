"""A stage's waiting jobs, and the limits on starting them. The scheduler's lock guards it."""

import enum
import heapq
import itertools
from collections.abc import Sequence

from aioloader._engine.protocols import Worker
from aioloader._engine.work import Block, Job, Outcome
from aioloader._tuning.costs import Means, affordable
from aioloader._tuning.load import Learnt, Tally
from aioloader._tuning.pacer import Pacer
from aioloader._tuning.policies import chunk_size
from aioloader._tuning.width import UNLIMITED
from aioloader._workers.observation.observer import Observer

_COMPUTING = 15
"""Samples that only compute gain nothing from being spread out, so their chunks are longer."""
_WHOLE_BLOCK = UNLIMITED


class Venue(enum.Enum):
    """Where a queue's jobs do their work."""

    THREADS = enum.auto()
    EXECUTOR = enum.auto()  # a worker thread only hands them over
    LOOP = enum.auto()
    CONSUMER = enum.auto()


class StageQueue:
    """Jobs start earliest block first, a chunk of samples at a time."""

    def __init__(
        self,
        venue: Venue,
        limit: int,
        learnt: Learnt,
        *,
        chunk_seconds: float = 0.0,
        bundles: bool = False,
        whole: bool = False,
        exclusive: bool = False,
        owner: int | None = None,
        pacer: Pacer | None = None,
        observers: Sequence[Observer] = (),
        means: Means | None = None,
    ) -> None:
        """Without `chunk_seconds`, a chunk is one sample, or with `bundles` a few under load."""
        self.venue, self.learnt = venue, learnt
        self.full_limit = self.limit = self._wanted = limit
        self.whole = whole
        """Its jobs are whole blocks."""
        self.exclusive = exclusive
        """The consumer may use what its jobs use, so it is not released while one runs."""
        self.owner = owner
        """The only worker that serves it."""
        self.pacer = pacer
        self.gated = exclusive or venue is Venue.CONSUMER
        """Its jobs start only while the consumer waits."""
        self.chunk_seconds = 0.0 if self.pacer else chunk_seconds
        self.bundles = bool(self.chunk_seconds) or (bundles and not self.pacer)
        self.chunk = 1
        if venue is Venue.CONSUMER and self.chunk_seconds:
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
        self.observers, self._means = observers, means
        self.cap = UNLIMITED
        """How many workers may ever serve it, given what its functions were seen to do."""
        self.crew: dict[str, None] = {}
        """Those that have."""
        self._latest: tuple[str | None, bool] = None, False
        """Who took its last job, and whether that was the consumer."""
        self._busy, self._news = 0.0, -1
        self._settled = self.alone = self.helped = False
        self.inline = False
        """For now the consumer serves it, in place of the threads."""
        self._follow()

    def _follow(self) -> None:
        """Apply what watching its functions has shown."""
        cap: float = UNLIMITED
        alone = on_demand = stateful = False
        for observer in self.observers:
            alone, self._news = observer.is_alone() or alone, observer.news
            if self._means is not None and self.learnt.limit is not None:
                cap = min(cap, affordable(observer.setup, self._means, len(self.crew), self._busy))
            self.exclusive = self.exclusive or observer.serial
            on_demand = on_demand or observer.on_demand
            stateful = stateful or observer.keeps_state
        stateful = stateful or self.exclusive
        self.cap = 1 if stateful else int(cap)
        self.limit = 1 if alone else min(self.cap, max(self._wanted, 1))
        if stateful:  # its next call goes on from the state that its last one left
            name, stood_in = self._latest
            self.inline = stood_in and self.helped
            self.crew = {} if name is None or stood_in else {name: None}
        else:
            affords = self.inline or len(self.crew) < self.cap
            self.inline = self.helped and not self._wanted and affords
        self.alone = alone
        self._settled = not alone and (self.cap == UNLIMITED or self.exclusive)
        if len(self.crew) > self.cap:
            self.crew = dict.fromkeys(list(self.crew)[: self.cap])
        self.gated = not self._wanted or self.exclusive or on_demand or self.venue is Venue.CONSUMER

    def set_helped(self, helped: bool) -> None:
        """Say whether the consumer can stand in for its threads."""
        self.helped = helped
        self._follow()

    def is_serial(self) -> bool:
        """Whether a function of its has been found to be, even during a job that still runs."""
        return bool(self.observers and self.observers[0].news) and any(
            o.serial for o in self.observers
        )

    @property
    def has_history(self) -> bool:
        """A call may depend on the one before. Until the first has ended, that is not known."""
        return self.cap == 1 or (self.alone and not self.finished)

    def admits(self, worker: Worker | None) -> bool:
        """`None` stands for a new worker."""
        if self.inline or (worker is not None and worker.stands_in):
            return self.inline and worker is not None and worker.stands_in
        return len(self.crew) < self.cap or (worker is not None and worker.name in self.crew)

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

    def peek(self) -> Job | None:
        while self.jobs:
            job = self.jobs[0][2]
            if not job.block.ready:
                return job
            heapq.heappop(self.jobs)
        return None

    def take(self, now: float, worker: Worker) -> Job | None:
        """Take a chunk of the job that `peek` gave, unless the rate forbids it."""
        if self.pacer is not None and not self.pacer.try_start(now):
            return None
        job, chunk = self.jobs[0][2], self.chunk
        self.running += 1
        if self.observers:
            self._latest = worker.name, self.inline
            if not self.inline:
                self.crew[worker.name] = None
        if self.bundle > chunk:  # but never so that a thread would go without work
            backlog = len(self.jobs) * len(job.block.indices)
            chunk = max(chunk, min(self.bundle, backlog // self.limit))
        if len(job.slots) > chunk and not job.step.whole:
            return job.split_off(chunk)
        heapq.heappop(self.jobs)
        return job

    def take_pinned(self, worker: Worker) -> Job | None:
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

    def abandon(self) -> None:
        self.running -= 1

    def record(self, job: Job, outcome: Outcome, seconds: float, cpu: float, samples: int) -> None:
        """Book a job that has ended, and size the next chunks by it."""
        self.running -= 1
        self.finished += 1
        self.parked += outcome.parked
        self.cpu += cpu
        self._busy += seconds
        if self.observers and (not self._settled or self._news != self.observers[0].news):
            self._follow()
        failed = outcome.error is not None
        if self.chunk_seconds and not (failed or job.step.whole):
            spent = seconds if outcome.computed is None else outcome.computed
            learnt, computed = self.learnt, cpu > 0.75 * seconds
            contended = learnt.limit is not None and learnt.limit.contended
            cost = learnt.note_job((cpu if contended else spent) / samples, cpu / samples, computed)
            computing = contended or self.inline or (computed and cost > self.chunk_seconds / 4)
            self.chunk = chunk_size(cost, self.chunk_seconds * (_COMPUTING if computing else 1))
        if self.tally is None:
            return
        if job.step is job.block.collate and not (self.whole and job.step.queue is self):
            self.tally.add_collate(seconds, cpu)
        else:
            self.tally.add(job.began, seconds, cpu, 0 if failed else samples)

    def begin_tally(self, now: float, waited: float) -> None:
        self.tally = Tally(now, waited, self.tally.changed if self.tally else 0.0)

    def configure(self, width: int, bundle: int, now: float, waited: float) -> None:
        """With a `width` of 0, one job runs at a time, and only while the consumer waits."""
        before, self._wanted = self.limit, width
        self._follow()
        if self.limit != before:
            self.tally = Tally(now, waited, now)
        self.bundle = bundle if self.bundles else 1

    def clear(self) -> None:
        self.jobs.clear()
        self.pinned.clear()
