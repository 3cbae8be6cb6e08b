"""How the files of a sharded dataset are dealt to ranks, and how far a rank has read its own.

A dataset has one or more parts, and a part has numbered files of numbered records. A record's
address does not depend on the rank that reads it, so any rank can go on with any other's work.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from aioloader._plan.permutation import Permutation
from aioloader._util.seeds import derive

INDEXED = -1


class Catalog(NamedTuple):
    """What a loader's pass over a sharded dataset is planned from."""

    files: tuple[int, ...]
    """How many each part has."""
    identity: int
    """A digest of the files' names and of the weights."""
    shuffled: bool
    contents: Callable[[], int | None]
    """Gives a digest of what else is known of the files. It may have to look at each."""

    def fingerprints(self) -> tuple[int, int]:
        """What a state has if it is saved now, and if it was saved while a file was missing."""
        contents, names = self.contents(), derive(self.identity)
        return names if contents is None else derive(self.identity, contents), names


class Piece(NamedTuple):
    """The records of a file from `number` on, or where ranks share it, one rank's."""

    round: int
    file: int
    number: int = 0
    offset: int = 0
    """Where record `number` begins, in a format that can start there."""
    splits: tuple[tuple[int, int, int], ...] = ()
    """For each time that it was shared out: which share, of how many, from which number on."""
    stamp: int | None = None
    """Tells whether the file has changed, once some of it has been read."""

    def turns(self) -> tuple[int, int]:
        """Where records can only be counted off: the residue and modulus of its numbers."""
        residue, modulus = 0, 1
        for share, shares, _ in self.splits:
            residue, modulus = residue + share * modulus, modulus * shares
        return residue, modulus

    def span(self, total: int) -> range:
        """Where reading can begin at any of `total` numbers: its own, which lie together."""
        start, end = 0, total
        for share, shares, first in self.splits:
            start = min(max(start, first), end)
            start, end = (start + (end - start) * n // shares for n in (share, share + 1))
        return range(max(start, self.number), end)


class Address(NamedTuple):
    """Where to find a sample again."""

    part: int
    round: int
    file: int
    stamp: int | None
    number: int
    start: int
    end: int
    """0 where offsets do not help, and `INDEXED` where `start` is a map-style part's index."""
    name: str = ""

    def __repr__(self) -> str:
        place = f"the record at offset {self.start}" if self.end else f"record {self.number}"
        place = f"index {self.start}" if self.end == INDEXED else place
        return f"<{place} of {self.name}>"


class PartProgress(NamedTuple):
    round: int = 0
    queue: tuple[Piece, ...] | None = None
    """What to read before the next round, if that is not this rank's share of `round`."""
    begun: int = 0
    """How many of those pieces have been opened."""
    lanes: tuple[Piece, ...] = ()
    """What is left of the open ones."""
    taken: int = 0


class ShardProgress(NamedTuple):
    seed: int
    """The same on all ranks."""
    shuffled: bool
    parts: tuple[PartProgress, ...]

    def share(self, part: int, files: int, round: int, rank: int, world: int) -> tuple[Piece, ...]:
        """A rank's pieces in one round of a part."""
        rank = (rank + round) % world  # so that none is left with the small files for good
        order = np.arange(rank, files, world) if files >= world else np.arange(files)
        if self.shuffled:
            order = Permutation(files, derive(self.seed, "files", part), 0, round)[order]
        pieces = tuple(Piece(round, file) for file in order.tolist())
        return pieces if files >= world else deal(pieces, rank, world)

    def barely_read(self) -> tuple[int, ...]:
        """The parts of which every file that has been opened is still open."""
        return tuple(
            number
            for number, own in enumerate(self.parts)
            if not own.round and own.queue is None and 0 < own.begun == len(own.lanes)
        )

    def queue(self, part: int, files: int, rank: int, world: int) -> tuple[Piece, ...]:
        own = self.parts[part]
        return self.share(part, files, own.round, rank, world) if own.queue is None else own.queue


def deal(pieces: Sequence[Piece], rank: int, world: int) -> tuple[Piece, ...]:
    """Whole pieces in turn. Where there are too few, ranks share a piece."""
    if not 0 < len(pieces) < world:
        return tuple(pieces[rank::world])
    turn, number = divmod(rank, len(pieces))
    piece, sharers = pieces[number], len(range(number, world, len(pieces)))
    split = ((turn, sharers, piece.number),) if sharers > 1 else ()
    return (piece._replace(splits=piece.splits + split),)


def dealt_again(
    ranks: Sequence[ShardProgress], files: Sequence[int], rank: int, world: int
) -> ShardProgress:
    """Pool what `ranks` have left, to the end of the furthest round, and deal that to `world`."""
    parts = []
    for part, count in enumerate(files):
        last = max(progress.parts[part].round for progress in ranks)
        left: list[Piece] = []
        for before, progress in enumerate(ranks):
            own = progress.parts[part]
            left += own.lanes + progress.queue(part, count, before, len(ranks))[own.begun :]
            for round in range(own.round + 1, last + 1):
                left += progress.share(part, count, round, before, len(ranks))
        left.sort(key=lambda piece: (piece.round, not piece.number))
        parts.append(PartProgress(last, deal(left, rank, world)))
    return ranks[0]._replace(parts=tuple(parts))
