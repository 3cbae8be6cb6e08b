"""One watched call: it is traced and judged, and what it did to shared state is made good."""

import os
import threading
from collections.abc import Callable
from time import perf_counter, thread_time
from typing import Any, NamedTuple, Protocol

from aioloader._compat.worker_info import IDENTITY
from aioloader._util.sizes import size_of
from aioloader._workers.observation import verdicts
from aioloader._workers.observation.draws import Draws
from aioloader._workers.observation.precautions import Precautions
from aioloader._workers.observation.process import Settings
from aioloader._workers.observation.reach import Owner
from aioloader._workers.observation.remedies import Circumstances, Host, Remedies
from aioloader._workers.observation.stored import ABSENT, Change, Stored, Write
from aioloader._workers.observation.tracing import Trace, lost_track
from aioloader._workers.private import ATOMS, CACHE, detached, is_changeable, is_held_elsewhere

_TABLE_SIZE = 64
"""How many handles a worker is taken to open, once it is seen to keep them in a table."""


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
    owns_changes: bool = True
    """A change that no line explains is its doing. Not so for a collate function, which is often
    the dataset's own method, and runs beside the dataset's reads."""
    stacked: bool = False
    """Its results go straight into `default_collate`, which copies them."""
    fetches: bool = False
    in_place: bool = False
    """It is the one reader of the original, so only what reaches the whole process matters."""


class Turn(NamedTuple):
    """Held by whoever changes what the pass's workers share."""

    lock: threading.RLock
    wait: Callable[[], bool]


class Watch:
    """Other threads may read `began`, `trace`'s flags and `in_danger` while it runs."""

    def __init__(
        self,
        brief: Brief,
        precautions: Precautions,
        caller: Caller,
        draws: Draws,
        turn: Turn,
        given: Circumstances,
    ) -> None:
        self._brief, self._precautions, self._caller, self._turn = brief, precautions, caller, turn
        self._given, self._remedies = given, Remedies(precautions, caller, given)
        self.trace = Trace(caller, draws, self._on_danger, self._remedies.before_write)
        self.began = perf_counter()
        self.in_danger = self._has_turn = False
        self.seconds = self.cpu = 0.0
        """Its own time, and the thread's with the watching."""
        self.aliases = self.exposes = self.writes = False
        """Whether its results must be copied; it gave stored data to a transform; it wrote any."""
        self.keeps_state = False
        """Some of what it wrote is its worker's own."""
        self.size, self.descriptors = 0.0, 0
        """What it made and kept."""
        self.moves: list[tuple[Any, Write, bool]] = []
        """Each write to a stream's own state: the place, and whether that is also read."""

    def run(
        self,
        function: Callable[..., Any],
        args: Any,
        alone: Callable[[], bool],
    ) -> Any:
        """`alone` says whether no other call of the function has run meanwhile."""
        trace, box = self.trace, [None]
        for name, root in self._caller.roots():
            trace.reach.add_root(root, name)
        descriptors, cpu = _open_descriptors(), thread_time()
        try:
            box[0] = trace.run(function, *args)
        finally:
            self.seconds = perf_counter() - self.began - trace.overhead
            self.descriptors = _open_descriptors() - descriptors
            try:
                self._conclude(box, alone())
            finally:
                if not self._given.swapped:
                    self._caller.settings.leave()
                trace.close()
                self.cpu = thread_time() - cpu
                if self._has_turn:
                    self._turn.lock.release()
        brief = self._brief
        if brief.fetches and brief.may_copy and not (brief.stacked or brief.resumes):
            self.aliases = self.aliases or is_held_elsewhere(box)
        return box[0]

    def _on_danger(self, process_wide: bool) -> None:
        if self._brief.may_copy and not self.in_danger:
            self.in_danger = True
            self._has_turn = self._turn.lock.acquire(blocking=False)
            if not self._has_turn:
                self._has_turn = self._turn.wait()
                self.trace.look_again()
        if process_wide and self._brief.may_serialise:
            self._caller.settings.enter()

    def _conclude(self, box: list[Any], alone: bool) -> None:
        brief, trace, remedies = self._brief, self.trace, self._remedies
        shared = [record for record in trace.finish(box[0]) if is_changeable(record.value)]
        records, findings = list(trace.reach.records.values()), []
        try:
            if not brief.in_place:
                blamed = (alone and brief.owns_changes) or self._given.swapped or brief.resumes
                findings = verdicts.judge(records, blamed) + trace.findings
                if brief.resumes and brief.fetches:  # a stream's own state is meant to carry on
                    findings = [each for each in findings if not each.is_own_history]
            elif brief.resumes and brief.may_copy and (worker := IDENTITY.get()) and worker.asked:
                for finding in verdicts.accumulating(records):  # it was written for workers
                    remedies.for_stream_in_place(finding)
            self._measure(records, findings)
        except Exception:
            lost_track()
        rewritten = any(each.writes for record in shared for each in record.lineage()[1:])
        copies = bool(shared) and brief.may_copy
        self.aliases = copies and not brief.resumes and (rewritten or not brief.stacked)
        if copies and findings:  # before its writes are undone
            box[0] = detached(box[0])
        for effect in trace.evaluator.effects.found:
            remedies.for_effect(effect)
        if findings:
            remedies.for_findings(findings, records)

    def _measure(self, records: list[Stored], findings: list[verdicts.Finding]) -> None:
        self.exposes = bool(self.trace.evaluator.exposed)
        written = list(filter(_is_state, records))
        self.writes, self.keeps_state = bool(written), any(record.own for record in written)
        private = [each.record for each in findings if not each.record.element]
        kept = [r for r in records if r.own and not r.view] + private
        made = [v for r in kept for v in r.changes().values() if type(v) not in ATOMS]
        self.size = size_of([value for value in made if value is not ABSENT]) if made else 0.0
        if any(each.hazard is verdicts.Hazard.OPENED and each.record.keyed for each in findings):
            self.descriptors, self.size = _TABLE_SIZE, self.size or 1.0
        for record in records:
            unshared = isinstance(record.value, CACHE) and not record.reads
            if unshared and self._brief.may_copy and verdicts.holds_handles(record):
                self._caller.clear_later(record.value)
            for write in record.writes if record.own and not record.fresh else ():
                self.moves.append(
                    ((id(record.value), write.key), write, record.was_read(write.key))
                )


def _is_state(record: Stored) -> bool:
    """Whether the call wrote more there than what a worker opens for itself on first use."""
    if not record.own:
        return bool(record.writes)
    local = record.fresh or any(each.own and each.variables for each in record.lineage())
    if local or not record.writes:
        return False
    only_fills = all(write.change is Change.FILL for write in record.writes)
    return not only_fills or verdicts.keeps_data(record)


def _open_descriptors() -> int:
    try:
        return len(os.listdir("/dev/fd"))
    except OSError:
        return 0
