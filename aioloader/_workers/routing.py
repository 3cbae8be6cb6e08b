"""Routes the random generators that a dataset or function can reach to the sample."""

import itertools
import threading
from collections.abc import Iterable
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any
from weakref import WeakValueDictionary

from aioloader._compat import patching
from aioloader._rng import generators, kept_generators, torch_draws, torchvision_draws
from aioloader._rng.kept_generators import Kept
from aioloader._util.errors import warn
from aioloader._workers import kinds, parts, walking
from aioloader._workers.kinds import FOUNDATION, WELL_KNOWN, Kind, kind_of, package_of
from aioloader._workers.variables import Variable
from aioloader._workers.walking import Place

_lock = threading.RLock()
_stand_ins: "WeakValueDictionary[int, Any]" = WeakValueDictionary()


def generator_in(value: Any) -> Any:
    """The object that a bound method belongs to, or else `value`."""
    return value.__self__ if type(value) in (MethodType, BuiltinMethodType) else value


def is_unrouted(value: Any) -> bool:
    generator = generator_in(value)
    return type(generator) in generators.KINDS and kept_generators.can_stand_in(generator)


def bind_modules(places: Iterable[Place]) -> None:
    """Route the functions that the modules of these objects have imported by name."""
    values = {id(v if type(v) is FunctionType else type(v)): v for v, *_ in places}.values()
    modules = {v.__module__ for v in values if type(v) is FunctionType}
    modules |= {base.__module__ for value in values for base in type(value).__mro__}
    with _lock:
        patching.rebind(modules)
        if torch_draws.is_installed():
            torchvision_draws.adapt(modules)


def route_held(places: list[Place], generators_too: bool = True) -> bool:
    """Route the generators and early-bound random functions at the places of one walk.

    Return whether there were any. Stored checkpoints depend on the salts, which say which stream
    each generator draws from.
    """
    with _lock:
        found = [at for at in _with_class_attributes(places) if _is_random(at.value)]
        salts = _Salts(places[0].path if places else "", found)
        changed = False
        for place in found:
            if (function := patching.replacement_for(place.value)) is not None:
                _swap(place, function)
                changed = True
            elif generators_too and is_unrouted(place.value):
                _swap(place, _as(place.value, salts.stand_in_for(place)))
                changed = True
        for place in places if generators_too and changed else ():
            _route_rest(place, found)
        return changed


def route_function(function: Any) -> None:
    """For a stage that has been sent to another process."""
    bind_modules(places := list(walking.walk(Place(function, "transform"))))
    route_held(places)


def _route_rest(place: Place, found: list[Place]) -> None:
    """A walk looks at the first few of many datasets. If those have generators, so may the rest."""
    if type(place.value) is not list or len(place.value) <= walking.LONG:
        return
    if any(_is_below(at, place) for at in found) and kinds.acts(type(place.value[0])):
        for part in place.value:
            route_held(list(walking.walk(Place(part, "dataset"))))


def _is_below(place: Place | None, outer: Place) -> bool:
    while place is not None and place is not outer:
        place = place.outer
    return place is outer


def _with_class_attributes(places: list[Place]) -> Iterable[Place]:
    seen: set[type] = set()
    for place in places:
        yield place
        if kind_of(kind := type(place.value)) is Kind.OBJECT and kind not in seen:
            seen.add(kind)
            for base in (base for base in kind.__mro__ if package_of(base) not in WELL_KNOWN):
                held = [(k, v) for k, v in vars(base).items() if kind_of(type(v)) is Kind.GENERATOR]
                yield from (Place(v, k, Place(base, "__class__", place)) for k, v in held)


def _is_random(value: Any) -> bool:
    generator = kind_of(type(generator_in(value))) is Kind.GENERATOR
    return generator or (callable(value) and patching.replacement_for(value) is not None)


class _Salts:
    def __init__(self, name: str, places: list[Place]) -> None:
        held = (generator_in(place.value) for place in places)
        self._name, self._taken = name, {each.salt for each in held if isinstance(each, Kept)}
        self._alike: dict[tuple[str, str], str] = {}
        self._made: dict[int, Any] = {}

    def stand_in_for(self, place: Place) -> Any:
        generator = generator_in(place.value)
        assert place.outer is not None
        owner = place.outer.owner
        kind = type(owner.value).__qualname__
        if _is_a_librarys_helper(owner):
            return stand_in_for(generator, f"{kind}/{place.key}")
        if id(generator) not in self._made:
            # Generators that were seeded alike, say for an image and its mask, stay alike.
            alike = kind, repr(generators.dump(generator))
            if alike not in self._alike:
                numbered = (f"{self._name}/{kind}/{n}" for n in itertools.count())
                self._alike[alike] = next(salt for salt in numbered if salt not in self._taken)
                self._taken.add(self._alike[alike])
            self._made[id(generator)] = kept_generators.stand_in(generator, self._alike[alike])
        return self._made[id(generator)]


def _is_a_librarys_helper(place: Place) -> bool:
    package = package_of(kind := type(place.value))
    holders = package_of(type(place.outer.owner.value)) if place.outer else package
    return package in WELL_KNOWN - FOUNDATION and package != holders and not kinds.acts(kind)


def stand_in_for(generator: Any, salt: str) -> Any:
    """The one stand-in of `generator`, however many ways lead to it."""
    with _lock:
        if (routed := _stand_ins.get(id(generator))) is None:
            routed = _stand_ins[id(generator)] = kept_generators.stand_in(generator, salt)
        return routed


def _as(value: Any, stand_in: Any) -> Any:
    return stand_in if generator_in(value) is value else getattr(stand_in, value.__name__)


def routed(value: Any, salt: str) -> Any:
    """What to put in place of a generator or a random function. Anything else stays."""
    if not _is_random(value):
        return value
    function = patching.replacement_for(value)
    if function is not None or not is_unrouted(value):
        return value if function is None else function
    return _as(value, stand_in_for(generator_in(value), salt))


def route_variable(variable: Variable) -> None:
    if (value := variable.get()) is not (new := routed(value, f"{variable.owner}/{variable.key}")):
        variable.set(new)


def route_places(places: Iterable[Place]) -> bool:
    """Route what a variable holds, or a worker has made. Return whether there was anything."""
    changed = False
    for place in (place for place in places if place.holder is not generators.GLOBALS):
        if (
            place.outer is not None
            and _is_random(place.value)
            and not parts.is_frozen(place.holder)
        ):
            on_object = kind_of(type(place.holder)) is Kind.OBJECT
            owner = type(place.holder).__qualname__ if on_object else place.outer.path
            if (new := routed(place.value, f"{owner}/{place.key}")) is not place.value:
                changed |= parts.assign(place.holder, place.key, new)
    return changed


def _swap(place: Place, value: Any) -> None:
    if place.outer is None or _is_generators_method(place.outer):
        return
    if parts.assign(place.holder, place.key, value):
        return
    if place.outer.outer is not None and isinstance(place.holder, tuple):
        holder = _current(place.outer)  # An earlier swap may have replaced this tuple already.
        _swap(place.outer, parts.assemble(holder, {**parts.contents(holder), place.key: value}))
    else:
        warn(
            f"the random generator at {place.path} cannot be routed to the sample, so its draws "
            "are not reproducible. Keep it in an attribute, or draw from aioloader.rng()"
        )


def _is_generators_method(place: Place) -> bool:
    """The method as a whole is replaced, and not the generator inside it."""
    return type(place.value) in (MethodType, BuiltinMethodType)


def _current(place: Place) -> Any:
    holder = place.holder
    if place.outer is not None and place.outer.outer is not None and isinstance(holder, tuple):
        holder = _current(place.outer)
    return parts.get(holder, place.key)


def after_fork() -> None:
    global _lock
    _lock = threading.RLock()
