"""A stream as a source: asks its readers for a block each in turn, and keeps their marks."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from aioloader._engine.protocols import Item, Restored, Signal, Step, Worker
from aioloader._engine.queue import StageQueue
from aioloader._engine.work import Block, Job, Outcome, Route
from aioloader._plan.cursor import ReaderMark, SourceProgress
from aioloader._plan.held import Fetched, Held, Origin, Start
from aioloader._plan.sampling import check_agreement, gather
from aioloader._runners.inline import run_to_end
from aioloader._sources.reader import ReaderSettings, Request, StreamReader
from aioloader._util.errors import warn


class ReadStep(Step):
    whole = fetches = True
    skippable = False

    def __init__(self, readers: Sequence[StreamReader], queues: Sequence[StageQueue]) -> None:
        super().__init__(("fetch",), queues[0])
        self._readers, self._queues = readers, queues

    def queues_for(self, block: Block, slots: Sequence[int]) -> Mapping[StageQueue, Sequence[int]]:
        return {self._queues[block.reader or 0]: slots}

    def run(self, job: Job, worker: Worker) -> Outcome:
        return run_to_end(self.run_async, job, worker)

    async def run_async(self, job: Job, worker: Worker) -> Outcome:
        return await self._readers[job.block.reader or 0].read(worker, job.block.request)


class StreamSource:
    def __init__(
        self,
        readers: Sequence[StreamReader],
        settings: ReaderSettings,
        route: Route,
        seed: int | None,
        wanted: set[Any],
    ) -> None:
        progress = settings.cursor.progress.source
        self._readers, self.progress, self._route = readers, progress, route
        self._settings, self._seed, self._wanted = settings, seed, wanted
        self._numbers = itertools.count()
        self._planned = [0] * len(readers)
        """Each reader's blocks that have not gone on yet."""
        self._again: dict[int, bool] = {}
        """By block, whether later stages had held its items, for those that are read again."""
        self._round = max(mark.round for mark in progress.streams)
        self.round_size: int | None = None
        begun = any(mark.items for mark in progress.streams)
        self._compared = len(readers) == 1 or begun or settings.cursor.pipe_seed is not None
        self._agreed = False

    def blocks(self) -> Iterator[Block | Signal]:
        held: Held | None = self._settings.cursor.progress.held
        if held is not None:
            yield from self._read_again(held)
        for reader, mark in enumerate(self.progress.streams if held is None else ()):
            if mark.ended and mark.snapshot is not None and mark.snapshot.ended:
                block = self._block(reader, Request(0, ()))  # for its state to reach the next pass
                self._again[block.number] = True
                yield block
        turn, count, before = self.progress.turn, len(self._readers), None
        while True:
            marks = self.progress.streams
            order = (number % count for number in range(turn, turn + count))
            live = [n for n in order if not marks[n].ended or marks[n].round < self._round]
            if live:
                # Out of order, a reader that is stalled must not take up the others' room.
                in_order = self._settings.cursor.in_order
                reader = live[0] if in_order else min(live, key=self._planned.__getitem__)
                turn = reader + 1
                yield self._block(reader, Request(self._round))
            elif not self._settings.sampling.endless:
                return
            elif any(self._planned):
                yield Signal.WAIT
            else:
                total = sum(mark.items for mark in marks)
                if total == (before or 0):
                    raise RuntimeError(
                        "steps= needs another round of the data, and the stream gave no item; "
                        "it must start afresh each time that it is iterated"
                    )
                self.round_size, before = total - (before or 0), total
                self._round, turn = self._round + 1, 0

    def _block(self, reader: int, request: Request) -> Block:
        self._planned[reader] += 1
        return Block(next(self._numbers), self._route, [], (), request=request, reader=reader)

    def _read_again(self, held: Held) -> Iterator[Block | Signal]:
        """First what later stages held, and then the rest of the block that they were taking."""
        count = len(self._readers)
        stride = count * self._settings.sampling.world

        def numbers(positions: Any, reader: int) -> list[int]:
            return [position // stride for position in positions if position % count == reader]

        last = held.pending[0] % count if held.pending else 0
        for wanted, readers in ((True, range(count)), (False, [last])):
            for reader in readers:
                pending = numbers(held.pending, reader)
                again = numbers(self._wanted, reader) if wanted else pending
                block = self._block(reader, Request(0, again, pending))
                self._again[block.number] = wanted
                yield block
            while self._again:  # so that nothing overtakes them under in_order=False
                yield Signal.WAIT

    def taken(self, block: Block) -> SourceProgress:
        reader, marks, mark = block.reader or 0, list(self.progress.streams), block.mark
        self._planned[reader] -= 1
        if self._again.pop(block.number, None) is not None:
            marks[reader] = mark
            self.progress = self.progress._replace(streams=tuple(marks))
            return self.progress
        if mark is not None:
            if not marks[reader].ended or mark.round > marks[reader].round:
                marks[reader] = mark
            self._check_ranks(reader, mark)
        self.progress = SourceProgress(streams=tuple(marks), turn=(reader + 1) % len(marks))
        if not self._compared and all(reader.opening is not None for reader in self._readers):
            self._compared = True
            self._warn_of_repeats()
        return self.progress

    def entries(self, block: Block) -> Iterator[tuple[int, Item | Restored]]:
        wanted = self._again.get(block.number)
        before = self.progress if wanted is None else self._settings.cursor.progress.source
        snapshot = before.streams[block.reader or 0].snapshot
        progress = self.taken(block)
        fetched = Fetched(
            block.positions, block.indices, block.read_at, False, block.reader, snapshot
        )
        origins = [Origin(fetched, slot) for slot in block.slots]
        if wanted is False:
            yield -1, Restored(Start(progress, origins, 0))
        for slot, origin in enumerate(origins):
            trail = None if wanted else Start(progress, origins, slot + 1)
            yield slot, Item(None, origin, origin, origin, 0.0, trail)

    def _check_ranks(self, reader: int, mark: ReaderMark) -> None:
        if not self._agreed:
            self._agreed, settings = True, self._settings
            facts = {
                "seed": self._seed,
                "epoch": settings.cursor.epoch,
                f"digest of item {mark.items} of worker {reader}'s stream": mark.last,
            }
            check_agreement(gather(settings.sampling, facts))

    def _warn_of_repeats(self) -> None:
        first = self._readers[0].opening
        alike = bool(first) and all(reader.opening == first for reader in self._readers)
        silent = not any(reader.asked for reader in self._readers)
        if alike or (silent and any(mark.items for mark in self.progress.streams)):
            count = len(self._readers)
            warn(
                f"none of the {count} copies of this iterable dataset seems to take only its own "
                f"share, so every item repeats {count} times, unless it picks them at random. "
                "Split it by torch.utils.data.get_worker_info(), or use one worker"
            )
