"""What a loader has learnt about its dataset and functions. It outlasts a pass."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

from aioloader._util.errors import warn

EVERYTHING = "all loading"
"""Stands for all of a loader's functions, in place of the name of one."""

_CLEAN_READS = 1024
_CHEAP_READ_SECONDS = 2e-3
"""Large arrays lose their guards after so many reads without a write, if the work for
each takes less than this. A guard costs up to 60 µs a read."""


class Precautions:
    """Any thread may call its methods. What is gone through without a lock is replaced whole."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.version = 0
        """Moves whenever `serial`, `remembering` or `on_demand` changes."""
        self.passes = 0
        self.serial: frozenset[str] = frozenset()
        """Names of the functions that run one call at a time, while the consumer waits."""
        self.remembering: dict[str, str] = {}
        """For each function whose results depend on its earlier calls, the attribute at fault."""
        self.doubtful: str | None = None
        """A variable that calls change, and that may carry data from one into the next."""
        self.sets_up = self.keeps_changing = False
        """Whether a function changes its own state in a worker's first call, and in later ones."""
        self.swapped: dict[Hashable, Any] = {}
        """The variables in which a worker's own value is put for the length of its calls."""
        self.variables: dict[str, Any] = {}
        """By the name of the function, the variables that its code can reach."""
        self.added_to: dict[int, tuple[Any, Any]] = {}
        """By id, each memo, log and counter that workers have added to, after its use."""
        self.on_demand = False
        """The stream keeps its place in an attribute, so it is not read ahead."""
        self.thread_bound = False
        """A worker uses something that belongs to its thread, so its calls must stay there."""
        self.trusts_arrays: bool | None = None
        """Whether large arrays are read without a stand-in. `None` until that is decided."""
        self._clean_reads, self._clean_seconds = 0, 0.0
        self.observations: dict[object, str] = {}
        """What `check` reports, in the order in which it was seen."""
        self._first_handles: frozenset[str] | None = None
        self._recordings: dict[int, Any] = {}
        self._muted = False
        self._warned: set[str] = set()
        self._warnings: deque[str] = deque()

    def begin_pass(self, handles: frozenset[str]) -> frozenset[str]:
        """Return the paths of the handles that were open before the first pass."""
        self.passes += 1
        self._first_handles = handles if self._first_handles is None else self._first_handles
        return self._first_handles

    def is_serial(self, name: str) -> bool:
        return bool(self.serial) and (name in self.serial or EVERYTHING in self.serial)

    def make_serial(self, name: str, cause: str, fix: str, late: bool = False) -> None:
        """Without a `fix` there is no warning. `late`: calls have already run side by side."""
        with self._lock:
            self.version += name not in self.serial
            self.serial |= {name}
        self.note(cause, f"{cause}, so calls are serial")
        if fix:
            who = f"so {name} runs serially, and only while you wait for a batch"
            doubt = ". That was first seen in mid-pass, so earlier samples may be wrong" * late
            self.warn_once("serial", f"{cause}, {who}{doubt}. For parallel calls: {fix}")

    def note_memory(self, name: str, path: str) -> None:
        with self._lock:
            self.version += name not in self.remembering
            self.remembering = {name: path} | self.remembering

    def note_doubt(self, path: str) -> None:
        self.doubtful = self.doubtful or path

    def note_change(self, first_call: bool) -> None:
        if first_call:
            self.sets_up = True
        else:
            self.keeps_changing = True

    def swap(self, name: Hashable, variable: Any) -> None:
        with self._lock:
            self.swapped = {**self.swapped, name: variable}

    def variables_of(self, name: str, make: Callable[[], Any]) -> Any:
        with self._lock:
            if name not in self.variables:
                self.variables = {**self.variables, name: make()}
            return self.variables[name]

    def forget_variables(self) -> None:
        """They may lead back to the loader, which must be free to go."""
        self.variables = {}

    def note_addition(self, container: Any, use: Any) -> None:
        self.added_to[id(container)] = use, container

    def read_on_demand(self) -> None:
        with self._lock:
            self.version += not self.on_demand
            self.on_demand = True

    def bind_to_threads(self) -> None:
        self.thread_bound = True

    def note_clean_reads(self, reads: int, seconds: float) -> None:
        """A job of so many `seconds` has read through stand-ins, and has written nothing."""
        with self._lock:
            self._clean_reads += reads
            self._clean_seconds += seconds
            cheap = self._clean_seconds < self._clean_reads * _CHEAP_READ_SECONDS
            if cheap and self._clean_reads > _CLEAN_READS:
                self.trust_arrays(True)

    def trust_arrays(self, trusted: bool) -> None:
        """Once refused, trust is never given again."""
        with self._lock:
            self.trusts_arrays = trusted and self.trusts_arrays is not False

    def recording_of(self, iterator: Any, make: Callable[[Any, "Precautions"], Any]) -> Any:
        with self._lock:
            if id(iterator) not in self._recordings:
                self._recordings[id(iterator)] = make(iterator, self)
            return self._recordings[id(iterator)]

    def note(self, place: object, observation: str) -> None:
        """The first observation that is made at a `place` stands for all."""
        with self._lock:
            if place not in self.observations:
                self.observations = {**self.observations, place: observation}

    def warn_once(self, topic: str, message: str) -> None:
        """The consumer issues it, where the program's own filters and line apply."""
        with self._lock:
            if topic not in self._warned:
                self._warned.add(topic)
                self._warnings.append(message)

    def warn_if_inexact(self) -> None:
        """For a checkpoint in mid-pass, which cannot hold what the user's code remembers."""
        if path := next(iter(self.remembering.values()), self.doubtful):
            warn(
                f"this state will not resume exactly, since it does not hold {path}, which may "
                "carry data from one call into later ones. Let a result depend only on its input "
                "and draws, or use Shuffle, Pack or a generator stage, which checkpoints cover"
            )

    def mute(self) -> None:
        self._muted = True

    def issue_warnings(self) -> None:
        while self._warnings and not self._muted:
            warn(self._warnings.popleft())
