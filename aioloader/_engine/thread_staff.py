"""Worker threads on the board: starting, waking and replacing them."""

import contextlib
import functools
import sys
import traceback
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from queue import SimpleQueue
from typing import Any

from aioloader._engine.board import Board
from aioloader._engine.steps import Steps
from aioloader._engine.work import Hand, Job, Lane
from aioloader._errors import annotated
from aioloader._isolation import thread_state, torch_draws
from aioloader._isolation.rng_context import RNG_CONTEXT
from aioloader._isolation.worker_state import WorkerState
from aioloader._runners import host
from aioloader._runners.pool import Thread, ThreadPool, Worker

MOST_ABANDONED = 64


class ThreadHand(Hand):
    def __init__(self, staff: "ThreadStaff", id: int, lanes: Sequence[Lane]) -> None:
        super().__init__(f"worker {id}", lanes)
        self.id = id
        self.bell: SimpleQueue[None] = SimpleQueue()
        self.thread: Thread | None = None
        self.gates_delivery = False
        self._staff: ThreadStaff = weakref.proxy(staff)

    def arrive(self) -> None:
        self._staff.summoned.discard(self)
        self._staff.idle.pop(self, None)

    def rest(self) -> None:
        self._staff.idle[self] = None

    def give_up(self, job: Job, stuck: bool) -> None:
        self._staff.replace(self, stuck)

    def stack(self) -> str:
        frame = sys._current_frames().get(self.thread.ident or 0) if self.thread else None
        return "".join(traceback.format_stack(frame)) if frame else ""


class ThreadStaff:
    """Its methods run under the board's lock, except `stop` and what the threads run."""

    def __init__(
        self,
        board: Board,
        steps: Steps,
        crew: ThreadPool,
        size: int,
        equip: Callable[[Worker], None],
        lanes_of: Callable[[int], Sequence[Lane]],
    ) -> None:
        self._board, self._steps, self._crew, self._size = board, steps, crew, size
        self._equip, self._lanes_of = equip, lanes_of
        self.hands: dict[int, ThreadHand] = {}
        self.idle: dict[ThreadHand, None] = {}
        self.summoned: set[ThreadHand] = set()

    def hire(self, id: int, gates_delivery: bool = False) -> ThreadHand:
        hand = self.hands[id] = ThreadHand(self, id, self._lanes_of(id))
        hand.gates_delivery = gates_delivery
        self._board.starting += gates_delivery
        self._board.deferred.append(functools.partial(self._begin, hand))
        return hand

    def summon(self, lane: Lane) -> None:
        """Wake one thread at a time. It wakes the next, if there is still a job to start."""
        for hand in self.summoned:
            if lane in hand.lanes:
                return
        for hand in reversed(self.idle):  # the most recently used, so that few stay warm
            if lane in hand.lanes:
                del self.idle[hand]
                self.summoned.add(hand)
                hand.bell.put(None)
                return
        if len(self.hands) < self._size and lane in self._lanes_of(len(self.hands)):
            self.summoned.add(self.hire(len(self.hands)))

    def replace(self, hand: ThreadHand, stuck: bool) -> None:
        """A thread cannot be stopped. It is left to finish, and its copies are never used again."""
        full = self._crew.abandoned() >= MOST_ABANDONED
        if not stuck and (len(self.hands) < self._size or full):
            return  # it only lost a race, and there is room for another thread meanwhile
        if full:
            self._board.fail(
                RuntimeError(
                    f"{MOST_ABANDONED} threads are stuck in reads that passed sample_timeout, "
                    "and no more are replaced. Give the dataset's client a timeout of its own, or "
                    f"make __getitem__ async so it can be cancelled. The latest:\n{hand.stack()}"
                )
            )
            return
        hand.retired = True
        self._crew.abandon(hand.id)
        self._board.meters.abandoned += 1
        self.hire(hand.id)

    def stop(self) -> None:
        for hand in self.hands.copy().values():
            hand.bell.put(None)

    def _begin(self, hand: ThreadHand) -> None:
        try:
            self._crew.assign(hand.id, functools.partial(self._shift, hand))
        except RuntimeError as error:
            error.add_note("aioloader: could not start a worker; try a small num_workers")
            self._board.fail(error)

    def _shift(self, hand: ThreadHand, worker: Worker) -> None:
        hand.thread, hand.clock = worker.thread, host.thread_clock()
        board, routed = self._board, self._steps.options.isolate_rng
        with torch_draws.switched_on(routed), thread_state.single_threaded():
            try:
                if worker.kit is None and not board.stopped:
                    self._equip(worker)
            except BaseException as error:
                board.fail(annotated(error, f"while starting worker {hand.id} (worker_init_fn)"))
                return
            try:
                if hand.gates_delivery:
                    with board:
                        board.starting -= 1
                self._serve(hand, worker.kit)
            except BaseException as error:
                board.fail(error)
            finally:
                if hand.id < len(self._steps.readers) and self._steps.readers_on_threads:
                    with contextlib.suppress(Exception):
                        self._steps.readers[hand.id].close()
                RNG_CONTEXT.set(None)

    def _serve(self, hand: ThreadHand, kit: WorkerState) -> None:
        board, perform = self._board, self._steps.perform
        wait = functools.partial(self._wait, hand)
        while not (board.stopped or hand.retired):
            job = board.exchange(hand, None)
            while job is not None:
                job = board.exchange(hand, perform(job, kit, wait))
            if not (board.stopped or hand.retired):
                hand.bell.get()

    def _wait(self, hand: ThreadHand, future: Future[Any]) -> Any:
        future.add_done_callback(lambda _: hand.bell.put(None))
        while not future.done():
            if self._board.stopped:
                future.cancel()
                raise CancelledError
            hand.bell.get()
        return future.result()
