"""What the consumer is told about samples that failed or that it still waits for."""

import logging
import traceback
from collections import Counter
from collections.abc import Callable, Sequence

from aioloader._engine.errors import described
from aioloader._engine.scheduler import Scheduler
from aioloader._engine.work import Action, Fault, Job
from aioloader._stats.meters import Failure, Meters
from aioloader._util.errors import drop_frames

_STACKS_SHOWN = 5

_log = logging.getLogger("aioloader")
_causes: list[Callable[[], list[str]]] = []


def explain_timeouts_with(causes: Callable[[], list[str]]) -> None:
    """`causes` gives a sentence for each wait that no stack would show, such as for a store."""
    _causes.append(causes)


def log(faults: Sequence[Fault], meters: Meters) -> None:
    """Log samples that were dropped or replaced."""
    for fault in faults:
        error, (index,) = described(fault), fault.indices
        action = "dropped" if fault.action is Action.DROP else "replaced"
        text = "".join(traceback.format_exception(error))
        _log.warning("%s index %r after an error in %s:\n%s", action, index, fault.stage, text)
        drop_frames(error)
        meters.note_failure(Failure(index, error, fault.stage))


def count(faults: Sequence[Fault]) -> int:
    """A sample whose substitute failed too counts once."""
    return sum(not fault.again for fault in faults)


def too_many(errors: int, most: int, meters: Meters) -> RuntimeError:
    causes = Counter(type(failure.error).__name__ for failure in meters.failures)
    examples = {type(failure.error).__name__: failure for failure in reversed(meters.failures)}
    summary = "".join(
        f"\n  {times} x {name}, first at index {examples[name].index!r}: {examples[name].error}"
        for name, times in causes.most_common()
    )
    return RuntimeError(
        f"{errors} samples have failed in this epoch, more than max_errors={most}. "
        f"Fix the causes, or raise max_errors:{summary}"
    )


def timed_out(scheduler: Scheduler, seconds: float) -> RuntimeError:
    """Say which indices the next batch lacks, and where each is stuck."""
    with scheduler.lock:
        heads = [segment.blocks[0] for segment in reversed(scheduler.segments) if segment.blocks]
        block = next((head for head in heads if not head.ready), None)
        jobs = sorted(scheduler.running, key=lambda job: job.began)
        jobs = [job for job in jobs if job.block is block] or jobs
        stuck = [(job, _unfinished(job)) for job in jobs]
        what: object = []
        if block is not None:
            what = [block.indices[s] for s in block.slots if not block.finished[s]] or block.indices
    awaited = f"indices {what!r:.600}"
    if block is not None and block.reader is not None and not what:
        awaited = f"worker {block.reader}'s stream"
    lines = [f"AioLoader timed out after {seconds} seconds, waiting for {awaited}."]
    lines += [line for causes in _causes for line in causes()]
    stacks: dict[str, list[str]] = {}
    for job, indices in stuck:
        if job.worker is not None:
            stage = " or ".join(job.step.names)
            where = f"{stage} of {indices or 'the next item'!r:.200} on {job.worker.name}"
            stacks.setdefault(job.worker.stack(), []).append(where)
    for stack, places in list(stacks.items())[:_STACKS_SHOWN]:
        lines.append(f"The {'; '.join(places):.600} is at:\n{stack.rstrip()}")
    if not stuck:
        lines.append("No fetch is running: a worker is starting, or a retry is waiting its turn.")
    return RuntimeError("\n".join(lines))


def _unfinished(job: Job) -> list[object]:
    block = job.block
    return [block.indices[slot] for slot in job.slots if job.step.whole or not block.finished[slot]]
