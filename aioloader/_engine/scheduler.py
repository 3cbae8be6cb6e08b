"""Decides which job runs next, and what its outcome means for its block.

Under its lock it does no I/O, runs none of the user's code and never waits. What must be done
outside, such as waking a thread, is deferred until the lock is released.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import Any

from aioloader._engine.attempts import Hedges, Retries
from aioloader._engine.errors import ErrorPolicy
from aioloader._engine.lookahead import Lookahead
from aioloader._engine.measuring import measure
from aioloader._engine.protocols import Runner, Step, Worker
from aioloader._engine.queue import StageQueue
from aioloader._engine.work import Action, Block, Job, Outcome
from aioloader._stats.meters import Meters

_OVERFULL = 1.75
"""Past this many times the limit, a sample that can be fetched again is let go of."""


class Scheduler:
    """`with scheduler:` holds the lock, and on leaving wakes whoever has something to do."""

    def __init__(
        self,
        segments: Sequence[Lookahead],
        queues: Sequence[StageQueue],
        policy: ErrorPolicy,
        meters: Meters,
        wake_consumer: Callable[[], None],
        clock: Callable[[], float] = perf_counter,
    ) -> None:
        self.lock: Any = threading.RLock()  # not to re-enter, but because it knows its owner
        self.segments, self.queues, self.policy, self.meters = segments, queues, policy, meters
        self.wake_consumer, self._clock = wake_consumer, clock
        self.running: dict[Job, None] = {}
        self.retries, self.hedges = Retries(), Hedges()
        self.events = 0
        """Moves whenever the consumer has something new to take."""
        self.hungry = False
        """The consumer waits, and nothing is ready for it."""
        self.waiting_since: float | None = None
        self.size = 0.0
        """Bytes in all the segments' blocks."""
        self.stopped = False
        self.fatal: BaseException | None = None
        self._runners: dict[StageQueue, Runner] = {}
        self._helper: Runner | None = None
        self._exclusive = [queue for queue in queues if queue.exclusive or queue.observers]
        self._deferred: list[Callable[[], object]] = []
        self._wake_monitor: Callable[[], None] | None = None
        self._expected = 0
        """Samples that running jobs will add."""
        self._held = 0.0
        self.starting = 0
        """Workers whose `worker_init_fn` must finish before anything is delivered."""
        self._consumer_asleep = False

    def __enter__(self) -> None:
        self.lock.acquire()

    def __exit__(self, *exc_info: object) -> None:
        try:
            self._dispatch()
        finally:
            deferred = self._deferred or ()
            if deferred:
                self._deferred = []
            self.lock.release()
        for action in deferred:
            action()

    def defer(self, action: Callable[[], object] | None) -> None:
        if action is not None:
            self._deferred.append(action)

    def attach(self, runner: Runner, queues: Iterable[StageQueue]) -> None:
        with self:
            self._runners.update(dict.fromkeys(queues, runner))

    def attach_helper(self, runner: Runner, queues: Iterable[StageQueue]) -> None:
        """The consumer can serve `queues`, when the tuner gives them no thread."""
        with self:
            self._helper = runner
            for queue in queues:
                queue.set_helped(True)

    def dismiss_helper(self) -> None:
        with self:
            for queue in self.queues:
                queue.set_helped(False)

    def _dispatch(self) -> None:
        if self.stopped:
            self._discard()
            return
        if self._consumer_asleep and not self.hungry and self._may_deliver():
            self._consumer_asleep = False
            self._deferred.append(self.wake_consumer)
        for queue, runner in self._runners.items():
            if queue.jobs and queue.running < queue.limit and self._startable(queue):
                self.defer(((queue.inline and self._helper) or runner).wake(queue, None))
            if queue.pinned and self._has_room(queue):
                for job in queue.pinned:
                    self.defer(runner.wake(queue, job.pin))

    # Stopping. These take no lock, or only a free one, so a finaliser may call them.

    def fail(self, error: BaseException) -> None:
        """End the pass with an error that belongs to no batch."""
        self.fatal = self.fatal or error
        self.wake_consumer()

    def take_fatal(self) -> BaseException | None:
        """Give up the error, whose traceback will hold the consumer's frames."""
        error = self.fatal
        if error is not None:
            self.fatal = RuntimeError("the pass has failed")
        return error

    def stop(self) -> None:
        self.stopped = True
        if not self.lock._is_owned() and self.lock.acquire(blocking=False):
            try:
                self._discard()
            finally:
                self.lock.release()
        self.wake_consumer()

    def recover(self) -> None:
        """Called by the consumer after an exception. Ctrl-C can land where no `finally` runs."""
        while self.lock._is_owned():
            self.lock.release()

    def _discard(self) -> None:
        """Let go of every block, and break the cycles that hold the dataset."""
        self._wake_monitor, self._helper, self._runners = None, None, {}
        parts: list[Any] = [self.running, self.hedges, self.retries, *self.segments, *self.queues]
        for part in parts:
            part.clear()
        self.meters.empty_buffer()

    # The consumer's side

    def add(self, block: Block, resize: bool = False) -> None:
        jobs = self._first_jobs(block, block.slots) if block.steps and not block.error else ()
        with self:
            self.segments[block.segment].add(block, resize)
            self.size += block.size
            if block.size:
                self.segments[block.segment].note_size(
                    block.size / len(block.slots), not block.steps
                )
            for job in jobs:
                job.queue.put(job)
            if not jobs:
                self._put(self._move_on(block))

    def _first_jobs(self, block: Block, slots: Sequence[int]) -> list[Job]:
        step = block.steps[0]
        places = step.queues_for(block, slots).items() if slots or step.whole else ()
        return [Job(block, 0, step, part, queue) for queue, part in places]

    def take(self, segment: int) -> Block | None:
        """The segment's next block, if there is one yet. A batch is released at once."""
        lookahead = self.segments[segment]
        with self:
            block = lookahead.next_block()
            if block is None or (block.collate is not None and not self._may_deliver()):
                return None
            if block.collate is None:
                lookahead.bring_forward(block)
            else:
                self._release(block)
                self.meters.note_taken(block.size)
                self._end_wait()
                for earlier in self.segments[:segment]:
                    earlier.note_batch(first=not self.meters.batches)
            return block

    def release(self, block: Block, held: float) -> None:
        """Its samples have all gone on to later stages, whose windows now hold `held` bytes."""
        with self:
            if not self.stopped:
                self._held = held
                self._release(block)

    def _release(self, block: Block) -> None:
        self.segments[block.segment].remove(block)
        self.size -= block.size
        block.release()

    def resume(self, job: Job, taken: float) -> None:
        """Go on with a parked slot, of whose outputs `taken` bytes have left."""
        with self:
            job.block.grow(-taken)
            self.size -= 0 if job.block.released else taken
            job.queue.put(job)

    def begin_wait(self) -> None:
        if self.waiting_since is None:
            self.waiting_since = self._clock()

    def sleep(self, events: int) -> None:
        """The consumer found nothing, having begun to look at `events`. Wake it for any news."""
        with self:
            self.begin_wait()
            self.hungry = events == self.events and self.segments[-1].next_block() is None
            self._consumer_asleep = True
            if self._wake_monitor is not None:
                self._end_monitors_sleep()

    def end_wait(self) -> None:
        with self:
            self._end_wait()

    def _end_wait(self) -> None:
        self.hungry = self._consumer_asleep = False
        if self.waiting_since is not None:
            self.meters.note_wait(self.waiting_since, self._clock())
            self.waiting_since = None

    def waited(self, now: float) -> float:
        """Seconds that the consumer has waited in all, a wait in progress included."""
        return self.meters.waited + now - (self.waiting_since or now)

    def _may_deliver(self) -> bool:
        for queue in self._exclusive:
            if queue.running and queue.holds_consumer():
                return False
        return not self.starting

    def count_starting(self, change: int) -> None:
        self.starting += change

    # The workers' side

    def exchange(
        self,
        worker: Worker,
        job: Job | None = None,
        outcome: Outcome | None = None,
        cpu: float = 0.0,
    ) -> Job | None:
        """Hand in the outcome of `worker`'s job, if it had one, and give it the next."""
        now, error = self._clock(), None if outcome is None else outcome.error
        caught = error is not None and self.policy.catches(error)
        with self:
            if self.stopped:
                return None
            following = None
            if outcome is not None and job is not None and job in self.running:
                following = self._finish(job, outcome, caught, now, cpu)
                if following and (job.queue.alone or not _may_collate(worker, following.block)):
                    following.queue.put(following)
                    following = None
                elif following:
                    following = job.queue.lend(following)
            if following is None and not worker.retired:
                following = self._next_for(worker, now)
                if following is None or job is None:
                    worker.set_idle(following is None)
            if following is not None:
                following.begin(worker, self._clock(), self._makes_batch(worker, following))
                self._expected += len(following.slots)
                self.running[following] = None
                if self._wake_monitor is not None:
                    self._end_monitors_sleep()
            return following

    def _makes_batch(self, worker: Worker, job: Job) -> bool:
        """Whether `job` takes all of a batch's samples through their last step, in their order."""
        block = job.block
        last = job.at == len(block.steps) - 1 and job.slots == range(len(block.indices) or 1)
        plain = not (job.step.repeats or job.queue.alone or self.meters.spans is not None)
        return last and plain and _may_collate(worker, block)

    def _next_for(self, worker: Worker, now: float) -> Job | None:
        queues = worker.queues
        for queue in self._exclusive:
            if queue.cap == 1 and worker.name in queue.served_by:  # no other worker can serve it
                queues = [queue, *queues]
        for queue in queues:
            if queue.pinned and self._has_room(queue) and (job := queue.take_pinned(worker)):
                return job
            if queue.jobs and not worker.committed:
                job = self._startable(queue, worker)
                if job is not None and queue.admits(worker):
                    return queue.take(job, now, worker)
        return None

    def _has_room(self, queue: StageQueue) -> bool:
        return queue.running < queue.limit and (self.hungry or not queue.gated)

    def _startable(self, queue: StageQueue, worker: Worker | None = None) -> Job | None:
        open_jobs = queue.running + (queue.parked if queue.parked and not queue.insists else 0)
        if open_jobs >= queue.limit or (queue.gated and not self.hungry):
            return None
        job = queue.peek(worker)
        if job is None or (queue.pacer is not None and self._clock() < queue.pacer.due):
            return None
        return job if self._may_start(job, queue) else None

    def _may_start(self, job: Job, queue: StageQueue) -> bool:
        block = job.block
        lookahead = self.segments[block.segment]
        if queue.in_order and job.at and lookahead.would_overtake(block, job.at):
            return False
        if queue.inline:  # A later sample could keep the consumer from a batch that is ready.
            return self._is_needed(block)
        if job.step is block.collate:
            return not (queue.in_order and lookahead.would_overtake(block, job.at))
        expected = self._expected * (lookahead.sample_bytes or 0.0)
        return self.size + expected < self.meters.buffer_limit or self._is_needed(block)

    def _is_needed(self, block: Block) -> bool:
        """Whether the consumer cannot go on without `block`."""
        return block.released or self.segments[block.segment].blocks[0] is block

    def _put(self, job: Job | None) -> None:
        if job is not None:
            job.queue.put(job)

    def _finish(
        self, job: Job, outcome: Outcome, caught: bool, now: float, cpu: float
    ) -> Job | None:
        """Return the block's collate job, if that has become due."""
        del self.running[job]
        self._expected -= len(job.slots)
        block, before = job.block, job.block.size
        if outcome.batch is not None and block.collate is not None:
            self._finish_batch(job, block.collate, outcome, outcome.batch, now, cpu)
            return None
        if outcome.read is not None:
            block.was_read(outcome.read, now)
        measure(job, outcome, now, cpu, self.segments[block.segment], self.meters)
        if outcome.fatal:
            self.fatal = self.fatal or outcome.error
            self.defer(self.wake_consumer)
            return None
        if (twin := self.hedges.separate(job)) is not None:
            if outcome.error is not None:
                return None  # the other copy may yet succeed
            self.give_up(twin, stuck=False)
        if block.ready:
            return None
        self._settle(job, outcome, caught)
        if not block.released:
            self.size += block.size - before
        if (job.step.streams or outcome.read or outcome.error is not None) and block.streaming:
            self._announce(block)
        return self._move_on(block, job.step is block.collate and outcome.error is None)

    def _finish_batch(
        self, job: Job, collate: Step, outcome: Outcome, batch: Outcome, now: float, cpu: float
    ) -> None:
        """For a job that went on to collate. Nothing else was working on its block."""
        block, before, seconds = job.block, job.block.size, outcome.collating
        measure(job, outcome, now - seconds, cpu, self.segments[block.segment], self.meters)
        job.queue.record_collating(seconds)
        self.meters.stages[collate.name].record(1, seconds, job.queue.limit)
        if batch.error is None:
            block.collated(batch.values, batch.size)
        else:
            self._fail(
                Job(block, job.at + 1, collate, job.slots, job.queue), job.slots, batch, False
            )
        self.size += block.size - before
        self._set_ready(block)

    def _settle(self, job: Job, outcome: Outcome, caught: bool) -> None:
        block, step, error = job.block, job.step, outcome.error
        fits = self.size + outcome.size <= self.meters.buffer_limit
        if step.whole:
            if error is not None:
                self._fail(job, block.slots, outcome, caught)
            elif step is block.collate:
                block.collated(outcome.values, outcome.size)
            elif fits or not self._let_go(job, block.slots, outcome.size):
                block.store(job.at, block.slots, outcome.values, outcome.size)
            return
        count = len(outcome.values)
        done = job.slots[:count]
        if count and (fits or not self._let_go(job, done, outcome.size)):
            block.store(job.at, done, outcome.values, outcome.size)
        elif not count:
            block.grow(outcome.size)
        if error is not None:
            self._fail(job, job.slots[count : count + 1], outcome, caught)
        elif outcome.parked and job.worker is not None:
            slot = job.slots[count]
            block.outputs[slot].park(job.again([slot], job.attempt, job.worker.name))
        if (count := count + (error is not None or outcome.parked)) < len(job.slots):
            job.queue.put(job.again(job.slots[count:], job.attempt), urgent=True)

    def _let_go(self, job: Job, slots: Sequence[int], size: float) -> bool:
        """Samples that were fetched while their like were small may not fit once they land."""
        block = job.block
        if self.size + size + self._held <= _OVERFULL * self.meters.buffer_limit:
            return False
        if not block.repeatable or job.step.streams or self._is_needed(block):
            return False
        self._restart(job, slots)
        return True

    def _restart(self, job: Job, slots: Sequence[int]) -> None:
        job.block.restart(job.at, slots)
        self.defer(functools.partial(self._queue_again, job.block, slots))

    def _queue_again(self, block: Block, slots: Sequence[int], attempt: int = 0) -> None:
        jobs = self._first_jobs(block, slots)
        with self:
            for job in jobs:
                job.queue.put(job.again(job.slots, attempt), urgent=True)

    def _fail(self, job: Job, slots: Sequence[int], outcome: Outcome, caught: bool) -> None:
        action = self.policy.apply(job, slots, outcome, caught)
        if action is Action.RETRY:
            self.retries.add(job.again(slots, job.attempt + 1), self._clock())
            self.meters.note_retry()
        elif action is Action.DIVIDE:  # the retries are spent, so each sample gets one attempt
            self.defer(functools.partial(self._queue_again, job.block, slots, job.attempt))
        elif action is Action.REPLACE:
            self._restart(job, slots)

    def _move_on(self, block: Block, collated: bool = False) -> Job | None:
        """Queue what has become due. Return the collate job instead, if that has."""
        if block.waiting:
            for job in block.due():
                job.queue.put(job)
        if block.error is not None:
            if block.failed:
                self._set_ready(block)
        elif not block.unfinished:
            if collated or (step := block.collate) is None or block.is_empty:
                self._set_ready(block)
            else:
                return Job(block, len(block.steps), step, block.slots, step.queue)
        return None

    def _set_ready(self, block: Block) -> None:
        block.set_ready()
        if block.collate is not None:
            self.meters.note_ready(block.size)
        self._announce(block)

    def _announce(self, block: Block) -> None:
        if block.released or self.segments[block.segment].next_block() is block:
            self.events += 1
            self.hungry = False

    # The monitor's side, under the lock

    def hedge(self, job: Job) -> Job:
        """Queue a copy of `job`, in place of any that it has."""
        if (slow := self.hedges.separate(job)) is not None:
            self.give_up(slow, stuck=False)
        self.meters.note_hedge()
        return self.hedges.add(job)

    def time_out(self, job: Job, error: BaseException, caught: bool) -> None:
        if job in self.running and job.worker is not None:
            self.defer(job.worker.give_up(stuck=True))
            self._put(self._finish(job, Outcome((), error=error), caught, self._clock(), 0.0))

    def give_up(self, job: Job, stuck: bool) -> None:
        if job.worker is None:
            job.queue.withdraw(job)
        elif job in self.running:
            self.defer(job.worker.give_up(stuck))
            del self.running[job]
            self._expected -= len(job.slots)
            job.queue.abandon(job)

    def wake_when_busy(self, wake_monitor: Callable[[], None]) -> None:
        self._wake_monitor = wake_monitor

    def _end_monitors_sleep(self) -> None:
        self.defer(self._wake_monitor)
        self._wake_monitor = None


def _may_collate(worker: Worker, block: Block) -> bool:
    """Whether `worker` may go straight on to collate `block`, past the queue for that."""
    if block.collate is None or worker.retired:
        return False
    queue = block.collate.queue
    return not (queue.alone or queue.in_order or queue.holds_consumer()) and worker.collates(block)
