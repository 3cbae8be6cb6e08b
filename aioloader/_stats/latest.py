"""A loader's view of its latest pass."""

import contextlib
from time import perf_counter

from aioloader._stats.meters import Advice, Meters, Span, StageInfo
from aioloader._stats.report import Stats


class LatestPass:
    def __init__(self, buffer_limit: int) -> None:
        self.spans: list[Span] | None = None
        self.leak_reported = False
        nothing = Advice(dict.fromkeys(("fetch", "collate"), StageInfo("")))
        meters = Meters(0.0, buffer_limit, nothing, None)
        meters.end(1e-9)
        self.follow(meters, contextlib.nullcontext())

    def note_leak(self, reported: bool) -> None:
        self.leak_reported = reported

    def follow(self, meters: Meters, lock: contextlib.AbstractContextManager[object]) -> None:
        self._followed = meters, lock

    def record(self, spans: list[Span] | None) -> None:
        self.spans = spans
        self._followed[0].record_into(spans)

    def stats(self) -> Stats:
        meters, lock = self._followed
        with lock:
            return Stats.of(meters, perf_counter())
