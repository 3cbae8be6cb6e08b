"""Spaces starts evenly, at a given rate."""

import threading

_CATCH_UP = 0.002
"""Timers wake late. So much lateness is made up for, and no more, so there are no bursts."""


class Pacer:
    def __init__(self, rate: float) -> None:
        self.rate = rate
        self.due = 0.0
        """When the next start may be."""
        self._lock = threading.Lock()  # a stream's readers share one

    def try_start(self, now: float) -> bool:
        with self._lock:
            if now < self.due:
                return False
            interval = 1 / self.rate
            self.due = (self.due if now - self.due < _CATCH_UP else now) + interval
            return True
