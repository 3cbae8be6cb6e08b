"""A tar member's headers. `tarfile` is slower than the download, so it reads only rare kinds."""

import io
import re
import tarfile
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

_BLOCK = tarfile.BLOCKSIZE
_LONGEST_HEADER = 1 << 24
_GNU_FOLDER_AND_LABEL = (b"D", b"V")
_ADLER_MODULUS = 65521
_USUAL = re.compile(
    rb"(?s)(?=([^\0]{1,100})).{124}([0-7]{11})[\0 ].{12}([0-7]{6})(?:\0 | \0)([0x]).{188}\0"
)
"""A file or a pax header with no prefix: its name, size, checksum and type."""
_ONLY_TIMES = re.compile(rb"(?:\d+ [acm]time=[\d.]+\n)+\0*")


class Member(NamedTuple):
    name: str
    size: int
    is_folder: bool
    """Or another entry that only describes the archive."""
    is_file: bool
    """It is no link or device."""
    end: int
    """Where the next header begins."""
    stored: Sequence[tuple[int, int]] | None = None
    """For a sparse file, the offset and size of each stretch that the archive holds."""


class LongHeader(tarfile.HeaderError):
    """A header is past the limit on its length."""


def read_member(file: Any, offset: int) -> Member:
    """`file` stands at `offset`, and afterwards at the member's data. Raises as `tarfile` does."""
    read = file.read(_BLOCK)
    fields = _usual(read)
    if fields and fields[4] == b"x" and 0 < int(fields[2], 8) <= _BLOCK:
        read += file.read(2 * _BLOCK)
        only_times = _ONLY_TIMES.fullmatch(read, _BLOCK, 2 * _BLOCK)
        fields = _usual(read[2 * _BLOCK :]) if only_times else None
    if not fields or fields[4] == b"x":
        return _by_tarfile(_Replay(read, file, offset))
    size = int(fields[2], 8)
    end = offset + len(read) + size + -size % _BLOCK
    return Member(fields[1].decode("utf-8", "surrogateescape"), size, False, True, end)


def _usual(header: bytes) -> re.Match[bytes] | None:
    if len(header) < _BLOCK or not (fields := _USUAL.match(header)):
        return None
    # Adler-32 begins with the sum of the bytes. The checksum counts its own field as spaces.
    total = (zlib.adler32(header, 0) & 0xFFFF) - sum(header[148:156]) + 8 * ord(" ")
    return None if (total - int(fields[3], 8)) % _ADLER_MODULUS else fields


class _Replay:
    """What has been read, and then the file. To seek back would unpack it from its start again."""

    def __init__(self, read: bytes, file: Any, offset: int) -> None:
        self._read, self._file, self._offset = io.BytesIO(read), file, offset

    def tell(self) -> int:
        return self._offset

    def read(self, size: int) -> bytes:
        if size < 0:
            raise tarfile.HeaderError("a header has a negative size")
        if size > _LONGEST_HEADER:
            raise LongHeader(
                f"a header that is longer than the limit of {_LONGEST_HEADER >> 20} MiB"
            )
        kept = self._read.read(size)
        data: bytes = kept + self._file.read(size - len(kept))
        self._offset += len(data)
        return data


def _by_tarfile(file: _Replay) -> Member:
    """`TarFile.next` would take a damaged or missing header for the end."""
    archive: Any = tarfile.TarFile(fileobj=io.BytesIO(), mode="w", encoding="utf-8")
    archive.fileobj = file
    member = tarfile.TarInfo.fromtarfile(archive)
    if member.size < 0:
        raise tarfile.HeaderError("a member has a negative size")
    is_folder = member.isdir() or member.type in _GNU_FOLDER_AND_LABEL
    stored: Any = member.sparse
    return Member(member.name, member.size, is_folder, member.isreg(), archive.offset, stored)
