"""`Shards` or a `Mix` as a source. One worker reads its records in order, a block at a time."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Coroutine, Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from aioloader._engine.protocols import Item, Notice, Restored, Signal, Step, Worker
from aioloader._engine.queue import StageQueue
from aioloader._engine.work import Action, Block, Fault, Job, Outcome, Read, Route
from aioloader._options import Options
from aioloader._plan.cursor import Cursor, SourceProgress
from aioloader._plan.held import Fetched, Held, Origin, Start
from aioloader._plan.pieces import Address, PartProgress, ShardProgress
from aioloader._rng.contexts import RngContext
from aioloader._shape import Sharded, is_sharded, is_stream
from aioloader._sources.shards.background import Background, Stopped
from aioloader._sources.shards.fetching import FetchingReading
from aioloader._sources.shards.interleave import Interleaver
from aioloader._sources.shards.lanes import Sample, Share, WeightedPart
from aioloader._sources.shards.parts import (
    Broken,
    Fetch,
    IndexReading,
    OneFile,
    Setting,
    StreamReading,
)
from aioloader._stages.map import await_each, run_each
from aioloader._util.seeds import derive
from aioloader._util.sizes import size_of_all

_MOST_BYTES_AHEAD = 128 << 20


class Request(NamedTuple):
    """What a block asks of the reader."""

    size: int
    again: Sequence[int] | None = None
    """The positions of samples to give again, in place of new ones."""


class Reached(NamedTuple):
    """A block's mark: where the reader stood after it."""

    progress: ShardProgress
    ended: bool = False
    round_size: int | None = None
    broken: tuple[Address, Broken] | None = None
    """A record that failed. It has a block to itself, so a checkpoint is before or after it."""


def interleaver(
    dataset: Sharded, start: ShardProgress, share: Share, setting: Setting
) -> Interleaver:
    """`setting` is for the whole dataset. Each part gets a share of its memory."""
    parts, weights, size = [], dataset.proportions, dataset.size_of_sample
    least = min(filter(None, weights))  # A part with no weight may have samples to give again.
    leaves = zip(dataset.leaves, dataset.leaf_paths, dataset.file_counts, weights, strict=True)
    for number, (leaf, path, files, weight) in enumerate(leaves):
        own = setting._replace(
            number=number,
            seed=derive(start.seed, "part", start.key(number)),
            most_bytes=setting.most_bytes * (weight or least) / sum(weights),
            label="/".join(map(repr, path)) or "0",
        )
        indexed = IndexReading if size is None else FetchingReading
        kind = StreamReading if is_stream(leaf) else indexed
        part = leaf.open_part(own) if is_sharded(leaf) else OneFile(kind, leaf, own)
        parts.append(WeightedPart(part, own.label, files, weight))
    return Interleaver(parts, size, start, share)


def iterate(dataset: Sharded) -> Iterator[Any]:
    """The samples in order, outside a loader that plans them. Workers each take a share."""
    info, background = get_worker_info(), Background()
    share = Share(info.id, info.num_workers, False) if info else Share(0, 1, False)
    start = ShardProgress(0, False, (PartProgress(),) * len(dataset.leaves))
    setting = Setting(0, 0, False, False, _MOST_BYTES_AHEAD, background)
    with contextlib.closing(interleaver(dataset, start, share, setting)) as reader:
        try:
            for _, _, value in filter(None, reader.samples()):
                if type(value) is Broken:
                    raise value.take_error()
                if type(value) is not Fetch:
                    yield value
                elif value.awaited:
                    part = dataset.leaves[value.part]
                    yield background.wait(background.submit(value.awaited_of, part))
                else:
                    yield value.of(dataset.leaves[value.part])
        finally:
            background.stop()


class ShardStep(Step):
    whole = fetches = True
    skippable = False

    def __init__(
        self, queue: StageQueue, cursor: Cursor, options: Options, background: Background, unit: int
    ) -> None:
        """A block may end after any multiple of `unit` samples."""
        super().__init__(("fetch",), queue)
        start = cursor.progress.source.shards
        assert start is not None
        self._start = start
        self._share = Share(cursor.rank, cursor.world, cursor.counts_steps, not options.even)
        most_bytes = min(options.max_buffer_bytes / 4, _MOST_BYTES_AHEAD)
        self._setting = Setting(0, 0, start.shuffled, options.isolate_rng, most_bytes, background)
        self._held: Held | None = cursor.progress.held
        self._reader: Interleaver | None = None
        self._samples: Iterator[Sample | None] = iter(())
        self._kept: dict[int, Sample] = {}
        self._unit, self._streak = unit, 0

    def run(self, job: Job, worker: Worker) -> Outcome:
        began, request = perf_counter(), job.block.request
        try:
            reader = self._reader or self._open(worker, request)
            if request.again is None:
                samples, mark = self._take(reader, request.size)
            else:
                samples, mark = [self._kept.pop(at) for at in request.again], Reached(self._start)
        except (Exception, Stopped) as error:
            return Outcome((), error=error, fatal=True)
        positions, addresses, values = (
            map(list, zip(*samples, strict=True)) if samples else ([], [], [])
        )
        size = size_of_all(values, perf_counter() - began)
        return Outcome(values, size, read=Read(addresses, positions, mark))

    def _open(self, worker: Worker, request: Request) -> Interleaver:
        reader = interleaver(worker.state.dataset, self._start, self._share, self._setting)
        self._reader, again = reader, iter(list[Sample]())
        worker.adopt(reader)
        saved: dict[int, Address] = {}
        if self._held is not None:
            fetched, needed = self._held.fetches[0], {*(request.again or ()), *self._held.pending}
            saved = dict(zip(fetched.positions, fetched.indices, strict=True))
            again = reader.reopen([address for at, address in saved.items() if at in needed])
        self._samples = reader.samples()
        self._kept = {
            at: (at, saved[at]._replace(name=a.name, rows=a.rows), value) for at, a, value in again
        }
        return reader

    def _take(self, reader: Interleaver, count: int) -> tuple[list[Sample], Reached]:
        """Read a block. Blocks start small in each round, because a resume at another world size
        gives the rest of a block before anything unread, whichever round that is from.
        """
        samples: list[Sample] = []
        ended, broken, unit, rounds = True, None, self._unit, reader.rounds
        count = min(count, max(self._streak // unit, 1) * unit)
        for sample in self._samples:
            if sample is not None and type(sample[2]) is Broken:
                broken = sample[1], sample[2]
            elif sample is not None:
                samples.append(sample)
            full = len(samples) == count or (not len(samples) % unit and reader.rounds > rounds)
            if broken or (samples and (full or sample is None)):
                ended = False
                break
        self._streak = 0 if reader.rounds > rounds else self._streak + len(samples)
        return samples, Reached(reader.progress(), ended, reader.round_size, broken)


class PartFetchStep(Step):
    """Fetches the samples of a `Mix`'s map-style parts: those that block, or those that await."""

    def __init__(self, queue: StageQueue, options: Options, key: int) -> None:
        super().__init__(("fetch",), queue)
        self.retries, self._routed = options.retries, options.isolate_rng
        self._key = derive(key, "fetch")

    fetches = True

    def run(self, job: Job, worker: Worker) -> Outcome:
        state = worker.state
        read = state.watched(state.isolation.of_dataset, _item)
        fetch = functools.partial(_fetched, read, state.dataset)
        context = RngContext(self._key, 0, self._routed)
        return run_each(job, worker, fetch, job.block.values, context, False)

    def run_async(self, job: Job, worker: Worker) -> Coroutine[Any, Any, Outcome]:
        fetch = functools.partial(_awaited, worker.state.dataset.leaves)
        return await_each(job, fetch, job.block.values, self._key, self._routed)


def _fetched(read: Callable[[Any, Fetch], Any], mix: Sharded, value: Any) -> Any:
    return (
        read(mix.leaves[value.part], value) if type(value) is Fetch and not value.awaited else value
    )


def _item(part: Any, fetch: Fetch) -> Any:
    return fetch.of(part)


async def _awaited(parts: Sequence[Any], value: Any) -> Any:
    return await value.awaited_of(parts[value.part]) if type(value) is Fetch else value


class ShardSource:
    def __init__(
        self,
        cursor: Cursor,
        route: Route,
        options: Options,
        wanted: set[Any],
        size: Callable[[], int],
    ) -> None:
        """`size` gives how many samples a block may have."""
        self.progress = SourceProgress(shards=cursor.progress.source.shards)
        self._route, self._options, self._size = route, options, size
        held: Held | None = cursor.progress.held
        removed = wanted.difference(held.fetches[0].positions) if held else set()
        self._lacks_samples = bool(removed)
        """Later stages held samples of a part that has since been removed from the `Mix`."""
        self._again = [] if held is None else [sorted(wanted - removed), held.pending]
        """The first blocks: what later stages held, and the rest of the block they were taking."""
        self._ended = False
        self.round_size: int | None = None

    def blocks(self) -> Iterator[Block | Signal]:
        for number in itertools.takewhile(lambda _: not self._ended, itertools.count()):
            again = self._again[number] if number < len(self._again) else None
            yield Block(number, self._route, [], (), request=Request(self._size(), again), reader=0)

    def taken(self, block: Block) -> SourceProgress:
        mark: Reached = block.mark
        self._ended, self.round_size = mark.ended, mark.round_size
        self.progress = SourceProgress(shards=mark.progress)
        return self.progress

    def restores(self, block: Block) -> bool:
        """Whether its samples were taken before the checkpoint that this pass began at."""
        return block.number < len(self._again)

    def entries(self, block: Block) -> Iterator[tuple[int, Item | Notice | Restored]]:
        progress, fetched = self.taken(block), Fetched(block.positions, block.indices)
        origins = [Origin(fetched, slot) for slot in block.slots]
        wanted = bool(self._again) and block.number == 0
        if wanted and self._lacks_samples:
            # After a notice, the stages accept that samples are missing.
            yield -1, Notice((), None)
        if self._again and block.number == 1:
            yield -1, Restored(Start(progress, origins, 0))
        for slot, origin in enumerate(origins):
            trail = None if wanted else Start(progress, origins, slot + 1)
            yield slot, Item(None, origin, origin, origin, 0.0, trail)
        if block.mark.broken is not None:
            yield -1, Notice([self._fault(*block.mark.broken)], Start(progress, (), 0))

    def _fault(self, address: Address, broken: Broken) -> Fault:
        error, options = broken.take_error(), self._options
        skips = broken.skippable and options.on_error != "raise" and options.catches(error)
        return Fault(error, Action.DROP if skips else Action.RAISE, "fetch", [address])
