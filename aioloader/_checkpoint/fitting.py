"""Whether a loader can go on from a checkpoint exactly, and what must change if it can."""

from dataclasses import replace

from aioloader._options import Options
from aioloader._plan.checkpoint import Checkpoint
from aioloader._plan.cursor import Cursor, Progress, ReaderMark, SourceProgress, readers_differ
from aioloader._plan.sampling import Sampling


def check_alike(
    saved: Checkpoint, sampling: Sampling, options: Options, length: int | None
) -> None:
    """Raise unless `saved` is from a loader like this one, on whatever rank."""
    cursor, catalog = saved.cursor, sampling.catalog
    if saved.files not in (catalog.fingerprints() if catalog else [None]):
        raise ValueError(
            "the state is from other data: a file has been added, removed, renamed or changed, "
            "Shards has another batch=, or a Mix has other parts or weights, which only a Mix "
            "with named parts allows. To start an epoch of the new data, use set_epoch() instead"
        )
    shards = cursor.progress.source.shards if cursor else None
    if shards and catalog and shards.shuffled != catalog.shuffled:
        raise ValueError(
            f"the state was saved with shuffle={shards.shuffled}; make the loader the same way"
        )
    if shards and catalog and shards.balanced != catalog.balanced:
        raise ValueError(
            "the state was saved with another balance= for its Shards, which deals the files in "
            "another way; make them the same way until this pass has ended"
        )
    if saved.length != length:
        raise ValueError(
            f"the state is from a dataset of length {saved.length} and this one has length "
            f"{length}; to start an epoch of the new data, use set_epoch() instead"
        )
    if saved.seed != options.seed:
        raise ValueError(
            f"the state was saved with seed={saved.seed} and this loader has seed={options.seed}; "
            "make the loader with the same seed"
        )
    if cursor is not None and cursor.order != sampling.order:
        raise ValueError(
            f"the state is from a pass in {cursor.order!r} order and this loader's is "
            f"{sampling.order!r}; make it with the same shuffle, sampler and shard arguments"
        )
    states = cursor.generators if cursor else saved.generators
    if len(states) != len(sampling.generators(options)):
        raise ValueError(
            f"the state has {len(states)} generator(s) and this loader has "
            f"{len(sampling.generators(options))}; make it with the same generator= and sampler"
        )
    workers = options.num_workers or 1
    if saved.carried and len(saved.carried) != workers:
        raise ValueError(readers_differ(len(saved.carried), workers))
    if cursor is None:
        return
    _check_stages(cursor, sampling)
    if options.steps is not None and cursor.progress.steps > options.steps:
        raise ValueError(
            f"the state is from step {cursor.progress.steps} of its pass, and this loader has "
            f"steps={options.steps}; give it at least as many"
        )


def fitted(
    saved: Checkpoint, sampling: Sampling, options: Options, length: int | None, awaited: bool
) -> Checkpoint:
    """Return `saved` as this rank needs it, or raise."""
    check_alike(saved, sampling, options, length)
    if (cursor := saved.cursor) is None:
        return saved
    workers = options.num_workers or 1
    # An async stream, or one that is read serially, has one reader at any worker count.
    readers = len(cursor.progress.source.streams or cursor.progress.source.copies)
    if readers and not awaited and workers not in (readers, cursor.workers):
        raise ValueError(readers_differ(readers, workers))
    if (cursor.rank, cursor.world) != (sampling.rank, sampling.world):
        cursor = _on_other_rank(cursor, sampling)
    if cursor.share not in (None, sampling.share):
        cursor = _on_other_share(cursor, sampling)
    return replace(saved, cursor=replace(cursor, in_order=cursor.in_order and options.in_order))


def _check_stages(cursor: Cursor, sampling: Sampling) -> None:
    if cursor.layout != sampling.layout:
        saved, now = (", ".join(side.layout) or "none" for side in (cursor, sampling))
        raise ValueError(
            f"the stages that hold samples back were [{saved}] and are now [{now}]; make the "
            "loader with the same transform=, budget= and max_wait=, or start a new epoch"
        )
    for name, saved_with, has in (
        ("steps=", cursor.counts_steps, sampling.endless),
        (
            "even=False",
            not (cursor.even or sampling.catalog),
            not (sampling.even or sampling.catalog),
        ),
    ):
        if saved_with != has:
            raise ValueError(
                f"the state was saved with{'out' * has} {name}; make the loader the same way"
            )
    if cursor.layout and cursor.progress.source.copies:
        raise ValueError(
            "reading this dataset changes its state_dict(), so the samples that the stages held "
            "cannot be read again. Make __getitem__ depend on the index alone, or resume from a "
            "state saved between epochs"
        )


def _check_in_step(cursor: Cursor, rank: int, world: int) -> None:
    """Ranks that are in step have equal counts, so one rank's cursor tells where all are."""
    progress = cursor.progress
    causes = {
        "in_order=False": not cursor.in_order,
        "even=False": not cursor.even,
        "stages that hold samples back": progress.held is not None,
        "a dataset whose state changes as it is read": bool(progress.source.copies),
    }
    for cause in filter(causes.get, causes):
        raise ValueError(
            f"the state is from rank {rank} of {world} with {cause}, where each rank's progress "
            "differs; load each rank's own state, at the same world size"
        )


def _worlds_differ(saved: int, now: int) -> ValueError:
    return ValueError(
        f"the state is from world size {saved} and this loader has {now}; only a map-style "
        "dataset split by shard= can change it"
    )


def _on_other_rank(cursor: Cursor, sampling: Sampling) -> Cursor:
    if sampling.catalog is not None:
        raise ValueError(
            f"the state is from rank {cursor.rank} of {cursor.world}, and this is rank "
            f"{sampling.rank} of {sampling.world}. Each rank reads its own files, so load this "
            "rank's own state, or at any world size a list of all ranks' states"
        )
    _check_in_step(cursor, cursor.rank, cursor.world)
    start, progress = cursor.start, cursor.progress
    if cursor.world != sampling.world:
        if sampling.order == "stream" or (sampling.world > 1 and not sampling.split):
            raise _worlds_differ(cursor.world, sampling.world)
        start += progress.source.anchor * cursor.world
        progress = progress._replace(source=SourceProgress(sampler=progress.source.sampler))
    # Where each rank has a sampler of its own, the saved head describes the other rank's.
    head = cursor.head if sampling.split else None
    return replace(
        cursor, rank=sampling.rank, world=sampling.world, start=start, head=head, progress=progress
    )


def _on_other_share(cursor: Cursor, sampling: Sampling) -> Cursor:
    """Another rank's snapshots describe other data, so this rank replays as many items."""
    assert cursor.share is not None
    rank, world = cursor.share
    if sampling.share is None or sampling.share[1] != world:
        raise _worlds_differ(world, sampling.share[1] if sampling.share else 1)
    _check_in_step(cursor, rank, world)
    source = cursor.progress.source
    if len(source.streams) > 1 and any(mark.ended for mark in source.streams):
        raise ValueError(
            f"the state is from rank {rank}, where a worker's stream had ended, so it does not "
            "tell where this rank's workers were; load each rank's own state"
        )
    streams = tuple(ReaderMark(mark.items) for mark in source.streams)
    progress = Progress(source._replace(streams=streams), None, *cursor.progress[2:])
    return replace(cursor, share=sampling.share, progress=progress)
