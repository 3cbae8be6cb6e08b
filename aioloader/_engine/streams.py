"""Reads one worker's copy of an iterable dataset, a batch at a time."""

import copy
from collections.abc import AsyncIterator, Iterator
from typing import Any

from aioloader._engine.work import Batch
from aioloader._isolation.rng_context import RNG_CONTEXT, RngContext, WorkerRngContext
from aioloader._isolation.worker_state import WorkerState
from aioloader._plan.cursor import StreamMark
from aioloader._plan.sampling import Sampling, is_stateful
from aioloader._tree import fingerprints

_END: Any = object()


class Reader:
    """Used by one hand only. `read` and `aread` differ in nothing but how they get an item."""

    def __init__(
        self,
        number: int,
        readers: int,
        start: StreamMark,
        sampling: Sampling,
        scope: WorkerRngContext,
    ) -> None:
        self._number, self._readers, self._sampling = number, readers, sampling
        self._start = start
        self._scope: RngContext = scope
        self._dataset: Any = None
        self._stateful = False
        self._source: Any = None
        self._count = 0
        """Items that this rank has had from the stream."""
        self._group: list[Any] = []
        self._items: list[Any] = []
        self._ended = start.ended
        self.asked = False
        """Whether the stream looked at its worker info, as one that shards must."""
        self.opening: list[tuple[str, bytes]] | None = None
        """A digest of the first batch, to compare with the other readers'."""

    def read(self, kit: WorkerState, batch: Batch) -> list[Any]:
        try:
            self._prepare(kit)
            if self._source is None and not self._ended:
                self._source = iter(self._dataset)
            source: Iterator[Any] = self._source
            while self._wants_more():
                self._accept(next(source, _END))
            return self._complete(kit, batch)
        except BaseException:
            self._abort(batch)
            raise

    async def aread(self, kit: WorkerState, batch: Batch) -> list[Any]:
        try:
            self._prepare(kit)
            if self._source is None and not self._ended:
                self._source = aiter(self._dataset)
            source: AsyncIterator[Any] = self._source
            while self._wants_more():
                self._accept(await anext(source, _END))
            return self._complete(kit, batch)
        except BaseException:
            self._abort(batch)
            raise

    def close(self) -> None:
        source, self._source = self._source, None
        if (
            isinstance(source, Iterator)
            and source is not self._dataset
            and hasattr(source, "close")
        ):
            source.close()

    async def aclose(self) -> None:
        source, self._source = self._source, None
        if source is not self._dataset and hasattr(source, "aclose"):
            await source.aclose()

    def _prepare(self, kit: WorkerState) -> None:
        if self._dataset is not None:
            RNG_CONTEXT.set(self._scope)
            return
        self._dataset, self._stateful = kit.dataset, is_stateful(kit.dataset)
        if self._stateful:
            # Draws are keyed by item, since a restored stream does not replay earlier ones.
            self._scope = RngContext(
                self._scope.seed("rng", "items"), -1, routed=self._scope.routed
            )
        elif kit.context is not None and not self._sampling.split:
            self._scope = kit.context  # as in DataLoader, seeds set by worker_init_fn apply
        kit.context = None
        RNG_CONTEXT.set(self._scope)
        if self._stateful and self._start.state is not None and not self._ended:
            self._dataset.load_state_dict(copy.deepcopy(self._start.state))
            self._count = self._start.items

    def _wants_more(self) -> bool:
        if self._stateful:
            self._scope.advance(self._count * self._sampling.world + len(self._group))
        return not self._ended and len(self._items) < (self._sampling.batch_size or 1)

    def _accept(self, item: Any) -> None:
        """Ranks read the stream in groups of one item each, so they all end at the same step."""
        sampling = self._sampling
        if item is _END:
            self._ended = True
            if not self._group or sampling.drop_last:
                return
        elif sampling.split:
            self._group.append(item)
            if len(self._group) < sampling.world:
                return
        if self._group:
            item, self._group = self._group[sampling.rank % len(self._group)], []
        self._count += 1
        if self._count > self._start.items:  # otherwise it is being replayed
            self._items.append(item)

    def _complete(self, kit: WorkerState, batch: Batch) -> list[Any]:
        sampling = self._sampling
        if self._count < self._start.items and not self._start.ended:
            raise RuntimeError(
                f"cannot resume: the stream ended after {self._count} items, and "
                f"{self._start.items} had been delivered when the state was saved"
            )
        items, self._items = self._items, []
        if sampling.drop_last and len(items) < (sampling.batch_size or 1):
            items = []
        numbers = range(self._count - len(items), self._count)
        stride = sampling.world * self._readers
        first = numbers.start * stride + sampling.rank * self._readers + self._number
        batch.lay_out(list(numbers), range(first, first + len(items) * stride, stride))
        batch.empty = not items
        state = copy.deepcopy(self._dataset.state_dict()) if self._stateful and items else None
        batch.mark = StreamMark(self._count, state, self._ended)
        if self._readers > 1 and self.opening is None:
            self.asked = kit.identity is not None and kit.identity.asked
            self.opening = list(fingerprints(items)) if self.asked else []
        return items

    def _abort(self, batch: Batch) -> None:
        """As in DataLoader, the items of a batch that was being filled go with the error."""
        self._items = []
        # A generator that has raised is finished. Another iterator may go on.
        frames = (getattr(self._source, name, True) for name in ("gi_frame", "ag_frame"))
        self._ended = self._ended or self._source is None or None in frames
        batch.mark = StreamMark(self._count, None, self._ended)
