"""Files in any store that fsspec knows and obstore does not, such as the Hugging Face Hub."""

import asyncio
import contextlib
import ftplib
import os
import re
import textwrap
from collections import deque
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import unquote
from weakref import WeakKeyDictionary

from aioloader.datasets._files import File, RemoteFile, Version
from aioloader.datasets._http import retry_after
from aioloader.datasets._links import Link, LinkFile
from aioloader.datasets._listing import Listing
from aioloader.datasets._loops import for_this_loop, on_thread
from aioloader.datasets._messages import failure_of, without_credentials
from aioloader.datasets._outages import STALL_SECONDS, Health, Patience, Unavailable, may_pass

T = TypeVar("T")

_VERSION_FIELDS = (
    *("etag", "blobid", "xethash", "sha", "md5", "crc"),
    *("mtime", "modificationtime", "lastmodified", "modified", "updated", "modify", "created"),
)
"""What file systems call a file's version, best first, in lower case and without underscores."""
_REFUSAL = re.compile(r"(permission|access( is)?) denied", re.IGNORECASE)
"""How a client that raises no `PermissionError` words one."""
_FTP_STATUSES = {"530": 403, "532": 403, "550": 404}
_CROWDED = re.compile("too many|maximum number", re.IGNORECASE)
"""Some FTP servers also answer 530 when they have no room for another connection."""
_LONGEST_REASON = 400
"""Hadoop's errors hold a whole Java stack trace."""
_MISTAKES = (ValueError, TypeError, LookupError, NotImplementedError, IsADirectoryError)
"""These are about the request, so sending it again would not help."""
_MOST_CONNECTIONS = 8
_SLOWEST_BYTES_A_SECOND = 1 << 16

_idle: "WeakKeyDictionary[FileSystem, deque[tuple[int, Any]]]" = WeakKeyDictionary()
"""Clients that are not in use, each with the process that made it. A dataset holds none of them."""


class FileSystem:
    """One fsspec file system. A key is what follows `scheme://`, without a login.

    Many clients are unsafe to share among threads, so each call borrows one for itself.
    """

    def __init__(self, scheme: str, login: str, host: str, chain: str, patience: Patience) -> None:
        """`chain` is empty, or `::` and the URL of an archive that holds the files."""
        self._scheme, self._login, self.chain, self.patience = scheme, login, chain, patience
        self._url = f"{scheme}://{login}{host}/{chain}"
        self.name = f"{scheme}://{host}"

    @property
    def health(self) -> Health:
        return Health.of(self.name + self.chain)

    def file(self, key: str, name: str | None = None) -> File:
        kind = _HubFile if self._scheme == "hf" else _FsspecFile
        return kind(self, key, f"{self._scheme}://{key}{without_credentials(self.chain)}")

    def listing(self, folder: str, deep: bool) -> Listing:
        """`find` passes over a folder that fails to list, and its files would be missed."""
        objects: dict[str, tuple[int, str | None]] = {}
        folders = [folder]
        while folders:
            here = folders.pop()
            for name, info in self.patience.ask_blocking(self.health, self.call, _entries, here):
                if info["type"] != "directory":
                    objects[here + name] = info["size"], _tag(info)
                elif deep:
                    folders.append(f"{here}{name}/")
        return Listing(objects, [])

    def call(self, function: Callable[..., T], key: str, *args: Any) -> T:
        """One attempt at `function(client, path, *args)`.

        A client that fails is dropped, so that the next connects and logs in again.
        """
        idle = _idle.setdefault(self, deque())
        try:
            pid, client = idle.pop()
        except IndexError:
            pid, client = 0, None
        reused = pid == os.getpid()
        client = client if reused else None
        try:
            if not reused:
                client = self._connect()
            result = function(client, client._strip_protocol(f"{self._scheme}://{key}"), *args)
            idle.append((os.getpid(), client))
            return result
        except ImportError:
            raise
        except Exception as error:
            failure = self._explained(error, key, connected=client is not None)
        if reused and isinstance(failure, PermissionError):
            idle.clear()
            self.patience.note_retry()
            return self.call(function, key, *args)
        raise failure

    def _connect(self) -> Any:
        import fsspec

        url, login = self._url, {}
        if self._scheme == "ftp" and self._login:  # fsspec would not decode the login.
            user, _, password = self._login.removesuffix("@").partition(":")
            url = url.replace(self._login, "", 1)
            login = {"username": unquote(user), "password": unquote(password)}
        return fsspec.core.url_to_fs(url, skip_instance_cache=True, **login)[0]

    def _explained(self, error: Exception, key: str, connected: bool) -> Exception:
        """Each client has errors of its own, so one that is not known to last may pass."""
        reason = without_credentials(f"{type(error).__name__}: {error}")
        if password := self._login.partition(":")[2].removesuffix("@"):
            reason = reason.replace(password, "***").replace(unquote(password), "***")
        start = f"cannot read {self._scheme}://{key}"
        if self.chain and not connected:
            start = f"cannot open the archive {without_credentials(self.chain[2:])}"
            if isinstance(error, FileNotFoundError):  # fsspec's message is about globs.
                reason = type(error).__name__
        response = getattr(error, "response", None)
        status = getattr(response, "status_code", 0)
        if isinstance(error, FileNotFoundError):
            status = 404
        elif isinstance(error, PermissionError) or (not status and _REFUSAL.search(reason)):
            status = 403
        elif isinstance(error, ftplib.error_perm) and not _CROWDED.search(reason):
            status = _FTP_STATUSES.get(str(error)[:3], 0)
        reason = textwrap.shorten(reason, _LONGEST_REASON)
        failure = failure_of(start, status, reason)
        if may_pass(status):
            return Unavailable(failure, True, retry_after(status, getattr(response, "headers", {})))
        return failure if status or isinstance(error, _MISTAKES) else Unavailable(failure, False)

    async def attempt(self, function: Callable[..., T], key: str, *args: Any, size: int = 0) -> T:
        """`call` on a thread, which is left behind if `size` bytes take it far too long."""
        seconds = STALL_SECONDS + size / _SLOWEST_BYTES_A_SECOND
        async with await for_this_loop(_connections):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    return await on_thread(self.call, function, key, *args)
        error = OSError(f"cannot read {self._scheme}://{key}: no answer in {seconds:.0f} s")
        raise Unavailable(error, answered=False)


def check_scheme(scheme: str) -> None:
    """Raise unless fsspec can read such URLs here."""
    if "::" in scheme:
        raise ValueError(f"{scheme}:// is not supported; to keep downloads, pass cache=")
    try:
        import fsspec
    except ModuleNotFoundError:
        raise ModuleNotFoundError(
            f"{scheme}:// URLs need fsspec; install aioloader with its [fsspec] extra",
            name="fsspec",
        ) from None
    if scheme not in {*fsspec.available_protocols(), *fsspec.registry}:
        raise ValueError(
            f"neither obstore nor fsspec knows {scheme}:// URLs; check the scheme, or install "
            "the package that adds it to fsspec"
        )
    fsspec.get_filesystem_class(scheme)  # its error names the package that is missing


async def _connections() -> AsyncGenerator[asyncio.Semaphore, None]:
    yield asyncio.Semaphore(_MOST_CONNECTIONS)


def _entries(client: Any, path: str) -> list[tuple[str, Mapping[str, Any]]]:
    """What is directly in a folder, by name. Some clients list the folder itself as well."""
    client.invalidate_cache(path)
    named = ((info["name"].strip("/"), info) for info in client.ls(path, detail=True))
    return [(name.rpartition("/")[2], info) for name, info in named if name != path.strip("/")]


def _tag(info: Mapping[str, Any]) -> str | None:
    fields = {str(name).lower().replace("_", ""): value for name, value in info.items() if value}
    return next((str(fields[name]) for name in _VERSION_FIELDS if name in fields), None)


def _version(client: Any, path: str) -> Version:
    for cached in path, client._parent(path):
        client.invalidate_cache(cached)
    if (info := client.info(path))["type"] == "directory":
        raise IsADirectoryError("it is a folder; say which of its files to read, as in *.parquet")
    return Version(int(info["size"]), _tag(info), 0.0)


def _read(client: Any, path: str, start: int, end: int) -> tuple[bytes, Version]:
    """fsspec does not say which version it read, so the version is asked for afterwards."""
    from fsspec.caching import BaseCache

    with client.open(path, "rb") as file:
        # fsspec would read megabytes ahead, and no option for that works with every client.
        if isinstance(cache := getattr(file, "cache", None), BaseCache):
            file.cache = BaseCache(0, cache.fetcher, cache.size)
        file.seek(start)
        data = file.read(end - start)
    return data, _version(client, path)


class _FsspecFile(RemoteFile):
    def __init__(self, system: FileSystem, key: str, name: str) -> None:
        super().__init__(name, system.patience, system.health)
        self._system, self._key = system, key

    @property
    def identity(self) -> str:
        return self.name + self._system.chain.partition("?")[2]

    async def _head(self) -> Version:
        return await self._system.attempt(_version, self._key)

    async def _range(self, start: int, end: int, version: Version) -> memoryview:
        data, now = await self._system.attempt(_read, self._key, start, end, size=end - start)
        if not version.is_like(now):
            raise self.changed()
        return memoryview(data)


class _HubFile(LinkFile):
    """The Hub's files are read as links, whose replies carry their version.

    Asking for the version after each range would soon use up the quota of the Hub's API.
    """

    def __init__(self, system: FileSystem, key: str, name: str) -> None:
        super().__init__(name, Link(system.name, "", "", ""), system.patience)
        self._system, self._key = system, key
        self._located: tuple[str, Any] | None = None

    async def _address(self) -> tuple[str, dict[str, str]]:
        """The token is looked up for each request, so that a new login takes effect."""
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        if self._located is None:
            self._located = await self._system.attempt(_hub_url, self._key)
        url, token = self._located
        return url, build_hf_headers(token=token)


def _hub_url(client: Any, path: str) -> tuple[str, Any]:
    """`client.url` lists the file's folder, which a repository's files can do without."""
    from huggingface_hub import hf_hub_url

    if not hasattr(place := client.resolve_path(path), "repo_id"):
        return client.url(path), client.token
    url = hf_hub_url(
        place.repo_id,
        place.path_in_repo,
        repo_type=place.repo_type,
        revision=place.revision,
        endpoint=client.endpoint,
    )
    return url, client.token
