"""One pass as its consumer sees it: which epoch, what was delivered, when to raise."""

import asyncio
import enum
import os
from collections.abc import Callable
from time import perf_counter, thread_time
from typing import Any

import torch.distributed as dist

from aioloader._engine import failures
from aioloader._engine.resources import Resources
from aioloader._engine.run import Run, Spec
from aioloader._engine.tuning import step_needs_gil
from aioloader._engine.work import Batch
from aioloader._isolation.global_draws import LeakWatch
from aioloader._plan.cursor import Cursor
from aioloader._plan.epochs import Epochs, restore_generators
from aioloader._plan.orders import Units, open_units
from aioloader._plan.sampling import check_agreement, in_process_group
from aioloader._runners import host
from aioloader._stats.bar import Bar
from aioloader._stats.meters import Meters
from aioloader._stats.watch import Watch

_LEAK_CHECK_SECONDS = 0.25


class Signal(enum.Enum):
    WAIT = enum.auto()
    END = enum.auto()


class Pass:
    """Nothing starts before the first `next`: frameworks set the epoch after `iter()`."""

    def __init__(
        self, spec: Spec, epochs: Epochs, resources: Resources, watch: Watch, total: int | None
    ) -> None:
        self.spec, self._epochs, self._resources, self._watch = spec, epochs, resources, watch
        self._base_seed = epochs.draw_base_seed(spec.options) if epochs.resume is None else None
        self._total = total
        self.run: Run | None = None
        self.cursor: Cursor | None = None
        self.delivered = False
        self.closed = False
        self._ended = False
        self._units: Units | None = None
        self._resumed = False
        self._failed: Batch | None = None
        self._bar: Bar | None = None
        self._leaks: LeakWatch | None = None
        self._next_leak_check = 0.0
        self._step_began: tuple[float, float] | None = None

    def plan(self) -> Cursor:
        if self.cursor is None:
            options, sampling, epochs = self.spec.options, self.spec.sampling, self._epochs
            cursor = epochs.resumable(sampling)
            self._resumed = cursor is not None
            if cursor is None:
                cursor = epochs.fresh(sampling, options, self._base_seed)
            else:
                restore_generators(cursor.generators, sampling, options)
            if self.spec.shape.stream:
                check_agreement(sampling, {"seed": options.seed, "epoch": cursor.epoch})
            else:
                self._units = open_units(sampling, options, cursor, self._resumed)
            self.cursor = cursor
        return self.cursor

    def unstarted_cursor(self) -> Cursor | None:
        """The cursor to save for a pass that has drawn its base seed but delivered nothing."""
        if self.delivered or self._ended or self._base_seed is None:
            return None
        # A sampler's epoch may yet be set, and planning now would miss it.
        early = self.closed or self.spec.sampling.told_epoch is not None
        return self.cursor if early else self.plan()

    def begin_wait(self) -> None:
        """Call once when the consumer asks for a batch, before `poll`."""
        if self._resources.pid != os.getpid():
            raise RuntimeError(
                "this iterator's threads did not survive the fork; iterate over the loader again"
            )
        run = self.run
        if run is not None and self._failed is not None:
            self._record(run, self._failed)  # the consumer has chosen to go on without it
            self._failed = None
        if run is not None and run.governor is not None and self._step_began is not None:
            wall, cpu = self._step_began
            tuner = run.governor.tuner
            tuner.step_needs_gil = step_needs_gil(perf_counter() - wall, thread_time() - cpu)

    def poll(self, ring: Callable[[], None], loop: asyncio.AbstractEventLoop | None) -> Any:
        """Return the next batch, or a `Signal`. After `WAIT`, `ring` is called for any news."""
        while not self._ended:
            if self.closed or self._resources.released:
                raise RuntimeError(
                    "this iterator was closed or interrupted before its end; iterate over the "
                    "loader again, after load_state_dict(loader.state_dict()) to go on from here"
                )
            try:
                run = self.run or self._start(ring, loop)
                batch = self._claim(run)
            except BaseException:
                self.abort()
                raise
            if batch is None:
                if run.stopped and not run.drained:
                    self.closed = True
                elif run.drained and not self._resources.released:
                    self._finish(run)
                elif not run.stopped:
                    return Signal.WAIT
            elif self._accept(run, batch):
                value, batch.value = batch.value, None  # an idle worker may still hold the batch
                return value
        return Signal.END

    def end_wait(self) -> None:
        """Call when the consumer stops waiting without a batch."""
        if self.run is not None:
            with self.run.board:
                self.run.board.end_wait(perf_counter())

    def _start(self, ring: Callable[[], None], loop: asyncio.AbstractEventLoop | None) -> Run:
        spec, options = self.spec, self.spec.options
        meters = Meters(perf_counter(), options.max_buffer_bytes, spans=self._watch.spans)
        cursor = self.plan()
        host.report_gil_switched_on()
        self.run = run = Run(spec, cursor, self._units, meters, self._resources)
        self._watch.follow(meters, run.board.lock)
        self._watch_for_leaks()
        run.start(ring, loop)
        if options.progress and cursor.rank == 0 and _global_rank() == 0 and self._bar is None:
            size = spec.sampling.batch_size or 1
            done = (cursor.anchor + sum(mark.items for mark in cursor.streams)) // size
            self._bar = Bar(cursor.epoch, done, self._total, self._watch.stats)
        return run

    def _watch_for_leaks(self) -> None:
        due = self._leaks is None and perf_counter() >= self._next_leak_check
        if due and self.spec.options.isolate_rng and not self._watch.leak_reported:
            self._leaks = LeakWatch()

    def _claim(self, run: Run) -> Batch | None:
        if run.board.fatal is not None and not run.stopped:
            raise run.board.fatal
        if run.stopped:
            return None
        self._watch_for_leaks()
        batch = run.claim()
        if run.board.fatal is not None and batch is None:
            raise run.board.fatal
        return batch

    def _accept(self, run: Run, batch: Batch) -> bool:
        """Account for `batch`. Return whether it has a value to deliver."""
        assert self.cursor is not None
        meters = run.board.meters
        if self._leaks is not None:
            leaks, self._leaks = self._leaks, None
            self._next_leak_check = perf_counter() + _LEAK_CHECK_SECONDS * (meters.batches > 2)
            self._watch.leak_reported = leaks.report()
        error = batch.error
        if batch.failures and error is None:
            error = failures.account(batch, self.spec.options, self.cursor, meters)
        if error is not None:
            self._failed, batch.error, batch.items, batch.value = batch, None, None, None
            try:
                raise error
            finally:
                del error  # the traceback holds this frame
        self._record(run, batch)
        run.look_ahead()
        if batch.empty:
            return False
        if not meters.batches:
            meters.first_wait = meters.waited
        meters.batches += 1
        meters.samples += len(batch.indices) - len(batch.dropped)
        run.steps.placement.receive(batch.value)
        if self._bar is not None:
            self._bar.advance()
        if run.drained:
            run.stop()  # frameworks often never ask for the batch after the last
        self._step_began = (perf_counter(), thread_time()) if meters.gil_bound else None
        return True

    def _record(self, run: Run, batch: Batch) -> None:
        assert self.cursor is not None
        run.feed.delivered(batch)
        self.cursor.errors += len(batch.failures)
        if not self.delivered and not batch.empty:
            self.delivered = True
            self._epochs.commit(self.cursor)

    def _finish(self, run: Run) -> None:
        assert self.cursor is not None
        self.end_wait()
        run.stop()
        handed_back = self._units is None or self._units.finish()
        epochs = self._epochs
        spent = self._resumed and not self.delivered
        chosen = epochs.told is not None or self.cursor.sampler_epoch is not None
        if spent:
            epochs.commit(self.cursor)
        epochs.finish(self.cursor, handed_back)
        if spent and not chosen:
            # The state was saved after an epoch's last batch, so go on with the next epoch.
            self.run = self.cursor = self._leaks = None
            self._close_bar()
        else:
            self._ended = True
            self._close_bar(finished=True)

    def abort(self) -> None:
        """Stop after an exception on the consumer's thread, which may have come from a signal."""
        if self.run is not None:
            self.run.board.recover()
        self.stop()

    def stop(self) -> None:
        """Signal the work to end. It may run inside a finaliser, on any thread."""
        self.closed = True
        if self.run is not None:
            self.run.stop()
        self._close_bar()

    def _close_bar(self, finished: bool = False) -> None:
        bar, self._bar = self._bar, None
        if bar is not None:
            bar.close(finished)


def _global_rank() -> int:
    if in_process_group():
        return dist.get_rank()
    rank = os.environ.get("RANK", "0")
    return int(rank) if rank.isdecimal() else 0
