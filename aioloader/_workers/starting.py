"""Observes `worker_init_fn`, whose changes to the process are meant for one worker alone."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from aioloader._workers import hazards, process, walking
from aioloader._workers.inspection import Finding, Inspection
from aioloader._workers.observation import belongs_to_thread
from aioloader._workers.own_changes import OwnChanges
from aioloader._workers.precautions import EVERYTHING
from aioloader._workers.variables import Variables
from aioloader._workers.walking import Place

if TYPE_CHECKING:
    from aioloader._workers.state import WorkerState

_FIX = "Keep it on get_worker_info().dataset, of which each worker has its own copy"


def observe_init(state: "WorkerState", init: Callable[[int], Any], worker: int) -> bool:
    """Call `init`, in turn with other workers. Return whether it changed the worker's dataset."""
    isolation, precautions = state.isolation, state.isolation.precautions
    variables = Variables()
    variables.add_held(walking.walk(Place(isolation.options.worker_init_fn, "")), is_users=True)
    own = OwnChanges(Place(state.dataset, "dataset"), state.copy, marks_numbers=False)
    waiting = isolation.consumer_waiting()
    inspection = Inspection(variables, isolation.policy, own.before, False, False, lambda _: False)
    with state.globals.swapped_in():
        known = [v for v in variables.found.values() if v.compared and waiting is not None]
        inspection.begin(
            [(v.holder, v.key) for v in known if v.identity not in precautions.swapped]
        )
        try:
            inspection.run(init, (worker,))
        finally:
            waited = waiting is not None and waiting == isolation.consumer_waiting()
            findings = inspection.end(compares=waited)
        settings = state.globals.settings.changes() if waited else {}
        if not (waited or precautions.serial):
            state.globals.settings.keep_only_filters()
    state.globals.settings.scope_filters()
    own.end()
    if any(map(belongs_to_thread, (*own.places, *inspection.places))):
        precautions.bind_to_threads()
    personal = _personal(inspection, findings, worker, precautions.swapped)
    for finding in sorted(personal, key=lambda f: not walking.unsafe_in(f.change.after, ""))[:1]:
        precautions.make_serial(EVERYTHING, f"{finding.path} is set for each worker", _FIX)
    state.globals.take_over(personal)
    calls = inspection.hook.process_calls.found if settings else {}
    for cause, fix in (calls | settings).items():
        if not process.is_about_filters(cause):
            precautions.make_serial(EVERYTHING, cause, fix)
    return bool(own.found)


def _personal(
    inspection: Inspection, findings: list[Finding], worker: int, swapped: Any
) -> list[Finding]:
    counts = {name for name, mark in inspection.marks.items() if not mark.overwritten}
    reset = [
        Finding.of_variable(variable, value, value)
        for variable, value in inspection.overwritten_alike()
    ]
    return [
        finding
        for finding in (*findings, *reset)
        if finding.variable.identity not in swapped
        and (id(finding.change.place.value), finding.change.key) not in counts
        and hazards.is_personal(finding, worker)
    ]
