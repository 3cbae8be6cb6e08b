"""Groups a rank's units into the blocks of a map-style pass."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from aioloader._plan.cursor import Mark, covers
from aioloader._plan.orders import Units
from aioloader._plan.sampling import Sampling


class Planned(NamedTuple):
    indices: list[Any]
    positions: Sequence[int]
    """Each sample's place in the epoch, counted over all ranks. It keys the sample's draws."""
    mark: Mark
    neighbours: Sequence[Any]
    """`indices` with those that were delivered before a resume."""


def joined(blocks: Sequence[Planned]) -> Planned:
    if len(blocks) == 1:
        return blocks[0]
    indices = [index for block in blocks for index in block.indices]
    positions = [position for block in blocks for position in block.positions]
    return Planned(indices, positions, blocks[-1].mark._replace(first=blocks[0].mark.first), ())


def plan_batches(units: Units, sampling: Sampling) -> Iterator[Planned]:
    """Yield the blocks that the cursor does not count as delivered."""
    progress, world = units.cursor.progress.source, sampling.world
    end, samples = progress.anchor, progress.samples
    origin = units.cursor.start + sampling.rank
    delivered = [span for span in progress.done if span[1] > progress.anchor]
    whole_batches, least = sampling.order == "batch_sampler", sampling.least
    while len((taken := units.take()).units) >= least:
        indices = neighbours = list(taken.units[0]) if whole_batches else taken.units
        first, end = end, end + len(taken.units)
        position = origin + samples * world
        positions: Sequence[int] = range(position, position + len(indices) * world, world)
        samples += len(indices)
        if delivered and first < delivered[-1][1]:
            slots = [unit - first for unit in range(first, end) if not covers(delivered, unit)]
            if not slots:
                continue
            if not whole_batches:
                indices, positions = [indices[s] for s in slots], [positions[s] for s in slots]
        yield Planned(indices, positions, Mark(first, end, samples, taken.sampler), neighbours)
        if taken.sampler.exhausted:
            return
