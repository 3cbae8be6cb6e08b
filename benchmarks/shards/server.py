"""A loopback store that serves a folder by ranges, with latency and a cap on each connection.

`/ANY/name` is the file `name`, so a few files make a dataset of any size. `/sent` gives the bytes
sent since it was last asked.
"""

import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

HOST = "127.0.0.1"
LATENCY_SECONDS = 0.030
BYTES_A_SECOND = 50e6

_BURST_BYTES = 1 << 19


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "Server"

    def do_GET(self) -> None:
        if self.path == "/sent":
            return self._reply(200, {"Content-Length": 0, "Sent": self.server.count(None)})
        time.sleep(LATENCY_SECONDS)
        if not (path := self.server.folder / self.path.rpartition("/")[2]).is_file():
            return self._reply(404, {"Content-Length": 0})
        size = path.stat().st_size
        first, _, last = self.headers.get("Range", "bytes=0-")[6:].partition("-")
        start, end = int(first), min(int(last or size) + 1, size)
        headers = {"Content-Length": end - start, "Accept-Ranges": "bytes", "ETag": f'"{size}"'}
        if ranged := "Range" in self.headers:
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        self._reply(206 if ranged else 200, headers)
        if self.command == "GET":
            self._send(path, start, end)

    do_HEAD = do_GET

    def _reply(self, status: int, headers: dict[str, object]) -> None:
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _send(self, path: Path, start: int, end: int) -> None:
        due = time.perf_counter()
        with path.open("rb") as file:
            for offset in range(start, end, _BURST_BYTES):
                size, now = min(_BURST_BYTES, end - offset), time.perf_counter()
                # A client that has stalled gets no more than one burst of credit.
                due = max(due, now - _BURST_BYTES / BYTES_A_SECOND) + size / BYTES_A_SECOND
                time.sleep(max(0.0, due - now))
                self.server.count(size)
                self.connection.sendfile(file, offset, size)

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *arguments: object) -> None:
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, folder: Path, port: int = 0, handler: type[Handler] = Handler) -> None:
        super().__init__((HOST, port), handler)
        self.folder, self._sent, self._lock = folder, 0, threading.Lock()

    def count(self, size: int | None) -> int:
        """Add to the total, or with `None` start it again. Return it as it was."""
        with self._lock:
            before, self._sent = self._sent, 0 if size is None else self._sent + size
        return before


@contextmanager
def serve(folder: Path) -> Iterator[str]:
    """Run the store in its own process, and give its URL."""
    command = [sys.executable, "-P", __file__, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield f"http://{HOST}:{int(process.stdout.readline())}"
        finally:
            process.kill()


def sent(url: str) -> int:
    with urllib.request.urlopen(f"{url}/sent") as response:
        return int(response.headers["Sent"])


if __name__ == "__main__":
    server = Server(Path(sys.argv[1]))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()
