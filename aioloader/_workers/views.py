"""A worker's own view of a list, dict or set that is too long to copy, or that may be a memo.

Reading an item lends the worker a copy of it, and what the worker stores stays in the view. For
anything else the view makes the worker a real container, and passes the call on to that.
"""

import collections
import copy
import operator
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from aioloader._workers import data, walking
from aioloader._workers.kinds import ATOMS, Kind, StandIn, is_unsafe, kind_of
from aioloader._workers.memos import Entry, Memos
from aioloader._workers.parts import ABSENT

_DATA = (
    Kind.CONTAINER,
    Kind.TUPLE,
    Kind.OBJECT,
    Kind.ARRAY,
    Kind.IMAGE,
    Kind.TABLE,
    Kind.REFERENCE,
)


class Owner(Protocol):
    """The worker's copy, as its stand-ins use it."""

    memos: Memos | None
    """`None` where nothing goes back to the originals."""
    horizon: int
    """The entries of a memo that were published up to this count are seen."""

    def lend(self, value: Any) -> Any: ...

    def original_of(self, value: Any) -> Any: ...

    def copy_whole(self, container: Any) -> Any: ...

    def replace(self, stand_in: Any, real: Any) -> None: ...

    def settle_later(self, settle: Callable[[], None]) -> None: ...

    def note_stored(self, view: "View") -> None: ...


class View(StandIn):
    """Its attributes begin with an underscore, so that none hides a method of the container."""

    __slots__ = (
        *("_copy", "_counts", "_log", "_new", "_own", "_owner"),
        *("_scans", "_source", "_stamps", "_target", "_used"),
    )

    def __init__(self, source: Any, owner: Owner) -> None:
        self._source = source if owner.memos is None else owner.memos.start_of(source)
        self._target = None if self._source is source else source
        """The log that the worker's entries also go to, for as long as it never reads them."""
        self._owner = owner
        self._stamps = owner.memos.stamps_of(source) if owner.memos is not None else {}
        self._copy: Any = None
        """The real container, once there is one."""
        self._own: dict[Any, Any] = {}
        """What the worker has stored, by key."""
        self._new: dict[Any, Any] = {}
        """Copies of what this job has stored in empty places, taken as they were stored."""
        self._log: list[Any] = []
        """What the worker has appended."""
        self._scans = 0
        self._used = False
        """Whether it has counted or gone through the items, and so may depend on all of them."""
        self._counts = False
        """Whether it has taken a missing entry for zero."""

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._source)

    def _real(self) -> Any:
        if self._copy is None:
            self._copy = real = self._owner.copy_whole(self._source)
            for key, part in self._own.items():
                real[key] = part
            for part in self._log:
                real.append(part)
            if self._target is not None and self._owner.memos is not None:
                self._owner.memos.retract(self._target, self._log)
            self._owner.replace(self, real)
        return self._copy

    def _is_changed(self) -> bool:
        """Whether later calls may find it otherwise than a memo or a log would be."""
        stored = len(self._own) > (0 if self._used else len(self._new))
        return self._copy is not None or (stored and not self._counts)

    def _find(self, key: Any, part: Any, vacant: Any) -> Any:
        """Given the source's `part` for `key`, return the worker's."""
        if self._own and key in self._own:
            return self._own[key]
        if self._stamps and self._stamps.get(key, 0) > self._owner.horizon:
            return vacant
        return part if type(part) in ATOMS or part is ABSENT else self._owner.lend(part)

    def _store(self, key: Any, part: Any, vacant: bool) -> None:
        vacant = vacant or self._stamps.get(key, 0) > self._owner.horizon
        self._new.pop(key, None)
        if vacant and key not in self._own and self._owner.memos is not None and _is_data(part):
            self._new[key] = data.detached(part)
        self._own[key] = part
        self._owner.note_stored(self)

    def _entries(self) -> list[Entry] | None:
        """What this job has added, or `None` unless the worker has used it just as a memo."""
        if self._counts:
            return []
        if self._is_changed() or not all(
            data.is_equal(v, self._own[k]) for k, v in self._new.items()
        ):
            return None
        return [(self._source, key, part) for key, part in self._new.items()]

    def _end_job(self, published: bool) -> None:
        if published and not self._counts:
            self._own.clear()
        self._new.clear()

    def _scan(self) -> Any:
        """Return the real container, unless this is the first time that the items are gone through.

        Code that goes through them all in each call would otherwise be lent them all each time.
        """
        self._scans, self._used = self._scans + 1, True
        return self._real() if self._scans > 1 or self._log or self._copy is not None else None

    def __getattr__(self, name: str) -> Any:
        getattr(type(self._source), name)  # Asking for what a container lacks must not copy it.
        return getattr(self._real(), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.copy, (self._real(),)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(self._real(), memo)

    __hash__ = None  # type: ignore[assignment]


class SequenceView(View):
    __slots__ = ()

    def __len__(self) -> int:
        if self._log or self._copy is not None:
            return len(self._real())
        return len(self._source)

    def __getitem__(self, key: Any) -> Any:
        if self._log or self._copy is not None:
            return self._real()[key]
        part = self._source[key]
        if type(key) is slice:
            return type(part)(map(self.__getitem__, range(*key.indices(len(self._source)))))
        if self._own or self._stamps:
            return self._find(operator.index(key) % len(self._source), part, None)
        return part if type(part) in ATOMS else self._owner.lend(part)

    def __setitem__(self, key: Any, part: Any) -> None:
        if self._log or self._copy is not None or type(key) is slice or self.__class__ is tuple:
            self._real()[key] = part
        else:
            vacant = self._source[key] is None
            self._store(operator.index(key) % len(self._source), part, vacant)

    def append(self, part: Any) -> None:
        (self._log if self._copy is None else self._copy).append(part)
        if self._copy is None and self._target is not None and self._owner.memos is not None:
            self._owner.memos.log(self._target, part)

    def __iter__(self) -> Any:
        if (real := self._scan()) is not None:
            return iter(real)
        return self._items()

    def _items(self) -> Iterator[Any]:
        number = 0
        while number < len(self):
            yield self[number]
            number += 1

    def __contains__(self, part: Any) -> bool:
        return part in self._searched(part)

    def index(self, part: Any, *bounds: int) -> Any:
        return self._searched(part).index(part, *bounds)

    def _searched(self, part: Any) -> Any:
        changed = self._own or self._log or self._copy is not None
        return self._real() if changed or type(part) not in ATOMS else self._source


class MappingView(View):
    __slots__ = ()

    def __len__(self) -> int:
        self._used = True
        return len(self._source) if self._is_as_source() else len(self.keys())

    def _is_as_source(self) -> bool:
        return not (self._own or self._stamps) and self._copy is None

    def __contains__(self, key: Any) -> bool:
        if self._copy is not None:
            return key in self._copy
        if key in self._own:
            return True
        return self._key(key) in self._source and self._stamps.get(key, 0) <= self._owner.horizon

    def _key(self, key: Any) -> Any:
        return key if type(key) in ATOMS else self._owner.original_of(key)

    def get(self, key: Any, default: Any = None) -> Any:
        if self._copy is not None:
            return self._copy.get(key, default)
        part = self._source.get(key if type(key) in ATOMS else self._key(key), ABSENT)
        if self._own or self._stamps or type(part) not in ATOMS:
            part = self._find(key, part, ABSENT)
        if part is ABSENT and type(default) in (int, float) and not (default or self._source):
            self._counts = True
        return default if part is ABSENT else part

    def __getitem__(self, key: Any) -> Any:
        if (part := self.get(key, ABSENT)) is not ABSENT:
            return part
        if (make := getattr(self._source, "default_factory", None)) is None:
            raise KeyError(key)
        return self.setdefault(key, make())

    def __setitem__(self, key: Any, part: Any) -> None:
        if self._copy is not None or kind_of(type(key)) is Kind.OBJECT:
            self._real()[key] = part
        else:
            self._store(key, part, self._source.get(key) is None)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if (part := self.get(key, ABSENT)) is ABSENT:
            self[key] = part = default
        return part

    def keys(self) -> Any:
        self._used = True
        named = kind_of(type(next(iter(self._source), None))) is not Kind.OBJECT
        return (self._source if named and self._is_as_source() else self._real()).keys()

    def __iter__(self) -> Any:
        return iter(self.keys())


class SetView(View):
    __slots__ = ()

    def __len__(self) -> int:
        return len(self._source if self._copy is None else self._copy)

    def __contains__(self, part: Any) -> bool:
        return part in (self._source if self._copy is None else self._copy)

    def __iter__(self) -> Any:
        return iter(self._source if self._copy is None else self._copy)


def _forward(name: str) -> Callable[..., Any]:
    def forwarded(self: View, *args: Any) -> Any:
        method = getattr(self._real(), name, None)
        others = (arg._real() if isinstance(arg, View) else arg for arg in args)
        return NotImplemented if method is None else method(*others)

    return forwarded


for _name in "eq ne lt le gt ge repr reversed delitem".split():  # noqa: SIM905
    setattr(View, f"__{_name}__", _forward(f"__{_name}__"))
for _name in ("add", "mul", "or", "and", "sub", "xor"):
    for _form in (f"__{_name}__", f"__i{_name}__", f"__r{_name}__"):
        setattr(View, _form, _forward(_form))
View.__radd__ = lambda self, other: other + self._real()  # type: ignore[attr-defined]

VIEWS: dict[type, type[View]] = {
    list: SequenceView,
    tuple: SequenceView,
    dict: MappingView,
    collections.OrderedDict: MappingView,
    collections.defaultdict: MappingView,
    set: SetView,
}


def _is_data(value: Any) -> bool:
    """Whether a copy of it is as good in another worker, and in another pass."""
    held = () if type(value) in ATOMS else walking.walk(walking.Place(value, ""))
    return all(
        (kind_of(type(at.value)) in _DATA or _is_constant(at.value)) and not is_unsafe(at.value)
        for at in held
    )


def _is_constant(value: Any) -> bool:
    kind = type(value)
    return kind_of(kind) is Kind.SHARED and not hasattr(kind, "close")
