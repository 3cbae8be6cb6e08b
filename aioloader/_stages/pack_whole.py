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


class _ByLength:
    """The numbers of the waiting examples, for each round of each part of the dataset.

    Under `steps=` a window can hold several rounds. If it chose among them all, examples of
    convenient lengths would come again before the others had come once.
    """

    def __init__(self) -> None:
        self._parts: dict[int, dict[int, list[tuple[int, int]]]] = {}
        """Each list has lengths and negated numbers, in ascending order."""

    def add(self, number: int, item: Item) -> None:
        part, round = item.origin.part_and_round()
        bisect.insort(self._parts.setdefault(part, {}).setdefault(round, []), _entry(number, item))

    def remove(self, number: int, item: Item) -> None:
        part, round = item.origin.part_and_round()
        entries = self._parts[part][round]
        del entries[bisect.bisect_left(entries, _entry(number, item))]
        if not entries:
            del self._parts[part][round]

    def longest(self, room: int) -> int | None:
        """The longest example that fits in `room`, from the earliest round of any part."""
        fitting = []
        for rounds in filter(None, self._parts.values()):
            entries = rounds[min(rounds)]
            if count := bisect.bisect_right(entries, (room, 0)):
                fitting.append(entries[count - 1])
        return -max(fitting)[1] if fitting else None


def _entry(number: int, item: Item) -> tuple[int, int]:
    return len(item.value[0]), -number


class WholePacker(Window):
    """A block begins with the oldest example, so that none waits for long. The longest example
    that still fits is then added, again and again.

    Examples are numbered as they arrive. A block's key is the keys of its examples.
    """

    if_too_large = "Make Pack's window smaller"

    def __init__(self, fields: TokenFields, capacity: int) -> None:
        self._fields, self._capacity = fields, capacity
        self._waiting: dict[int, Item] = {}
        self._by_length = _ByLength()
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
        self._by_length.add(number, self._waiting[number])
        self._came.append((number, item.key))
        self.size += size

    def take(self, flush: bool) -> Item | None:
        if len(self._waiting) < (1 if flush else self._capacity):
            return None
        while self._oldest not in self._waiting:
            self._oldest += 1
        room, items = self._fields.length, []
        number: int | None = self._oldest
        while number is not None:
            items.append(item := self._waiting.pop(number))
            self._by_length.remove(number, item)
            self._went.append(number)
            room -= len(item.value[0])
            number = self._by_length.longest(room)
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
