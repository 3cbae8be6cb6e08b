"""The threads, tasks and engine of one pass, behind the few calls that its consumer makes."""

import asyncio
import functools
import math
import os
import weakref
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter, thread_time
from typing import Any

from aioloader._batching import collate
from aioloader._compat import patching
from aioloader._engine import complaints
from aioloader._engine.admission import RunsOn
from aioloader._engine.errors import ErrorPolicy
from aioloader._engine.monitor import Monitor
from aioloader._engine.pipeline import Batch
from aioloader._engine.protocols import Signal, Source
from aioloader._engine.scheduler import Scheduler
from aioloader._engine.tuner import Tuner
from aioloader._pass.advice import advice_for
from aioloader._pass.assembly import Assembly, Opening, gathers_batches
from aioloader._pass.queues import MOST_THREADS, Queues, check_handles
from aioloader._pass.resources import Resources
from aioloader._pass.spec import Spec
from aioloader._plan import libraries, own_state
from aioloader._plan.cursor import Progress, ReaderMark, readers_differ
from aioloader._runners import pool
from aioloader._runners.consumer import HelpingConsumer, WorkersInTurn
from aioloader._runners.inherited import Inherited
from aioloader._runners.inline import InlineRunner
from aioloader._runners.pool import Thread
from aioloader._runners.tasks import TaskRunner
from aioloader._runners.threads import ThreadRunner, WorkerConfig
from aioloader._shape import retry_counter
from aioloader._stats.latest import LatestPass
from aioloader._stats.meters import Meters, Span
from aioloader._workers.isolation import Isolation, UserFunction, Work
from aioloader._workers.state import WorkerState


class Run:
    """Belongs to the consumer, except for `stop`, which anything may call."""

    def __init__(
        self,
        spec: Spec,
        opening: Opening,
        resources: Resources,
        wake: Callable[[], None],
        spans: list[Span] | None,
        blocking: bool,
        isolation: Isolation | None,
    ) -> None:
        """`blocking`: the consumer's thread has nothing else to do while it waits.

        `isolation` is given if the dataset has been copied already.
        """
        self._spec, self._resources, self._pid = spec, resources, os.getpid()
        self.stopped = self._told_all = False
        self._routing = object()
        self._step_began: tuple[float, float] | None = None
        began = perf_counter()
        self._pool, self._isolation, self._lasting = resources.threads(
            self,
            spec.options.persistent_workers,
            lambda: isolation or isolate(spec, resources, opening.dataset_epoch),
        )
        try:
            if spec.options.isolate_rng:
                patching.hold(self._routing)
            self._assemble(opening, wake, began, spans, blocking)
        except BaseException:
            patching.release(self._routing)
            self.stopped = self._told_all = True
            raise
        resources.add(self)

    def _assemble(
        self,
        opening: Opening,
        wake: Callable[[], None],
        began: float,
        spans: list[Span] | None,
        blocking: bool,
    ) -> None:
        spec, options, isolation = self._spec, self._spec.options, self._isolation
        if isolation.in_place and not self._lasting:
            self._resources.await_earlier_passes()
        check_handles(isolation, options)
        readers = _count_readers(spec, isolation, opening)
        if spec.shape.stream:
            opening = _with_marks(opening, readers)
        self.in_place = bool(spec.shape.awaited) or not isolation.copies_dataset
        """The dataset itself is read, and not copies of it."""
        self.carries = self._lasting and bool(readers) and not self.in_place
        """The readers' copies of the dataset go on into the next pass."""
        self._queues = queues = Queues(spec, isolation, self._resources)
        assembly = Assembly(spec, opening, queues, readers, self._resources)
        self._buffers, self._placement = assembly.collating.buffers, assembly.collating.placement
        advice = advice_for(spec, isolation.serial, bool(readers))
        substitutes = opening.units.substitutes if opening.units else ()
        retries = retry_counter(spec.dataset)
        self.meters = Meters(began, options.max_buffer_bytes, advice, spans, retries)
        self.scheduler = scheduler = Scheduler(
            assembly.lookaheads,
            queues.all,
            ErrorPolicy(options, opening.cursor.key, substitutes),
            self.meters,
            wake,
        )
        isolation.follow_consumer(functools.partial(_waiting_since, weakref.ref(scheduler)))
        self._originals = WorkerState(isolation)
        own, cursor = queues.at(RunsOn.CONSUMER), opening.cursor
        size = MOST_THREADS if options.num_workers is None else options.num_workers
        seed = cursor.worker_seed if options.imitates else cursor.reader_seed
        config = WorkerConfig(isolation, size, seed, opening.dataset_epoch, Inherited())
        self._inline = InlineRunner(scheduler, own, self._originals, options.isolate_rng)
        if options.imitates and own:
            self._inline = WorkersInTurn(scheduler, own, config)
        self._helper = None
        if blocking and not own and (helped := queues.helped()):
            self._helper = HelpingConsumer(scheduler, helped, config)
        inline = self._inline if own else self._helper
        self._pipeline = assembly.pipeline(scheduler, inline.work if inline else None)
        self._on_threads = queues.at(RunsOn.THREADS, RunsOn.EXECUTOR)
        self._threads = ThreadRunner(scheduler, self._on_threads, self._pool, config)
        self._tasks: TaskRunner | None = None
        self._monitor: Monitor | None = None
        self._monitor_thread: Thread | None = None
        waits = options.retries or any(f.settings.retries for f in spec.functions)
        if waits or any(queue.pacer or queue not in own for queue in queues.all):
            polls = any(function.yields for function in spec.functions)
            tuner = Tuner(scheduler, queues.cores, queues.search(), perf_counter())
            self._monitor = Monitor(options, scheduler, tuner, polls)
            self._monitor_thread = Thread("monitor", self._monitor.run, self._resources.holder)

    def start(self, callers_loop: asyncio.AbstractEventLoop | None) -> None:
        scheduler, options = self.scheduler, self._spec.options
        if self._queues.at(RunsOn.LOOP):
            self._start_tasks(callers_loop if options.event_loop == "auto" else None)
        scheduler.attach(self._inline, self._inline.queues)
        scheduler.attach(self._threads, self._on_threads)
        if self._helper is not None:
            scheduler.attach_helper(self._helper, self._helper.queues)
        fixed = options.num_workers if self._on_threads else 0
        with scheduler:
            self._threads.start(fixed or max(self._threads.reserved, len(self._pool.workers)))
        if self._monitor_thread is not None:
            self._monitor_thread.start()

    def _start_tasks(self, loop: asyncio.AbstractEventLoop | None) -> None:
        spec, queues, on_end = self._spec, self._queues.at(RunsOn.LOOP), None
        if loop is None:
            private = self._resources.private_loop()
            if pool.is_current(private.thread):
                raise RuntimeError(
                    "a loader over an async dataset cannot wait inside another dataset's "
                    "coroutine; use `async for` with event_loop='auto' there"
                )
            loop, on_end = private.loop, private.extend()
        routed = spec.options.isolate_rng
        self._tasks = TaskRunner(self.scheduler, queues, self._originals, loop, routed, on_end)
        stages = (_owner_of(f.settings.fn) for f in spec.functions if f.awaits)
        contexts = [*spec.shape.contexts, *(s for s in stages if hasattr(type(s), "__aenter__"))]
        self._tasks.start(contexts, self._resources.holder)
        self.scheduler.attach(self._tasks, queues)

    def note_asked(self) -> None:
        """Call before the consumer's first poll."""
        self.scheduler.begin_wait()
        self._isolation.note_asked()

    def poll(self, progress: Progress, most: float) -> Batch | Signal:
        """Take the batch after `progress` if it is ready. No more than `most` are still wanted."""
        batch = self._pipeline.poll(progress, most) if most > 0 else Signal.END
        if batch is not Signal.WAIT:  # Until then, a serial read may have its own filters in place.
            self._isolation.precautions.issue_warnings()
        if not isinstance(batch, Batch) and (fatal := self.scheduler.take_fatal()) is not None:
            try:
                raise fatal
            finally:
                del fatal  # The traceback holds this frame.
        return batch

    def receive(self, value: Any) -> Any:
        """The batch `value` as the consumer may use it, on its device."""
        return self._placement.receive(value) if self._placement.active else value

    def look_ahead(self, most: float) -> None:
        self._pipeline.look_ahead(most)

    def note_delivered(self, samples: int, left: float) -> bool:
        """Return whether that batch was the last, in which case the run has been finished."""
        self.meters.note_batch(samples)
        if self._placement.looks_ahead and left:
            self._placement.send_ahead(self._pipeline.upcoming())
        if last := self._pipeline.drained or not left:
            self.finish()  # Frameworks often never ask for the batch after the last.
        if self._monitor is not None:
            self._monitor.tuner.note_batch()
        self._step_began = (perf_counter(), thread_time()) if self.meters.gil_bound else None
        return last

    def note_step_ended(self) -> None:
        """The consumer has come back for another batch."""
        if self._monitor is not None and self._step_began is not None:
            wall, cpu = self._step_began
            self._monitor.tuner.note_step(perf_counter() - wall, thread_time() - cpu)

    def patience(self) -> float:
        """How long the consumer may wait before it polls again."""
        deadline = self._pipeline.deadline()
        return math.inf if deadline is None else max(0.0, deadline - perf_counter())

    def end_wait(self) -> None:
        self.scheduler.end_wait()

    def timed_out(self, seconds: float) -> RuntimeError:
        return complaints.timed_out(self.scheduler, seconds)

    def report_to(self, latest: LatestPass) -> None:
        latest.follow(self.meters, self.scheduler.lock)

    @property
    def source(self) -> Source:
        return self._pipeline.source

    def finish(self) -> None:
        """Stop once the last batch has been made, and report what the workers have left behind."""
        if not self.stopped:
            self.stop()
            self._isolation.end_pass()
            self._isolation.precautions.issue_warnings()

    def recover(self) -> None:
        """Called by the consumer after an exception, which may have come from a signal."""
        self.scheduler.recover()
        self._isolation.recover()
        self._inline.recover()
        if self._helper is not None:
            self._helper.recover()

    def close(self) -> None:
        """Stop, and let go of the batches that are on their way to a device."""
        self.stop()
        self._placement.close()

    def stop(self) -> None:
        """Signal everything to end. It never waits, and may run inside a finaliser."""
        if self._told_all or self._pid != os.getpid():
            return
        self.stopped = True
        scheduler = self.scheduler
        self.meters.end(perf_counter())
        scheduler.stop()
        self._isolation.note_asked()
        self._threads.stop()
        if self._helper is not None:
            self._helper.stop()
        if self._tasks is not None:
            self._tasks.stop()
        if self._monitor is not None:
            self._monitor.wake()
        if not self._lasting:
            self._pool.dismiss()
            self._isolation.release()
        elif scheduler.fatal is not None:
            self._resources.forget_threads()
        self._buffers.close()
        self._pipeline.close()
        if self._spec.options.patched:
            self._isolation.precautions.forget_variables()
        patching.release(self._routing)
        self._told_all = True  # last, so that it is all done again after an interrupt

    def idle_threads(self) -> list[Thread]:
        """Once stopped, the threads that will end without having to finish a job first."""
        busy = {worker.thread for worker in self._threads.workers.copy().values() if worker.busy}
        own = {} if self._lasting else self._pool.workers.copy()
        idle = [worker.thread for worker in own.values() if worker.thread not in busy]
        return pool.awaited(idle + ([self._monitor_thread] if self._monitor_thread else []))

    def busy(self) -> bool:
        """Whether tasks of this pass are still on a running loop."""
        return self._tasks is not None and not self._tasks.ended and self._tasks.loop.is_running()


def isolate(spec: Spec, resources: Resources, epoch: int | None) -> Isolation:
    stages = [
        UserFunction(
            "the transform" if each.name == "transform" else f"the {each.name} stage",
            each.settings.fn,
            (each.settings.fn, _owner_of(each.settings.fn)) if each.awaits else (),
            each.yields,
            each.executor != "thread",
        )
        for each in spec.functions
    ]
    # Workers would each give all of a pipe that has no sharding_filter.
    one_reader = libraries.is_pipe(spec.dataset) and not libraries.is_sharding_pipe(spec.dataset)
    one_reader = (one_reader and not spec.options.imitates) or spec.shape.sharded
    stacks = spec.batching and collate.is_default(spec.options.collate_fn)
    details = epoch, one_reader, _saves_state(spec), stacks, gathers_batches(spec)
    work = Work(spec.dataset, spec.shape, spec.options, stages, *details)
    return Isolation(work, resources.precautions)


def _saves_state(spec: Spec) -> bool:
    """Whether it is a map-style dataset that is read in order, so that its state can be saved."""
    options, shape = spec.options, spec.shape
    unordered = shape.stream or shape.awaited or options.guarded or options.patched
    usual = options.isolation in ("auto", "serial")
    return usual and not unordered and own_state.is_stateful(spec.dataset)


def _waiting_since(reference: "weakref.ref[Scheduler]") -> float | None:
    return None if (scheduler := reference()) is None else scheduler.waiting_since


def _owner_of(function: Any) -> Any:
    """The object whose method a stage is, or else the stage."""
    return getattr(function, "__self__", function)


def _count_readers(spec: Spec, isolation: Isolation, opening: Opening) -> int:
    """How many workers read the dataset in order, each its own copy. 0: any reads any sample."""
    cursor = opening.cursor
    if spec.shape.stream:
        # The first release gave a pipe one reader, and seeded nothing.
        old = opening.resumed and libraries.is_pipe(spec.dataset) and cursor.pipe_seed is None
        return 1 if old else isolation.readers
    return isolation.readers if _saves_state(spec) else 0


def _with_marks(opening: Opening, readers: int) -> Opening:
    progress = opening.cursor.progress
    marks = progress.source.streams or (ReaderMark(),) * readers
    if len(marks) != readers:
        raise ValueError(readers_differ(len(marks), readers))
    progress = progress._replace(source=progress.source._replace(streams=marks))
    return opening._replace(cursor=replace(opening.cursor, progress=progress))
