"""A stream of URLs, downloaded, decoded and collated in order, against SPDL."""

import asyncio
import io
import os
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import aiohttp
import numpy as np
import torch
import uvloop
from torch.utils.data import IterableDataset, default_collate

from aioloader import AioLoader

from ..contenders import preload
from ..fixtures import THUMBNAIL, Fixtures
from ..lines import Line
from ..measure import kept
from ..results import describe
from ..store import HOST
from . import fastest, versus

COUNT, BATCH_SIZE = 4096, 32


class Urls(IterableDataset):
    def __init__(self, port: int) -> None:
        self.port = port

    def __iter__(self) -> Iterator[tuple[str, int]]:
        for index in range(COUNT):
            yield f"http://{HOST}:{self.port}/images/{index}.jpg", index


class Download:
    """The session opens on first use, on whichever loop calls it."""

    session: aiohttp.ClientSession | None = None

    async def __call__(self, sample: tuple[str, int]) -> tuple[bytes, int]:
        if self.session is None:
            self.session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        url, index = sample
        async with self.session.get(url) as response:
            return await response.read(), index


Decode = Callable[[tuple[bytes, int]], tuple[torch.Tensor, int]]


def urls(fixtures: Fixtures) -> Iterator[Line]:
    from PIL import Image

    if reason := preload("SPDL"):
        raise ImportError(reason)
    Image.preinit()

    def decode(sample: tuple[bytes, int]) -> tuple[torch.Tensor, int]:
        body, index = sample
        return torch.from_numpy(np.array(Image.open(io.BytesIO(body)))), index

    cores = len(os.sched_getaffinity(0))
    settings = [
        *({"batches": batches, "threads": 1} for batches in (8, 16, 32)),
        *({"batches": batches, "threads": 0} for batches in (8, 16)),
        {"batches": 16, "threads": cores},
        {"samples": 256, "threads": 1},
    ]
    rate = partial(_rate, Urls(fixtures.thumbnail_port), decode)
    peers = {describe(each): partial(rate, partial(_spdl, **each)) for each in settings}
    best = fastest(peers)
    yield Line(
        f"`transform=[download, decode]` and SPDL (`{best}`), {COUNT:,} URLs",
        versus(partial(rate, _aioloader), peers[best], "images"),
    )


def _rate(stream: Urls, decode: Decode, loader: Callable[..., Iterator[Any]]) -> float:
    order: list[int] = []
    start = time.perf_counter()
    for images, indices in kept(loader(stream, kept(Download()), decode)):
        if images.shape != (BATCH_SIZE, THUMBNAIL, THUMBNAIL, 3):
            raise AssertionError(f"a batch of shape {images.shape}")
        order += indices.tolist()
        elapsed = time.perf_counter() - start
    if order != list(range(COUNT)):
        raise AssertionError("the images did not each come once and in order")
    return COUNT / elapsed


def _aioloader(stream: Urls, download: Download, decode: Decode) -> Iterator[Any]:
    yield from AioLoader(stream, BATCH_SIZE, transform=[download, decode])


def _spdl(
    stream: Urls,
    download: Download,
    decode: Decode,
    threads: int,
    batches: int = 0,
    samples: int = 0,
) -> Iterator[Any]:
    """`batches` or `samples` are downloaded at once. With no `threads`, the loop decodes too."""
    from spdl.pipeline import PipelineBuilder

    async def source(items: Iterable[Any]) -> Any:  # SPDL gives a plain iterator its own thread.
        for item in items:
            yield item

    async def gather(batch: list[Any]) -> list[Any]:
        return await asyncio.gather(*map(download, batch))

    def load(batch: list[Any]) -> Any:
        return default_collate([decode(sample) for sample in batch])

    async def load_on_loop(batch: list[Any]) -> Any:
        return load(batch)

    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
    torch.set_num_threads(1)
    builder = PipelineBuilder()
    if batches:
        builder.add_source(source(map(list, zip(*[iter(stream)] * BATCH_SIZE, strict=True))))
        builder.pipe(gather, concurrency=batches, output_order="input")
    else:
        builder.add_source(source(stream))
        builder.pipe(download.__call__, concurrency=samples, output_order="input")
        builder.aggregate(BATCH_SIZE)
    width = max(1, threads)
    builder.pipe(load if threads else load_on_loop, concurrency=width, output_order="input")
    pipeline = builder.add_sink(3).build(num_threads=width, use_thread_output_queue=True)
    with pipeline.auto_stop():
        yield from pipeline
