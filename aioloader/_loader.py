"""The public class: arguments, epochs and lifetime."""

import asyncio
import concurrent.futures
import contextlib
import copy
import dataclasses
import inspect
import os
import warnings
import weakref
from collections.abc import (
    AsyncIterable,
    Callable,
    Coroutine,
    Hashable,
    Iterable,
    Mapping,
    Sequence,
    Sized,
)
from collections.abc import Iterator as IteratorOf
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self, TypeVar, cast

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, Sampler

from aioloader import _conversion
from aioloader._batching.by_budget import Budget
from aioloader._checkpoint import all_ranks, formats
from aioloader._checkpoint.fitting import fitted
from aioloader._checkpoint.tallies import sources_of
from aioloader._compat import lightning
from aioloader._options import Auto, Catch, check_int
from aioloader._pass.delivery import Lengths, Pass
from aioloader._pass.iterators import AsyncIterator, Iterator, until
from aioloader._pass.resources import Resources
from aioloader._pass.spec import Spec
from aioloader._plan import own_state
from aioloader._plan.checkpoint import Checkpoint
from aioloader._plan.epochs import Epochs
from aioloader._plan.origins import Contents, origins_of
from aioloader._plan.permutation import SeededSampler
from aioloader._repr import describe
from aioloader._runners import pool
from aioloader._shape import Sharded, is_sharded, is_stream
from aioloader._stages.chain import OrderedStage, Stage
from aioloader._stats.latest import LatestPass
from aioloader._stats.meters import Span
from aioloader._stats.report import Stats
from aioloader._stats.timeline import write_timeline
from aioloader._tuning import host
from aioloader._tuning.load import Learnt
from aioloader._util.errors import warn
from aioloader._workers import setup

if TYPE_CHECKING:
    import typing_extensions

    T_co = typing_extensions.TypeVar("T_co", covariant=True, default=Any)
else:
    T_co = TypeVar("T_co", covariant=True)
T = TypeVar("T")

_EXIT_SECONDS = 5.0
"""How long closing waits for a dataset's `__aexit__`."""
_UNPICKLED = ("_resources", "_latest", "_newest", "_learnt")


_ADDED_SINCE_FORMAT_1 = {
    "rate": None,
    "budget": None,
    "max_wait": None,
    "steps": None,
    "even": True,
    "snapshot_every_n_steps": 1,
    "group_by": None,
}
"""Defaults for a loader that was pickled without these arguments."""


class _Items(Protocol[T_co]):
    def __getitem__(self, index: Any, /) -> T_co: ...


class _AsyncItems(Protocol):
    """Lets the program say what such a dataset's samples are, which mypy cannot infer."""

    def __getitem__(self, index: Any, /) -> Coroutine[Any, Any, Any]: ...


class _BatchedItems(Protocol):
    def __getitems__(self, indices: Any, /) -> Any: ...


_Dataset = _Items[T_co] | Iterable[T_co] | AsyncIterable[T_co] | _AsyncItems | _BatchedItems
_AnyStage = Callable[[Any], Any] | Stage | OrderedStage


class _AnyStream(IterableDataset[Any]):
    """Shown to DataLoader's constructor in place of a stream that has no torch base class."""

    def __iter__(self) -> IteratorOf[Any]:
        return iter(())


class AioLoader(DataLoader[T_co]):
    """A DataLoader that fetches on an event loop and on threads, and never starts a process.

    It takes DataLoader's arguments, and iterates with `for` or `async for`. Bad arguments raise
    here. Each is kept as an attribute of the same name, and read when a pass starts.

    Args:
        dataset: Map-style or iterable. `__getitem__` and `__getitems__` may be `async def`, and a
            stream may have `__aiter__`.
        batch_size: Samples in a batch, or `None` to deliver them one by one.
        shuffle: Give a map-style dataset, `Shards` or a `Mix` a new order each epoch.
        sampler: Yields the indices of a pass.
        batch_sampler: Yields the indices of each batch.
        num_workers: Worker threads. `None` tunes them while running, and with 0 blocking code runs
            on the iterating thread.
        collate_fn: Makes a batch of a list of samples.
        pin_memory: Put batches in pinned memory.
        drop_last: Leave out a last, short batch.
        timeout: Seconds to wait for a batch before raising, or 0 for no limit.
        worker_init_fn: Called in each worker thread with its id.
        multiprocessing_context: Accepted, with no effect.
        generator: Gives the base seed and the shuffle, where there is no `seed`.
        prefetch_factor: Batches read ahead for each worker. `None` tunes the look-ahead.
        persistent_workers: Keep the threads and their copies of the dataset between passes.
        pin_memory_device: Has no effect, and warns: memory is pinned for the current accelerator.
        in_order: With `False`, batches are delivered as they become ready.
        transform: A function of one sample, plain or `async def`, or a list of stages: such
            functions, generator functions, `Stage`, `Shuffle` and `Pack`.
        executor: Where plain functions in `transform` run: `"thread"`, `"interpreter"` or an
            `Executor`.
        concurrency: Async fetches in flight, and calls of each async stage. `None` tunes them.
        event_loop: `"auto"` runs async code on the loop of an `async for`, and `"private"` always
            on the loader's own.
        max_buffer_bytes: Bounds the memory of samples in flight, windows and finished batches.
        isolation: Whether workers get a light copy of the dataset: `"auto"`, `"copy"`, `"shared"`
            or `"serial"`.
        seed: Makes order and draws depend on this and the epoch alone.
        isolate_rng: Route `random`, `numpy.random` and torch draws to the sample's own generators.
        shard: `(rank, world_size)`, or `True` to ask `torch.distributed`.
        retries: Further attempts at a failed fetch.
        sample_timeout: Seconds for one attempt at a fetch.
        hedge: Start a second copy of an unusually slow fetch.
        on_error: Whether to `"raise"`, `"drop"` or `"replace"` a sample that fails.
        catch: The exception types that retries and `on_error` apply to.
        max_errors: Dropped or replaced samples allowed in one epoch, or `None` for no limit.
        device: Deliver batches on this device.
        progress: Show a bar on rank 0. Text names it.
        rate: Fetches started a second, evenly paced, retries and hedges included.
        budget: A `Budget`, in place of `batch_size`, for batches of samples of like size.
        max_wait: For a live stream: deliver a short batch once its first sample has waited this
            many seconds.
        steps: Make a pass exactly this many batches, cut short or with further rounds of the data.
        even: With `False`, `shard` neither pads nor cuts, so each sample comes once over all ranks.
        snapshot_every_n_steps: How often a stream is asked for its `state_dict`. A resume replays
            from the latest, and with 0 or `None` from the start.
        group_by: A function of one sample. A batch holds only samples for which it gives the same.
    """

    _shuffles_files = False

    def __init__(
        self,
        dataset: _Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        transform: _AnyStage | list[Any] | tuple[Any, ...] | None = None,
        executor: Literal["thread", "interpreter"] | Executor = "thread",
        concurrency: int | None = None,
        event_loop: Literal["auto", "private"] = "auto",
        max_buffer_bytes: int = 1 << 30,
        isolation: Literal["auto", "copy", "shared", "serial"] = "auto",
        seed: int | None = None,
        isolate_rng: bool = True,
        shard: tuple[int, int] | bool | None = None,
        retries: int = 0,
        sample_timeout: float | None = None,
        hedge: bool = False,
        on_error: Literal["raise", "drop", "replace"] = "raise",
        catch: Catch | None = None,
        max_errors: int | None = 100,
        device: torch.device | str | int | None = None,
        progress: bool | str = False,
        rate: float | None = None,
        budget: Budget | None = None,
        max_wait: float | None = None,
        steps: int | None = None,
        even: bool = True,
        snapshot_every_n_steps: int | None = 1,
        group_by: Callable[[Any], Any] | None = None,
    ) -> None:
        stream = is_stream(dataset)
        if budget is not None and batch_size is None:
            batch_size = 1
        check_int("num_workers", num_workers, least=0, optional=True)
        if num_workers is None:
            # What a plain DataLoader could safely use, should a framework rebuild this as one.
            num_workers = Auto(1 if stream else max(2, host.cores()))
        if seed is not None and shuffle and not stream and sampler is batch_sampler is None:
            check_int("seed", seed, least=None)
            sampler, shuffle = SeededSampler(cast(Sized, dataset), int(seed)), False
        if shuffle and is_sharded(dataset):
            self._shuffles_files, shuffle = True, False
        disguised = stream and not isinstance(dataset, IterableDataset)
        super().__init__(
            _AnyStream() if disguised else cast(Any, dataset),
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            None,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        if disguised:
            vars(self)["dataset"] = dataset
        if prefetch_factor is None and self.prefetch_factor is not None:
            self.prefetch_factor = Auto(self.prefetch_factor)
        self.transform = transform
        self.executor = executor
        self.concurrency = concurrency
        self.event_loop = event_loop
        self.max_buffer_bytes = max_buffer_bytes
        self.isolation = isolation
        self.seed = seed
        self.isolate_rng = isolate_rng
        self.shard = shard
        self.retries = retries
        self.sample_timeout = sample_timeout
        self.hedge = hedge
        self.on_error = on_error
        self.catch = catch
        self.max_errors = max_errors
        self.device = device
        self.progress = progress
        self.rate = rate
        self.budget = budget
        self.max_wait = max_wait
        self.steps = steps
        self.even = even
        self.snapshot_every_n_steps = snapshot_every_n_steps
        self.group_by = group_by
        if self._spec().idle_concurrency:
            warn(
                "concurrency= has no effect here: it limits the fetches of an async map-style "
                "dataset, and async stages. For blocking code use num_workers= or "
                "Stage(fn, concurrency=), and move a stream's waits to an async transform="
            )
        if isinstance(dataset, DataLoader) and self.batch_sampler is not None:
            warn(_conversion.BATCHED_AGAIN)
        if pin_memory_device:
            # The category and the opening words are DataLoader's, so existing filters still apply.
            warnings.warn(
                "pin_memory_device is deprecated and has no effect: memory is pinned for the "
                "current accelerator. Choose that with torch.accelerator.set_device_index()",
                stacklevel=2,
            )
        self._epochs = Epochs()
        self._start_afresh()

    @classmethod
    def from_dataloader(cls, loader: DataLoader[T], **options: Any) -> "AioLoader[T]":
        """Return an AioLoader with `loader`'s dataset, sampling, collate function and settings.

        Args:
            loader: A DataLoader, which is left as it is.
            **options: Any of AioLoader's arguments, in place of the loader's own. Pass
                `num_workers=None` to have the workers tuned.
        """
        arguments = _conversion.arguments_of(loader, options, AioLoader)
        _conversion.warn_of_overrides(loader, (DataLoader, AioLoader))
        return cast("AioLoader[T]", cls(**arguments))

    def _start_afresh(self) -> None:
        self._resources: Resources | None = None
        self._learnt: dict[Hashable, Learnt] = {}
        self._newest: weakref.ref[Pass] | None = None
        self._latest = LatestPass(self.max_buffer_bytes)

    def _follow(self, epochs: Epochs, learnt: dict[Hashable, Learnt]) -> None:
        """Go on from another loader's passes."""
        self._epochs, self._learnt = epochs, learnt

    def _copy_on_demand(self) -> None:
        self._overlap_copies = False

    def check_worker_number_rationality(self) -> None:
        """Threads that wait for I/O may well outnumber the cores."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "seed" and value != vars(self).get("seed", value):
            self._reseed_sampler(value)
        super().__setattr__(name, value)

    def _reseed_sampler(self, seed: Any) -> None:
        """Copies of this loader share its sampler, so it gets a new one."""
        old, batches = self.sampler, self.batch_sampler
        if not isinstance(old, SeededSampler):
            return
        if seed is None or type(batches) not in (BatchSampler, type(None)):
            raise ValueError(f"this loader shuffles by its seed; make a new one with seed={seed}")
        check_int("seed", seed, least=None)
        vars(self)["sampler"] = sampler = SeededSampler(old.data_source, int(seed))
        sampler.follow(old.epoch)
        if isinstance(batches, BatchSampler):
            vars(self)["batch_sampler"] = BatchSampler(
                sampler, batches.batch_size, batches.drop_last
            )

    def __repr__(self) -> str:
        return describe(self, inspect.signature(AioLoader.__init__))

    def _spec(self) -> Spec:
        return Spec.of(self)

    def _new_pass(self) -> Pass:
        spec = self._spec()
        setup.install(spec.options.isolate_rng)
        if self._resources is not None and self._resources.pid != os.getpid():
            self._start_afresh()
        if self._resources is None:
            self._resources = Resources(self._learnt)
            weakref.finalize(self, self._resources.release).atexit = False
        if not (self._epochs.begun or self._epochs.loaded) and lightning.leaves_state_out():
            own = spec.sampling.stateful is not None or own_state.is_stateful(self.dataset)
            if own or (spec.shape.stream and self.seed is not None):
                warn(lightning.STATE_LEFT_OUT)
        promised, total = self._IterableDataset_len_called, None
        if spec.options.progress:
            with contextlib.suppress(TypeError):
                total = len(self)
        work = Pass(spec, self._epochs, self._resources, self._latest, Lengths(total, promised))
        self._newest = weakref.ref(work)
        return work

    def __iter__(self) -> Iterator:  # type: ignore[override]
        return self._get_iterator()

    def _get_iterator(self) -> Iterator:  # type: ignore[override]
        return Iterator(self, self._new_pass())

    def __aiter__(self) -> AsyncIterator:
        return AsyncIterator(self, self._new_pass())

    def __len__(self) -> int:
        """The number of batches in a whole epoch on this rank."""
        spec = self._spec()
        if spec.options.steps is not None:
            return spec.options.steps
        if spec.uncounted:
            raise TypeError(
                f"with {spec.uncounted}, the number of batches is not known beforehand; give "
                "steps= to fix it"
            )
        sampling = spec.sampling
        if spec.shape.stream:
            self._IterableDataset_len_called = len(spec.dataset)  # type: ignore[assignment]
            return sampling.batches(cast(int, self._IterableDataset_len_called))
        return sampling.batches(len(sampling.source)) if sampling.split else super().__len__()

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass epoch number `epoch`. The sampler and the dataset are told too."""
        check_int("epoch", epoch, least=0)
        self._epochs.tell(int(epoch), self._spec().subject)

    def state_dict(self) -> dict[str, Any]:
        """Return what has been delivered so far, as a small dict. It changes nothing."""
        if self._resources is not None and self._epochs.current is not None:
            self._resources.precautions.warn_if_inexact()
        return all_ranks.for_caller(lambda: formats.encode(self._checkpoint()))

    def _checkpoint(self) -> Checkpoint:
        """Unlike its stored form, this costs the same however much the stages hold."""
        spec = self._spec_for_state()
        work = self._newest() if self._newest else None
        cursor = work.unstarted_cursor() if work else None
        epochs, unused = self._epochs.peek(spec.sampling), lightning.holds_a_batch()
        return epochs.save(spec.subject, self._length(spec), cursor, unused)

    def load_state_dict(self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Make the next pass go on from `state_dict`. If it is refused, nothing changes.

        For `Shards` and `Mix` it may be a list of all ranks' states, from any world size.
        """
        spec = self._spec_for_state()
        sampling, awaited = spec.sampling, bool(spec.shape.awaited)
        if spec.shape.sharded:
            spec.dataset.look_again()
        saved = all_ranks.chosen(state_dict, spec)
        saved = fitted(saved, sampling, spec.options, self._length(spec), awaited)
        # Where this rank has read all its files, others may have more to read.
        stay = spec.shape.sharded and sampling.split and not sampling.endless
        self._epochs.load(saved, spec.subject, stay)
        self._newest = None
        if self._resources is not None and own_state.is_stateful(self.dataset):
            self._resources.forget_threads()  # their copies have states of their own

    def _spec_for_state(self) -> Spec:
        spec = self._spec()
        if own_state.is_stateful(self.dataset):
            setup.install(spec.options.isolate_rng)  # its state may hold the global generators'
        return spec

    def _length(self, spec: Spec) -> int | None:
        if isinstance(self.dataset, Sized) and not spec.shape.stream:
            with contextlib.suppress(TypeError, NotImplementedError):
                return len(self.dataset)
        return None

    def origins(self) -> list[Any]:
        """Return where the latest batch came from: one entry for each source sample, in order.

        An entry is an index, a stream's position, `(file, record number)` for `Shards`, or
        `(part, entry)` for a `Mix`. Before the first batch the list is empty.
        """
        return self._origins(self._contents())

    def _contents(self) -> Contents | None:
        """Of the latest batch that the program has received, which Lightning reads ahead of."""
        if (cursor := self._epochs.latest) is None:
            return None
        progress = cursor.previous if lightning.reads_ahead_of(self) else cursor.progress
        return progress.contents if progress else None

    def _origins(self, contents: Contents | None) -> list[Any]:
        return [] if contents is None else origins_of(contents, self.dataset)

    def stats(self) -> Stats:
        """Return a snapshot of the current or latest pass. Print it for a report."""
        stats, epochs = self._latest.stats(), self._epochs
        if not (is_sharded(self.dataset) and cast(Sharded, self.dataset).part_labels):
            return stats
        sources = sources_of(epochs.resume or epochs.current or epochs.latest, self._spec())
        return dataclasses.replace(stats, sources=sources)

    @contextlib.contextmanager
    def trace(self, path: str | os.PathLike[str]) -> IteratorOf[None]:
        """Write a timeline of the work done inside the `with` block, for Perfetto to open."""
        spans: list[Span] = []
        with open(path, "w", encoding="utf-8") as file:
            self._latest.record(spans)
            try:
                yield
            finally:
                self._latest.record(None)
                write_timeline(spans.copy(), file)

    def close(self) -> None:
        """Stop every pass, leave the dataset's context and end the threads.

        The loader can still be used afterwards, and then starts what it needs again.
        """
        if (resources := self._release()) is None:
            return
        here = asyncio._get_running_loop()
        leaving = [each.left for each in resources.leaving() if each.loop is not here]
        concurrent.futures.wait(leaving, _EXIT_SECONDS)
        pool.join(resources.ending())

    async def aclose(self) -> None:
        """Like `close`, without blocking the event loop."""
        if (resources := self._release()) is None:
            return
        runs = list(resources.runs)
        await until(lambda: not resources.leaving(), _EXIT_SECONDS)
        await until(lambda: not (resources.ending() or any(run.busy() for run in runs)))
        pool.join(resources.ending(), 0)

    def _release(self) -> Resources | None:
        resources, self._resources = self._resources, None
        if resources is None or resources.pid != os.getpid():
            return None
        resources.release()
        return resources

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in _UNPICKLED}
        return {**state, "_epochs": copy.deepcopy(self._epochs.with_cursors(formats.for_pickle))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_ADDED_SINCE_FORMAT_1 | state)
        self._epochs = self._epochs.with_cursors(formats.from_pickle)
        self._start_afresh()
