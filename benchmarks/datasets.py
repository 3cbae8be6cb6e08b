"""The datasets. Every contender reads these same classes."""

import http.client
import threading
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import Any, Self

import aiohttp
import numpy as np
import torch
from torch.utils.data import Dataset, TensorDataset

from .spin import spin
from .store import HOST

_thread = threading.local()


class Virtual:
    """A dataset whose samples are made on demand. This one's are its indices."""

    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return index


class BlockingStore(Virtual):
    """Reads the store with http.client, over one kept connection a thread."""

    def __init__(self, port: int, prefix: str, length: int) -> None:
        super().__init__(length)
        self.port = port
        self.prefix = prefix

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        if not hasattr(_thread, "connection"):
            _thread.connection = http.client.HTTPConnection(HOST, self.port)
        _thread.connection.request("GET", f"/{self.prefix}/{index}")
        return _as_tensor(_thread.connection.getresponse().read()), index


class AsyncStore(Virtual):
    """Reads the store with aiohttp. The session opens on first use, as SPDL enters nothing."""

    def __init__(self, port: int, prefix: str, length: int) -> None:
        super().__init__(length)
        self.url = f"http://{HOST}:{port}/{prefix}"
        self.session: aiohttp.ClientSession | None = None

    def _open(self) -> aiohttp.ClientSession:
        if self.session is None:
            self.session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        return self.session

    async def __aenter__(self) -> Self:
        self._open()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._open().close()
        self.session = None

    async def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        async with self._open().get(f"{self.url}/{index}") as response:
            return _as_tensor(await response.read()), index


class Large(Virtual):
    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.full((3, 512, 512), float(index)), index


class PurePython(Virtual):
    def __init__(self, turns: int, length: int) -> None:
        super().__init__(length)
        self.turns = turns

    def __getitem__(self, index: int) -> tuple[int, int]:
        return spin(self.turns, index)


class Transformed(Virtual):
    """`transform=` for the loaders that have no such argument."""

    def __init__(self, source: Any, transform: Callable[[Any], Any]) -> None:
        super().__init__(len(source))
        self.source = source
        self.transform = transform

    def __getitem__(self, index: int) -> Any:
        return self.transform(self.source[index])


def tiny(length: int) -> TensorDataset:
    return TensorDataset(torch.randn(length, 16), torch.arange(length))


def rows(length: int) -> list[dict[str, Any]]:
    features = np.random.default_rng(0).random((length, 16), dtype=np.float32)
    return [{"x": x, "y": index} for index, x in enumerate(features)]


def image_folder(root: Path) -> Callable[[int], Dataset]:
    """Import torchvision now, and only for this: on a free-threaded build it restores the GIL."""
    from torchvision import transforms
    from torchvision.datasets import ImageFolder

    def build(length: int) -> Dataset:
        augment = [
            transforms.RandomResizedCrop(224),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
        folder = ImageFolder(root, transforms.Compose(augment))
        folder.samples = list(islice(cycle(folder.samples), length))
        return folder

    return build


def _as_tensor(body: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(body), dtype=torch.uint8)
