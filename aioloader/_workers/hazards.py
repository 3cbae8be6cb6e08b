"""Judges what calls do to variables: harmless to other workers, or a cause for serial calls."""

import os
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

from aioloader._workers import kinds, memos, walking
from aioloader._workers.counters import Mark
from aioloader._workers.data import is_equal
from aioloader._workers.inspection import Finding, Inspection
from aioloader._workers.kinds import Kind, kind_of
from aioloader._workers.parts import ABSENT, parts_of
from aioloader._workers.snapshots import WHOLE
from aioloader._workers.variables import Variable

KEEP_IT = "Keep it in an attribute of the dataset, of which each worker has its own copy"
_OPEN_IT = "Open it on first use, and keep it in an attribute of the dataset"


class Hazard(NamedTuple):
    cause: str
    fix: str
    carries: str | None = None
    """The path of a variable that may carry data from one call into later ones."""


class Judge:
    """Keeps what one function's calls have done to variables in a pass."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        """All but the counts and logs, in order, so that they can be undone."""
        self.numbers: dict[tuple[int, Any], tuple[Any, Any]] = {}
        """The holder and key of each number that has grown, and so may be a counter."""
        self._flipped: set[tuple[int, Any]] = set()

    def judge(
        self, inspection: Inspection, findings: list[Finding], result: Any, locks: Container[str]
    ) -> list[Hazard]:
        """`locks` are the names under which the code can reach a lock."""
        hazards = []
        for finding in findings:
            if not _is_locked(finding, locks):
                holder, key = finding.change.place.value, finding.change.key
                hazard = self._judge(finding, inspection.marks.get((id(holder), key)), result)
                hazards += [hazard] if hazard else []
        return hazards

    def _judge(self, finding: Finding, mark: Mark | None, result: Any) -> Hazard | None:
        change, path = finding.change, finding.path
        holder, added = change.place.value, change.added
        name = id(holder), change.key
        changed = Hazard(f"{path} is changed and then read", KEEP_IT, path)
        if change.key is not WHOLE and change.is_of_number and memos.counts_by_type(holder):
            return None
        if mark is not None and not (mark.overwritten or mark.derived or mark.is_in(result)):
            return None
        is_log = added is not None and isinstance(holder, list) and len(holder) > len(change.before)
        self.findings += [] if is_log and not _unsafe_among(added or ()) else [finding]
        if added is not None:
            if _unsafe_among(added):
                return Hazard(
                    f"{path if finding.rebinds else change.place.path} is given an open handle",
                    _OPEN_IT,
                )
            if finding.rebinds and _is_tag(change.after) and change.before is None:
                return changed
        elif change.key is WHOLE:
            return Hazard(f"{path} is changed in place", KEEP_IT, path)
        elif type(change.after) is bool and name not in self._flipped:
            self._flipped.add(name)
            return None
        elif mark is not None or not change.is_of_number or not 0 <= change.before < change.after:
            return changed
        if change.key is not WHOLE and change.is_of_number:
            self.numbers[name] = holder, change.key
        return None

    def judge_late(self, findings: list[Finding], locks: Container[str]) -> list[Hazard]:
        """Other workers have run meanwhile, so numbers and flags say nothing."""
        doubtful = [
            finding
            for finding in findings
            if not (
                finding.change.key is not WHOLE and isinstance(finding.change.after, int | float)
            )
            and not _is_locked(finding, locks)
        ]
        return [hazard for each in doubtful if (hazard := self._judge(each, None, None))]

    def audit(self, bindings: list[tuple[Variable, Any]], waited: bool) -> Hazard | None:
        """`bindings` are from the start of a job. `waited`: the consumer has, for all of it."""
        for variable, before in bindings:
            now = variable.get()
            if now is not before and before is not None and before is not ABSENT:
                written = any(finding.variable is variable for finding in self.findings)
                if (waited or written) and now is not None and not is_equal(before, now):
                    path = variable.name
                    return Hazard(f"{path} is changed and then read", KEEP_IT, path)
        return None


def is_guarded(variable: Variable, locks: Container[str]) -> bool:
    """Code that uses a variable beside a lock was written for threads."""
    return any(name in locks for names in variable.users for name in names)


def _is_locked(finding: Finding, locks: Container[str]) -> bool:
    owner = finding.change.place.owner.value
    has_lock = kind_of(type(owner)) is Kind.OBJECT and kinds.has_lock(parts_of(owner))
    return has_lock or is_guarded(finding.variable, locks)


def _unsafe_among(values: Iterable[Any]) -> bool:
    return any(walking.unsafe_in(value, "") for value in list(values)[: walking.LONG])


def _is_tag(value: Any) -> bool:
    """Whether it may say which of many things is loaded, and so will change again."""
    return isinstance(value, int | str | os.PathLike) and type(value) is not bool


def is_personal(finding: Finding, worker: int) -> bool:
    """Whether `worker_init_fn` meant a change for its worker alone.

    A model or client that each worker loads is as good as the next worker's.
    """
    change = finding.change
    if change.key is WHOLE:
        return change.added is None
    if not finding.rebinds and type(change.key) is int and change.key == worker:
        return False
    if memos.counts_by_type(change.place.value) or walking.unsafe_in(change.after, ""):
        return not memos.counts_by_type(change.place.value)
    data = kind_of(type(change.after)) in (Kind.GENERATOR, Kind.CONTAINER, Kind.ARRAY, Kind.TUPLE)
    return data or _is_tag(change.after) or isinstance(change.after, float)


def lock_names(places: Iterable[walking.Place]) -> set[str]:
    return {
        str(place.key).rpartition(".")[2]
        for place in places
        if isinstance(place.value, kinds.LOCKS) or _is_a_librarys_lock(type(place.value))
    }


def _is_a_librarys_lock(kind: type) -> bool:
    return kind_of(kind) is Kind.SHARED and hasattr(kind, "acquire") and hasattr(kind, "release")
