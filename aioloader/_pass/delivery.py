"""One pass as its consumer sees it: which epoch, what was delivered, when to raise."""

import asyncio
import math
import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.utils.data import IterableDataset

from aioloader._engine import complaints
from aioloader._engine.errors import described
from aioloader._engine.ordered import check_fruitful
from aioloader._engine.pipeline import Batch
from aioloader._engine.protocols import Signal
from aioloader._pass.assembly import Opening
from aioloader._pass.resources import Resources
from aioloader._pass.run import Run, isolate
from aioloader._pass.spec import Spec
from aioloader._plan import libraries, own_state, ranks
from aioloader._plan.cursor import Cursor, Progress, SourceProgress
from aioloader._plan.epochs import Epochs, restore_generators
from aioloader._plan.orders import Units, open_units, unopened
from aioloader._rng.global_draws import LeakWatch
from aioloader._stats.bar import Bar
from aioloader._stats.latest import LatestPass
from aioloader._tuning import host
from aioloader._util.errors import annotated, warn
from aioloader._workers.isolation import Isolation


class Offer(NamedTuple):
    """A batch for the consumer, which counts as delivered once `cursor` has `progress`."""

    value: Any
    cursor: Cursor
    progress: Progress


class Lengths(NamedTuple):
    batches: int | None
    """For the bar."""
    promised: int | None
    """A stream's length, if `len(loader)` has been asked."""


class Pass:
    """Nothing starts before the first `next`: frameworks set the epoch after `iter()`."""

    def __init__(
        self, spec: Spec, epochs: Epochs, resources: Resources, latest: LatestPass, lengths: Lengths
    ) -> None:
        self.spec, self._epochs, self._resources, self._latest = spec, epochs, resources, latest
        self._seeds = epochs.draw_seeds(spec.subject) if epochs.resume is None else None
        self._lengths = lengths
        self.run: Run | None = None
        self.cursor: Cursor | None = None
        self._progress = Progress()
        """After the latest batch that was offered."""
        self._delivered = self._closed = self._ended = self._resumed = self._asked = False
        self._last_step: float = spec.options.steps or math.inf
        self._exhausted = False
        """The run was stopped because its last batch had been offered."""
        self._units: Units | None = None
        self._isolation: Isolation | None = None
        self._failed: Progress | None = None
        self._barren = 0
        self._bar: Bar | None = None
        self._lockstep: ranks.Lockstep | None = None
        self._leaks: LeakWatch | None = None

    def unstarted_cursor(self) -> Cursor | None:
        """The cursor to save for a pass that has begun to draw but has delivered nothing."""
        if self._delivered or self._ended or self._resumed:
            return None
        sampling, options = self.spec.sampling, self.spec.options
        # A sampler's epoch may yet be set, and a cursor made now would miss it.
        if self.cursor or self._closed or self._seeds is None or sampling.told_epoch is not None:
            return self.cursor
        cursor = self._epochs.peek(sampling).fresh(self.spec.subject, self._seeds)
        return unopened(sampling, options, cursor)

    def copy_dataset(self) -> None:
        """Have new workers see the dataset as it is now, and not as it is at the start."""
        if not self._resources.has_idle_workers:
            self._isolation = isolate(self.spec, self._resources, self._epochs.dataset_epoch)

    def start(self, wake: Callable[[], None]) -> None:
        """Plan the epoch and begin to read now, and not at the first `poll`."""
        try:
            self._start(wake, None, blocking=True).look_ahead(self._steps_left(self._progress))
        except BaseException:
            self.abort()
            raise

    def begin_wait(self) -> None:
        """Call once when the consumer asks for a batch, before `poll`."""
        if self._resources.pid != os.getpid():
            raise RuntimeError(
                "this iterator's threads did not survive the fork; iterate over the loader again"
            )
        if (run := self.run) is None or self.cursor is None:
            return
        if self._failed is not None:  # the consumer has chosen to go on without that batch
            self._commit()
            self.cursor.advance(self._failed)
            self._progress, self._failed = self._failed, None
        self.cursor.begin_read()
        run.note_step_ended()

    def poll(
        self, wake: Callable[[], None], loop: asyncio.AbstractEventLoop | None, blocking: bool
    ) -> Offer | Signal:
        """After `WAIT`, `wake` is called for any news."""
        while not self._ended:
            if self._closed or self._resources.released:
                raise RuntimeError(
                    "this iterator was closed or interrupted before its end; iterate over the "
                    "loader again, after load_state_dict(loader.state_dict()) to go on from here"
                )
            try:
                run = self.run or self._start(wake, loop, blocking)
                if not self._asked:
                    self._asked = True
                    run.note_asked()
                if self._lockstep is not None and not self._lockstep.check():
                    self._lockstep = None
                result = self._next(run)
            except BaseException:
                self.abort()
                raise
            if isinstance(result, BaseException):
                try:
                    raise result
                finally:
                    del result  # the traceback holds this frame
            if result is not None:
                return result
        return Signal.END

    def patience(self) -> float:
        """How long the consumer may wait before it polls again."""
        return self.run.patience() if self.run else math.inf

    def end_wait(self) -> None:
        """Call when the consumer stops waiting without a batch."""
        if self.run is not None:
            self.run.end_wait()

    def _plan(self) -> Cursor:
        spec, epochs = self.spec, self._epochs
        cursor = epochs.resumable(spec.sampling)
        self._resumed = cursor is not None
        if cursor is None:
            cursor = epochs.fresh(spec.subject, self._seeds)
        else:
            restore_generators(cursor.generators, spec.sampling, spec.options)
        if not spec.shape.stream:
            self._units = open_units(spec.sampling, spec.options, cursor, self._resumed)
            return self._units.cursor
        self._check_one_shot()
        drawn = spec.options.seed is None and (cursor.unopened or not self._resumed)
        if drawn and cursor.share is not None and cursor.pipe_seed is not None:
            cursor = replace(cursor, pipe_seed=ranks.rank_0s(spec.sampling.topic, cursor.pipe_seed))
        return replace(cursor, unopened=False)

    def _start(
        self, wake: Callable[[], None], loop: asyncio.AbstractEventLoop | None, blocking: bool
    ) -> Run:
        spec, options, epochs = self.spec, self.spec.options, self._epochs
        self.cursor = cursor = self._plan()
        self._lockstep = self._lockstep_for(cursor)
        cursor.begin_read()
        self._progress = progress = cursor.progress
        host.report_gil_switched_on()
        opening = Opening(
            cursor,
            self._units,
            self._resumed,
            epochs.loaded,
            epochs.deferred,
            not epochs.completed,
            epochs.dataset_epoch,
        )
        isolation, self._isolation, spans = self._isolation, None, self._latest.spans
        self.run = run = Run(spec, opening, self._resources, wake, spans, blocking, isolation)
        run.report_to(self._latest)
        self._watch_for_leaks()
        run.start(loop)
        if options.progress and cursor.rank == 0 and _global_rank() == 0 and self._bar is None:
            read = progress.source.anchor + sum(mark.items for mark in progress.source.streams)
            done = progress.steps or (
                0 if spec.uncounted else read // (spec.sampling.batch_size or 1)
            )
            name = options.progress if isinstance(options.progress, str) else None
            self._bar = Bar(name, cursor.epoch, done, self._lengths.batches, self._latest.stats)
        return run

    def _lockstep_for(self, cursor: Cursor) -> ranks.Lockstep | None:
        sampling, facts = self.spec.sampling, ranks.Facts()
        if sampling.grouped:
            stream = {"seed": self.spec.options.seed, "epoch": cursor.epoch}
            facts = self._units.facts if self._units else stream
        elif cursor.share and cursor.pipe_seed is not None and libraries.in_process_group():
            facts = {"DataPipe's seed": cursor.pipe_seed}
        return ranks.Lockstep(sampling.topic, facts) if facts else None

    def _check_one_shot(self, empty: bool = False) -> None:
        """A generator object or the like gives its items once. `empty`: this pass had none."""
        dataset, epochs = self.spec.dataset, self._epochs
        if not own_state.is_iterator(dataset) or isinstance(dataset, IterableDataset):
            return
        fix = "Pass an object whose __iter__ or __aiter__ starts afresh, or make a new loader"
        finished = None in (getattr(dataset, name, True) for name in ("gi_frame", "ag_frame"))
        if not self._resumed and (finished or (empty and epochs.begun)):
            raise RuntimeError(
                f"the dataset is a {type(dataset).__name__} object that has been used up, so this "
                f"pass would be empty. {fix} over a new one for each pass"
            )
        inline = self.spec.shape.sync and self.spec.options.num_workers == 0
        if epochs.current is not None and not (empty or inline or self._resumed):
            warn(
                f"the dataset is a {type(dataset).__name__} object, so the items that the last "
                f"pass had read ahead are missing from this one. {fix}, or keep one iterator"
            )

    def _warn_if_used_up(self, run: Run) -> None:
        shape, tuned = self.spec.shape, self.spec.options.num_workers is None
        lasts = shape.stream and not shape.sharded and run.in_place and tuned
        if lasts and self._epochs.begun and not self._resumed:
            warn(
                "the stream gave nothing in this pass, unlike an earlier one. Without num_workers "
                "the stream itself is read, so what a pass takes from its attributes stays gone. "
                "Have __iter__ work on a copy, or pass num_workers=1"
            )

    def _watch_for_leaks(self) -> None:
        due = self._leaks is None and perf_counter() >= self._latest.next_leak_check
        if due and self.spec.options.isolate_rng:
            self._leaks = LeakWatch()

    def _steps_left(self, progress: Progress) -> float:
        return self._last_step - progress.steps

    def end_after(self, batches: int) -> None:
        """End the pass after so many more batches, and read no further."""
        self._last_step = min(self._last_step, (self._failed or self._progress).steps + batches)

    def _next(self, run: Run) -> Offer | Signal | BaseException | None:
        """Return an error that iteration can go on after, or `None` to be asked again."""
        self._watch_for_leaks()
        batch = run.poll(self._progress, self._steps_left(self._progress))
        if isinstance(batch, Batch):
            return self._accept(run, batch)
        if self._resources.released or (run.stopped and not self._exhausted):
            self._closed = True
        elif batch is Signal.END or self._exhausted:
            self._finish(run)
        else:
            return batch
        return None

    def _accept(self, run: Run, batch: Batch) -> Offer | BaseException | None:
        assert self.cursor is not None
        if self._leaks is not None:
            leaks, self._leaks = self._leaks, None
            self._latest.note_leak_check(leaks.report())
        source, held, errors, steps, serial, contents = batch.progress
        errors += complaints.count(batch.skipped) if batch.skipped else 0
        error = described(batch.error) if batch.error else self._account(run, batch, errors)
        value = batch.value
        if error is None:
            try:
                value = run.receive(value)
            except Exception as failure:
                error = annotated(failure, f"while moving batch {steps} to its device")
        # A stage's error takes one sample with it, and any other a whole batch.
        is_step = not batch.empty or (error is not None and not self.spec.sampling.layout)
        contents = self._progress.contents if batch.empty or error is not None else contents
        progress = Progress(source, held, errors, steps + is_step, serial + 1, contents)
        if error is not None:
            self._failed = progress
            return error
        self._progress = progress
        left = self._steps_left(progress)
        run.look_ahead(left)
        if batch.empty:
            self.cursor.advance(progress)
            self.cursor.begin_read()
            return None
        self._commit()
        self._exhausted = run.note_delivered(batch.samples, left)
        if self._lengths.promised is not None:
            self._warn_of_excess(progress, self._lengths.promised)
        if self._bar is not None:
            self._bar.advance()
        return Offer(value, self.cursor, progress)

    def _account(self, run: Run, batch: Batch, errors: int) -> BaseException | None:
        """Log the samples that were skipped. Return an error if the pass should not just go on."""
        self._barren = self._barren + len(batch.skipped) if batch.empty else 0
        if not batch.skipped:
            return None
        options, sampling, meters = self.spec.options, self.spec.sampling, run.meters
        complaints.log(batch.skipped, meters)
        if sampling.endless:
            check_fruitful(self._barren, run.source, "errors have dropped")
        in_step = sampling.world > 1 and sampling.even and not (sampling.endless or sampling.layout)
        if options.max_errors is not None and errors > options.max_errors:
            error = complaints.too_many(errors, options.max_errors, meters)
        elif batch.empty and in_step:
            indices = [fault.indices[0] for fault in batch.skipped]
            error = RuntimeError(
                f"every sample of a batch was dropped ({indices!r:.200}), so rank {sampling.rank} "
                "would take fewer steps than the others. Use on_error='replace' or steps=, which "
                "keep step"
            )
        else:
            return None
        error.__cause__ = meters.failures[-1].error
        return error

    def _warn_of_excess(self, progress: Progress, promised: int) -> None:
        sampling = self.spec.sampling
        count = sum(mark.items for mark in progress.source.streams)
        if count > -(-promised // sampling.stride) and not sampling.endless:
            # The category and the opening words are DataLoader's, so existing filters still apply.
            warnings.warn(
                f"Length of IterableDataset {self.spec.dataset} was reported to be {promised}, "
                f"but {count * sampling.stride} samples have been fetched. Correct its __len__, "
                "or if each worker reads all of it, split it by torch.utils.data.get_worker_info()",
                stacklevel=6,
            )

    def _commit(self) -> None:
        if not self._delivered and self.cursor is not None and self.run is not None:
            self._epochs.commit(self.cursor, self.run.in_place)
            self._delivered = True

    def _finish(self, run: Run) -> None:
        assert self.cursor is not None
        self.end_wait()
        run.finish()
        if not self._delivered and not self._progress.errors:
            self._check_one_shot(empty=True)
            self._warn_if_used_up(run)
        handed_back = self._units is None or self._units.finish()
        epochs = self._epochs
        spent = self._resumed and not self._delivered
        chosen = epochs.told is not None or self.cursor.sampler_epoch is not None
        if spent:
            epochs.commit(self.cursor, False)
        epochs.finish(
            self.cursor, handed_back, _carried(run.source.progress) if run.carries else ()
        )
        if spent and not chosen:
            # The state was saved after an epoch's last batch, so go on with the next epoch.
            self.run = self.cursor = self._leaks = None
            self._exhausted = self._resumed = self._asked = False
            self._close_bar()
        else:
            self._ended = True
            self._close_bar(finished=True)

    def abort(self) -> None:
        """Stop after an exception on the consumer's thread, which may have come from a signal."""
        if self.run is not None:
            self.run.recover()
        self.stop()

    def stop(self) -> None:
        """Signal the work to end. It may run inside a finaliser, on any thread."""
        self._closed = True
        if self.run is not None:
            self.run.close()
        self._close_bar()

    def _close_bar(self, finished: bool = False) -> None:
        bar, self._bar = self._bar, None
        if bar is not None:
            bar.close(finished)


def _carried(source: SourceProgress) -> tuple[Any, ...]:
    """The states of the readers' copies at the end of a pass."""
    snapshots = [mark.snapshot for mark in source.streams]
    states = tuple(snapshot.dataset for snapshot in snapshots if snapshot and snapshot.ended)
    whole = len(states) == len(snapshots) and all(state is not None for state in states)
    return source.copies or (states if whole else ())


def _global_rank() -> int:
    if libraries.in_process_group():
        return dist.get_rank()
    rank = os.environ.get("RANK", "0")
    return int(rank) if rank.isdecimal() else 0
