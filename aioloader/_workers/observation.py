"""Observes one call, and takes the precautions that it calls for."""

import re
import threading
from collections.abc import Callable, Iterable
from time import perf_counter, thread_time
from typing import TYPE_CHECKING, Any

from aioloader._rng import contexts
from aioloader._workers import data, handles, hazards, history, kinds, routing, snapshots
from aioloader._workers.counters import unmarked
from aioloader._workers.hazards import KEEP_IT, Hazard
from aioloader._workers.inspection import Finding, Inspection, is_method_cache
from aioloader._workers.knowledge import Knowledge, Role, note_memory, serialise
from aioloader._workers.own_changes import OwnChanges
from aioloader._workers.snapshots import WHOLE
from aioloader._workers.variables import Variable
from aioloader._workers.walking import Place

if TYPE_CHECKING:
    from aioloader._workers.state import WorkerState

_LONGEST_REPEATED = 2.0
"""Seconds. A first call that draws, stores data and takes longer is taken for history untried."""
_NOTED = 4


class Observation:
    def __init__(
        self,
        known: Knowledge,
        state: "WorkerState",
        number: int,
        alone: bool = False,
        witnessed: bool = False,
        opening: bool = True,
    ) -> None:
        """`number` counts the worker's calls of this function, from 1."""
        self._known, self._role, self._precautions = known, known.role, known.precautions
        self._state, self.number = state, number
        self._alone, self._witnessed, self._opening = alone, witnessed, opening
        self._inspection: Inspection | None = None
        self.seconds = self.cpu = self.witness_seconds = self.size = 0.0
        self.descriptors = 0
        self._result: Any = None
        self.is_calling = self.changed = False
        self.saw_all = True

    @property
    def waits_for_a_thread(self) -> bool:
        return (inspection := self._inspection) is not None and inspection.hook.waits

    def give_way(self) -> None:
        """Other calls are about to run beside this one. Any thread may call it."""
        self._alone = False
        if (inspection := self._inspection) is not None:
            inspection.withdraw()

    def set_up(self, function: Callable[..., Any], args: Any) -> Any:
        """A worker's first call, where only what it sets up matters."""
        own, again = self._own_changes(), _Repeat(function, args, self._role)
        result = function(*args)
        own.end()
        return again.call() if self._has_seeded(own, [], again) else result

    def run(self, function: Callable[..., Any], args: Any) -> Any:
        try:
            own, inspection, again, witness = self._begin(function, args)
        except Exception as error:
            self._give_up(error)
            return function(*args)
        waiting, failure = self._state.isolation.consumer_waiting(), None
        began, cpu, self.is_calling = perf_counter(), thread_time(), True
        try:
            self._result = inspection.run(function, args)
        except BaseException as error:
            failure = error
        self.seconds, self.cpu, self.is_calling = perf_counter() - began, thread_time() - cpu, False
        repeats = False
        try:
            repeats = self._conclude(own, inspection, self._result, waiting, again)
            if own.marks or inspection.marks:
                self._result = unmarked(self._result)
            if failure is None and not repeats:
                self._look_for_history(own, witness, self._result, again)
        except Exception as error:
            self._give_up(error)
        finally:
            self._inspection = None
        if failure is None and not repeats:
            return self._result
        if failure is None or (inspection.had_stand_ins and may_blame_stand_in(failure) and again):
            return again.call()
        try:
            raise failure
        finally:
            del failure  # Its traceback holds this frame.

    def _give_up(self, error: Exception) -> None:
        if (inspection := self._inspection) is not None:
            inspection.end(compares=False)
        if self._role.compares:
            cause = f"{self._role.name} could not be observed ({error!r:.200})"
            fix = "Pass isolation='copy', if threads can share its globals"
            self._precautions.make_serial(self._role.name, cause, fix, late=not self._alone)

    def _own_changes(self) -> OwnChanges:
        role = self._role
        marks = role.in_place and role.resumes and role.parallel and self._opening
        return OwnChanges(Place(self._state.root(role.name), role.label), self._state.copy, marks)

    def _begin(
        self, function: Callable[..., Any], args: Any
    ) -> tuple[OwnChanges, Inspection, "_Repeat", history.Witness | None]:
        known, role, state = self._known, self._role, self._state
        again = _Repeat(function, args, role)
        witness = None
        if self._witnessed and role.witnesses and again and not known.consumes:
            witness = state.witness(Place(state.root(role.name), role.label), function, args)
        own = self._own_changes()
        alone = self._alone and role.compares and state.isolation.consumer_waiting() is not None
        if role.compares and not self._precautions.is_serial(role.name):
            state.globals.settings.enter()
        self._inspection = inspection = Inspection(
            known.variables,
            state.isolation.policy,
            own.before,
            role.routes,
            alone and not role.resumes,
            known.is_contested,
        )
        inspection.begin(list(known.judge.numbers.values()) if alone else [])
        return own, inspection, again, witness

    def _conclude(
        self, own: OwnChanges, inspection: Inspection, result: Any, waiting: Any, again: "_Repeat"
    ) -> bool:
        """Return whether the call must be made again, now that its generators are routed."""
        known, role = self._known, self._role
        waited = waiting is not None and waiting == self._state.isolation.consumer_waiting()
        findings = inspection.end(compares=waited or not role.parallel)
        own.end()
        self.saw_all, self.changed = inspection.hook.saw_all, bool(own.found)
        self.size, self.descriptors = own.size, own.descriptors if own.found else 0
        had_opencv = known.opencv
        known.follow_names()
        known.locks |= hazards.lock_names(inspection.places)
        known.consumes = known.consumes or history.is_consumable(inspection.places)
        if any(map(belongs_to_thread, (*own.places, *inspection.places))):
            self._precautions.bind_to_threads()
        for variable in filter(is_method_cache, list(known.variables.caches.values())):
            self._state.clear_later(variable.get())
        repeats = self._has_seeded(own, findings, again) or (known.opencv and not had_opencv)
        findings = [f for f in findings if not (role.routes_own and _makes_generator(f))]
        self._follow_own(own, result, inspection.places)
        if role.compares:
            self._note_registries(findings)
            self._judge(inspection, findings, result, waited)
        if inspection.hook.error is not None:
            raise inspection.hook.error
        if known.opencv:
            known.seed_opencv()
        return repeats and bool(again)

    def _has_seeded(self, own: OwnChanges, findings: list[Finding], again: "_Repeat") -> bool:
        """Which sample meets a worker's set-up is chance, so that must not change its draws."""
        made = [finding for finding in findings if _makes_generator(finding)]
        if not self._role.routes_own or self.number > 1 or not (own.found or made):
            return False
        for finding in made:
            routing.route_variable(finding.variable)
        seeded = routing.route_places(own.places) or again.has_seeded or bool(made)
        self._known.on_first_use |= seeded
        return seeded and bool(again)

    # Variables and the process

    def _note_registries(self, findings: list[Finding]) -> None:
        for finding in findings if self.descriptors else ():
            if finding.change.key is WHOLE and finding.change.added:
                self._known.variables.registries.add(finding.variable.identity)

    def _judge(
        self, inspection: Inspection, findings: list[Finding], result: Any, waited: bool
    ) -> None:
        known, role, state, judge = self._known, self._role, self._state, self._known.judge
        settled = {*self._precautions.swapped, *known.variables.registries}
        findings = [f for f in findings if f.variable.identity not in settled]
        sure = [f for f in findings if self._alone and not known.is_contested(f.variable)]
        found = judge.judge(inspection, sure, result, known.locks)
        found += judge.judge_late(
            [f for f in findings if not any(f is s for s in sure)], known.locks
        )
        known.writes = known.writes or any(f.change.added is None or f.rebinds for f in sure)
        known.writes = known.writes or bool(judge.numbers)
        found += self._unsafe(inspection)
        if role.in_place:  # There is one reader, and its changes are meant to last.
            if found and role.resumes:
                self._precautions.read_on_demand()
            found = []
        calls = inspection.hook.process_calls
        settings = state.globals.settings
        process = calls.hazards(known.written_files) | (settings.changes() if waited else {})
        known.written_files = calls.written if calls.written else known.written_files
        if not self._precautions.is_serial(role.name):
            settings.leave() if process and waited else settings.forget()
        found += [Hazard(cause, fix) for cause, fix in process.items()]
        if found and self._alone and not role.in_place:
            self._result = data.detached(result)  # It may be a part of what is now undone.
            known.note_aliases()
            state.globals.take_over(judge.findings)
            judge.findings.clear()
        serialise(known, found, late=not self._alone)
        known.watched = [
            variable
            for variable in list(known.variables.found.values())
            if variable.compared and _may_be_rebound(variable) and not role.in_place
            if not hazards.is_guarded(variable, known.locks)
        ]

    def _unsafe(self, inspection: Inspection) -> Iterable[Hazard]:
        self._known.configured.update(inspection.hook.configured)
        again = {key for (key, _), times in self._known.configured.items() if times > 1}
        for place in inspection.places if again else ():
            if id(place.value) in again:
                yield Hazard(f"{place.path} is given other settings by each call", KEEP_IT)
        for place in inspection.unsafe(self._known.own_names):
            variable = inspection.variable_at(place)
            if hazards.is_guarded(variable, self._known.locks):
                continue
            if kinds.is_unsafe(place.value):
                yield Hazard(kinds.describe_unsafe(place.path, place.value), KEEP_IT)
            else:
                yield Hazard(f"{place.path} is an iterator that calls share", KEEP_IT, place.path)

    # The worker's own objects

    def _follow_own(self, own: OwnChanges, result: Any, shared: list[Place]) -> None:
        known, role, first = self._known, self._role, self.number == 1
        if own.beyond_counts and not role.in_place:
            self._precautions.note_change(first)
        remedy = ", and each worker has its own" * (
            self._state.isolation.separates and not role.in_place
        )
        for change in own.beyond_counts[:_NOTED]:
            self._precautions.note(change.path, f"{change.path} is changed{remedy}")
        if self._state.copy.is_writing():
            self._precautions.note(
                role.name, f"a part of the large data in {role.label} is changed{remedy}"
            )
        if own.found and not first:
            known.changes_again = True
            known.changes_data = known.changes_data or bool(own.beyond_counts)
            known.buffers = known.buffers or any(map(snapshots.is_sequential, own.found))
        if not known.aliases and (own.found or known.writes or not role.stacked):
            aliases = own.holds_part_of(result, shared) or self._state.copy.is_writing()
            if aliases and (not role.stacked or own.beyond_counts):
                known.note_aliases()
        known.lends = known.lends or (not role.stacked and own.is_lent_in(result))
        if role.in_place and role.resumes and role.parallel:
            self._follow_stream(own, result)

    def _follow_stream(self, own: OwnChanges, result: Any) -> None:
        """Reading ahead must not move a position that the stream's next pass goes on from."""
        restarted, identity = self._known.restarted, self._state.identity
        changes = [change for change in own.found if not _is_rewrite(change)]
        if self.number <= 2:  # The first call makes the iterator, and the second begins it.
            restarted |= {name for name, mark in own.marks.items() if mark.overwritten}
            restarted |= {n for c in changes if c.key is not WHOLE for n in (c.key, id(c.after))}
            moves = any(
                mark.moved and name not in restarted and (mark.compared or mark.is_in(result))
                for name, mark in own.marks.items()
            )
        else:
            changes = [c for c in changes if c.added is None and not c.is_of_number]
            moves = any({c.key, id(c.place.value)}.isdisjoint(restarted) for c in changes)
        if moves and self._opening:
            self._precautions.read_on_demand()
        for change in filter(_is_rewrite, own.found) if identity and identity.asked else ():
            self._precautions.warn_once(
                "in place",
                f"{change.path} is changed in place, and without num_workers the stream itself is "
                "read, so that lasts into later epochs. Work on a copy, or pass num_workers=1",
            )

    def _look_for_history(
        self, own: OwnChanges, witness: history.Witness | None, result: Any, again: "_Repeat"
    ) -> None:
        known, role = self._known, self._role
        if not role.witnesses or role.name in self._precautions.remembering:
            return
        known.changed_paths = max(own.paths, known.changed_paths, key=len)
        if self.number == 1:
            drew = again.has_drawn and any(map(_holds_numbers, own.beyond_counts))
            known.drew_in_setup |= drew
            remembers = drew and (self.seconds > _LONGEST_REPEATED or known.consumes)
        elif not (self._witnessed and known.changed_paths and (own.found or self._opening)):
            return
        else:
            began = perf_counter()
            verdict = witness.disagrees(result) if witness else None
            self.witness_seconds = perf_counter() - began
            remembers = known.buffers or (role.resumes and known.changes_data)
            remembers = remembers if verdict is None else verdict
        if remembers:
            note_memory(known, known.changed_paths, late=not self._alone)


class _Repeat:
    """Can make a call again, with the arguments and draws that it began with."""

    def __init__(self, function: Callable[..., Any], args: Any, role: Role) -> None:
        self._function, self._context = function, contexts.RNG_CONTEXT.get()
        self._possible = not role.resumes
        keeps = role.label != "dataset" and self._possible and role.routes_own
        self._args = data.detached(args) if keeps else args
        self._made = dict(self._context.made or {}) if self._context else {}
        self._seeded = self._context.seeded if self._context else ()

    def __bool__(self) -> bool:
        return self._possible

    @property
    def has_seeded(self) -> bool:
        return self._context is not None and self._context.seeded is not self._seeded

    @property
    def has_drawn(self) -> bool:
        return self._context is not None and len(self._context.made or ()) > len(self._made)

    def call(self) -> Any:
        if self._context is not None and not self._context.imitates:
            self._context.go_back(self._made, self._seeded)
        return self._function(*self._args)


def may_blame_stand_in(error: BaseException) -> bool:
    """Native code refuses an object that only looks like a list, and a read-only array."""
    return isinstance(error, TypeError) or is_about_writing(error)


def is_about_writing(error: BaseException) -> bool:
    return isinstance(error, Exception) and bool(re.search("read-?only|writ(e)?able", str(error)))


def _makes_generator(finding: Finding) -> bool:
    return finding.rebinds and routing.is_unrouted(finding.change.after)


def belongs_to_thread(place: Place) -> bool:
    return isinstance(place.value, threading.local) or handles.minds_its_thread(place.value)


def _may_be_rebound(variable: Variable) -> bool:
    value = variable.get()
    return not (isinstance(value, int | float) or callable(value))


def _is_rewrite(change: snapshots.Change) -> bool:
    return change.key is WHOLE and kinds.kind_of(type(change.after)) is kinds.Kind.ARRAY


def _holds_numbers(change: snapshots.Change) -> bool:
    return kinds.kind_of(type(change.after)) in (kinds.Kind.ARRAY, kinds.Kind.CONTAINER)
