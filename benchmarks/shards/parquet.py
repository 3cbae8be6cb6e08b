"""One column of text from Parquet shards, against Hugging Face datasets' streaming."""

import urllib.request
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from aioloader import AioLoader
from aioloader.datasets import Shards

from ..fixtures import Fixtures
from ..isolate import in_child
from ..lines import Line
from . import files, server
from .race import SHARDS, on_threads, race, under_dataloader

BATCH_SIZE = 256
_BARE_THREADS = 8
_WORKERS_START = 3.0
"""Seconds until all of the peer's workers deliver."""


def text(fixtures: Fixtures) -> Iterator[Line]:
    import datasets

    datasets.disable_progress_bars()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or it calls home
    name = files.parquet(fixtures).name
    with server.serve(fixtures.folder) as root:
        urls = [f"{root}/{number}/{name}" for number in range(SHARDS // 8)]
        rows = in_child(partial(streamed, urls, str(fixtures.folder)))
        peers = {
            f"datasets' streaming (`num_workers={count}`)": partial(_streaming, rows, count)
            for count in (4, 8, 12)
        }
        ours, bare = partial(_aioloader, urls), partial(_bare, urls)
        yield from race("Rows of text", ours, peers, bare, peers_warm=_WORKERS_START)


def _count(texts: list[str]) -> int:
    if type(texts[-1]) is not str:
        raise AssertionError(f"a text is a {type(texts[-1])}")
    return len(texts)


def _aioloader(urls: list[str]) -> Iterator[int]:
    for batch in AioLoader(Shards(urls, columns=["text"]), BATCH_SIZE, shuffle=True, seed=0):
        yield _count(batch["text"])


class _Batches(IterableDataset):
    """`iter` goes from Arrow to a batch's lists, which is much faster than row by row."""

    def __init__(self, rows: Any) -> None:
        self._rows = rows

    def __iter__(self) -> Iterator[list[str]]:
        info = get_worker_info()
        rows = self._rows.shard(info.num_workers, info.id) if info else self._rows
        for table in rows.with_format("arrow").iter(BATCH_SIZE):
            yield table["text"].to_pylist()


def streamed(urls: list[str], cache: str) -> Any:
    import datasets
    import pyarrow as pa
    import pyarrow.dataset

    # The settings that its manual gives for streaming at a high rate.
    ahead = pa.CacheOptions(prefetch_limit=1, range_size_limit=128 << 20)
    return datasets.load_dataset(
        "parquet",
        data_files=urls,
        split="train",
        streaming=True,
        columns=["text"],
        cache_dir=cache,
        fragment_scan_options=pyarrow.dataset.ParquetFragmentScanOptions(cache_options=ahead),
    )


def _streaming(rows: Any, workers: int) -> Iterator[int]:
    return map(_count, under_dataloader(_Batches(rows), workers))


def _bare(urls: list[str]) -> Iterator[int]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def batches(url: str) -> Iterator[list[str]]:
        with urllib.request.urlopen(url) as response:
            file = pq.ParquetFile(pa.BufferReader(response.read()))
        for batch in file.iter_batches(BATCH_SIZE, columns=["text"], use_threads=False):
            yield batch["text"].to_pylist()

    return map(_count, on_threads(batches, urls, _BARE_THREADS))
