"""Parquet text from the store, tokenised in lists and packed, against Hugging Face's streaming."""

import os
import statistics
import sys
import time
import urllib.request
from array import array
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from aioloader import AioLoader, Pack, Stage
from aioloader.datasets import Shards

from ..fixtures import Fixtures
from ..isolate import ChildFailed, in_child
from ..lines import Line
from ..measure import kept
from ..shards import files, server
from ..shards.parquet import streamed
from ..shards.race import on_threads, under_dataloader
from ..stages import compared
from ..stages.text import TOKENIZER

TEXTS, BLOCK, BATCH_SIZE = 256, 2048, 8
ROUNDS, WARM_SECONDS, TIMED_SECONDS = 3, 0.5, 2.5
_SHARDS, _ROWS_A_SHARD = 8, 8000

Encode = Callable[[list[str]], list[list[int]]]


def tokenised(fixtures: Fixtures) -> Iterator[Line]:
    import datasets

    datasets.disable_progress_bars()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or it calls home
    encode, cores = _encoder(), len(os.sched_getaffinity(0))
    with server.serve(fixtures.folder) as root:
        urls = _urls(fixtures, root)
        rows = in_child(partial(streamed, urls, str(fixtures.folder)))
        peers = {n: partial(_rate, partial(_streaming, rows, encode, n)) for n in (0, cores)}
        swept = {count: in_child(peer) for count, peer in peers.items()}
        print(f"sweep, by num_workers: {swept}", file=sys.stderr)
        best = max(swept, key=swept.__getitem__)
        ours, bare = (partial(_rate, partial(side, urls, encode)) for side in (_aioloader, _bare))
        rates: dict[Any, list[float]] = {peers[best]: [], ours: [], bare: []}
        for turn in range(ROUNDS):
            for side in list(rates)[:: -1 if turn % 2 else 1]:
                rates[side].append(in_child(side))
    yield Line(
        f"`[Stage(tokenize, batch={TEXTS}), Pack({BLOCK})]` on `Shards`, and datasets' streaming "
        f"with a batched `map` (`num_workers={best}`)",
        compared(list(zip(rates[ours], rates[peers[best]], strict=True)), "tokens"),
    )
    yield Line(
        "The same, and a bare loop",
        compared(list(zip(rates[ours], rates[bare], strict=True)), "tokens"),
    )


def _urls(fixtures: Fixtures, root: str) -> list[str]:
    name = files.parquet(fixtures, _ROWS_A_SHARD).name
    return [f"{root}/{number}/{name}" for number in range(_SHARDS)]


def _encoder() -> Encode:
    """The parent never calls it, since the tokeniser's pool of threads would not survive a fork."""
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_pretrained(TOKENIZER)
    except Exception as error:
        raise ChildFailed(f"{TOKENIZER} could not be loaded ({type(error).__name__})") from error
    return lambda texts: [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]


def _rate(batches_of: Callable[[], Iterator[Any]]) -> float:
    """Tokens come in bursts, a list of texts at a time, so the rate is a line fitted to them."""
    times, start = [], None
    for ids in kept(batches_of()):
        if ids.shape != (BATCH_SIZE, BLOCK):
            raise AssertionError(f"a batch of shape {ids.shape}")
        start = start or time.perf_counter()
        if (elapsed := time.perf_counter() - start) > WARM_SECONDS + TIMED_SECONDS:
            break
        times += [elapsed] * (elapsed > WARM_SECONDS)
    return BATCH_SIZE * BLOCK * statistics.linear_regression(times, range(len(times))).slope


def _aioloader(urls: list[str], encode: Encode) -> Iterator[Any]:
    def tokenize(rows: list[dict[str, str]]) -> list[list[int]]:
        return encode([row["text"] for row in rows])

    stages = [Stage(tokenize, batch=TEXTS), Pack(BLOCK)]
    for batch in AioLoader(Shards(urls, columns=["text"]), BATCH_SIZE, transform=stages):
        yield batch["input_ids"]


def _blocks(documents: list[list[int]]) -> np.ndarray:
    """As in the usual recipe, what is left of each list of texts is dropped."""
    ids = np.frombuffer(bytearray().join(array("q", each) for each in documents), np.int64)
    return ids[: len(ids) // BLOCK * BLOCK].reshape(-1, BLOCK)


class _Batches(IterableDataset):
    """One batched `map` tokenises and cuts. It stays in Arrow, which is the library's fast way."""

    def __init__(self, rows: Any, encode: Encode) -> None:
        self._rows, self._encode = rows, encode

    def _packed(self, table: Any) -> Any:
        import pyarrow as pa

        blocks = _blocks(self._encode(table["text"].to_pylist()))
        return pa.table({"input_ids": pa.FixedSizeListArray.from_arrays(blocks.ravel(), BLOCK)})

    def __iter__(self) -> Iterator[torch.Tensor]:
        rows = self._rows
        if (info := get_worker_info()) is not None:
            os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The workers fill the cores already.
            rows = rows.shard(info.num_workers, info.id)
        blocks = rows.with_format("arrow").map(
            self._packed, batched=True, batch_size=TEXTS, remove_columns="text"
        )
        for table in blocks.iter(BATCH_SIZE, drop_last_batch=True):
            ids = table["input_ids"].combine_chunks().flatten().to_numpy()
            yield torch.tensor(ids.reshape(-1, BLOCK))


def _streaming(rows: Any, encode: Encode, workers: int) -> Iterator[Any]:
    return iter(under_dataloader(_Batches(rows, encode), workers))


def _bare(urls: list[str], encode: Encode) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def batches(url: str) -> Iterator[np.ndarray]:
        with urllib.request.urlopen(url) as response:
            file = pq.ParquetFile(pa.BufferReader(response.read()))
        left = np.empty((0, BLOCK), np.int64)
        for rows in file.iter_batches(TEXTS, columns=["text"], use_threads=False):
            left = np.concatenate([left, _blocks(encode(rows["text"].to_pylist()))])
            while len(left) >= BATCH_SIZE:
                yield left[:BATCH_SIZE]
                left = left[BATCH_SIZE:]

    return on_threads(batches, urls, len(os.sched_getaffinity(0)))
