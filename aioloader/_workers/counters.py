"""Tells a number that a call only adds to from one that it sets or uses."""

from collections.abc import Callable
from typing import Any

from aioloader._workers import data, parts, walking


class Mark:
    """Stands in a variable for the length of one call, as an equal number of a marked class."""

    def __init__(self, holder: Any, key: Any, number: float) -> None:
        self._holder, self._key, self.number = holder, key, number
        self._absent = parts.get(holder, key) is parts.ABSENT
        self.active = True
        self.compared = False
        self.derived = 0
        """How many results of other arithmetic have not just been compared with something."""
        self.overwritten = self.moved = False
        parts.assign(holder, key, self.on(number))

    def on(self, number: Any, derived: bool = False) -> Any:
        kind = _MARKED.get(type(number))
        if kind is None or not self.active:
            return number
        marked = kind(number)
        marked.mark, marked.is_derived = self, derived
        return marked

    def remove(self) -> None:
        if not self.active:
            return
        self.active, now = False, parts.get(self._holder, self._key)
        self.overwritten = getattr(now, "mark", None) is not self or now.is_derived
        if type(now) in _MARKED.values():
            self.moved = (plain := _plain(now)) != self.number
            untouched = self._absent and not self.moved
            parts.assign(self._holder, self._key, parts.ABSENT if untouched else plain)

    def is_in(self, result: Any) -> bool:
        return any(getattr(each, "mark", None) is self for each in _marked_in(result))


def _plain(marked: Any) -> Any:
    return int.__int__(marked) if isinstance(marked, int) else float.__float__(marked)


def _marked_in(result: Any) -> list[Any]:
    places = walking.walk(walking.Place(result, ""))
    return [place.value for place in places if type(place.value) in _MARKED.values()]


def unmarked(result: Any) -> Any:
    """`result`, with plain numbers in place of any marked ones."""
    if type(result) in _MARKED.values():
        return _plain(result)
    if not _marked_in(result):
        return result
    if isinstance(result, tuple):
        return data.with_cells(result, unmarked)
    for key, part in parts.contents(result).items():
        parts.assign(result, key, unmarked(part))
    return result


def _operation(name: str, adds: bool) -> Callable[..., Any]:
    def operation(self: Any, other: Any) -> Any:
        operand = _plain(other) if type(other) in _MARKED.values() else other
        plain = float(_plain(self)) if type(operand) is float else _plain(self)
        result, mark = getattr(plain, name)(operand), self.mark
        if type(result) is bool:
            mark.compared, mark.derived = True, mark.derived - self.is_derived
            self.is_derived = False
            return result
        mark.derived += not (adds or self.is_derived)
        return mark.on(result, self.is_derived or not adds)

    return operation


def _marked_class(base: type) -> type:
    arithmetic = ("mul", "rmul", "mod", "floordiv", "rsub")
    comparisons = ("eq", "ne", "lt", "le", "gt", "ge")
    namespace: dict[str, Any] = {
        f"__{name}__": _operation(f"__{name}__", adds=name in ("add", "radd", "sub"))
        for name in ("add", "radd", "sub", *arithmetic, *comparisons)
    }
    namespace |= {"__hash__": base.__hash__, "__reduce_ex__": _reduce}
    return type(base.__name__, (base,), namespace)


def _reduce(marked: Any, protocol: int) -> Any:
    return type(plain := _plain(marked)), (plain,)


_MARKED: dict[type, Any] = {base: _marked_class(base) for base in (int, float)}
