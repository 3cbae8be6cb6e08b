"""The consumer's side of a segment: steps that blocks go through side by side."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from aioloader._engine.protocols import Entry, Item, Notice, Restored, Signal
from aioloader._engine.scheduler import Scheduler
from aioloader._engine.work import Action, Block, Route

Entries = Callable[[Block], Iterator[tuple[int, Entry]]]
"""Yields what a block stands for, in order, and for an `Item` its slot."""


class Slot(NamedTuple):
    block: Block
    number: int
    item: Item
    """As it went in, without its value."""


class Segment:
    def __init__(
        self,
        scheduler: Scheduler,
        number: int,
        blocks: Iterator[Block | Signal],
        sizes_vary: bool = False,
    ) -> None:
        self.scheduler, self._number, self._blocks = scheduler, number, blocks
        self._lookahead, self._sizes_vary = scheduler.segments[number], sizes_vary

    def top_up(self, most: float = math.inf) -> None:
        """Start blocks until the look-ahead is full, or has `most`."""
        lookahead = self._lookahead
        depth = min(most, lookahead.depth())
        while len(lookahead.blocks) < depth and not (lookahead.exhausted or self.scheduler.stopped):
            block = next(self._blocks, Signal.END)
            if block is Signal.END:
                lookahead.end()
            elif block is Signal.WAIT:
                return
            else:
                self.scheduler.add(block, self._sizes_vary)
                if self._sizes_vary:
                    depth = min(most, lookahead.depth())

    def take(self, most: float = math.inf) -> Block | Signal:
        block = self.scheduler.take(self._number)
        if block is None:
            self.top_up(most)
            block = self.scheduler.take(self._number)
        return block or (Signal.END if self.drained else Signal.WAIT)

    def close(self) -> None:
        """Let go of the stages before it, and the samples that they hold."""
        self._blocks = iter(())

    @property
    def drained(self) -> bool:
        return self._lookahead.exhausted and not self._lookahead.blocks

    def slots(self, entries: Entries, held: Callable[[], float]) -> Iterator[Slot | Entry]:
        """Go through the blocks in order, for a later stage to take their samples."""
        while (block := self.take()) is not Signal.END:
            if isinstance(block, Signal):
                yield block
                continue
            self.top_up()
            last = None
            for slot, entry in entries(block):
                if not isinstance(entry, Item):
                    yield entry
                elif block.error is None:
                    yield Slot(block, slot, entry)
                last = getattr(entry, "trail", None)
            if block.error is not None:
                yield Notice([block.error], last)
            self.scheduler.release(block, held())


def samples_of(slots: Iterator[Slot | Entry]) -> Iterator[Entry]:
    """The results of a segment whose steps give one sample for each."""
    for entry in slots:
        if not isinstance(entry, Slot):
            yield entry
            continue
        block, slot, (_, key, position, origin, _, trail) = entry
        if slot in block.faults and (notice := notice_of(block, slot, entry.item, trail)):
            yield notice
        if slot not in block.gone:
            size = block.size / len(block.slots)
            yield Item(block.take_sample(slot), key, position, origin, size, trail)


def notice_of(block: Block, slot: int, item: Item, trail: object) -> Notice | None:
    """The failures of a finished slot. `trail` is the one after it."""
    faults = block.faults.get(slot, [])
    if item.trail is None:  # it is being read again, and its substitute was reported before
        faults = [fault for fault in faults if fault.action is not Action.REPLACE]
    faults = [fault._replace(reader=item.origin.fetched.reader) for fault in faults]
    return Notice(faults, trail if slot in block.gone else None) if faults else None


def blocks_of(
    upstream: Iterator[Entry], route: Route, size: Callable[[], int]
) -> Iterator[Block | Signal]:
    """Group samples for a later segment. Nothing that comes of them depends on the grouping."""
    number, ended = 0, False
    while not ended:
        entries: list[tuple[int, Entry]] = []
        items: list[Item] = []
        waits, most = False, size()
        while len(entries) < most and not (waits or ended):
            entry = next(upstream, Signal.END)
            if isinstance(entry, Item):
                entries.append((len(items), Item(None, *entry[1:])))
                items.append(entry)
            elif isinstance(entry, Notice | Restored):
                entries.append((-1, entry))
            waits, ended = entry is Signal.WAIT, entry is Signal.END
        if entries:
            number += 1
            yield block_of(number, route, items, entries=entries)
        if waits:
            yield Signal.WAIT


def block_of(number: int, route: Route, items: list[Item], **details: Any) -> Block:
    """Move `items` into a block, so that nothing else keeps their values."""
    block = Block(
        number,
        route,
        [item.origin.index for item in items],
        [item.position for item in items],
        values=[item.value for item in items],
        size=sum([item.size for item in items]),
        **details,
    )
    items.clear()
    return block
