"""What a loader's samplers say about order, ranks and state."""

import contextlib
from dataclasses import dataclass
from typing import Any, Literal, Self, cast

import torch.distributed as dist
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from aioloader._options import Options
from aioloader._plan import libraries, own_state
from aioloader._plan.libraries import in_process_group
from aioloader._plan.permutation import SeededSampler
from aioloader._plan.pieces import Catalog
from aioloader._plan.ranks import Facts, at_start
from aioloader._plan.ranks import check_agreement as check_agreement
from aioloader._rng import generators
from aioloader._shape import is_sharded

Order = Literal["sequential", "permuted", "shuffled", "sampler", "batch_sampler", "stream"]
"""`"permuted"` is this package's shuffle, `"shuffled"` is DataLoader's."""

_BUDGET_BLOCK = 32
_WRAPPED = ("sampler", "batch_sampler", "_sampler", "_batch_sampler")
_RANK_ATTRIBUTES = (("rank", "num_replicas"), ("process_index", "num_processes"))


@dataclass(frozen=True, slots=True)
class Sampling:
    order: Order
    source: Any
    """Yields the units of a pass: indices, or under `"batch_sampler"` lists of them."""
    samplers: tuple[Any, ...]
    """`source` and the samplers that it wraps."""
    batch_size: int | None
    drop_last: bool
    rank: int
    world: int
    split: bool
    """This loader takes the rank's share. Otherwise the source already yields only that."""
    share: tuple[int, int] | None
    """The rank and world size of a stream that takes its own share."""
    even: bool
    endless: bool
    """The source starts a new round whenever it runs out."""
    layout: tuple[str, ...]
    """The stages that hold samples back. Without any, the source's blocks are the batches."""
    block: int
    """How many units the source reads together."""
    topic: str
    """What like loaders on other ranks have in common."""
    catalog: Catalog | None
    """The files of a sharded dataset."""
    saves: bool
    """The loader can save a state, and so asks its sampler for one."""

    @classmethod
    def of(cls, loader: Any, options: Options, stream: bool, layout: tuple[str, ...]) -> Self:
        rank, world = shard_of(options)
        share, size, drop_last = None, loader.batch_size, loader.drop_last
        order: Order
        catalog = None
        if stream:
            order, source, samplers = "stream", None, cast(tuple[Any, ...], ())
            share = libraries.node_share(loader.dataset)
            if is_sharded(dataset := loader.dataset):
                if share is not None and world > 1:
                    raise ValueError(
                        "a part of this Mix is already split by node, and shard= would split it "
                        "again; pass the whole part"
                    )
                catalog = Catalog.of(dataset, loader._shuffles_files)
                share = None
            elif share is not None:
                rank, world = 0, 1
            elif world == 1 and in_process_group() and libraries.is_sharding_pipe(loader.dataset):
                share = dist.get_rank(), dist.get_world_size()
            split = world > 1
        else:
            source, size, drop_last = loader.sampler, None, False
            if type(loader.batch_sampler) is BatchSampler:
                batches = loader.batch_sampler
                source, size, drop_last = batches.sampler, batches.batch_size, batches.drop_last
            elif loader.batch_sampler is not None:
                source = loader.batch_sampler
            samplers = _nested(source)
            own_share = _own_share(samplers)
            split = world > 1 and own_share is None
            rank, world = own_share or (rank, world)
            order = _order_of(source, options.seed is not None or split)
            order = "batch_sampler" if source is loader.batch_sampler else order
        block = 1 if options.max_wait else _BUDGET_BLOCK if options.budget else size or 1
        ranks = rank, world, split, share, options.even
        endless = options.steps is not None
        topic = f"{type(loader.dataset).__name__} {order} {size}"
        rest = *ranks, endless, layout, block, topic, catalog, not options.patched
        return cls(order, source, samplers, size, drop_last, *rest)

    @property
    def grouped(self) -> bool:
        """Whether the ranks that split one order are a process group."""
        if not (self.split and in_process_group()):
            return False
        return (self.rank, self.world) == (dist.get_rank(), dist.get_world_size())

    @property
    def iterated(self) -> bool:
        """Whether the order comes from a sampler's own code."""
        return self.order in ("sampler", "batch_sampler")

    @property
    def least(self) -> int:
        """The fewest units that make a block."""
        return self.block if self.drop_last and not self.layout else 1

    @property
    def pads(self) -> bool:
        """Whether a last, short group of one unit for each rank is filled by repeating some."""
        return self.even and not self.drop_last

    @property
    def stride(self) -> int:
        return self.world if self.split else 1

    @property
    def round_length(self) -> int:
        """The positions in a round over all ranks, or 0. A custom sampler's `len` may draw."""
        known = not self.iterated or type(self.source) in (RandomSampler, DistributedSampler)
        return len(self.source) * self.world // self.stride if known and self.endless else 0

    @property
    def stateful(self) -> Any:
        """The outermost sampler that can save its own state, if there is one."""
        return next(filter(own_state.is_stateful, self.samplers * self.saves), None)

    @property
    def told_epoch(self) -> int | None:
        """The epoch of another library's sampler, such as `DistributedSampler`."""
        for sampler in self.samplers:
            epoch = getattr(sampler, "epoch", None)
            own = isinstance(sampler, SeededSampler)
            if isinstance(epoch, int) and hasattr(sampler, "set_epoch") and not own:
                return epoch
        return None

    def set_epoch(self, epoch: int) -> None:
        for sampler in self.samplers:
            if isinstance(sampler, SeededSampler):
                sampler.follow(epoch)
            elif hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def sampler_state(self) -> Any:
        """`None` also for a sampler that only inherits methods which refuse."""
        with contextlib.suppress(NotImplementedError):
            return None if (sampler := self.stateful) is None else own_state.save(sampler)
        return None

    def generators(self, options: Options) -> list[Any]:
        """The generator objects that decide the order."""
        found = [options.generator] if options.seed is None else []
        if self.order != "permuted":
            found += [v for s in self.samplers for v in getattr(s, "__dict__", {}).values()]
        usable = (g for g in found if isinstance(g, tuple(generators.KINDS)))
        return list({id(g): g for g in usable if not generators.is_global(g)}.values())

    def units_of(self, units: int) -> int:
        """How many of `units` this rank gets, padded or cut as `DistributedSampler` does."""
        if self.split and not self.even:
            return len(range(self.rank, units, self.world))
        return units // self.stride if self.drop_last else -(-units // self.stride)

    def batches(self, units: int) -> int:
        size, mine = self.batch_size or 1, self.units_of(units)
        return mine // size if self.drop_last else -(-mine // size)


def shard_of(options: Options) -> tuple[int, int]:
    if isinstance(options.shard, tuple):
        return int(options.shard[0]), int(options.shard[1])
    if options.shard and in_process_group():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def gather(sampling: Sampling, facts: Facts) -> list[Facts]:
    """What `check_agreement` needs of the ranks' `facts`, as a pass begins."""
    return at_start(sampling.topic, facts) if sampling.grouped else [facts]


def _order_of(source: Any, seeded: bool) -> Order:
    if type(source) is SequentialSampler:
        return "sequential"
    if type(source) is SeededSampler:
        return "permuted"
    if type(source) is RandomSampler and not source.replacement and source._num_samples is None:
        return "permuted" if seeded else "shuffled" if source.generator is None else "sampler"
    return "sampler"


def _nested(source: Any) -> tuple[Any, ...]:
    found = [source]
    for sampler in found:
        inner = (getattr(sampler, "__dict__", {}).get(name) for name in _WRAPPED)
        found += [s for s in inner if s is not None and not any(s is known for known in found)]
    return tuple(found)


def _own_share(samplers: tuple[Any, ...]) -> tuple[int, int] | None:
    for sampler in samplers:
        for names in _RANK_ATTRIBUTES:
            rank, world = (getattr(sampler, name, None) for name in names)
            if isinstance(rank, int) and isinstance(world, int) and world > 1:
                return rank, world
    return None
