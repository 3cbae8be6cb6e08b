"""`Pack(split=False)`: fits whole examples from a window into blocks."""

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from aioloader._batching.by_count import CountBatcher
from aioloader._engine.protocols import Item, Window
from aioloader._stages.token_fields import TokenFields
from aioloader._util.seeds import derive


class WholePacker(Window):
    """A block begins with the oldest example, so that none waits for long. The longest example
    that still fits is then added, again and again.

    Examples are numbered as they arrive. A block's key is the keys of its examples.
    """

    if_too_large = "Make Pack's window smaller"

    def __init__(self, fields: TokenFields, capacity: int) -> None:
        self._fields, self._capacity = fields, capacity
        self._waiting: dict[int, Item] = {}
        self._by_length: list[tuple[int, int]] = []
        """The length and the negated number of each waiting example, in ascending order."""
        self._arrived = self._oldest = 0
        # A snapshot is the lengths of these two logs, so it costs no copy.
        self._came: list[tuple[int, Any]] = []
        self._went: list[int] = []

    def put(self, item: Item) -> None:
        example, limit = self._fields.read(item.value), self._fields.length
        if (length := len(example[0])) > limit:
            raise ValueError(
                f"an example of {length:,} tokens does not fit in Pack({limit}, split=False). "
                "Truncate it or leave it out in an earlier stage, or pass on_error='drop'"
            )
        if not length:
            return
        number, self._arrived = self._arrived, self._arrived + 1
        size = length * self._fields.token_bytes
        self._waiting[number] = Item(example, item.key, item.position, item.origin, size, None)
        bisect.insort(self._by_length, (length, -number))
        self._came.append((number, item.key))
        self.size += size

    def take(self, flush: bool) -> Item | None:
        if len(self._waiting) < (1 if flush else self._capacity):
            return None
        while self._oldest not in self._waiting:
            self._oldest += 1
        by_length, room, items = self._by_length, self._fields.length, []
        oldest = len(self._waiting[self._oldest].value[0]), -self._oldest
        place = bisect.bisect_left(by_length, oldest)
        while place >= 0:
            length, negated = by_length.pop(place)
            items.append(self._waiting.pop(-negated))
            self._went.append(-negated)
            room -= length
            place = bisect.bisect_right(by_length, (room, 0)) - 1
        self.size -= sum([item.size for item in items])
        if len(self._went) > 4 * self._capacity:
            self._came, self._went = [(n, item.key) for n, item in self._waiting.items()], []
        return self._block(items)

    def _block(self, items: list[Item]) -> Item:
        value, first = self._fields.block([item.value for item in items]), items[0]
        key, position = tuple([item.key for item in items]), derive(first.position, "block")
        return Item(value, key, position, first.origin, self._fields.block_bytes, None)

    def snapshot(self) -> Any:
        return functools.partial(_keys, self._came, len(self._came), self._went, len(self._went))

    joined = staticmethod(CountBatcher.joined)

    def needs(self, saved: Any, wanted: set[Any]) -> set[Any]:
        return set(saved).union(*wanted)

    def restore(self, saved: Any, wanted: set[Any], found: dict[Any, Item]) -> Iterator[Item]:
        for keys in wanted:
            if all(key in found for key in keys):
                items = [found.pop(key) for key in keys]
                yield self._block(self._read_again(items))
        # What is left of a block whose example has failed this time waits for another block.
        for key in itertools.chain(saved, *wanted):
            if key in found:
                self.put(found.pop(key))

    def _read_again(self, items: list[Item]) -> list[Item]:
        items = [item._replace(value=self._fields.read(item.value)) for item in items]
        if sum(len(item.value[0]) for item in items) > self._fields.length:
            raise RuntimeError(
                "cannot resume: an example that Pack had used is longer now. The stages before "
                "it must give the same outputs for the same input and draws"
            )
        return items


def _keys(came: Sequence[tuple[int, Any]], arrivals: int, went: list[int], departures: int) -> Any:
    gone = set(went[:departures])
    return [key for number, key in itertools.islice(came, arrivals) if number not in gone]
