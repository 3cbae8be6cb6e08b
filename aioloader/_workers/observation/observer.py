"""Decides which calls of one function are watched, and whether others may run meanwhile."""

import math
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

from aioloader._workers.observation.draws import Draws
from aioloader._workers.observation.precautions import Precautions
from aioloader._workers.observation.remedies import Circumstances
from aioloader._workers.observation.watch import Brief, Caller, Turn, Watch
from aioloader._workers.private import detached

_FIRST_CALLS = 4
_FIRST_CALLS_IF_HARMLESS = 2
"""In a later pass, where the earlier ones found nothing."""
_FIRST_CALLS_WITH_DATA = 12
"""Where stored data goes into a transform, which may change it or pass it on only sometimes."""
_FIRST_STATEMENTS = 600
_SLOW = 0.004
_PATIENCE = 1.0
"""Seconds for which a first call that has changed nothing shared keeps other workers waiting."""
_LONGEST_TURN = 30.0
_SHARE = 0.004
"""Of the time that watching may take, after the first calls."""
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.2, 5.0
_CHEAP_SETUP = 0.005
_LONG_WAIT, _TABLE_BYTES = 0.1, 1 << 20
"""A first call within these that only waits is taken for a read over a new connection."""


class Setup(NamedTuple):
    """What a worker's first call costs beyond the others."""

    seconds: float = 0.0
    size: float = 0.0
    descriptors: int = 0


class Observer:
    """Any worker may call it. What the scheduler asks of it takes no lock."""

    def __init__(self, brief: Brief, precautions: Precautions, turn: threading.RLock) -> None:
        self._brief, self._precautions, self._turn = brief, precautions, turn
        self._draws, self._setup = Draws(brief.routes), Setup()
        self._lock = threading.Lock()
        self._running: dict[Watch, None] = {}
        known = precautions.passes > 1 and not precautions.observations
        self._wanted = _FIRST_CALLS_IF_HARMLESS if known and not brief.resumes else _FIRST_CALLS
        self._done = self._statements = 0
        self._alone = brief.parallel and brief.may_copy and not brief.resumes
        self._due = self._pause = self._state_until = 0.0
        self._detaches = self._compared = False
        self._patience = _SLOW if known else _PATIENCE
        self._reset: set[Any] = set()

    @property
    def serial(self) -> bool:
        serial = self._precautions.serial
        return bool(serial) and (self._brief.name in serial or "worker_init_fn" in serial)

    @property
    def keeps_state(self) -> bool:
        """A first call has left state in its worker. Only that worker's next shows what it is.

        The worker may be stuck in another job, so it is not waited for long.
        """
        return self._alone and perf_counter() < self._state_until

    @property
    def on_demand(self) -> bool:
        return self._brief.in_place and self._precautions.on_demand

    @property
    def minds_threads(self) -> bool:
        return self._draws.opencv

    @property
    def news(self) -> int:
        """Moves whenever `serial` or `on_demand` may have changed."""
        return self._precautions.version

    @property
    def setup(self) -> Setup:
        if not self._done and any(each.trace.sets_up for each in self._running.copy()):
            return Setup(seconds=math.inf)
        return self._setup

    def is_alone(self) -> bool:
        """Whether the next call must wait for the one that is being watched."""
        for watch in self._running.copy() if self._alone else ():
            patience = 0.0 if watch.trace.waits else self._patience
            if watch.in_danger or watch.trace.evaluator.fills:
                patience = _PATIENCE if watch.trace.waits else _LONGEST_TURN
            if perf_counter() > watch.began + patience:
                self._alone = False
        return self._alone

    def is_idle(self, first: bool) -> bool:
        """Whether calls can go straight to the function for now. `first`: a worker's first."""
        return not (self._detaches or self._draws.opencv or self.serial or self._is_due(first))

    def _is_due(self, first: bool) -> bool:
        if first and self._draws.on_first_use:
            return True
        if self._done and self._done + len(self._running) >= self._wanted > self._done:
            return False  # enough of the first calls are under way
        if first:
            return perf_counter() >= self._due
        return perf_counter() >= self._due or bool(self._setup.seconds and not self._compared)

    def call(self, caller: Caller, first: bool, function: Callable[..., Any], *args: Any) -> Any:
        if self._draws.opencv:
            self._draws.seed_opencv()
        if not self.serial:
            return self._call(caller, first, function, args, swapped=False)
        with self._turn:
            try:
                caller.swap_in()
                return self._call(caller, first, function, args, swapped=True)
            finally:
                caller.swap_out()

    def _call(
        self, caller: Caller, first: bool, function: Callable[..., Any], args: Any, swapped: bool
    ) -> Any:
        if not self._is_due(first):
            return detached(function(*args)) if self._detaches else function(*args)
        brief, settled = self._brief, self._done >= self._wanted
        late = settled and brief.parallel and not swapped
        given = Circumstances(*brief[:3], brief.quiet or swapped, brief.resumes, late, swapped)
        turn = Turn(self._turn, self._wait_for_turn)
        watch = Watch(brief, self._precautions, caller, self._draws, turn, given)
        try:
            self._running[watch] = None
            if settled:
                self._due = math.inf  # one at a time is enough
            result = watch.run(function, args, lambda: self._alone)
        finally:
            with self._lock:
                self._learn(watch, first)
                self._plan(watch)
                self._running.pop(watch, None)
        return detached(result) if self._detaches else result

    def _wait_for_turn(self) -> bool:
        """A call that waits for another thread may be waiting for this one."""
        deadline = perf_counter() + _LONGEST_TURN
        while not self._turn.acquire(timeout=_PATIENCE / 10):
            if perf_counter() > deadline or any(each.trace.waits for each in self._running.copy()):
                return False
        return True

    def _learn(self, watch: Watch, first: bool) -> None:
        self._detaches = self._detaches or watch.aliases
        if watch.keeps_state or self._state_until:
            self._state_until = perf_counter() + _PATIENCE
        setup = self._setup
        if not self._done and watch.size:
            computes = watch.cpu - watch.trace.overhead > _CHEAP_SETUP + watch.trace.overhead
            costly = computes or watch.seconds > _LONG_WAIT or watch.size > _TABLE_BYTES
            self._setup = Setup(watch.seconds * costly, watch.size, watch.descriptors)
        elif setup.seconds and not (first or self._compared):
            extra, self._compared = setup.seconds - watch.seconds, True
            self._setup = setup._replace(seconds=extra * (extra > max(_CHEAP_SETUP, watch.seconds)))
        # What a stream counts its items by, and does not reset, would be moved by reading ahead.
        for place, write, read in watch.moves if self._brief.in_place else ():
            if self._done < 2 and write.resets:
                self._reset.add(place)
            elif self._done >= 2 and write.ran and read and place not in self._reset:
                self._precautions.read_on_demand()

    def _plan(self, watch: Watch) -> None:
        self._done += 1
        self._statements += watch.trace.evaluator.statements
        if watch.exposes and self._done == 1 and self._brief.may_copy:
            self._wanted = _FIRST_CALLS_WITH_DATA
        slow = watch.seconds > _SLOW and not self._brief.resumes
        enough = self._statements > _FIRST_STATEMENTS and self._done > 2
        if enough or (slow and not (watch.exposes or watch.writes)):
            self._wanted = min(self._wanted, self._done)
        if self._done >= self._wanted:
            self._pause = min(max(2 * self._pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            self._due = perf_counter() + max(self._pause, watch.cpu / _SHARE)
        if self._done >= self._wanted or (slow and self._done >= 2):
            self._alone = False
