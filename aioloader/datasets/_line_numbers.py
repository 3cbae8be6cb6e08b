"""Finds the numbers of lines that were read by their offsets, as plain JSON Lines are."""

import functools
from collections.abc import Collection, Iterator
from typing import Any

from aioloader._plan.pieces import Address, Piece
from aioloader._sources.shards.parts import Record
from aioloader.datasets._format import Sequential, Wanted

_STRETCH = 1 << 18


def is_by_offset(address: Address) -> bool:
    return address.end > address.start == address.number > 0


@functools.lru_cache(maxsize=1024)
def _lines_before(name: str, stamp: int | None) -> dict[int, int]:
    """By the number of a stretch of the file, the lines before it, as far as they were counted."""
    return {0: 0}


class LineCounter(Sequential):
    """Its records are those of `offsets`, numbered by line. Most of a file is counted only once."""

    def __init__(self, wanted: Wanted, offsets: Collection[int]) -> None:
        self._known = _lines_before(wanted.name, wanted.piece.stamp)
        self._offsets = sorted(offsets, reverse=True)
        stretch = min(self._offsets[-1] // _STRETCH, len(self._known) - 1)
        piece = Piece(0, wanted.piece.file, self._known[stretch], stretch * _STRETCH)
        super().__init__(wanted._replace(piece=piece), None)

    def _scan(self, file: Any, number: int, offset: int, end: int | None) -> Iterator[Record]:
        offsets = self._offsets
        while offsets and (data := file.read(_STRETCH)):
            self._known[offset // _STRETCH] = number
            while offsets and (start := offsets[-1]) < offset + len(data):
                yield number + data.count(b"\n", 0, offsets.pop() - offset), start, start, None
            number, offset = number + data.count(b"\n"), offset + len(data)
