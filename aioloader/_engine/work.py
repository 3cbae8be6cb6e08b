"""Blocks of samples, the jobs on them and their outcomes. The scheduler's lock guards them."""

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from aioloader._engine.protocols import Entry, Step, Worker
    from aioloader._engine.queue import StageQueue


class Action(enum.Enum):
    """What becomes of a failure."""

    RETRY = enum.auto()
    DIVIDE = enum.auto()
    DROP = enum.auto()
    REPLACE = enum.auto()
    RAISE = enum.auto()


class Fault(NamedTuple):
    error: BaseException
    action: Action
    stage: str
    indices: Sequence[Any]
    whole: bool = False
    """It is the failure of all of `indices` together."""
    reader: int | None = None
    """Whose stream the indices count items of."""
    again: int = 0
    """How many samples had failed in the same place before this substitute."""


class Route(NamedTuple):
    """What a block goes through."""

    segment: int
    steps: tuple["Step", ...]
    collate: "Step | None" = None
    """Makes a batch of the block. Without it, the samples go on one by one, and fail so."""
    repeatable: bool = False
    """The first step can be run again."""
    fallback: "Route | None" = None
    """Does the same with a fetch for each sample, to find or replace one that fails."""


class Read(NamedTuple):
    """What a stream's block turned out to hold."""

    indices: list[int]
    positions: Sequence[int]
    mark: Any
    """Becomes the block's `mark`."""


class Block:
    """Samples that go through a segment together. A slot is one sample's place in it."""

    def __init__(
        self,
        number: int,
        route: Route,
        indices: list[Any],
        positions: Sequence[int],
        mark: Any = None,
        *,
        request: Any = None,
        entries: Sequence[tuple[int, "Entry"]] = (),
        keys: Sequence[Any] | None = None,
        reader: int | None = None,
        only: Sequence[int] | None = None,
        neighbours: Sequence[Any] = (),
        values: list[Any] | None = None,
        size: float = 0.0,
    ) -> None:
        """`reader` must do its first step. Slots not in `only` are idle."""
        self.number, self.reader, self.neighbours = number, reader, neighbours
        self.mark = mark
        """What the pass needs to resume after this block: the source's own record of where it
        stands, or the trail of a batcher's block. A stream's block has none until it is read."""
        self.request = request
        """What a stream's or sharded dataset's reader is asked to put in this block."""
        self.entries = entries
        """In a segment between two ordered stages, what came from the earlier one, by slot."""
        self.keys = keys
        """In a batcher's block, the samples' keys."""
        self.substitutes: dict[int, Any] = {}
        """By position, the index that is read in place of one that failed."""
        self.segment, self.steps, self.collate, self.repeatable, self.fallback = route
        self.faults: dict[int, list[Fault]] = {}
        self.gone: set[int] = set()
        """Slots that have no sample."""
        self.error: Fault | None = None
        """Fails the whole block."""
        self._error_slot = 0
        self.outputs: dict[int, Any] = {}
        """By slot, for a step that streams."""
        self.scratch: dict[str, Any] = {}
        """For its steps to share. Use only `setdefault`, which needs no lock."""
        self.read_at = self.seconds = 0.0
        self._only_faults = False
        self.value: Any = None
        self.ready = self.released = False
        self._lay_out(indices, positions, only, values, size)

    def _lay_out(
        self,
        indices: list[Any],
        positions: Sequence[int],
        only: Sequence[int] | None = None,
        values: list[Any] | None = None,
        size: float = 0.0,
    ) -> None:
        count, steps = len(indices), len(self.steps)
        self.indices, self.positions = indices, positions
        self.slots: Sequence[int] = range(count) if only is None else only
        self.values: Any = [None] * (count if steps else 0) if values is None else values
        self.finished = bytearray(count)
        self.unfinished = len(self.slots) if steps else 0
        self._counts = [len(self.slots)] + [0] * steps
        """How many slots are at each step, and then how many are through."""
        self._sizes = [size] + [0.0] * steps
        self.waiting: dict[int, list[int]] = {}
        self.size = size

    def was_read(self, read: Read, now: float) -> None:
        self._lay_out(read.indices, read.positions)
        self.mark, self.read_at = read.mark, now

    def fall_back(self) -> None:
        if (route := self.fallback) is not None:
            gathered, self.fallback = not self.steps, None
            self.steps, self.collate = route.steps, route.collate
            if gathered:
                self._lay_out(self.indices, self.positions)

    def carry(self, faults: list[Fault]) -> None:
        """Take along the failures of earlier segments. One that is raised must come last."""
        self._only_faults = not self.indices
        if faults and faults[-1].action is Action.RAISE:
            *faults, self.error = faults
        if faults:
            self.faults[0] = faults

    @property
    def is_empty(self) -> bool:
        """It makes no batch. A batch sampler's empty batch does."""
        left_out = self.gone or self.read_at or self._only_faults
        return bool(left_out) and len(self.gone) == len(self.indices)

    @property
    def streaming(self) -> bool:
        """Whether some of it can be taken before it is ready."""
        return bool(self.steps and self.steps[-1].streams and self.indices)

    def store(self, at: int, slots: Sequence[int], values: Any, size: float) -> None:
        """`slots` have been through step `at`, which made `values` of `size` bytes in all."""
        if self.steps[at].whole:
            self.values = values  # from __getitems__, it may be a batch already
        elif type(slots) is range:
            self.values[slots.start : slots.stop] = values
        else:
            for slot, value in zip(slots, values, strict=True):
                self.values[slot] = value
        self._move(at, at + 1, len(slots), size)
        if at + 1 < len(self.steps):
            self.waiting.setdefault(at + 1, []).extend(slots)
        elif type(slots) is range:
            self.finished[slots.start : slots.stop] = b"\1" * len(slots)
        else:
            for slot in slots:
                self.finished[slot] = 1

    def _move(self, at: int, to: int, count: int, size: float) -> None:
        freed = self._sizes[at] * count / (self._counts[at] or 1)
        self._counts[at] -= count
        self._counts[to] += count
        self._sizes[at] -= freed
        self._sizes[to] += size
        self.size += size - freed
        self.unfinished = len(self.slots) - self._counts[-1]

    def took(self, seconds: float) -> None:
        self.seconds += seconds

    def grow(self, size: float) -> None:
        self.size += size

    def restart(self, at: int, slots: Sequence[int]) -> None:
        """Send `slots` from step `at` back to the first."""
        self._move(at, 0, len(slots), 0.0)
        for slot in slots:
            self.values[slot] = None

    def substitute(self, slot: int, index: Any) -> None:
        self.substitutes[self.positions[slot]] = index
        self.indices = [*self.indices[:slot], index, *self.indices[slot + 1 :]]

    def record(self, slot: int, fault: Fault) -> None:
        self.faults.setdefault(slot, []).append(fault)

    def leave_out(self, at: int, slot: int) -> None:
        self._move(at, len(self.steps), 1, 0.0)
        self.values[slot] = None
        self.gone.add(slot)
        self.finished[slot] = 1

    def fail(self, fault: Fault, slot: int = 0) -> None:
        if self.error is None or slot < self._error_slot:
            self.error, self._error_slot = fault, slot

    @property
    def failed(self) -> bool:
        """An earlier slot may still fail, and the first error is the one to report."""
        return self.error is not None and self.finished.find(0, 0, self._error_slot) < 0

    def has_before(self, at: int) -> bool:
        """Whether any slot has yet to reach step `at`."""
        return any(self._counts[: min(at, len(self.steps))])

    def due(self) -> Iterator["Job"]:
        """Jobs for the slots that wait for a step, once there are enough or no more will come."""
        for at in list(self.waiting):
            queue = self.steps[at].queue
            enough = len(self.waiting[at]) >= queue.chunk
            if enough or self.error is not None or not any(self._counts[:at]):
                slots = self.waiting.pop(at)
                whole = len(slots) == len(self.slots)
                yield Job(self, at, self.steps[at], self.slots if whole else slots, queue)

    def open_outputs(self, slot: int, outputs: Any) -> Any:
        """Needs no lock. A retry finds the outputs of the attempt before it."""
        return self.outputs.setdefault(slot, outputs)

    def take_samples(self) -> Any:
        """For the job that collates."""
        samples, self.values = self.values, None
        return [s for n, s in enumerate(samples) if n not in self.gone] if self.gone else samples

    def take_sample(self, slot: int) -> Any:
        value, self.values[slot] = self.values[slot], None
        return value

    def collated(self, value: Any, size: float) -> None:
        self.value, self.size, self.values = value, size, None

    def set_ready(self) -> None:
        self.ready, self.scratch = True, {}

    def release(self) -> None:
        self.released = True

    def discard(self) -> None:
        """Parked jobs and tracebacks refer back to it."""
        self.outputs, self.faults, self.error = {}, {}, None

    def hand_over(self) -> tuple[Any, Fault | None, list[Fault]]:
        """Give up the batch and the failures, since an idle worker may still hold the block."""
        value, error, self.value, faults = self.value, self.error, None, []
        if self.faults or error is not None:
            faults = [fault for slot in sorted(self.faults) for fault in self.faults[slot]]
            self.values, self.faults, self.error = [None] * len(self.indices), {}, None
        return value, error, faults


class Job:
    """Step number `at` of `block`, for `slots`."""

    __slots__ = (
        *("at", "attempt", "began", "block", "collates"),
        *("pin", "queue", "slots", "step", "worker"),
    )

    def __init__(
        self,
        block: Block,
        at: int,
        step: "Step",
        slots: Sequence[int],
        queue: "StageQueue",
        attempt: int = 0,
        pin: str | None = None,
    ) -> None:
        self.block, self.at, self.step, self.slots, self.queue = block, at, step, slots, queue
        self.attempt = attempt
        self.pin = pin
        """The only worker that may run it."""
        self.worker: Worker | None = None
        self.began = 0.0
        self.collates = False
        """It finishes all of its block, so its worker may make the batch in the same job."""

    def again(self, slots: Sequence[int], attempt: int = 0, pin: str | None = None) -> "Job":
        return Job(self.block, self.at, self.step, slots, self.queue, attempt, pin)

    def moved_to(self, queue: "StageQueue") -> "Job":
        return Job(self.block, self.at, self.step, self.slots, queue)

    def split_off(self, count: int) -> "Job":
        slots, self.slots = self.slots[:count], self.slots[count:]
        return Job(self.block, self.at, self.step, slots, self.queue, self.attempt)

    def begin(self, worker: "Worker", now: float, collates: bool) -> None:
        self.worker, self.began, self.collates = worker, now, collates


@dataclass(slots=True)
class Outcome:
    """`values` are for the job's first slots. The next failed or parked, the rest not tried."""

    values: Any
    size: float = 0.0
    error: BaseException | None = None
    stage: str | None = None
    """Which of the step's stages failed, if not the first."""
    parked: bool = False
    """The next slot has made as many outputs as may wait, and goes on when they are taken."""
    read: Read | None = None
    slow: Sequence[tuple[float, int]] = ()
    """Seconds and slot of samples that stood out."""
    shares: Sequence[float] = ()
    """The seconds spent in each of the step's stages."""
    computed: float | None = None
    """Seconds that an executor spent on the work itself."""
    fatal: bool = False
    """`error` ends the pass."""
    batch: "Outcome | None" = None
    """What came of collating `values` in the same job."""
    collating: float = 0.0
    """The seconds that that took."""

    def with_batch(self, batch: "Outcome", seconds: float) -> None:
        self.batch, self.collating = batch, seconds

    def of_stages(self, shares: Sequence[float], failed: str) -> "Outcome":
        self.shares, self.stage = shares, failed
        return self
