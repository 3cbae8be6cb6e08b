"""Which compression a tar or JSONL file has, and how to undo it."""

import contextlib
import functools
import importlib
import re
import sys
from typing import Any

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
_MODULES = {"gz": "gzip", "bz2": "bz2", "xz": "lzma"}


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
    if compression in _MODULES:
        return importlib.import_module(_MODULES[compression]).open
    zstd = _zstd()
    window = zstd.DecompressionParameter.window_log_max
    # By default zstd refuses windows over 128 MiB, such as those of `zstd --long=31`.
    return functools.partial(zstd.open, options={window: window.bounds()[1]})


def _zstd() -> Any:
    return importlib.import_module(
        "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    )
