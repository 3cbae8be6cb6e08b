"""Groups a rank's units into the batches of a map-style pass."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from aioloader._plan.cursor import Cursor, Mark, covers
from aioloader._plan.orders import Units
from aioloader._plan.sampling import Sampling


class Planned(NamedTuple):
    indices: list[Any]
    positions: Sequence[int]
    """Each sample's place in the epoch, counted over all ranks. It keys the sample's draws."""
    mark: Mark


def plan_batches(units: Units, sampling: Sampling, cursor: Cursor) -> Iterator[Planned]:
    """Yield the batches that `cursor` does not count as delivered."""
    end, samples, world = cursor.anchor, cursor.samples, sampling.world
    origin = cursor.start + sampling.rank
    delivered = [list(span) for span in cursor.done if span[1] > cursor.anchor]
    whole_batches = sampling.order == "batch_sampler"
    least = sampling.batch_size if sampling.drop_last and sampling.batch_size else 1
    while len((taken := units.take()).units) >= least:
        indices = list(taken.units[0]) if whole_batches else taken.units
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
        yield Planned(indices, positions, Mark(first, end, samples, *taken[1:]))
        if taken.exhausted:
            return
