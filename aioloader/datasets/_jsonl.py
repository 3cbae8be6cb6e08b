"""JSON Lines."""

import codecs
import json
from collections.abc import Iterator
from typing import Any

from aioloader._sources.shards.parts import Broken, Record
from aioloader.datasets._contents import Contents
from aioloader.datasets._downloads import Fetch, Plan
from aioloader.datasets._format import LARGEST_RECORD, Misread, Sequential

_LINE_END_BYTES = 1 << 16
"""What is downloaded past a rank's part of a file, for the rest of its last line."""


class JsonLines(Sequential):
    """A record's number is its line's or, uncompressed, its offset, so ranks can split by bytes."""

    def _span(self, size: int) -> range:
        """The offsets at which this piece's lines begin."""
        span = self._piece.span(size)
        return range(max(span.start, self._piece.offset), span.stop)

    async def plan(self, size: int, fetch: Fetch) -> Plan:
        if self._compression or self._only is not None:
            return await super().plan(size, fetch)
        span = self._span(size)
        return Plan([[(max(0, span.start - 1), span.stop + _LINE_END_BYTES)]] if span else [])

    def records(self, contents: Contents) -> Iterator[Record]:
        if self._compression or self._only is not None:
            yield from super().records(contents)
        elif span := self._span(contents.size):
            file, start = contents.stream(max(0, span.start - 1)), span.start
            if start:
                start += len(self._line(file, start - 1)) - 1
            yield from self._scan(file, 0, start, span.stop)

    def _scan(self, file: Any, number: int, offset: int, end: int | None) -> Iterator[Record]:
        packed = bool(self._compression)
        residue, modulus = self._piece.turns() if packed else (0, 1)
        counted = packed or not offset
        while (end is None or offset < end) and (line := self._line(file, offset)):
            start, offset = offset, offset + len(line)
            line = line.removeprefix(codecs.BOM_UTF8)
            if number % modulus == residue and line and not line.isspace():
                try:
                    value = json.loads(line.decode())
                except (ValueError, RecursionError) as error:
                    place = f"line {number + 1}" if counted else f"the line at offset {start}"
                    value = Broken(self._corrupt(place, _why(error)))
                yield number if packed else start, start, offset, value
            number += 1

    def _line(self, file: Any, offset: int) -> bytes:
        line: bytes = self._read(file.readline, LARGEST_RECORD + 1, offset)
        if len(line) > LARGEST_RECORD:
            raise self._too_large(self._place(offset))
        return line


class JsonObjects(JsonLines):
    """`.json.gz`, which text corpora use for JSON Lines, and others for one whole document."""

    def records(self, contents: Contents) -> Iterator[Record]:
        for record in super().records(contents):
            if type(record[3]) is not dict and (type(record[3]) is not Broken or not record[1]):
                raise Misread(
                    f"line {record[0] + 1} of {self._name} is no JSON object, so the file is not "
                    "taken for JSON Lines. Name it .jsonl, or read it with read="
                )
            yield record


def _why(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg} at column {error.pos + 1}. Each line must be one whole JSON value"
    if isinstance(error, UnicodeDecodeError):
        return f"byte {error.start + 1} is not UTF-8. Save the file as UTF-8"
    return str(error)
