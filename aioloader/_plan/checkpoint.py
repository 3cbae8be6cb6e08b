"""A loader's progress at one moment. `_checkpoint.formats` has its stored forms."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from aioloader._plan.cursor import Cursor
from aioloader._plan.next_seeds import NextSeeds
from aioloader._plan.pieces import fingerprints
from aioloader._shape import Path, Sharded, identity_of, is_sharded


class NamedPart(NamedTuple):
    """One dataset inside a named `Mix`, which a later mix finds again by its path."""

    path: Path
    fingerprint: int
    share: float
    by_size: bool


def named_parts(dataset: Sharded) -> tuple[NamedPart, ...]:
    if not dataset.has_names:
        return ()
    parts = zip(dataset.leaf_paths, dataset.leaves, dataset.proportions, strict=True)
    by_size = dataset.size_of_sample is not None
    return tuple(
        NamedPart(path, fingerprints_of(leaf)[0], share, by_size) for path, leaf, share in parts
    )


def fingerprints_of(leaf: Any) -> tuple[int, int]:
    return fingerprints(identity_of(leaf), leaf.contents() if is_sharded(leaf) else None)


@dataclass(frozen=True, slots=True)
class Checkpoint:
    length: int | None
    seed: int | None
    epoch: int
    """The epoch that `cursor` is in or, without one, the next to begin."""
    base_seed: int | None
    generators: list[Any]
    sampler_state: Any
    cursor: Cursor | None
    apart: bool = False
    dataset_epoch: int | None = None
    """What the loader last told the dataset."""
    dataset_state: Any = None
    carried: tuple[Any, ...] = ()
    """The states of persistent workers' copies, between passes."""
    files: int | None = None
    """The identity of a sharded dataset."""
    parts: tuple[NamedPart, ...] = ()
    next_seeds: NextSeeds | None = None
