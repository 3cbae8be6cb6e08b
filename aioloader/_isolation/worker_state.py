"""Decides how a pass keeps its workers apart, and gives each the objects it works with."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterDataPipe

from aioloader._isolation import handles, parts, setup
from aioloader._isolation.copies import Copy, Vacancy
from aioloader._isolation.rng_context import RNG_CONTEXT, RngContext, WorkerRngContext
from aioloader._isolation.survey import Survey
from aioloader._isolation.worker_info import IDENTITY, Identity
from aioloader._options import Options
from aioloader._shape import Shape, leaves_of


@dataclass(slots=True)
class WorkerState:
    """What one thread works with."""

    dataset: Any
    transform: Any
    collate: Callable[[Any], Any]
    copy: Copy | None = None
    identity: Identity | None = None
    context: RngContext | None = None
    """What `worker_init_fn` drew from. The worker's first stream goes on with it."""
    borrowed: Survey | None = None
    """Set where the thread reads the caller's own dataset object."""

    def dispose(self) -> None:
        if self.copy is not None:
            self.copy.dispose()
        for node in self.borrowed.nodes.values() if self.borrowed else ():
            # A connection that this thread opened lazily would refuse every later reader.
            for key, part in parts.parts_of(node.value).items() if node.parts else ():
                if node.parts.get(key) is not part and handles.needs_this_thread(part):
                    parts.assign(node.value, key, node.parts.get(key))
                    part.close()


class Isolation:
    """Made on the consumer's thread. Copies show the dataset as it was at that moment."""

    def __init__(self, dataset: Any, shape: Shape, options: Options) -> None:
        self._dataset, self._shape, self._options = dataset, shape, options
        self._init_lock = threading.Lock()
        functions = {"transform": options.transform, "collate_fn": options.collate_fn}
        surveys: dict[str, Survey | None] = {}
        if options.isolate_rng:
            roots = functions if shape.stream else {"dataset": dataset, **functions}
            surveys = {
                n: setup.route_kept(n, root) for n, root in roots.items() if root is not None
            }

        shared = {id(part) for part in shape.awaited}
        if (walked := surveys.get("dataset")) and all(surveys.values()) and not shared:
            self._survey = walked
        else:
            copied = options.num_workers or (options.worker_init_fn and options.num_workers is None)
            own_state = shape.stream and bool(copied)
            self._survey = Survey(shared=shared, stream=dataset if own_state else None)
            self._survey.add("dataset", dataset)
        of_functions = Survey(shared=shared)
        for name, root in functions.items():
            self._survey.add(name, root)
            of_functions.add(name, root)
        unsafe = options.isolation == "auto" and options.num_workers != 0
        self.handles = dict(self._survey.handles) if unsafe else {}
        """Handles that make `"auto"` read serially, by the path that leads to each."""
        self.serial = shape.sync and (options.isolation == "serial" or bool(self.handles))
        self.serial_functions = unsafe and bool(of_functions.handles)
        """The transform or collate function holds a handle too, and stays with the reader."""
        self.on_consumer = (self.serial or self.serial_functions) and any(
            map(handles.needs_this_thread, self._survey.handles.values())
        )
        guarded = [*leaves_of(dataset), *self._survey.handles.values()]
        self.turns = handles.turns_for(guarded) if self.serial else []
        self._survey.add("worker_init_fn", options.worker_init_fn)
        self._vacancies = [] if shape.stream else [Vacancy(p) for p in self._survey.vacant]
        setup.adapt_libraries(self._survey)

    @property
    def streams(self) -> int:
        """How many readers an iterable dataset gets."""
        copied = id(self._dataset) in self._survey.nodes and self._options.isolation != "shared"
        one_shot = isinstance(self._dataset, Iterator) and not copied
        if (
            self.serial
            or one_shot
            or self._shape.awaited
            or isinstance(self._dataset, IterDataPipe)
        ):
            return 1
        return self._options.num_workers or 1

    def originals(self) -> WorkerState:
        return WorkerState(self._dataset, self._options.transform, self._options.collate_fn)

    def equip(self, state: WorkerState, worker: int, workers: int, base_seed: int) -> None:
        """Turn `state`, from `originals`, into the calling thread's, and run `worker_init_fn`."""
        options = self._options
        init = options.worker_init_fn
        reader = worker == 0 and not self.on_consumer
        if options.isolation != "shared" and not (reader and self.serial_functions):
            state.copy = Copy(self._survey, [] if self.serial else self._vacancies)
            state.transform, state.collate = (
                state.copy.of(state.transform),
                state.copy.of(state.collate),
            )
            if not (reader and self.serial):
                state.dataset, init = state.copy.of(state.dataset), state.copy.of(init)
        if reader and self.serial:
            state.borrowed = self._survey
        if self._shape.stream:
            # Those who only help a lone reader must not let worker_init_fn take a share for them.
            worker, workers = worker % self.streams, self.streams
        state.identity = Identity(worker, workers, base_seed + worker, state.dataset)
        IDENTITY.set(state.identity)
        if init is not None:
            state.context = WorkerRngContext(base_seed, worker, routed=options.isolate_rng)
            token = RNG_CONTEXT.set(state.context)
            try:
                changes = state.copy.keeping_changes() if state.copy else contextlib.nullcontext()
                with self._init_lock, changes:
                    init(worker)
            finally:
                RNG_CONTEXT.reset(token)
            if options.isolate_rng and not self._shape.stream:
                setup.route_kept("dataset", state.dataset)
