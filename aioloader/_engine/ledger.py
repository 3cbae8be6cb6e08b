"""What an outcome means for its batch: the next step, a retry, a substitute or an error."""

import heapq
import itertools
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from aioloader._engine.tuning import backoff
from aioloader._engine.work import Batch, Job, Lane, Outcome, Step
from aioloader._errors import annotated
from aioloader._options import Options
from aioloader._seeds import derive
from aioloader._stats.meters import Failure, Meters

_MOST_SUBSTITUTES = 32


class Ledger:
    """Called under the board's lock. It queues follow-up jobs and marks batches ready."""

    def __init__(
        self,
        options: Options,
        meters: Meters,
        key: int,
        substitutes: Sequence[Any],
        lane_for: Callable[[Any], Lane],
        cpu: Lane,
    ) -> None:
        self._options, self._meters, self._key = options, meters, key
        self._substitutes = substitutes
        self._lane_for, self._cpu = lane_for, cpu
        self._transforms = options.transform is not None
        self._order = itertools.count()
        self.retries: list[tuple[float, int, Job]] = []
        """A heap by due time, which the governor empties."""

    def settle(self, job: Job, outcome: Outcome) -> Job | None:
        """Return the batch's collate job if it has become due."""
        batch, step = job.batch, job.step
        if step.divisible:
            self._settle_chunk(job, outcome)
        elif step is Step.GATHER and outcome.error is not None:
            job.lane.put(Job(batch, Step.FETCH, job.slots, job.lane))  # to find the bad index
            return None
        elif outcome.error is not None:
            self._fail(job, job.slots, outcome.error)
        elif step is Step.COLLATE or step is Step.GATHER:
            batch.value, batch.bytes, batch.ready = outcome.values, outcome.bytes, True
            return None
        else:
            batch.items = outcome.values
            self._fetched(batch, range(len(batch.indices)))
        return self._advance(batch)

    def _settle_chunk(self, job: Job, outcome: Outcome) -> None:
        batch, count = job.batch, len(outcome.values)
        done = job.slots[:count]
        if isinstance(done, range):
            batch.items[done.start : done.stop] = outcome.values
        else:
            for slot, value in zip(done, outcome.values, strict=True):
                batch.items[slot] = value
        if job.step is Step.FETCH:
            self._fetched(batch, done)
        else:
            self._finished(batch, done)
        if outcome.error is not None:
            self._fail(job, job.slots[count : count + 1], outcome.error)
            count += 1
        if count < len(job.slots):
            job.lane.put(Job(batch, job.step, job.slots[count:], job.lane), urgent=True)

    def _fetched(self, batch: Batch, slots: Sequence[int]) -> None:
        batch.unfetched -= len(slots)
        if self._transforms:
            batch.fetched += slots
        else:
            self._finished(batch, slots)

    def _finished(self, batch: Batch, slots: Sequence[int]) -> None:
        batch.unfinished -= len(slots)
        if isinstance(slots, range):
            batch.finished[slots.start : slots.stop] = b"\1" * len(slots)
        else:
            for slot in slots:
                batch.finished[slot] = 1

    def _advance(self, batch: Batch) -> Job | None:
        failed = batch.error is not None
        if batch.fetched and (
            len(batch.fetched) >= self._cpu.chunk or not batch.unfetched or failed
        ):
            self._cpu.put(Job(batch, Step.TRANSFORM, batch.fetched, self._cpu))
            batch.fetched = []
        if failed:
            # An earlier slot may still fail, and the first error is the one to report.
            batch.ready = batch.finished.find(0, 0, batch.error_slot) < 0
        elif not batch.unfinished:
            if len(batch.dropped) < len(batch.indices) or not (batch.dropped or batch.empty):
                return Job(batch, Step.COLLATE, range(len(batch.indices)), self._cpu)
            batch.empty = batch.ready = True
        return None

    def _fail(self, job: Job, slots: Sequence[int], error: BaseException) -> None:
        batch, step, options = job.batch, job.step, self._options
        caught = step not in (Step.COLLATE, Step.READ) and options.catches(error)
        if caught and step is not Step.TRANSFORM and job.attempt < options.retries:
            self._retry(Job(batch, step, slots, job.lane, job.attempt + 1))
            return
        if caught and options.on_error != "raise" and step is Step.FETCH_BATCH:
            for slot in slots:  # one call each, to find the bad ones; the retries are spent
                job.lane.put(Job(batch, Step.FETCH, [slot], job.lane, job.attempt))
            return
        error = annotated(error, _place(job, slots))
        slot = slots[0] if step.divisible else 0
        if caught and options.on_error != "raise":
            failures = batch.failures.setdefault(slot, [])
            if len(failures) < _MOST_SUBSTITUTES:
                failures.append(Failure(batch.indices[slot], error, step.stage))
                self._skip(batch, slot, step is Step.FETCH, len(failures))
                return
            error.add_note(f"aioloader: {len(failures)} substitutes in a row failed as well")
        if batch.error is None or slot < batch.error_slot:
            batch.error, batch.error_slot = error, slot

    def _retry(self, job: Job) -> None:
        now = perf_counter()
        jitter = derive(job.batch.number, int(now * 1e9)) / 2**63
        heapq.heappush(self.retries, (now + backoff(job.attempt, jitter), next(self._order), job))
        self._meters.retries += 1
        if job.lane.tally is not None:
            job.lane.tally.retried += 1

    def _skip(self, batch: Batch, slot: int, unfetched: bool, failures: int) -> None:
        if self._options.on_error == "drop":
            batch.unfetched -= unfetched
            batch.dropped.add(slot)
            self._finished(batch, [slot])
            return
        choices = self._substitutes or batch.indices
        choice = derive(self._key, "substitute", batch.positions[slot], failures) % len(choices)
        batch.indices[slot] = choices[choice]
        batch.unfetched += not unfetched
        lane = self._lane_for(choices[choice])
        lane.put(Job(batch, Step.FETCH, [slot], lane), urgent=True)


def _place(job: Job, slots: Sequence[int]) -> str:
    batch, stage = job.batch, f"in the {job.step.stage} stage"
    indices = [batch.indices[slot] for slot in slots]
    if batch.stream is not None:
        items = f" at item {getattr(batch.mark, 'items', 0)}"
        if job.step is not Step.READ:
            items = f" at item {indices[0]}" if len(indices) == 1 else f" at items {indices!r:.400}"
        return f"{stage},{items} of worker {batch.stream}'s stream"
    if job.step.divisible:
        return f"{stage}, at index {indices[0]!r:.400}"
    return f"{stage}, at indices {indices!r:.400}"
