"""One worker's identity, objects and generators, and its way of calling the user's code."""

import functools
import threading
from collections.abc import Callable
from contextvars import Context
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from aioloader._compat import thread_state
from aioloader._compat.worker_info import IDENTITY, Identity
from aioloader._rng.contexts import RNG_CONTEXT, Pool, RngContext, WorkerRngContext, routing, run_in
from aioloader._workers import disposal, handles, kinds, process, starting, walking
from aioloader._workers.copies import Copy
from aioloader._workers.data import detached
from aioloader._workers.history import Witness
from aioloader._workers.knowledge import serialise
from aioloader._workers.observation import is_about_writing, may_blame_stand_in
from aioloader._workers.observer import Observer
from aioloader._workers.precautions import EVERYTHING
from aioloader._workers.routing import route_held
from aioloader._workers.swapping import OwnGlobals
from aioloader._workers.variables import Variable
from aioloader._workers.walking import Place

if TYPE_CHECKING:
    from aioloader._workers.isolation import Isolation

T = TypeVar("T")


class WorkerState:
    """It has the originals, until `become_worker`. One thread at a time may use it."""

    def __init__(self, isolation: "Isolation") -> None:
        self.isolation, self._precautions = isolation, isolation.precautions
        self.dataset, self.functions = isolation.dataset, isolation.functions
        self._collate = isolation.options.collate_fn
        self.copy = Copy(isolation.policy, isolation.template)
        self.identity: Identity | None = None
        self.globals = OwnGlobals(self.copy, self._precautions)
        self.dataset_epoch: int | None = None
        self.draws: RngContext | None = None
        """The worker's own generators, where it imitates a process. Samples then have none."""
        self.failure: BaseException | None = None
        """What `worker_init_fn` raised, where that belongs to the worker's batches."""
        self.generators: Pool = {}
        self._context: Context | None = None
        self._in_use = threading.RLock()
        self.host: str | None = None
        """The name of the thread that keeps it, if one does."""
        self.is_entered = False
        self._init_context: RngContext | None = None
        self._is_as_template = True
        self._calls: dict[str, int] = {}
        self._caches: dict[int, Any] = {}
        self._audits: list[tuple[Observer, list[tuple[Variable, Any]], Any]] = []
        self._jobs = self._reads = self._turns_taken = 0
        self._trusts = self._blamed = False

    # Beginning and ending

    def become_worker(self, worker: int, workers: int, base_seed: int, context: Context) -> None:
        """Take copies and run `worker_init_fn`, unless that is done. Jobs run in `context`."""
        with self._in_use:
            if self._context is None:
                self._context = context
                context.run(self._become, worker, workers, base_seed)

    def _become(self, worker: int, workers: int, base_seed: int) -> None:
        isolation, options = self.isolation, self.isolation.options
        self.dataset_epoch = isolation.epoch
        init = self._take_copies(reads_original=worker == 0 and isolation.reads_original)
        if isolation.shape.stream:
            # Those who only help a lone reader must not let worker_init_fn take a share for them.
            worker, workers = worker % isolation.readers, isolation.readers
        self.identity = Identity(
            worker, workers, base_seed + worker, self.dataset, self._precautions, self.copy
        )
        IDENTITY.set(self.identity)
        if init is not None or options.imitates:
            self._init_context = WorkerRngContext(base_seed, worker, routed=options.isolate_rng)
            self.draws = self._init_context if options.imitates else None
        isolation.enlist(self)
        if init is not None:
            try:
                self._initialise(init, worker)
            except Exception as error:
                if not options.imitates:
                    raise
                self.failure = error

    def _take_copies(self, reads_original: bool) -> Any:
        """Return the worker's own `worker_init_fn`."""
        isolation, options, copy = self.isolation, self.isolation.options, self.copy
        if not isolation.separates:
            return options.worker_init_fn
        try:
            functions, collate = (
                tuple(map(copy.of, isolation.functions)),
                copy.of(options.collate_fn),
            )
            dataset = isolation.dataset if reads_original else copy.of(isolation.dataset)
            init = options.worker_init_fn if reads_original else copy.of(options.worker_init_fn)
        except Exception as error:
            isolation.give_up_copying(error)
            return options.worker_init_fn
        self.dataset, self.functions, self._collate = dataset, functions, collate
        self._trusts = isolation.policy.trusts and bool(self._precautions.trusts_arrays)
        copy.report_unsafe(self._meet_unsafe if options.isolation == "auto" else None)
        return init

    def _initialise(self, init: Callable[[int], Any], worker: int) -> None:
        isolation, options = self.isolation, self.isolation.options
        observed = options.isolation in ("auto", "serial")
        if observed:
            isolation.await_consumer()
        modes = thread_state.modes()
        with isolation.turn:
            if observed:
                changed = run_in(self._init_context, starting.observe_init, self, init, worker)
            else:
                changed = run_in(self._init_context, init, worker) or True
            self.copy.end_job(publishes=False)
        self._is_as_template = not changed
        if thread_state.modes() != modes:
            self._precautions.bind_to_threads()
        if changed and isolation.routes_dataset:
            route_held(list(walking.walk(Place(self.dataset, "dataset"))))

    def move_to(self, host: str) -> None:
        self.host = host

    def take_failure(self) -> BaseException:
        """Give up the error, whose traceback will hold the consumer's frames."""
        error, self.failure = self.failure, None
        assert error is not None
        self.failure = RuntimeError(f"this worker's worker_init_fn has failed: {error!r:.200}")
        return error

    @property
    def has_own_dataset(self) -> bool:
        return self.dataset is not self.isolation.dataset

    def follow_epoch(self, epoch: int | None) -> None:
        """Pass on to a copy what the original has been told since the pass that it shows."""
        with self._in_use:
            before, self.dataset_epoch = self.dataset_epoch, epoch
            if self.has_own_dataset and epoch not in (None, before):
                self._is_as_template = False
                self.enter(self.dataset.set_epoch, epoch)

    def take_init_context(self) -> RngContext | None:
        """What `worker_init_fn` drew from. The worker's first stream goes on with it."""
        context, self._init_context = self._init_context, None
        return context

    def hand_in_counts(self) -> None:
        """Add what the worker has counted to the originals. It does nothing during a job."""
        if self._in_use.acquire(blocking=False):
            try:
                self.copy.additions.hand_in_counts(
                    self.copy.views, not self._precautions.remembering
                )
            finally:
                self._in_use.release()

    def clear_later(self, cache: Any) -> None:
        """It is keyed by this worker's copies, and would keep them and their handles for good."""
        if self.has_own_dataset:
            self._caches[id(cache)] = cache

    def recover(self) -> None:
        """Let go of the locks that Ctrl-C, landing where no `finally` runs, has left held."""
        variables = (each.lock for each in self._precautions.variables.values())
        locks: list[Any] = [self._in_use, self.isolation.turn, *variables]
        for lock in locks + [each.lock for each in self.isolation.locks]:
            while lock._is_owned():
                lock.release()

    def dispose(self) -> None:
        with self._in_use:
            self.hand_in_counts()
            process.withdraw_filters(self.identity)
            while self._caches:
                self._caches.popitem()[1].cache_clear()
            self.copy.dispose()
            self.globals.dispose()
            if self.identity is not None:
                self.identity.on_exit.close()
                if self.identity.info.id == 0 and self.isolation.reads_original:
                    disposal.forget_connections(self.isolation.places)
            self.failure, self._context = None, Context()

    # Jobs

    def enter(self, action: Callable[..., T], *args: Any) -> T:
        """Call `action` as this worker, on whichever thread."""
        if (context := self._context) is None:
            return action(*args)
        with self._in_use:
            try:
                self.is_entered = True
                return context.run(action, *args)
            finally:
                self.is_entered = False

    def run_job(self, fetches: bool, action: Callable[..., T], *args: Any) -> T:
        """Call it inside `enter`. Other loaders that use the same handles wait meanwhile."""
        isolation, copy = self.isolation, self.copy
        began = perf_counter() if copy.has_stand_ins else 0.0
        copy.begin_job()
        try:
            if isolation.locks and (fetches or isolation.serial_functions):
                with handles.holding(isolation.locks):
                    return action(*args)
            return action(*args)
        finally:
            self._end_job(began)

    def _end_job(self, began: float) -> None:
        precautions = self._precautions
        while self._turns_taken:
            self._turns_taken -= 1
            self.isolation.turn.release()
        unsettled = precautions.keeps_changing or (precautions.sets_up and not self._jobs)
        self._jobs += 1
        try:
            self.copy.end_job(publishes=not unsettled)
            self.audit()
        except Exception as error:
            self.isolation.give_up_copying(error)
        if began:
            self._review_guards(perf_counter() - began)

    def audit(self) -> None:
        while self._audits:
            observer, bindings, waiting = self._audits.pop()
            waited = waiting is not None and waiting == self.isolation.consumer_waiting()
            if not observer.serial and (found := observer.knowledge.judge.audit(bindings, waited)):
                serialise(observer.knowledge, [found], late=True)

    def _review_guards(self, seconds: float) -> None:
        precautions, lenders = self._precautions, self.copy.lenders.values()
        if precautions.trusts_arrays is None and self.isolation.policy.trusts:
            reads = self.copy.tensors_lent + sum(lender.lent for lender in lenders)
            written = self.copy.has_written or any(lender.is_private for lender in lenders)
            if written or self.isolation.lends_arrays:
                precautions.trust_arrays(False)
            else:
                precautions.note_clean_reads(reads - self._reads, seconds)
            self._reads = reads
        if self._trusts != (trusted := bool(precautions.trusts_arrays)):
            self._trusts = trusted
            for lender in list(lenders):
                lender.unguard(trusted)

    def _meet_unsafe(self, value: Any) -> None:
        """An item of a long container is used in turn, from before its first use."""
        if self.globals.in_use:
            return
        self.isolation.turn.acquire()
        self._turns_taken += 1
        cause = kinds.describe_unsafe("a part of an item of a long list or dict", value)
        self._precautions.make_serial(EVERYTHING, cause, "Make it on first use")

    # Calling the user's code

    def watched(self, observer: Observer | None, function: Callable[..., T]) -> Callable[..., T]:
        """`function`, for the length of one job."""
        if observer is None:
            return function
        if self.copy.has_stand_ins and not observer.role.resumes:
            function = _Retrying(self, observer, function).call
        self.begin_audit(observer)
        if not observer.is_idle(observer.role.name not in self._calls):
            return functools.partial(observer.call, self, function)
        self._calls[observer.role.name] = self._calls.get(observer.role.name, 0) + 1
        return function

    def begin_audit(self, observer: Observer) -> None:
        """Note what the variables hold, for comparing them once the unobserved calls are over."""
        if (variables := observer.knowledge.watched) and not observer.serial:
            bindings = [(variable, variable.get()) for variable in variables]
            self._audits.append((observer, bindings, self.isolation.consumer_waiting()))

    def stage(self, number: int) -> Callable[[Any], Any]:
        return self.watched(self.isolation.of_stages[number], self.functions[number])

    def collate(self, samples: Any) -> Any:
        isolation = self.isolation
        if self.draws is not None:
            RNG_CONTEXT.set(self.draws)
        batch = self.watched(isolation.of_collate, self._collate)(samples)
        observer = isolation.of_dataset
        return detached(batch) if self.draws and observer and observer.knowledge.aliases else batch

    def make_real(self, observer: Observer, error: Exception) -> bool:
        """After an error that a stand-in may have caused, return whether to call again."""
        writes = is_about_writing(error)
        if not may_blame_stand_in(error) or (self._blamed and not writes):
            return False
        if writes:
            self._precautions.trust_arrays(False)
        self._blamed, self._trusts = self._blamed or not writes, self._trusts and not writes
        if not self.copy.make_real(arrays=writes):
            return False
        if (context := RNG_CONTEXT.get()) is not None and not context.imitates:
            context.go_back({}, ())
        if self.draws is not None or observer.role.label != "dataset":
            self._precautions.warn_once(
                "stand-in",
                f"a call of {observer.role.name} refused the stand-in for its large data "
                f"({error!r:.200}), and was made again with a full copy, so one result may differ "
                "from a worker process's. Copy the part that it needs inside the call",
            )
        return True

    # What an observation asks of its worker

    def count_call(self, name: str) -> int:
        number = self._calls[name] = self._calls.get(name, 0) + 1
        return number

    def root(self, name: str) -> Any:
        """The worker's own dataset or function of that name."""
        roots = (self.dataset, *self.functions, self._collate)
        return roots[self.isolation.names.index(name)]

    def witness(self, root: Place, function: Callable[..., Any], args: Any) -> Witness | None:
        draws, isolation = routing(), self.isolation
        if draws is None or not self._is_as_template:
            return None
        if type(retrying := getattr(function, "__self__", None)) is _Retrying:
            function = retrying.function
        fresh = functools.partial(Copy, isolation.policy._replace(memos=None), isolation.template)
        return Witness(self.copy, fresh, function, args, draws, root)


class _Retrying(NamedTuple):
    """Calls a function again with real data, if it has refused a stand-in."""

    state: WorkerState
    observer: Observer
    function: Callable[[Any], Any]

    def call(self, argument: Any) -> Any:
        try:
            return self.function(argument)
        except Exception as error:
            if not self.state.make_real(self.observer, error):
                raise
        return self.function(argument)
