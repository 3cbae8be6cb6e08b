"""Warnings for a pass under `steps=` that will read some of a sharded dataset and not the rest."""

from typing import Any

import numpy as np

from aioloader._plan.pieces import ShardProgress
from aioloader._shape import is_sharded
from aioloader._util.errors import warn

_MOST_REPEATED = 0.05


def warn_of_unread_ends(dataset: Any, parts: tuple[int, ...]) -> None:
    """`parts` are those of which the last pass finished no file."""
    for part in parts:
        if is_sharded(shards := dataset.leaves[part]):
            warn(
                f"steps= ended the last pass before any file of {shards!r} was read to its "
                "end. Each pass starts at the beginning of its files, so their later samples "
                "will never come. Make steps= the length of the whole run, or use smaller files"
            )


def warn_of_unequal_shares(dataset: Any, start: ShardProgress, world: int) -> None:
    """A rank with a small share repeats data while one with a large share is in its first round."""
    for part, (leaf, weight) in enumerate(zip(dataset.leaves, dataset.proportions, strict=True)):
        if not (weight and is_sharded(leaf)) or part in start.balanced:
            continue
        (files,) = leaf.file_counts
        sizes = np.array(leaf.file_sizes() or [1] * files, float)
        repeated = repeated_share(sizes[start.file_order(part, files, 0, np.arange(files))], world)
        if repeated <= _MOST_REPEATED:
            continue
        fixes = ["pass balance=True to Shards"] if files % world else []
        if repeated - repeated_share(np.ones(files), world) > _MOST_REPEATED or not fixes:
            fixes.append("make the files more alike in size")
        warn(
            f"{world} ranks get unequal shares of {leaf!r}, so about {repeated:.0%} of it will "
            f"come again before the rest has come once. To even them out, {' and '.join(fixes)}"
        )


def repeated_share(sizes: Any, world: int) -> float:
    """What ranks of equal speed read twice before all is read once, as a share of the whole.

    `sizes` is an array of the files' sizes, in the order in which they are dealt.
    """
    places = np.arange(max(len(sizes), world))
    files = places % len(sizes)
    shares = np.bincount(places % world, sizes[files] / np.bincount(files)[files])
    return float(shares.max() * world / shares.sum() - 1) if shares.any() else 0.0
