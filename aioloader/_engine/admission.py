"""Which workers may serve a queue, how many at once, and when. The scheduler's lock guards it."""

import enum
from collections.abc import Sequence
from typing import Protocol

from aioloader._tuning.costs import Allowance, affordable
from aioloader._tuning.width import UNLIMITED
from aioloader._workers.demands import Demands, Setup


class RunsOn(enum.Enum):
    """Where a queue's jobs do their work."""

    THREADS = enum.auto()
    EXECUTOR = enum.auto()
    """A worker thread only hands them over."""
    LOOP = enum.auto()
    CONSUMER = enum.auto()


class Observed(Protocol):
    """A function that a queue runs, as far as observing it limits the queue."""

    latest_worker: str | None
    """Persistent workers outlast a queue, and what one remembers must go on in that one."""

    @property
    def news(self) -> int:
        """Moves whenever `demands` may have changed, once calls are no longer made `alone`."""

    @property
    def holds_consumer(self) -> bool: ...

    @property
    def setup(self) -> Setup: ...

    def demands(self) -> Demands: ...


class Candidate(Protocol):
    """A worker that asks for a job."""

    name: str
    is_consumer: bool

    @property
    def id(self) -> int | None: ...

    @property
    def is_free(self) -> bool: ...


class Admission:
    """The fields below `_follow` are derived there, and nowhere else."""

    def __init__(
        self,
        runs_on: RunsOn,
        limit: int,
        exclusive: bool,
        observers: Sequence[Observed],
        allowance: Allowance | None,
    ) -> None:
        """With `allowance`, no more workers start than their set-up is worth."""
        self.runs_on, self.observers, self._allowance = runs_on, observers, allowance
        self.full_limit = self._width = limit
        self.exclusive = exclusive
        """The consumer may use what its jobs use, so it is not released while one runs."""
        self.helped = False
        """The consumer can serve it, in place of the threads."""
        self.served_by: dict[str, None] = {}
        """The names of the threads that have served it."""
        served = (observer.latest_worker for observer in observers)
        self._latest: tuple[str | None, bool] = next(filter(None, served), None), False
        """Who took its last job, and whether that was the consumer."""
        self._busy, self._news = 0.0, -1
        self.inline = False
        self._follow()

    def _demands(self) -> Demands:
        self._news = self.observers[0].news if self.observers else -1
        each = [observer.demands() for observer in self.observers]
        return Demands(*map(any, zip(*each, strict=True)))

    def _follow(self) -> None:
        """Apply the width that the tuner wants, and what observing the functions has shown."""
        demands, served = self._demands(), len(self.served_by)
        cap: float = UNLIMITED
        if self._allowance is not None:
            for observer in self.observers:
                cap = min(cap, affordable(observer.setup, self._allowance, served, self._busy))
        self.exclusive = self.exclusive or demands.serial
        if demands.one_worker:
            name, was_consumer = self._latest
            cap, self.inline = 1, was_consumer and self.helped
            self.served_by = {} if name is None or was_consumer else {name: None}
        else:
            self.inline = self.helped and not self._width and (self.inline or served < cap)
        self.cap = int(cap)
        """How many workers may ever serve it."""
        if len(self.served_by) > self.cap:
            self.served_by = dict.fromkeys(list(self.served_by)[: self.cap])
        self.alone, self.in_order = demands.alone, demands.in_order
        self.limit = 1 if self.alone or self.exclusive else min(self.cap, max(self._width, 1))
        self.gated = self.exclusive or demands.on_demand or self.runs_on is RunsOn.CONSUMER
        """Its jobs start only while the consumer waits."""
        self.gated = self.gated or not self._width
        self._settled = not self.alone and (self.cap == UNLIMITED or demands.one_worker)

    def set_helped(self, helped: bool) -> None:
        self.helped = helped
        self._follow()

    def set_width(self, width: int) -> None:
        """With a `width` of 0, one job runs at a time, and only while the consumer waits."""
        self._width = width
        self._follow()

    def holds_consumer(self) -> bool:
        """Whether a job that is running must end before the consumer is released."""
        if self.exclusive or not self._is_out_of_date():
            return self.exclusive
        return any(observer.holds_consumer for observer in self.observers)

    def _is_out_of_date(self) -> bool:
        return bool(self.observers) and (not self._settled or self._news != self.observers[0].news)

    def admits(self, worker: Candidate | None) -> bool:
        """`None` stands for a new worker."""
        if self.inline or (worker is not None and worker.is_consumer):
            return self.inline and worker is not None and worker.is_consumer
        has_room = len(self.served_by) < self.cap
        return (
            has_room
            if worker is None
            else worker.is_free and (has_room or worker.name in self.served_by)
        )

    def _note_start(self, worker: Candidate) -> None:
        if self.observers:
            self._latest = worker.name, self.inline
            if not self.inline:
                self.served_by[worker.name] = None

    def _note_end(self, seconds: float) -> None:
        self._busy += seconds
        if self._is_out_of_date():
            self._follow()
