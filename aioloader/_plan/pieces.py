"""How the files of a sharded dataset are dealt to ranks, and how far a rank has read its own.

A dataset has one or more parts, and a part has numbered files of numbered records. A record's
address does not depend on the rank that reads it, so any rank can go on with any other's work.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from aioloader._plan.permutation import Permutation, mix
from aioloader._util.seeds import derive

INDEXED = -1


class Catalog(NamedTuple):
    """What a loader's pass over a sharded dataset is planned from."""

    files: tuple[int, ...]
    """The number of files in each part."""
    identity: int
    """A digest of the files' names and of the weights."""
    shuffled: bool
    contents: Callable[[], int | None]
    """Gives a digest of the files' sizes or versions. It may have to look at each file."""
    keys: tuple[int, ...] = ()
    """See `ShardProgress` for this field and the next."""
    balanced: tuple[int, ...] = ()

    @classmethod
    def of(cls, dataset: Any, shuffled: bool) -> Self:
        paths = dataset.leaf_paths if dataset.has_names else ()
        keys = tuple(derive("part", *map(repr, path)) for path in paths)
        files, balanced = dataset.file_counts, dataset.balanced_leaves
        return cls(files, dataset.identity, shuffled, dataset.contents, keys, balanced)

    def fingerprints(self) -> tuple[int, int]:
        return fingerprints(self.identity, self.contents())

    def start(self, seed: int) -> "ShardProgress":
        """The progress of a pass that has read nothing yet."""
        parts = (PartProgress(),) * len(self.files)
        return ShardProgress(seed, self.shuffled, parts, self.keys, self.balanced)


def fingerprints(identity: int | str, contents: int | None) -> tuple[int, int]:
    """The digest that a state gets now, and the one that it got if a file was missing then."""
    names = derive(identity)
    return names if contents is None else derive(identity, contents), names


class Piece(NamedTuple):
    """The records of a file from `number` on, or one rank's share of those."""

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
        """The residue and modulus of its records' numbers, for a file that is read in sequence."""
        residue, modulus = 0, 1
        for share, shares, _ in self.splits:
            residue, modulus = residue + share * modulus, modulus * shares
        return residue, modulus

    def span(self, total: int) -> range:
        """Its stretch of `total` rows or bytes, for a file that can be read from anywhere."""
        start, end = 0, total
        for share, shares, first in self.splits:
            start = min(max(start, first), end)
            start, end = (start + (end - start) * n // shares for n in (share, share + 1))
        return range(max(start, self.number), end)

    def shared(self, share: int, shares: int) -> "Piece":
        """Share number `share` of this piece, out of `shares` equal ones."""
        split = ((share, shares, self.number),) if shares > 1 else ()
        return self._replace(splits=self.splits + split)


class Stretch(NamedTuple):
    """The rows of one file from `start` up to `stop`."""

    round: int
    file: int
    stamp: int | None
    start: int
    stop: int
    name: str = ""


@functools.lru_cache(maxsize=4)
def _shuffled(count: int) -> NDArray[np.int64]:
    """Batches share one shuffle, each from another start. A sort for each would be slow."""
    return np.argsort(mix(np.arange(count, dtype=np.uint64), count))


class Rows(NamedTuple):
    """What a batch of rows was made from."""

    stretches: tuple[Stretch, ...]
    key: int | None
    """It shuffles them. Without it they stay in order."""

    def order(self) -> NDArray[np.int64] | None:
        if self.key is None:
            return None
        count = sum(stretch.stop - stretch.start for stretch in self.stretches)
        shuffled, turn = _shuffled(count), self.key % count
        return np.concatenate([shuffled[turn:], shuffled[:turn]])

    def listed(self) -> list[tuple[str, int]]:
        """Each row's file and number, in the batch's order."""
        rows = [(each.name, n) for each in self.stretches for n in range(each.start, each.stop)]
        return rows if (order := self.order()) is None else [rows[n] for n in order]


class Address(NamedTuple):
    """Where to find a sample again, and what it added to its part's `Tally`."""

    part: int
    round: int
    file: int
    stamp: int | None
    number: int
    start: int
    end: int
    """0 where offsets do not help, and `INDEXED` where `start` is a map-style part's index."""
    name: str = ""
    size: float = 1
    opens_round: bool = False
    rows: Rows | None = None
    """Where the sample is a batch of rows. The fields above are then those of its first."""

    def __repr__(self) -> str:
        place = f"the record at offset {self.start}" if self.end else f"record {self.number}"
        place = f"index {self.start}" if self.end == INDEXED else place
        place = f"the batch from row {self.number}" if self.rows else place
        return f"<{place} of {self.name}>"


class Tally(NamedTuple):
    """The sound samples that one part has given in this pass, for `stats().sources`."""

    samples: int = 0
    size: float = 0
    rounds: int = 0
    """The number of rounds that have been begun."""

    def plus(self, addresses: Iterable[Address], sign: int = 1) -> "Tally":
        sizes = [address.size for address in addresses]
        return Tally(self.samples + sign * len(sizes), self.size + sign * sum(sizes), self.rounds)

    def before(self, latest: Sequence[Address]) -> "Tally":
        """The tally as it was before `latest`, the last samples that the part gave."""
        rounds = [address.round for address in latest if address.opens_round]
        return self.plus(latest, -1)._replace(rounds=min(rounds, default=self.rounds))


class PartProgress(NamedTuple):
    round: int = 0
    queue: tuple[Piece, ...] | None = None
    """What to read before the next round, if that is not this rank's share of `round`."""
    begun: int = 0
    """How many of those pieces have been opened."""
    lanes: tuple[Piece, ...] = ()
    """What is left of the open pieces."""
    taken: int = 0
    """The records read since the files were last dealt. It keys the choice of the next lane."""
    used: float = 0
    """What the part has given towards its weight, since the weights or the ranks last changed."""
    tally: Tally = Tally()


class ShardProgress(NamedTuple):
    seed: int
    """It is the same on all ranks."""
    shuffled: bool
    parts: tuple[PartProgress, ...]
    keys: tuple[int, ...] = ()
    """In a named mix, digests of the parts' names. They seed the parts, in place of numbers."""
    balanced: tuple[int, ...] = ()
    """The numbers of the parts that have `balance=True`."""

    def key(self, part: int) -> int:
        return self.keys[part] if self.keys else part

    def file_order(self, part: int, files: int, round: int, places: Any) -> Any:
        """The files that stand at `places`, an array, in one round's order."""
        if not self.shuffled:
            return places
        return Permutation(files, derive(self.seed, "files", self.key(part)), 0, round)[places]

    def share(self, part: int, files: int, round: int, rank: int, world: int) -> tuple[Piece, ...]:
        """A rank's pieces in one round of a part."""
        rank = (rank + round) % world  # No rank is left with the small files for good.
        hand = hand_of(files, rank, world, part in self.balanced)
        order = self.file_order(part, files, round, np.array([at for at, _, _ in hand], np.int64))
        return tuple(
            Piece(round, file, splits=((share, shares, 0),) if shares > 1 else ())
            for file, (_, share, shares) in zip(order.tolist(), hand, strict=True)
        )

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


def hand_of(count: int, rank: int, world: int, balanced: bool) -> list[tuple[int, int, int]]:
    """What a rank gets of `count` pieces: each one's place, and which share of how many.

    Whole pieces are dealt in turn, and are shared only if there are fewer pieces than ranks. With
    `balanced`, those left over after the last full turn are shared too. They are taken in groups
    whose sizes divide `world`, so that every rank gets an equal share of one piece in each group.
    """
    if not balanced and 0 < count < world:
        share, place = divmod(rank, count)
        return [(place, share, len(range(place, world, count)))]
    dealt = count - count % world if balanced else count
    hand = [(place, 0, 1) for place in range(rank, dealt, world)]
    while dealt < count:
        group = next(size for size in range(count - dealt, 0, -1) if not world % size)
        hand.append((dealt + rank % group, rank // group, world // group))
        dealt += group
    return hand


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
        hand = hand_of(len(left), rank, world, part in ranks[0].balanced)
        queue = tuple(left[place].shared(share, shares) for place, share, shares in hand)
        parts.append(PartProgress(last, queue))
    return ranks[0]._replace(parts=tuple(parts))
