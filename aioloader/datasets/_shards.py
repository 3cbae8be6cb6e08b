"""`Shards`: tar, Parquet, JSONL or any other files, read as they are."""

import contextlib
import importlib.util
import inspect
import os
import re
import string
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import IO, Any

from obstore.store import ObjectStore

from aioloader._options import check_int
from aioloader._plan.pieces import Address, Piece
from aioloader._shape import Retrying, Sharded
from aioloader._sources.shards.background import Background
from aioloader._sources.shards.parts import Part, Reading, Record, Setting
from aioloader._sources.shards.sharded import iterate
from aioloader._util.seeds import derive
from aioloader.datasets._cache import Cache
from aioloader.datasets._contents import Contents, OnDisk, check_stamp
from aioloader.datasets._downloads import Downloader
from aioloader.datasets._files import LocalFile
from aioloader.datasets._format import Custom, Format, Misread, Wanted
from aioloader.datasets._jsonl import JsonLines, JsonObjects
from aioloader.datasets._line_numbers import LineCounter, is_by_offset
from aioloader.datasets._outages import RETRY_FOR, Patience
from aioloader.datasets._patterns import Catalog
from aioloader.datasets._tar import Tar

_SUFFIX = re.compile(
    r"\.(?:(tar|jsonl|ndjson|json(?=\.))(?:\.(gz|bz2|xz|zst)(?:(?<=zst)d)?)?|tgz|parquet)$"
)
_LONGEST_SUFFIX = len(".ndjson.zstd")
_SHUFFLED_LANES = 8
"""Stored checkpoints and seeded orders depend on it."""
_FILES_AHEAD = 24
_COUNTED_AHEAD = 4 << 20

_Name = str | os.PathLike[str]


class Shards(Sharded, Retrying):
    """Streams tar, Parquet or JSONL files from a disk or a bucket, with no conversion or index.

    A loader with `shard=` gives each rank its own files, and resumes them at any world size.

    Args:
        source: A path or URL, a glob, a brace range such as `"train-{000..127}.tar"`, or a list of
            those.
        store: An obstore store that the names are relative to.
        read: A generator function that is given each file, open in binary mode, and yields its
            samples. Without it, a file's suffix says how to read it.
        columns: The Parquet columns to download. By default, all.
        batch: For Parquet, make a sample of this many rows: a dict of tensors and lists by column.
        cache: A local folder that keeps what is downloaded. Processes may share it.
        cache_bytes: The most that the cache may hold. By default it grows until the disk is full.
        retry_for: The seconds for which a store that throttles, fails or has gone is tried again.
        balance: Have several ranks share each file that is left over when files are dealt in turn.
    """

    _balance, _batch = False, 0  # A pickle from before these arguments has no such attributes.

    def __init__(
        self,
        source: _Name | Iterable[_Name],
        *,
        store: ObjectStore | None = None,
        read: Callable[[IO[bytes]], Iterable[Any]] | None = None,
        columns: Iterable[str] | None = None,
        batch: int | None = None,
        cache: _Name | None = None,
        cache_bytes: int | None = None,
        retry_for: float = RETRY_FOR,
        balance: bool = False,
    ) -> None:
        if not isinstance(balance, bool):
            raise TypeError(f"balance must be True or False, not {balance!r}")
        self._balance = balance
        self._read, self._columns = _checked_read(read), _checked_columns(columns)
        check_int("batch", batch, least=1, optional=True)
        self._batch = int(batch or 0)
        for_parquet = "batch=" if batch else "columns=" if columns is not None else None
        if read is not None and for_parquet:
            raise ValueError(f"{for_parquet} is for Parquet files, and read= replaces their reader")
        self._catalog = Catalog(source, store, Patience.of(retry_for))
        if read is None:
            _check_suffixes(self._catalog.keys, for_parquet)
        self._cache = Cache.of(cache, cache_bytes)
        self._contents: int | None = None

    @property
    def file_counts(self) -> tuple[int, ...]:
        return (len(self._catalog),)

    @property
    def identity(self) -> int:
        names = self._catalog.identity
        return derive(names, "batch", self._batch) if self._batch else names

    @property
    def gives_batches(self) -> bool:
        return bool(self._batch)

    @property
    def is_balanced(self) -> bool:
        return self._balance

    def file_sizes(self) -> list[int] | None:
        """The bytes in each file, if they are all on disk."""
        if any(self._catalog[number].store for number in range(len(self._catalog))):
            return None
        with contextlib.suppress(OSError):  # Reading the file will say what is wrong with it.
            return list(map(os.path.getsize, self._catalog.keys))
        return None

    def contents(self) -> int | None:
        if (contents := self._contents) is None:
            contents = self._contents = self._catalog.contents()
        return contents

    def look_again(self) -> None:
        self._contents = None

    def open_part(self, setting: Setting) -> Part:
        return _Files(self._catalog, self._cache, setting, self._format, self._batch)

    def record_numbers(self, addresses: Sequence[Address]) -> list[int]:
        """The number of each record in its file, from 0. For plain JSONL, that reads the file."""
        offsets = defaultdict[Piece, set[int]](set)
        for address in filter(is_by_offset, addresses):
            offsets[Piece(0, address.file, stamp=address.stamp)].add(address.start)

        def counter(wanted: Wanted, key: str, setting: Setting) -> Format:
            return LineCounter(wanted, offsets[wanted.piece])

        lines: dict[tuple[int, int], int] = {}
        setting = Setting(0, 0, False, False, _COUNTED_AHEAD, Background())
        try:
            files = _Files(self._catalog, self._cache, setting, counter)
            for piece in offsets:
                with contextlib.closing(files.open(piece, None)) as file:
                    lines |= {(piece.file, start): line for line, start, _, _ in file.records()}
        finally:
            setting.background.stop()
        return [lines[a.file, a.start] if is_by_offset(a) else a.number for a in addresses]

    def _format(self, wanted: Wanted, key: str, setting: Setting) -> Format:
        if self._read is not None:
            return Custom(wanted, self._read, setting.draws(wanted.piece))
        kind, compression = _kind_of(key)
        if kind == "parquet":
            from aioloader.datasets._parquet import Parquet, ParquetChunks  # It needs pyarrow.

            return (ParquetChunks if self._batch else Parquet)(wanted, self._columns, setting)
        return {"tar": Tar, "json": JsonObjects}.get(kind, JsonLines)(wanted, compression)

    def _remedies(self) -> list[str]:
        """What would make these files quicker to read, for `stats()`."""
        catalog = self._catalog
        parquet = self._read is None and _kind_of(catalog.keys[0])[0] == "parquet"
        applies = {
            "move slow work from read= to transform=": self._read is not None,
            "ask for fewer columns=": parquet,
            "keep remote files in a cache=": catalog[0].store is not None and self._cache is None,
        }
        return [remedy for remedy in applies if applies[remedy]]

    def _count_retries(self) -> int:
        return self._catalog.patience.retries()

    def __iter__(self) -> Iterator[Any]:
        return iterate(self)

    def __repr__(self) -> str:
        first = self._catalog[0]
        return f"<Shards: {len(self._catalog)} from {first.root}{first.key}>"


class _Files(Part):
    ahead = _FILES_AHEAD

    def __init__(
        self,
        catalog: Catalog,
        cache: Cache | None,
        setting: Setting,
        format_of: Callable[[Wanted, str, Setting], Format],
        batch: int = 0,
    ) -> None:
        self.batch = batch
        self._catalog, self._setting, self._format_of = catalog, setting, format_of
        self.lanes = _SHUFFLED_LANES if setting.shuffled else 1
        self._downloader = Downloader(setting.background, cache, self.lanes, setting.most_bytes)

    def open(self, piece: Piece, only: Sequence[Address] | None) -> Reading:
        entry = self._catalog[piece.file]
        file = entry.file()
        reader = self._format_of(Wanted(file.name, piece, only), entry.key, self._setting)
        if isinstance(file, LocalFile) and self._downloader.cache is None:
            return _File(file.name, piece, reader, OnDisk(file, self._setting.background))
        return _File(file.name, piece, reader, self._downloader.begin(file, reader.plan))


class _File(Reading):
    def __init__(self, name: str, piece: Piece, reader: Format, contents: Contents) -> None:
        self.name, self._saved, self._reader, self._contents = name, piece.stamp, reader, contents

    def check(self) -> None:
        self.stamp = self._contents.open()
        check_stamp(self.name, self._saved, self.stamp)

    def records(self) -> Generator[Record, None, None]:
        self.check()
        try:
            yield from self._reader.records(self._contents)
        except Exception:
            if self._contents.failure is None:
                raise
        # Whatever a reader made of the store's failure, even an early end, this is the cause.
        if self._contents.failure is not None:
            raise self._contents.failure

    def is_at_fault(self, error: Exception) -> bool:
        return self._contents.failure is None and not isinstance(error, Misread)

    def close(self) -> None:
        self._contents.close()


def _kind_of(key: str) -> tuple[str, str | None]:
    if (suffix := _SUFFIX.search(key[-_LONGEST_SUFFIX:].lower())) is None:
        raise ValueError(
            f"cannot tell how to read {key}: Shards knows .tar, .tgz, .parquet, .jsonl and "
            ".ndjson, and .gz, .bz2, .xz or .zst after .tar, .jsonl, .ndjson and .json. Narrow the "
            "pattern, or give read= a generator function that takes the open file"
        )
    return ("tar", "gz") if suffix[0] == ".tgz" else (suffix[1] or "parquet", suffix[2])


def _check_suffixes(keys: Sequence[str], for_parquet: str | None) -> None:
    """`for_parquet` names an argument that was given and that no other format takes."""
    for key in {key[-_LONGEST_SUFFIX:].lstrip(string.digits): key for key in keys}.values():
        kind, _ = _kind_of(key)
        if kind != "parquet" and for_parquet:
            raise ValueError(f"{for_parquet} is for Parquet files, and {key} is not one")
        if kind == "parquet" and importlib.util.find_spec("pyarrow") is None:
            raise ModuleNotFoundError(
                "Parquet files need pyarrow; install aioloader with its [parquet] extra",
                name="pyarrow",
            )


def _checked_read(read: Any) -> Any:
    if read is not None and not callable(read):
        raise TypeError(f"read must be a generator function of an open file, not {read!r}")
    if inspect.isasyncgenfunction(read) or inspect.iscoroutinefunction(read):
        raise TypeError("read must be a plain generator function; put async work in transform=")
    return read


def _checked_columns(columns: Any) -> list[str] | None:
    if columns is None:
        return None
    names = list(columns) if isinstance(columns, Iterable) else []
    if isinstance(columns, str) or not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"columns must be a list of names such as ['text'], not {columns!r}")
    return list(dict.fromkeys(names))
