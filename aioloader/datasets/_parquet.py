"""Parquet, a few pages of each wanted column at a time."""

import bisect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from aioloader._sources.parts import Record
from aioloader.datasets._contents import Contents, Reader
from aioloader.datasets._downloads import Fetch, Plan, Range
from aioloader.datasets._format import LARGEST_RECORD, Format, Misread, Wanted

_USUAL_FOOTER = 1 << 14
_BATCH_BYTES, _MOST_BATCH_ROWS = 1 << 20, 1024
_BUFFER_BYTES = 1 << 18


class _Group(NamedTuple):
    """A row group that has wanted rows."""

    number: int
    rows: range
    wanted: Sequence[int]
    ranges: list[Range]
    row_bytes: float


class Parquet(Format):
    def __init__(self, wanted: Wanted, columns: Sequence[str] | None) -> None:
        super().__init__(wanted)
        self._columns = columns
        self._metadata: Any = None

    async def plan(self, size: int, fetch: Fetch) -> Plan:
        """What is wrong with the file is left for `records` to say."""
        footer = bytes(await fetch(max(0, size - _USUAL_FOOTER), size)) if size else b""
        length = int.from_bytes(footer[-8:-4], "little") + 8
        if footer.endswith(b"PAR1") and len(footer) < length <= min(size, LARGEST_RECORD):
            footer = bytes(await fetch(size - length, size - len(footer))) + footer
        try:
            self._metadata = pq.read_metadata(pa.BufferReader(footer))
        except (pa.ArrowException, OSError):
            return Plan([], exact=True)
        return Plan([group.ranges for group in self._groups(self._metadata)], exact=True)

    def _groups(self, metadata: Any) -> Iterator[_Group]:
        wanted: Sequence[int] = self._piece.span(metadata.num_rows)
        if self._only is not None:
            wanted = [address.number for address in self._only]
        paths = [metadata.schema.column(n).path for n in range(metadata.num_columns)]
        numbers = [
            number
            for number, path in enumerate(paths)
            if self._columns is None or any(_is_in(path, name) for name in self._columns)
        ]
        rows = range(0)
        for index in range(metadata.num_row_groups):
            group = metadata.row_group(index)
            rows = range(rows.stop, rows.stop + group.num_rows)
            if some := _among(wanted, rows):
                columns = [group.column(number) for number in numbers]
                size = sum(column.total_uncompressed_size for column in columns)
                yield _Group(index, rows, some, list(map(_range_of, columns)), size / len(rows))

    def records(self, contents: Contents) -> Iterator[Record]:
        try:
            file = pq.ParquetFile(
                Reader(contents),
                metadata=self._metadata,
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
        except (pa.ArrowException, OSError) as error:
            raise self._corrupt(f"offset {contents.size}, its end", error) from None
        self._check_columns(file)
        for group in self._groups(file.metadata):
            contents.pass_over(min(group.ranges, default=(0, 0))[0])
            yield from self._rows(file, group)

    def _check_columns(self, file: Any) -> None:
        """pyarrow would leave out a column that is not there."""
        paths = [column.path for column in file.schema]
        for name in self._columns or ():
            if not any(_is_in(path, name) for path in paths):
                raise Misread(
                    f"{self._name} has no column {name!r}; it has {file.schema_arrow.names!r:.600}"
                )

    def _rows(self, file: Any, group: _Group) -> Iterator[Record]:
        if group.row_bytes > LARGEST_RECORD:
            raise self._too_large(f"row {group.rows.start}")
        count = int(min(max(_BATCH_BYTES / (group.row_bytes or 1), 1), _MOST_BATCH_ROWS))
        batches = file.iter_batches(count, [group.number], self._columns, use_threads=False)
        at = group.rows.start
        while at <= group.wanted[-1]:
            try:
                if (batch := next(batches, None)) is None:
                    raise EOFError("it has fewer rows than its footer says")
                some = _among(group.wanted, range(at, at + batch.num_rows))
                values = _values(batch, some, at)
            except (pa.ArrowException, OSError, EOFError, ValueError) as error:
                place = f"row {at}, in the row group at offset {min(group.ranges)[0]}"
                raise self._corrupt(place, error) from None
            if values is None:
                raise self._too_large(f"row {at} or soon after")
            at += batch.num_rows
            for number, value in zip(some, values, strict=True):
                yield number, 0, 0, value


def _values(batch: Any, numbers: Sequence[int], first: int) -> list[Any] | None:
    """`None` if a row is too large."""
    if batch.get_total_buffer_size() > LARGEST_RECORD and any(
        batch.slice(number - first, 1).nbytes > LARGEST_RECORD for number in numbers
    ):
        return None
    if isinstance(numbers, range):
        return list(batch.slice(numbers.start - first, len(numbers)).to_pylist()) if numbers else []
    return [batch.slice(number - first, 1).to_pylist()[0] for number in numbers]


def _among(numbers: Sequence[int], rows: range) -> Sequence[int]:
    return numbers[bisect.bisect_left(numbers, rows.start) : bisect.bisect_left(numbers, rows.stop)]


def _is_in(path: str, column: str) -> bool:
    return path == column or path.startswith(f"{column}.")


def _range_of(column: Any) -> Range:
    offsets = (column.dictionary_page_offset, column.data_page_offset)
    start = min(filter(None, offsets), default=0)
    return start, start + column.total_compressed_size
