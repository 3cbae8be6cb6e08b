"""Acts on findings: undoes the watched call's writes, and keeps later calls from making them."""

import itertools
from typing import Any, NamedTuple, Protocol

from aioloader._workers import memory, parts
from aioloader._workers.observation.effects import Effect
from aioloader._workers.observation.precautions import Precautions
from aioloader._workers.observation.stored import Stored, Unbound
from aioloader._workers.observation.verdicts import Finding, Hazard, companions
from aioloader._workers.private import CACHE, is_table

_ONE_AT_A_TIME = "so {} runs serially, and only while you wait for a batch"
_UNCOPIED = (Hazard.HELD, Hazard.PREPARED, Hazard.DRAWN)


class Host(Protocol):
    """The worker that made the call."""

    def catch_up(self) -> None:
        """Take the private copies that have been asked for."""

    def take_over(self, holder: Any, key: Any) -> Any:
        """Keep a copy of a variable's present value as its own, and return that."""


class Circumstances(NamedTuple):
    name: str
    may_copy: bool
    may_serialise: bool
    quiet: bool
    """Its calls are serial already, and the user knows."""
    resumes: bool
    """The call is one step of an iterator, whose locals keep what it has reached."""
    late: bool
    """Calls that were not watched have run beside each other."""
    swapped: bool = False
    """The worker's own variables and settings are in place."""


class Remedies:
    def __init__(self, precautions: Precautions, host: Host, given: Circumstances) -> None:
        self._precautions, self._host, self._given = precautions, host, given

    def for_effect(self, effect: Effect) -> None:
        cause = f"{effect.what} ({effect.where}) reaches every thread"
        self._serialise(cause, effect.fix)

    def before_write(self, record: Stored) -> None:
        """A write is about to go to a part like `record`, and which one could not be told."""
        if self._given.may_copy and not self._given.resumes:
            self._precautions.make_private(_way_to(record), restart=False)
            self._host.catch_up()

    def for_stream_in_place(self, finding: Finding) -> None:
        self._precautions.note(finding.where, str(finding))
        self._precautions.warn_once(
            "in place",
            f"{finding}, and the change lasts into later epochs, since without num_workers the "
            f"stream itself is read. {finding.hazard.value[1]}, or pass num_workers=1",
        )

    def for_findings(self, findings: list[Finding], records: list[Stored]) -> None:
        given, swapped = self._given, self._precautions.swapped
        findings = [each for each in findings if _variable(each)[0] not in swapped]
        changed = [each for each in findings if each.record.changes() or not each.record.writes]
        late = given.late and bool(changed)
        if late and given.may_copy and not given.quiet:
            self._precautions.warn_once(
                f"late {given.name}",
                f"{changed[0]}. That was first seen in the middle of a pass, so some earlier "
                f"samples may be wrong. {changed[0].hazard.value[1]}, or pass num_workers=0",
            )
        writes = [each for each in findings if each.hazard not in _UNCOPIED and not each.record.own]
        with self._precautions.undoing:
            copied = self._privatise(writes, records, late) if writes and given.may_copy else []
        for finding in findings:
            ordered = finding.hazard in (*_UNCOPIED, Hazard.HISTORY)
            if ordered or finding not in copied:
                self._serialise(str(finding), finding.hazard.value[1])
            else:
                self._precautions.note(finding.where, f"{finding}, so each worker has its own")

    def _serialise(self, cause: str, fix: str) -> None:
        name = self._given.name
        remedy = ", so calls are serial" if self._given.may_serialise else ""
        self._precautions.note(cause.partition(" (")[2], f"{cause}{remedy}")
        if self._given.may_serialise:
            self._precautions.make_serial(name)
            if fix and not self._given.quiet:
                who = "all loading" if name == "worker_init_fn" else name
                message = f"{cause}, {_ONE_AT_A_TIME.format(who)}. For parallel calls: {fix}"
                self._precautions.warn_once(name, message)

    def _privatise(
        self, findings: list[Finding], records: list[Stored], late: bool
    ) -> list[Finding]:
        """Return the findings that each worker's own copy has settled."""
        extra = [each for each in companions(records) if each not in findings]
        anchored = [each for each in findings + extra if _rules(each) and not self._given.resumes]
        if anchored:
            self._precautions.make_private([r for each in anchored for r in _rules(each)], late)
            self._host.catch_up()
        copied = [each for each in anchored if _has_own(each.record.lineage())]
        loose = [each for each in findings if each not in copied]
        swapped = [e for e in loose + extra * bool(loose) if e not in copied and self._swap(e)]
        settled = copied + swapped
        lost = self._undo(settled, records)
        for finding in findings:
            lasts = finding.hazard is Hazard.LASTING and finding not in settled
            meant = finding.hazard is Hazard.LASTING or bool(finding.record.writes)
            if lasts or (meant and finding.record in lost):
                self._precautions.warn_once(
                    f"lasting {self._given.name}",
                    f"{finding}, and the change lasts into later epochs, where worker processes "
                    f"would have dropped it. {Hazard.LASTING.value[1]}",
                )
        return copied

    def _swap(self, finding: Finding) -> bool:
        lineage = finding.record.lineage()
        (_, key), holder = _variable(finding)
        if not self._given.may_serialise or holder.keyed or key is None:
            return False
        if isinstance(holder.value, Unbound):
            return False
        if self._given.resumes and finding.hazard is Hazard.LASTING:
            return False
        self._precautions.make_private(_attributes(lineage[1:]), restart=False)
        self._host.catch_up()
        mine = self._host.take_over(holder.value, key)
        if len(lineage) > 1 and not _has_own(lineage[1:], mine):
            return False
        self._precautions.swap(holder.value, key)
        return True

    def _undo(self, findings: list[Finding], records: list[Stored]) -> list[Stored]:
        """Return the records whose earlier contents are not known."""
        wanted = {id(each.record): each for each in findings}
        lost = []
        for record in reversed(records):  # a later snapshot may hold an earlier write
            above = [each for each in record.lineage() if id(each) in wanted]
            if record.variables:
                for each in findings:
                    if each.record is record:
                        record.undo(each.key)
            elif above and (record.view or record is above[-1]) and not record.undo():
                lost.append(record)
            elif isinstance(record.value, CACHE) and any(
                record in f.record.lineage() for f in findings
            ):
                record.undo()
        return lost


def _variable(finding: Finding) -> tuple[tuple[int, Any], Stored]:
    """The first step of the way to it, and the root that this is taken from."""
    root, *below = finding.record.lineage()
    return (id(root.value), below[0].key if below else finding.key), root


def _rules(finding: Finding) -> list[tuple[type, Any]]:
    return _way_to(finding.record)


def _way_to(record: Stored) -> list[tuple[type, Any]]:
    """The attributes that lead to it from the worker's own objects, if any do."""
    lineage = record.lineage()
    first = next((number for number, each in enumerate(lineage) if each.own), len(lineage))
    return _attributes(lineage[first:])


def _attributes(lineage: list[Stored]) -> list[tuple[type, Any]]:
    steps = itertools.pairwise(lineage)
    inside = itertools.takewhile(lambda step: not is_table(step[0].value), steps)
    return [(type(above.value), each.key) for above, each in inside if not above.keyed]


def _has_own(lineage: list[Stored], start: Any = None) -> bool:
    """Whether the same way now leads the worker to another object."""
    value = lineage[0].value if start is None else start
    try:
        for above, each in itertools.pairwise(lineage):
            opaque = isinstance(value, CACHE) or memory.is_array(value) or is_table(value)
            if opaque:
                return value is not above.value
            value = value[each.key] if above.keyed else parts.parts_of(value)[each.key]
    except Exception:
        return False
    return value is not lineage[-1].value
