"""How far a pass has come, counted in what the consumer has received.

Progress is immutable and a cursor moves by one assignment, so a state is whole at any moment at
which a signal handler may ask for it.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from aioloader._plan.pieces import ShardProgress
from aioloader._util.seeds import derive

Span = tuple[int, int]


class SamplerMark(NamedTuple):
    """Where a sampler stands after some of its units."""

    state: Any = None
    iterator: Any = None
    exhausted: bool = False


class Mark(NamedTuple):
    """The part of a map-style pass that one block covers."""

    first: int
    end: int
    samples: int
    sampler: SamplerMark


class Snapshot(NamedTuple):
    """A stream's own account of where it stood after `items` items."""

    items: int
    dataset: Any
    iterator: Any = None
    ended: bool = False
    """The stream stood between two iterations, not inside one."""
    round: int = 0
    digest: int = 0
    generators: dict[str, Any] | None = None
    """The global generators that outlast an item, or `None` if that is not known."""
    first: int = 0
    opening: frozenset[str] = frozenset()
    """See `ItemRngContext`."""


class ReaderMark(NamedTuple):
    """Where one reader of a stream stands. It resumes by replaying from its snapshot, if any."""

    items: int = 0
    snapshot: Snapshot | None = None
    ended: bool = False
    round: int = 0
    digest: int | None = None
    """A digest of a fixed selection of the items so far."""
    last: int | None = None
    """The digest of the latest item."""


class SourceProgress(NamedTuple):
    """Counts are of this rank's units: indices, or the batches of a custom batch sampler."""

    done: tuple[Span, ...] = ()
    """Sorted, disjoint ranges of delivered units."""
    anchor: int = 0
    """Every unit before this one is delivered. The next two fields describe that point."""
    samples: int = 0
    sampler: SamplerMark = SamplerMark()
    copies: tuple[Any, ...] = ()
    """The state of each reader's copy of a map-style dataset."""
    streams: tuple[ReaderMark, ...] = ()
    turn: int = 0
    shards: ShardProgress | None = None

    def after(self, mark: Mark) -> Self:
        done = _merged([*self.done, (mark.first, mark.end)])
        if done[0][0] == 0 and done[0][1] >= mark.end:
            return type(self)(done, mark.end, mark.samples, mark.sampler, self.copies)
        return self._replace(done=done)


class Progress(NamedTuple):
    source: SourceProgress = SourceProgress()
    held: Any = None
    """What the stages between source and batch hold: see `_plan.held`."""
    errors: int = 0
    steps: int = 0
    serial: int = 0
    """Orders the progress that threads which share an iterator report."""
    contents: Any = None
    """What the latest batch was made from, as `_plan.origins` reads it. It is never stored."""


@dataclass
class Cursor:
    """What a pass was planned with, and its progress."""

    epoch: int
    key: int
    """Seeds the draws of samples and batches."""
    worker_seed: int
    order: str
    rank: int
    world: int
    in_order: bool
    workers: int = 1
    start: int = 0
    """Units that all ranks together had used when the world size last changed."""
    sampler_epoch: int | None = None
    shuffle_seed: int | None = None
    draws: dict[str, Any] = field(default_factory=dict)
    """The global generators that the sampler draws from, as they were before it began."""
    apart: bool = False
    """An earlier pass's draws were not all handed back, so going on from the global generators
    would repeat them. After its first batch, the sampler draws from streams of `key`."""
    generators: list[Any] = field(default_factory=list)
    """The sampler's generator objects, as they were before it began."""
    head: list[int] | None = None
    """The count and a checksum of the sampler's first units."""
    unopened: bool = False
    """The pass was saved before its first `next`, so its opening draws are still to be made."""
    share: Span | None = None
    """The rank and world size of a stream that takes its own share."""
    pipe_seed: int | None = None
    even: bool = True
    counts_steps: bool = False
    layout: tuple[str, ...] = ()
    """The stages that hold samples back."""
    dataset_state: Any = None
    """The dataset's own state as the pass began."""
    progress: Progress = field(default_factory=Progress)
    previous: Progress | None = None
    """The progress as it was before the latest batch."""
    reading: bool = False
    """The consumer has asked for a batch that it has not received."""

    @property
    def draw_key(self) -> int:
        """Ranks of a stream that takes its own share count items alike, and must not draw alike."""
        return derive(self.key, "rank", self.share[0]) if self.share and self.share[0] else self.key

    @property
    def reader_seed(self) -> int:
        """A pipe may draw before it shards, so its readers' seeds are the same on all ranks."""
        rank = self.share[0] if self.share and self.pipe_seed is None else 0
        return derive(self.worker_seed, "rank", rank) >> 1 if rank else self.worker_seed

    def begin_read(self) -> None:
        self.reading = True

    def advance(self, progress: Progress) -> None:
        now = self.progress
        if progress.serial > now.serial:
            if progress.steps > now.steps:
                self.previous = now
            self.progress, self.reading = progress, False

    def take_back(self, progress: Progress) -> None:
        """Undo `advance`, for a batch that an interrupt kept from the consumer."""
        if self.progress is progress and self.previous is not None:
            self.progress, self.reading = self.previous, True


class StreamMark:
    """Named by loaders that the first release pickled."""

    items: int
    state: Any
    ended: bool


def readers_differ(saved: int, now: int) -> str:
    return (
        f"the state is from {saved} reader(s) of the dataset and this loader has {now}. "
        f"Each reader has a position of its own, so resume with num_workers={saved}"
    )


def covers(ranges: Sequence[Span], unit: int) -> bool:
    after = bisect.bisect_right(ranges, unit, key=lambda span: span[0])
    return after > 0 and unit < ranges[after - 1][1]


def _merged(spans: list[Span]) -> tuple[Span, ...]:
    merged: list[Span] = []
    for first, end in sorted(spans):
        if merged and first <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        else:
            merged.append((first, end))
    return tuple(merged)
