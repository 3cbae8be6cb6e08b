"""Decides how a pass keeps its workers apart."""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

from torch.utils.data import default_convert

from aioloader._compat import thread_state
from aioloader._options import Options
from aioloader._rng import kept_generators
from aioloader._shape import Shape, leaves_of
from aioloader._workers import handles, kinds, memory, parts, routing, setup, walking
from aioloader._workers.audit import Audit
from aioloader._workers.copies import Copy, Policy
from aioloader._workers.kinds import Kind, kind_of
from aioloader._workers.knowledge import Role
from aioloader._workers.memos import Memos
from aioloader._workers.observer import Observer
from aioloader._workers.precautions import EVERYTHING, Precautions
from aioloader._workers.state import WorkerState
from aioloader._workers.walking import Place

_DATASET, _COLLATE = "the dataset", "collate_fn"


class UserFunction(NamedTuple):
    """A stage's function, and what isolation must know of it."""

    name: str
    function: Any
    awaited: Sequence[Any] = ()
    """What runs on the loop for it, and is not copied."""
    yields: bool = False
    remote: bool = False


class Work(NamedTuple):
    """What a pass runs."""

    dataset: Any
    shape: Shape
    options: Options
    stages: Sequence[UserFunction]
    epoch: int | None
    """The one that the loader had told the dataset when the pass began."""
    one_reader: bool
    saves_state: bool
    """It is a map-style dataset whose readers' states go into a checkpoint."""
    stacks: bool
    """The last function's results go straight into `default_collate`."""
    gathers: bool
    """Whole batches are made without the user's code."""


class Isolation:
    """Made on the consumer's thread. Copies show the dataset as it was at that moment."""

    def __init__(self, work: Work, precautions: Precautions) -> None:
        self.dataset, self.shape, self.options = dataset, shape, options = work[:3]
        self.epoch, self.precautions = work.epoch, precautions
        self.functions = tuple(stage.function for stage in work.stages)
        self.names = (_DATASET, *(stage.name for stage in work.stages), _COLLATE)
        self.modes = thread_state.modes() if options.imitates else None
        """The trainer's grad mode and autocast, which a fork would have passed on."""
        self.turn = threading.RLock()
        """Held by a worker that is starting, or is making a serial call."""
        unasked = options.num_workers is None and options.worker_init_fn is None
        self.in_place = (
            shape.stream and not shape.indexed and unasked and options.isolation != "copy"
        )
        """The stream itself is read, as under DataLoader's default."""
        self.separates = options.isolation != "shared" and options.num_workers != 0
        """Workers' writes are kept from each other, and from the originals."""
        per_sample = options.isolate_rng and not options.imitates
        self.routes_dataset = per_sample and (shape.sharded or not shape.stream)
        walks = self._walk_all(work, per_sample)
        self.places = walks[0]
        self._find_handles(walks)
        self.reads_original = self.in_place or options.isolation == "serial"
        self.reads_original |= self.serial and shape.stream and not shape.indexed
        self.policy, self.template = self._make_template(work)
        copyable = self.separates and self.template.of(dataset) is not dataset
        self.copies_dataset = copyable and not (self.reads_original or self.on_consumer)
        one_shot = hasattr(type(dataset), "__next__") and not copyable
        alone = self.serial or one_shot or work.one_reader or bool(shape.awaited)
        self.readers = 1 if alone else options.num_workers or 1
        """How many readers a dataset gets that is read in order."""
        self.detaches = self.separates and not (work.stacks and not work.stages)
        self._make_observers(work, walks)
        self._audit = Audit(self.template.uncopied, list(chain(*walks)), precautions)
        self._states: weakref.WeakSet[WorkerState] = weakref.WeakSet()
        self._fixed: dict[int, WorkerState] = {}
        self._lock, self._asked = threading.RLock(), threading.Event()
        self.consumer_waiting: Callable[[], float | None] = lambda: None
        """Gives when the consumer began to wait, or `None` if it is not waiting."""

    def _walk_all(self, work: Work, per_sample: bool) -> list[list[Place]]:
        """The places of the dataset, of each stage and of the collate function, once routed."""
        roots = [Place(self.dataset, "dataset"), *(Place(f, "transform") for f in self.functions)]
        roots.append(Place(self.options.collate_fn, _COLLATE))
        walks = [list(walking.walk(root)) for root in roots]
        everything = list(chain(*walks))
        setup.adapt_libraries({base for at in everything for base in type(at.value).__mro__})
        if self.options.isolate_rng:
            routing.bind_modules(everything)
            for places in [*walks[1:], walks[0]]:
                generators = self.routes_dataset if places is walks[0] else per_sample
                if routing.route_held(places, generators):
                    walks = [list(walking.walk(root)) for root in roots]
        return walks

    def _find_handles(self, walks: list[list[Place]]) -> None:
        shape, options = self.shape, self.options
        awaited = {id(part) for part in shape.awaited}
        found = [{at.path: at.value for at in _unsafe_among(each, awaited)} for each in walks]
        held = {path: each for handles_of in found for path, each in handles_of.items()}
        known = self.precautions.begin_pass(frozenset(held))
        unsafe = options.isolation == "auto" and options.num_workers != 0
        self.handles = {
            p: h for p, h in held.items() if unsafe and (p in known or not self.in_place)
        }
        """What makes `"auto"` read serially, by the path that leads to each."""
        self.serial = shape.sync and (options.isolation == "serial" or bool(self.handles))
        self.serial_functions = unsafe and any(found[1:])
        """A stage or the collate function holds a handle too, and stays with the reader."""
        serial = self.serial or self.serial_functions
        self.on_consumer = serial and any(map(handles.needs_this_thread, held.values()))
        self.locks = handles.locks_for([*leaves_of(self.dataset), *held.values()] * self.serial)

    def _make_template(self, work: Work) -> tuple[Policy, Copy]:
        dataset, shape, options = work[:3]
        shared = {id(each) for each in shape.awaited}
        shared |= {id(each) for stage in work.stages for each in stage.awaited}
        stays = type(dataset) in (list, tuple) or kind_of(type(dataset)) is Kind.ITERATOR
        if self.in_place or stays or work.gathers:
            shared.add(id(dataset))
        copies_stream = shape.stream and not (shape.sharded or self.in_place)
        keeps = not (options.imitates or copies_stream or work.saves_state)
        policy = Policy(
            self.precautions,
            memory.PrivateBlocks(),
            functools.partial(_generator_for_worker, options, copies_stream),
            shared,
            Memos(self.precautions) if keeps else None,
            trusts=not shape.stream,
        )
        template = Copy(policy)
        roots = dataset, *self.functions, options.collate_fn, options.worker_init_fn
        try:
            for root in roots if self.separates else ():
                template.of(root)
        except Exception as error:
            self.give_up_copying(error)
            self.separates = False
        template.disarm_with(self)
        return policy, template

    def give_up_copying(self, error: Exception) -> None:
        cause = f"the dataset or a function could not be copied for each worker ({error!r:.200})"
        fix = "Keep less in its attributes, or pass isolation='shared' if threads can share it"
        self.precautions.make_serial(EVERYTHING, cause, fix)

    def _make_observers(self, work: Work, walks: list[list[Place]]) -> None:
        options, stages = self.options, work.stages
        compares = options.isolation in ("auto", "serial") and options.num_workers != 0
        per_sample = options.isolate_rng and not options.imitates
        usual = Role(
            name="",
            label="transform",
            parallel=options.num_workers != 0 and not self.on_consumer,
            compares=compares,
            quiet=self.serial_functions,
            witnesses=compares and not options.imitates,
            routes=options.isolate_rng,
            routes_own=per_sample,
            detaches=self.separates,
            patient=options.in_order,
        )

        def observer(number: int, **details: Any) -> Observer:
            role = usual._replace(name=self.names[number], **details)
            return Observer(role, walks[number], self.precautions, self.turn)

        has_code = self.shape.sync and type(self.dataset) not in (list, tuple, range)
        reads = has_code and not work.gathers and (self.shape.indexed or not self.shape.sharded)
        self.of_dataset = observer(0, **self._dataset_role(work, usual)) if reads else None
        self.of_stages = [
            None
            if stage.awaited or stage.remote
            else observer(n, resumes=stage.yields, stacked=work.stacks and n == len(stages))
            for n, stage in enumerate(stages, 1)
        ]
        stock = work.stacks or options.collate_fn in (default_convert, list, tuple)
        self.of_collate = None if stock else observer(-1, label=_COLLATE)
        self._observers = [o for o in (self.of_dataset, *self.of_stages, self.of_collate) if o]

    def _dataset_role(self, work: Work, usual: Role) -> dict[str, Any]:
        stream = self.shape.stream and not self.shape.indexed
        return {
            "label": "dataset",
            "quiet": self.serial,
            "witnesses": usual.witnesses and not (stream or work.saves_state or self.serial),
            "routes": usual.routes and (not stream or self.readers > 1 or self.options.imitates),
            "routes_own": usual.routes_own and not stream,
            "detaches": usual.detaches and not self.options.imitates,
            "stacked": work.stacks and not work.stages,
            "resumes": stream,
            "in_place": self.reads_original,
        }

    @property
    def lends_arrays(self) -> bool:
        """Whether parts of large arrays go on to code that may change them."""
        return any(observer.knowledge.lends for observer in self._observers)

    # The workers of the pass

    def state_of(self, worker: int) -> WorkerState:
        """Each of a fixed number of workers is one identity, whichever thread runs its jobs."""
        if not self.options.num_workers or self.options.guarded:
            return WorkerState(self)
        with self._lock:
            if worker not in self._fixed:
                self._fixed[worker] = WorkerState(self)
            return self._fixed[worker]

    def release(self) -> None:
        """The workers are ending. Those that have no thread to do so are disposed of here."""
        states, self._fixed = self._fixed, {}
        for state in states.values() if self.on_consumer else ():
            state.dispose()

    def enlist(self, state: WorkerState) -> None:
        with self._lock:
            self._states.add(state)

    def follow_consumer(self, waiting: Callable[[], float | None]) -> None:
        self.consumer_waiting = waiting

    def note_asked(self) -> None:
        """The consumer has asked for a batch, or never will."""
        self._asked.set()

    def await_consumer(self) -> None:
        """A loader's first `worker_init_fn` runs only once the trainer has stopped to wait."""
        if self.precautions.passes == 1:
            self._asked.wait()

    def end_pass(self) -> None:
        """Called by the consumer, once every job has ended."""
        for state in self._enlisted():
            state.hand_in_counts()
        self._audit.check()

    def recover(self) -> None:
        """Called by the consumer after an interrupt, which may have found it in any worker."""
        for state in self._enlisted():
            state.recover()

    def _enlisted(self) -> list[WorkerState]:
        with self._lock:
            return list(self._states)


def _unsafe_among(places: list[Place], awaited: set[int]) -> list[Place]:
    return [at for at in places if kinds.is_unsafe(at.value) and _is_in_use(at, awaited)]


def _is_in_use(place: Place, awaited: set[int]) -> bool:
    """A closure captures whatever is around it, so only a handle right there counts as held."""
    depth, at = 0, place
    while at.outer is not None and id(at.value) not in awaited:
        if at.is_captured and (depth > 1 or not handles.is_unsafe(place.value) or _has_lock(at)):
            return False
        depth, at = depth + 1, at.outer
    return id(at.value) not in awaited


def _has_lock(captured: Place) -> bool:
    return kinds.has_lock(parts.parts_of(captured.holder))


def _generator_for_worker(options: Options, copies_stream: bool, generator: Any) -> Any:
    routed = isinstance(generator, kept_generators.Kept)
    if options.imitates or (copies_stream and not routed):
        return kept_generators.forked(generator)
    return routing.routed(generator, "dataset/item") if options.isolate_rng else generator
