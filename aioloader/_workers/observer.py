"""Decides which calls of one function are observed, and whether others may run meanwhile.

A pass opens with a few calls that run one at a time. Later, one call in many is observed.
"""

import math
import threading
from collections.abc import Callable
from time import perf_counter, thread_time
from typing import TYPE_CHECKING, Any

from aioloader._workers.data import detached
from aioloader._workers.demands import Demands, Setup
from aioloader._workers.knowledge import Knowledge, Role
from aioloader._workers.observation import Observation
from aioloader._workers.own_changes import has_vacancy
from aioloader._workers.precautions import Precautions
from aioloader._workers.walking import Place

if TYPE_CHECKING:
    from aioloader._workers.state import WorkerState

_FEWEST, _USUAL = 2, 4
_IF_SLOW, _IF_BUFFERED, _IF_CHANGING, _IF_COLLATING = 3, 8, 16, 32
"""The calls of an opening in which state keeps changing."""
_WITNESSED = frozenset({2, 3, 4, 6, 8, 12, 16, 24, 32})
_SLOW = 0.004
_CHEAP_SETUP = 0.02
"""Seconds. A worker's first call that takes no longer is repeated by a witness in any case."""
_POLL = 0.005
_PATIENCE, _SHORT_PATIENCE = 1.0, 0.04
"""Seconds for which a call of the opening keeps others waiting: a loader's first, and the rest."""
_SHARE = 0.004
"""Of the time that observing may take, after the opening."""
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0
_LONG_WAIT, _TABLE_BYTES = 0.1, 1 << 20
"""A first call within these that only waits is taken for a read over a new connection."""


class Observer:
    """Any worker may call it. What the scheduler asks of it takes no lock that a call holds."""

    def __init__(
        self, role: Role, places: list[Place], precautions: Precautions, turn: threading.RLock
    ) -> None:
        """`places` are those of the function's own objects. Serial calls hold `turn`."""
        self.role, self._precautions, self._turn = role, precautions, turn
        self.knowledge = Knowledge(role, places, precautions)
        self._is_new = precautions.passes == 1
        self._wanted, self._done = _USUAL if self._is_new or role.resumes else _FEWEST, 0
        self._alone = role.parallel
        self._running: tuple[Observation, float] | None = None
        """The observed call that is under way, and when it began."""
        self._idle_since = perf_counter()
        self._quickest, self._longest = math.inf, 0.0
        self._due = self._pause = 0.0
        self._holds_state = False
        self.latest_worker: str | None = None
        """The name of the thread whose worker made the latest observed call."""
        self._setup = Setup()
        self._has_vacancy = self._is_new and any(map(has_vacancy, places))

    @property
    def setup(self) -> Setup:
        """Until the first call has ended, any attribute that is `None` may be costly to fill."""
        return Setup(seconds=math.inf) if self._has_vacancy and not self._done else self._setup

    @property
    def news(self) -> int:
        """Moves whenever `demands` may have changed, once the opening is over."""
        return self._precautions.version

    @property
    def serial(self) -> bool:
        return self._precautions.is_serial(self.role.name)

    @property
    def holds_consumer(self) -> bool:
        """Variables are compared only while the consumer waits, since it may change them too."""
        compares = self._alone and self.role.compares
        return (compares and (self._done < _USUAL or self.knowledge.writes)) or self.serial

    def demands(self) -> Demands:
        role, serial, alone = self.role, self.serial, self._is_alone()
        remembers = role.name in self._precautions.remembering
        patient = perf_counter() < self._idle_since + 2 * _PATIENCE or self._running is not None
        trying = alone and role.witnesses and patient
        first = alone and role.compares and self._is_new and not (self._done or self._running)
        return Demands(
            alone=alone,
            one_worker=serial or remembers or (trying and self._holds_state),
            in_order=serial or remembers or (trying and (self._is_new or self._holds_state)),
            on_demand=first or (role.in_place and self._precautions.on_demand),
            serial=serial,
        )

    def _is_alone(self) -> bool:
        if self._alone and (running := self._running) is not None:
            observation, began = running
            if perf_counter() > began + self._patience(observation):
                observation.give_way()
                self._alone = False
        return self._alone

    def _patience(self, observation: Observation) -> float:
        if observation.waits_for_a_thread:
            return _SHORT_PATIENCE / 2  # It may be waiting for one of those that wait for it.
        if not self.role.patient:
            return _SHORT_PATIENCE
        if self._holds_state or self.knowledge.writes or not observation.is_calling:
            return max(_PATIENCE, 3 * self._longest)
        if not self._is_new:
            return _SLOW
        return max(_SHORT_PATIENCE, 3 * self._longest) if self._done else _PATIENCE

    def is_idle(self, first: bool) -> bool:
        """Whether a job's calls can go straight to the function. `first`: its worker's first."""
        known = self.knowledge
        needed = known.detaches or known.opencv or (first and self._may_seed())
        return not (needed or perf_counter() >= self._due or self.serial)

    def _may_seed(self) -> bool:
        """Whether a worker's first call may seed generators. Until one has ended, any may."""
        return self.knowledge.on_first_use or (self.role.routes_own and not self._done)

    def call(self, state: "WorkerState", function: Callable[..., Any], *args: Any) -> Any:
        known = self.knowledge
        if known.opencv:
            known.seed_opencv()
        due = perf_counter() >= self._due and self._take_turn()
        try:
            if due:
                state.audit()
            if self.serial:
                with self._turn, state.globals.swapped_in():
                    result = self._call(state, function, args, due)
            else:
                result = self._call(state, function, args, due)
        finally:
            if due:
                known.variables.lock.release()
                state.begin_audit(self)
        return detached(result) if known.detaches else result

    def _take_turn(self) -> bool:
        """In the opening, wait for the call before. Afterwards one observed call is enough."""
        lock = self.knowledge.variables.lock
        while not lock.acquire(timeout=_POLL if self._alone else 0):
            if not self._is_alone() or self._running is None:
                return False
        if perf_counter() < self._due:
            lock.release()
            return False
        return True

    def _call(self, state: "WorkerState", function: Any, args: Any, due: bool) -> Any:
        number = state.count_call(self.role.name)
        if not due:
            if number == 1 and self._may_seed():
                return Observation(self.knowledge, state, number).set_up(function, args)
            return function(*args)
        opening = self._done < self._wanted
        alone = (opening and self._alone) or self.serial or not self.role.parallel
        witnessed = not opening or self._is_witnessed(number)
        observation = Observation(self.knowledge, state, number, alone, witnessed, opening)
        began, cpu = perf_counter(), thread_time()
        self.latest_worker = state.host
        self._running = observation, began
        try:
            return observation.run(function, args)
        finally:
            self._learn(observation, thread_time() - cpu)
            self._running, self._idle_since = None, perf_counter()

    def _is_witnessed(self, number: int) -> bool:
        """A witness repeats the worker's set-up and the read itself, so slow ones have few."""
        known = self.knowledge
        if number == 2:
            return self._holds_state and (self._longest < _CHEAP_SETUP or known.drew_in_setup)
        due = known.changes_again and number in _WITNESSED
        return due and (self._quickest < _SLOW or known.changes_data or number == _IF_SLOW)

    def _learn(self, observation: Observation, cpu: float) -> None:
        seconds, known = observation.seconds, self.knowledge
        self._learn_setup(observation)
        self._done += 1
        self._quickest, self._longest = min(self._quickest, seconds), max(self._longest, seconds)
        self._holds_state = self._holds_state or (observation.changed and self.role.witnesses)
        if self._done <= self._wanted:
            self._wanted = self._length_of_opening(observation)
        if self.role.name in self._precautions.remembering and not known.writes:
            self._wanted = min(self._wanted, self._done)
        if self._done >= self._wanted:
            self._alone = False
            self._pause = min(max(2 * self._pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            extra = max(cpu - observation.cpu, observation.witness_seconds)
            self._due = perf_counter() + max(self._pause, extra / _SHARE)

    def _length_of_opening(self, observation: Observation) -> int:
        known, role, slow = self.knowledge, self.role, self._quickest > _SLOW
        wanted = _FEWEST if slow or not self._is_new else _USUAL
        if not self._is_new and slow and not self._holds_state:
            wanted = 1
        if role.resumes:
            wanted = _USUAL  # The first two calls of a stream only begin it.
        if known.writes or (known.changes_again and role.witnesses):
            quick = _IF_COLLATING if role.label == "collate_fn" else _IF_CHANGING
            wanted = max(wanted, (_IF_BUFFERED if known.buffers else _IF_SLOW) if slow else quick)
        return wanted if observation.saw_all else max(wanted, min(self._done + 1, _IF_SLOW))

    def _learn_setup(self, observation: Observation) -> None:
        seconds, setup = observation.seconds, self._setup
        if not self._done and observation.size:
            costly = observation.cpu > _CHEAP_SETUP or seconds > _LONG_WAIT
            costly = costly or observation.size > _TABLE_BYTES
            self._setup = Setup(seconds * costly, observation.size, observation.descriptors)
        elif setup.seconds and observation.number == 2:
            extra = setup.seconds - seconds
            self._setup = setup._replace(seconds=extra * (extra > max(_SLOW, seconds)))
