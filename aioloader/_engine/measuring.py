"""Books a job that has ended: for the statistics, and for tuning. It runs under the lock."""

from aioloader._engine.admission import RunsOn
from aioloader._engine.lookahead import Lookahead
from aioloader._engine.work import Job, Outcome
from aioloader._stats.meters import Meters


def measure(
    job: Job, outcome: Outcome, now: float, cpu: float, lookahead: Lookahead, meters: Meters
) -> None:
    block, step, queue, seconds = job.block, job.step, job.queue, now - job.began
    unfinished = outcome.error is not None or outcome.parked
    samples = (len(block.indices) if step.whole else len(outcome.values) + unfinished) or 1
    queue.record(job, outcome, seconds, cpu, samples)
    if block.collate is None:
        block.took(seconds)
    if outcome.size and (size := outcome.size / samples) != lookahead.sample_bytes:
        lookahead.note_size(size, final=job.at >= len(block.steps) - 1)
    if step is block.collate and not step.fetches:
        meters.note_job(
            step.names, (), 1, seconds, 1 if queue.runs_on is RunsOn.LOOP else queue.limit
        )
    elif outcome.shares:
        meters.note_job(step.names, outcome.shares, samples, seconds, queue.limit)
    else:
        meters.stages[step.name].record(samples - outcome.parked, seconds, queue.limit)
    if seconds > meters.slow_from and not step.whole:
        for took, slot in [(seconds, job.slots[0])] if len(job.slots) == 1 else outcome.slow:
            if took > meters.slow_from:
                meters.note_slow(took, block.positions[slot], block.indices[slot])
    if meters.spans is not None and job.worker is not None:
        slots = range(len(block.indices)) if step.whole else job.slots[:samples]
        indices = [block.indices[slot] for slot in slots]
        meters.note_span(step.names, outcome.shares, job.worker.name, job.began, now, indices)
