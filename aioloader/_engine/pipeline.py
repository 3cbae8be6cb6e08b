"""The consumer's side of the engine: asks for the next batch, and keeps the look-ahead full."""

from collections.abc import Callable
from typing import Any, NamedTuple

from aioloader._engine.protocols import Signal, Source, Window
from aioloader._engine.segment import Segment
from aioloader._engine.work import Fault
from aioloader._plan.cursor import Progress
from aioloader._plan.held import start_of
from aioloader._plan.origins import Contents


class Batch(NamedTuple):
    value: Any
    samples: int
    empty: bool
    """It has no value: its samples were all left out, or it only marks a stream's end."""
    error: Fault | None
    skipped: list[Fault]
    """Samples that were dropped or replaced."""
    progress: Progress
    """Where the source and the stages stand after it. Errors and steps are not counted yet."""


class Pipeline:
    def __init__(
        self,
        source: Source,
        last: Segment,
        batcher: Window | None,
        work_inline: Callable[[], bool] | None,
        on_demand: bool,
        on_close: Callable[[], None] | None = None,
    ) -> None:
        """Without a `batcher`, the source's blocks are the batches, and `last` the only segment."""
        self.source, self._last, self._batcher = source, last, batcher
        self._work_inline, self._on_demand = work_inline, on_demand
        self._on_close = on_close

    def poll(self, progress: Progress, most: float) -> Batch | Signal:
        """Take the batch after `progress` if it is ready. No more than `most` are still wanted."""
        scheduler = self._last.scheduler
        while scheduler.fatal is None and not scheduler.stopped:
            events = scheduler.events
            if self._batcher is not None:
                scheduler.begin_wait()  # the ordered stages work in this time
            block = self._last.take(most)
            if block is Signal.END:
                return block
            if block is not Signal.WAIT:
                source, held = progress.source, progress.held
                if self._batcher is None:
                    source = self.source.taken(block)
                elif block.mark is not None:
                    source, held = start_of(block.mark).source, block.mark
                value, error, skipped = block.hand_over()
                samples = len(block.indices) - len(block.gone)
                contents = Contents(block.indices, block.positions, block.gone, block.keys)
                after = Progress(source, held, *progress[2:-1], contents)
                return Batch(value, samples, block.is_empty, error, skipped, after)
            scheduler.sleep(events)
            if self._work_inline is None or not self._work_inline():
                break
        return Signal.WAIT

    def look_ahead(self, most: float) -> None:
        if not self._on_demand:
            self._last.top_up(most)

    def upcoming(self) -> Any:
        """The value of the next batch, if that is ready."""
        scheduler = self._last.scheduler
        with scheduler:
            block = scheduler.segments[-1].next_block()
            return block.value if block is not None and block.ready else None

    @property
    def drained(self) -> bool:
        return self._last.drained

    def deadline(self) -> float | None:
        """When to poll again, even without news."""
        waiting = self._batcher is not None and not self._last.scheduler.segments[-1].blocks
        return self._batcher.deadline() if self._batcher is not None and waiting else None

    def close(self) -> None:
        self._last.close()
        self._batcher = None
        if self._on_close is not None:
            self._on_close()
