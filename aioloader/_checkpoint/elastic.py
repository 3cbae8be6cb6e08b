"""Makes one rank's checkpoint of a sharded dataset from those of all the ranks that saved."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from aioloader._checkpoint.fitting import check_alike
from aioloader._checkpoint.tallies import by_part, given_to_stages
from aioloader._pass.spec import Spec
from aioloader._plan.checkpoint import Checkpoint
from aioloader._plan.cursor import Cursor, Progress, SourceProgress
from aioloader._plan.held import Fetched, Held
from aioloader._plan.pieces import Address, PartProgress, ShardProgress, Tally, dealt_again
from aioloader._stages.chain import Ordered
from aioloader._stages.flat_map import Flattener

_WHOLE_LIST = "give the states that all ranks saved at one checkpoint, in the order of the ranks"


def shared_out(states: Sequence[Checkpoint], spec: Spec) -> Checkpoint:
    """Unread files are dealt afresh. What a rank's stages held goes whole to one new rank."""
    sampling = spec.sampling
    if not states:
        raise ValueError(f"the list of states is empty; {_WHOLE_LIST}")
    for state in states:
        check_alike(state, sampling, spec.options, None)
    first = min(states, key=lambda state: (state.epoch, state.cursor is None))
    if first.cursor is None:
        if any(state.epoch != first.epoch for state in states):
            raise ValueError(f"the states are from different epochs; {_WHOLE_LIST}")
        return states[sampling.rank % len(states)]
    if all(state.cursor for state in states):
        states = sorted(states, key=lambda state: state.cursor.rank if state.cursor else 0)
    cursors = [
        _in_pass(state, rank, first.cursor, len(states)) for rank, state in enumerate(states)
    ]
    if sampling.endless and len({cursor.progress.steps for cursor in cursors}) > 1:
        steps = [cursor.progress.steps for cursor in cursors]
        raise ValueError(f"the states are from different steps, {steps}; {_WHOLE_LIST}")
    cursor = cursors[sampling.rank % len(cursors)]
    if len(cursors) != sampling.world:
        cursor = replace(cursor, progress=_progress(cursors, spec))
    cursor = replace(cursor, rank=sampling.rank, world=sampling.world, even=sampling.even)
    return replace(first, cursor=cursor)


def _shards(cursor: Cursor) -> ShardProgress:
    assert cursor.progress.source.shards is not None
    return cursor.progress.source.shards


def _in_pass(state: Checkpoint, rank: int, model: Cursor, world: int) -> Cursor:
    """`state`'s cursor in `model`'s pass, which that rank may have ended, or not begun."""
    cursor, shards = state.cursor, _shards(model)
    if model.world != world:
        raise ValueError(
            f"there are {world} states from a world size of {model.world}; {_WHOLE_LIST}"
        )
    if cursor is None and state.epoch - model.epoch in (0, 1):
        ended = state.epoch > model.epoch
        parts = (PartProgress(queue=() if ended else None),) * len(shards.parts)
        progress = Progress(SourceProgress(shards=shards._replace(parts=parts)))
        if ended and model.counts_steps:
            raise ValueError(f"rank {rank} had ended its pass and others had not; {_WHOLE_LIST}")
        return replace(model, rank=rank, progress=progress)
    if cursor is None or (cursor.epoch, _shards(cursor).seed) != (model.epoch, shards.seed):
        raise ValueError(f"the states are from different epochs; {_WHOLE_LIST}")
    if (cursor.rank, cursor.world) != (rank, world):
        raise ValueError(
            f"the list has no state of rank {rank} of {world} in its place; {_WHOLE_LIST}"
        )
    return cursor


def _progress(cursors: Sequence[Cursor], spec: Spec) -> Progress:
    rank, world, catalog = spec.sampling.rank, spec.sampling.world, spec.sampling.catalog
    assert catalog is not None
    splits = any(
        not s.stage.keeps_count if isinstance(s, Ordered) else s.yields for s in spec.stages
    )
    if splits and world < len(cursors) and len({cursor.key for cursor in cursors}) > 1:
        raise ValueError(
            "the ranks drew from different seeds, so one cannot finish a sample that another's "
            "Pack or generator stage had begun. Resume on at least as many ranks, and give the "
            "loader a seed= in future"
        )
    shards = dealt_again([_shards(cursor) for cursor in cursors], catalog.files, rank, world)
    adopted = [cursor.progress for cursor in cursors[rank::world]]
    held = _held([cursor.progress.held for cursor in cursors], spec)
    tallies = _tallies([given_to_stages(cursor.progress) for cursor in cursors], held, spec)
    parts = tuple(p._replace(tally=t) for p, t in zip(shards.parts, tallies, strict=True))
    return Progress(
        SourceProgress(shards=shards._replace(parts=parts)),
        held,
        errors=sum(progress.errors for progress in adopted),
        steps=cursors[0].progress.steps,
    )


def _tallies(ranks: list[list[Tally]], held: Held | None, spec: Spec) -> list[Tally]:
    """Each old rank's counts go to one new rank, so that their sum over the ranks goes on."""
    ahead = by_part(held, held.pending if held else ())
    tallies = []
    for part, old in enumerate(zip(*ranks, strict=True)):
        adopted = old[spec.sampling.rank :: spec.sampling.world]
        samples, size = sum(t.samples for t in adopted), sum(t.size for t in adopted)
        rounds = max([*(t.rounds for t in old), *(a.round + 1 for a in ahead[part])])
        tallies.append(Tally(samples, size, rounds).plus(ahead[part]))
    return tallies


def _held(ranks: Sequence[Held | None], spec: Spec) -> Held | None:
    rank, world = spec.sampling.rank, spec.sampling.world
    everyone, adopted = list(filter(None, ranks)), list(filter(None, ranks[rank::world]))
    fetches = [held.fetches[0] for held in everyone]
    addresses = {
        at: a._replace(opens_round=False)
        for fetched in fetches
        for at, a in zip(fetched.positions, fetched.indices, strict=True)
    }
    unused = {position: addresses[position] for held in everyone for position in held.pending}
    pending = _share_of(unused, rank, world)
    if not (adopted or pending):
        return None
    stages: list[Any] = [
        *(
            stage.stage.open(0) if isinstance(stage, Ordered) else Flattener
            for stage in spec.holding
        ),
        spec.batcher(),
    ]
    kept = [at for held in adopted for at in held.fetches[0].positions if at not in unused]
    positions = [*dict.fromkeys(kept), *pending]
    return Held(
        tuple(
            stage.joined([held.snapshots[number] for held in adopted])
            for number, stage in enumerate(stages)
        ),
        pending,
        (Fetched(positions, [addresses[at] for at in positions]),),
    )


def _share_of(samples: dict[int, Address], rank: int, world: int) -> tuple[int, ...]:
    """Give a rank a stretch of each round's samples, so that earlier rounds still come first."""
    first: dict[int, int] = {}
    for address in samples.values():
        first[address.part] = min(address.round, first.get(address.part, address.round))
    rounds = defaultdict[int, list[int]](list)
    for position, address in samples.items():
        rounds[address.round - first[address.part]].append(position)
    return tuple(
        position
        for _, some in sorted(rounds.items())
        for position in some[len(some) * rank // world : len(some) * (rank + 1) // world]
    )
