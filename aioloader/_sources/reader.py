"""Reads one worker's copy of a stream, a block at a time, from where a checkpoint left it.

There is one implementation for both kinds of stream. For a blocking one it never suspends.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from aioloader._engine.protocols import Worker
from aioloader._engine.work import Outcome, Read
from aioloader._plan import libraries, own_state
from aioloader._plan.cursor import Cursor, ReaderMark, Snapshot
from aioloader._plan.sampling import Sampling
from aioloader._rng.contexts import RNG_CONTEXT, RngContext, WorkerRngContext
from aioloader._rng.stream_draws import ItemRngContext
from aioloader._sources.probe import Closer, first_digests
from aioloader._sources.refills import Refills
from aioloader._tuning.pacer import Pacer
from aioloader._util.digests import digest
from aioloader._util.errors import annotated
from aioloader._util.sizes import size_of_all
from aioloader._util.tree import fingerprints

_DIGESTED_FIRST = 64
_DIGESTED_EVERY = 16
_LONGEST_NAP = 0.1

_END: Any = object()
_log = logging.getLogger("aioloader")


class Unrepeatable(Exception):
    """Ends the pass, as a `RuntimeError`."""


class ReaderSettings(NamedTuple):
    """What all the readers of a pass share."""

    sampling: Sampling
    cursor: Cursor
    readers: int
    awaited: bool
    routed: bool
    resumed: bool
    loaded: bool
    """The loader has been given a state, for this pass or an earlier one."""
    deferred: bool
    persistent: bool
    probe: bool
    snapshot_every: int
    pacer: Pacer | None


class Request(NamedTuple):
    """What a block asks of its reader."""

    round: int
    again: Collection[int] | None = None
    """The numbers of delivered items to give again, in place of new ones."""
    keep: Collection[int] = ()
    """The numbers of those that the next request will ask for."""


class StreamReader:
    """Used by one worker only."""

    def __init__(self, number: int, start: ReaderMark, settings: ReaderSettings) -> None:
        self._number, self._start, self._settings = number, start, settings
        self._sampling = settings.sampling
        self._worker: Any = None
        self._dataset: Any = None
        self._iterator: Any = None
        self._context: RngContext = self._worker_context()
        self._keyed: ItemRngContext | None = None
        self._count = self._round = self._blocks = 0
        """Items that this rank has had from the stream."""
        self._group: list[Any] = []
        self._kept: dict[int, Any] = {}
        self._ended = self._may_be_spent = self._deferred = self._saves = self._digests = False
        self._verified = not start.items
        self._snapshot = start.snapshot
        self._digest, self._last = 0, _END
        self._expected: list[int] = []
        self._refills: Refills | None = None
        self.asked = False
        """Whether the stream looked at its worker info, as one that shards must."""
        self.opening: list[tuple[str, bytes]] | None = None
        """A digest of the first block, to compare with the other readers'."""

    def _worker_context(self) -> RngContext:
        seed = self._settings.cursor.reader_seed
        return WorkerRngContext(seed, self._number, routed=self._settings.routed)

    async def read(self, worker: Worker, request: Request) -> Outcome:
        items: list[Any] = []
        began = time.perf_counter()
        try:
            if self._worker is None:
                await self._open(worker, request)
            RNG_CONTEXT.set(self._context)
            if not self._verified:
                await self._replay({*(request.again or ()), *request.keep})
            if request.again is not None:
                numbers = sorted(request.again)
                items = [self._kept.pop(number) for number in numbers]
                mark = self._start._replace(snapshot=self._snapshot)
                return self._outcome(items, numbers, mark, 0.0)
            while self._round < request.round:
                await self._take(self._count + 1, [])  # it is at its end, but may not know yet
                self._next_round()
            moves = not self._ended
            await self._take(self._count + self._sampling.block, items)
            return self._complete(items, moves, time.perf_counter() - began)
        except Unrepeatable as refusal:
            return Outcome((), error=RuntimeError(*refusal.args), fatal=True)
        except GeneratorExit:
            raise
        except BaseException as error:
            return self._abort(error, request)

    async def _open(self, worker: Worker, request: Request) -> None:
        settings, start = self._settings, self._start
        self._worker, self._dataset = worker, (dataset := worker.state.dataset)
        options = worker.state.isolation.options
        if (settings.awaited or options.num_workers != 0) and not options.imitates:
            self._refills = Refills()
        inherited = worker.state.take_init_context()
        if worker.state.draws is not None:
            self._context = worker.state.draws
        elif own_state.is_stateful(dataset):
            # Draws are keyed by item, since a restored stream does not replay earlier ones.
            key = self._context.seed("rng", "items")
            self._context = self._keyed = ItemRngContext(key, settings.routed)
        elif inherited is not None and not self._sampling.split:
            self._context = inherited  # as in DataLoader, seeds set by worker_init_fn apply
        if libraries.is_pipe(dataset):
            rank, world = settings.cursor.share or (0, 1)
            instances, instance = settings.readers * world, self._number * world + rank
            libraries.set_up_pipe(dataset, settings.cursor.pipe_seed, instances, instance)
        if settings.loaded and not settings.resumed:
            libraries.forget_position(dataset)
        self._saves = not (options.patched or libraries.omits_buffer(dataset))
        snapshot = start.snapshot if settings.loaded else None
        self._digests = not options.imitates
        if start.items and not self._saves:
            snapshot = self._snapshot = None
            _log.warning(
                "reading %d items of the stream again, since its state leaves out its shuffle "
                "buffer. To resume at once, shuffle with transform=[Shuffle(n)] instead",
                start.items,
            )
        self._deferred = settings.deferred and snapshot is None
        if self._snapshot is None and settings.persistent and self._saves:
            # This copy may have been through other passes, so a replay must start from here.
            state = own_state.save_at_rest(dataset, settings.routed)
            self._snapshot = None if state is None else Snapshot(0, state, ended=True)
        if snapshot is None and settings.probe and not (start.ended or self._deferred):
            await self._probe()
        RNG_CONTEXT.set(self._context)
        self._may_be_spent = settings.loaded and self._keyed is not None
        if snapshot is not None:
            self._restore(snapshot)
        elif start.ended and request.again is None and not self._sampling.endless:
            self._count, self._ended, self._verified = start.items, True, True
        else:
            self._begin()

    def _restore(self, snapshot: Snapshot) -> None:
        self._count, self._round, self._digest = snapshot.items, snapshot.round, snapshot.digest
        if snapshot.ended:
            start, routed = self._start, self._settings.routed
            self._deferred = own_state.load_at_rest(self._dataset, snapshot.dataset, routed)
            self._ended = bool(
                snapshot.items or snapshot.round or (start.ended and not start.items)
            )
            if not self._ended:  # it is from the end of the pass before
                if self._worker.state.dataset_epoch is not None:
                    self._dataset.set_epoch(self._worker.state.dataset_epoch)
                self._begin()
                return
        else:
            self._hold(own_state.begin_at(self._dataset, snapshot.dataset, snapshot.iterator))
            self._may_be_spent = False
        if self._keyed is not None and not snapshot.ended:
            self._keyed.resume(snapshot.generators, snapshot.first, snapshot.opening)
        elif snapshot.generators is not None:
            self._context.load(snapshot.generators)

    def _begin(self) -> None:
        self._hold(self._watched(own_state.begin)(self._dataset))

    def _watched(self, function: Callable[..., Any]) -> Callable[..., Any]:
        state = self._worker.state
        return state.watched(state.isolation.of_dataset, function)  # type: ignore[no-any-return]

    def _hold(self, iterator: Any) -> None:
        self._worker.forget(Closer(self._iterator))
        self._iterator = iterator
        if iterator is not self._dataset:
            self._worker.adopt(Closer(iterator))

    def _next_round(self) -> None:
        self._round, self._ended = self._round + 1, False
        self._may_be_spent = self._settings.loaded and self._keyed is not None
        self._begin_again()

    def _begin_again(self) -> None:
        libraries.forget_position(self._dataset)
        if self._keyed is not None:
            self._keyed.begin_round()
        self._begin()

    async def _probe(self) -> None:
        keyed = ItemRngContext(self._context.key, True) if self._keyed else None
        context, awaited = keyed or self._worker_context(), self._settings.awaited
        self._expected = await first_digests(self._dataset, context, awaited, self._pace)

    async def _replay(self, wanted: set[int]) -> None:
        """Read up to the mark, keeping the `wanted` items, and check that they came as before."""
        start = self._start
        replays = self._count < start.items
        while self._count < start.items:
            if self._worker.stopping:
                raise Unrepeatable("stopped")
            if self._ended and self._round < start.round:
                self._next_round()
            elif self._ended:
                raise Unrepeatable(
                    f"cannot resume: the stream ended after {self._count} items, and "
                    f"{start.items} had been delivered when the state was saved"
                )
            first, items = self._count, list[Any]()
            await self._take(min(start.items, first + _DIGESTED_EVERY), items)
            self._kept |= {n: item for n, item in enumerate(items, first) if n in wanted}
            if self._settings.awaited:
                await asyncio.sleep(0)
        if start.ended and self._round == start.round:
            with contextlib.suppress(Exception):  # it may have ended by an error
                if not self._ended or replays:
                    await self._take(self._count + 1, [])
                    self._snapshot = self._take_snapshot() if self._saves else None
            self._ended = True
        self._verified = True
        last = None if start.last is None or self._last is _END else digest(self._last)
        known = replays and start.digest is not None
        if known and (start.digest != self._digest or last not in (None, start.last)):
            raise Unrepeatable(
                f"cannot resume: the stream's first {start.items} items are not those that it gave "
                "before the state was saved. Seed whatever shuffles it, set the same epoch, or "
                "give it state_dict() and load_state_dict(). If they are the same samples, with "
                "other noise or rounding, delete the key 'digests' from the state"
            )

    async def _take(self, count: int, items: list[Any]) -> None:
        """Add this rank's items to `items`, until it has had `count` or the stream ends.

        Ranks read the stream in groups of one item each, so they all end at the same step.
        """
        sampling, keyed, group = self._sampling, self._keyed, self._group
        world, awaited, pacer = sampling.world, self._settings.awaited, self._settings.pacer
        step, refills = self._watched(next), self._refills
        while self._count < count and not self._ended:
            number = self._count * world + len(group)
            if keyed is not None:
                keyed.begin_item(number)
            if pacer is not None:
                await self._pace()
            item = await anext(self._iterator, _END) if awaited else step(self._iterator, _END)
            if self._deferred or (item is _END and self._may_be_spent):
                # That was the rest of the iteration that its state came from, not a new one.
                self._deferred = self._may_be_spent = False
                if self._iterator is not self._dataset:
                    await Closer(self._iterator).quietly(awaited)
                self._begin_again()
                continue
            if item is _END:
                self._ended = True
                if not (
                    group and (sampling.pads or (not sampling.even and sampling.rank < len(group)))
                ):
                    group.clear()
                    return
            else:
                if refills is not None and refills.active:
                    item = refills.keep(item)
                self._last, self._may_be_spent = item, False
                if keyed is not None:
                    keyed.end_item()
                if self._digests and (number < _DIGESTED_FIRST or not number % _DIGESTED_EVERY):
                    self._note(number, item)
                if world > 1:
                    group.append(item)
                    if len(group) < world:
                        continue
            if group:
                item = group[sampling.rank % len(group)]
                group.clear()
            self._count += 1
            items.append(item)

    def _note(self, number: int, item: Any) -> None:
        own = digest(item)
        self._digest = digest(own, self._digest)
        if number < len(self._expected) and not self._round and own != self._expected[number]:
            raise Unrepeatable(
                f"shard= needs a stream that gives every rank the same items, and item {number} "
                "of this one differed between two readings, so the ranks would repeat some "
                "samples and miss others. Seed whatever shuffles it, or move that and any "
                "augmentation to transform=, as in transform=[Shuffle(1000), augment]"
            )

    async def _pace(self) -> None:
        pacer = self._settings.pacer
        while pacer and not (pacer.try_start(now := time.perf_counter()) or self._worker.stopping):
            nap = max(0.0, min(pacer.due - now, _LONGEST_NAP))
            await asyncio.sleep(nap) if self._settings.awaited else time.sleep(nap)

    def _complete(self, items: list[Any], moved: bool, seconds: float) -> Outcome:
        if len(items) < self._sampling.least:
            items = []
        self._blocks += 1
        every = self._settings.snapshot_every
        due = self._ended or (every and not self._blocks % every)
        if due and moved and self._saves:
            self._snapshot = self._take_snapshot() or self._snapshot
        if self._ended and self._settings.loaded:
            libraries.forget_position(self._dataset)
        if self._settings.readers > 1 and self.opening is None:
            identity = self._worker.state.identity
            self.asked = identity is not None and identity.asked
            self.opening = list(fingerprints(items)) if self.asked else []
        last, self._last = (
            digest(self._last) if self._digests and self._last is not _END else None,
            _END,
        )
        mark = ReaderMark(self._count, self._snapshot, self._ended, self._round, self._digest, last)
        return self._outcome(items, range(self._count - len(items), self._count), mark, seconds)

    def _take_snapshot(self) -> Snapshot | None:
        keyed, iterator, position = self._keyed, self._iterator, self._count * self._sampling.world
        has_own = iterator is not self._dataset and own_state.is_stateful(iterator)
        if keyed is None and not has_own:
            return None
        if keyed is not None:
            if keyed.opening and keyed.first == position - 1 and not self._ended:
                return None  # one item does not show whether those draws were its own
            keyed.begin_item(position)
        return Snapshot(
            self._count,
            own_state.save(self._dataset) if keyed else None,
            own_state.save(iterator) if has_own and not self._ended else None,
            self._ended,
            self._round,
            self._digest,
            self._context.dump(),
            (keyed.first or 0) if keyed else 0,
            keyed.opening if keyed and not self._ended else frozenset(),
        )

    def _outcome(self, items: list[Any], numbers: Any, mark: Any, seconds: float) -> Outcome:
        readers = self._settings.readers
        stride, first = self._sampling.world * readers, self._sampling.rank * readers + self._number
        if isinstance(numbers, range):
            positions: Any = range(first + numbers.start * stride, numbers.stop * stride, stride)
        else:
            positions = [first + number * stride for number in numbers]
        return Outcome(
            items, size_of_all(items, seconds), read=Read(list(numbers), positions, mark)
        )

    def _abort(self, error: BaseException, request: Request) -> Outcome:
        """As in DataLoader, the items of a block that was being filled go with the error."""
        # A generator that has raised is finished. Another iterator may go on.
        frames = (getattr(self._iterator, name, True) for name in ("gi_frame", "ag_frame"))
        self._ended = self._ended or self._iterator is None or None in frames
        self._last = _END
        mark = ReaderMark(self._count, self._snapshot, self._ended, self._round)
        if not self._verified and (self._ended or request.again is not None):
            where = f"in the fetch stage, while reading worker {self._number}'s stream again"
            return Outcome((), error=annotated(error, where), fatal=True)
        return Outcome((), error=error, read=Read([], (), mark if self._verified else self._start))
