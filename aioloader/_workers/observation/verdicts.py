"""Says what a watched call's writes would do to other workers, and to later epochs."""

import enum
from collections import deque
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from aioloader._workers import memory, roles
from aioloader._workers.observation import insides
from aioloader._workers.observation.stored import ABSENT, Change, Stored, Where, Write, is_vacant
from aioloader._workers.private import ATOMS, CACHE, is_image, is_table

_FEW_COUNTERS = 8
_MANY_ROWS = 32
_SETTINGS = (int, float, tuple)


class Hazard(enum.Enum):
    """Each says what happens, and what would make it harmless."""

    LASTING = "is changed in place", "Change a copy of it"
    WORKING = "is changed and then read", "Keep it in a local variable, or on the dataset"
    OPENED = "is given an open handle", "Keep the handle on the dataset, and open it on first use"
    HELD = "is an open handle that threads cannot share", "Open it on first use, on the dataset"
    PREPARED = (
        "is changed by one method and then used by another",
        "Make it in the call, or on first use",
    )
    DRAWN = "is drawn at random on first use", "Draw it in __init__"
    PER_WORKER = "is set for each worker", "Keep it on get_worker_info().dataset"
    HISTORY = (
        "carries data from one call into later ones",
        "Fetch other samples by index, or mix them in collate_fn",
    )


class Finding(NamedTuple):
    hazard: Hazard
    record: Stored
    key: Any
    """The attribute or variable of `record`, if it is not all of it."""
    where: Where | None

    @property
    def is_own_history(self) -> bool:
        return self.hazard is Hazard.HISTORY and self.record.own

    def __str__(self) -> str:
        place = f" ({self.where})" if self.where else ""
        return f"{self.record.path(self.key)} {self.hazard.value[0]}{place}"


def judge(records: Iterable[Stored], alone: bool) -> list[Finding]:
    """`alone`: no other call of the same function ran meanwhile."""
    records = [record for record in records if not record.locked]
    found = [_as_a_whole(each) for record in records for each in _hazards(record, alone)]
    return list({(each.hazard, id(each.record), each.key): each for each in found}.values())


def _as_a_whole(finding: Finding) -> Finding:
    """A part cannot be copied alone out of an object that has methods bound to it."""
    shared = [each for each in finding.record.lineage() if not (each.own or each.variables)]
    if finding.hazard in (Hazard.LASTING, Hazard.WORKING) and shared and not shared[0].keyed:
        inside = {id(each.value) for each in shared}
        if insides.binds_methods(shared[0].value, inside):
            return Finding(Hazard.PREPARED, shared[0], None, shared[0].passed or finding.where)
    return finding


def accumulating(records: Iterable[Stored]) -> list[Finding]:
    """Changes to the rows of a stream that is read in place, which each pass makes again."""
    rows = [
        r for r in records if r.element and not r.fresh and any(map(_is_table_of_rows, r.lineage()))
    ]
    return [
        _finding(Hazard.LASTING, _block_of(row), write)
        for row in rows
        for write in row.writes
        if write.ran and write.change is not Change.FILL and row.was_read(write.key, looks=True)
    ]


def _is_table_of_rows(record: Stored) -> bool:
    sized = record.keyed or (memory.is_array(record.value) and record.value.ndim > 1)
    return sized and not isinstance(record.value, CACHE) and len(record.value) > _MANY_ROWS


def companions(records: Iterable[Stored]) -> Iterator[Finding]:
    """Flags and lists of keys, which are harmless alone, must go where what they describe goes."""
    for record in records:
        if record.own or record.locked or record.view:
            continue
        for write in record.writes:
            changes = record.changes()
            values = [changes.get(write.key)] if record.variables else changes.values()
            plain = all(type(value) in ATOMS or value is ABSENT for value in values)
            if (
                plain
                and write.change is not Change.COUNT
                and record.was_read(write.key, looks=True)
            ):
                yield _finding(Hazard.WORKING, record, write)


def _hazards(record: Stored, alone: bool) -> Iterator[Finding]:
    yield from _history(record)
    if record.own:
        return
    if record.is_handle and (record.passed or record.seeks):
        holder, key = _keeper(record)
        if holder is record:
            yield Finding(Hazard.HELD, record, None, record.passed)
        elif not (holder.own or holder.locked):
            yield Finding(Hazard.OPENED, holder, key, record.passed)
        return
    if isinstance(record.value, CACHE):
        if record.reads and holds_handles(record):
            yield Finding(Hazard.OPENED, record, None, record.passed)
        return
    if record.asked and record.prepared and not record.writes:
        yield Finding(Hazard.PREPARED, record, None, record.prepared)
    changes = record.changes() if record.writes or record.passed else {}
    where = next((write.where for write in record.writes), record.passed)
    for key, value in changes.items() if record.writes else ():
        if record.was_read(key) and roles.holds_handle(value, depth=3):
            yield Finding(Hazard.OPENED, record, None if record.keyed else key, where)
    data = _block_of(record)
    hazard = Hazard.LASTING if record.element else Hazard.WORKING
    for write in record.writes:
        if _is_harmful(write, record, data, changes):
            yield _finding(hazard, data, write)
    if changes and not record.writes and (alone or record.element) and _is_data(record.value):
        yield Finding(hazard, data, None, where)


def holds_handles(cache: Stored) -> bool:
    results = (part for _, part in cache.members() if type(part) not in (type, FunctionType))
    return any(roles.holds_handle(part) for part, _ in zip(results, range(64), strict=False))


def _is_harmful(write: Write, record: Stored, data: Stored, changes: dict[Any, Any]) -> bool:
    change, kinds = write.change, {each.change for each in record.writes}
    if change is Change.ADVANCE:
        return False
    if change in (Change.REMOVE, Change.CLEAR):
        # Taking work from a shared list is atomic. Evicting what another is about to read is not.
        refilled = bool(kinds & {Change.ADD, Change.FILL, Change.SET})
        later = record.writes[record.writes.index(write) + 1 :]
        lent = write.ran and any(w.ran and w.change in (Change.ADD, Change.FILL) for w in later)
        return record.element or (refilled and record.was_read(None, looks=lent))
    if change is Change.ADD:
        return record.element and record.was_read(None, looks=True)
    if change is Change.FILL and changes and any(map(_is_edited_row, record.lineage())):
        return True
    if not (record.was_read(write.key) or data.was_read(None if data is not record else write.key)):
        return False
    if change is Change.COUNT:
        few = not record.keyed or len(record.value) <= _FEW_COUNTERS
        settings = few and not (record.element or memory.is_array(record.value))
        return not (settings or (record.began_at_zero() and not (record.element and record.passed)))
    if change is Change.FILL:
        tags = (w for w in record.writes if w.change is Change.SET and w.key in record.looks)
        replaced = (not is_vacant(record.before(key)) for key in changes if key is not None)
        return any(replaced) or (record.variables and any(tags))  # a tag says which one it holds
    # A library's own state is judged by what changed, since much of it is set to what it was.
    foreign = roles.role_of(type(record.value), "") is roles.Role.SHARED and not _is_data(
        data.value
    )
    return record.variables or not foreign or write.key is None or write.key in changes


def _is_edited_row(record: Stored) -> bool:
    """One of many objects, whose method was called for its effect: what that adds is no memo."""
    foreign = not roles.is_users(type(record.value).__module__)
    return (
        record.told and foreign and not record.keyed and bool(record.parent and record.parent.keyed)
    )


def keeps_data(record: Stored) -> bool:
    """Only the next call shows whether that was set up once, or is carried from call to call."""
    return not record.keyed and any(map(_is_data, record.changes().values()))


def _history(record: Stored) -> Iterator[Finding]:
    """What makes a sample depend on which samples its worker had before."""
    value, kinds = record.value, {write.change for write in record.writes}
    if record.fresh or record.element:
        return
    counters = {write.key for write in record.writes if write.change is Change.COUNT and write.ran}
    for write in record.writes:
        if write.guards & counters and write.key not in counters:  # as in multi-scale training
            history = write.key in record.reads and type(record.before(write.key)) in _SETTINGS
        elif write.change is Change.ADD and isinstance(value, list | deque):
            kept = bool(value or not write.ran) and Change.CLEAR not in kinds
            history = kept and record.was_read(None)
        elif write.change in (Change.SET, Change.FILL) and write.follows_read and not record.keyed:
            history = _is_data(record.changes().get(write.key))
        else:
            history = write.change is Change.ADVANCE
        if history:
            yield _finding(Hazard.HISTORY, record, write)
            return


def _finding(hazard: Hazard, record: Stored, write: Write) -> Finding:
    whole = not record.variables and _is_data(record.value)
    return Finding(hazard, record, None if whole else write.key, write.where)


def _keeper(record: Stored) -> tuple[Stored, Any]:
    """What was there before the call, and now holds `record`."""
    key = None
    while record.parent is not None and (record.fresh or isinstance(record.parent.value, CACHE)):
        record, key = record.parent, record.key
    return record, None if record.keyed else key


def _block_of(record: Stored) -> Stored:
    while record.view and record.parent is not None:
        record = record.parent
    return record


def _is_data(value: Any) -> bool:
    containers = dict, list, tuple, deque, set, bytearray, np.ndarray
    return (
        isinstance(value, containers)
        or memory.is_array(value)
        or is_image(value)
        or is_table(value)
    )
