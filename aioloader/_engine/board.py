"""The shared state of a pass: the window of batches, and who runs which job."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import Any

from aioloader._engine.ledger import Ledger
from aioloader._engine.measuring import measure
from aioloader._engine.work import Batch, Hand, Job, Lane, Outcome
from aioloader._options import Options
from aioloader._stats.meters import Meters, Span


class Board:
    """`with board:` holds the lock, then on leaving wakes whoever has something to do.

    Only `stopped` and `fatal` may be touched without it.
    """

    def __init__(
        self, options: Options, meters: Meters, lanes: Sequence[Lane], ledger: Ledger
    ) -> None:
        self.lock: Any = threading.RLock()  # not to re-enter, but because it knows its owner
        self.meters, self.lanes, self.ledger = meters, lanes, ledger
        self.window: deque[Batch] = deque()
        self.running: set[Job] = set()
        self.waiting_since: float | None = None
        self.hungry = False
        """The consumer waits, and nothing is ready for it."""
        self.starting = 0
        """Workers whose `worker_init_fn` must finish before anything is delivered."""
        self.sample_bytes: float | None = None
        self.stopped = False
        self.fatal: BaseException | None = None
        self.ring: Callable[[], None] = lambda: None
        self.rouse: Callable[[], None] | None = None
        """Set while the governor sleeps for want of work."""
        self.deferred: list[Callable[[], object]] = []
        """To be called once the lock is released."""
        self._in_order = options.in_order
        self._exclusive = [lane for lane in lanes if lane.exclusive]
        self._ringing = False

    def __enter__(self) -> None:
        self.lock.acquire()

    def __exit__(self, *exc_info: object) -> None:
        try:
            self._dispatch()
        finally:
            deferred, self.deferred = self.deferred, []
            self.lock.release()
        for action in deferred:
            action()

    def recover(self) -> None:
        """Called by the consumer after an exception. Ctrl-C can land where no `finally` runs."""
        while self.lock._is_owned():
            self.lock.release()

    def discard_if_free(self) -> None:
        """Once stopped. If the lock is held, its holder discards on leaving."""
        if not self.lock._is_owned() and self.lock.acquire(blocking=False):
            try:
                self.discard()
            finally:
                self.lock.release()

    def _dispatch(self) -> None:
        if self.stopped:
            self.discard()
            return
        if self._ringing and not self.hungry and self._may_deliver():
            self._ringing = False
            self.deferred.append(self.ring)
        for lane in self.lanes:
            if lane.queue and self.startable(lane):
                lane.summon(lane)

    def discard(self) -> None:
        """Let go of every batch once stopped, and break the cycles that hold the dataset."""
        self.rouse = None
        self.running.clear()
        self.window.clear()
        self.ledger.retries.clear()
        for lane in self.lanes:
            lane.queue.clear()
            lane.summon = _nobody
        self.meters.buffered_bytes = self.meters.buffered_batches = 0

    def fail(self, error: BaseException) -> None:
        """End the pass with an error that belongs to no batch."""
        self.fatal = self.fatal or error
        self.ring()

    # The consumer's side

    def add(self, batch: Batch, jobs: Iterable[Job]) -> None:
        self.window.append(batch)
        for job in jobs:
            job.lane.put(job)
        if batch.ready:
            self._became_ready(batch)

    def claim(self, now: float) -> Batch | None:
        """Take the next batch or, if there is none yet, ask to be rung for it."""
        batch = self._deliverable()
        if batch is None or not self._may_deliver():
            self.hungry, self._ringing = batch is None, True
            if self.waiting_since is None:
                self.waiting_since = now
            return None
        self.window.remove(batch)
        self.meters.buffered_bytes -= batch.bytes
        self.meters.buffered_batches -= 1
        self.end_wait(now)
        return batch

    def waited(self, now: float) -> float:
        """Seconds that the consumer has waited in all, a wait in progress included."""
        return self.meters.waited + now - (self.waiting_since or now)

    def end_wait(self, now: float) -> None:
        self.hungry = self._ringing = False
        if self.waiting_since is not None:
            self.meters.waited += now - self.waiting_since
            if self.meters.spans is not None:
                self.meters.spans.append(Span("wait", "consumer", self.waiting_since, now, []))
            self.waiting_since = None

    def _may_deliver(self) -> bool:
        return not self.starting and not any(lane.running for lane in self._exclusive)

    def _deliverable(self) -> Batch | None:
        if self._in_order:
            return self.window[0] if self.window and self.window[0].ready else None
        held: set[int | None] = set()  # a stream's batches keep their order, so it can resume
        for batch in self.window if self.meters.buffered_batches else ():
            if batch.ready and batch.stream not in held:
                return batch
            if batch.stream is not None:
                held.add(batch.stream)
        return None

    # The workers' side

    def startable(self, lane: Lane) -> bool:
        if lane.running + lane.flying >= lane.limit or (lane.gated and not self.hungry):
            return False
        job = lane.peek()
        if job is None:
            return False
        return self.meters.buffered_bytes < self.meters.buffer_limit or job.batch is self.window[0]

    def exchange(self, hand: Hand, outcome: Outcome | None) -> Job | None:
        """Hand in the outcome of `hand`'s job, if it had one, and give it the next."""
        with self:
            job, hand.job = hand.job, None
            if self.stopped:
                return None
            following = None
            if job is not None and outcome is not None and not job.void:
                following = self.finish(job, outcome, hand)
            if hand.retired:
                return None
            hand.arrive()
            if following is None:
                for lane in hand.lanes:
                    if lane.queue and self.startable(lane):
                        following = lane.take()
                        break
                else:
                    hand.rest()
                    return None
            self.start(following, hand)
            return following

    def start(self, job: Job, hand: Hand) -> None:
        job.hand, hand.job, job.began = hand, job, perf_counter()
        job.lane.running += 1
        self.running.add(job)
        if self.rouse is not None:
            self.rouse()
            self.rouse = None

    def finish(self, job: Job, outcome: Outcome, hand: Hand | None = None) -> Job | None:
        """Return a collate job if `hand` should go straight on to it."""
        self.release(job)
        if size := measure(job, outcome, self.meters):
            self.sample_bytes = max(size, 0.95 * (self.sample_bytes or 0))
        batch, twin = job.batch, job.twin
        if twin is not None and not twin.void:
            if outcome.error is not None:
                twin.twin = None
                return None  # the other copy may yet succeed
            self.give_up(twin, stuck=False)
        if batch.ready:
            return None
        collate = self.ledger.settle(job, outcome)
        if batch.ready:
            self._became_ready(batch)
        elif collate is not None and hand is not None and hand.collates(batch):
            collate.lane, collate.queued = job.lane, False
            return collate
        elif collate is not None:
            collate.lane.put(collate)
        return None

    def give_up(self, job: Job, stuck: bool) -> None:
        job.void, job.twin = True, None
        if job.hand is not None:
            job.hand.give_up(job, stuck)
        self.release(job)

    def release(self, job: Job) -> None:
        if job in self.running:
            self.running.remove(job)
            job.lane.running -= job.weight

    def _became_ready(self, batch: Batch) -> None:
        meters = self.meters
        batch.rows = None
        meters.buffered_batches += 1
        meters.buffered_bytes += batch.bytes
        meters.peak_bytes = max(meters.peak_bytes, meters.buffered_bytes)
        if self.hungry and self._deliverable() is not None:
            self.hungry = False


def _nobody(lane: Lane) -> None:
    pass
