"""All that a pass is given, and the combinations of settings that cannot work."""

from dataclasses import dataclass
from typing import Any, Self

from aioloader._batching import collate
from aioloader._batching.by_budget import Budget, BudgetBatcher
from aioloader._batching.by_count import CountBatcher
from aioloader._batching.by_group import GroupBy, GroupedBudgetBatcher, GroupedCountBatcher
from aioloader._composites import awaitable
from aioloader._engine.protocols import Window
from aioloader._options import Options
from aioloader._plan.epochs import Subject
from aioloader._plan.sampling import Sampling
from aioloader._shape import Shape, indexed_parts, is_sharded, shape_of
from aioloader._stages import chain
from aioloader._stages.batched import with_group_windows
from aioloader._stages.chain import Chain, Function, Ordered
from aioloader._util.seeds import derive


@dataclass(frozen=True, slots=True)
class Spec:
    """It has no way back to the loader or the iterator."""

    dataset: Any
    shape: Shape
    options: Options
    sampling: Sampling
    batching: bool
    stages: Chain

    @classmethod
    def of(cls, loader: Any) -> Self:
        options = Options.of(loader)
        if not isinstance(options.budget, Budget | None):
            raise TypeError(f"budget must be a Budget, as in Budget(8192), not {options.budget!r}")
        dataset, batching = awaitable(loader.dataset), loader.batch_sampler is not None
        shape, stages = shape_of(dataset, batching), chain.parse(options)
        sampling = Sampling.of(loader, options, shape.stream, _layout(stages, options, shape))
        spec = cls(dataset, shape, options, sampling, batching, stages)
        for check in (_check_sharded, _check_faults, _check_stages, _check_batching, _check_ranks):
            check(spec)
        return spec

    @property
    def subject(self) -> Subject:
        return Subject(self.dataset, self.sampling, self.options)

    @property
    def functions(self) -> list[Function]:
        return chain.functions_in(self.stages)

    @property
    def holding(self) -> list[Function | Ordered]:
        """The stages before the batcher that have a snapshot in a checkpoint."""
        return _holding(self.stages)

    @property
    def regrouper(self) -> str:
        """What a message may blame for holding samples back, if anything does."""
        return self.uncounted or ("Stage(batch=)" if self.takes_lists else "Shuffle")

    @property
    def takes_lists(self) -> bool:
        return any(function.settings.batch for function in self.functions)

    def batcher(self, key: int = 0) -> Window:
        """An empty window that makes the batches, for a pass whose stages hold samples back."""
        options, count, drop_last = self.options, self.sampling.batch_size, self.sampling.drop_last
        budget, max_wait = options.budget, options.max_wait
        if options.group_by is not None:
            group_by = GroupBy(options.group_by, derive(key, "group_by"), options.isolate_rng)
            if budget is not None:
                return GroupedBudgetBatcher(group_by, budget, max_wait)
            return GroupedCountBatcher(group_by, count or 1, drop_last, max_wait)
        if budget is not None:
            return BudgetBatcher(budget, max_wait)
        return CountBatcher(count or 1, drop_last, max_wait)

    @property
    def uncounted(self) -> str | None:
        """What keeps the number of batches from being known beforehand, if anything."""
        if self.shape.sharded:
            return type(self.dataset).__name__
        for stage in self.stages:
            if stage.yields if isinstance(stage, Function) else not stage.stage.keeps_count:
                return f"the {stage.name} stage"
        names = ("budget", "max_wait", "group_by")
        return next((f"{name}=" for name in names if getattr(self.options, name) is not None), None)

    @property
    def idle_concurrency(self) -> bool:
        """Whether `concurrency=` was given, and nothing that it applies to."""
        used = self.shape.awaited and (self.shape.sharded or not self.shape.stream)
        used = used or any(f.awaits and not f.settings.concurrency for f in self.functions)
        return self.options.concurrency is not None and not used


def _holding(stages: Chain) -> list[Function | Ordered]:
    return [s for s in with_group_windows(stages) if isinstance(s, Ordered) or s.yields]


def _layout(stages: Chain, options: Options, shape: Shape) -> tuple[str, ...]:
    layout = [repr(s.stage) if isinstance(s, Ordered) else "generator" for s in _holding(stages)]
    grouped = "" if options.group_by is None else " by group"
    if (budget := options.budget) is not None:
        return *layout, f"Budget({budget.limit}, window={budget.window}){grouped}"
    # A stream's rounds end anywhere, and batches are filled across those ends.
    regroups = layout or options.max_wait or shape.sharded or (shape.stream and options.steps)
    return (*layout, f"batches{grouped}") if regroups or grouped else ()


def _check_sharded(spec: Spec) -> None:
    if not spec.shape.sharded:
        return
    options = spec.options
    again = "a download that fails is tried again anyway, and on_error='drop' skips a bad file"
    own = "under size=, a part that can fail must try again by itself"
    by_size = spec.dataset.size_of_sample is not None
    unusable = {
        "retries": (options.retries and not indexed_parts(spec.dataset), own if by_size else again),
        "hedge": (options.hedge, again),
        "sample_timeout": (options.sample_timeout, "use timeout=, or the store's own"),
        "on_error='replace'": (options.on_error == "replace", "'drop' also keeps batches full"),
        "rate": (options.rate, "pace a stage instead, with Stage(fn, rate=)"),
        "max_wait": (options.max_wait, "it is for a single live stream"),
    }
    for name, (given, advice) in unusable.items():
        if given:
            raise ValueError(f"{name} does not apply to this {spec.uncounted}; {advice}")
    stacks = spec.batching and not spec.stages and collate.is_default(options.collate_fn)
    if stacks and any(is_sharded(leaf) and leaf.gives_batches for leaf in spec.dataset.leaves):
        raise ValueError(
            "Shards(batch=) gives whole batches, which the loader would stack into larger ones; "
            "give the loader batch_size=None"
        )


def _check_faults(spec: Spec) -> None:
    shape, options = spec.shape, spec.options
    guard = "hedge" if options.hedge else "sample_timeout"
    if shape.stream and not shape.sharded:
        if options.retries or options.guarded or options.on_error == "replace":
            name = (
                "retries" if options.retries else guard if options.guarded else "on_error='replace'"
            )
            raise ValueError(
                f"{name} needs a map-style dataset, since a stream cannot give an item again; "
                "handle the fault inside the stream, or move the step that fails to transform=, "
                "where Stage(fn, retries=) and on_error='drop' cover it"
            )
        if options.on_error == "drop" and not (spec.stages or options.budget or options.group_by):
            raise ValueError(
                "with an iterable dataset, on_error='drop' covers transform= only, since a stream "
                "that has raised cannot go on; move the step that fails to transform="
            )
    if shape.sync and options.num_workers == 0 and (options.guarded or options.timeout):
        raise ValueError(
            f"{guard if options.guarded else 'timeout'} cannot interrupt a read on the iterating "
            "thread; leave num_workers unset or make it 1 or more"
        )
    if shape.sync and options.isolation == "serial" and options.guarded:
        raise ValueError(
            f"{guard} starts a read while another still runs, which isolation='serial' forbids; "
            "use timeout= to learn of a stuck read"
        )
    if options.on_error == "replace" and not (spec.uncounted or options.steps):
        kinds = [type(stage) for stage in with_group_windows(spec.stages)]
        if Ordered in kinds and Function in kinds[kinds.index(Ordered) :]:
            raise ValueError(
                "on_error='replace' cannot fetch a substitute for a sample that fails after "
                "Shuffle or in Stage(batch=); put Shuffle last, give steps=, or use "
                "on_error='drop', which also keeps batches full there"
            )


def _check_stages(spec: Spec) -> None:
    options, functions = spec.options, spec.functions
    if options.executor != "thread" and not any(f.executor is options.executor for f in functions):
        raise ValueError(
            "executor= says where a plain function in transform runs; pass the CPU work as "
            "transform=, without an executor of its own"
        )
    stacks = spec.batching and collate.is_default(options.collate_fn)
    if stacks and chain.is_generator_function(options.transform):
        raise TypeError(
            "transform= is a generator function, so each sample would be a generator. To make "
            "samples of what it yields, put it in a list: transform=[function]"
        )
    for function in functions:
        asked, workers = function.settings.concurrency, options.num_workers
        if asked and not function.awaits and workers is not None and asked > max(workers, 1):
            raise ValueError(
                f"the {function.name} stage has concurrency={asked}, but num_workers={workers} "
                "allows fewer threads; leave num_workers unset, or lower the stage's concurrency"
            )


def _check_batching(spec: Spec) -> None:
    options, sampling = spec.options, spec.sampling
    if sampling.layout and sampling.order == "batch_sampler":
        raise ValueError(
            f"a batch_sampler decides each batch's samples, which {spec.regrouper} "
            "would undo; pass its order as sampler=, with batch_size= or budget="
        )
    if options.budget and sampling.batch_size != 1:
        raise ValueError("budget= takes the place of batch_size; leave batch_size out")
    if sampling.drop_last and (options.budget or options.max_wait):
        name = "budget=" if options.budget else "max_wait="
        raise ValueError(f"with {name}, any batch may be short, so drop_last cannot apply; drop it")
    if options.group_by is not None and not spec.batching:
        raise ValueError("group_by= says which samples share a batch; give a batch_size or budget=")
    if options.max_wait is None:
        return
    if spec.takes_lists:
        raise ValueError(
            "Stage(batch=) waits for a whole group however long that takes, so max_wait= could not "
            "hold; leave out batch=, or do that work in collate_fn"
        )
    if not spec.shape.stream:
        raise ValueError(
            "max_wait= is for a live stream. For a map-style dataset with slow samples, use "
            "in_order=False, hedge=True or sample_timeout="
        )
    if not spec.batching:
        raise ValueError("max_wait= ends a batch early, so it needs a batch_size or a budget")
    if spec.shape.sync and options.num_workers == 0:
        raise ValueError(
            "max_wait= cannot interrupt a read on the iterating thread; leave num_workers unset "
            "or make it 1 or more"
        )


def _check_ranks(spec: Spec) -> None:
    options, sampling = spec.options, spec.sampling
    if not options.even:
        if not options.shard:
            raise ValueError("even=False says how shard= ends a pass; add shard=True, or drop it")
        if options.steps is not None:
            raise ValueError(
                "steps= repeats or cuts the data, and even=False gives each sample once; use one"
            )
        if sampling.world > 1 and not sampling.split:
            raise ValueError(
                "the sampler shares out the data itself, and pads it, so even=False cannot apply. "
                "Remove the DistributedSampler; in Lightning, pass use_distributed_sampler=False"
            )
    cause = spec.uncounted or ("on_error='drop'" if options.on_error == "drop" else None)
    many = sampling.world > 1 or (sampling.share is not None and sampling.share[1] > 1)
    if options.shard and many and sampling.layout and cause and options.even and not options.steps:
        raise ValueError(
            f"with {cause}, ranks could end at different steps and hang in a collective. For "
            "training, give steps=N, the batches in a pass; for evaluation, give even=False"
        )
