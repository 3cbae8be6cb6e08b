"""Keeps time for a pass, on a thread of its own."""

import contextlib
import itertools
import math
from queue import Empty, SimpleQueue
from time import perf_counter, process_time

from aioloader._engine.deadlines import Deadlines
from aioloader._engine.scheduler import Scheduler
from aioloader._engine.tuner import Tuner
from aioloader._options import Options
from aioloader._tuning import host
from aioloader._tuning.gil import Tick

_FIRST_TICK = 0.001
_STEADY_TICK = 0.025
_DORMANT_AFTER = 0.5
_CLOCKS = 4
"""How many workers' CPU clocks a short tick reads. No more than this run at the start."""


class Monitor:
    def __init__(self, options: Options, scheduler: Scheduler, tuner: Tuner, polls: bool) -> None:
        """`polls`: outputs may appear while their job runs, so the consumer looks each tick."""
        self._scheduler, self._polls = scheduler, polls
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._deadlines = Deadlines(options, scheduler)
        self.tuner = tuner

    def wake(self) -> None:
        self._bell.put(None)

    def run(self) -> None:
        try:
            self._keep_time()
        except BaseException as error:
            self._scheduler.fail(error)

    def _keep_time(self) -> None:
        scheduler = self._scheduler
        tick, due = _FIRST_TICK, math.inf
        last = active = perf_counter()
        cpu = process_time()
        while not scheduler.stopped:
            asleep, slept = perf_counter(), host.sleeps(all_threads=False)
            pause = max(0.0, min(tick, due - asleep))
            with contextlib.suppress(Empty):
                self._bell.get(timeout=pause)
            now, sleeps = perf_counter(), host.sleeps(all_threads=False) - slept
            with scheduler:
                jobs = scheduler.running if now - last < _STEADY_TICK else ()
                clocks = (job.worker.clock for job in itertools.islice(jobs, _CLOCKS) if job.worker)
                cpu_before, cpu = cpu, host.process_cpu(clocks)
                due = self._deadlines.meet(now)
                if now - last >= _FIRST_TICK:
                    seconds = now - last
                    cores_used = (cpu - cpu_before) / seconds
                    self.tuner.tune(Tick(now, seconds, seconds - pause, cores_used, sleeps))
                # Only the consumer may read the sampler, or move samples between segments.
                if scheduler.hungry and (self._polls or scheduler.segments[0].has_room):
                    scheduler.defer(scheduler.wake_consumer)
                if scheduler.running or due < math.inf or scheduler.waiting_since is not None:
                    active = now
                dormant = now - active > _DORMANT_AFTER
                if dormant:
                    scheduler.wake_when_busy(self.wake)
            tick = min(tick * 1.4, _STEADY_TICK)
            if dormant and not scheduler.stopped:
                self._bell.get()
                active, cpu = perf_counter(), process_time()
            last = max(now, active)
        with scheduler:
            pass  # leaving it discards the blocks of a stopped pass
