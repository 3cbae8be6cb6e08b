"""How far a pass has come, counted in what the consumer has received."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Mark(NamedTuple):
    """The part of a map-style pass that one batch covers."""

    first: int
    end: int
    samples: int
    sampler_state: Any
    exhausted: bool


@dataclass(slots=True)
class StreamMark:
    """Where one reader of an iterable dataset stands."""

    items: int = 0
    state: Any = None
    ended: bool = False


@dataclass(slots=True)
class Cursor:
    """Counts are of this rank's units: indices, or the batches of a custom batch sampler."""

    epoch: int
    key: int
    """Seeds the draws of samples and batches."""
    worker_seed: int
    order: str
    rank: int
    world: int
    in_order: bool
    start: int = 0
    """Units that all ranks together had used when the world size last changed."""
    done: list[list[int]] = field(default_factory=list)
    """Sorted, disjoint ranges of delivered units."""
    anchor: int = 0
    """Every unit before this one is delivered. The next three fields describe that point."""
    samples: int = 0
    sampler_state: Any = None
    exhausted: bool = False
    errors: int = 0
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
    streams: list[StreamMark] = field(default_factory=list)
    turn: int = 0
    workers: int = 1

    def deliver(self, mark: Mark) -> None:
        if len(self.done) == 1 and self.done[0][1] == mark.first:
            self.done[0][1] = mark.end
        else:
            self._merge(mark.first, mark.end)
        if self.done[0][0] == 0 and self.done[0][1] >= mark.end:
            _, self.anchor, self.samples, self.sampler_state, self.exhausted = mark

    def _merge(self, first: int, end: int) -> None:
        merged: list[list[int]] = []
        for span in sorted([*self.done, [first, end]]):
            if merged and span[0] <= merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], span[1])
            else:
                merged.append(span)
        self.done = merged


def covers(ranges: Sequence[list[int]], unit: int) -> bool:
    after = bisect.bisect_right(ranges, unit, key=lambda span: span[0])
    return after > 0 and unit < ranges[after - 1][1]
