"""JSON Lines."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

from aioloader._sources.shards.parts import Broken, Record
from aioloader.datasets._contents import Contents
from aioloader.datasets._downloads import Range
from aioloader.datasets._format import LARGEST_RECORD, Misread, Sequential

_LINE_END_BYTES = 1 << 16
"""What is downloaded past a rank's part of a file, for the rest of its last line."""
_WIDE_TEXT = re.compile(rb"(?:\xff\xfe|\0*\xfe\xff)?\0{0,3}[{\[]\0{1,3}[\t-~]\0")
"""The start of a JSON object or array in UTF-16 or UTF-32."""


class JsonLines(Sequential):
    """A record's number is its line's or, uncompressed, its offset, so ranks can split by bytes."""

    def _span(self, size: int) -> range:
        """The offsets at which this piece's lines begin."""
        span = self._piece.span(size)
        return range(max(span.start, self._piece.offset), span.stop)

    def _ranges(self, size: int) -> list[Range]:
        if self._only is not None:
            return super()._ranges(size)
        span = self._span(size)
        return [(max(0, span.start - 1), span.stop + _LINE_END_BYTES)] if span else []

    def _records(self, contents: Contents) -> Iterator[Record]:
        if self._compression or self._only is not None:
            yield from super()._records(contents)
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
                    value = json.loads(line.decode("utf-8", "surrogatepass"))
                except (ValueError, RecursionError) as error:
                    place = f"line {number + 1}" if counted else f"the line at offset {start}"
                    value = self._unparsed(line, place, error)
                yield number if packed else start, start, offset, value
            number += 1

    def _unparsed(self, line: bytes, place: str, error: Exception) -> Broken:
        """A line that `json` refused. Raises if the whole file is saved in another way."""
        if _WIDE_TEXT.match(line):
            raise Misread(f"{self._name} is saved as UTF-16 or UTF-32. Save it as UTF-8")
        if isinstance(error, UnicodeDecodeError):
            why = f"byte {error.start + 1} is not UTF-8. Save the file as UTF-8"
        elif isinstance(error, json.JSONDecodeError):
            if error.msg == "Extra data" and error.doc[error.pos - 1] == "\r":
                raise Misread(f"{self._name} ends its lines with CR alone. Save it with LF or CRLF")
            why = f"{error.msg} at column {error.pos + 1}. Each line must be one whole JSON value"
        else:
            limit = Misread(f"{place} of {self._name} is past a limit of Python's json: {error}")
            return Broken(limit, skippable=False)
        return Broken(self._corrupt(place, why))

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
