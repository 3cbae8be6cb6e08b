"""Turns a plan into batches and their first jobs. Runs on the consumer's thread only."""

from collections.abc import Iterator
from typing import Protocol

from aioloader._engine.layout import Layout
from aioloader._engine.streams import Reader
from aioloader._engine.work import Batch, Job, Lane, Step
from aioloader._errors import annotated, warn
from aioloader._plan.batches import Planned
from aioloader._plan.cursor import Cursor, Mark, StreamMark


class Feed(Protocol):
    def next(self, number: int) -> tuple[Batch, list[Job]] | None: ...

    def delivered(self, batch: Batch) -> None:
        """Move the cursor past `batch`."""


class MapFeed:
    def __init__(self, plan: Iterator[Planned], cursor: Cursor, layout: Layout, step: Step) -> None:
        self._plan, self._cursor, self._layout, self._step = plan, cursor, layout, step

    def next(self, number: int) -> tuple[Batch, list[Job]] | None:
        try:
            planned = next(self._plan, None)
        except Exception as error:
            batch = Batch(number, [], ())
            batch.error, batch.ready = annotated(error, "in the sampler"), True
            return batch, []
        if planned is None:
            return None
        batch = Batch(number, planned.indices, planned.positions)
        batch.mark = planned.mark
        layout = self._layout
        if not batch.indices and self._step is not Step.FETCH_BATCH:
            return batch, [Job(batch, Step.COLLATE, (), layout.cpu)]
        if layout.on_loop is None or not layout.blocking:
            return batch, [Job(batch, self._step, range(len(batch.indices)), layout.lane_for(None))]
        slots: dict[Lane, list[int]] = {}
        for slot, index in enumerate(batch.indices):
            slots.setdefault(layout.lane_for(index), []).append(slot)
        return batch, [Job(batch, self._step, part, lane) for lane, part in slots.items()]

    def delivered(self, batch: Batch) -> None:
        if isinstance(batch.mark, Mark):
            self._cursor.deliver(batch.mark)


class StreamFeed:
    """Asks the readers for a batch each in turn, passing over those that have ended."""

    def __init__(self, readers: list[Reader], cursor: Cursor, lanes: list[Lane]) -> None:
        self._readers, self._cursor, self._lanes = readers, cursor, lanes
        self._turn = cursor.turn
        self._compared = len(readers) == 1 or any(mark.items for mark in cursor.streams)

    def next(self, number: int) -> tuple[Batch, list[Job]] | None:
        for _ in self._readers:
            stream, self._turn = self._turn, (self._turn + 1) % len(self._readers)
            if not self._cursor.streams[stream].ended:
                batch = Batch(number, [], ())
                batch.stream = stream
                return batch, [Job(batch, Step.READ, (), self._lanes[stream])]
        return None

    def delivered(self, batch: Batch) -> None:
        assert batch.stream is not None
        if isinstance(batch.mark, StreamMark) and not self._cursor.streams[batch.stream].ended:
            self._cursor.streams[batch.stream] = batch.mark
        self._cursor.turn = (batch.stream + 1) % len(self._readers)
        if not self._compared and all(reader.opening is not None for reader in self._readers):
            self._compared = True
            self._warn_of_repeats()

    def _warn_of_repeats(self) -> None:
        first = self._readers[0].opening
        alike = bool(first) and all(reader.opening == first for reader in self._readers)
        silent = not any(reader.asked for reader in self._readers)
        if alike or (silent and any(mark.items for mark in self._cursor.streams)):
            count = len(self._readers)
            warn(
                f"none of the {count} copies of this iterable dataset seems to take only its own "
                f"share, so every item repeats {count} times. Split it by "
                "torch.utils.data.get_worker_info(), or leave num_workers unset"
            )
