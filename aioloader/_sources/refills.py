"""Keeps a stream that fills one buffer again and again from overwriting what was read ahead."""

from collections.abc import Iterator
from typing import Any

from aioloader._util.digests import digest
from aioloader._util.sizes import size_of
from aioloader._workers import memory, parts
from aioloader._workers.data import detached, is_record
from aioloader._workers.kinds import ATOMS

_FEWEST, _MOST = 3, 16
_HELD_BYTES = 1 << 20
_PARTS = 16


class Refills:
    """Copies the first items, and keeps the originals to see what becomes of them."""

    def __init__(self) -> None:
        self.active = True
        """Items must still go through `keep`."""
        self._refills = False
        self._held: list[tuple[Any, int]] = []
        self._blocks: set[int] = set()
        self._size = 0.0

    def keep(self, item: Any) -> Any:
        if not self._refills:
            self._watch(item)
        return detached(item)

    def _watch(self, item: Any) -> None:
        blocks = set(_blocks_of(item, 0))
        changed = any(digest(earlier) != known for earlier, known in self._held[-_FEWEST:])
        self._refills = changed or not blocks.isdisjoint(self._blocks)
        self._blocks |= blocks
        self._held.append((item, digest(item)))
        self._size += size_of(item)
        full = len(self._held) >= (_FEWEST if self._size > _HELD_BYTES else _MOST)
        if self._refills or full:
            self.active, self._held = self._refills, []


def _blocks_of(value: Any, depth: int) -> Iterator[int]:
    """The memory that its arrays lie in, and for a container that is the item, that too."""
    if memory.is_array(value):
        if value.nbytes and (depth == 0 or value.nbytes <= _HELD_BYTES or _is_part(value)):
            yield memory.bounds(value)[0]
    elif type(value) not in ATOMS and depth < _FEWEST:
        if isinstance(value, dict | list | bytearray) and not depth:
            yield id(value)
        if isinstance(value, list | tuple):
            held = list(value[:_PARTS])
        else:
            opened = isinstance(value, dict) or is_record(value)
            held = list(parts.contents(value).values())[:_PARTS] if opened else []
        for part in held:
            yield from _blocks_of(part, depth + 1)


def _is_part(array: Any) -> bool:
    low, high = memory.bounds(array)
    return bool(array.nbytes < high - low)
