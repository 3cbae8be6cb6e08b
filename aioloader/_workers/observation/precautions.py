"""What observation has taught one loader. It outlasts a pass, and only ever grows."""

import threading
from collections import deque
from typing import Any

from aioloader._util.errors import warn


class Precautions:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.undoing = threading.RLock()
        """Held while shared data has a watched call's writes in it, and must not be copied."""
        self.private: frozenset[tuple[type, Any]] = frozenset()
        """Attributes, by class, whose data each worker has its own of."""
        self.swapped: dict[tuple[int, Any], tuple[Any, Any]] = {}
        """Variables that cannot be copied with the dataset. A worker's own value is put in each
        for the length of its calls, so those are serial."""
        self.serial: frozenset[str] = frozenset()
        """The functions, by name, that run one call at a time while the consumer waits."""
        self.on_demand = False
        """The stream keeps its place in an attribute, so it is not read ahead."""
        self.main_thread_calls = False
        """A worker has made a call that would change the trainer's state on its thread."""
        self.version = 0
        self.restarts = 0
        """Moves when workers' copies may disagree with what they shared, and are made again."""
        self.passes = 0
        self.observations: dict[object, str] = {}
        """For `check`, in the order they were made."""
        self._first_handles: frozenset[str] | None = None
        self._muted = False
        self._warned: set[str] = set()
        self._warnings: deque[str] = deque()

    def begin_pass(self, handles: frozenset[str]) -> frozenset[str]:
        """Return the paths of the handles that were open before the first pass."""
        self.passes += 1
        self._first_handles = handles if self._first_handles is None else self._first_handles
        return self._first_handles

    def make_private(self, rules: list[tuple[type, Any]], restart: bool) -> None:
        with self._lock:
            self.private = self.private.union(rules)
            self.restarts += restart
            self.version += 1

    def swap(self, holder: Any, key: Any) -> None:
        with self._lock:
            self.swapped = {**self.swapped, (id(holder), key): (holder, key)}

    def make_serial(self, name: str) -> None:
        with self._lock:
            self.version += name not in self.serial
            self.serial |= {name}

    def read_on_demand(self) -> None:
        with self._lock:
            self.version += not self.on_demand
            self.on_demand = True

    def note_main_thread_call(self) -> None:
        self.main_thread_calls = True

    def note(self, place: object, observation: str) -> None:
        """The first that is made at a `place` stands for all."""
        with self._lock:
            self.observations = {
                **self.observations,
                place: self.observations.get(place, observation),
            }

    def warn_once(self, topic: str, message: str) -> None:
        """The consumer issues it, where the program's own filters and line apply."""
        with self._lock:
            if topic not in self._warned:
                self._warned.add(topic)
                self._warnings.append(message)

    def mute(self) -> None:
        self._muted = True

    def issue_warnings(self) -> None:
        while self._warnings and not self._muted:
            warn(self._warnings.popleft())
