"""A loader's view of its latest pass."""

import contextlib
from time import perf_counter

from aioloader._stats.meters import Meters, Span
from aioloader._stats.report import Stats


class Watch:
    def __init__(self, buffer_limit: int) -> None:
        self.spans: list[Span] | None = None
        self.leak_reported = False
        self.follow(Meters(0.0, buffer_limit, ended=1e-9), contextlib.nullcontext())

    def follow(self, meters: Meters, lock: contextlib.AbstractContextManager[object]) -> None:
        self._followed = meters, lock

    def record(self, spans: list[Span] | None) -> None:
        self.spans = self._followed[0].spans = spans

    def stats(self) -> Stats:
        meters, lock = self._followed
        with lock:
            return Stats.of(meters, perf_counter())
