"""The progress bar."""

import threading
from collections.abc import Callable
from time import perf_counter

from aioloader._stats.report import Stats

_REFRESH_SECONDS = 0.25


class Bar:
    def __init__(
        self, name: str | None, epoch: int, done: int, total: int | None, stats: Callable[[], Stats]
    ) -> None:
        from tqdm.auto import tqdm  # looks for a notebook, which takes a moment

        # tqdm's defaults start a thread that never ends and make a multiprocessing lock.
        settings = {"monitor_interval": 0, "_lock": threading.RLock()}
        self._bar = type("tqdm", (tqdm,), settings)(
            desc=name or f"epoch {epoch}", initial=done, total=total, unit="batch"
        )
        self._stats = stats
        self._due = 0.0

    def advance(self) -> None:
        if perf_counter() >= self._due:
            self._describe()
        self._bar.update()

    def close(self, finished: bool) -> None:
        if finished:
            self._describe()
        self._bar.close()

    def _describe(self) -> None:
        stats = self._stats()
        text = f"{stats.rate:,.0f} samples/s, bottleneck: {stats.bottleneck}"
        self._bar.set_postfix_str(text, refresh=False)
        self._due = perf_counter() + _REFRESH_SECONDS
