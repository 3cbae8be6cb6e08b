"""The objects that one thread works with, and its way of calling the user's code."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from aioloader._compat.worker_info import IDENTITY, Identity
from aioloader._rng.contexts import RngContext, WorkerRngContext, run_in
from aioloader._workers import disposal, handles, parts, setup
from aioloader._workers.copies import Copy
from aioloader._workers.isolation import Isolation
from aioloader._workers.observation import starting
from aioloader._workers.observation.observer import Observer
from aioloader._workers.observation.process import Settings
from aioloader._workers.observation.stored import get, put

T = TypeVar("T")


class WorkerState:
    """It has the originals, until `become_worker`."""

    def __init__(self, isolation: Isolation) -> None:
        self.isolation, self._precautions = isolation, isolation.precautions
        self.dataset = isolation.dataset
        self.functions = isolation.functions
        self._collate = isolation.options.collate_fn
        self.identity: Identity | None = None
        self.settings = Settings()
        self.dataset_epoch: int | None = None
        self._copy = Copy(isolation.survey, isolation.copiers)
        self._init_context: RngContext | None = None
        self._arguments: tuple[int, int, int] | None = None
        self._borrowed = self._copied = False
        self._called: set[Observer] = set()
        self._version, self._restarts = 0, self._precautions.restarts
        self._variables: dict[tuple[int, Any], Any] = {}
        """Its own values of the variables that are swapped in for its calls."""
        self._displaced: list[tuple[Any, Any, Any]] = []
        self._caches: dict[int, Any] = {}

    def become_worker(self, worker: int, workers: int, base_seed: int) -> None:
        """Take copies for the calling thread, and run `worker_init_fn`."""
        isolation, self.dataset_epoch = self.isolation, self.isolation.epoch
        self._arguments = worker, workers, base_seed
        options, stream = isolation.options, isolation.shape.stream
        init = options.worker_init_fn
        reader = worker == 0 and not isolation.on_consumer
        self._borrowed = reader and (isolation.serial or isolation.in_place)
        self._copied = options.isolation != "shared" and not (reader and isolation.serial_functions)
        if self._copied:
            keep = [id(isolation.dataset)] * isolation.in_place
            self._copy = copy = Copy(isolation.survey, isolation.copiers, keep)
            self.functions = tuple(map(copy.of, isolation.functions))
            self._collate = copy.of(options.collate_fn)
            if not self._borrowed:
                self.dataset, init = copy.of(isolation.dataset), copy.of(init)
            self._version = 0
            self.catch_up()
        if stream:
            # Those who only help a lone reader must not let worker_init_fn take a share for them.
            worker, workers = worker % isolation.readers, isolation.readers
        self.identity = Identity(
            worker,
            workers,
            base_seed + worker,
            self.dataset,
            self._precautions,
            self._copy,
        )
        IDENTITY.set(self.identity)
        if init is not None:
            self._init_context = WorkerRngContext(base_seed, worker, routed=options.isolate_rng)
            watched = options.isolation in ("auto", "serial")
            start = (
                functools.partial(starting.watch, self, self._precautions, init)
                if watched
                else init
            )
            with isolation.turn, self._copy.keeping_changes():
                run_in(self._init_context, start, worker)
            if options.isolate_rng and not stream:
                setup.route_kept("dataset", self.dataset)

    @property
    def has_own_dataset(self) -> bool:
        return self.dataset is not self.isolation.dataset

    def follow_epoch(self, epoch: int | None) -> None:
        """Pass on to a copy what the original has been told since the pass that it shows."""
        before, self.dataset_epoch = self.dataset_epoch, epoch
        if self.has_own_dataset and epoch not in (None, before):
            self.dataset.set_epoch(epoch)

    def take_init_context(self) -> RngContext | None:
        """What `worker_init_fn` drew from. The worker's first stream goes on with it."""
        context, self._init_context = self._init_context, None
        return context

    # Calling the user's code

    def refresh(self) -> None:
        """Called before a job, to follow what other workers have found."""
        if self._version == self._precautions.version:
            return
        stale, self._restarts = (
            self._restarts != self._precautions.restarts,
            self._precautions.restarts,
        )
        if stale and self._arguments is not None and not self.isolation.shape.stream:
            epoch = self.dataset_epoch
            self.dispose()
            self.become_worker(*self._arguments)
            self.follow_epoch(epoch)
        self.catch_up()

    def watched(self, observer: Observer | None, function: Callable[..., T]) -> Callable[..., T]:
        """`function`, for the length of one job."""
        if observer is None or observer.is_idle(observer not in self._called):
            return function
        return functools.partial(self._call, observer, function)

    def _call(self, observer: Observer, function: Callable[..., T], *args: Any) -> T:
        first = observer not in self._called
        self._called.add(observer)
        return observer.call(self, first, function, *args)  # type: ignore[no-any-return]

    def stage(self, number: int) -> Callable[[Any], Any]:
        return self.watched(self.isolation.of_stages[number], self.functions[number])

    @property
    def collate(self) -> Callable[[Any], Any]:
        return self.watched(self.isolation.of_collate, self._collate)

    def in_turn(self, fetches: bool, action: Callable[..., T], *args: Any) -> T:
        """Run a job's `action`, in turn with other loaders that use the same handles."""
        wanted = fetches or self.isolation.serial_functions
        with handles.taking(self.isolation.turns if wanted else []):
            return action(*args)

    # What an observer asks of its caller

    def roots(self) -> list[tuple[str, Any]]:
        functions = [("transform", function) for function in self.functions]
        return [("dataset", self.dataset), *functions, ("collate_fn", self._collate)]

    def owns(self, value: Any, holder: Any = None, key: Any = None) -> bool:
        if self._copy.owns(value):
            return True
        if self._borrowed or not self._copied:  # it alone uses what others would have copies of
            node = self.isolation.survey.nodes.get(id(value))
            if node is not None or id(holder) in self.isolation.survey.nodes:
                return node is not None
        return self._copy.owns(value, holder, key)

    def catch_up(self) -> None:
        with self._precautions.undoing:
            self._version = self._precautions.version
            if self._precautions.private:
                self._copy.make_private(self._precautions.private)

    def take_over(self, holder: Any, key: Any) -> Any:
        mine = self._variables[id(holder), key] = self._copy.deep(get(holder, key))
        return mine

    def swap_in(self) -> None:
        self.settings.enter()
        for name, (holder, key) in self._precautions.swapped.items():
            self._displaced.append((holder, key, get(holder, key)))
            mine = self._variables[name] if name in self._variables else self.take_over(holder, key)
            put(holder, key, mine)

    def swap_out(self) -> None:
        while self._displaced:
            holder, key, theirs = self._displaced.pop()
            self._variables[id(holder), key] = get(holder, key)
            put(holder, key, theirs)
        self.settings.leave()

    def clear_later(self, cache: Any) -> None:
        """It is keyed by this worker's copies, and would keep them and their handles for good."""
        self._caches[id(cache)] = cache

    def dispose(self) -> None:
        self.settings.withdraw()
        while self._caches:
            self._caches.popitem()[1].cache_clear()
        self._copy.dispose()
        disposal.dispose([self._variables])
        self._variables.clear()
        if self.identity is not None:
            self.identity.on_exit.close()
        for node in list(self.isolation.survey.nodes.values()) if self._borrowed else ():
            # A connection that this thread opened lazily would refuse every later reader.
            for key, part in parts.parts_of(node.value).items() if node.parts else ():
                if node.parts.get(key) is not part and handles.needs_this_thread(part):
                    parts.assign(node.value, key, node.parts.get(key))
                    with contextlib.suppress(Exception):
                        part.close()
