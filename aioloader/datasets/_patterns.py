"""Turns paths, URLs, globs and brace ranges into a list of files, without reading any."""

import fnmatch
import functools
import glob
import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote
from urllib.request import url2pathname

from braceexpand import braceexpand
from obstore.store import ObjectStore

from aioloader._util.seeds import derive
from aioloader.datasets._files import File, LocalFile
from aioloader.datasets._fsspec import FileSystem, check_scheme
from aioloader.datasets._links import Link, Web, digest_of_queries
from aioloader.datasets._listing import Listing
from aioloader.datasets._messages import without_credentials
from aioloader.datasets._objects import Objects
from aioloader.datasets._outages import Patience
from aioloader.datasets._stores import OBSTORE_SCHEMES, check_path, holds_options, open_url

MOST_FILES = 2_000_000

_WILDCARD = re.compile(r"[*?\[]")
_SCHEME = re.compile(r"[A-Za-z][\w+.:-]*(?=://)")
_LOGIN = re.compile("([^/]*@)?")
_RANGE = re.compile(r"\{(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?\}")


class Entry(NamedTuple):
    store: Objects | FileSystem | Web | None
    root: str
    """The store's URL, if it was made from one."""
    key: str
    """Without a store, an absolute path."""
    tag: str | None = None
    """The ETag, if a listing gave it."""
    link: str = ""
    """An http(s) URL as it was typed, which may hold secrets."""

    def file(self) -> File:
        if self.store is None:
            return LocalFile(self.key)
        if isinstance(self.store, Web):
            return self.store.file(Link.of(self.link))
        return self.store.file(self.key, self.root and self.root + self.key)


class Catalog:
    """The files of a dataset. Columns of plain values, so that nothing walks through them."""

    def __init__(self, source: Any, store: ObjectStore | None, patience: Patience) -> None:
        if not isinstance(store, ObjectStore | None):
            raise TypeError(f"store must be an obstore store, not {type(store).__name__}")
        if isinstance(source, ObjectStore):
            raise TypeError("name the files first, such as '*.tar', and pass the store as store=")
        many = isinstance(source, Iterable) and not isinstance(source, str | bytes)
        if isinstance(source, set | frozenset):
            raise TypeError("a set has another order in each process; pass sorted(source)")
        finder, entries = _Finder(store, patience), list[Entry]()
        for pattern in source if many else [source]:
            if not isinstance(pattern, str | os.PathLike):
                raise TypeError(f"source must be a path, a URL or a list of those, not {pattern!r}")
            entries += finder.entries(os.fspath(pattern))
            _check_count(len(entries))
        if not entries:
            raise ValueError("source is an empty list; name at least one file")
        self.patience = patience
        self._stores, self._roots, self.keys, self._tags, self._links = zip(*entries, strict=True)
        real = functools.cache(os.path.realpath)
        _check_distinct(entries, [_unlinked(entry, real) for entry in entries])
        # Without the folder that they share, so that the data may move.
        skipped = len(os.path.commonprefix(self.keys).rpartition("/")[0])  # noqa: RUF071
        self.identity = derive(ascii([key[skipped:].lstrip("/") for key in self.keys]))
        if (queries := digest_of_queries(filter(None, self._links))) is not None:
            self.identity = derive(self.identity, queries)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from before `retry_for` holds bare obstore stores, also for its links."""
        vars(self).update(state)
        if "patience" not in state:
            self.patience, self._links = Patience.of(), ("",) * len(self.keys)
            distinct = {id(store): store for store in state["_stores"] if store is not None}
            wrapped = {key: Objects(store, self.patience) for key, store in distinct.items()}
            self._stores = tuple(wrapped.get(id(store)) for store in self._stores)

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, number: int) -> Entry:
        columns = self._stores, self._roots, self.keys, self._tags, self._links
        return Entry(*(column[number] for column in columns))

    def contents(self) -> int | None:
        """A digest of what is known without a request: sizes on disk, and listed ETags."""
        files = zip(self._stores, self.keys, self._tags, strict=True)
        try:
            known = [os.path.getsize(key) if store is None else tag for store, key, tag in files]
        except OSError:
            return None  # reading it will say why
        return derive(ascii(known))


def _check_count(count: int) -> None:
    if count > MOST_FILES:
        raise ValueError(f"source names more than {MOST_FILES:,} files, which is the limit")


def _unlinked(entry: Entry, real: Callable[[str], str]) -> str:
    """A folder may have two names. A link to one file is more likely to be meant."""
    if entry.store is not None:
        return entry.key
    folder, separator, name = entry.key.rpartition(os.sep)
    return real(folder + separator).rstrip(os.sep) + separator + name


def _check_distinct(entries: Sequence[Entry], keys: Sequence[str]) -> None:
    if len(set(keys)) == len(keys):
        return
    places = (
        (entry.root, key, entry.file().identity if entry.store else "")
        for entry, key in zip(entries, keys, strict=True)
    )
    ((root, key, _), times), *_ = Counter(places).most_common(1)
    if times > 1:
        raise ValueError(
            f"source names {root}{key} {times} times, so its samples would repeat. Name it once; "
            "to draw from some files more often, use Mix(datasets, weights=)"
        )


class _Finder:
    def __init__(self, store: ObjectStore | None, patience: Patience) -> None:
        self._store = None if store is None else Objects(store, patience)
        self._web = Web(patience)
        self._open = functools.cache(lambda url: Objects(open_url(url), patience))
        self._mount = functools.cache(functools.partial(FileSystem, patience=patience))
        self._listings: dict[tuple[int, str, bool], Listing] = {}

    def entries(self, pattern: str) -> Iterator[Entry]:
        is_url = _SCHEME.match(pattern)
        scheme = is_url[0].lower() if is_url else ""
        if self._store is not None:
            if is_url:
                raise ValueError(
                    f"with store=, names are relative to the store; {without_credentials(pattern)} "
                    "is a URL"
                )
            for name in _expanded(pattern.removeprefix("./")):
                yield from self._in_store(self._store, "", name)
        elif not is_url:
            check_path(pattern)
            yield from _on_disk(pattern)
        elif scheme == "file":
            yield from _on_disk(url2pathname(pattern.partition("://")[2]))
        elif scheme in ("http", "https"):
            yield from map(self._on_server, _expanded(pattern))
        elif scheme not in OBSTORE_SCHEMES:
            yield from self._through_fsspec(scheme, pattern.partition("://")[2])
        else:
            if re.search(r"\?.*=|://[^/]*:.*@", pattern):
                raise holds_options(scheme)
            for url in _expanded(pattern):
                bucket, _, name = url.partition("://")[2].partition("/")
                root = f"{scheme}://{bucket}/"
                yield from self._in_store(self._open(root), root, name)

    def _on_server(self, url: str) -> Entry:
        if "*" in (link := Link.checked(url)).path:
            raise ValueError("a web server cannot be listed; use a range such as {000..127} for *")
        return Entry(self._web, link.root, unquote(link.path), link=url)

    def _through_fsspec(self, scheme: str, rest: str) -> Iterator[Entry]:
        check_scheme(scheme)
        rest, separator, archive = rest.partition("::")
        _, login, rest = _LOGIN.split(rest, maxsplit=1)
        if re.search(r"\?.*=|^[^/]*:\d*[^\d/\]].*@", rest):
            raise ValueError(
                f"this {scheme}:// URL seems to hold options, or a password with a slash; put "
                "them in fsspec's configuration"
            )
        for name in _expanded(rest):
            host = "" if archive else name.partition("/")[0]
            system = self._mount(scheme, login or "", host, separator + archive)
            yield from self._in_store(system, f"{scheme}://", name)

    def _in_store(self, store: Objects | FileSystem, root: str, name: str) -> list[Entry]:
        if not name or name.endswith("/"):
            raise _is_folder(root + name)
        if (wildcard := _WILDCARD.search(name)) is None:
            return [Entry(store, root, name)]
        folder = name[: name.rfind("/", 0, wildcard.start()) + 1]
        steps = name[len(folder) :].split("/")
        deep = len(steps) > 1 or steps == ["**"]
        if (place := (id(store), folder, deep)) not in self._listings:
            self._listings[place] = store.listing(folder, deep)
        objects = self._listings[place].objects
        keys = [key for key in objects if _matches(steps, key[len(folder) :].split("/"))]
        if not (keys := [name] if name in objects else sorted(keys)):
            where = f"{root}{name}" if root else f"{name} in {store.name}"
            raise _no_match(where, [key[len(folder) :] for key in objects])
        return [Entry(store, root, key, objects[key][1]) for key in keys]


def _expanded(pattern: str) -> list[str]:
    if "{" not in pattern:
        return [pattern]
    ranges = _RANGE.findall(pattern)
    _check_count(math.prod(abs(int(b) - int(a)) // max(int(by or 1), 1) for a, b, by in ranges))
    try:
        names = list(itertools.islice(braceexpand(pattern, escape=False), MOST_FILES + 1))
    except ValueError:
        raise ValueError(
            f"{without_credentials(pattern)} has a brace with no partner; write a range as "
            "{000..127}"
        ) from None
    _check_count(len(names))
    return names


def _matches(steps: Sequence[str], parts: Sequence[str]) -> bool:
    """As `glob` does: `**` is any number of folders, and wildcards pass over hidden names."""
    if not (steps and parts):
        return not (steps or parts)
    hidden = parts[0][:1] != steps[0][:1] and (parts[0].startswith(".") or _is_scratch(parts))
    if steps[0] == "**":
        deeper = not hidden and (len(steps) == len(parts) == 1 or _matches(steps, parts[1:]))
        return deeper or _matches(steps[1:], parts)
    return not hidden and fnmatch.fnmatchcase(parts[0], steps[0]) and _matches(steps[1:], parts[1:])


def _is_scratch(parts: Sequence[str]) -> bool:
    """Whether a Parquet file is under a folder such as Spark's `_temporary` or `_delta_log`.

    As in Spark, a name with `=` is a partition, whose column may begin with an underscore.
    """
    folder = parts[0] if len(parts) > 1 else ""
    return folder[:1] == "_" and "=" not in folder and parts[-1].lower().endswith(".parquet")


def _on_disk(pattern: str) -> Iterator[Entry]:
    """The part of the path that exists is taken as it is, whatever characters it has."""
    path = Path(pattern).expanduser().absolute()
    root = next(each for each in (path, *path.parents) if os.path.exists(each))
    if root == path:
        if path.is_dir():
            raise _is_folder(os.path.join(pattern, ""))
        yield Entry(None, "", str(path))
        return
    names, folder = _expanded(str(path.relative_to(root))), os.path.join(root, "")
    for name in names:
        if _WILDCARD.search(name):
            found = sorted(
                folder + each
                for each in glob.iglob(name, root_dir=root, recursive=True)
                if f"{os.sep}_" not in os.sep + each or _matches(Path(name).parts, Path(each).parts)
            )
            found = [each for each in found if not os.path.isdir(each)]
        else:  # of a long range, only the ends are looked for
            absent = name in (names[0], names[-1]) and not os.path.exists(folder + name)
            found = [] if absent else [folder + name]
        if not found:
            raise _no_match(folder + name, os.listdir(root) if root.is_dir() else [])
        yield from (Entry(None, "", each) for each in found)


def _is_folder(name: str) -> IsADirectoryError:
    example = "**/*.parquet" if "parquet" in name.lower() else "*.tar"
    return IsADirectoryError(
        f"{name or 'the source'} is a folder; say which of its files to read, as in {name}{example}"
    )


def _no_match(pattern: str, beside: list[str]) -> FileNotFoundError:
    others = ", ".join(sorted(beside)[:3])
    hint = f"the nearest folder has names such as {others}" if others else "nothing is there"
    return FileNotFoundError(f"no file matches {pattern}; {hint}")
