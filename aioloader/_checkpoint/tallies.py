"""Counts what each part of a `Mix` has delivered: what it has given, less what is still held."""

from collections import defaultdict
from collections.abc import Iterable

from aioloader._pass.spec import Spec
from aioloader._plan.cursor import Cursor, Progress
from aioloader._plan.held import Held, numbers_in, settled
from aioloader._plan.pieces import Address, Tally
from aioloader._stages.chain import Ordered
from aioloader._stats.report import SourceStats


def sources_of(cursor: Cursor | None, spec: Spec) -> dict[str | int, SourceStats]:
    """The value of `stats().sources`. A nested mix counts as one part."""
    by_label: dict[str | int, list[Tally]] = {label: [] for label in spec.dataset.part_labels}
    if cursor is not None and cursor.layout == spec.sampling.layout:
        tallies = _delivered(settled(cursor.progress), spec)
        for path, tally in zip(spec.dataset.leaf_paths, tallies, strict=True):
            by_label[path[0]].append(tally)
    return {
        label: SourceStats(
            samples=sum(tally.samples for tally in tallies),
            size=sum(tally.size for tally in tallies),
            rounds=max((tally.rounds for tally in tallies), default=0),
        )
        for label, tallies in by_label.items()
    }


def given_to_stages(progress: Progress) -> list[Tally]:
    """Each part's tally, without the samples that the reader had read ahead of the stages."""
    assert progress.source.shards is not None
    ahead = by_part(progress.held, progress.held.pending if progress.held else ())
    return [part.tally.before(ahead[n]) for n, part in enumerate(progress.source.shards.parts)]


def _delivered(progress: Progress, spec: Spec) -> list[Tally]:
    tallies = given_to_stages(progress)
    if progress.held is None:
        return tallies
    *snapshots, batcher = progress.held.snapshots
    # The only input that a generator stage holds is one that it has begun to give out.
    waiting = [
        stage.stage.untouched(snapshot)
        for stage, snapshot in zip(spec.holding, snapshots, strict=True)
        if isinstance(stage, Ordered)
    ]
    held = by_part(progress.held, set(numbers_in([*waiting, batcher])))
    return [tally.plus(held[number], -1) for number, tally in enumerate(tallies)]


def by_part(held: Held | None, numbers: Iterable[int]) -> defaultdict[int, list[Address]]:
    """The addresses of those of `numbers` that are positions of held samples, by their part."""
    found = defaultdict[int, list[Address]](list)
    if held is not None:
        addresses = dict(zip(held.fetches[0].positions, held.fetches[0].indices, strict=True))
        for address in filter(None, map(addresses.get, numbers)):
            found[address.part].append(address)
    return found
