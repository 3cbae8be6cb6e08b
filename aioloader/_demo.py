"""Trains a small classifier from a loopback store that answers as slowly as object storage."""

import asyncio
import contextlib
import math
import random
import time
from collections.abc import AsyncIterator
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from aioloader import AioLoader

SAMPLES, CLASSES, PIXELS, EPOCHS = 4096, 10, 32 * 32, 2
MEDIAN_LATENCY = 0.03
SERIAL_SAMPLES = 40

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@contextlib.asynccontextmanager
async def store() -> AsyncIterator[int]:
    """Serve noisy pictures of ten patterns, each followed by its label. Yield the port."""
    data = np.random.default_rng(0)
    labels = data.integers(CLASSES, size=(SAMPLES, 1))
    pictures = data.normal(128, 8, (CLASSES, PIXELS))[labels[:, 0]]
    pictures += data.normal(0, 50, pictures.shape)
    objects = np.hstack([pictures.clip(0, 255), labels]).astype(np.uint8)
    delays = random.Random(0)

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            async for line in reader:
                await asyncio.sleep(delays.lognormvariate(math.log(MEDIAN_LATENCY), 0.4))
                writer.write(objects[int(line)].tobytes())

    async with await asyncio.start_server(serve, "127.0.0.1", 0, backlog=1024) as server:
        yield server.sockets[0].getsockname()[1]


class Pictures:
    def __init__(self, port: int) -> None:
        self.port = port
        self.idle: list[Connection] = []

    def __len__(self) -> int:
        return SAMPLES

    async def __getitem__(self, index: int) -> bytes:
        connection = (
            self.idle.pop() if self.idle else await asyncio.open_connection("127.0.0.1", self.port)
        )
        reader, writer = connection
        try:
            writer.write(b"%d\n" % index)
            body = await reader.readexactly(PIXELS + 1)
        except BaseException:
            writer.close()
            raise
        self.idle.append(connection)
        return body

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        while self.idle:
            self.idle.pop()[1].close()


def decode(body: bytes) -> tuple[NDArray[Any], int]:
    picture = (np.frombuffer(body, np.uint8, PIXELS).astype(np.float32) - 128) / 50
    return picture * np.float32(random.uniform(0.8, 1.2)), body[-1]


async def serial_rate(port: int) -> float:
    async with Pictures(port) as pictures:
        began = time.perf_counter()
        for index in range(SERIAL_SAMPLES):
            decode(await pictures[index])
        return SERIAL_SAMPLES / (time.perf_counter() - began)


async def train() -> None:
    torch.manual_seed(0)
    model = torch.nn.Linear(PIXELS, CLASSES)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.05)
    async with store() as port:
        print(f"A store on loopback, with {MEDIAN_LATENCY * 1e3:.0f} ms of latency a sample.")
        serial = await serial_rate(port)
        loader: AioLoader[bytes] = AioLoader(
            Pictures(port), batch_size=64, shuffle=True, transform=decode, seed=0, progress=True
        )
        began = time.perf_counter()
        async with loader:
            for epoch in range(EPOCHS):
                right = 0
                async for pictures, labels in loader:
                    scores = model(pictures)
                    loss = torch.nn.functional.cross_entropy(scores, labels)
                    optimiser.zero_grad()
                    loss.backward()
                    optimiser.step()
                    right += int((scores.argmax(1) == labels).sum())
                print(f"epoch {epoch}: loss {loss.item():.3f}, accuracy {right / SAMPLES:.0%}")
        rate = EPOCHS * SAMPLES / (time.perf_counter() - began)
    print(f"\nserial read {serial:8,.0f} samples/s")
    print(f"AioLoader   {rate:8,.0f} samples/s, with training ({rate / serial:.0f}x)\n")
    print(loader.stats())


def run() -> None:
    asyncio.run(train())
