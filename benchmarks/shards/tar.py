"""Tar shards of JPEGs, decoded and not, against WebDataset under DataLoader."""

import io
import itertools
import urllib.request
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import default_collate

from aioloader import AioLoader, Shuffle
from aioloader.datasets import Shards

from ..fixtures import Fixtures
from ..lines import Line
from . import files, server
from .race import SHARDS, on_threads, race, under_dataloader

BATCH_SIZE, WINDOW = 64, 1000
_TUNING = 8.0
"""The seconds in which aioloader tries other numbers of threads for the decoding."""

Decode = Callable[[dict[str, Any]], Any]


def jpegs(fixtures: Fixtures) -> Iterator[Line]:
    from PIL import Image
    from torchvision import transforms

    from aioloader import vision

    stock = transforms.Compose(
        [
            transforms.RandomResizedCrop(224),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )
    fast = vision.fast(stock)

    def with_fast(sample: dict[str, Any]) -> Any:
        return fast(sample["jpg"]), int(sample["cls"])

    def with_stock(sample: dict[str, Any]) -> Any:
        return stock(Image.open(io.BytesIO(sample["jpg"])).convert("RGB")), int(sample["cls"])

    what = "Images decoded, cropped and normalised"
    yield from _row(fixtures, what, with_fast, with_stock, (2, 3, 4), threads=3, we_warm=_TUNING)


def plain(fixtures: Fixtures) -> Iterator[Line]:
    yield from _row(fixtures, "Images as bytes", None, None, (4, 8, 12, 16), threads=24)


def _row(
    fixtures: Fixtures,
    what: str,
    ours: Decode | None,
    theirs: Decode | None,
    workers: tuple[int, ...],
    threads: int,
    **warm: float,
) -> Iterator[Line]:
    import webdataset  # noqa: F401 - once, and not in each child

    name = files.tar(fixtures).name
    with server.serve(fixtures.folder) as root:
        urls = [f"{root}/{number}/{name}" for number in range(SHARDS)]
        peers = {
            f"WebDataset (`num_workers={count}`)": partial(_webdataset, urls, theirs, count)
            for count in workers
        }
        bare = partial(_bare, urls, ours, threads)
        yield from race(what, partial(_aioloader, urls, ours), peers, bare, **warm)


def _count(batch: Any) -> int:
    if torch.is_tensor(batch[0]):
        if batch[0].shape[1:] != (3, 224, 224):
            raise AssertionError(f"a batch of shape {batch[0].shape}")
        return len(batch[0])
    if not batch[-1]["jpg"].endswith(b"\xff\xd9"):
        raise AssertionError("a sample is not a whole JPEG")
    return len(batch)


def _aioloader(urls: list[str], decode: Decode | None) -> Iterator[int]:
    options = {"transform": [Shuffle(WINDOW), decode]}
    if decode is None:
        options = {"transform": [Shuffle(WINDOW)], "collate_fn": list}
    return map(_count, AioLoader(Shards(urls), BATCH_SIZE, shuffle=True, seed=0, **options))


def _webdataset(urls: list[str], decode: Decode | None, workers: int) -> Iterator[int]:
    """Workers make whole batches, as WebDataset's manual advises."""
    import webdataset

    samples = webdataset.WebDataset(urls, shardshuffle=SHARDS).shuffle(WINDOW // workers)
    samples = samples.map(decode) if decode else samples
    batches = samples.batched(BATCH_SIZE, collation_fn=default_collate if decode else list)
    return map(_count, under_dataloader(batches, workers))


def _bare(urls: list[str], decode: Decode | None, threads: int) -> Iterator[int]:
    def batches(url: str) -> Iterator[Any]:
        torch.set_num_threads(1)
        samples = _samples(url) if decode is None else map(decode, _samples(url))
        while batch := list(itertools.islice(samples, BATCH_SIZE)):
            yield default_collate(batch) if decode else batch

    return map(_count, on_threads(batches, urls, threads))


def _samples(url: str) -> Iterator[dict[str, Any]]:
    """It trusts each header, and knows that a sample has two files."""
    with urllib.request.urlopen(url) as response:
        file, sample = io.BufferedReader(response, 1 << 20), {}
        while (header := file.read(512))[0]:
            size = int(header[124:135], 8)
            data, _ = file.read(size), file.read(-size % 512)
            if header[156:157] == b"0":
                key, _, field = header[:100].rstrip(b"\0").decode().partition(".")
                sample[field] = data
                if len(sample) == 2:
                    yield {"__key__": key, **sample}
                    sample = {}
