"""Decides how a pass keeps its workers apart."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.utils.data import default_convert

from aioloader._options import Options
from aioloader._shape import Shape, leaves_of
from aioloader._workers import handles, setup
from aioloader._workers.copies import Copiers
from aioloader._workers.observation.observer import Observer
from aioloader._workers.observation.precautions import Precautions
from aioloader._workers.observation.watch import Brief
from aioloader._workers.survey import Survey


class UserFunction(NamedTuple):
    """A stage's function, and what isolation must know of it."""

    name: str
    function: Any
    awaited: Sequence[Any] = ()
    """What runs on the loop for it, and is not copied."""
    yields: bool = False
    remote: bool = False


class Isolation:
    """Made on the consumer's thread. Copies show the dataset as it was at that moment."""

    def __init__(
        self,
        dataset: Any,
        shape: Shape,
        options: Options,
        stages: Sequence[UserFunction],
        precautions: Precautions,
        *,
        epoch: int | None,
        one_reader: bool,
        stacks: bool,
        gathers: bool,
    ) -> None:
        """`stacks`: the last function's results go straight into `default_collate`.

        `gathers`: whole batches are made without the user's code.
        """
        self.dataset, self.shape, self.options = dataset, shape, options
        self.epoch = epoch
        """The one that the loader had told the dataset by then."""
        self.functions = tuple(stage.function for stage in stages)
        self.precautions, self.copiers = precautions, Copiers()
        self.turn = threading.RLock()
        """Held by a worker that is starting, or is changing what the workers share."""
        unasked = options.num_workers is None and options.worker_init_fn is None
        self.in_place = (
            shape.stream and not shape.indexed and unasked and options.isolation != "copy"
        )
        """The stream itself is read, as under DataLoader's default."""
        of_functions = self._survey_all({id(each) for stage in stages for each in stage.awaited})
        unsafe = options.isolation == "auto" and options.num_workers != 0
        known = precautions.begin_pass(frozenset(self.survey.handles))
        found = self.survey.handles.items() if unsafe else ()
        self.handles = {path: each for path, each in found if path in known or not self.in_place}
        """Handles that make `"auto"` read serially, by the path that leads to each."""
        self.serial = shape.sync and (options.isolation == "serial" or bool(self.handles))
        self.serial_functions = unsafe and bool(of_functions.handles)
        """A stage or the collate function holds a handle too, and stays with the reader."""
        self.on_consumer = (self.serial or self.serial_functions) and any(
            map(handles.needs_this_thread, self.survey.handles.values())
        )
        guarded = [*leaves_of(dataset), *self.survey.handles.values()] if self.serial else []
        self.turns = handles.turns_for(guarded)
        self.survey.add("worker_init_fn", options.worker_init_fn)
        setup.adapt_libraries(self.survey)

        copyable = id(dataset) in self.survey.nodes and options.isolation != "shared"
        original = options.num_workers == 0 or self.serial or self.in_place
        self.copies_dataset = copyable and not original
        one_shot = hasattr(type(dataset), "__next__") and not copyable
        alone = self.serial or one_shot or one_reader or bool(shape.awaited)
        self.readers = 1 if alone else options.num_workers or 1
        """How many readers a dataset gets that is read in order."""

        self.separates = options.isolation != "shared" and options.num_workers != 0
        """Workers' writes are kept from each other, and from the originals."""
        self.detaches = self.separates and not (stacks and not stages)
        self.of_dataset = None if gathers else self._dataset_observer(stacks and not stages)
        self.of_stages = [
            self._observer(stage.name, stage.yields, stacks and stage is stages[-1])
            if not (stage.awaited or stage.remote)
            else None
            for stage in stages
        ]
        stock = stacks or options.collate_fn in (default_convert, list, tuple)
        self.of_collate = (
            None if stock else self._observer("collate_fn", False, False, owns_changes=False)
        )

    @property
    def minds_threads(self) -> bool:
        """Whether a function has been seen to use state that its thread has for itself."""
        observers = (self.of_dataset, *self.of_stages, self.of_collate)
        return self.precautions.main_thread_calls or any(o.minds_threads for o in observers if o)

    def _survey_all(self, shared: set[int]) -> Survey:
        """Set `survey`, and return the one of the functions alone."""
        dataset, shape, options = self.dataset, self.shape, self.options
        roots = [*(("transform", f) for f in self.functions), ("collate_fn", options.collate_fn)]
        thorough = options.worker_init_fn is not None
        unchanged = [setup.route_kept(*root) for root in roots] if options.isolate_rng else []
        routes_dataset = options.isolate_rng and (shape.sharded or not shape.stream)
        walked = setup.route_kept("dataset", dataset, thorough) if routes_dataset else None
        shared |= {id(part) for part in shape.awaited}
        if walked and all(unchanged) and not shared:
            self.survey = walked
        else:
            own_state = (
                shape.stream and options.num_workers != 0 and (thorough or options.num_workers)
            )
            stream = dataset if own_state else None
            route = setup.route_kept if routes_dataset else None
            self.survey = Survey(shared=shared, stream=stream, thorough=thorough, route=route)
            self.survey.add("dataset", dataset)
        of_functions = Survey(shared=shared)
        for name, root in roots:
            if id(root) not in shared:
                self.survey.add(name, root)
                of_functions.add(name, root)
        return of_functions

    def _observer(self, name: str, resumes: bool, stacked: bool, **changes: Any) -> Observer:
        options = self.options
        brief = Brief(
            name,
            may_copy=self.separates,
            may_serialise=self.separates and options.isolation != "copy",
            quiet=self.serial_functions,
            routes=options.isolate_rng,
            resumes=resumes,
            parallel=options.num_workers != 0 and not self.serial_functions,
            stacked=stacked,
        )
        return Observer(brief._replace(**changes), self.precautions, self.turn)

    def _dataset_observer(self, stacked: bool) -> Observer | None:
        options, stream = self.options, self.shape.stream and not self.shape.indexed
        if not self.shape.sync or type(self.dataset) in (list, tuple, range):
            return None  # there is no code to watch
        as_it_is = options.isolation == "serial"
        return self._observer(
            "the dataset",
            stream,
            stacked,
            fetches=True,
            quiet=self.serial,
            routes=options.isolate_rng and not stream,
            parallel=options.num_workers != 0
            and not self.serial
            and not (stream and self.readers == 1),
            in_place=self.in_place or as_it_is,
        )
