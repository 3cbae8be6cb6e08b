"""What the readers of all file formats have in common."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from aioloader._plan.pieces import Address, Piece
from aioloader._rng.contexts import RngContext
from aioloader._sources.shards.parts import Record, numbered, selected
from aioloader.datasets._compression import HEAD_BYTES, compression_of, decompressor, obstacle
from aioloader.datasets._contents import Contents, Reader
from aioloader.datasets._downloads import Fetch, Plan, Range

LARGEST_RECORD = 256 << 20

_BUFFER_BYTES = 1 << 18


class Misread(ValueError):
    """The file may be sound, but does not fit an argument or a limit, so it is never skipped."""


class Wanted(NamedTuple):
    """Which records of which file."""

    name: str
    piece: Piece
    only: Sequence[Address] | None
    """In order. Without it, all that is left of the piece."""


class Format(ABC):
    """Reads one piece, once."""

    def __init__(self, wanted: Wanted) -> None:
        self._name, self._piece, self._only = wanted

    async def plan(self, size: int, fetch: Fetch) -> Plan:
        """Say what to download. It runs on another thread, before `records`."""
        return Plan([[(0, size)]])

    @abstractmethod
    def records(self, contents: Contents) -> Iterator[Record]: ...

    def _corrupt(self, place: str, cause: object) -> ValueError:
        return ValueError(f"{self._name} is truncated or corrupt at {place}: {cause}")

    def _too_large(self, place: str) -> Misread:
        return Misread(
            f"{self._name} has a record at {place} that is larger than the limit of "
            f"{LARGEST_RECORD >> 20} MiB. Split it, or read the file with read="
        )


class Sequential(Format):
    """Records that follow each other, and can be found again by their offsets."""

    def __init__(self, wanted: Wanted, compression: str | None) -> None:
        super().__init__(wanted)
        self._compression = compression
        """What the name says, until the first bytes have been read."""

    async def plan(self, size: int, fetch: Fetch) -> Plan:
        if self._compression:
            return Plan([[(0, size)]])
        return Plan([[(0, HEAD_BYTES), *self._ranges(size)]])

    def _ranges(self, size: int) -> list[Range]:
        """The bytes that hold the wanted records, if the file is not compressed."""
        if self._only is None:
            return [(self._piece.offset, size)]
        return [(address.start, address.end) for address in self._only]

    @abstractmethod
    def _scan(self, file: Any, number: int, offset: int, end: int | None) -> Iterator[Record]:
        """From record `number`, where `file` stands, up to `end` or the file's own."""

    def records(self, contents: Contents) -> Iterator[Record]:
        head = bytes(Reader(contents).read(HEAD_BYTES))
        self._compression = compression_of(head, self._compression)
        if cause := obstacle(head, self._compression):
            raise Misread(f"{self._name} {cause}")
        yield from self._records(contents)

    def _records(self, contents: Contents) -> Iterator[Record]:
        piece, only = self._piece, self._only
        places: list[tuple[int, int, int | None]] = [(piece.number, piece.offset, None)]
        if only is not None:
            places = [(address.number, address.start, address.end) for address in only]
        unpacked = self._unpacked(contents) if self._compression else None
        for number, start, end in places:
            if unpacked is not None:
                self._read(unpacked.seek, start, at=0)
            yield from self._scan(unpacked or contents.stream(start, end), number, start, end)

    def _unpacked(self, contents: Contents) -> Any:
        if not contents.size:
            raise self._corrupt("offset 0", "it has no bytes")
        return io.BufferedReader(decompressor(self._compression)(contents.stream()), _BUFFER_BYTES)

    def _read(self, method: Any, size: int, at: int) -> Any:
        try:
            return method(size)
        except MemoryError:
            raise
        except Exception as error:
            raise self._corrupt(self._place(at), error) from None

    def _place(self, offset: int) -> str:
        return f"offset {offset}" + " of the decompressed data" * bool(self._compression)


class Custom(Format):
    """Whatever `read=` yields. Only reading from the start can find an item again."""

    def __init__(self, wanted: Wanted, read: Any, context: RngContext) -> None:
        super().__init__(wanted)
        self._function, self._context = read, context

    def records(self, contents: Contents) -> Iterator[Record]:
        file = contents.stream(name=self._name)
        items = numbered(lambda: _samples_of(self._function(file)), self._context)
        try:
            yield from selected(items, self._piece, self._only)
        except Exception as error:
            offset = "" if file.closed else f", at offset {file.tell()}"
            error.add_note(f"aioloader: read= was reading {self._name}{offset}")
            raise


def _samples_of(result: Iterable[Any] | None) -> Iterable[Any]:
    if isinstance(result, str | bytes | bytearray | memoryview | Mapping | None):
        raise Misread(
            f"read= returned a {type(result).__name__}, and must yield samples. For one sample a "
            "file, write yield in place of return"
        )
    return result
