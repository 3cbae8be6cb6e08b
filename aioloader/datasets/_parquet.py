"""Parquet, a few pages of each wanted column at a time."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from aioloader._sources.shards.parts import Record, Setting
from aioloader.datasets._columns import ArrowChunk
from aioloader.datasets._contents import Contents, Reader
from aioloader.datasets._downloads import Fetch, Plan, Range
from aioloader.datasets._format import LARGEST_RECORD, Format, Misread, Wanted
from aioloader.datasets._parquet_ahead import Ahead

_USUAL_FOOTER = 1 << 14
_USUAL_PAGE = 1 << 20
_MOST_REPEATED_BYTES = 64 << 20
"""What one batch may grow to if each of its rows repeats a dictionary's largest value."""
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}
"""Bytes of a decoded value, where that is not 8 or set by the schema."""
_BUFFER_BYTES = 1 << 18
_WORTH_A_THREAD = 1 << 18
_GROUPS_IN_MEMORY = 16
"""Each of the files that a shuffle draws from has one that is being read, and the next."""


class _Group(NamedTuple):
    """A row group that has wanted rows."""

    number: int
    rows: range
    wanted: Sequence[int]
    ranges: list[Range]
    size: int
    """Of the wanted columns once decoded, but with each repeated string counted once."""
    repeated: int
    """About the most bytes that such strings can add to one row."""


class Parquet(Format):
    _most_rows, _most_bytes = 1024, 1 << 20
    """How much is decoded together."""

    def __init__(self, wanted: Wanted, columns: Sequence[str] | None, setting: Setting) -> None:
        super().__init__(wanted)
        self._columns, self._background = columns, setting.background
        self._most_ahead = setting.most_bytes / _GROUPS_IN_MEMORY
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

    def _wanted(self, total: int) -> Sequence[int]:
        return self._piece.span(total) if self._only is None else [a.number for a in self._only]

    def _groups(self, metadata: Any) -> Iterator[_Group]:
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        # Some writers leave the footer's own total at 0, and pyarrow does not use it.
        wanted = self._wanted(sum(group.num_rows for group in groups))
        paths = [metadata.schema.column(n).path for n in range(metadata.num_columns)]
        numbers = [
            number
            for number, path in enumerate(paths)
            if self._columns is None or any(_is_in(path, name) for name in self._columns)
        ]
        rows, widths = range(0), [_width_of(metadata.schema.column(n)) for n in numbers]
        for index, group in enumerate(groups):
            rows = range(rows.stop, rows.stop + group.num_rows)
            if some := _among(wanted, rows):
                columns = [group.column(number) for number in numbers]
                size = sum(map(_size_of, columns, widths))
                repeated = sum(map(_repeated_bytes, columns))
                yield _Group(index, rows, some, list(map(_range_of, columns)), size, repeated)

    def records(self, contents: Contents) -> Iterator[Record]:
        try:
            file = _opened(Reader(contents), self._metadata, _BUFFER_BYTES)
        except (pa.ArrowException, OSError) as error:
            raise self._unreadable(f"offset {contents.size}, its end", error) from None
        self._check_columns(file)
        self._metadata, ahead = file.metadata, None
        groups = itertools.chain(self._groups(file.metadata), [None])
        for group, following in itertools.pairwise(groups):
            assert group is not None
            contents.pass_over(min(group.ranges, default=(0, 0))[0])
            batches, ahead = ahead and ahead.batches(), None
            for records in self._rows(batches or self._batches(file, group), group):
                ahead = ahead or (following and self._begun(contents, following))
                yield from records

    def _begun(self, contents: Contents, group: _Group) -> Ahead | None:
        """A large row group is left to stream, and one that has not arrived is not waited for."""
        size = max(group.size, sum(end - start for start, end in group.ranges))
        fits = _WORTH_A_THREAD <= size <= self._most_ahead
        if not (fits and all(itertools.starmap(contents.has, group.ranges))):
            return None
        decode = functools.partial(self._decode, group)
        return Ahead(contents, group.ranges, decode, self._background, self._most_ahead)

    def _decode(self, group: _Group, source: Any) -> Iterator[Any]:
        return self._batches(_opened(source, self._metadata, 0), group)

    def _batches(self, file: Any, group: _Group) -> Iterator[Any]:
        """The footer does not tell how large repeated values are, so each batch sizes the next."""
        most = min(
            self._most_bytes * len(group.rows) // (group.size or 1),
            _MOST_REPEATED_BYTES // (group.repeated or 1),
            self._most_rows,
        )
        for batch in file.iter_batches(1, [group.number], self._columns, use_threads=False):
            fitting = self._most_bytes * batch.num_rows // (batch.get_total_buffer_size() or 1)
            file.reader.set_batch_size(max(1, min(most, fitting)))
            yield batch

    def _check_columns(self, file: Any) -> None:
        """pyarrow would leave out a column that is not there."""
        paths = file.reader.column_paths
        known = {".".join(path[: end + 1]) for path in paths for end in range(len(path))}
        for name in self._columns or ():
            if name not in known:
                raise Misread(
                    f"{self._name} has no column {name!r}; it has {file.schema_arrow.names!r:.600}"
                )

    def _rows(self, batches: Iterator[Any], group: _Group) -> Iterator[Iterator[Record]]:
        for first, batch in self._numbered(batches, group):
            some = _among(group.wanted, range(first, first + batch.num_rows))
            if batch.get_total_buffer_size() > LARGEST_RECORD:
                for number in some:
                    if batch.slice(number - first, 1).nbytes > LARGEST_RECORD:
                        raise self._too_large(f"row {number}")
            try:
                values = _values(batch, some, first)
            except UnicodeDecodeError as error:
                raise self._corrupt(f"row {first} or soon after", error) from None
            except (pa.ArrowException, ValueError, OverflowError, KeyError) as error:
                raise Misread(
                    f"{self._name} has a value in row {first} or soon after that pyarrow cannot "
                    f"give to Python: {error}. Leave its column out with columns=, or use read="
                ) from None
            yield zip(some, itertools.repeat(0), itertools.repeat(0), values)

    def _numbered(self, batches: Iterator[Any], group: _Group) -> Iterator[tuple[int, Any]]:
        """Each batch after the number of its first row, as far as the last wanted row."""
        if group.size > LARGEST_RECORD * len(group.rows):
            raise self._too_large(f"row {group.rows.start}")
        at = group.rows.start
        while at <= group.wanted[-1]:
            try:
                if (batch := next(batches, None)) is None:
                    raise EOFError("it has fewer rows than its footer says")
            except (pa.ArrowException, OSError, EOFError, ValueError) as error:
                place = f"row {at}, in the row group at offset {min(group.ranges)[0]}"
                raise self._unreadable(place, error) from None
            yield at, batch
            at += batch.num_rows

    def _unreadable(self, place: str, error: Exception) -> Exception:
        """pyarrow raises `OSError` both for damage and for an encrypted file."""
        if isinstance(error, MemoryError):
            return error
        unsupported = isinstance(error, pa.ArrowNotImplementedError | pa.ArrowCapacityError)
        if unsupported or "crypt" in str(error).lower():
            return Misread(f"pyarrow cannot read {self._name} at {place}: {error}. Use read=")
        return self._corrupt(place, error)


class ParquetChunks(Parquet):
    """A record holds many rows, as pyarrow has them. `only` gives the first and the last wanted."""

    _most_rows, _most_bytes = 1 << 16, 2 << 20

    def _wanted(self, total: int) -> Sequence[int]:
        if self._only is None:
            return self._piece.span(total)
        return range(self._only[0].number, self._only[-1].number + 1)

    def _rows(self, batches: Iterator[Any], group: _Group) -> Iterator[Iterator[Record]]:
        for first, batch in self._numbered(batches, group):
            some = _among(group.wanted, range(first, first + batch.num_rows))
            if some:
                chunk = ArrowChunk.of(batch, self._name, first).cut(some[0], some[-1] + 1)
                yield iter([(some[0], 0, 0, chunk)])


def _opened(source: Any, metadata: Any, buffer_bytes: int) -> Any:
    return pq.ParquetFile(
        source,
        metadata=metadata,
        buffer_size=buffer_bytes,
        pre_buffer=False,
        page_checksum_verification=True,
    )


def _values(batch: Any, numbers: Sequence[int], first: int) -> list[Any]:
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


def _width_of(column: Any) -> int:
    return int(max(column.length, 0) or _WIDTHS.get(column.physical_type, 8))


def _size_of(column: Any, width: int) -> int:
    """A run of equal numbers takes almost no room until it is decoded."""
    return int(max(column.total_uncompressed_size, column.num_values * width))


def _repeated_bytes(column: Any) -> int:
    """About the size of a column chunk's dictionary of strings, or 0 if few of them repeat."""
    if column.physical_type != "BYTE_ARRAY":
        return 0
    if "DELTA_BYTE_ARRAY" in column.encodings:
        return int(min(column.total_uncompressed_size, _USUAL_PAGE))
    start, end = _range_of(column)
    count, dictionary = column.num_values, column.data_page_offset - start
    # To tell that many values apart takes log2(count) bits each, so smaller pages hold repeats.
    if not count or (end - start - dictionary) * 8 >= count * math.log2(count):
        return 0
    return int(dictionary * column.total_uncompressed_size // max(1, end - start))
