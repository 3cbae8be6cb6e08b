"""Shows the queues' measurements to the policies in `_tuning`, and applies what they decide."""

import math
import sys
from time import perf_counter, thread_time

from aioloader._engine.admission import RunsOn
from aioloader._engine.lookahead import Lookahead
from aioloader._engine.queue import StageQueue
from aioloader._engine.scheduler import Scheduler
from aioloader._stats.report import gil_enabled
from aioloader._tuning import host, policies
from aioloader._tuning.gil import Tick, step_needs_gil
from aioloader._tuning.limit import Measurement
from aioloader._tuning.width import UNLIMITED, Bounds, Stretch, WidthSearch

_SHORTEST_WINDOW = 0.03
_LONGEST_PREEMPTION = 0.0125
_MOSTLY = 0.6
_WAITING = 0.3
"""Jobs that use less of a core between them are waiting, whatever earlier ones did."""
_WIDE_SECONDS = 0.5
_LIGHT_SECONDS = 0.002
_NOTICEABLE_WAIT = 0.02


class Tuner:
    """Called by the monitor, under the scheduler's lock."""

    def __init__(
        self, scheduler: Scheduler, cores: int, search: WidthSearch | None, now: float
    ) -> None:
        """Only the consumer writes to `search`."""
        self._scheduler, self._queues, self._cores = scheduler, scheduler.queues, cores
        self._gil, self._began = gil_enabled(), now
        self._finished = dict.fromkeys(self._queues, 0)
        self._was_running = dict.fromkeys(self._queues, False)
        self._idle = dict.fromkeys(self._queues, 0.0)
        self._cpu: dict[StageQueue, float] = {}
        self._used = dict.fromkeys(self._queues, (now, 0.0))
        self._step_needs_gil = True
        self._search, self._wide_until = search, 0.0
        self._delivered: Stretch | None = None
        """The pass's totals when the search last saw them, and the time then."""
        self._due_batches, self._due_time = 0, 0.0
        for queue in self._queues:
            queue.begin_tally(now, 0.0)
            self._apply(queue, now)

    def note_step(self, wall: float, cpu: float) -> None:
        """Called by the consumer, with what its last step took."""
        self._step_needs_gil = step_needs_gil(wall, cpu)

    def note_batch(self) -> None:
        """Called by the consumer, without the lock, for each batch that it takes."""
        scheduler, search, meters = self._scheduler, self._search, self._scheduler.meters
        if search is None or meters.batches < self._due_batches:
            return
        if (now := perf_counter()) < self._due_time and not scheduler.stopped:
            return
        cpu = sum([queue.cpu for queue in self._queues if queue.runs_on is RunsOn.THREADS])
        # Batches come in bursts, so those that wait to be taken count too.
        made = round(meters.samples * (1 + meters.buffered_batches / meters.batches))
        sleeps = host.sleeps(all_threads=True)
        totals = Stretch(meters.batches, made, now, meters.waited, cpu, thread_time(), sleeps)
        before, self._delivered = self._delivered, totals
        if before is not None and (queues := list(filter(_is_searched, self._queues))):
            ahead = sum([len(lookahead.blocks) for lookahead in scheduler.segments])
            width = max(map(self._width_of, queues))
            helped = all(queue.helped for queue in queues)
            bounds = Bounds(width, max(map(_widest, queues)), ahead, helped, self._gil)
            tried = search.width
            search.observe(totals.minus(before), bounds)
            if search.width != tried:
                with scheduler:
                    for queue in queues:
                        self._apply(queue, now)
        batches, seconds = search.wanted()
        self._due_batches, self._due_time = meters.batches + batches, now + seconds

    def tune(self, tick: Tick) -> None:
        scheduler, now = self._scheduler, tick.now
        since = scheduler.waiting_since
        starved = scheduler.hungry and since is not None and since <= now - tick.seconds
        working = [queue for queue in self._queues if queue.running and self._was_running[queue]]
        if self._gil:
            self._probe_gil(tick, working if starved else [])
        for queue in self._queues:
            full = queue in working and queue.running >= queue.limit and queue.has_backlog
            stalled = starved and full and (queue.runs_on is RunsOn.LOOP or not tick.computes)
            idle = stalled and tick.quiet and queue.finished == self._finished[queue]
            self._idle[queue] = self._idle[queue] + tick.seconds if idle else 0.0
            if stalled:
                self._unstall(queue, now, self._idle[queue])
            self._judge(queue, tick)
            self._apply(queue, now)
            self._finished[queue], self._was_running[queue] = queue.finished, queue.running > 0
        scheduler.meters.note_gil_bound(any(queue.learnt.gil.bound for queue in self._queues))
        for lookahead in scheduler.segments:
            if starved and self._is_held_up(lookahead):
                lookahead.widen()
            else:
                lookahead.relax(tick.seconds)

    def _is_held_up(self, lookahead: Lookahead) -> bool:
        """Whether workers are idle because a slow sample keeps the look-ahead from moving."""
        if lookahead.has_room or any(queue.has_backlog for queue in lookahead.queues):
            return False
        jobs = (job for job in self._scheduler.running if job.block.reader is None or job.at)
        busy = {job.queue for job in jobs}.intersection(lookahead.queues)
        return bool(self._scheduler.retries) or any(queue.running < queue.limit for queue in busy)

    def _probe_gil(self, tick: Tick, alone: list[StageQueue]) -> None:
        """Blame a late wake on the queue that used the CPU, or ran while the consumer waited."""
        queues = [queue for queue in self._queues if queue.runs_on is RunsOn.THREADS]
        used = {queue: (queue.cpu - self._cpu.get(queue, 0.0)) / tick.seconds for queue in queues}
        self._cpu = {queue: queue.cpu for queue in queues}
        suspects = [queue for queue in queues if queue in alone or used[queue] > _MOSTLY]
        if suspects:
            queue = max(suspects, key=lambda queue: (queue.learnt.gil.bound, used[queue]))
            if queue.learnt.gil.bound or _may_hold_gil(queue):
                interval = sys.getswitchinterval()
                queue.learnt.gil.probe(tick.now, tick.gil_delay, tick.cores_used, interval)

    def _unstall(self, queue: StageQueue, now: float, idle: float) -> None:
        if queue.narrows and idle >= _LONGEST_PREEMPTION:
            self._wide_until = now + _WIDE_SECONDS  # Reads that wait must overlap N at a time.
        if queue.learnt.gil.bound:
            if idle >= _LONGEST_PREEMPTION:
                queue.learnt.gil.refute(now)
        elif queue.learnt.limit is not None:
            queue.learnt.limit.stall(idle)

    def _judge(self, queue: StageQueue, tick: Tick) -> None:
        tally, limit, now = queue.tally, queue.learnt.limit, tick.now
        assert tally is not None
        tally.add_process_cpu(tick.cores_used * tick.seconds)
        seconds = now - tally.since
        if len(tally.jobs) + tally.retried < max(4, queue.limit) or seconds < _SHORTEST_WINDOW:
            return
        waited = self._scheduler.waited(now)
        queue.begin_tally(now, waited)
        used = sum([each.cpu for each in self._queues])
        (then, before), self._used[queue] = self._used[queue], (now, used)
        samples = tally.samples or 1
        latency = policies.typical_latency(tally.jobs or [(0.0, 1)]) + tally.collating / samples
        if queue.learnt.gil.bound:
            # Only a tally from running alone tells waiting for I/O from waiting for the GIL.
            if queue.limit == 1 and tally.cpu / samples < 0.5 * latency:
                queue.learnt.gil.refute(now)
        elif limit is not None:
            full = tally.busy > _MOSTLY * queue.limit * seconds
            loading = queue.runs_on is RunsOn.LOOP and waited > _MOSTLY * (now - self._began)
            seen = Measurement(
                seconds=seconds,
                latency=latency,
                cpu=tally.cpu / samples,
                cores_used=tally.cpu / seconds,
                pressed=full and waited - tally.waited > _NOTICEABLE_WAIT * seconds,
                retried=tally.retried / (tally.retried + tally.samples or 1),
                load=tally.process_cpu / seconds / self._cores if loading else 0.0,
                pass_cores=(used - before) / (now - then),
                computes=queue.learnt.computes,
            )
            limit.observe(seen)

    def _apply(self, queue: StageQueue, now: float) -> None:
        # Bundles save CPU but need a long look-ahead, which a consumer that trains must pay for.
        waited, meters = self._scheduler.waited(now), self._scheduler.meters
        elapsed = now - self._began - meters.first_wait
        starved = meters.batches > 1 and waited - meters.first_wait > _MOSTLY * elapsed
        bundle = queue.learnt.limit.bundle if queue.learnt.limit and starved else 1
        queue.configure(self._width_of(queue), bundle, now, waited)

    def _width_of(self, queue: StageQueue) -> int:
        width = self._search.width if self._search and _is_searched(queue) else None
        if queue.narrows and perf_counter() < self._wide_until:
            width = None
        if width is None:  # Python code beside such a step makes each of its ops wait for the GIL
            width = 0 if queue.learnt.gil.bound and self._step_needs_gil else UNLIMITED
        return min(width, _widest(queue))


def _widest(queue: StageQueue) -> int:
    tuned = queue.learnt.limit
    return 1 if queue.learnt.gil.bound else tuned.limit if tuned else queue.full_limit


def _is_searched(queue: StageQueue) -> bool:
    """Work that waits is sized by its latency, which shows sooner than its rate."""
    learnt = queue.learnt
    if queue.runs_on is not RunsOn.THREADS or queue.exclusive or queue.pacer:
        return False
    if learnt.limit is not None:
        return learnt.gil.bound or not learnt.limit.waits
    if not queue.narrows or learnt.cost is None:
        return False
    # Threads that take turns at the GIL seem to wait, but keep one core busy between them.
    cores = learnt.cpu * queue.limit / (learnt.cost or 1)
    contends = learnt.cost < _LIGHT_SECONDS and cores > _MOSTLY
    return contends or (cores > _WAITING and learnt.cpu > 0.5 * learnt.quickest)


def _may_hold_gil(queue: StageQueue) -> bool:
    """Threads that share the GIL use one core between them. Far less means that they wait."""
    tuned, tally, quickest = queue.learnt.limit, queue.tally, queue.learnt.quickest
    if tuned is None:
        return math.isinf(quickest) or queue.learnt.cpu > 0.5 * quickest
    if queue.limit < tuned.opening:
        return True
    if tuned.base is None:
        return queue.limit <= (tuned.cores or 1)  # any wider, and it has been seen to wait
    return bool(tally and tally.samples and tally.cpu / tally.samples > 0.5 * tuned.base)
