"""Compares the variables and the process's settings before and after one call."""

import contextlib
import gc
import itertools
import threading
import weakref
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

from aioloader._workers import data, guards, handles, kinds, memory, parts, routing, walking
from aioloader._workers.calls import CallHook
from aioloader._workers.copies import Copy, Policy
from aioloader._workers.counters import Mark
from aioloader._workers.kinds import ATOMS, Kind, kind_of
from aioloader._workers.parts import ABSENT
from aioloader._workers.snapshots import LONGEST, WHOLE, Change, Snapshot
from aioloader._workers.variables import Variable, Variables
from aioloader._workers.views import VIEWS, View
from aioloader._workers.walking import Place

_CACHED_RESULTS = 16


class Finding(NamedTuple):
    variable: Variable
    change: Change

    @classmethod
    def of_variable(cls, variable: Variable, before: Any, after: Any) -> "Finding":
        place = Place(variable.holder, variable.owner)
        return cls(variable, Change(place, variable.key, before, after))

    @property
    def rebinds(self) -> bool:
        return self.change.place.value is self.variable.holder

    @property
    def path(self) -> str:
        return self.variable.name if self.rebinds else self.change.path

    def undo(self) -> None:
        if self.rebinds:
            self.variable.set(self.change.before)
        else:
            self.change.undo()


class Inspection:
    """Use it for one call, on the calling thread. Only `withdraw` may be called from another."""

    def __init__(
        self,
        variables: Variables,
        policy: Policy,
        own: Container[Any],
        routes: bool,
        alone: bool,
        contested: Callable[[Variable], bool],
    ) -> None:
        """`own` has the objects that are the worker's state, and so no variable's.

        `alone`: nothing else uses the variables, apart from those that are `contested`, so large
        data can be given stand-ins.
        """
        self._variables, self._own, self._routes, self._alone = variables, own, routes, alone
        self._contested = contested
        self._snapshot = Snapshot()
        self._before: dict[Variable, Any] = {}
        self._roots: dict[int, Variable] = {}
        self._opened: list[Finding] = []
        self._kept: list[Place] = []
        self._namespaces: dict[int, frozenset[str]] = {}
        self._glimpsed: dict[Variable, Any] = {}
        self._lender = Copy(policy._replace(trusts=False), Copy(policy))
        self._stand_ins: list[tuple[Place, Any]] = []
        self._lock = threading.Lock()
        self.marks: dict[tuple[int, Any], Mark] = {}
        self.hook = CallHook(variables, weakref.proxy(self))
        self.had_stand_ins = False

    def _enters(self, place: Place) -> bool:
        return place.value not in self._own and kind_of(type(place.value)) is not Kind.STAND_IN

    @property
    def places(self) -> list[Place]:
        return self._snapshot.places

    def __contains__(self, value: Any) -> bool:
        return value in self._snapshot

    def variable_at(self, place: Place) -> Variable:
        return self._roots[id(place.root)]

    # Before and during the call

    def begin(self, numbers: list[tuple[Any, Any]]) -> None:
        """`numbers` are the holders and keys of those that may be counters."""
        self._variables.follow_imports()
        self._variables.on_found = self._add
        for variable in list(self._variables.found.values()):
            self._add(variable)
        self._note_namespaces()
        for holder, key in numbers:
            if type(number := parts.get(holder, key)) in (int, float):
                self.marks[id(holder), key] = Mark(holder, key, number)

    def _note_namespaces(self) -> None:
        for key, (holder, _) in list(self._variables.namespaces.items()):
            if key not in self._namespaces:
                self._namespaces[key] = frozenset(_namespace_of(holder))

    def _add(self, variable: Variable) -> None:
        if variable in self._before:
            return
        if self._routes:
            routing.route_variable(variable)
        value = variable.get()
        if not variable.compared:
            if self._routes and kind_of(type(value)) is Kind.OBJECT:
                outer = Place(value, variable.name)
                routing.route_places(Place(v, k, outer) for k, v in parts.parts_of(value).items())
            return
        self._before[variable] = value
        if type(value) is kinds.CACHE:
            for result in _results_in(value):
                self.note_cached(variable, result)
        elif type(value) not in ATOMS and value is not ABSENT:
            self._record(variable, value)

    def note_cached(self, variable: Variable, result: Any) -> None:
        if not is_method_cache(variable) and type(result) not in ATOMS:
            self._record(variable, result)
            if walking.unsafe_in(result, ""):
                change = Change(Place({}, variable.name), None, ABSENT, result)
                self._opened.append(Finding(variable, change))

    def _record(self, variable: Variable, value: Any) -> None:
        root = Place(value, variable.name)
        places = list(walking.walk(root, self._enters))
        self._variables.add_held(places)
        if self._routes:
            routing.route_places(places)
        self._roots[id(root)] = variable
        self._kept.append(root)
        if (
            self._alone
            and type(variable.get()) is not kinds.CACHE
            and not self._contested(variable)
        ):
            for place in places:
                self._stand_in_at(place, variable)
        if not any(place is root for place, _ in self._stand_ins):
            self._snapshot.add(root, self._enters)

    def _stand_in_at(self, place: Place, variable: Variable) -> None:
        """No snapshot can cover large data, so the call gets a stand-in that keeps its writes."""
        value, outer = place.value, place.outer
        if any(_is_inside(place, other) for other, _ in self._stand_ins) or not _is_large(value):
            return
        if type(value) in VIEWS:
            stand_in = VIEWS[type(value)](value, self._lender)
        else:
            guards.spend_torchs_warning()
            stand_in = self._lender.of(value)
        with self._lock:
            if not self._alone or (outer is not None and parts.is_frozen(outer.value)):
                return
            self._put(place, stand_in)
            self._stand_ins.append((place, stand_in))
            self.had_stand_ins = True

    def _put(self, place: Place, value: Any) -> None:
        if place.outer is None:
            (variable := self.variable_at(place)).set(value)
            self._before[variable] = value
        else:
            parts.assign(place.holder, place.key, value)

    def glance(self) -> None:
        self._note_namespaces()
        for variable, before in list(self._before.items()) if self._alone else ():
            if (now := variable.get()) is not before and not isinstance(before, int | float):
                self._glimpsed[variable] = now

    def withdraw(self) -> None:
        """Take the stand-ins away, before anything else may use the variables."""
        with self._lock:
            self._alone = False
            for place, stand_in in self._stand_ins:
                held = self.variable_at(place).get() if place.outer is None else None
                if stand_in is (parts.get(place.holder, place.key) if place.outer else held):
                    self._put(place, place.value)

    def run(self, function: Callable[..., Any], args: Any) -> Any:
        return self.hook.run(function, args)

    # After the call

    def end(self, compares: bool) -> list[Finding]:
        self._variables.on_found = None
        for mark in self.marks.values():
            mark.remove()
        try:
            found = list(self._findings()) if compares else []
        finally:
            self.withdraw()
        return found + self._opened + list(self._written_stand_ins())

    def _findings(self) -> Iterator[Finding]:
        for variable, before in self._before.items():
            now = variable.get()
            after = self._glimpsed.get(variable, now) if now is before else now
            if after is not before and not data.is_equal(before, after):
                yield Finding.of_variable(variable, before, after)
        for key, before in self._namespaces.items():
            holder, names = self._variables.namespaces[key]
            for name in (_namespace_of(holder).keys() - before) & names:
                variable = self._variables.add_new(holder, name)
                yield Finding.of_variable(variable, ABSENT, variable.get())
        for change in self._snapshot.changes():
            yield Finding(self.variable_at(change.place), change)

    def _written_stand_ins(self) -> Iterator[Finding]:
        self._lender.end_job(publishes=False)
        for place, stand_in in self._stand_ins:
            if isinstance(stand_in, View):
                written = self._lender.has_written or not _pass_on(stand_in, place.value)
            else:
                written = stand_in._lender.is_private
            if written:
                yield Finding(self.variable_at(place), Change(place, WHOLE, False, stand_in))

    def overwritten_alike(self) -> Iterator[tuple[Variable, Any]]:
        """The marked variables that the call has set to the number that they had."""
        for variable, before in self._before.items():
            mark = self.marks.get((id(variable.holder), variable.key))
            if mark is not None and mark.overwritten and variable.get() == mark.number:
                yield variable, before

    def unsafe(self, own_names: Container[str]) -> Iterator[Place]:
        """The handles, native objects and iterators that the user's code reaches by name."""
        for place in self.places:
            variable, value = self.variable_at(place), place.value
            steps = any("next" in names for names in variable.users) and _is_consumed(value)
            exempt = variable.key in own_names or variable.identity in self._variables.registries
            if (steps or kinds.is_unsafe(value)) and not exempt:
                names = self._variables.names if handles.is_unsafe(value) else None
                if _is_named(place, names or self._variables.users_names, variable):
                    yield place


def _namespace_of(holder: Any) -> Any:
    return vars(holder) if isinstance(holder, type) else holder


def is_method_cache(variable: Variable) -> bool:
    """Its keys hold the worker's own copy of the instance, so no result is shared."""
    return isinstance(variable.holder, type) and type(variable.get()) is kinds.CACHE


def _results_in(cache: Any) -> list[Any]:
    held = gc.get_referents(cache)
    tables = [each for each in held if type(each) is dict and each is not vars(cache)]
    loose = [each for each in held if kinds.is_unsafe(each) or memory.is_array(each)]
    values = itertools.chain(loose, *(table.values() for table in tables))
    with contextlib.suppress(RuntimeError):  # Another thread has added to it.
        return list(itertools.islice(values, _CACHED_RESULTS))
    return []


def _is_large(value: Any) -> bool:
    if type(value) in VIEWS:
        if len(value) <= walking.LONG or type(value) in (set, tuple):
            return False
        first = list(itertools.islice(value.values() if isinstance(value, dict) else value, 4))
        if any(kinds.acts(type(part)) for part in first):
            return False
        return len(value) > LONGEST or not kinds.is_flat(first)
    usual = type(value).__name__ in ("ndarray", "Tensor") and memory.is_array(value)
    large = usual and value.nbytes > memory.SMALL_BYTES
    return large and not (
        memory.is_meant_to_be_shared(value) or getattr(value, "requires_grad", False)
    )


def _is_inside(place: Place | None, outer: Place) -> bool:
    while place is not None and place is not outer:
        place = place.outer
    return place is outer


def _pass_on(view: View, container: Any) -> bool:
    """Give `container` what the call added to its view. Return whether it did no more than add."""
    added = {key: part for key, part in view._own.items() if _is_vacant(container, key)}
    if view._copy is not None:
        return data.is_equal(view._copy, container)
    if len(added) < len(view._own) or any(walking.unsafe_in(part, "") for part in added.values()):
        return False
    for key, part in added.items():
        container[key] = part
    for part in view._log:
        container.append(part)
    return True


def _is_consumed(value: Any) -> bool:
    return kind_of(type(value)) is Kind.ITERATOR and type(value) is not itertools.count


def _is_named(place: Place, names: Container[str], variable: Variable) -> bool:
    while place.outer is not None:
        if kind_of(type(place.holder)) is Kind.OBJECT and place.key not in names:
            return False
        place = place.outer
    return variable.name.rpartition(".")[2] in names


def _is_vacant(container: Any, key: Any) -> bool:
    return (part := parts.get(container, key)) is None or part is ABSENT
