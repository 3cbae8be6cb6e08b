"""Watches `worker_init_fn`, whose changes to the process are meant for one worker alone."""

import os
from collections.abc import Callable
from typing import Any

from aioloader._workers import roles
from aioloader._workers.observation.draws import Draws
from aioloader._workers.observation.precautions import Precautions
from aioloader._workers.observation.remedies import Circumstances, Remedies
from aioloader._workers.observation.stored import Change
from aioloader._workers.observation.tracing import Trace
from aioloader._workers.observation.verdicts import Finding, Hazard
from aioloader._workers.observation.watch import Caller

_GIVEN = Circumstances("worker_init_fn", True, True, quiet=False, resumes=False, late=False)


def watch(caller: Caller, precautions: Precautions, init: Callable[[int], Any], id: int) -> None:
    def on_danger(process_wide: bool) -> None:
        if process_wide:
            caller.settings.enter()

    trace = Trace(caller, Draws(active=False), on_danger, lambda record: None)
    trace.reach.add_root(init, "worker_init_fn")
    swaps = bool(precautions.swapped)
    try:
        if swaps:
            caller.swap_in()
        trace.run(init, id)
    finally:
        caller.swap_out()
    caller.settings.spread()
    remedies = Remedies(precautions, caller, _GIVEN)
    for effect in trace.evaluator.effects.found if caller.settings.own else ():
        remedies.for_effect(effect)
    records = list(trace.reach.records.values())
    findings = [
        Finding(Hazard.PER_WORKER, record, write.key, write.where)
        for record in records
        for write in record.writes
        if record.variables and not record.own and write.change is not Change.COUNT
        if _is_personal(record.changes().get(write.key))
    ]
    if findings:
        remedies.for_findings(findings, records)
    trace.close()


def _is_personal(value: Any) -> bool:
    """A model or client that each worker loads is as good as the next worker's."""
    return (
        isinstance(value, int | str | os.PathLike) and type(value) is not bool
    ) or roles.holds_handle(value)
