"""Generator stages, which give none or more samples for each.

A generator runs until as many of its outputs wait as may, and is then parked. Once they have been
taken it goes on, on the thread or task that began it.
"""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from time import perf_counter
from typing import Any

from aioloader._compat.thread_state import GeneratorModes
from aioloader._engine.admission import RunsOn
from aioloader._engine.ordered import Resumed, check_fruitful, check_restored
from aioloader._engine.protocols import Entry, Item, Notice, Restored, Signal, Source, Step, Worker
from aioloader._engine.queue import StageQueue
from aioloader._engine.scheduler import Scheduler
from aioloader._engine.segment import Slot, notice_of
from aioloader._engine.work import Block, Job, Outcome
from aioloader._rng.contexts import RNG_CONTEXT, RngContext
from aioloader._stages.chain import Function
from aioloader._stages.map import key_of
from aioloader._util.digests import digest
from aioloader._util.seeds import derive
from aioloader._util.sizes import size_of

_MOST_WAITING = 256
_WATCHED = 4
_IMMUTABLE = (int, float, str, bytes)
_INLINE_SECONDS = 0.01
"""The consumer cannot take outputs while it runs the generator itself."""
_LONGEST_CHUNK = 0.02

_END: Any = object()


class Outputs:
    """One sample's generator. Its worker adds to `waiting`, and the consumer takes from it."""

    def __init__(self, most_bytes: float) -> None:
        self.waiting: deque[tuple[Any, float]] = deque()
        self.iterator: Any = None
        self.size = 0.0
        """Of what it has made since it last went on."""
        self._context: RngContext | None = None
        self._modes: GeneratorModes | None = None
        self._most_bytes = most_bytes
        self._made = self._skip = 0
        self._latest: tuple[Any, int] | None = None
        self._parked: Job | None = None

    def begin(self, iterator: Any, context: RngContext) -> None:
        """A retry passes over what the attempts before it gave."""
        self.iterator, self._context, self._skip = iterator, context, self._made
        self._modes = GeneratorModes()

    def enter(self) -> None:
        RNG_CONTEXT.set(self._context)
        if self._modes is not None:
            self._modes.resume()

    def pause(self) -> None:
        if self._modes is not None:
            self._modes.pause()

    def add(self, value: Any) -> bool:
        """Return whether there is room for more."""
        self.check_unchanged(value)
        if self._skip:
            self._skip -= 1
            return True
        if self._made < _WATCHED and not isinstance(value, _IMMUTABLE):
            self._latest = value, digest(value)
        size = size_of(value)
        self._made, self.size = self._made + 1, self.size + size
        self.waiting.append((value, size))
        return len(self.waiting) < _MOST_WAITING and self.size < self._most_bytes

    def check_unchanged(self, following: Any = None) -> None:
        """It runs ahead of later stages, so what it has yielded is no longer its own to change."""
        latest, self._latest = self._latest, None
        if latest is None or digest(latest[0]) == latest[1]:
            return
        # Once an output has been taken, a later stage may be the one that changed it.
        if self.waiting or following is latest[0]:
            raise TypeError(
                f"this generator changed a {type(latest[0]).__name__} after yielding it, as when "
                "one buffer is filled again and again, so samples would repeat. Yield a copy"
            )

    def end(self) -> None:
        self.iterator = self._context = self._modes = self._latest = None

    def close(self) -> None:
        """For a generator that is paused. Its `with` blocks must not reach the caller's modes."""
        iterator, modes = self.iterator, self._modes
        self.end()
        if modes is not None and hasattr(iterator, "close"):
            modes.resume()
            try:
                iterator.close()
            finally:
                modes.pause()

    __del__ = close

    async def aclose(self) -> None:
        iterator = self.iterator
        self.end()
        await iterator.aclose()

    def park(self, job: Job) -> None:
        self._parked = job

    def go_on(self, scheduler: Scheduler) -> None:
        """Called by the consumer when it has taken all that waits."""
        if (job := self._parked) is not None and not self.waiting:
            taken, self.size, self._parked = self.size, 0.0, None
            scheduler.resume(job, taken)


class FlatMapStep(Step):
    streams = True

    def __init__(
        self, function: Function, queue: StageQueue, key: int, routed: bool, most_bytes: float
    ) -> None:
        """`most_bytes` is for the waiting outputs of one block."""
        super().__init__((function.name,), queue)
        self.retries = function.settings.retries
        self._number, self._key = function.number, key_of(function, key)
        self._routed, self._most_bytes = routed, most_bytes

    def _enter(self, block: Block, slot: int, worker: Worker) -> Outputs:
        outputs: Outputs = block.outputs.get(slot) or block.open_outputs(
            slot, Outputs(self._most_bytes / len(block.indices))
        )
        if outputs.iterator is None:
            iterator = worker.state.functions[self._number](block.values[slot])
            outputs.begin(iterator, RngContext(self._key, block.positions[slot], self._routed))
            worker.adopt(outputs)
        outputs.enter()
        return outputs

    def _leave(self, outputs: Outputs | None, worker: Worker) -> None:
        if outputs is not None:
            worker.forget(outputs)
            outputs.end()

    def run(self, job: Job, worker: Worker) -> Outcome:
        done: list[None] = []
        size, began = 0.0, perf_counter()
        inline = job.queue.runs_on is RunsOn.CONSUMER
        for slot in job.slots:
            outputs = None
            try:
                outputs = self._enter(job.block, slot, worker)
                step = worker.state.watched(worker.state.isolation.of_stages[self._number], next)
                while (value := step(outputs.iterator, _END)) is not _END:
                    room = outputs.add(value) and not worker.stopping
                    if not room or (inline and perf_counter() > began + _INLINE_SECONDS):
                        outputs.pause()
                        return Outcome(done, size + outputs.size, parked=True)
                outputs.check_unchanged()
            except BaseException as error:
                self._leave(outputs, worker)
                return Outcome(done, size, error)
            self._leave(outputs, worker)
            done.append(None)
            size += outputs.size
            if perf_counter() > began + _LONGEST_CHUNK:
                break
        return Outcome(done, size)

    async def run_async(self, job: Job, worker: Worker) -> Outcome:
        """Its first slot only. The scheduler queues any others again."""
        outputs = None
        try:
            outputs = self._enter(job.block, job.slots[0], worker)
            while (value := await anext(outputs.iterator, _END)) is not _END:
                if not outputs.add(value):
                    outputs.pause()
                    return Outcome((), outputs.size, parked=True)
            outputs.check_unchanged()
        except BaseException:
            self._leave(outputs, worker)
            raise
        self._leave(outputs, worker)
        return Outcome([None], outputs.size)


class Flattener:
    """Takes the generators' outputs in order. An output's key is its input's, and its number.

    A snapshot is the key of the half-used input and how many outputs it has given. Where several
    ranks' snapshots were joined, more such pairs follow.
    """

    def __init__(
        self, name: str, scheduler: Scheduler, resumed: Resumed | None, endless: Source | None
    ) -> None:
        """`endless` is the source, if it goes on for as long as samples are wanted."""
        self._name, self._scheduler, self._resumed = name, scheduler, resumed
        self._endless, self._barren = endless, 0

    @staticmethod
    def needs(saved: Any, wanted: set[Any]) -> set[Any]:
        return {*(key for key, _ in wanted), *saved[::2]}

    @staticmethod
    def joined(snapshots: Sequence[Any]) -> Any:
        return tuple(field for saved in snapshots for field in saved)

    def run(self, slots: Iterator[Slot | Entry]) -> Iterator[Entry]:
        if self._resumed is not None:
            yield from self._restore(slots, self._resumed)
        for entry in slots:
            if isinstance(entry, Slot):
                block, slot, item = entry
                yield from self._flatten(block, slot, item, item.trail, self._drain(block, slot), 0)
            elif isinstance(entry, Notice):
                yield Notice(entry.faults, entry.trail and (entry.trail, ()))
            else:
                yield entry

    def _drain(self, block: Block, slot: int) -> Iterator[tuple[Any, float] | Signal]:
        while True:
            finished = block.finished[slot]  # first, since its last outputs come before that
            outputs: Outputs | None = block.outputs.get(slot)
            if outputs is not None and outputs.waiting:
                yield outputs.waiting.popleft()
            elif finished:
                return
            else:
                if outputs is not None and outputs.iterator is not None:
                    outputs.go_on(self._scheduler)
                elif (queue := block.steps[-1].queue).parked:
                    with self._scheduler:
                        queue.insist_on(block, slot)
                yield Signal.WAIT

    def _flatten(
        self,
        block: Block,
        slot: int,
        item: Item,
        trail: Any,
        outputs: Iterator[Any],
        number: int,
        later: tuple[Any, ...] = (),
    ) -> Iterator[Entry]:
        first = derive(item.position, "outputs")
        for output in outputs:
            if output is Signal.WAIT:
                yield output
                continue
            key, number, self._barren = (item.key, number), number + 1, 0
            after = trail, (item.key, number, *later)
            yield Item(output[0], key, first + number, item.origin, output[1], after)
        if slot in block.faults and (notice := notice_of(block, slot, item, (trail, later))):
            yield notice
        self._barren += not number
        if self._endless is not None:
            check_fruitful(self._barren, self._endless, f"the {self._name} stage gave nothing for")

    def _restore(self, slots: Iterator[Any], resumed: Resumed) -> Generator[Entry, None, None]:
        """Give the wanted outputs again, and then the rest of the input that was half used."""
        begun = dict(zip(resumed.saved[::2], resumed.saved[1::2], strict=True))
        counts = dict(begun)
        for key, number in resumed.wanted:
            counts[key] = max(number + 1, counts.get(key, 0))
        half_used, failures = dict[Any, Any](), False
        while not isinstance(entry := next(slots), Restored):
            if not isinstance(entry, Slot):
                failures |= isinstance(entry, Notice)
                yield entry
                continue
            block, slot, item = entry
            outputs, left = self._drain(block, slot), counts[item.key]
            again = self._flatten(block, slot, item, None, outputs, 0)
            while left and (output := next(again, None)) is not None:
                if isinstance(output, Item):
                    left -= 1
                    if output.key in resumed.wanted:
                        yield output._replace(trail=None)
                elif isinstance(output, Notice):
                    failures = True
                    yield Notice(output.faults, None)
                else:
                    yield output
            check_restored(self._name, left, failures)
            if item.key in begun and not left:
                half_used[item.key] = block, slot, item, outputs
        check_restored(self._name, len(begun) - len(half_used), failures)
        found = [half_used[key] for key in begun if key in half_used]
        later = tuple(field for *_, item, _ in found for field in (item.key, begun[item.key]))
        yield Restored((entry.trail, later))
        for block, slot, item, outputs in found:
            taken, later = later[1], later[2:]
            yield from self._flatten(block, slot, item, entry.trail, outputs, taken, later)
