"""Which compression a tar or JSONL file has, and how to undo it."""

import contextlib
import functools
import importlib
import io
import re
import sys
from collections.abc import Callable
from typing import IO, Any

HEAD_BYTES = 512
"""How much of a file's start the functions here need."""

_SIGNATURES = {
    None: re.compile(rb"(?s).{257}ustar(?:\x0000|  \x00)|(?:\xef\xbb\xbf)?\s*[{\[][\t-~]"),
    "gz": re.compile(rb"\x1f\x8b\x08"),
    "bz2": re.compile(rb"BZh[1-9]1AY&SY"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
    "zst": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
}
"""`None` is for a plain tar or plain JSON. A zstd file may begin with a skippable frame."""
_DECOMPRESSORS = {"bz2": ("bz2", "BZ2Decompressor"), "xz": ("lzma", "LZMADecompressor")}
_PIECE_BYTES = 1 << 16


def compression_of(head: bytes, named: str | None) -> str | None:
    """A file's first bytes count for more than its name, as they do for `tarfile`."""
    return next((kind for kind, signature in _SIGNATURES.items() if signature.match(head)), named)


def obstacle(head: bytes, compression: str | None) -> str | None:
    """Why a sound file with these first bytes cannot be decompressed, if that is so."""
    if compression == "zst":
        zstd = _zstd()
        with contextlib.suppress(zstd.ZstdError):  # Reading the file reports the damage.
            if zstd.get_frame_info(head).dictionary_id:
                return "was compressed with a zstd dictionary. Read it with read="
    return None


def decompressor(compression: str | None) -> Any:
    """A function that opens a file of that compression for reading."""
    if compression == "gz":
        return importlib.import_module("gzip").open
    if compression in _DECOMPRESSORS:
        module, name = _DECOMPRESSORS[compression]
        return functools.partial(_Streams, getattr(importlib.import_module(module), name))
    zstd = _zstd()
    window = zstd.DecompressionParameter.window_log_max
    # By default zstd refuses windows over 128 MiB, such as those of `zstd --long=31`.
    options = {window: window.bounds()[1]}
    return functools.partial(_Streams, lambda: zstd.ZstdDecompressor(options=options))


class _Streams(io.RawIOBase):
    """Reads compressed streams that follow each other, with any zeros after each, as gzip does.

    `bz2.open` and `lzma.open` stop in silence at the first thing that is not a stream.
    """

    def __init__(self, begin: Callable[[], Any], file: IO[bytes]) -> None:
        self._begin, self._file = begin, file
        self._stream, self._offset = begin(), 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def tell(self) -> int:
        return self._offset

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        offset += {io.SEEK_SET: 0, io.SEEK_CUR: self._offset}[whence]
        if offset < self._offset:
            self._file.seek(0)
            self._stream, self._offset = self._begin(), 0
        while self._offset < offset and self._next(min(offset - self._offset, _PIECE_BYTES)):
            pass
        return self._offset

    def readinto(self, buffer: Any) -> int:
        data = self._next(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _next(self, most: int) -> bytes:
        data = b""
        while most and not data:
            packed = b""
            if self._stream.eof:
                packed = self._stream.unused_data
                while not (packed := packed.lstrip(b"\0")):
                    if not (packed := self._file.read(_PIECE_BYTES)):
                        return b""
                self._stream = self._begin()
            elif self._stream.needs_input and not (packed := self._file.read(_PIECE_BYTES)):
                raise EOFError("the file ended before the end of its compressed stream")
            data = self._stream.decompress(packed, most)
        self._offset += len(data)
        return data


def _zstd() -> Any:
    return importlib.import_module(
        "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    )
