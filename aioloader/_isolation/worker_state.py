"""Decides how a pass keeps its workers apart, and gives each the objects it works with."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from aioloader._isolation import handles, parts, setup
from aioloader._isolation.copies import Copy, Vacancy
from aioloader._isolation.rng_context import RngContext, WorkerRngContext, run_in
from aioloader._isolation.survey import Survey
from aioloader._isolation.worker_info import IDENTITY, Identity
from aioloader._options import Options
from aioloader._shape import Shape, leaves_of

T = TypeVar("T")


class Isolation:
    """Made on the consumer's thread. Copies show the dataset as it was at that moment."""

    def __init__(
        self,
        dataset: Any,
        shape: Shape,
        options: Options,
        functions: Sequence[Any],
        awaited: Sequence[Any],
        one_reader: bool,
    ) -> None:
        """`functions` are the stages'. Those in `awaited` run on the loop, and are not copied."""
        self.dataset, self.shape, self.options = dataset, shape, options
        self.functions = tuple(functions)
        self.init_lock = threading.Lock()
        roots = [*(("transform", f) for f in functions), ("collate_fn", options.collate_fn)]
        unchanged = [setup.route_kept(*root) for root in roots] if options.isolate_rng else []
        routes_dataset = options.isolate_rng and (shape.sharded or not shape.stream)
        walked = setup.route_kept("dataset", dataset) if routes_dataset else None

        shared = {id(part) for part in (*shape.awaited, *awaited)}
        if walked and all(unchanged) and not shared:
            self.survey = walked
        else:
            copied = options.num_workers or (options.worker_init_fn and options.num_workers is None)
            own_state = shape.stream and bool(copied)
            self.survey = Survey(shared=shared, stream=dataset if own_state else None)
            self.survey.add("dataset", dataset)
        of_functions = Survey(shared=shared)
        for name, root in roots:
            if id(root) not in shared:
                self.survey.add(name, root)
                of_functions.add(name, root)
        unsafe = options.isolation == "auto" and options.num_workers != 0
        self.handles = dict(self.survey.handles) if unsafe else {}
        """Handles that make `"auto"` read serially, by the path that leads to each."""
        self.serial = shape.sync and (options.isolation == "serial" or bool(self.handles))
        self.serial_functions = unsafe and bool(of_functions.handles)
        """A stage or the collate function holds a handle too, and stays with the reader."""
        self.on_consumer = (self.serial or self.serial_functions) and any(
            map(handles.needs_this_thread, self.survey.handles.values())
        )
        guarded = [*leaves_of(dataset), *self.survey.handles.values()]
        self.turns = handles.turns_for(guarded) if self.serial else []
        self.survey.add("worker_init_fn", options.worker_init_fn)
        self.vacancies = [] if shape.stream else [Vacancy(p) for p in self.survey.vacant]
        setup.adapt_libraries(self.survey)

        copyable = id(dataset) in self.survey.nodes and options.isolation != "shared"
        self.copies_dataset = copyable and options.num_workers != 0 and not self.serial
        one_shot = isinstance(dataset, Iterator) and not copyable
        alone = self.serial or one_shot or one_reader or bool(shape.awaited)
        self.readers = 1 if alone else options.num_workers or 1
        """How many readers a dataset gets that is read in order."""


class WorkerState:
    """What one thread works with: the originals, until `become_worker`."""

    def __init__(self, isolation: Isolation) -> None:
        self._isolation = isolation
        self.dataset = isolation.dataset
        self.functions = isolation.functions
        self.collate = isolation.options.collate_fn
        self.identity: Identity | None = None
        self.watches_handles = bool(isolation.turns or isolation.vacancies)
        """Jobs must be run through `call`."""
        self._copy: Copy | None = None
        self._init_context: RngContext | None = None
        self._borrowed = False
        self.dataset_epoch: int | None = None

    def become_worker(self, worker: int, workers: int, base_seed: int, epoch: int | None) -> None:
        """Take copies for the calling thread, and run `worker_init_fn`."""
        isolation, self.dataset_epoch = self._isolation, epoch
        options, stream = isolation.options, isolation.shape.stream
        init = options.worker_init_fn
        reader = worker == 0 and not isolation.on_consumer
        self._borrowed = reader and isolation.serial
        if options.isolation != "shared" and not (reader and isolation.serial_functions):
            vacancies = [] if isolation.serial else isolation.vacancies
            self._copy = copy = Copy(isolation.survey, vacancies)
            self.functions = tuple(map(copy.of, self.functions))
            self.collate = copy.of(self.collate)
            if not self._borrowed:
                self.dataset, init = copy.of(self.dataset), copy.of(init)
        if stream:
            # Those who only help a lone reader must not let worker_init_fn take a share for them.
            worker, workers = worker % isolation.readers, isolation.readers
        self.identity = Identity(worker, workers, base_seed + worker, self.dataset)
        IDENTITY.set(self.identity)
        if init is not None:
            self._init_context = WorkerRngContext(base_seed, worker, routed=options.isolate_rng)
            changes = self._copy.keeping_changes() if self._copy else contextlib.nullcontext()
            with isolation.init_lock, changes:
                run_in(self._init_context, init, worker)
            if options.isolate_rng and not stream:
                setup.route_kept("dataset", self.dataset)

    @property
    def has_own_dataset(self) -> bool:
        return self.dataset is not self._isolation.dataset

    def follow_epoch(self, epoch: int | None) -> None:
        """Pass on to a copy that outlasts its pass what the original has since been told."""
        before, self.dataset_epoch = self.dataset_epoch, epoch
        if self.has_own_dataset and epoch not in (None, before):
            self.dataset.set_epoch(epoch)

    def take_init_context(self) -> RngContext | None:
        """What `worker_init_fn` drew from. The worker's first stream goes on with it."""
        context, self._init_context = self._init_context, None
        return context

    def call(self, fetches: bool, action: Callable[..., T], *args: Any) -> T:
        """Run a job's `action`, in turn with other users of any handle that it may touch."""
        isolation = self._isolation
        if isolation.turns and (fetches or isolation.serial_functions):
            with handles.taking(isolation.turns):
                return action(*args)
        result = action(*args)
        while self._copy is not None and self._copy.unshare_handles() and fetches:
            result = action(*args)
        return result

    def dispose(self) -> None:
        if self._copy is not None:
            self._copy.dispose()
        for node in self._isolation.survey.nodes.values() if self._borrowed else ():
            # A connection that this thread opened lazily would refuse every later reader.
            for key, part in parts.parts_of(node.value).items() if node.parts else ():
                if node.parts.get(key) is not part and handles.needs_this_thread(part):
                    parts.assign(node.value, key, node.parts.get(key))
                    part.close()
