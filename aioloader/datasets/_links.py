"""Files behind http(s) links. A link is sent as it was typed, whatever its host."""

import asyncio
import base64
import contextlib
import functools
import re
import string
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import filterfalse
from typing import IO, Any, NamedTuple
from urllib.parse import quote, unquote, unquote_to_bytes, urljoin

from obstore.store import HTTPStore

from aioloader._util.seeds import derive
from aioloader.datasets import _http
from aioloader.datasets._files import File, RemoteFile, Version
from aioloader.datasets._messages import STORE_ERRORS, status_in
from aioloader.datasets._objects import ODD_KEY, Objects, version_of
from aioloader.datasets._outages import Health, Patience, Unavailable
from aioloader.datasets._stores import NO_RETRIES, check_process, is_inherited, open_url

_URL = re.compile(r"([^/]*)//(?:([^/?#]*)@)?([^/?#]*)/?([^?#]*)(\?[^#]*)?")
"""`urlsplit` takes a tenth of a second over 10,000 names."""
_ROOT = re.compile(r"https?://(\[.*\]|[^:]+)(:\d*)?/")
_SENT_AS_IS = string.punctuation.translate(dict.fromkeys(b'"<>'))
_SIGNING = re.compile(
    r"(x-amz-(?!version).*|x-goog-.*|awsaccesskeyid|googleaccessid|signature|expires|policy"
    r"|key-pair-id|sig|s[eptvr]|spr|sip|sk[a-z]+)=",
    re.IGNORECASE,
)
"""The parameters with which the clouds sign a link. A new signature names the same file."""
_SECRET = re.compile(r"[^=]*(token|secret|password|signature|hmac|expir)", re.IGNORECASE)
"""What other servers call the parameters that grant access."""
_S3_BUCKET = re.compile(r"https://[^./]+\.s3\.([^./]+\.)?amazonaws\.com/")
_NOT_PUBLIC = (400, 401, 403, 404, 409)
"""How S3, R2 and Azure answer a request without credentials for a private file."""
_BROKEN = (500, 502, 504)
"""How a server, or the proxy before it, answers a method that its code does not handle."""
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
_PLAIN_PATH = re.compile(r"[\w.~/=+,@:-]*", re.ASCII)
_BULK_BYTES = 1 << 19
"""From this size on, obstore downloads a range, because it does so without the GIL."""


class Link(NamedTuple):
    root: str
    """The scheme and host, with a final slash."""
    login: str
    path: str
    query: str

    @classmethod
    def of(cls, url: str) -> "Link":
        parts = _URL.match(url)
        assert parts is not None
        scheme, login, host, path, query = parts.groups("")
        return cls(f"{scheme.lower()}//{host}/", login, path, query)

    @classmethod
    def checked(cls, url: str) -> "Link":
        """Where a password has a stray separator, its start is taken for the port."""
        if not _ROOT.fullmatch((link := cls.of(url)).root):
            raise ValueError(
                "a link needs a host, and a number for its port. In a password, write / as %2F, "
                "? as %3F and # as %23"
            )
        return link

    @property
    def url(self) -> str:
        """Without the login. Only what cannot stand in a request, such as a space, is encoded."""
        path = re.sub("%(?![0-9A-Fa-f]{2})", "%25", self.path)
        return self.root + quote(path + self.query, _SENT_AS_IS, errors="surrogateescape")

    @property
    def is_plain(self) -> bool:
        """Whether obstore would also send it as it is."""
        if self.login or "'" in self.query or ODD_KEY.search(self.path):
            return False
        return bool(_PLAIN_PATH.fullmatch(self.path))

    @property
    def selector(self) -> str:
        """What chooses the file besides its name: the encoding, the query and the user."""
        path = self.path if "%" in self.path else ""
        return " ".join(filter(None, [path, *self.parameters, self.login.partition(":")[0]]))

    @property
    def parameters(self) -> list[str]:
        """The query's, without a cloud's signature."""
        return [each for each in self.query[1:].split("&") if each and not _SIGNING.match(each)]


def digest_of_queries(urls: Iterable[str]) -> int | None:
    """Of the parameters that tell links with one path apart. `None` if there are none.

    A parameter that all such links share may be a secret, or be renewed, so it is left out.
    """
    paths = defaultdict[str, list[set[str]]](list)
    for url in urls:
        paths[url.partition("?")[0]].append(set(Link.of(url).parameters) if "?" in url else set())
    telling = []
    for queries in paths.values():
        shared = set.intersection(*queries)
        telling += [sorted(filterfalse(_SECRET.match, query - shared)) for query in queries]
    return derive(ascii(telling)) if any(telling) else None


class Web:
    """Makes the files of a dataset's links.

    A plain link into a bucket is sent as it is. If the bucket turns out to be private, the
    environment's credentials sign its requests from then on.
    """

    def __init__(self, patience: Patience) -> None:
        self._patience = patience
        self._buckets: dict[str, Objects] = {}
        self.private: set[str] = set()
        """The roots that have served only a signed request."""

    def file(self, link: Link, signed: Callable[[], File] | None = None) -> File:
        """`signed` gives the same file through a store that has credentials."""
        file = LinkFile(link.root + unquote(link.path), link, self._patience)
        if signed is None and _S3_BUCKET.fullmatch(link.root):
            signed = functools.partial(self._in_bucket, link, file.name)
        if signed is None or link.query or link.login:
            return file
        return _BucketLink(file, signed, link.root, self)

    def note_private(self, root: str) -> None:
        self.private.add(root)

    def _in_bucket(self, link: Link, name: str) -> File:
        if link.root not in self._buckets:
            self._buckets[link.root] = Objects(open_url(link.root), self._patience)
        return self._buckets[link.root].file(unquote(link.path), name)


class _BucketLink(File):
    def __init__(self, plain: File, signed: Callable[[], File], root: str, web: Web) -> None:
        self.name, self._plain, self._root, self._web = plain.name, plain, root, web
        self._signed = functools.cache(signed)

    async def _asked(self, method: str, *args: Any) -> Any:
        if self._root in self._web.private:
            return await getattr(self._signed(), method)(*args)
        try:
            return await getattr(self._plain, method)(*args)
        except OSError as error:
            if status_in(str(error)) not in _NOT_PUBLIC:
                raise
            refusal = error
        try:
            result = await getattr(self._signed(), method)(*args)
        except OSError as error:
            refusal.add_note(f"With the environment's credentials: {error}")
            raise refusal from None
        self._web.note_private(self._root)
        return result

    async def head(self) -> Any:
        return await self._asked("head")

    async def get(self, start: int, end: int, version: Version) -> Any:
        return await self._asked("get", start, end, version)

    async def whole(self) -> Any:
        return await self._asked("whole")


class LinkFile(RemoteFile):
    def __init__(self, name: str, link: Link, patience: Patience) -> None:
        super().__init__(name, patience, Health.of(link.root))
        self._link = link
        self._moved_to: str | None = None
        """Where the latest download was redirected. The next one goes straight there."""
        self._bulk: Link | None = None
        """A plain link to the file that has shown that it serves ranges."""
        self._bulk_failed = False
        self._copy: IO[bytes] | None = None
        """The whole file on disk, from a server that ignores Range."""
        self._copying = asyncio.Lock()

    @property
    def identity(self) -> str:
        return f"{self.name} {self._link.selector}".rstrip()

    async def _address(self) -> tuple[str, dict[str, str]]:
        """The URL, and the headers that only its own server may see."""
        if not self._link.login:
            return self._link.url, {}
        user, _, password = self._link.login.partition(":")
        login = base64.b64encode(unquote_to_bytes(f"{user}:{password}")).decode()
        return self._link.url, {"Authorization": f"Basic {login}"}

    async def _head(self) -> Version:
        """Some servers refuse HEAD or give it no length, and a link signed for GET does too."""
        try:
            with contextlib.suppress(OSError), await self._open("HEAD") as reply:
                if reply.size:
                    return reply.version(reply.size)
        except Unavailable as failure:
            if failure.retry_after or status_in(str(failure.error)) not in _BROKEN:
                raise
            self._patience.note_retry()
        with await self._open("GET", "bytes=0-0") as reply:
            if reply.size is not None:
                return reply.version(reply.size)
        with await self._open("GET") as reply:
            return reply.version(await self._keep_copy(reply))

    async def _whole(self) -> tuple[Version, memoryview] | None:
        with await self._open("GET") as reply:
            data = await reply.read()
        return None if reply.broke_off else (reply.version(len(data)), data)

    async def _range(self, start: int, end: int, version: Version) -> memoryview:
        if self._bulk and end - start >= _BULK_BYTES and not (self._bulk_failed or is_inherited()):
            if (data := await _in_bulk(self._bulk, start, end, version)) is not None:
                return data
            self._bulk_failed = True
            self._patience.note_retry()
        if self._copy is None:
            with await self._open("GET", f"bytes={start}-{end - 1}") as reply:
                size = version.size if reply.size is None else reply.size
                if reply.status == 416 or not version.is_like(reply.version(size)):
                    raise self.changed()
                if reply.status == 206 and reply.start != start:
                    raise OSError(f"the server sent another part of {self.name} than was asked for")
                if reply.status == 206:
                    return (await reply.read())[: end - start]
                async with self._copying:
                    if self._copy is None and await self._keep_copy(reply) != version.size:
                        self._copy = None
                        raise self.changed()
        assert self._copy is not None
        self._copy.seek(start)
        return memoryview(self._copy.read(end - start))

    async def _keep_copy(self, reply: _http.Reply) -> int:
        """Download the whole file to a temporary one, and return its size."""
        with contextlib.ExitStack() as on_failure:
            copy = on_failure.enter_context(tempfile.TemporaryFile())
            while piece := await reply.next_piece():
                copy.write(piece)
            if reply.broke_off:
                raise Unavailable(OSError(f"the download of {self.name} broke off"), answered=True)
            weakref.finalize(self, on_failure.pop_all().close)
        self._copy = copy
        return copy.tell()

    async def _open(self, method: str, span: str | None = None) -> _http.Reply:
        url, private = await self._address()
        headers = {"Range": span} if span else {}
        if method == "GET" and (moved_to := self._moved_to):
            try:
                return await self._follow(method, moved_to, headers, url, private)
            except OSError:  # the address was signed, and has expired
                self._moved_to = None
            except Unavailable:
                self._moved_to = None
                raise
        return await self._follow(method, url, headers, url, private)

    async def _follow(
        self, method: str, url: str, headers: dict[str, str], home: str, private: dict[str, str]
    ) -> _http.Reply:
        """Follow redirects from `url`. The `private` headers go only to the server of `home`."""
        for _ in range(_MOST_REDIRECTS):
            own = private if Link.of(url).root == Link.of(home).root else {}
            reply = await _http.send(method, url, headers | own, self.name)
            if reply.status in (200, 206) or (reply.status == 416 and headers):
                self._moved_to = url if method == "GET" and url != home else self._moved_to
                offered = url == home and reply.headers.get("Accept-Ranges") == "bytes"
                if (reply.status == 206 or offered) and not own and Link.of(url).is_plain:
                    self._bulk = Link.of(url)
                return reply
            with reply:
                if reply.status not in _REDIRECTS or "Location" not in reply.headers:
                    raise await reply.failure(self.name)
            url = reply.headers["Location"]
            url = Link.of(url if "://" in url[:8] else urljoin(reply.url, url)).url
        raise OSError(f"cannot read {self.name}: it redirects more than {_MOST_REDIRECTS} times")


async def _in_bulk(link: Link, start: int, end: int, version: Version) -> memoryview | None:
    """`None` for anything but the bytes that are due. obstore hides the headers that say why."""
    check_process()
    try:
        store = _server(link.root + link.query)
        response = await store.get_async(link.path, options={"range": (start, end)})
        if version.is_like(version_of(response.meta)):
            return memoryview(await response.bytes_async())
    except (*STORE_ERRORS, ValueError):
        pass
    return None


@functools.lru_cache(maxsize=32)
def _server(url: str) -> HTTPStore:
    return HTTPStore(url, client_options={"allow_http": True}, retry_config=NO_RETRIES)
