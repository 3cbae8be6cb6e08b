"""The records that the engine passes around. The board's lock guards them all."""

import enum
import heapq
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from aioloader._engine.tuning import GilWatch, Width
from aioloader._plan.cursor import Mark, StreamMark
from aioloader._stats.meters import Failure


class Step(enum.Enum):
    """What a job does. Only the first two can be cut into chunks."""

    FETCH = "fetch", 0
    TRANSFORM = "transform", 1
    FETCH_BATCH = "fetch", 2  # one __getitems__ call
    GATHER = "fetch", 3  # fetch and collate at once, from a TensorDataset
    READ = "fetch", 4  # a stream's next batch
    COLLATE = "collate", 5

    def __init__(self, stage: str, number: int) -> None:
        self.stage = stage
        self.divisible = number < 2


class Batch:
    """A batch on its way. A slot is one sample's place in it."""

    def __init__(self, number: int, indices: list[Any], positions: Sequence[int]) -> None:
        self.number = number
        self.mark: Mark | StreamMark | None = None
        self.stream: int | None = None
        self.fetched: list[int] = []
        """Slots that wait to be sent to the transform together."""
        self.failures: dict[int, list[Failure]] = {}
        self.dropped: set[int] = set()
        self.error: BaseException | None = None
        self.error_slot = 0
        self.rows: Any = None
        self.value: Any = None
        self.bytes = 0
        self.empty = False
        self.ready = False
        self.lay_out(indices, positions)

    def lay_out(self, indices: list[Any], positions: Sequence[int]) -> None:
        self.indices = indices
        self.positions = positions
        self.items: Any = [None] * len(indices)
        self.unfetched = self.unfinished = len(indices)
        self.finished = bytearray(len(indices))


@dataclass(slots=True, eq=False)
class Job:
    batch: Batch
    step: Step
    slots: Sequence[int]
    lane: "Lane"
    attempt: int = 0
    began: float = 0.0
    hand: "Hand | None" = None
    twin: "Job | None" = None
    is_copy: bool = False
    copies: int = 0
    void: bool = False
    """Given up on: whatever comes of it is ignored."""
    weight: int = 1
    """What it adds to its lane's `running`. A flight's fetches count under `flying`."""
    queued: bool = True
    """False for a collate that follows straight on from the batch's last sample."""


@dataclass(slots=True)
class Outcome:
    """`values` are for the job's first slots, and `error` for the next. The rest were not tried."""

    values: Any
    error: BaseException | None = None
    ended: float = 0.0
    cpu: float = 0.0
    bytes: int = 0
    """Of one sample, or for a finished batch, of all of it."""
    slow: Sequence[tuple[float, int]] = ()
    """Seconds and slot of samples in a chunk that stood out."""
    began: Sequence[float] = ()
    took: Sequence[float] = ()
    """When each sample began and its seconds, where they ran side by side."""
    computed: float | None = None
    """Seconds that an executor spent on the work itself."""


class Hand:
    """Something that runs jobs: a thread, a task or the consumer."""

    def __init__(self, name: str, lanes: Sequence["Lane"]) -> None:
        self.name = name
        self.lanes = lanes
        self.job: Job | None = None
        self.retired = False
        self.clock: int | None = None
        """The CPU clock of a worker thread."""

    def collates(self, batch: Batch) -> bool:
        """Whether this hand should collate a batch whose last sample it has finished."""
        return True

    def arrive(self) -> None:
        """Called under the lock when the hand asks for a job."""

    def rest(self) -> None:
        """Called under the lock when there is none for it."""

    def give_up(self, job: Job, stuck: bool) -> None:
        """Called under the lock when `job`, which this hand is running, is no longer wanted."""

    def stack(self) -> str:
        return ""


@dataclass(slots=True)
class Tuned:
    """What has been learnt about a lane. The next pass starts from it."""

    width: Width | None
    gil: GilWatch = field(default_factory=GilWatch)
    cost: float | None = None
    """Seconds a sample."""


@dataclass(slots=True)
class Tally:
    """A lane's work since the governor last judged it."""

    since: float
    waited: float
    busy: float = 0.0
    cpu: float = 0.0
    process_cpu: float = 0.0
    collating: float = 0.0
    samples: int = 0
    retried: int = 0
    jobs: list[tuple[float, int]] = field(default_factory=list)
    """Seconds and samples of jobs that began under the present limit."""


class Venue(enum.Enum):
    """Where a lane's jobs do their work."""

    THREADS = enum.auto()
    EXECUTOR = enum.auto()  # a worker thread only hands them over
    LOOP = enum.auto()
    CONSUMER = enum.auto()


class Lane:
    """A queue of jobs, earliest batch first, and a limit on how many run at once."""

    def __init__(self, limit: int, tuned: Tuned, chunk_seconds: float, whole: bool) -> None:
        self.full_limit = limit
        self.limit = limit
        self.tuned = tuned
        self.chunk_seconds = chunk_seconds
        self.whole = whole
        """Its jobs are whole batches."""
        self.chunk = 1
        self.bundle = 1
        """A chunk size for slow samples, where so many wait that their jobs fill the CPU."""
        self.running = 0
        self.flying = 0
        """Written by the loop's thread alone, without the lock."""
        self.finished = 0
        self.cpu = 0.0
        self.gated = False
        """Its jobs start only while the consumer waits."""
        self.exclusive = False
        """The consumer may use what its jobs use, so it is not released while one runs."""
        self.unused = False
        """It gets a job only in rare cases, so it needs no look-ahead."""
        self.venue = Venue.THREADS
        self.summon: Callable[[Lane], None] = lambda lane: None
        self.changed = 0.0
        self.tally: Tally | None = None
        self.queue: list[tuple[int, int, Job]] = []
        self._order = itertools.count()

    @property
    def active(self) -> int:
        return self.running + self.flying

    def put(self, job: Job, urgent: bool = False) -> None:
        order = next(self._order)
        heapq.heappush(self.queue, (job.batch.number, -order if urgent else order, job))

    def peek(self) -> Job | None:
        while self.queue:
            job = self.queue[0][2]
            if not (job.void or job.batch.ready):
                return job
            heapq.heappop(self.queue)
        return None

    def take(self) -> Job:
        job = self.queue[0][2]
        chunk = self.chunk
        if self.bundle > chunk:  # but never so that a thread would go without work
            chunk = max(
                chunk, min(self.bundle, len(self.queue) * len(job.batch.indices) // self.limit)
            )
        if job.step.divisible and len(job.slots) > chunk:
            slots, job.slots = job.slots[:chunk], job.slots[chunk:]
            return Job(job.batch, job.step, slots, self)
        heapq.heappop(self.queue)
        return job
