"""Cuts a loader's stages into segments, and joins those into a pipeline.

A segment ends at a generator stage or before an ordered one. With neither, a pass has one
segment: fetch, the stages, collate.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from typing import Any, NamedTuple

from aioloader._batching import collate
from aioloader._batching.by_count import CountBatcher
from aioloader._engine.admission import RunsOn
from aioloader._engine.lookahead import Lookahead
from aioloader._engine.ordered import Resumed, WindowRunner, batches_of
from aioloader._engine.pipeline import Pipeline
from aioloader._engine.protocols import Entry, Source, Step, Window
from aioloader._engine.queue import StageQueue
from aioloader._engine.scheduler import Scheduler
from aioloader._engine.segment import Segment, blocks_of, samples_of
from aioloader._engine.work import Block, Route
from aioloader._pass.queues import Queues
from aioloader._pass.resources import Resources
from aioloader._pass.spec import Spec
from aioloader._plan.cursor import Cursor
from aioloader._plan.orders import Units
from aioloader._plan.sampling import check_agreement, gather
from aioloader._runners.executors import OnExecutor, Remote
from aioloader._shape import leaves_of
from aioloader._sources.fetch import FetchBlockStep, FetchStep, GatherStep
from aioloader._sources.map_style import MapSource
from aioloader._sources.reader import ReaderSettings, StreamReader
from aioloader._sources.shards.background import Background
from aioloader._sources.shards.sharded import PartFetchStep, ShardSource, ShardStep
from aioloader._sources.shards.whole_batches import WholeBatches
from aioloader._sources.stream import ReadStep, StreamSource
from aioloader._stages.batched import GroupStep, with_group_windows
from aioloader._stages.chain import Function, Ordered
from aioloader._stages.flat_map import FlatMapStep, Flattener
from aioloader._stages.map import AsyncMapStep, MapStep, RemoteMapStep
from aioloader._util.seeds import derive


class Opening(NamedTuple):
    """Where a pass begins."""

    cursor: Cursor
    units: Units | None
    """`None` for a stream."""
    resumed: bool
    loaded: bool
    """The loader has been given a state, for this pass or an earlier one."""
    deferred: bool
    """See `Epochs`."""
    probe: bool
    dataset_epoch: int | None


class Assembly:
    """Makes the steps and queues at once, and the pipeline when it is given their scheduler."""

    def __init__(
        self, spec: Spec, opening: Opening, queues: Queues, readers: int, resources: Resources
    ) -> None:
        """`readers` read the dataset in order. With 0, any worker fetches any sample."""
        self._spec, self._opening, self._queues = spec, opening, queues
        self._readers, self._resources = readers, resources
        self._key, self._regroups = opening.cursor.draw_key, bool(spec.sampling.layout)
        self._parts = _cut(spec)
        segments = sum(isinstance(part, list) for part in self._parts) + self._regroups
        self._most_bytes = spec.options.max_buffer_bytes / segments
        self._cuts = spec.shape.sharded and spec.sampling.layout == ("batches",)
        """No stage holds samples back, so the source's blocks can be cut into batches."""
        self.on_demand = (
            spec.shape.sync
            and spec.options.num_workers == 0
            and not any(function.awaits for function in spec.functions)
            and not (spec.shape.sharded and spec.shape.awaited)
        )
        self.lookaheads: list[Lookahead] = []
        self._planned: list[int] = []
        """For each segment with steps, how many samples make a block."""
        self._routes: list[Route] = []
        self._streams: list[StreamReader] = []
        self._background = Background(resources.holder) if spec.shape.sharded else None
        self.collating: collate.CollateStep
        for part in self._parts:
            if isinstance(part, list):
                self._add_segment(part)
        if self._regroups:
            self._add_collating_segment()

    def _add_segment(self, functions: list[Function]) -> None:
        spec, number = self._spec, len(self._routes)
        if spec.options.imitates:
            self._add_only_segment(self._queues.for_imitation(self._readers))
            return
        gathers = not number and gathers_batches(spec)
        whole = spec.shape.stream or spec.shape.batched or gathers
        fetching = [] if number else self._queues.for_fetch(self._readers, whole)
        groups, steps = _groups(functions), [] if number else self._part_fetches()
        steps += [self._step_for(group) for group in groups]
        queues = [*fetching, *(step.queue for step in steps)]
        collating = None
        if not self._regroups:
            shares = groups and groups[-1][0].ordinary and not groups[-1][0].awaits
            queue = self._queues.for_collate(beside=steps[-1].queue if shares else None)
            # A thread collates the batch whose last sample it finishes, and a task seldom does.
            queues += [queue] if not shares and queues[-1].runs_on is RunsOn.LOOP else []
        # Each sample of a function with batch= is a whole list, so one makes a block.
        takes_lists = any(function.settings.batch for function in functions)
        self._planned.append(1 if takes_lists else spec.sampling.block)
        self.lookaheads.append(self._lookahead(queues, self._planned[-1], first=not number))
        if not self._regroups:
            collating = self._make_collating(queue)
        route = Route(number, tuple(steps), collating)
        self._routes.append(route if number else self._with_fetch(route, fetching, gathers))

    def _add_only_segment(self, queue: StageQueue) -> None:
        spec = self._spec
        self._planned.append(spec.sampling.block)
        self.lookaheads.append(self._lookahead([queue], spec.sampling.block, first=True))
        route = Route(0, (), self._make_collating(queue))
        queues = [queue] * (self._readers or 1)
        self._routes.append(self._with_fetch(route, queues, gathers_batches(spec)))

    def _part_fetches(self) -> list[Step]:
        """A `Mix`'s map-style parts are fetched like a stage, after their places are known."""
        queues = self._queues.for_parts() if self._spec.shape.sharded else []
        return [PartFetchStep(queue, self._spec.options, self._key) for queue in queues]

    def _add_collating_segment(self) -> None:
        queue = self._queues.for_collate()
        self.lookaheads.append(self._lookahead([queue], self._spec.sampling.block, first=False))
        self._routes.append(Route(len(self._routes), (), self._make_collating(queue)))

    def _make_collating(self, queue: StageQueue) -> collate.CollateStep:
        spec, lookahead = self._spec, self.lookaheads[-1]
        self.collating = collate.CollateStep(
            spec.options, queue, lookahead, self._key, spec.batching
        )
        return self.collating

    def _with_fetch(self, route: Route, queues: list[StageQueue], gathers: bool) -> Route:
        spec, options = self._spec, self._spec.options
        if self._background is not None:
            read = ShardStep(
                queues[0], self._opening.cursor, options, self._background, spec.sampling.block
            )
            return route._replace(steps=(read, *route.steps))
        if spec.shape.stream:
            marks = self._opening.cursor.progress.source.streams
            settings = self._stream_settings()
            self._streams = [StreamReader(n, mark, settings) for n, mark in enumerate(marks)]
            return route._replace(steps=(ReadStep(self._streams, queues), *route.steps))
        route = route._replace(repeatable=not (self._readers or options.rate or options.imitates))
        each = FetchStep(spec.dataset, options, queues, self._key, spec.shape.batched)
        by_sample = route._replace(steps=(each, *route.steps))
        if gathers:
            gather = GatherStep(queues[0], self.collating, not spec.sampling.iterated)
            return Route(0, (), gather, fallback=by_sample)
        if not spec.shape.batched:
            return by_sample
        planned = spec.sampling.block if self._regroups else None
        together = FetchBlockStep(spec.dataset, options, queues, self._key, planned)
        return route._replace(steps=(together, *route.steps), fallback=by_sample)

    def _stream_settings(self) -> ReaderSettings:
        spec, options, opening = self._spec, self._spec.options, self._opening
        every = options.snapshot_every_n_steps
        return ReaderSettings(
            sampling=spec.sampling,
            cursor=opening.cursor,
            readers=self._readers,
            awaited=bool(spec.shape.awaited),
            routed=options.isolate_rng,
            resumed=opening.resumed,
            loaded=opening.loaded,
            deferred=opening.deferred,
            persistent=options.persistent_workers,
            probe=opening.probe and spec.sampling.split and options.isolate_rng,
            snapshot_every=max(1, every // self._readers) if every else 0,
            pacer=self._queues.pacer("fetch", options.rate),
        )

    def _step_for(self, group: list[Function]) -> Step:
        first, routed = group[0], self._spec.options.isolate_rng
        queue = self._queues.for_stages(group)
        if first.yields:
            most_bytes = self._most_bytes / 2
            return FlatMapStep(first, queue, self._key, routed, most_bytes)
        step: Step
        if first.executor != "thread":
            step = RemoteMapStep(first, queue, self._key, self._remote(first))
        else:
            step = (AsyncMapStep if first.awaits else MapStep)(group, queue, self._key, routed)
        return GroupStep(step, self._spec.options) if first.settings.batch else step

    def _remote(self, function: Function) -> Remote:
        options = self._spec.options
        if isinstance(function.executor, Executor):
            return OnExecutor(function.executor, options.isolate_rng)
        from aioloader._runners.interpreters import OnInterpreters  # needs an optional package

        pool = self._resources.interpreters(options.num_workers or self._queues.cores)
        return OnInterpreters(pool, function.settings.fn, options.isolate_rng)

    def _lookahead(self, queues: list[StageQueue], block: int, first: bool) -> Lookahead:
        spec, options = self._spec, self._spec.options
        workers, factor = options.num_workers, options.prefetch_factor
        if workers and spec.shape.sync and all(q.runs_on is not RunsOn.LOOP for q in queues):
            factor = factor or 2
        elif workers and spec.shape.sync and not any(f.awaits for f in spec.functions):
            factor = factor or 2  # a dataset with parts of both kinds
        in_order = options.in_order or not first
        return Lookahead(
            queues,
            block,
            self._most_bytes,
            blocks=1 if self.on_demand else factor * workers if factor and workers else None,
            factor=factor,
            least=1 if in_order else max(1, self._readers),
            in_order=in_order,
        )

    def pipeline(self, scheduler: Scheduler, work_inline: Callable[[], bool] | None) -> Pipeline:
        spec = self._spec
        if not self._regroups:
            source = self._source(set())
            last = Segment(scheduler, 0, source.blocks(), spec.sampling.order == "batch_sampler")
            return Pipeline(source, last, None, work_inline, self.on_demand)

        batcher = spec.batcher(self._key)
        windows = self._windows() | {"batch": batcher}
        resumed, wanted = self._resumed(windows)
        source = self._source(wanted)

        def held() -> float:
            return sum([window.size for window in windows.values()])

        cutter = None
        if isinstance(source, ShardSource) and isinstance(batcher, CountBatcher) and self._cuts:
            cutter = WholeBatches(source, batcher, self._routes[-1], scheduler)
        routes = iter(self._routes)
        entries: Iterator[Entry] = iter(())
        for part in [*self._parts, "batch"]:
            if not isinstance(part, list):
                name = part if isinstance(part, str) else part.name
                runner = WindowRunner(name, windows[name], scheduler, held, resumed.get(name))
                entries = runner.run(entries)
                continue
            route = next(routes)
            if route.segment:
                blocks = blocks_of(entries, route, self._block_size(route.segment))
                slots = Segment(scheduler, route.segment, blocks, True).slots(_entries_of, held)
            else:
                slots = Segment(scheduler, 0, source.blocks(), not spec.shape.stream).slots(
                    (cutter or source).entries, held
                )
            if part and part[-1].yields:
                name, endless = part[-1].name, source if spec.sampling.endless else None
                entries = Flattener(name, scheduler, resumed.get(name), endless).run(slots)
            else:
                entries = samples_of(slots)
        route = next(routes)
        last = Segment(scheduler, route.segment, batches_of(entries, route), sizes_vary=True)
        on_close = self._background.stop if self._background else None
        return Pipeline(source, last, batcher, work_inline, self.on_demand, on_close)

    def _block_size(self, segment: int) -> Callable[[], int]:
        """Blocks that are not batches grow while samples prove quick and small."""
        options, planned = self._spec.options, self._planned[segment]
        lookahead = self.lookaheads[segment]
        if self.on_demand or options.prefetch_factor or options.rate or options.guarded:
            return lambda: planned
        unit = planned if self._cuts else 1
        return lambda: max(planned, lookahead.roomy_block() // unit * unit)

    def _windows(self) -> dict[str, Window]:
        """Only the user's own ordered stages count towards a seed, so batch= changes no order."""
        ordered = [stage.name for stage in self._spec.stages if isinstance(stage, Ordered)]
        key, rank = self._key, self._spec.sampling.rank
        seeds = {name: derive(key, "window", number, rank) for number, name in enumerate(ordered)}
        parts = (part for part in self._parts if isinstance(part, Ordered))
        return {name: stage.open(seeds.get(name, 0)) for name, stage in parts}

    def _resumed(self, windows: dict[str, Window]) -> tuple[dict[str, Resumed], set[Any]]:
        """Work back from the batcher to what each stage, and then the source, must give again."""
        held, wanted = self._opening.cursor.progress.held, set[Any]()
        names = [stage.name for stage in self._spec.holding]
        resumed = {}
        pairs = zip([*names, "batch"], held.snapshots, strict=True) if held else ()
        for name, saved in reversed(list(pairs)):
            resumed[name] = Resumed(saved, wanted)
            wanted = (windows[name].needs if name in windows else Flattener.needs)(saved, wanted)
        return resumed, wanted

    def _source(self, wanted: set[Any]) -> Source:
        spec, opening, route = self._spec, self._opening, self._routes[0]
        if (catalog := spec.sampling.catalog) is not None:
            facts = {
                "seed": spec.options.seed,
                "epoch": opening.cursor.epoch,
                "digest of the files and weights": catalog.identity,
                "shuffle setting": catalog.shuffled,
            }
            check_agreement(gather(spec.sampling, facts))
            if not opening.resumed:
                spec.dataset.look_again()
            return ShardSource(opening.cursor, route, spec.options, wanted, self._block_size(0))
        if opening.units is None:
            return StreamSource(
                self._streams, self._stream_settings(), route, spec.options.seed, wanted
            )
        return MapSource(
            opening.units,
            spec.sampling,
            route,
            readers=self._readers,
            restoring=opening.loaded,
            replaces=spec.options.on_error == "replace",
            wanted=wanted,
            size=self._block_size(0) if self._regroups else None,
        )


def gathers_batches(spec: Spec) -> bool:
    """Whether whole batches are made at once, with none of the user's code."""
    options = spec.options
    plain = spec.batching and not (spec.stages or spec.sampling.layout or options.guarded)
    plain = plain and options.rate is None and collate.is_default(options.collate_fn)
    if options.imitates:  # A gatherable dataset draws from each sample's own generators.
        plain = plain and not any(
            isinstance(d, collate.Gatherable) for d in leaves_of(spec.dataset)
        )
    return plain and collate.can_gather(spec.dataset)


def _cut(spec: Spec) -> list[list[Function] | Ordered]:
    """The functions of each segment, and the ordered stages between. The first may have none."""
    parts: list[list[Function] | Ordered] = [[]]
    for stage in with_group_windows(spec.stages):
        last = parts[-1]
        if isinstance(stage, Ordered):
            parts.append(stage)
        elif isinstance(last, list) and not (last and last[-1].yields):
            last.append(stage)
        else:
            parts.append([stage])
    return parts


def _groups(functions: list[Function]) -> list[list[Function]]:
    """Plain neighbours with no settings of their own run as one job."""

    def plain(function: Function) -> bool:
        return function.ordinary and not (function.awaits or function.yields)

    groups: list[list[Function]] = []
    for function in functions:
        if groups and plain(function) and plain(groups[-1][-1]):
            groups[-1].append(function)
        else:
            groups.append([function])
    return groups


def _entries_of(block: Block) -> Iterator[tuple[int, Entry]]:
    yield from block.entries
