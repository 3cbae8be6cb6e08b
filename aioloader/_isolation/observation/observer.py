"""Decides which calls of one function are watched, and how many workers may make them."""

import math
import os
import threading
from collections.abc import Callable
from time import perf_counter, thread_time
from typing import Any, NamedTuple, Protocol

from aioloader._isolation import memory, roles
from aioloader._isolation.observation import verdicts
from aioloader._isolation.observation.draws import Draws
from aioloader._isolation.observation.precautions import Precautions
from aioloader._isolation.observation.process import Settings
from aioloader._isolation.observation.reach import Owner
from aioloader._isolation.observation.remedies import Circumstances, Host, Remedies
from aioloader._isolation.observation.stored import ABSENT, Stored
from aioloader._isolation.observation.tracing import Trace
from aioloader._isolation.private import ATOMS, CACHE, CONTAINERS, detached, is_image
from aioloader._sizes import size_of

UNLIMITED = 1 << 30

_FIRST_CALLS = 4
_FIRST_CALLS_WITH_DATA = 12
"""Where stored data goes into a transform, which may change it or pass it on only sometimes."""
_FIRST_STATEMENTS = 1200
_SLOW = 0.004
_PATIENCE = 1.0
"""Seconds for which a first call that has changed nothing shared keeps other workers waiting."""
_LONGEST_TURN = 30.0
_SHARE = 0.004
"""Of the time, after the first calls."""
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.2, 5.0
_CHEAP_SETUP = 0.005
_TABLE_SIZE = 64


class Caller(Owner, Host, Protocol):
    settings: Settings

    def roots(self) -> list[tuple[str, Any]]: ...

    def swap_in(self) -> None: ...

    def swap_out(self) -> None: ...

    def clear_later(self, cache: Any) -> None: ...


class Brief(NamedTuple):
    """What may be done about one function."""

    name: str
    may_copy: bool
    may_serialise: bool
    quiet: bool
    routes: bool
    resumes: bool = False
    """Its calls are the steps of an iterator."""
    parallel: bool = True
    alone: bool = True
    """Its first calls can be made one at a time, since it has its queue to itself."""
    stacked: bool = False
    """Its results go straight into `default_collate`, which copies them."""
    in_place: bool = False
    """It is a stream's one reader, so only what reaches the whole process matters."""


class Setup(NamedTuple):
    """What a worker's first call costs beyond the others."""

    seconds: float = 0.0
    size: float = 0.0
    descriptors: int = 0


class Observer:
    """Any worker may call it. The scheduler reads `width` and `serial`, and takes no lock here."""

    def __init__(self, brief: Brief, precautions: Precautions, turn: threading.RLock) -> None:
        """`turn` is held by whoever changes what the pass's workers share."""
        self.brief, self._precautions, self._turn = brief, precautions, turn
        self.draws = Draws(brief.routes)
        self.setup = Setup()
        self._lock = threading.Lock()
        self._running: dict[Trace, float] = {}
        self._in_danger: set[Trace] = set()
        self._wanted, self._done, self._statements = _FIRST_CALLS, 0, 0
        self._alone = brief.alone and brief.parallel and brief.may_copy and not brief.resumes
        self._due = self._pause = 0.0
        self._detaches = False
        self._patience = _PATIENCE if precautions.passes < 2 or precautions.observations else _SLOW
        self._places: set[Any] = set()

    @property
    def serial(self) -> bool:
        serial = self._precautions.serial
        return bool(serial) and (self.brief.name in serial or "worker_init_fn" in serial)

    @property
    def news(self) -> int:
        """Moves whenever `serial` or `on_demand` may have changed."""
        return self._precautions.version

    @property
    def on_demand(self) -> bool:
        return self.brief.in_place and self._precautions.on_demand

    def width(self) -> int:
        if self.serial:
            return 1
        for trace, began in self._running.copy().items() if self._alone else ():
            patience = 0.0 if trace.waits else self._patience
            if trace in self._in_danger:
                patience = _PATIENCE if trace.waits else _LONGEST_TURN
            if perf_counter() > began + patience:
                self._alone = False
        return 1 if self._alone else UNLIMITED

    def is_idle(self, first: bool) -> bool:
        """Whether calls can go straight to the function for now. `first`: a worker's first."""
        busy = self._detaches or self.draws.opencv or self.serial or self._is_due(first)
        return not busy

    def _is_due(self, first: bool) -> bool:
        return perf_counter() >= self._due or (first and self.draws.on_first_use)

    def call(self, caller: Caller, first: bool, function: Callable[..., Any], *args: Any) -> Any:
        if self.draws.opencv:
            self.draws.seed_opencv()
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
        late = self._done >= self._wanted and self.brief.parallel and not self.serial
        if self._done >= self._wanted:
            self._due = math.inf  # one at a time is enough
        turns: list[bool] = []

        def on_danger(process_wide: bool) -> None:
            if self.brief.may_copy and not turns:
                self._in_danger.add(trace)
                turns.append(self._turn.acquire(blocking=False))
                if not turns[0]:
                    turns.append(self._wait_for_turn())
                    trace.look_again()
            if process_wide and self.brief.may_serialise:
                caller.settings.enter()

        trace = Trace(caller, self.draws, on_danger)
        for name, root in caller.roots():
            trace.reach.add_root(root, name)
        descriptors = _open_descriptors() if not self._done else 0
        result, cpu = None, thread_time()
        self._running[trace] = began = perf_counter()
        alone = self._alone or not self.brief.parallel
        try:
            result = trace.run(function, *args)
        finally:
            seconds = perf_counter() - began
            try:
                result = self._conclude(caller, trace, result, alone and self.width() == 1, late)
                self._note_setup(trace, seconds, descriptors)
            finally:
                if not swapped:
                    caller.settings.leave()
                self._plan(trace, seconds, thread_time() - cpu)
                trace.close()
                if any(turns):
                    self._turn.release()
        return result

    def _wait_for_turn(self) -> bool:
        """A call that waits for another thread may be waiting for this one."""
        deadline = perf_counter() + _LONGEST_TURN
        while not self._turn.acquire(timeout=_PATIENCE / 10):
            if perf_counter() > deadline or any(each.waits for each in self._running.copy()):
                return False
        return True

    def _conclude(self, caller: Caller, trace: Trace, result: Any, alone: bool, late: bool) -> Any:
        brief, precautions = self.brief, self._precautions
        reached = trace.finish(result)
        records = list(trace.reach.records.values())
        findings = [] if brief.in_place else verdicts.judge(records, alone)
        shared = [record for record in reached if _is_mutable(record.value)]
        rewritten = any(each.writes for record in shared for each in record.lineage()[1:])
        if shared and brief.may_copy and not brief.resumes and (rewritten or not brief.stacked):
            self._detaches = True
        if self._detaches or (shared and findings and brief.may_copy):
            result = detached(result)
        given = Circumstances(*brief[:3], brief.quiet or self.serial, brief.resumes, late)
        remedies = Remedies(precautions, caller, given)
        for effect in trace.evaluator.effects:
            remedies.for_effect(effect)
        if findings:
            remedies.for_findings(findings, records)
        if any(f.hazard is verdicts.Hazard.OPENED and f.record.keyed for f in findings):
            self.setup = self.setup._replace(descriptors=_TABLE_SIZE)
        for record in records:
            if isinstance(record.value, CACHE) and not record.reads and brief.may_copy:
                caller.clear_later(record.value) if verdicts.holds_handles(record) else None
        if brief.in_place:
            self._look_for_a_place(records)
        return result

    def _look_for_a_place(self, records: list[Stored]) -> None:
        """What a stream counts its items by, and does not reset, would be moved by reading ahead."""
        for record in records:
            for write in record.writes if not record.fresh else ():
                place = id(record.value), write.key
                if self._done < 2 and write.resets:
                    self._places.add(place)
                moves = write.ran and self._done >= 2 and place not in self._places
                if moves and record.was_read(write.key) and record.own:
                    self._precautions.read_on_demand()

    def _note_setup(self, trace: Trace, seconds: float, descriptors: int) -> None:
        if self._done:
            if self.setup.seconds and self._done == 1:
                self.setup = self.setup._replace(seconds=max(0.0, self.setup.seconds - seconds))
            return
        made = [
            value
            for record in trace.reach.records.values()
            if record.own or self._precautions.private
            for key, value in record.changes().items()
            if type(value) not in ATOMS and value is not ABSENT
        ]
        if made or self._precautions.private:
            opened = max(self.setup.descriptors, _open_descriptors() - descriptors)
            costly = seconds - trace.overhead > _CHEAP_SETUP
            self.setup = Setup(seconds * costly, size_of(made), opened)

    def _plan(self, trace: Trace, seconds: float, cpu: float) -> None:
        evaluator, records = trace.evaluator, trace.reach.records.values()
        eventful = evaluator.exposed or any(record.writes for record in records)
        with self._lock:
            self._done, self._statements = self._done + 1, self._statements + evaluator.statements
            if evaluator.exposed and self._done == 1 and self.brief.may_copy:
                self._wanted = _FIRST_CALLS_WITH_DATA
            slow = seconds - trace.overhead > _SLOW
            enough = self._statements > _FIRST_STATEMENTS and self._done > 2
            if enough or (slow and not eventful and not self.brief.resumes):
                self._wanted = min(self._wanted, self._done)
            if self._done >= self._wanted:
                self._pause = min(max(2 * self._pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
                self._due = perf_counter() + max(self._pause, cpu / _SHARE)
            if self._done >= self._wanted or (slow and self._done >= 2):
                self._alone = False
            del self._running[trace]
            self._in_danger.discard(trace)


def _is_mutable(value: Any) -> bool:
    if isinstance(value, CONTAINERS) or memory.is_array(value) or is_image(value):
        return True
    return hasattr(type(value), "iloc") or roles.is_record(value)


def _open_descriptors() -> int:
    try:
        return len(os.listdir("/dev/fd"))
    except OSError:
        return 0
