"""Runs jobs: the only place that calls the dataset, the transform and the collate function."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from operator import itemgetter
from time import perf_counter, thread_time
from types import CoroutineType
from typing import Any

from aioloader._engine import collate
from aioloader._engine.board import Board
from aioloader._engine.buffers import LARGE_BYTES, Buffers, Rows
from aioloader._engine.placement import Placement
from aioloader._engine.streams import Reader
from aioloader._engine.work import Batch, Job, Outcome, Step
from aioloader._isolation import handles
from aioloader._isolation.rng_context import RNG_CONTEXT, RngContext
from aioloader._isolation.worker_state import WorkerState
from aioloader._options import Options
from aioloader._runners.executors import Remote
from aioloader._seeds import derive
from aioloader._tree import size_of

_OUTLIER_SECONDS = 2e-4
_OVERRUN = 3
"""A chunk that takes this many times its target gives the rest of its samples back."""


class Steps:
    def __init__(self, options: Options, board: Board, key: int, batching: bool) -> None:
        self.options, self._board, self._batching = options, board, batching
        self._keys = {
            name: derive(key, name) for name in ("fetch", "transform", "batch", "collate")
        }
        self.buffers = Buffers(options.max_buffer_bytes)
        self.placement = Placement(options)
        default = batching and collate.is_default(options.collate_fn)
        self._collator = collate.Collator(self.buffers) if default else None
        self.batched = False
        self.readers: list[Reader] = []
        self.readers_on_threads = False
        self.remote: Remote | None = None
        self.turns: list[handles.Turn] = []
        self.serial_functions = False

    def perform(self, job: Job, kit: WorkerState, wait: Callable[[Any], Any]) -> Outcome:
        """Run `job` on this thread. `wait` blocks for a future's result, unless the pass stops."""
        cpu = thread_time()
        if self.turns and (job.step.stage == "fetch" or self.serial_functions):
            with handles.taking(self.turns):
                outcome = self._attempt(job, kit, wait)
        else:
            outcome = self._attempt(job, kit, wait)
            while kit.copy is not None and kit.copy.unshare_handles() and job.step.stage == "fetch":
                outcome = self._attempt(job, kit, wait)
        outcome.ended, outcome.cpu = perf_counter(), thread_time() - cpu
        return outcome

    def collates_lightly(self, batch: Batch) -> bool:
        """Whether collating `batch` costs less than passing it, and the GIL, to another thread."""
        size = (self._board.sample_bytes or LARGE_BYTES) * len(batch.indices)
        return self._collator is not None and size < LARGE_BYTES and not self.placement.active

    def fetch(self, dataset: Any, batch: Batch, slot: int) -> Any:
        """Begin an async fetch of one sample, for the caller to await."""
        RNG_CONTEXT.set(
            RngContext(self._keys["fetch"], batch.positions[slot], self.options.isolate_rng)
        )
        return dataset[batch.indices[slot]]

    async def perform_async(self, job: Job, kit: WorkerState) -> Outcome:
        batch = job.batch
        if job.step is Step.COLLATE:
            return self._attempt(job, kit, Future.result)
        if job.step is Step.READ:
            values = await self.readers[0].aread(kit, batch)
        elif job.step is Step.FETCH_BATCH:
            self._enter("batch", batch)
            values = self._split(await kit.dataset.__getitems__(list(batch.indices)), batch)
        elif self.batched:
            self._enter("fetch", batch, job.slots[0])
            values = [_only(await kit.dataset.__getitems__([batch.indices[job.slots[0]]]))]
        else:
            values = [await self.fetch(kit.dataset, batch, job.slots[0])]
        return self._sized(job, values)

    def _attempt(self, job: Job, kit: WorkerState, wait: Callable[[Any], Any]) -> Outcome:
        batch, step = job.batch, job.step
        try:
            if step is Step.FETCH:
                if type(kit.dataset) in (list, tuple, range) and len(job.slots) > 1:
                    # None of the user's code runs, so there is nothing to seed or time.
                    with contextlib.suppress(LookupError, TypeError):
                        indices = itemgetter(*job.slots)(batch.indices)
                        return self._sized(job, list(itemgetter(*indices)(kit.dataset)))
                fetch = kit.dataset.__getitem__ if not self.batched else _one_of(kit.dataset)
                return self._each(job, fetch, batch.indices, self.options.transform is None)
            if step is Step.TRANSFORM:
                if self.remote is None:
                    return self._each(job, kit.transform, batch.items, True)
                return self._remotely(job, self.remote, kit.transform, wait)
            if step is Step.COLLATE:
                return self._finished(self._collate(batch, kit))
            if step is Step.GATHER:
                return self._finished(collate.gather(kit.dataset, batch.indices, self.buffers))
            if step is Step.READ:
                return self._sized(job, self.readers[batch.stream or 0].read(kit, batch))
            self._enter("batch", batch)
            return self._sized(
                job, self._split(kit.dataset.__getitems__(list(batch.indices)), batch)
            )
        except BaseException as error:
            return Outcome((), error)

    def _enter(self, name: str, batch: Batch, slot: int = 0) -> RngContext:
        position = batch.positions[slot] if batch.positions else -1
        scope = RngContext(self._keys[name], position, routed=self.options.isolate_rng)
        RNG_CONTEXT.set(scope)
        return scope

    def _each(
        self, job: Job, function: Callable[[Any], Any], inputs: Sequence[Any], final: bool
    ) -> Outcome:
        batch, board = job.batch, self._board
        scope, positions = self._enter(job.step.stage, batch), batch.positions
        rows = self._rows(job) if final else None
        values: list[Any] = []
        slow: list[tuple[float, int]] = []
        append, clock, outlier = values.append, perf_counter, _OUTLIER_SECONDS
        last = clock()
        expected = (job.lane.tuned.cost or 0.0) * len(job.slots)
        deadline = last + _OVERRUN * max(job.lane.chunk_seconds, expected)
        try:
            for slot in job.slots:
                scope.position = positions[slot]
                scope.made = None
                if rows is None:
                    append(function(inputs[slot]))
                else:
                    append(rows.place(slot, function(inputs[slot])))
                now = clock()
                if now - last > outlier:
                    if now - last > board.meters.slow_from:
                        slow.append((now - last, slot))
                    if now > deadline or board.stopped:
                        break
                last = now
        except BaseException as error:
            return Outcome(values, error)
        outcome = self._sized(job, values)
        outcome.slow = slow
        return outcome

    def _rows(self, job: Job) -> Rows | None:
        batch = job.batch
        if self._collator is None or (self.options.guarded and job.step is Step.FETCH):
            return None  # a fetch that was given up on must not write into a delivered batch
        if (
            batch.rows is None
            and (self._board.sample_bytes or 0) * len(batch.indices) >= LARGE_BYTES
        ):
            with self._board.lock:
                batch.rows = batch.rows or Rows(self.buffers, len(batch.indices))
        return batch.rows  # type: ignore[no-any-return]

    def _remotely(self, job: Job, remote: Remote, transform: Any, wait: Any) -> Outcome:
        samples = [job.batch.items[slot] for slot in job.slots]
        positions = [job.batch.positions[slot] for slot in job.slots]
        try:
            future = remote.submit(transform, samples, self._keys["transform"], positions)
            values, error, seconds = remote.unpack(wait(future))
        except Exception as broken:
            # The executor failed, not a sample, so on_error must not hide it.
            broken.add_note("aioloader: raised by the executor of the transform stage")
            self._board.fail(broken)
            return Outcome(())
        return Outcome(values, error, computed=seconds)

    def _sized(self, job: Job, values: Any) -> Outcome:
        if not (isinstance(values, list) and values):
            return Outcome(values)
        if type(values[0]) is CoroutineType:
            _refuse_coroutines(values)
        return Outcome(values, bytes=self.sample_size(job, values))

    def sample_size(self, job: Job, values: Sequence[Any]) -> int:
        """Measure a sample now and then, so the look-ahead knows sizes before a batch is done."""
        due = job.batch.number % 8 == 0 and (job.step is Step.READ or 0 in job.slots)
        return size_of(values[0]) if due or self._board.sample_bytes is None else 0

    def _split(self, samples: Any, batch: Batch) -> Any:
        if type(samples) is CoroutineType:
            _refuse_coroutines([samples])
        if self.options.transform is None:
            return samples  # it may be a batch already, for the collate function alone
        if not isinstance(samples, list | tuple) or len(samples) != len(batch.indices):
            raise TypeError(
                "transform= works on samples, so __getitems__ must return a list with one for each "
                f"index; for {len(batch.indices)} indices it returned {samples!r:.80}"
            )
        return list(samples)

    def _collate(self, batch: Batch, kit: WorkerState) -> Any:
        samples, batch.items = batch.items, None
        if batch.dropped:
            samples = [sample for slot, sample in enumerate(samples) if slot not in batch.dropped]
        self._enter("collate", batch)
        if self._collator is not None:
            return self._collator(samples, batch.rows)
        return kit.collate(samples if self._batching else samples[0])

    def _finished(self, value: Any) -> Outcome:
        size = size_of(value)
        return Outcome(self.placement.send(value), bytes=size)


def _one_of(dataset: Any) -> Callable[[Any], Any]:
    return functools.partial(lambda fetch, index: _only(fetch([index])), dataset.__getitems__)


def _only(samples: Any) -> Any:
    if not isinstance(samples, list | tuple) or len(samples) != 1:
        raise TypeError(
            "on_error needs __getitems__ to return a list with one sample for each index; "
            f"for one index it returned {samples!r:.80}"
        )
    return samples[0]


def _refuse_coroutines(values: list[Any]) -> None:
    for value in values:
        if type(value) is CoroutineType:
            value.close()
    raise TypeError(
        "a plain function returned a coroutine. A dataset that wraps an async dataset needs an "
        "`async def __getitem__` of its own, which awaits the inner one"
    )
