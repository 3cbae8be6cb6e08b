"""Tells state that only saves work from state that makes a result depend on earlier calls."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

from aioloader._rng.contexts import RngContext, run_in
from aioloader._workers import data, kinds, parts, routing, walking
from aioloader._workers.copies import Copy
from aioloader._workers.kinds import Kind, kind_of
from aioloader._workers.walking import Place

_CONSUMING = ("__next__", "__anext__", "get_nowait", "recv")


def is_consumable(places: Iterable[Place]) -> bool:
    """Whether reading a copy may use up something that the original reads too."""
    return any(
        kinds.is_unsafe(place.value)
        or (
            kind_of(kind := type(place.value)) in (Kind.SHARED, Kind.ITERATOR)
            and any(hasattr(kind, name) for name in _CONSUMING)
            and kinds.package_of(kind) != "aioloader"
        )
        for place in places
    )


class Witness:
    """Makes a call again on a fresh copy, which has seen no earlier call."""

    def __init__(
        self,
        own: Copy,
        fresh: Callable[[], Copy],
        function: Callable[..., Any],
        args: tuple[Any, ...],
        draws: RngContext,
        root: Place,
    ) -> None:
        """Make it before the real call, which may change its arguments. `root` is the worker's."""
        self._root = root
        self._own, self._fresh, self._function, self._draws = own, fresh, function, draws
        self._args = [arg if self._is_own(arg) else data.detached(arg) for arg in args]

    def _is_own(self, value: Any) -> bool:
        return self._own.original_of(value) is not value and kinds.acts(type(value))

    def disagrees(self, result: Any) -> bool | None:
        """`None` if that cannot be told, since fresh copies fail or disagree among themselves."""
        # Both copies live until the end, so that the second does not take the first's addresses.
        with contextlib.ExitStack() as copies:
            try:
                if data.is_equal(first := self._call(copies), data.detached(result)):
                    return False
                return data.is_equal(first, self._call(copies)) or None
            except Exception:
                return None

    def _call(self, copies: contextlib.ExitStack) -> Any:
        """As for a worker, a first call that has made generators or seeded any is made again."""
        copies.callback((copy := self._fresh()).dispose)
        result, seeded = self._call_on(copy)
        root = self._root._replace(value=self._in(copy, self._root.value))
        places = walking.walk(root, lambda place: not place.is_captured)
        if self._draws.routed and (routing.route_places(list(places)) or seeded):
            result, _ = self._call_on(copy)
        return result

    def _call_on(self, copy: Copy) -> tuple[Any, bool]:
        draws = self._draws
        moved = functools.partial(self._in, copy)
        args = [moved(a) if self._is_own(a) else data.detached(a) for a in self._args]
        context = RngContext(draws.key, draws.position, draws.routed)
        return data.detached(run_in(context, moved(self._function), *args)), bool(context.seeded)

    def _in(self, copy: Copy, value: Any) -> Any:
        """What `value`, which the worker's copy holds or a method of that, is in `copy`."""
        if (original := self._own.original_of(value)) is not value:
            return copy.of(original)
        if parts.is_frozen(value):
            held = parts.contents(value)
            return parts.assemble(value, {key: self._in(copy, part) for key, part in held.items()})
        return value
