"""A real HTTP server on loopback that can misbehave, and datasets that read it."""

import _thread
import contextlib
import http.client
import random
import socket
import struct
import threading
import time
from collections import Counter
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import aiohttp


def body(index):
    return random.Random(index).randbytes(256)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        store, index = self.server, int(self.path[1:])
        with store.lock:
            store.requests[index] += 1
            fault = store.fault(index, store.requests[index])
            store.faults[fault] += 1
        content = store.content(index)
        if fault == "hang":
            self.rfile.read(1)  # until the client goes away, or the store ends
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        if fault in ("hang", "reset"):
            self.close_connection = True
            return
        self.send_response(503 if fault == "503" else 200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[:100] if fault == "truncate" else content)
        self.close_connection = fault == "truncate"

    def log_message(self, *arguments):
        pass


class Store(ThreadingHTTPServer):
    """`fault(index, attempt)` returns None, "reset", "truncate", "503" or "hang"."""

    request_queue_size = 1024
    handler = _Handler

    def __init__(self, fault=lambda index, attempt: None, content=body):
        super().__init__(("127.0.0.1", 0), self.handler)
        self.fault, self.content, self.lock = fault, content, threading.Lock()
        self.requests, self.faults, self.open = Counter(), Counter(), []
        self.ended = threading.Semaphore(0)
        self.thread = threading.Thread(target=self.serve_forever, args=(0.01,))

    def process_request(self, request, address):
        self.open.append(request)
        # Thread.start() waits until the thread has run. On a busy machine that limits the store to
        # a few dozen connections a second, and the rest time out in the queue.
        _thread.start_new_thread(self.process_request_thread, (request, address))

    def shutdown_request(self, request):
        request.close()
        self.ended.release()

    def handle_error(self, request, address):
        pass  # clients hang up on purpose

    def __enter__(self):
        self.thread.start()
        return self

    def __exit__(self, *exc_info):
        self.shutdown()
        for request in self.open:
            with contextlib.suppress(OSError):
                request.shutdown(socket.SHUT_RDWR)
        for _ in self.open:
            self.ended.acquire()
        self.server_close()


class _FileHandler(_Handler):
    def do_GET(self):
        store, name = self.server, unquote(self.path[1:])
        if not (path := store.folder / name).is_file():
            return self.send_error(404)
        status, asked = path.stat(), self.headers["Range"]
        first, last = map(int, asked[6:].split("-")) if asked else (0, status.st_size - 1)
        if asked and first >= status.st_size:
            return self.send_error(416)
        size, fault = min(last + 1, status.st_size) - first, None
        if self.command == "GET":
            with store.lock:
                store.requests[name] += 1
                fault = store.fault(name, store.requests[name])
                store.faults[fault] += 1
                store.ranges.append((name, first, size))
        time.sleep(store.latency())
        if fault == "hang":
            self.rfile.read(1)
        if fault in ("hang", "reset"):
            self.close_connection = True
            return
        if fault in ("403", "503"):
            return self.send_error(int(fault))
        self.send_response(206 if asked else 200)
        self.send_header("Content-Length", str(size))
        self.send_header("Content-Range", f"bytes {first}-{first + size - 1}/{status.st_size}")
        if store.versions:
            self.send_header("ETag", f'"{status.st_mtime_ns}-{status.st_size}"')
            self.send_header("Last-Modified", formatdate(status.st_mtime, usegmt=True))
        self.end_headers()
        self.close_connection = fault == "truncate"
        if self.command == "GET" and size:
            with path.open("rb") as file:
                self.connection.sendfile(
                    file, first, -(-size // 2) if fault == "truncate" else size
                )

    do_HEAD = do_PUT = do_GET


class FileStore(Store):
    """Serves a folder by ranges. `fault(name, attempt)` may also return "403"."""

    handler = _FileHandler
    versions = True

    def __init__(self, folder, fault=lambda name, attempt: None, latency=lambda: 0):
        super().__init__(fault)
        self.folder, self.latency = folder, latency
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.ranges = []
        """The name, offset and size of each download."""

    def downloaded(self):
        """The bytes asked for since the last call."""
        with self.lock:
            ranges, self.ranges = self.ranges, []
        return sum(size for _, _, size in ranges)


class BlockingHttpDataset:
    def __init__(self, store, length):
        self.port, self.length = store.server_port, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("GET", f"/{index}")
            with connection.getresponse() as response:
                if response.status != 200:
                    raise OSError(f"status {response.status}")
                return response.read()


class HttpDataset(BlockingHttpDataset):
    async def __aenter__(self):
        self.session = aiohttp.ClientSession(raise_for_status=True)

    async def __aexit__(self, *exc_info):
        await self.session.close()

    async def __getitem__(self, index):
        async with self.session.get(f"http://127.0.0.1:{self.port}/{index}") as response:
            return await response.read()
