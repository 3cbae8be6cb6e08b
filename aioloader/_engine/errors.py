"""What becomes of a job that fails, and how a failure is described."""

from collections.abc import Sequence
from typing import Any

from aioloader._engine.work import Action, Block, Fault, Job, Outcome
from aioloader._options import Options
from aioloader._util.errors import annotated
from aioloader._util.seeds import derive

_MOST_SUBSTITUTES = 32


class ErrorPolicy:
    def __init__(self, options: Options, key: int, substitutes: Sequence[Any]) -> None:
        self._options, self._key, self._substitutes = options, key, substitutes

    def catches(self, error: BaseException) -> bool:
        """It may run the exception's own code, so call it outside the lock."""
        return self._options.catches(error)

    def skips(self, error: BaseException) -> bool:
        return self._options.on_error != "raise" and self.catches(error)

    def apply(self, job: Job, slots: Sequence[int], outcome: Outcome, caught: bool) -> Action:
        """Note the failure of `slots` in their block. What is to be run again is left to do."""
        assert outcome.error is not None
        block, step = job.block, job.step
        slot = 0 if step.whole else slots[0]
        action = self._decide(job, slot, caught)
        if action in (Action.DIVIDE, Action.REPLACE):
            block.fall_back()
        if action in (Action.RETRY, Action.DIVIDE):
            return action
        indices = [outcome.read.mark.items] if outcome.read else [block.indices[s] for s in slots]
        stage, reader = outcome.stage or step.name, block.reader if block.read_at else None
        again = 0 if step.whole else len(block.faults.get(slot, ()))
        fault = Fault(outcome.error, action, stage, indices, step.whole, reader, again)
        if action is Action.RAISE and (step.whole or block.collate is not None):
            block.fail(fault, slot)
            return action
        block.record(slot, fault)
        if action is Action.REPLACE:
            block.substitute(slot, self._substitute(block, slot))
        else:
            block.leave_out(job.at, slot)
        return action

    def _decide(self, job: Job, slot: int, caught: bool) -> Action:
        block, step = job.block, job.step
        if step is block.collate:
            return Action.DIVIDE if step.fetches else Action.RAISE
        if caught and job.attempt < step.retries:
            return Action.RETRY
        if step.whole and step.skippable and block.collate is None:
            return Action.DIVIDE  # samples go on one by one, and so only the bad ones fail
        if not (caught and step.skippable) or self._options.on_error == "raise":
            return Action.RAISE
        if step.whole:
            return Action.DIVIDE
        if self._options.on_error == "drop" or block.segment or step.streams:
            return Action.DROP  # batches are made later, so the next sample takes its place
        spent = len(block.faults.get(slot, ())) >= _MOST_SUBSTITUTES
        return Action.RAISE if spent else Action.REPLACE

    def _substitute(self, block: Block, slot: int) -> Any:
        """The index for a slot whose latest failure has been recorded."""
        choices, failures = self._substitutes or block.neighbours, len(block.faults[slot])
        choice = derive(self._key, "substitute", block.positions[slot], failures)
        return choices[choice % len(choices)]


def described(fault: Fault) -> BaseException:
    """Return the fault's error, with a note that says where it was raised."""
    if not (fault.indices or fault.whole):
        return annotated(fault.error, f"in the {fault.stage}")
    stage, indices = f"in the {fault.stage} stage", list(fault.indices)
    if fault.reader is not None:
        items = f"item {indices[0]}" if len(indices) == 1 else f"items {indices!r:.400}"
        place = f"at {items} of worker {fault.reader}'s stream"
    else:
        place = f"at indices {indices!r:.400}" if fault.whole else f"at index {indices[0]!r:.400}"
    error = annotated(fault.error, f"{stage}, {place}")
    if fault.again >= _MOST_SUBSTITUTES:
        error.add_note(f"aioloader: {_MOST_SUBSTITUTES} substitutes in a row failed as well")
    return error
