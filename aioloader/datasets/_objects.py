"""Files in an obstore store: S3, Google Cloud Storage, Azure, or one that the user configured."""

import functools
import os
import re
from collections.abc import Awaitable, Callable, Mapping
from datetime import timedelta
from typing import Any, TypeVar
from urllib.parse import quote

import obstore
from obstore.store import HTTPStore, LocalStore, ObjectStore

from aioloader.datasets import _aws, _http
from aioloader.datasets._files import File, LocalFile, RemoteFile, Version
from aioloader.datasets._listing import Listing, listing
from aioloader.datasets._loops import on_thread
from aioloader.datasets._messages import STORE_ERRORS, explain, failure_of, name_of, status_in
from aioloader.datasets._outages import Health, Patience, Unavailable
from aioloader.datasets._stores import check_process, is_inherited

T = TypeVar("T")

ODD_KEY = re.compile(r"^/|//|(?:^|/)\.\.?(?:/|$)|[\x00-\x1f\x7f\ud800-\udfff]")
"""obstore cannot name these."""
_THROTTLED = (429, 503)
_PAGE_RETRIES = {"max_retries": 3, "backoff": {"init_backoff": timedelta(milliseconds=50)}}


class Objects:
    """An obstore store, with retries, clear errors, and credentials that are renewed."""

    def __init__(self, store: ObjectStore, patience: Patience) -> None:
        self.store, self.patience, self.name = store, patience, name_of(store)
        bucket = self.name.partition(", prefix=")[0]
        self._server = f"{bucket} at {_aws.endpoint_of(store)}"
        self._current = store
        """`store`, or a copy of it with newer credentials. Any thread may replace it."""
        self._has_worked = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Objects, (self.store, self.patience)

    @property
    def health(self) -> Health:
        return Health.of(self._server)

    def listing(self, folder: str, deep: bool, folders: bool = False) -> Listing:
        request = functools.partial(listing, self._lister, folder, deep=deep, folders=folders)
        return self.patience.ask_blocking(self.health, request)

    @functools.cached_property
    def _lister(self) -> ObjectStore:
        """Only obstore can repeat one page, and a long listing seldom has no fault at all."""
        retries = getattr(self.store, "retry_config", None) or {}
        if self.patience.seconds and retries.get("max_retries") == 0:
            return _copy_of(self.store, retry_config=_PAGE_RETRIES)
        return self.store

    def file(self, key: str, name: str | None = None) -> File:
        store, odd = self.store, ODD_KEY.search(key)
        # Only the store knows what a relative prefix stood for when it was made.
        if isinstance(store, LocalStore) and (odd or os.path.isabs(store.prefix or "/")):
            return LocalFile(os.path.join(store.prefix or "/", key))
        if (odd or is_inherited()) and _aws.can_reach(store):
            return BotocoreFile(self, key, name)
        if not odd:
            return StoredFile(self, key, name)
        raise ValueError(
            f"obstore cannot name {key!r} in {self.name}; check it for a stray slash, dot or "
            "control character. On S3, aioloader's [aws] extra reads such keys"
        )

    async def read(self, key: str) -> bytes:
        """As `File.whole` does, without the cost of learning the version."""
        data = await self.patience.ask(self.health, self.attempt, _contents, key)
        return bytes((await self.file(key).whole())[1] if data is None else data)

    async def attempt(self, request: Callable[..., Awaitable[T]], key: str, *args: Any) -> T:
        """Await `request(store, key, *args)`. Credentials that stop working are fetched again."""
        store, renewed, health = self._current, False, self.health
        if health.throttles:
            await _raise_if_throttled(store, key, f"cannot read {key!r} from {self.name}")
            health.note_throttling(False)
        while True:
            try:
                result = await request(store, key, *args)
                break
            except STORE_ERRORS as error:
                failure = explain(error, f"read {key!r} from", store)
            if isinstance(failure, Unavailable):
                health.note_throttling(status_in(str(failure.error)) in _THROTTLED)
                raise failure
            # S3 answers an expired token with 400, and a reply to HEAD has no body to say why.
            refused = isinstance(failure, PermissionError) or status_in(str(failure)) == 400
            if renewed or not (refused and self._has_worked and hasattr(store, "config")):
                raise failure
            store, renewed = _renewed(store) if store is self._current else self._current, True
            self.patience.note_retry()
        self._has_worked = True
        if renewed:
            self._current = store
        return result


async def _raise_if_throttled(store: Any, key: str, start: str) -> None:
    """obstore hides a refusal's Retry-After, so a HEAD of our own finds out when to come back."""
    try:
        if (url := await _link_to(store, key)) is None:
            return
        reply = await _http.send("HEAD", url, {}, key)
    except (*STORE_ERRORS, ValueError, Unavailable):
        return  # the request itself will say what is wrong
    with reply:
        if reply.status in _THROTTLED:
            error = failure_of(start, reply.status, f"status code: {reply.status}")
            raise Unavailable(error, True, _http.retry_after(reply.status, reply.headers))


async def _link_to(store: Any, key: str) -> str | None:
    """`None` where obstore cannot sign a link, or would look for credentials that it lacks."""
    if isinstance(store, HTTPStore):
        folder, mark, query = store.url.partition("?")
        return f"{folder.removesuffix('/')}/{quote(key)}{mark}{query}"
    if is_inherited() or _aws.is_anonymous(store):
        return None
    return await obstore.sign_async(store, "HEAD", key, timedelta(minutes=5))


def _renewed(store: Any) -> ObjectStore:
    """A copy reads the environment again, and has no cached token."""
    _aws.forget_clients()
    if isinstance(provider := store.credential_provider, _aws.Profile):
        return _copy_of(store, credential_provider=_aws.Profile(provider.name))
    return _copy_of(store)


def _copy_of(store: Any, **changes: Any) -> ObjectStore:
    args, options = store.__getnewargs_ex__()
    copy: ObjectStore = type(store)(*args, **options | changes)
    return copy


async def _contents(store: ObjectStore, key: str) -> Any:
    check_process()
    return await _body(await store.get_async(key))


async def _body(response: Any) -> Any:
    """`None` if it breaks off."""
    try:
        return await response.bytes_async()
    except STORE_ERRORS:
        return None


def version_of(meta: Mapping[str, Any]) -> Version:
    return Version(meta["size"], meta["e_tag"], meta["last_modified"].timestamp())


class _ObjectFile(RemoteFile):
    def __init__(self, objects: Objects, key: str, name: str | None) -> None:
        super().__init__(name or f"{key!r} in {objects.name}", objects.patience, objects.health)
        self._objects, self._key = objects, key

    @property
    def identity(self) -> str:
        """A web store's name leaves out its query, which may choose the file."""
        return self.name + getattr(self._objects.store, "url", "").partition("?")[2]

    async def _ranged(self, request: Callable[..., Awaitable[T]], start: int, end: int) -> T:
        try:
            return await self._objects.attempt(request, self._key, start, end)
        except OSError as error:
            if re.search("status code: 416|Wanted range starting", str(error)):
                raise self.changed() from None
            raise


class StoredFile(_ObjectFile):
    _has_broken_off = False

    async def _head(self) -> Version:
        check_process()
        return version_of(await self._objects.attempt(lambda s, key: s.head_async(key), self._key))

    async def _whole(self) -> tuple[Version, memoryview] | None:
        check_process()
        response = await self._objects.attempt(lambda s, key: s.get_async(key), self._key)
        version, data = version_of(response.meta), await _body(response)
        return None if data is None else (version, memoryview(data))

    async def _range(self, start: int, end: int, version: Version) -> memoryview:
        """Taking a reply piece by piece is slower, so that waits until one has broken off."""
        check_process()
        response = await self._ranged(
            lambda store, key, *span: store.get_async(key, options={"range": span}), start, end
        )
        if not version.is_like(version_of(response.meta)):
            raise self.changed()
        data = bytearray()
        try:
            if not self._has_broken_off:
                return memoryview(await response.bytes_async())
            async for piece in response.stream(min_chunk_size=1):
                data += piece
        except STORE_ERRORS:
            self._has_broken_off = True
        return memoryview(data)


class BotocoreFile(_ObjectFile):
    """An S3 object that obstore cannot reach, for its odd key or because of a fork."""

    async def _head(self) -> Version:
        def head(store: Any, key: str) -> Any:
            return on_thread(lambda: _aws.Bucket(store).head(key))

        reply = await self._objects.attempt(head, self._key)
        return Version(reply["ContentLength"], reply["ETag"], reply["LastModified"].timestamp())

    async def _range(self, start: int, end: int, version: Version) -> memoryview:
        def get(store: Any, key: str, start: int, end: int) -> Any:
            return on_thread(lambda: _aws.Bucket(store).get(key, Range=f"bytes={start}-{end - 1}"))

        reply, data = await self._ranged(get, start, end)
        if reply["ETag"] != version.tag:
            raise self.changed()
        return memoryview(data)
