"""What the consumer is told about samples that failed or that it still waits for."""

import logging
import traceback
from collections import Counter

from aioloader._engine.board import Board
from aioloader._engine.work import Batch, Job
from aioloader._errors import drop_frames
from aioloader._options import Options
from aioloader._plan.cursor import Cursor
from aioloader._stats.meters import Meters

_STACKS_SHOWN = 5

_log = logging.getLogger("aioloader")


def account(batch: Batch, options: Options, cursor: Cursor, meters: Meters) -> Exception | None:
    """Log the batch's failures, in order. Return an error if the pass should not just go on."""
    action = "dropped" if options.on_error == "drop" else "replaced"
    for slot in sorted(batch.failures):
        for failure in batch.failures[slot]:
            text = "".join(traceback.format_exception(failure.error))
            _log.warning(
                "%s index %r after an error in %s:\n%s", action, failure.index, failure.stage, text
            )
            drop_frames(failure.error)
            meters.failures.append(failure)
    error = None
    if cursor.errors + len(batch.failures) > options.max_errors:
        causes = Counter(type(failure.error).__name__ for failure in meters.failures)
        examples = {type(failure.error).__name__: failure for failure in reversed(meters.failures)}
        summary = "".join(
            f"\n  {count} x {name}, first at index {examples[name].index!r}: {examples[name].error}"
            for name, count in causes.most_common()
        )
        error = RuntimeError(
            f"{cursor.errors + len(batch.failures)} samples have failed in this epoch, more than "
            f"max_errors={options.max_errors}. Fix the causes, or raise max_errors:{summary}"
        )
    elif batch.empty and cursor.world > 1:
        error = RuntimeError(
            f"every sample of a batch was dropped ({batch.indices!r:.200}), so rank {cursor.rank} "
            "would take fewer steps than the others. Use on_error='replace', which keeps step"
        )
    if error is not None:
        error.__cause__ = meters.failures[-1].error
    return error


def timed_out(board: Board, seconds: float) -> RuntimeError:
    """Say which indices the next batch lacks, and where each is stuck."""
    with board.lock:
        batch = board.window[0] if board.window else Batch(0, [], ())
        awaited = [i for i, done in zip(batch.indices, batch.finished, strict=False) if not done]
        jobs = sorted(board.running, key=lambda job: (job.batch is not batch, job.began))
        jobs = [job for job in jobs if job.batch is batch] or jobs
        stuck = [(job, _unfinished(job), job.hand) for job in jobs]
    what = f"indices {awaited or batch.indices!r:.600}"
    if batch.stream is not None and not awaited:
        what = f"worker {batch.stream}'s stream"
    lines = [f"AioLoader timed out after {seconds} seconds, waiting for {what}."]
    stacks: dict[str, list[str]] = {}
    for job, indices, hand in stuck:
        if hand is not None:
            where = f"{job.step.stage} of {indices or 'the next item'!r:.200} on {hand.name}"
            stacks.setdefault(hand.stack(), []).append(where)
    for stack, places in list(stacks.items())[:_STACKS_SHOWN]:
        lines.append(f"The {'; '.join(places):.600} is at:\n{stack.rstrip()}")
    if not stuck:
        lines.append("No fetch is running: a worker is starting, or a retry is waiting its turn.")
    return RuntimeError("\n".join(lines))


def _unfinished(job: Job) -> list[object]:
    batch = job.batch
    return [batch.indices[s] for s in job.slots if not (job.step.divisible and batch.finished[s])]
