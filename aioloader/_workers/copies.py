"""A worker's light copy of what a survey found, deepened where observation asks for it."""

import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from aioloader._workers import disposal, memory, parts, private, roles
from aioloader._workers.private import ATOMS, CACHE, CONTAINERS
from aioloader._workers.survey import Survey

_SMALL_CONTAINER = 256
_NOTHING: Any = object()


class Copiers:
    """The workers of a pass share what they can of each large array that they copy."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known: dict[int, tuple[Any, Callable[[], Any]]] = {}

    def copy(self, array: Any) -> Any:
        if not memory.is_large(array):
            return memory.duplicate(array)
        with self._lock:
            if id(array) not in self._known:
                self._known[id(array)] = array, memory.copier(array)
        return self._known[id(array)][1]()


class Copy:
    """Owned by one worker thread, which also disposes of it."""

    def __init__(
        self, survey: Survey, copiers: Copiers | None = None, keep: Collection[int] = ()
    ) -> None:
        """The objects whose ids are in `keep` are used as they are."""
        self._survey, self._copiers, self._keep = survey, copiers or Copiers(), keep
        self._twins: dict[int, Any] = {}
        self._sources: dict[int, Any] = {}
        """The original of each twin."""
        self._deep: set[int] = set()
        self._private: dict[type, list[Any]] = {}
        self._trials: list[tuple[Any, Any, Any, Any]] | None = None

    def of(self, value: Any) -> Any:
        node = self._survey.nodes.get(id(value))
        if node is None or id(value) in self._keep:
            return value
        if id(value) in self._twins:
            return self._twins[id(value)]
        if node.deep:
            return self._duplicate(value)
        if node.duplicate is not None:
            return self._adopt(value, node.duplicate(value))
        if node.later is not None:
            return self._adopt(value, private.lazily(value, functools.partial(self._later, node)))
        if parts.is_frozen(value):
            made = {key: self.of(part) for key, part in node.parts.items()}
            return self._adopt(value, parts.assemble(value, made))
        own = [key for key, part in node.parts.items() if id(part) in self._survey.nodes]
        twin = self._adopt(value, parts.blank(value, node.parts, own))
        for key in own:
            parts.assign(twin, key, self.of(node.parts[key]))
        return self._fit(twin)

    def _later(self, node: Any, part: Any) -> Any:
        if id(part) not in self._sources:
            self._survey.visit_later(part, node.later)
        return self.of(part)

    def _adopt(self, value: Any, twin: Any) -> Any:
        twin = self._twins.setdefault(id(value), twin)
        self._sources[id(twin)] = value
        return twin

    def original_of(self, value: Any) -> Any:
        return self._sources.get(id(value), value)

    def owns(self, value: Any, holder: Any = None, key: Any = None) -> bool:
        if id(value) in self._sources or holder is None:
            return id(value) in self._sources
        source = self._sources.get(id(holder), _NOTHING)
        if source is _NOTHING or memory.is_array(source):
            return True  # this worker made its holder, and so in all likelihood it too
        node = self._survey.nodes.get(id(source))
        if isinstance(source, CONTAINERS) and len(source) > _SMALL_CONTAINER:
            with contextlib.suppress(LookupError, TypeError):
                return (source.get(key) if isinstance(source, dict) else source[key]) is not value  # type: ignore[index]
            return True
        inherited = node.parts if node is not None and node.parts else parts.contents(source)
        return id(value) not in map(id, inherited.values())

    # Private data

    def make_private(self, attributes: Collection[tuple[type, Any]]) -> None:
        """From now on, every twin of such a class has its own data under that attribute."""
        self._private = {}
        for kind, key in attributes:
            self._private.setdefault(kind, []).append(key)
        for twin in list(self._twins.values()):
            self._fit(twin, trying=False)

    def _fit(self, twin: Any, trying: bool = True) -> Any:
        if keys := self._private.get(type(twin)):
            held = parts.parts_of(twin)
            for key in keys:
                if key in held and type(twin) not in parts.CALLABLES:
                    parts.assign(twin, key, self.deep(held[key]))
            if parts.is_plain(type(twin)):
                self._repoint(twin)
        if trying and self._trials is not None:
            self._try(twin, self._trials)
        return twin

    def _repoint(self, twin: Any) -> None:
        """Other names for data that has become private, and views of it, must follow."""
        for key, part in parts.parts_of(twin).items():
            if (mine := self._private_twin(part)) is not None:
                parts.assign(twin, key, mine)
            elif parts.is_plain(type(part)) and roles.can_be_copied(part):
                fields = {k: self._private_twin(v) for k, v in parts.parts_of(part).items()}
                if stale := {k: mine for k, mine in fields.items() if mine is not None}:
                    view = part if self.owns(part, twin, key) else self.deep(part)
                    for name, mine in stale.items():
                        parts.assign(view, name, mine)
                    parts.assign(twin, key, view)

    def _private_twin(self, value: Any) -> Any:
        twin = self._twins.get(id(value))
        return twin if id(twin) in self._deep else None

    def deep(self, value: Any) -> Any:
        """This worker's own `value`, with all the containers and arrays inside it."""
        if type(value) in ATOMS:
            return value
        twin = value if id(value) in self._sources else self._twins.get(id(value), _NOTHING)
        if twin is _NOTHING:
            node = self._survey.nodes.get(id(value))
            held = node is not None and not isinstance(value, tuple | functools.partial)
            twin = self.of(value) if held else self._duplicate(value)
        if id(twin) in self._sources and id(twin) not in self._deep:
            self._deep.add(id(twin))
            if isinstance(twin, CONTAINERS) and not isinstance(twin, private.Lazy):
                private.refill(twin, self.deep)
            elif isinstance(twin, tuple):
                return self._duplicate(twin)
        return twin

    def _duplicate(self, value: Any) -> Any:
        kind = type(value)
        if memory.is_array(value):
            twin = value if memory.is_meant_to_be_shared(value) else self._copiers.copy(value)
        elif isinstance(value, CONTAINERS) and len(value) <= private.LAZY_FROM:
            return self.deep(self._adopt(value, copy.copy(value)))  # it may lead back to itself
        elif isinstance(value, (*CONTAINERS, tuple, np.ndarray)) or private.is_table(value):
            twin = private.lazily(value, self.deep)
        elif private.is_image(value):
            twin = private.detached(value)
        elif kind is CACHE:
            twin = functools.lru_cache(**value.cache_parameters())(self.of(value.__wrapped__))
        elif kind is functools.partial:
            twin = parts.assemble(
                value, {k: self.deep(v) for k, v in parts.parts_of(value).items()}
            )
        elif roles.can_be_copied(value):
            return self._fit(self._adopt(value, parts.blank(value, parts.parts_of(value), [])))
        else:
            twin = value
        if twin is not value:
            self._deep.add(id(twin := self._adopt(value, twin)))
        return twin

    @contextlib.contextmanager
    def keeping_changes(self) -> Iterator[None]:
        """Small shared containers that the block changes become this worker's own."""
        trials: list[tuple[Any, Any, Any, Any]] = []
        self._trials = trials
        try:
            for twin in list(self._twins.values()):
                self._try(twin, trials)
            yield
        finally:
            self._trials = None
        for holder, key, shared, before in trials:
            trial = self._twins.get(id(shared), _NOTHING)
            if trial is not _NOTHING and not parts.same(parts.contents(trial), before):
                continue
            if trial is _NOTHING or parts.parts_of(holder).get(key) is trial:
                parts.assign(holder, key, shared)
        for *_, shared, before in trials:
            trial = self._twins.get(id(shared), _NOTHING)
            if trial is not _NOTHING and parts.same(parts.contents(trial), before):
                del self._sources[id(self._twins.pop(id(shared)))]

    def _try(self, twin: Any, trials: list[tuple[Any, Any, Any, Any]]) -> None:
        if parts.is_frozen(twin) or type(twin) in parts.CALLABLES or isinstance(twin, private.Lazy):
            return
        if isinstance(twin, CONTAINERS) and len(twin) > _SMALL_CONTAINER:
            return
        for key, part in parts.parts_of(twin).items():
            table = type(part) in (*parts.MAPPINGS, list) and len(part) <= _SMALL_CONTAINER
            if table and id(part) not in self._sources:
                parts.assign(twin, key, trial := self._adopt(part, copy.copy(part)))
                trials.append((twin, key, part, parts.contents(trial)))

    def dispose(self) -> None:
        self._sources.clear()
        twins, self._twins = list(self._twins.values()), {}
        disposal.dispose(twins)
