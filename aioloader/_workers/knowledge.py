"""What a function is to its pass, and what its observed calls have shown."""

import sys
from collections import Counter
from typing import Any, NamedTuple

from aioloader._rng import contexts
from aioloader._workers import hazards, history
from aioloader._workers.hazards import Hazard, Judge
from aioloader._workers.precautions import Precautions
from aioloader._workers.variables import Variable, Variables
from aioloader._workers.walking import Place

_OPENCV_DRAWS = frozenset({"randShuffle", "randn", "randu", "kmeans", "grabCut"})
_DEBUGGING = frozenset({"breakpoint", "set_trace"})


class Role(NamedTuple):
    """What a function is to its pass."""

    name: str
    """As messages call it."""
    label: str
    """What the paths to its attributes begin with."""
    parallel: bool
    """Its calls may run side by side, or beside the trainer."""
    compares: bool
    """A change to a variable or to the process makes its calls serial."""
    quiet: bool
    """Its calls are serial anyway."""
    witnesses: bool
    """Any worker may take any sample, so a result must not depend on the worker's history."""
    routes: bool
    """The generators in the variables that it reaches are routed."""
    routes_own: bool
    """So are those that a worker makes on first use."""
    detaches: bool
    """A result that shares data with the dataset is copied."""
    stacked: bool = False
    """Its results go straight into `default_collate`."""
    resumes: bool = False
    """A call goes on with an iterator, and so cannot be made again."""
    in_place: bool = False
    """It works on the user's own objects, and its changes are meant to last."""
    patient: bool = True
    """Other workers may be kept waiting while a slow first call runs."""


class Knowledge:
    """What one function's observed calls have shown in a pass. They take turns to change it."""

    def __init__(self, role: Role, places: list[Place], precautions: Precautions) -> None:
        self.role, self.precautions, self.judge = role, precautions, Judge()
        self.variables: Variables = precautions.variables_of(role.name, Variables)
        if self.variables.lock.acquire(blocking=False):  # Another pass may be in a call.
            try:
                self.variables.add_held(places, is_users=True)
            finally:
                self.variables.lock.release()
        self.own_names = {place.key for place in places if not place.is_captured}
        self.locks = hazards.lock_names(places)
        self.consumes = history.is_consumable(places)
        self.written_files: set[str] = set()
        self.configured: Counter[tuple[int, str]] = Counter()
        """How often each setting of a tokenizer has been changed. Once is only its set-up."""
        self.watched: list[Variable] = []
        """The variables that are looked at around every job."""
        self.aliases = self.detaches = self.lends = False
        """Results share data with the dataset, are copied, and hold parts of its large arrays."""
        self.writes = False
        """Calls change variables."""
        self.changes_again = self.changes_data = self.buffers = False
        """After a worker's first call: it changes anything, more than counts, and a sequence."""
        self.changed_paths = ""
        self.drew_in_setup = False
        """A worker's first call has drawn and stored data, which may then be random."""
        self.on_first_use = self.opencv = False
        self.restarted: set[Any] = set()
        """The attributes that a stream sets anew as it begins."""
        self.follow_names()
        if not precautions.swapped.keys().isdisjoint(self.variables.found):
            self.note_aliases()

    def follow_names(self) -> None:
        names, role = self.variables.names, self.role
        if role.compares and not _DEBUGGING.isdisjoint(self.variables.users_names):
            self.precautions.make_serial(role.name, f"{role.name} has a breakpoint", "")
        if "cv2" in sys.modules and "cv2" in names and not _OPENCV_DRAWS.isdisjoint(names):
            self.opencv = role.routes_own  # OpenCV has a generator for each thread.
            self.precautions.bind_to_threads()

    def note_aliases(self) -> None:
        self.aliases, self.detaches = True, self.role.detaches

    def seed_opencv(self) -> None:
        if (context := contexts.routing()) is not None:
            sys.modules["cv2"].setRNGSeed(context.seed("rng", "opencv") % 2**31)

    def is_contested(self, variable: Variable) -> bool:
        """Whether a function earlier in the pass, which may be running, can reach it too."""
        for variables in self.precautions.variables.values():
            if variables is self.variables or variable.identity in variables.found:
                return variables is not self.variables
        return False


def serialise(known: Knowledge, found: list[Hazard], late: bool) -> None:
    """Make serial the function, and any other that can reach a variable that is swapped."""
    precautions, role = known.precautions, known.role
    for hazard in found:
        precautions.make_serial(role.name, hazard.cause, "" if role.quiet else hazard.fix, late)
        if hazard.carries is not None:
            precautions.note_doubt(hazard.carries)
    for name, variables in precautions.variables.items() if found else ():
        if any(identity in variables.found for identity in precautions.swapped):
            precautions.make_serial(name, found[0].cause, "")


def note_memory(known: Knowledge, paths: str, late: bool) -> None:
    name, cause = known.role.name, f"{paths} carries data from one call into later ones"
    doubt = " That was first seen in mid-pass, so earlier batches may not repeat." * late
    tail = " What it still holds as a pass ends is never delivered." * known.role.resumes
    known.precautions.note_memory(name, paths)
    known.precautions.note(paths, f"{cause}, so one worker makes them in order")
    known.precautions.warn_once(
        "serial",
        f"{cause}, so one worker calls {name}, in order, and a checkpoint cannot restore that "
        f"data.{doubt}{tail} For parallel calls, let a result depend only on its input and draws",
    )
