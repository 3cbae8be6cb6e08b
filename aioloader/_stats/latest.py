"""A loader's view of its latest pass."""

import contextlib
import math
from time import perf_counter

from aioloader._stats.meters import Advice, Meters, Span, StageInfo
from aioloader._stats.report import Stats

_FIRST_LEAK_CHECKS = 4
_LEAK_CHECK_SECONDS = 0.25
"""A check costs as much as a small batch, so after the first few they are this far apart."""


class LatestPass:
    def __init__(self, buffer_limit: int) -> None:
        self.spans: list[Span] | None = None
        self._leak_checks, self.next_leak_check = 0, 0.0
        nothing = Advice(dict.fromkeys(("fetch", "collate"), StageInfo("")))
        meters = Meters(0.0, buffer_limit, nothing, None)
        meters.end(1e-9)
        self.follow(meters, contextlib.nullcontext())

    def note_leak_check(self, reported: bool) -> None:
        """A loader reports draws that escape the routing only once."""
        self._leak_checks += 1
        pause = _LEAK_CHECK_SECONDS if self._leak_checks >= _FIRST_LEAK_CHECKS else 0.0
        self.next_leak_check = math.inf if reported else perf_counter() + pause

    def follow(self, meters: Meters, lock: contextlib.AbstractContextManager[object]) -> None:
        self._followed = meters, lock

    def record(self, spans: list[Span] | None) -> None:
        self.spans = spans
        self._followed[0].record_into(spans)

    def stats(self) -> Stats:
        meters, lock = self._followed
        with lock:
            return Stats.of(meters, perf_counter())
