"""Reads a map-style part of a `Mix` that has `size=`.

Which part comes next depends on the size of each sample, so the reader fetches the samples itself.
"""

import asyncio
import contextlib
import itertools
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from typing import Any

from aioloader._rng.contexts import RNG_CONTEXT, RngContext
from aioloader._shape import by_batch_only, shape_of
from aioloader._sources.shards.parts import Broken, Fetch, IndexReading, Record, pumped
from aioloader._util.seeds import derive

_AWAITED_TOGETHER = 32


class FetchingReading(IndexReading):
    def records(self) -> Generator[Record, None, None]:
        shape = shape_of(self._dataset, by_batch_only(self._dataset))
        records = super().records()
        if shape.awaited:
            ahead = _Awaited(self._dataset, shape.contexts, records, self._draws)
            records = pumped(ahead, self._setting.draws(self._piece), self._setting.background)
        with contextlib.closing(records):
            for number, start, end, value in records:
                yield number, start, end, self._fetch(number, value)

    def _draws(self, number: int) -> RngContext:
        key = derive(self._setting.seed, self._piece.round, "fetch")
        return RngContext(key, number, self._setting.routed)

    def _fetch(self, number: int, value: Any) -> Any:
        if type(value) is not Fetch:
            return value
        before = RNG_CONTEXT.set(self._draws(number))
        try:
            return value.of(self._dataset)
        except Exception as error:
            return Broken(error)
        finally:
            RNG_CONTEXT.reset(before)


class _Awaited:
    """An async stream of `records`, in which each fetch that must be awaited has been made."""

    def __init__(
        self,
        dataset: Any,
        contexts: tuple[Any, ...],
        records: Iterator[Record],
        draws: Callable[[int], RngContext],
    ) -> None:
        self._dataset, self._contexts, self._records, self._draws = (
            dataset,
            contexts,
            records,
            draws,
        )

    async def __aiter__(self) -> AsyncIterator[Record]:
        async with contextlib.AsyncExitStack() as stack:
            for context in self._contexts:
                await stack.enter_async_context(context)
            tasks = (asyncio.create_task(self._fetch(*record)) for record in self._records)
            ahead = deque(itertools.islice(tasks, _AWAITED_TOGETHER))
            try:
                while ahead:
                    yield await ahead.popleft()
                    ahead.extend(itertools.islice(tasks, 1))
            finally:
                for task in ahead:
                    task.cancel()
                await asyncio.gather(*ahead, return_exceptions=True)

    async def _fetch(self, number: int, start: int, end: int, fetch: Fetch) -> Record:
        RNG_CONTEXT.set(self._draws(number))
        try:
            value = await fetch.awaited_of(self._dataset) if fetch.awaited else fetch
        except Exception as error:
            value = Broken(error)
        return number, start, end, value
