"""Routes the random generators that a call is seen to reach, before it draws from them."""

import sys
import threading
from types import CodeType, FrameType, ModuleType
from typing import Any
from weakref import WeakValueDictionary

from aioloader._compat import patching
from aioloader._rng import generators, kept_generators
from aioloader._rng.contexts import routing
from aioloader._workers import memory, parts
from aioloader._workers.observation.reach import Reach
from aioloader._workers.observation.stored import Stored
from aioloader._workers.private import ATOMS
from aioloader._workers.survey import generator_in

_OPENCV = frozenset({"randShuffle", "randn", "randu", "kmeans", "grabCut"})
_KNOWN = sys.stdlib_module_names | {"PIL", "aioloader", "numpy", "torch"}

_stand_ins: "WeakValueDictionary[int, Any]" = WeakValueDictionary()
_lock = threading.Lock()


class Draws:
    """One for each observed function. A stream's draws are its own, so there it is not `active`."""

    def __init__(self, active: bool) -> None:
        self._active = active
        self.opencv = False
        """OpenCV has a generator for each thread, so it is seeded for each call."""
        self._seeds_opencv = self.on_first_use = False
        """Each worker seeds itself or makes a generator, so each one's first call is watched."""

    def route(self, frame: FrameType, receiver: Any, reach: Reach) -> None:
        """For a frame that is about to begin."""
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if not self._active or module.partition(".")[0] in _KNOWN:
            return
        self._seeds_opencv = self._seeds_opencv or "setRNGSeed" in code.co_names
        if self.note_code(code) and not self._seeds_opencv:
            self.seed_opencv()
        self._route_variables(frame.f_globals, module, code.co_names, depth=2)
        if receiver is None:
            return
        record = reach.records.get(id(receiver))
        fields = parts.parts_of(receiver) if parts.is_plain(type(receiver)) else {}
        for name in code.co_names:
            if name in fields and _is_generator(fields[name]):
                lasts = (
                    record is not None and not record.own and record.before(name) is fields[name]
                )
                if lasts or generators.is_global(generator_in(fields[name])):
                    _swap(receiver, name, fields[name], type(receiver).__qualname__)
            for base in type(receiver).__mro__ if name not in fields else ():
                if name in vars(base):
                    _swap(base, name, vars(base)[name], base.__qualname__)

    def _route_variables(self, found: dict[str, Any], module: str, names: Any, depth: int) -> None:
        for name in found.keys() & names:
            value = found[name]
            if not issubclass(type(value), ModuleType):
                _swap(found, name, value, module)
            elif depth and value.__name__.partition(".")[0] not in _KNOWN:
                self._route_variables(vars(value), value.__name__, names, depth - 1)

    def route_part(self, holder: Stored, key: Any, value: Any) -> bool:
        """For what a line is about to use. Return whether it has been replaced."""
        if not self._active or holder.own or holder.fresh or holder.gained(key, value):
            return False
        return _swap(holder.value, key, value, holder.path())

    def note_code(self, code: CodeType) -> bool:
        news = not self.opencv and "cv2" in sys.modules and not _OPENCV.isdisjoint(code.co_names)
        self.opencv = self.opencv or (news and self._active)
        return news

    def seed_opencv(self) -> None:
        if (context := routing()) is not None:
            sys.modules["cv2"].setRNGSeed(context.seed("rng", "opencv") % 2**31)

    def mark(self) -> Any:
        context = routing()
        return context and (dict(context.made or {}), context.seeded)

    def end_setup(self, mark: Any, holders: list[Stored]) -> list[tuple[Stored, Any]]:
        """Which sample meets a worker's set-up is chance, so its seeds must not reach that one.

        Return the places that now hold data which was drawn from that sample's generators.
        """
        if not self._active or (context := routing()) is None:
            return []
        drew, drawn = context.seeded is mark[1] and (context.made or {}) != mark[0], []
        if context.seeded is not mark[1]:
            context.go_back(*mark)
            self.on_first_use = True
        for holder in holders:
            owner = holder.path() if holder.variables else type(holder.value).__qualname__
            for key, value in holder.changes().items():
                self.on_first_use |= _swap(holder.value, key, value, owner)
                drawn += [(holder, key)] * (memory.is_array(value) or _is_list_of_atoms(value))
        return drawn if drew and not self.on_first_use else []


def _is_list_of_atoms(value: Any) -> bool:
    return type(value) is list and bool(value) and type(value[0]) in ATOMS


def _is_generator(value: Any) -> bool:
    return type(generator_in(value)) in generators.KINDS


def _swap(holder: Any, key: Any, value: Any, owner: str) -> bool:
    if (routed := patching.replacement_for(value)) is not None:
        return parts.assign(holder, key, routed)
    generator = generator_in(value)
    if not _is_generator(value) or not kept_generators.can_stand_in(generator):
        return False
    with _lock:
        if (routed := _stand_ins.get(id(generator))) is None:
            routed = _stand_ins[id(generator)] = kept_generators.stand_in(
                generator, f"{owner}/{key}"
            )
    return parts.assign(
        holder, key, routed if generator is value else getattr(routed, value.__name__)
    )
