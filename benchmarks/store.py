"""A loopback object store that answers any GET with 4 KiB, or a file, after a log-normal delay.

Under /tail/, one request in a hundred takes a second. The delay belongs to the request and not to
the key, so a second attempt is drawn afresh.
"""

import asyncio
import math
import random
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import uvloop

HOST = "127.0.0.1"
OBJECT_BYTES = 4096
MEDIAN_SECONDS = 0.030
SIGMA = 0.4
TAIL_SHARE = 0.01
TAIL_SECONDS = 1.0

_HEAD = (
    b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\nLast-Modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n\r\n"
)


class _Connection(asyncio.Protocol):
    def __init__(self, loop: asyncio.AbstractEventLoop, head: bytes, response: bytes) -> None:
        self._loop = loop
        self._head = head
        self._response = response
        self._request = b""

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._request += data
        if not self._request.endswith(b"\r\n\r\n"):
            return
        request, self._request = self._request, b""
        if request.startswith(b"GET /tail/") and random.random() < TAIL_SHARE:
            delay = TAIL_SECONDS
        else:
            delay = random.lognormvariate(math.log(MEDIAN_SECONDS), SIGMA)
        response = self._head if request[:4] == b"HEAD" else self._response
        self._loop.call_later(delay, self._reply, response)

    def _reply(self, response: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(response)


async def _serve_until_stdin_closes(file: str | None = None) -> None:
    body = Path(file).read_bytes() if file else random.Random(0).randbytes(OBJECT_BYTES)
    head = _HEAD % len(body)
    response = head + body
    loop = asyncio.get_running_loop()
    server = await loop.create_server(
        lambda: _Connection(loop, head, response), HOST, 0, backlog=4096
    )
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


@contextmanager
def serve(file: Path | None = None) -> Iterator[int]:
    """Run the store in its own process, and give its port."""
    command = [sys.executable, "-P", __file__, *([file] if file else [])]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield int(process.stdout.readline())
        finally:
            process.kill()


if __name__ == "__main__":
    uvloop.run(_serve_until_stdin_closes(*sys.argv[1:]))
