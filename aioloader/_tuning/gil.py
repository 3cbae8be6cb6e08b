"""Whether work holds the GIL, judged by how late a sleeping thread wakes."""

from dataclasses import dataclass
from typing import NamedTuple

ONE_CORE = 1.35
"""Threads that take turns with the GIL use up to this many cores, system calls included."""


class Tick(NamedTuple):
    """What the process did while the monitor slept."""

    now: float
    seconds: float
    delay: float
    """How late the monitor woke."""
    cores_used: float
    sleeps: int
    """How often the monitor gave up its core, or 0 if that is not known."""

    @property
    def gil_delay(self) -> float:
        """Waiting for the GIL is a second sleep. Waiting for a core on a busy machine is not."""
        return 0.0 if self.sleeps == 1 else self.delay

    @property
    def computes(self) -> bool:
        """Threads that use a whole core may be computing, and more would only queue."""
        return self.cores_used >= 0.85

    @property
    def quiet(self) -> bool:
        """After a late wake, low CPU use may only mean that the process was not scheduled."""
        return self.cores_used < 0.4 and self.delay < self.seconds / 2


@dataclass(slots=True)
class GilWatch:
    """Decides whether a queue's work holds the GIL, from how late a sleeping thread wakes."""

    bound: bool = False
    evidence: int = 0
    rest_until: float = 0.0
    rest: float = 1.0

    def probe(self, now: float, delay: float, cores_used: float, switch_interval: float) -> None:
        """`delay` was measured while the queue worked and the consumer only waited."""
        held = delay > 0.4 * switch_interval and 0.5 < cores_used < ONE_CORE
        weight = 3 if delay > 4 * switch_interval else 1  # a starved prober gets few chances
        self.evidence = max(0, min(self.evidence + (weight if held else -1), 6))
        if self.evidence >= 3 and now >= self.rest_until:
            self.bound = True
        elif self.evidence == 0:
            self.bound = False

    def refute(self, now: float) -> None:
        """Run alone, the work turned out to wait for something else most of the time."""
        self.bound, self.evidence = False, 0
        self.rest_until, self.rest = now + self.rest, 2 * self.rest


def step_needs_gil(wall: float, cpu: float) -> bool:
    """A step that only sleeps or waits is not slowed by Python code beside it."""
    return cpu > 1e-3 or cpu > 0.1 * wall
