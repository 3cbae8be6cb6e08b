"""How each loader is driven. Each is a generator, so building the loader is on the clock."""

import asyncio
import importlib
import inspect
import queue
import threading
import warnings
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain, count
from typing import Any

import numpy as np
import torch
import uvloop
from torch.utils.data import DataLoader, default_collate

from .dali import dali
from .measure import Job


def aioloader(job: Job, patched: bool = False, **options: Any) -> Iterator[Any]:
    import aioloader

    options |= {"batch_size": job.batch_size, "shuffle": True, "collate_fn": job.collate}
    if patched:
        aioloader.patch()
        loader = DataLoader(job.blocking, **options)
    else:
        loader = aioloader.AioLoader(job.dataset, transform=job.transform, **options)
    for _ in range(job.epochs):
        yield from loader


def dataloader(job: Job, num_workers: int, **options: Any) -> Iterator[Any]:
    if num_workers:
        # Python 3.14 no longer forks by default, and each worker would import torch again.
        options |= {"multiprocessing_context": "fork", "persistent_workers": True}
        warnings.filterwarnings("ignore", "This DataLoader will create")
    options["collate_fn"] = job.collate
    loader = DataLoader(
        job.blocking, batch_size=job.batch_size, shuffle=True, num_workers=num_workers, **options
    )
    for _ in range(job.epochs):
        yield from loader


def spdl(job: Job, threads: int = 1, chunk: int = 0, batches: int = 0) -> Iterator[Any]:
    """A task is a batch, or `chunk` samples. An async dataset has `batches` in flight."""
    from spdl.pipeline import PipelineBuilder

    _avoid_oversubscription(threads)
    builder = PipelineBuilder().add_source(_indices(job, chunk or job.batch_size))
    if batches:
        asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())

        async def gather(indices: list[int]) -> Any:
            return default_collate(await asyncio.gather(*(job.dataset[i] for i in indices)))

        builder.pipe(gather, concurrency=batches, output_order="input")
    elif chunk:
        builder.pipe(partial(_read, job.blocking), concurrency=threads, output_order="input")
        builder.aggregate(job.batch_size // chunk).pipe(_join)
    else:
        builder.pipe(partial(_load, job.blocking), concurrency=threads, output_order="input")
    pipeline = builder.add_sink(3).build(
        num_threads=threads + bool(chunk), use_thread_output_queue=True
    )
    with pipeline.auto_stop():
        yield from pipeline


def torchdata(job: Job, workers: int, chunk: int = 0, method: str = "thread") -> Iterator[Any]:
    """A task is a batch, or `chunk` samples."""
    from torchdata import nodes

    node = nodes.ParallelMapper(
        nodes.IterableWrapper(_indices(job, chunk or job.batch_size)),
        partial(_read if chunk else _load, job.blocking),
        num_workers=workers,
        method=method,
        multiprocessing_context="fork",
    )
    if chunk:
        node = nodes.Mapper(nodes.Batcher(node, job.batch_size // chunk), _join)
        node = nodes.Prefetcher(node, prefetch_factor=4)
    yield from nodes.Loader(node)


def grain(job: Job, threads: int, chunk: int = 0, buffer: int = 0) -> Iterator[Any]:
    """A task is a batch, or `chunk` samples, and `buffer` tasks are read ahead.

    Grain's worker processes are not tried: they are spawned, and importing torch in each takes
    longer than a whole run.
    """
    from grain import MapDataset, ReadOptions

    _avoid_oversubscription(threads)
    samples = MapDataset.source(job.blocking).shuffle(seed=0).repeat(job.epochs)
    options = ReadOptions(num_threads=threads, prefetch_buffer_size=buffer or 2 * threads)
    if chunk:
        chunks = samples.batch(chunk, batch_fn=list).to_iter_dataset(options)
        yield from chunks.batch(job.batch_size // chunk, batch_fn=_join)
    else:
        yield from samples.batch(job.batch_size, batch_fn=default_collate).to_iter_dataset(options)


def bare(job: Job, concurrency: int) -> Iterator[Any]:
    """The dataset's own client and no loader: nothing is ordered or collated."""
    indices = iter(range(len(job.dataset) * job.epochs))
    finished = count(1)
    done: queue.SimpleQueue[Any] = queue.SimpleQueue()
    all_started = threading.Event()

    def deliver(sample: Any) -> None:
        # Only the count crosses over. Freeing a tensor releases the GIL, so a consumer that freed
        # them all would fall behind a few hundred threads.
        if next(finished) % job.batch_size == 0:
            done.put([range(job.batch_size)] * 2)

    def read() -> None:
        all_started.wait()  # Starting a thread is slow once the others compete for the GIL.
        for index in indices:
            deliver(job.dataset[index % len(job.dataset)])

    async def fetch() -> None:
        for index in indices:
            deliver(await job.dataset[index % len(job.dataset)])

    async def fetch_all() -> None:
        await asyncio.gather(*(fetch() for _ in range(concurrency)))

    if inspect.iscoroutinefunction(job.dataset.__getitem__):
        threading.Thread(target=uvloop.run, args=[fetch_all()]).start()
    else:
        for _ in range(concurrency):
            threading.Thread(target=read).start()
        all_started.set()
    for _ in range(len(job.dataset) * job.epochs // job.batch_size):
        yield done.get()


def pool(job: Job, threads: int) -> Iterator[Any]:
    """No loader: each thread makes a whole batch. Like a loader, it stops at an epoch's end."""
    _avoid_oversubscription(threads)
    collate, ahead = job.collate or default_collate, deque[Future[Any]]()
    with ThreadPoolExecutor(threads) as executor:
        for _ in range(job.epochs):
            for indices in _indices(replace(job, epochs=1), job.batch_size):
                ahead.append(executor.submit(lambda i: collate(_read(job.blocking, i)), indices))
                if len(ahead) > 2 * threads:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()


CONTENDERS = {
    "aioloader": aioloader,
    "DataLoader": dataloader,
    "SPDL": spdl,
    "torchdata": torchdata,
    "Grain": grain,
    "DALI": dali,
    "bare": bare,
    "pool": pool,
}

_IMPORTS = {
    "aioloader": ("aioloader", "AioLoader"),
    "SPDL": ("spdl.pipeline", "PipelineBuilder"),
    "torchdata": ("torchdata.nodes", "Loader"),
    "Grain": ("grain", "MapDataset"),
    "DALI": ("nvidia.dali", "pipeline_def"),
}


def preload(contender: str) -> str | None:
    """Import a contender before any clock starts. Returns the reason if it cannot run."""
    if contender not in _IMPORTS:
        return None
    module, name = _IMPORTS[contender]
    try:
        getattr(importlib.import_module(module), name)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _indices(job: Job, size: int) -> Iterator[list[int]]:
    # Not torch's generator: torchdata forks while this runs, and a child would inherit its lock.
    generator = np.random.default_rng(0)
    for _ in range(job.epochs):
        for indices in generator.permutation(len(job.dataset)).reshape(-1, size):
            yield indices.tolist()


def _read(dataset: Any, indices: list[int]) -> list[Any]:
    return [dataset[index] for index in indices]


def _load(dataset: Any, indices: list[int]) -> Any:
    return default_collate(_read(dataset, indices))


def _join(chunks: list[list[Any]]) -> Any:
    return default_collate(list(chain.from_iterable(chunks)))


def _avoid_oversubscription(threads: int) -> None:
    """DataLoader and torchdata do this in their workers; the others leave it to the user."""
    if threads > 1:
        torch.set_num_threads(1)
