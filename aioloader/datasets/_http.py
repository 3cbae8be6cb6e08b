"""Sends one HTTP request just as it is given, and reads the reply."""

import re
import time
import urllib.request
from collections.abc import AsyncGenerator, Mapping
from email.utils import parsedate_to_datetime
from typing import Any

from aioloader.datasets._files import Version
from aioloader.datasets._loops import for_this_loop
from aioloader.datasets._messages import failure_of, without_credentials
from aioloader.datasets._outages import STALL_SECONDS, Unavailable, may_pass

_CONNECT_SECONDS = 5.0
_BUFFER_BYTES = 1 << 20


async def _session() -> AsyncGenerator[Any, None]:
    import aiohttp  # slow to import, and only links need it

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"Accept-Encoding": "identity"},
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=STALL_SECONDS),
        auto_decompress=False,
        read_bufsize=_BUFFER_BYTES,
    ) as session:
        yield session, urllib.request.getproxies_environment()


async def send(method: str, url: str, headers: dict[str, str], name: str) -> "Reply":
    import aiohttp
    import yarl

    session, proxies = await for_this_loop(_session)
    try:
        target = yarl.URL(url, encoded=True)
        proxy = proxies.get(target.scheme) or proxies.get("all")
        if proxy and urllib.request.proxy_bypass_environment(target.raw_authority, proxies):  # type: ignore[attr-defined]
            proxy = None
        if proxy and "://" not in proxy:
            proxy = f"http://{proxy}"
        response = await session.request(
            method, target, headers=headers, proxy=proxy, allow_redirects=False
        )
        return Reply(response, url)
    except (aiohttp.ClientError, OSError, ValueError) as error:
        reason = without_credentials(f"{type(error).__name__}: {error}")
        failure, lasting = OSError(f"cannot read {name}: {reason}"), isinstance(error, ValueError)
    raise failure if lasting else Unavailable(failure, answered=False)


class Reply:
    """An HTTP response whose body is still to come. Leaving its `with` block ends it."""

    def __init__(self, response: Any, url: str) -> None:
        self._response, self.url, self.broke_off = response, url, False
        self.status: int = response.status
        self.headers: Mapping[str, str] = response.headers
        span = re.match(r"bytes[ =](?:(\d+)-\d+|\*)/(\d+)?", self.headers.get("Content-Range", ""))
        self.start = int(span[1]) if span and span[1] else None
        self.size: int | None = int(span[2]) if span and span[2] else None
        """The size of the whole file, where the reply tells it."""
        if self.status == 200:
            self.size = response.content_length

    def __enter__(self) -> "Reply":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._response.release()

    def version(self, size: int) -> Version:
        return Version(size, self.headers.get("ETag"), _date(self.headers.get("Last-Modified")))

    async def next_piece(self) -> bytes:
        """Empty at the end of the body, and where it breaks off."""
        import aiohttp

        try:
            return bytes(await self._response.content.readany())
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError):
            self.broke_off = True
            return b""

    async def read(self) -> memoryview:
        """As much of the body as arrives."""
        pieces = []
        while piece := await self.next_piece():
            pieces.append(piece)
        return memoryview(b"".join(pieces))

    async def failure(self, name: str) -> Exception:
        """A body may echo the request with its secrets, so only a cloud's error code is taken."""
        code = re.search(rb"<Code>(\w{1,60})<", await self.next_piece())
        reason = f"status code: {self.status}" + (f" {code[1].decode()}" if code else "")
        error = failure_of(f"cannot read {name}", self.status, reason)
        if may_pass(self.status):
            return Unavailable(error, True, retry_after(self.status, self.headers))
        return error


def retry_after(status: int, headers: Mapping[str, str]) -> float:
    """The seconds that a refusal asks for. The Hugging Face Hub gives them under RateLimit."""
    asked = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", asked, re.ASCII):
        return float(asked)
    if then := _date(asked):
        return max(0.0, then - (_date(headers.get("Date")) or time.time()))
    reset = re.search(r";\s*t=([0-9]+)", headers.get("RateLimit", ""))
    return float(reset[1]) if reset and status == 429 else 0.0


def _date(text: str | None) -> float:
    """0 for a header that is missing or is no date."""
    try:
        return parsedate_to_datetime(text or "").timestamp()
    except ValueError:
        return 0.0
