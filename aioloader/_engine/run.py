"""Puts the engine together for one pass, and is the consumer's side of it."""

import asyncio
import functools
import os
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from aioloader._engine import collate
from aioloader._engine.board import Board
from aioloader._engine.feeds import Feed, MapFeed, StreamFeed
from aioloader._engine.governor import Governor
from aioloader._engine.layout import Layout, check_handles
from aioloader._engine.ledger import Ledger
from aioloader._engine.lookahead import Lookahead
from aioloader._engine.loop_staff import LoopStaff
from aioloader._engine.resources import Resources
from aioloader._engine.steps import Steps
from aioloader._engine.streams import Reader
from aioloader._engine.thread_staff import ThreadStaff
from aioloader._engine.work import Batch, Hand, Lane, Step
from aioloader._isolation import thread_state, torch_draws
from aioloader._isolation.rng_context import RNG_CONTEXT, WorkerRngContext
from aioloader._isolation.worker_state import Isolation
from aioloader._options import Options
from aioloader._plan.batches import plan_batches
from aioloader._plan.checkpoint import streams_differ
from aioloader._plan.cursor import Cursor, StreamMark
from aioloader._plan.orders import Units
from aioloader._plan.sampling import Sampling
from aioloader._runners import pool
from aioloader._runners.executors import OnExecutor, Remote
from aioloader._runners.pool import Thread, Worker
from aioloader._shape import Shape
from aioloader._stats.meters import Meters


@dataclass(frozen=True, slots=True)
class Spec:
    """All that a pass is given. It has no way back to the loader or the iterator."""

    dataset: Any
    shape: Shape
    options: Options
    sampling: Sampling
    batching: bool


class ConsumerHand(Hand):
    """The iterating thread, for `num_workers=0` and for handles that accept no other."""

    def __init__(self, board: Board, lanes: list[Lane]) -> None:
        super().__init__("consumer thread", lanes)
        self._board = board
        self._resting = False

    def arrive(self) -> None:
        self._resting = False

    def rest(self) -> None:
        self._resting = self._board.hungry

    def summon(self, lane: Lane) -> None:
        if self._resting:
            self._resting = False
            self._board.deferred.append(self._board.ring)


class Run:
    """Belongs to the consumer, except for `stop`, which anything may call."""

    def __init__(
        self, spec: Spec, cursor: Cursor, units: Units | None, meters: Meters, resources: Resources
    ) -> None:
        options = spec.options
        self._spec, self._cursor, self._resources = spec, cursor, resources
        self._pid = os.getpid()
        self.stopped = False
        isolate = functools.partial(Isolation, spec.dataset, spec.shape, options)
        self._crew, self._isolation, self._lasting = resources.crew(
            self, options.persistent_workers, isolate
        )
        try:
            self._assemble(units, meters)
        except BaseException:
            self.stopped = True
            raise
        resources.runs.add(self)

    def _assemble(self, units: Units | None, meters: Meters) -> None:
        spec, cursor, resources, isolation = (
            self._spec,
            self._cursor,
            self._resources,
            self._isolation,
        )
        options, size = spec.options, spec.sampling.batch_size or 1
        check_handles(isolation, options, announce=not resources.learnt)
        self._layout = layout = Layout(
            spec.dataset, spec.shape, options, isolation, resources, size
        )
        substitutes = units.substitutes if units else ()
        ledger = Ledger(options, meters, cursor.key, substitutes, layout.lane_for, layout.cpu)
        self.board = board = Board(options, meters, layout.lanes, ledger)
        self.steps = steps = Steps(options, board, cursor.key, spec.batching)
        steps.batched, steps.remote = spec.shape.batched, self._remote()
        steps.turns, steps.serial_functions = isolation.turns, isolation.serial_functions
        self.feed = self._stream_feed() if units is None else self._map_feed(units)
        self._lookahead = Lookahead(options, board, spec.shape.sync, size)
        self._planned = 0
        self._hand = ConsumerHand(board, layout.on_consumer)
        self._kit = isolation.originals()
        equip = functools.partial(_equip, isolation, layout.threads, cursor.worker_seed)
        self._staff = ThreadStaff(board, steps, self._crew, layout.threads, equip, layout.lanes_of)
        self._tasks: LoopStaff | None = None
        timed = layout.on_threads or layout.on_loop or options.retries
        self.governor = Governor(options, board, self._lookahead, layout.cores) if timed else None

    def _remote(self) -> Remote | None:
        options = self._spec.options
        if isinstance(options.executor, Executor):
            return OnExecutor(options.executor, options.isolate_rng)
        if options.executor != "interpreter":
            return None
        from aioloader._runners.interpreters import OnInterpreters  # needs an optional package

        guests = self._resources.interpreters(options.num_workers or self._layout.cores)
        return OnInterpreters(guests, options.transform, options.isolate_rng)

    def _map_feed(self, units: Units) -> Feed:
        spec, options = self._spec, self._spec.options
        step = Step.FETCH_BATCH if spec.shape.batched else Step.FETCH
        plain = spec.batching and options.transform is None and not options.guarded
        if plain and collate.is_default(options.collate_fn) and collate.can_gather(spec.dataset):
            step = Step.GATHER
            self._layout.blocking[0].whole = True
        return MapFeed(
            plan_batches(units, spec.sampling, self._cursor), self._cursor, self._layout, step
        )

    def _stream_feed(self) -> Feed:
        spec, cursor, layout = self._spec, self._cursor, self._layout
        lanes = [layout.on_loop] if layout.on_loop else layout.blocking
        if not cursor.streams:
            cursor.streams = [StreamMark() for _ in lanes]
        if len(cursor.streams) != len(lanes):
            raise ValueError(streams_differ(len(cursor.streams), len(lanes)))
        for number, mark in enumerate(cursor.streams):
            scope = WorkerRngContext(cursor.worker_seed, number, routed=spec.options.isolate_rng)
            self.steps.readers.append(Reader(number, len(lanes), mark, spec.sampling, scope))
        self.steps.readers_on_threads = lanes[0] in layout.on_threads
        return StreamFeed(self.steps.readers, cursor, lanes)

    def start(
        self, ring: Callable[[], None], callers_loop: asyncio.AbstractEventLoop | None
    ) -> None:
        board, layout, options = self.board, self._layout, self._spec.options
        board.ring = ring
        if layout.on_loop is not None:
            self._start_tasks(
                layout.on_loop, callers_loop if options.event_loop == "auto" else None
            )
        with board:
            for lane in layout.on_consumer:
                lane.summon = self._hand.summon
            for lane in layout.on_threads:
                lane.summon = self._staff.summon
            fixed = options.num_workers if layout.on_threads else 0
            for id in range(fixed or max(layout.reserved, len(self._crew.workers))):
                self._staff.hire(id, gates_delivery=options.worker_init_fn is not None)
        if self.governor is not None:
            self.governor.thread.owner = self._resources.holder
            self.governor.thread.start()

    def _start_tasks(self, lane: Lane, loop: asyncio.AbstractEventLoop | None) -> None:
        private = None
        if loop is None:
            private = self._resources.private_loop()
            if pool.is_current(private.thread):
                raise RuntimeError(
                    "a loader over an async dataset cannot wait inside another dataset's "
                    "coroutine; use `async for` with event_loop='auto' there"
                )
            loop = private.loop
        self._tasks = LoopStaff(self.board, self.steps, lane, self._kit, loop)
        lane.summon = self._tasks.summon
        if private is not None:
            self._tasks.on_end = private.extend()
        self._tasks.start(self._spec.shape.contexts, self._resources.holder, private is None)

    def top_up(self) -> None:
        board, lookahead = self.board, self._lookahead
        while not lookahead.exhausted and len(board.window) < lookahead.depth():
            planned = self.feed.next(self._planned)
            if planned is None:
                lookahead.exhausted = True
                return
            self._planned += 1
            if self._spec.sampling.order == "batch_sampler":
                lookahead.batch_size = len(planned[0].indices) or 1
            with board:
                board.add(*planned)

    def claim(self) -> Batch | None:
        """Take the next batch if it is ready, doing any jobs that are this thread's to do."""
        board = self.board
        while True:
            with board:
                batch = board.claim(perf_counter())
            if batch is not None:
                return batch
            self.top_up()
            if not (self._hand.lanes and self._work_inline()):
                return None

    def look_ahead(self) -> None:
        if not self._lookahead.on_demand:
            self.top_up()

    @property
    def drained(self) -> bool:
        return self._lookahead.exhausted and not self.board.window

    def _work_inline(self) -> bool:
        board, hand = self.board, self._hand
        job = board.exchange(hand, None)
        if job is None:
            return False
        token = RNG_CONTEXT.set(None)
        try:
            with (
                torch_draws.switched_on(self.steps.options.isolate_rng),
                thread_state.single_threaded(),
                thread_state.default_modes(),
            ):
                while job is not None:
                    outcome = self.steps.perform(job, self._kit, Future.result)
                    if isinstance(outcome.error, KeyboardInterrupt):
                        raise outcome.error
                    job = board.exchange(hand, outcome) if not board.fatal else None
        finally:
            RNG_CONTEXT.reset(token)
        return not board.fatal

    def stop(self) -> None:
        """Signal everything to end. It never waits, and may run inside a finaliser."""
        if self.stopped or self._pid != os.getpid():
            return
        board = self.board
        self.stopped = board.stopped = True
        board.meters.ended = board.meters.ended or perf_counter()
        self._staff.stop()
        if self._tasks is not None:
            self._tasks.stop()
        if self.governor is not None:
            self.governor.wake()
        if not self._lasting:
            self._crew.dismiss()
        elif board.fatal is not None:
            self._resources.forget_crew()
        self.steps.buffers.close()
        board.discard_if_free()
        board.ring()

    def idle_threads(self) -> list[Thread]:
        """Once stopped, the threads that will end without having to finish a job first."""
        busy = {hand.thread for hand in self._staff.hands.copy().values() if hand.job is not None}
        crew = {} if self._lasting else self._crew.workers.copy()
        workers = [worker.thread for worker in crew.values() if worker.thread not in busy]
        return pool.awaited(workers + ([self.governor.thread] if self.governor else []))

    def busy(self) -> bool:
        """Whether tasks of this pass are still on a running loop."""
        return self._tasks is not None and not self._tasks.ended and self._tasks.loop.is_running()


def _equip(isolation: Isolation, workers: int, base_seed: int, worker: Worker) -> None:
    worker.kit = isolation.originals()  # first, so that it is disposed of whatever happens next
    isolation.equip(worker.kit, worker.id, workers, base_seed)
