"""What comes due with time: retries, paced starts, timeouts and hedges."""

import functools
import math

from aioloader._engine.scheduler import Scheduler
from aioloader._engine.work import Job
from aioloader._options import Options
from aioloader._tuning import policies

_HEDGE_GRAIN = 0.01
_MOST_COPIES = 2
_SOONEST = 0.0005


class Deadlines:
    """Called by the monitor, under the scheduler's lock."""

    def __init__(self, options: Options, scheduler: Scheduler) -> None:
        self._options, self._scheduler = options, scheduler
        self._hedge_after, self._hedge_review = math.inf, 0.0
        self._copies: dict[Job, int] = {}
        """How often each job has been hedged. A copy counts as having been, as often as may be."""

    def meet(self, now: float) -> float:
        """Do what has come due, and return when the next thing will."""
        scheduler, options = self._scheduler, self._options
        due = math.inf
        if options.hedge and now >= self._hedge_review:
            self._hedge_after = policies.hedge_after(scheduler.meters.stages["fetch"].recent)
            self._hedge_review = now + (0.1 if self._hedge_after < math.inf else 0.0)
        if options.guarded:
            soonest = min(self._hedge_after, options.sample_timeout or math.inf)
            for job in list(scheduler.running):  # oldest first
                if now < job.began + soonest:
                    due = min(due, max(job.began + soonest, now + _HEDGE_GRAIN))
                    break
                if job.step.fetches and job in scheduler.running:
                    due = min(due, self._guard(job, now))
            for job in [
                job
                for job in self._copies
                if not (job in scheduler.running or job in scheduler.hedges.twins)
            ]:
                del self._copies[job]
        scheduler.retries.release(now)
        for queue in scheduler.queues:
            if queue.pacer is not None and queue.peek() is not None:
                # A start that is due now is being made, and the next is then one interval away.
                start = queue.pacer.due if queue.pacer.due > now else now + 0.5 / queue.pacer.rate
                due = min(due, max(start, now + _SOONEST))
        return min(due, scheduler.retries.due)

    def _guard(self, job: Job, now: float) -> float:
        limit = self._options.sample_timeout or math.inf
        if now >= job.began + limit:
            self._scheduler.defer(functools.partial(self._time_out, job, limit))
            return now + _HEDGE_GRAIN  # to see to its retry
        return min(job.began + limit, self._hedge(job, now) if self._options.hedge else math.inf)

    def _time_out(self, job: Job, limit: float) -> None:
        error = TimeoutError(f"a fetch took longer than sample_timeout={limit} seconds")
        if job.worker is not None:
            error.add_note(f"It was stuck at:\n{job.worker.stack()}")
        caught = self._scheduler.policy.catches(error)
        with self._scheduler:
            self._scheduler.time_out(job, error, caught)

    def _hedge(self, job: Job, now: float) -> float:
        """Start a copy of a slow `job`, or a new copy in place of one that is slow as well."""
        meters, copy = self._scheduler.meters, self._scheduler.hedges.twins.get(job)
        copies = self._copies.get(job, 0)
        if copies >= _MOST_COPIES or (copy is not None and copy.worker is None):
            return math.inf
        samples = len(job.slots) or 1
        slow_at = (copy or job).began + self._hedge_after * samples * (1 + copies)
        if now < slow_at:
            return max(slow_at, now + _HEDGE_GRAIN)
        fetches = meters.stages["fetch"].count // samples
        overdue = (now - slow_at) / max(slow_at - job.began, _HEDGE_GRAIN)
        if policies.may_hedge(meters.hedges, fetches, overdue):
            self._copies[self._scheduler.hedge(job)] = _MOST_COPIES
            self._copies[job] = copies + 1
        return math.inf
