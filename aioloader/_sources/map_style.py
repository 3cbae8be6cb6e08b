"""A map-style dataset as a source: plans blocks of indices, and counts those that have gone on."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from aioloader._engine.protocols import Item, Restored, Signal
from aioloader._engine.work import Action, Block, Fault, Route
from aioloader._plan.batches import Planned, joined, plan_batches
from aioloader._plan.cursor import Mark, SourceProgress, readers_differ
from aioloader._plan.held import Fetched, Held, Origin, Start
from aioloader._plan.orders import Units
from aioloader._plan.sampling import Sampling


@dataclass(slots=True)
class FetchMark:
    """A block's mark: which part of the pass it covers, and the dataset's state around it."""

    indices: Sequence[Any]
    """Before any substitute."""
    covers: Mark | None = None
    """`None` for a block that is read again after a resume."""
    wanted: bool = False
    """Later stages had held its samples."""
    restore: Any = None
    """A state for its reader's dataset to take up first."""
    states: list[Any] = field(default_factory=list)
    """That dataset's state after the block, once it is read."""
    drew: list[bool] = field(default_factory=list)
    """Not empty if the draws depend on which samples were fetched together."""


class MapSource:
    def __init__(
        self,
        units: Units,
        sampling: Sampling,
        route: Route,
        *,
        readers: int,
        restoring: bool,
        replaces: bool,
        wanted: set[Any],
        size: Callable[[], int] | None,
    ) -> None:
        """With `readers`, blocks are dealt to that many in turn, and their states are kept.

        `size` gives how many samples a block may have, if the planned ones may be joined.
        """
        cursor = units.cursor
        self._units, self._sampling, self._route, self._readers = units, sampling, route, readers
        self.progress, self._wanted = cursor.progress.source, wanted
        self._held: Held | None = cursor.progress.held
        self._needs_neighbours = replaces and not units.substitutes
        copies = self.progress.copies
        if copies and readers != len(copies):
            raise ValueError(readers_differ(len(copies), readers or 1))
        self._restore = copies if restoring and copies else (None,) * readers
        if readers and not copies:
            self.progress = self.progress._replace(copies=(cursor.dataset_state,) * readers)
        self._size = None if readers or self._needs_neighbours else size
        self._numbers = itertools.count()
        self._rereading = 0

    @property
    def round_size(self) -> int | None:
        return self._units.round_size

    def blocks(self) -> Iterator[Block | Signal]:
        if self._held is not None:
            yield from self._read_again(self._held)
        try:
            for indices, positions, mark, neighbours in self._planned():
                plan, reader = FetchMark(indices, mark), None
                if self._readers:
                    reader = mark.first // self._sampling.block % self._readers
                    plan = FetchMark(indices, mark, restore=self._restore[reader])
                number = next(self._numbers)
                yield Block(
                    number,
                    self._route,
                    indices,
                    positions,
                    plan,
                    reader=reader,
                    neighbours=neighbours,
                )
        except Exception as error:
            block = self._empty()
            block.fail(Fault(error, Action.RAISE, "sampler", ()))
            yield block

    def _planned(self) -> Iterator[Planned]:
        planned, parts = plan_batches(self._units, self._sampling), list[Planned]()
        try:
            for part in planned:
                parts.append(part)
                if self._size is None or (len(parts) + 1) * self._sampling.block > self._size():
                    block, parts = joined(parts), []
                    yield block
        except Exception:  # the sampler's, which comes after the indices that it gave
            yield from parts
            raise
        yield from parts

    def _empty(self) -> Block:
        return Block(next(self._numbers), self._route._replace(steps=()), [], (), FetchMark(()))

    def _read_again(self, held: Held) -> Iterator[Block | Signal]:
        """First what later stages held, and then the rest of the block that they were taking."""
        for positions, wanted in ((self._wanted, True), (set(held.pending), False)):
            blocks = list(self._blocks_with(held.fetches, positions, wanted))
            if not (blocks or wanted):
                blocks = [self._empty()]
            self._rereading = len(blocks)
            while blocks:
                yield blocks.pop(0)
            while self._rereading:  # so that nothing overtakes them under in_order=False
                yield Signal.WAIT

    def _blocks_with(
        self, fetches: Sequence[Fetched], needed: set[Any], wanted: bool
    ) -> Iterator[Block]:
        loose, *whole = fetches
        pairs = [
            pair for pair in zip(loose.positions, loose.indices, strict=True) if pair[0] in needed
        ]
        size = self._sampling.block if wanted else len(pairs) or 1
        parts = (pairs[at : at + size] for at in range(0, len(pairs), size))
        regrouped = (
            Fetched([pair[0] for pair in part], [pair[1] for pair in part]) for part in parts
        )
        for positions, indices, _, together, *_ in [*regrouped, *whole]:
            if only := [slot for slot, position in enumerate(positions) if position in needed]:
                yield Block(
                    next(self._numbers),
                    self._route,
                    list(indices),
                    positions,
                    FetchMark(indices, wanted=wanted, drew=[True] if together else []),
                    reader=0 if self._readers else None,
                    only=only,
                    neighbours=indices,
                )

    def taken(self, block: Block) -> SourceProgress:
        plan: FetchMark = block.mark
        if plan.covers is not None:
            self.progress = self.progress.after(plan.covers)
        if block.reader is not None and plan.states:
            copies = list(self.progress.copies)
            copies[block.reader] = plan.states[-1]
            self.progress = self.progress._replace(copies=tuple(copies))
        return self.progress

    def entries(self, block: Block) -> Iterator[tuple[int, Item | Restored]]:
        plan: FetchMark = block.mark
        progress = self.taken(block)
        again = plan.covers is None and self._rereading > 0
        self._rereading -= again
        if plan.drew:
            self._size = None
        fetched = Fetched(
            block.positions,
            plan.indices,
            whole=self._needs_neighbours or plan.drew,
            substitutes=block.substitutes,
            round_length=self._sampling.round_length,
        )
        origins = [Origin(fetched, slot) for slot in block.slots]
        if again and not plan.wanted:
            yield -1, Restored(Start(progress, origins, 0))
        for taken, (slot, origin) in enumerate(zip(block.slots, origins, strict=True), 1):
            trail = None if plan.wanted else Start(progress, origins, taken)
            yield slot, Item(None, origin, origin, origin, 0.0, trail)
