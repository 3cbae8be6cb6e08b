"""One walk over a dataset and its functions, which finds what workers must not share."""

import copy
import itertools
import threading
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch

from aioloader._compat import patching
from aioloader._compat.libraries import copy_tokenizer
from aioloader._rng import generators
from aioloader._rng.global_draws import Routed
from aioloader._rng.kept_generators import Kept
from aioloader._util.sizes import size_of
from aioloader._workers import handles, memory, parts, roles
from aioloader._workers.private import ATOMS, LAZY_FROM
from aioloader._workers.roles import Role, is_native_tokenizer, package_of, role_of
from aioloader._workers.skimming import skim

_TINY_CONTAINER = 32
_SMALL_CONTAINER = 256
_SMALL_ARRAY_BYTES = 1 << 20
_STREAM_BYTES = 32 << 20
_SAMPLED = 4
_DEEPEST = 64
_CONSUMING = ("__next__", "__anext__", "get_nowait", "recv")


@dataclass(slots=True)
class Node:
    """An object that each worker gets its own of, as it was during the walk."""

    value: Any
    parts: dict[Any, Any] = field(default_factory=dict)
    duplicate: Callable[[Any], Any] | None = None
    """Copies `value` in one step, where no part of it needs a copy of its own."""
    deep: bool = False
    """All the data in it is copied."""
    later: Any = None
    """For a long container, the context in which each part is visited when a worker needs it."""


class Place(NamedTuple):
    holder: Any
    key: Any
    value: Any
    path: str
    owner: str
    """The class of the nearest object that holds it."""
    outer: "Place | None"
    """Where `holder` is."""


class _Context(NamedTuple):
    path: str
    owner: type
    scratch: bool
    """Small containers and arrays here may be per-call state."""
    depth: int = 0
    place: Place | None = None


class Survey:
    def __init__(
        self,
        *,
        shared: Container[int] = (),
        stream: Any = None,
        thorough: bool = False,
        route: Callable[[str, Any], object] | None = None,
    ) -> None:
        """`shared` has ids of objects not to copy. All containers in `stream` are its state.

        `thorough`: helper objects are copied even if nothing says that they will change.
        `route` is given each part that is visited later.
        """
        self.nodes: dict[int, Node] = {}
        self.handles: dict[str, Any] = {}
        self.generators: list[Place] = []
        self.early_bound: list[Place] = []
        self.salts: set[str] = set()
        """Those of the generators that are routed already."""
        self.modules: set[str] = set()
        self.classes: set[type] = set()
        self._shared = shared
        self._stream, self._thorough, self._route = stream, thorough, route
        self._stream_bytes: float = _STREAM_BYTES
        self._lock = threading.Lock()
        self._in_stream = False
        self._seen: dict[int, Any] = {}

    def add(self, name: str, root: Any) -> None:
        self._in_stream = root is self._stream
        self._visit(root, _Context(name, type(root), scratch=False))

    def visit_later(self, part: Any, context: _Context) -> None:
        """Called by any worker, for a part of a long container."""
        with self._lock:
            if id(part) not in self._seen and type(part) not in ATOMS:
                if self._route is not None:
                    self._route("dataset", part)
                self._visit(part, context)

    @property
    def consumable(self) -> bool:
        """Whether reading a copy may use up something that the original reads too."""
        shared = (value for key, value in self._seen.items() if key not in self.nodes)
        return bool(self.handles) or any(
            hasattr(type(value), name) for value in shared for name in _CONSUMING
        )

    def _visit(self, value: Any, context: _Context) -> bool:
        """Return whether workers get their own `value`."""
        kind = type(value)
        if id(value) in self._seen or kind in ATOMS or context.depth > _DEEPEST:
            return id(value) in self.nodes
        self._seen[id(value)] = value
        if handles.is_unsafe(value):
            self.handles[context.path] = value
        elif kind is BuiltinMethodType and handles.is_unsafe(value.__self__):
            self.handles[f"{context.path}.__self__"] = value.__self__
        elif kind in parts.MAPPINGS or kind in parts.SEQUENCES or issubclass(kind, tuple):
            self._visit_container(value, context)
        elif kind in parts.CALLABLES:
            if kind is FunctionType:
                self.modules.add(value.__module__)
            self._visit_parts(value, context._replace(scratch=False), always=False)
        elif duplicate := self._duplicator(value, context):
            self.nodes[id(value)] = Node(value, duplicate=duplicate)
        elif id(value) not in self._shared:
            self._visit_object(value, context)
        return id(value) in self.nodes

    def _duplicator(self, value: Any, context: _Context) -> Callable[[Any], Any] | None:
        kind = type(value)
        if is_native_tokenizer(kind):
            return copy_tokenizer
        if self._in_stream:
            if kind in generators.KINDS and not generators.is_global(value):
                return copy.deepcopy
            order = kind is np.ndarray and value.ndim == 1 and value.dtype.kind in "iuUSO"
            if order or kind in (set, bytearray):  # a stream may shuffle it in place
                return copy.copy
        if context.scratch and kind in (set, bytearray) and len(value) <= _SMALL_ARRAY_BYTES:
            return copy.copy
        if kind in (np.ndarray, torch.Tensor) and memory.is_array(value):
            small = context.scratch and value.nbytes <= _SMALL_ARRAY_BYTES
            wanted = (small or self._fits_stream(value)) and not getattr(value, "requires_grad", 0)
            return memory.duplicate if wanted and not memory.is_meant_to_be_shared(value) else None
        return None

    def _fits_stream(self, data: Any) -> bool:
        """What a running iterator holds cannot be copied when it is seen to change it."""
        fits = self._in_stream and (size := size_of(data)) <= self._stream_bytes
        self._stream_bytes -= size if fits else 0
        return fits

    def _visit_object(self, value: Any, context: _Context) -> None:
        kind = type(value)
        role = role_of(kind, package_of(context.owner))
        if role is Role.SHARED:
            self._note_wrapped(value, context.path)
            return
        always = True
        if role is Role.HELPER and context.depth:
            if roles.has_lock(fields := parts.parts_of(value)):
                return
            has_room = not fields or any(part is None for part in fields.values())
            always = self._thorough or self._in_stream or has_room or roles.changes_itself(kind)
        if kind not in self.classes:
            self._visit_class(kind, context.path)
        scratch = role is Role.TRANSFORM or (role is Role.HELPER and context.scratch)
        self._visit_parts(value, context._replace(owner=kind, scratch=scratch), always)

    def _visit_class(self, kind: type, path: str) -> None:
        self.classes.add(kind)
        for base in kind.__mro__:
            self.modules.add(base.__module__)
            for key, part in list(vars(base).items()) if roles.is_users(base.__module__) else ():
                if type(part) in generators.KINDS or issubclass(type(part), Kept):
                    self._is_random(
                        Place(base, key, part, f"{path}.{key}", kind.__qualname__, None)
                    )

    def _note_wrapped(self, value: Any, path: str) -> None:
        """A reader that stays shared is as unsafe as the handle in it."""
        for key, handle in roles.wrapped_handles(value).items():
            self.handles[f"{path}.{key}"] = handle

    def _visit_container(self, value: Any, context: _Context) -> None:
        mutable = not issubclass(type(value), tuple)
        small = len(value) <= _SMALL_CONTAINER
        own = mutable and (self._in_stream or (context.scratch and small))
        if not self._worth_opening(value, context, small):
            if own:
                deep = self._fits_stream(value)
                self.nodes[id(value)] = Node(value, duplicate=copy.copy, deep=deep)
        elif not self._put_off(value, context):
            self._visit_parts(value, context, own)

    def _put_off(self, container: Any, context: _Context) -> bool:
        if len(container) <= LAZY_FROM or type(container) not in (list, dict) or self._in_stream:
            return False
        found = skim(container.values() if isinstance(container, dict) else container)
        if found is not None:
            for kind in found.classes - self.classes:
                self._visit_class(kind, context.path)
            self.modules |= found.modules
            self.nodes[id(container)] = Node(container, later=context._replace(depth=1, place=None))
        return found is not None

    def _worth_opening(self, container: Any, context: _Context, small: bool) -> bool:
        """Bulk data is judged by its first elements, so a walk costs the same at any size."""
        if len(container) <= _TINY_CONTAINER:
            return True
        values = container.values() if isinstance(container, dict) else container
        first = list(itertools.islice(values, _SMALL_CONTAINER if small else _SAMPLED))
        for number, value in enumerate(first):
            kind = type(value)
            if kind not in ATOMS and (
                kind in parts.CALLABLES
                or kind in generators.KINDS
                or issubclass(kind, Kept)
                or (number < _SAMPLED and roles.holds_handle(value))
                or handles.is_unsafe(value)
                or role_of(kind, package_of(context.owner)) in (Role.DATASET, Role.TRANSFORM)
                or (small and role_of(kind, package_of(context.owner)) is Role.HELPER)
            ):
                return True
        return False

    def _visit_parts(self, value: Any, context: _Context, always: bool) -> None:
        node = Node(value, parts.parts_of(value))
        if always:
            self.nodes[id(value)] = node  # before its parts, which may point back at it
        keyed = isinstance(value, (*parts.MAPPINGS, *parts.SEQUENCES, tuple))
        for key, part in node.parts.items():
            if type(part) in ATOMS:
                continue
            path = f"{context.path}[{key!r}]" if keyed else f"{context.path}.{key}".rstrip(".")
            place = Place(value, key, part, path, context.owner.__qualname__, context.place)
            if self._is_random(place):
                continue
            memo = type(part) in parts.MAPPINGS and not keyed and context.scratch
            scratch = context.scratch and not (memo and roles.is_memo(type(value), key))
            if type(value) is FunctionType and self._is_bystander(part):
                self._note_wrapped(part, path)
                continue
            if self._visit(part, _Context(path, context.owner, scratch, context.depth + 1, place)):
                self.nodes[id(value)] = node

    def _is_bystander(self, value: Any) -> bool:
        """A closure captures whatever is around it; its plain objects are left shared."""
        return id(value) not in self.nodes and role_of(type(value), "") is Role.HELPER

    def _is_random(self, place: Place) -> bool:
        if type(place.value) is Routed:
            return True
        if callable(place.value) and patching.replacement_for(place.value) is not None:
            self.early_bound.append(place)
            return True
        generator = generator_in(place.value)
        if issubclass(type(generator), Kept):
            self.salts.add(generator.salt)
            return True
        if type(generator) not in generators.KINDS or self._in_stream:
            return False
        if not isinstance(generator, torch.Generator) or generator.device.type == "cpu":
            self.generators.append(place)
        return True


def generator_in(value: Any) -> Any:
    """The object that a bound method belongs to, or else `value`."""
    return value.__self__ if type(value) in (MethodType, BuiltinMethodType) else value
