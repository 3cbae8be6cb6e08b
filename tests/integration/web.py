"""A web server on loopback whose replies a test writes, with the habits of real servers."""

import re
import time
import zlib
from typing import NamedTuple

from tests.store import Store, _Handler


class Request(NamedTuple):
    method: str
    target: str
    headers: dict
    time: float


def file_reply(request, body, **headers):
    """As a server with Range and ETags answers. A header given as `None` is left out."""
    headers = {"ETag": f'"{zlib.crc32(body)}"', **headers}
    if not (span := re.match(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))):
        return 200, headers, body
    if not (part := body[int(span[1]) : int(span[2]) + 1]):
        return 416, {**headers, "Content-Range": f"bytes */{len(body)}"}, b""
    place = f"bytes {span[1]}-{int(span[1]) + len(part) - 1}/{len(body)}"
    return 206, {**headers, "Content-Range": place}, part


class _Scripted(_Handler):
    def do_GET(self):
        request = Request(self.command, self.path, self.headers, time.monotonic())
        self.server.seen.append(request)
        if (reply := self.server.answer(request)) is None:
            self.close_connection = True
            return
        status, headers, body = reply
        headers = {"Content-Length": len(body), **headers}
        self.send_response(status)
        for name, value in headers.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
        self.close_connection = headers["Content-Length"] != len(body)

    do_HEAD = do_GET

    def do_CONNECT(self):
        """As a proxy, it notes the request for a tunnel and opens none."""
        self.server.seen.append(Request(self.command, self.path, self.headers, time.monotonic()))
        self.send_error(403)


class Web(Store):
    """`answer(request)` gives the status, headers and body, or `None` to hang up."""

    handler = _Scripted

    def __init__(self, answer):
        super().__init__()
        self.answer, self.seen = answer, []
        self.url = f"http://127.0.0.1:{self.server_port}"


def lines(numbers):
    return b"".join(b"%d\n" % number for number in numbers)
