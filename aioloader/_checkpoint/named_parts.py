"""Fits a checkpoint of a named `Mix` to one with other weights, or with parts added or removed."""

from dataclasses import replace

from aioloader._pass.spec import Spec
from aioloader._plan.checkpoint import Checkpoint, NamedPart, fingerprints_of, named_parts
from aioloader._plan.cursor import Cursor
from aioloader._plan.held import Fetched, Held, numbers_in
from aioloader._plan.pieces import PartProgress
from aioloader._stages.chain import Ordered
from aioloader._stages.pack import Pack


def with_these_parts(saved: Checkpoint, spec: Spec) -> Checkpoint:
    """Return `saved` as `spec`'s mix would have saved it. Any other checkpoint stays as it is."""
    catalog = spec.sampling.catalog
    if catalog is None or not (saved.parts and spec.dataset.has_names):
        return saved
    parts = named_parts(spec.dataset)
    places = {part.path: place for place, part in enumerate(parts)}
    moved = {old: places[part.path] for old, part in enumerate(saved.parts) if part.path in places}
    if not moved:
        raise ValueError(
            f"the state is from a Mix of {_names(saved.parts)}, and this one has none of those "
            f"parts but {_names(parts)}. To start an epoch of the new data, use set_epoch() instead"
        )
    for old, new in moved.items():
        if saved.parts[old].fingerprint not in fingerprints_of(spec.dataset.leaves[new]):
            raise ValueError(
                f"the state is from other data: part {_names([parts[new]])} of the Mix has another "
                "length, or a file of it has been added, removed, renamed or changed. To read that "
                "part from its start, give it a new name"
            )
    cursor = saved.cursor
    # A cursor from other stages is refused later, with a message that says so.
    if cursor is not None and cursor.layout == spec.sampling.layout:
        cursor = _renumbered(cursor, saved.parts, parts, moved, spec)
    return replace(saved, cursor=cursor, parts=parts, files=catalog.fingerprints()[0])


def _renumbered(
    cursor: Cursor,
    before: tuple[NamedPart, ...],
    now: tuple[NamedPart, ...],
    moved: dict[int, int],
    spec: Spec,
) -> Cursor:
    """`moved` gives the new number of each part that stays, by its old number."""
    progress, catalog = cursor.progress, spec.sampling.catalog
    shards = progress.source.shards
    assert shards is not None and catalog is not None
    kept = {new: shards.parts[old] for old, new in moved.items()}
    parts = [kept.get(number, PartProgress()) for number in range(len(now))]
    if _weights(before) != _weights(now):
        # The new proportions hold from here on. No part catches up on the past.
        parts = [part._replace(used=0) for part in parts]
    balanced = {moved[old] for old in shards.balanced if old in moved}
    balanced |= set(catalog.balanced) - kept.keys()
    shards = shards._replace(
        parts=tuple(parts), keys=catalog.keys, balanced=tuple(sorted(balanced))
    )
    held = progress.held and _held_without_removed(progress.held, before, moved, spec)
    source = progress.source._replace(shards=shards)
    return replace(cursor, progress=progress._replace(source=source, held=held))


def _weights(parts: tuple[NamedPart, ...]) -> dict[object, tuple[str, bool]]:
    return {part.path: (f"{part.share:.12g}", part.by_size) for part in parts if part.share}


def _held_without_removed(
    held: Held, before: tuple[NamedPart, ...], moved: dict[int, int], spec: Spec
) -> Held:
    """The snapshots still name a removed part's samples, which the source then leaves out."""
    fetched = held.fetches[0]
    addresses = dict(zip(fetched.positions, fetched.indices, strict=True))
    kept = {at: a._replace(part=moved[a.part]) for at, a in addresses.items() if a.part in moved}
    packs = [isinstance(s, Ordered) and isinstance(s.stage, Pack) for s in spec.holding]
    if any(packs) and len(kept) < len(addresses):
        packed = set(numbers_in(held.snapshots[packs.index(True) + 1 :]))
        if gone := {addresses[at].part for at in packed & (addresses.keys() - kept.keys())}:
            raise ValueError(
                f"a stage after Pack holds blocks in which samples of "
                f"{_names([before[part] for part in sorted(gone)])} lie among those of other "
                "parts. Keep it in the Mix with a weight of 0, so that they can be made again"
            )
    pending = tuple(at for at in held.pending if at in kept)
    return Held(held.snapshots, pending, (Fetched(list(kept), list(kept.values())),))


def _names(parts: tuple[NamedPart, ...] | list[NamedPart]) -> str:
    return ", ".join(dict.fromkeys(repr(part.path[0]) for part in parts))
