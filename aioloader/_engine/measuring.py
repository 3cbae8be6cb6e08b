"""Books a finished job: for the statistics, and for the tuning of its lane."""

import itertools

from aioloader._engine.tuning import chunk_size
from aioloader._engine.work import Job, Outcome, Step, Venue
from aioloader._stats.meters import Meters, Span

_COMPUTING = 15
"""Samples that only compute gain nothing from being spread out, so their chunks are longer."""


def measure(job: Job, outcome: Outcome, meters: Meters) -> float:
    """Called under the board's lock. Return the size of a sample, or 0 if it was not taken."""
    job.lane.finished += 1
    job.lane.cpu += outcome.cpu
    if job.lane.tally is not None:
        job.lane.tally.cpu += outcome.cpu
    if outcome.took:
        _measure_flight(job, outcome, meters)
    else:
        _measure_job(job, outcome, meters)
    for took, slot in outcome.slow:
        meters.note_slow(took, job.batch.positions[slot], job.batch.indices[slot])
    whole = job.step is Step.COLLATE or job.step is Step.GATHER
    return outcome.bytes / (len(job.batch.indices) or 1) if whole else outcome.bytes


def _measure_job(job: Job, outcome: Outcome, meters: Meters) -> None:
    lane, step, indices = job.lane, job.step, job.batch.indices
    seconds = outcome.ended - job.began
    failed = outcome.error is not None
    count = (len(outcome.values) + failed if step.divisible else len(indices)) or 1
    if step is Step.COLLATE:
        meters.stages["collate"].record(1, seconds, 1 if lane.venue is Venue.LOOP else lane.limit)
    else:
        meters.stages[step.stage].record(count, seconds, lane.limit)
    if step.divisible:
        if lane.chunk_seconds and not failed:
            cost = (seconds if outcome.computed is None else outcome.computed) / count
            lane.tuned.cost = cost = (cost + (lane.tuned.cost or cost)) / 2
            computing = outcome.cpu > 0.75 * seconds and cost > lane.chunk_seconds / 4
            lane.chunk = chunk_size(cost, lane.chunk_seconds * (_COMPUTING if computing else 1))
        if len(job.slots) == 1 and seconds > meters.slow_from:
            outcome.slow = ((seconds, job.slots[0]),)
    if (tally := lane.tally) is not None:
        tally.busy += seconds
        if not job.queued:
            tally.collating += seconds
        elif not failed:
            tally.samples += count
            if job.began >= lane.changed:
                tally.jobs.append((seconds, count))
    if meters.spans is not None and job.hand is not None:
        if step.divisible:
            indices = [indices[slot] for slot in job.slots[:count]]
        meters.spans.append(Span(step.stage, job.hand.name, job.began, outcome.ended, indices))


def _measure_flight(job: Job, outcome: Outcome, meters: Meters) -> None:
    lane, took = job.lane, outcome.took
    meters.stages["fetch"].record_each(took, lane.limit)
    if max(took) > meters.slow_from:
        pairs = zip(took, job.slots, strict=True)
        outcome.slow = [pair for pair in pairs if pair[0] > meters.slow_from]
    if (tally := lane.tally) is not None:
        tally.busy += sum(took)
        tally.samples += len(took)
        if min(outcome.began) < lane.changed:
            took = [
                t for began, t in zip(outcome.began, took, strict=True) if began >= lane.changed
            ]
        tally.jobs += zip(took, itertools.repeat(1))
