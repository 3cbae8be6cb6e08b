"""Runs the stages that see samples one at a time, in order, on the consumer's thread."""

from collections.abc import Callable, Generator, Iterator
from time import perf_counter
from typing import Any, NamedTuple

from aioloader._engine.protocols import Entry, Item, Notice, Restored, Signal, Source, Window
from aioloader._engine.scheduler import Scheduler
from aioloader._engine.segment import block_of
from aioloader._engine.work import Action, Block, Fault, Route

_BOOKED_TOGETHER = 32
_BARREN_AT_LEAST = 4096


class Resumed(NamedTuple):
    """What a stage must take up after a resume."""

    saved: Any
    wanted: set[Any]
    """The keys of its earlier outputs that later stages held."""


def check_restored(name: str, missing: int, failures: bool) -> None:
    """A sample that fails on its second reading is reported as any other. None may just vanish."""
    if missing and not failures:
        raise RuntimeError(
            f"cannot resume: {missing} sample(s) that the {name} stage held did not come again. "
            "The stages before it must give the same outputs for the same input and draws"
        )


def check_fruitful(barren: int, source: Source, what: str) -> None:
    """With `steps=`, further rounds of data that all comes to nothing would never end."""
    if barren > _BARREN_AT_LEAST and barren > 3 * (source.round_size or barren):
        raise RuntimeError(
            f"steps= cannot be reached: {what} {barren:,} samples in a row, which is every "
            "sample of the data several times over"
        )


class WindowRunner:
    def __init__(
        self,
        name: str,
        window: Window,
        scheduler: Scheduler,
        held: Callable[[], float],
        resumed: Resumed | None,
    ) -> None:
        self._name, self._window, self._scheduler = name, window, scheduler
        self._held, self._resumed = held, resumed
        self._count, self._seconds = 0, 0.0

    def run(self, upstream: Iterator[Entry]) -> Iterator[Entry]:
        window = self._window
        trail = (yield from self._restore(upstream, self._resumed)) if self._resumed else None
        yield from self._outputs(trail, False)
        for entry in upstream:
            if type(entry) is Item:
                trail, began = entry.trail, perf_counter()
                fault = self._put(entry)
                del entry
                output = window.take(False)
                self._book(perf_counter() - began)
                if output is not None:
                    yield self._passed_on(output, trail)
                    del output
                    yield from self._outputs(trail, False)
                if fault is not None:
                    yield Notice([fault], (trail, window.snapshot()))
            elif isinstance(entry, Notice):
                if window.keeps_order and any(f.action is Action.RAISE for f in entry.faults):
                    yield from self._outputs(trail, True)
                trail = entry.trail or trail
                yield Notice(entry.faults, entry.trail and (trail, window.snapshot()))
            elif self._is_overdue():
                yield from self._outputs(trail, True)
                yield entry
            else:
                yield entry
        yield from self._outputs(trail, True)
        self._book(0.0, last=True)

    def _put(self, item: Item) -> Fault | None:
        try:
            self._window.put(item)
        except Exception as error:
            action = Action.DROP if self._scheduler.policy.skips(error) else Action.RAISE
            return Fault(
                error, action, self._name, [item.origin.index], False, item.origin.fetched.reader
            )
        if self._window.size and self._held() > self._scheduler.meters.buffer_limit:
            raise ValueError(
                f"the window of the {self._name} stage does not fit: the samples held back have "
                f"reached {self._held():,.0f} bytes, and max_buffer_bytes is "
                f"{self._scheduler.meters.buffer_limit:,}. {self._window.if_too_large}, or raise "
                "max_buffer_bytes"
            )
        return None

    def _outputs(self, trail: Any, flush: bool) -> Iterator[Item | Notice]:
        while (output := self._window.take(flush)) is not None:
            yield self._passed_on(output, trail)

    def _passed_on(self, output: Item | Fault, trail: Any) -> Item | Notice:
        after = trail, self._window.snapshot()
        return Item(*output[:-1], after) if isinstance(output, Item) else Notice([output], after)

    def _is_overdue(self) -> bool:
        deadline, scheduler = self._window.deadline(), self._scheduler
        if deadline is None or scheduler.waiting_since is None or scheduler.segments[-1].blocks:
            return False  # nobody waits for these samples, so more may join them
        return perf_counter() >= deadline

    def _restore(self, upstream: Iterator[Entry], resumed: Resumed) -> Generator[Entry, None, Any]:
        found: dict[Any, Item] = {}
        failures = False
        while not isinstance(entry := next(upstream), Restored):
            if isinstance(entry, Item):
                found[entry.key] = entry
            else:
                failures |= isinstance(entry, Notice)
                yield entry
        window = self._window
        check_restored(self._name, len(window.needs(*resumed) - found.keys()), failures)
        yield from window.restore(*resumed, found)
        yield Restored((entry.trail, window.snapshot()))
        return entry.trail

    def _book(self, seconds: float, last: bool = False) -> None:
        self._count += not last
        self._seconds += seconds
        if self._window.metered and (self._count >= _BOOKED_TOGETHER or (last and self._count)):
            meters, names, now = self._scheduler.meters, (self._name,), perf_counter()
            with self._scheduler.lock:
                meters.note_job(names, (), self._count, self._seconds, 1)
                meters.note_span(names, (), self._name, now - self._seconds, now, [])
            self._count, self._seconds = 0, 0.0


def batches_of(upstream: Iterator[Entry], route: Route) -> Iterator[Block | Signal]:
    """Turn a batcher's groups into blocks to collate, each with the failures that came before."""
    faults: list[Fault] = []
    trail = None
    for number, entry in enumerate(upstream):
        if isinstance(entry, Signal):
            yield entry
            continue
        if isinstance(entry, Block):
            block, trail = entry, entry.mark
        else:
            trail = entry.trail or trail
            faults += entry.faults if isinstance(entry, Notice) else ()
            raised = faults and faults[-1].action is Action.RAISE
            if not (isinstance(entry, Item) or raised or len(faults) >= _BOOKED_TOGETHER):
                continue
            items = entry.value if isinstance(entry, Item) else []
            block = block_of(number, route, items, mark=trail, keys=[item.key for item in items])
        block.carry(faults)
        faults = []
        yield block
    if faults:
        block = block_of(number + 1, route, [], mark=trail)
        block.carry(faults)
        yield block
