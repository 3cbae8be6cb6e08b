"""Reads the start of a copy of a stream, to learn whether the stream repeats itself."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from aioloader._plan import own_state
from aioloader._rng.contexts import RNG_CONTEXT, RngContext
from aioloader._rng.kept_generators import forked
from aioloader._rng.stream_draws import ItemRngContext
from aioloader._util.digests import digest
from aioloader._workers.copies import Copy, Policy
from aioloader._workers.history import is_consumable
from aioloader._workers.memory import PrivateBlocks
from aioloader._workers.precautions import Precautions
from aioloader._workers.walking import Place, walk

_PROBED = 32


async def first_digests(
    stream: Any, context: RngContext, awaited: bool, pace: Callable[[], Awaitable[None]]
) -> list[int]:
    """Nothing is read where that might use up items of `stream` itself."""
    policy = Policy(Precautions(), PrivateBlocks(), forked)
    copy = Copy(policy, template=Copy(policy))
    if is_consumable(walk(Place(stream, "dataset"))) or (twin := copy.of(stream)) is stream:
        return []
    RNG_CONTEXT.set(context)
    iterator, digests = None, list[int]()
    with contextlib.suppress(Exception):  # the real reading reports it, at its place
        iterator = own_state.begin(twin)
        while len(digests) < _PROBED:
            if isinstance(context, ItemRngContext):
                context.begin_item(len(digests))
            await pace()
            digests.append(digest(await anext(iterator) if awaited else next(iterator)))
    if iterator is not twin:
        await Closer(iterator).quietly(awaited)
    copy.dispose()
    return digests


class Closer:
    """Lets a worker close any iterator when its pass stops."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator

    def __hash__(self) -> int:
        return id(self._iterator)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Closer) and other._iterator is self._iterator

    def close(self) -> None:
        if hasattr(self._iterator, "close"):
            self._iterator.close()

    async def aclose(self) -> None:
        if hasattr(self._iterator, "aclose"):
            await self._iterator.aclose()

    async def quietly(self, awaited: bool) -> None:
        with contextlib.suppress(Exception):
            await self.aclose() if awaited else self.close()
