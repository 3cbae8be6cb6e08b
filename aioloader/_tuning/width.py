"""How many threads deliver the most, found by trying. The policy reads no clock and takes no lock.

Code that lets go of the GIL for microseconds at a time looks neither busy nor blocked, and is
slower on two threads than on one. Only the rate of delivery shows that.
"""

import math
import operator
import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

from aioloader._tuning.gil import ONE_CORE

UNLIMITED = 1 << 30

_WINDOW_SECONDS = 0.035
_WINDOW_BATCHES = 3
_CLEAR = (1.4, 1.15, 1.0)
"""By what factor one, two or three pairs of windows must all agree, to settle a trial."""
_PAIRS = 5
_PRICE = 100
"""Seconds of rest for each second that trials lose, so that they cost 1% at most."""
_FREE_SECONDS = 0.05
_SHORTEST_REST, _LONGEST_REST = 1.0, 64.0
_PRODUCTIVE = 0.68
_CALM_SECONDS = 1e-4
"""CPU time between sleeps. Threads that sleep sooner keep cores busy with passing the GIL."""
_INLINE_CORES = 2.2
"""Work that uses more cores than this cannot be faster on one, even under the GIL."""
_PAUSE_SECONDS = 0.05
_SLOWDOWN = 0.5
_IDLE = 0.9
_TRIFLING_SECONDS = 1e-3
"""A consumer's step that is shorter is not worth handing each batch between threads for."""


class Stretch(NamedTuple):
    """What some batches in a row took, the consumer's steps included."""

    batches: int = 0
    samples: int = 0
    seconds: float = 0.0
    waited: float = 0.0
    cpu: float = 0.0
    """Seconds, in the loader's jobs."""
    consumer_cpu: float = 0.0
    sleeps: int = 0
    """How often a thread of the process gave up its core, the consumer's included."""

    def plus(self, other: "Stretch") -> "Stretch":
        return Stretch(*map(operator.add, self, other))

    def minus(self, other: "Stretch") -> "Stretch":
        return Stretch(*map(operator.sub, self, other))

    @property
    def rate(self) -> float:
        return max(self.samples, 1) / self.seconds


class Bounds(NamedTuple):
    width: int
    """The one in force. 0: the work is done while the consumer waits, on its thread if it can."""
    widest: int
    """What the queues' own limits allow."""
    ahead: int
    """Batches that are under way or waiting, and so owe something to this width."""
    helped: bool = True
    """Whether the consumer can do the work itself."""
    gil: bool = True


@dataclass(slots=True)
class WidthSearch:
    """Runs a rival width in turns with the best so far, and keeps whichever delivers more."""

    width: int | None = None
    """The most threads for a queue. `None` until the first trial."""
    best: int = UNLIMITED
    rivals: tuple[int, ...] = ()
    """Those left in this round, the one on trial first."""
    met: frozenset[int] = frozenset()
    gains: tuple[float, ...] = ()
    baseline: Stretch | None = None
    """The latest window at the best width, while a rival's is being measured."""
    window: Stretch = field(default_factory=Stretch)
    warming: int = _WINDOW_BATCHES
    """Batches to pass over before the window begins."""
    warmed: float = 0.0
    lost: float = 0.0
    rest: float | None = None
    pause: float = _SHORTEST_REST
    step: float = math.inf
    """The consumer's seconds for each batch, in the latest stretch."""
    usual: float = 0.0
    """The rate when the last round ended."""

    def wanted(self) -> tuple[int, float]:
        """How many batches, and how many seconds, should pass before the next `observe`."""
        if self.warming > 0:
            return self.warming, 0.0
        return 1, _WINDOW_SECONDS - self.window.seconds

    def observe(self, stretch: Stretch, bounds: Bounds) -> None:
        usual, steps = self.step * stretch.batches, stretch.seconds - stretch.waited
        self.step = steps / max(stretch.batches, 1)
        if steps > _PAUSE_SECONDS + 3 * usual:  # The consumer paused, and the look-ahead filled.
            self.window, self.warming = Stretch(), bounds.ahead
            return
        if self.warming > 0:
            self.warming -= stretch.batches
            self.warmed += stretch.seconds
            return
        self.window = window = self.window.plus(stretch)
        if window.seconds < _WINDOW_SECONDS or window.batches < max(_WINDOW_BATCHES, bounds.ahead):
            return
        self.window, before = Stretch(), self.width
        if self.baseline is not None:
            self._compare(self.baseline, window, bounds)
        elif self.rivals or self._is_due(window, bounds):
            self._challenge(window, bounds)
        if self.width != before:
            self.warming, self.warmed = bounds.ahead, 0.0

    def _is_due(self, window: Stretch, bounds: Bounds) -> bool:
        if self.rest is None:
            # Threads that fill the cores calmly are probably right, and a trial of fewer is dear.
            # A width that starts at 0 is for work that holds the GIL, where a trial is dear too.
            cpu = window.cpu + window.consumer_cpu
            full = cpu > _PRODUCTIVE * max(bounds.width, 2) * window.seconds
            spared = not bounds.width or (full and cpu > _CALM_SECONDS * window.sleeps)
            price = max(_SHORTEST_REST, _PRICE * (window.seconds - 2 * _FREE_SECONDS))
            self.rest = price if spared else 0.0
        self.rest -= window.seconds
        slowed = window.rate < _SLOWDOWN * self.usual and bounds.width < bounds.widest
        return self.rest <= 0 or slowed

    def _challenge(self, window: Stretch, bounds: Bounds) -> None:
        if not self.rivals:
            self.best = bounds.width if bounds.width < bounds.widest else UNLIMITED
            self.met, self.lost = frozenset([self.best]), 0.0
            self.rivals = self._neighbours(window, bounds)
        if self.rivals:
            self.baseline, self.width = window, self.rivals[0]
        else:
            self._end_round(window)

    def _neighbours(self, window: Stretch, bounds: Bounds) -> tuple[int, ...]:
        """One thread often loses to both none and two, so each of those two tries the other."""
        widest = bounds.widest
        best = min(self.best, widest)
        may_gain = window.cpu < (_INLINE_CORES if bounds.gil else ONE_CORE) * window.seconds
        near = [0] * may_gain + [best // 2, max(2 * best, 2)] + [1] * (not best)
        if _only_waits(window, bounds):
            near = [width for width in near if min(width, widest) != 1]
        widths = (width if width < widest else UNLIMITED for width in near)
        return tuple(width for width in dict.fromkeys(widths) if width not in self.met)

    def _compare(self, baseline: Stretch, trial: Stretch, bounds: Bounds) -> None:
        rival, ratio = self.rivals[0], trial.rate / baseline.rate
        # Whichever width loses here will be on trial next time, and cost as much again.
        self.lost += (trial.seconds + self.warmed) * (1 - min(ratio, 1 / ratio))
        # A consumer that seldom waits is better off with room to spare. Otherwise fewer win a tie.
        handicap = 1.1 - 0.14 * min(1.0, baseline.waited / baseline.seconds)
        gain = ratio / handicap if rival < self.best else ratio * handicap / 1.02
        self.gains, self.baseline, self.width = (*self.gains, gain), None, self.best
        count, clear = len(self.gains), _CLEAR[min(len(self.gains), len(_CLEAR)) - 1]
        # A first baseline may be slow from starting up. Unless it used one core, that can mislead.
        sure = count > 1 or (rival < self.best and baseline.cpu < ONE_CORE * baseline.seconds)
        wins = sure and min(self.gains) > clear
        # A lone thread is needless beside a consumer that only waits, whatever the rates say.
        needless = not rival and min(self.best, bounds.widest) == 1 and _only_waits(trial, bounds)
        if not (wins or needless or max(self.gains) < 1 / clear or count == _PAIRS):
            return
        self.met, self.rivals = self.met | {rival}, self.rivals[1:]
        if needless or statistics.median(self.gains) > 1:
            self.best = self.width = rival
            self.rivals, self.pause = self._neighbours(trial, bounds), _SHORTEST_REST
            baseline = trial
        self.gains = ()
        if not self.rivals:
            self._end_round(baseline)

    def _end_round(self, window: Stretch) -> None:
        self.rest, self.usual = max(self.pause, _PRICE * self.lost), window.rate
        self.pause = min(2 * self.pause, _LONGEST_REST)


def _only_waits(window: Stretch, bounds: Bounds) -> bool:
    """Then one thread has nothing to overlap with, and cannot beat none. Noise might say it did."""
    steps = window.seconds - window.waited
    trifling = steps < min(window.waited, _TRIFLING_SECONDS * window.batches)
    return bounds.helped and (trifling or window.waited > _IDLE * window.seconds)
