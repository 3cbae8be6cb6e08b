"""The shard benchmarks' store, which can also throttle, reset, stall and go away."""

import multiprocessing
import random
import socket
import struct
from pathlib import Path
from typing import Any, Self

from ..shards.server import HOST, Handler, Server

CALM, THROTTLES, RESETS, STALLS, GONE = WEATHERS = ("calm", "throttles", "resets", "stalls", "gone")
FORK = multiprocessing.get_context("fork")

_BROKEN_SHARE = 0.02
"""Even in a calm, this share of the downloads breaks off halfway."""


class _Handler(Handler):
    weather: Any
    requests: Any

    def do_GET(self) -> None:
        weather = WEATHERS[self.weather.value]
        self.requests[self.weather.value] += 1
        if weather == CALM:
            super().do_GET()
        elif weather == THROTTLES:
            self._reply(random.choice([429, 503]), {"Content-Length": 0, "Retry-After": 2})
        elif weather == STALLS:
            self.rfile.read(1)  # until the client hangs up
            self.close_connection = True
        else:
            self._reset()

    do_HEAD = do_GET

    def _send(self, path: Path, start: int, end: int) -> None:
        if random.random() < _BROKEN_SHARE:
            end = (start + end) // 2
            self._reset()
        super()._send(path, start, end)

    def _reset(self) -> None:
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True


class Store:
    """It has a process of its own, which is killed while the store is gone."""

    def __init__(self, folder: Path) -> None:
        with socket.create_server((HOST, 0)) as probe:
            self._folder, self._port = folder, probe.getsockname()[1]
        self.url = f"http://{HOST}:{self._port}"
        self._weather = FORK.RawValue("i")
        self.requests = FORK.RawArray("i", len(WEATHERS))
        """How many came in each of `WEATHERS`."""
        self._process: Any = None

    def turn(self, weather: str) -> None:
        self._weather.value = WEATHERS.index(weather)
        if weather == GONE and self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None
        elif weather != GONE and self._process is None:
            shared = {"weather": self._weather, "requests": self.requests}
            with Server(self._folder, self._port, type("Handler", (_Handler,), shared)) as server:
                self._process = FORK.Process(target=server.serve_forever)
                self._process.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.turn(GONE)
