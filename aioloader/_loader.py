"""The public class: arguments, epochs and lifetime."""

import asyncio
import concurrent.futures
import contextlib
import copy
import os
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sized
from collections.abc import Iterator as IteratorOf
from concurrent.futures import Executor
from typing import Any, Literal, Self, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler

from aioloader._engine.resources import Resources
from aioloader._engine.run import Spec
from aioloader._engine.work import Tuned
from aioloader._isolation import setup
from aioloader._iterators import AsyncIterator, Iterator, until
from aioloader._options import Auto, Catch, Options, check_int
from aioloader._passes import Pass
from aioloader._plan import checkpoint
from aioloader._plan.epochs import Epochs
from aioloader._plan.permutation import SeededSampler
from aioloader._plan.sampling import Sampling
from aioloader._runners import host, pool
from aioloader._shape import check_fit, is_stream, shape_of
from aioloader._stats.meters import Span
from aioloader._stats.report import Stats
from aioloader._stats.timeline import write_timeline
from aioloader._stats.watch import Watch

T_co = TypeVar("T_co", covariant=True)

_EXIT_SECONDS = 5.0
"""How long closing waits for a dataset's `__aexit__`."""
_UNPICKLED = ("_resources", "_watch", "_newest", "_learnt")


class _AnyStream(IterableDataset[Any]):
    """Shown to DataLoader's constructor in place of a stream that has no torch base class."""

    def __iter__(self) -> IteratorOf[Any]:
        return iter(())


class AioLoader(DataLoader[T_co]):
    """A DataLoader that fetches on an event loop and on threads, and never starts a process.

    It takes DataLoader's arguments, and iterates with `for` or `async for`. docs/api.md describes
    every argument.
    """

    def __init__(
        self,
        dataset: Any,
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
        transform: Callable[[Any], Any] | None = None,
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
        max_errors: int = 100,
        device: torch.device | str | int | None = None,
        progress: bool = False,
    ) -> None:
        stream = is_stream(dataset)
        check_int("num_workers", num_workers, least=0, optional=True)
        if num_workers is None:
            # What a plain DataLoader could safely use, should a framework rebuild this as one.
            num_workers = Auto(1 if stream else max(2, host.cores()))
        if seed is not None and shuffle and not stream and sampler is batch_sampler is None:
            check_int("seed", seed, least=None)
            sampler, shuffle = SeededSampler(dataset, int(seed)), False
        disguised = stream and not isinstance(dataset, IterableDataset)
        super().__init__(
            _AnyStream() if disguised else dataset,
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
        self._spec()
        self._epochs = Epochs()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._resources: Resources | None = None
        self._learnt: dict[Hashable, Tuned] = {}
        self._newest: weakref.ref[Pass] | None = None
        self._watch = Watch(self.max_buffer_bytes)

    def check_worker_number_rationality(self) -> None:
        """Threads that wait for I/O may well outnumber the cores."""

    def _spec(self) -> Spec:
        options = Options.of(self)
        batching = self.batch_sampler is not None
        shape = shape_of(self.dataset, batching)
        check_fit(shape, options)
        return Spec(
            self.dataset, shape, options, Sampling.of(self, options, shape.stream), batching
        )

    def _new_pass(self) -> Pass:
        spec = self._spec()
        setup.install(spec.options.isolate_rng)
        if self._resources is not None and self._resources.pid != os.getpid():
            self._start_afresh()
        if self._resources is None:
            self._resources = Resources(self._learnt)
            weakref.finalize(self, self._resources.release).atexit = False
        total = None
        if spec.options.progress:
            with contextlib.suppress(TypeError):
                total = len(self)
        work = Pass(spec, self._epochs, self._resources, self._watch, total)
        self._newest = weakref.ref(work)
        return work

    def __iter__(self) -> Iterator:  # type: ignore[override]
        return Iterator(self, self._new_pass())

    def __aiter__(self) -> AsyncIterator:
        return AsyncIterator(self, self._new_pass())

    def __len__(self) -> int:
        """The number of batches in a whole epoch on this rank."""
        stream = is_stream(self.dataset)
        sampling = Sampling.of(self, Options.of(self), stream)
        if not sampling.split:
            return super().__len__()
        return sampling.batches(len(self.dataset if stream else sampling.source))  # type: ignore[arg-type]

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass epoch number `epoch`. The sampler and the dataset are told too."""
        check_int("epoch", epoch, least=0)
        self._spec().sampling.set_epoch(int(epoch))
        if hasattr(type(self.dataset), "set_epoch"):
            self.dataset.set_epoch(int(epoch))  # type: ignore[attr-defined]
        self._epochs.told = int(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return what has been delivered so far, as a small JSON-serialisable dict."""
        spec = self._spec()
        work = self._newest() if self._newest else None
        cursor = work.unstarted_cursor() if work else None
        saved = self._epochs.save(spec.sampling, spec.options, self._length(spec), cursor)
        return checkpoint.encode(saved)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state_dict`. If it is refused, nothing changes."""
        spec = self._spec()
        saved = checkpoint.decode(state_dict)
        awaited = bool(spec.shape.awaited)
        checkpoint.check_fits(saved, spec.sampling, spec.options, self._length(spec), awaited)
        self._epochs.load(saved, spec.sampling, spec.options)
        self._newest = None

    def _length(self, spec: Spec) -> int | None:
        if isinstance(self.dataset, Sized) and not spec.shape.stream:
            with contextlib.suppress(TypeError, NotImplementedError):
                return len(self.dataset)
        return None

    def stats(self) -> Stats:
        """Return a snapshot of the current or latest pass. Print it for a report."""
        return self._watch.stats()

    @contextlib.contextmanager
    def trace(self, path: str | os.PathLike[str]) -> IteratorOf[None]:
        """Write a timeline of the work done inside the `with` block, for Perfetto to open."""
        spans: list[Span] = []
        with open(path, "w", encoding="utf-8") as file:
            self._watch.record(spans)
            try:
                yield
            finally:
                self._watch.record(None)
                write_timeline(spans.copy(), file)

    def close(self) -> None:
        """Stop every pass, leave the dataset's context and end the threads.

        The loader can still be used afterwards, and then starts what it needs again.
        """
        if (resources := self._release()) is None:
            return
        here = asyncio._get_running_loop()
        leaving = [stay.left for stay in resources.leaving() if stay.loop is not here]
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
        return {**state, "_epochs": copy.deepcopy(self._epochs)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()
