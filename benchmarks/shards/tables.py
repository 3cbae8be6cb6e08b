"""A table of 25 columns in batches of 4,096 rows, from disk, against pyarrow's own loop."""

import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from aioloader import AioLoader
from aioloader.datasets import Shards

from ..fixtures import Fixtures
from ..isolate import in_child
from ..lines import Line
from .race import compared

BATCH = 4096
FILES, ROWS_A_FILE = 8, 1 << 18
ROUNDS = 7

Batches = Callable[[list[Path]], Iterable[dict[str, Any]]]


def numbers(fixtures: Fixtures) -> Iterator[Line]:
    for group in (1 << 15, ROWS_A_FILE):
        yield from _race(fixtures, "25 columns of numbers", 0, group)


def with_text(fixtures: Fixtures) -> Iterator[Line]:
    return _race(fixtures, "22 columns of numbers and 3 of short text", 3, ROWS_A_FILE)


def _race(fixtures: Fixtures, what: str, texts: int, group: int) -> Iterator[Line]:
    paths = [fixtures.folder / f"table-{file}.parquet" for file in range(FILES)]
    in_child(partial(_write, paths, texts, group))
    rates = in_child(partial(_rounds, paths))
    best = max(("threads", "no threads"), key=lambda side: statistics.median(rates[side]))
    for side in ("in order", "shuffled"):
        name = f"{what}, row groups of {group:,}: `Shards` {side}, and pyarrow with {best}"
        yield Line(name, compared(rates[side], rates[best]))


def _write(paths: list[Path], texts: int, group: int) -> None:
    """Like a click log: a label, 12 floats, and ids that are drawn from 10 to 100,000 values."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    dice = np.random.default_rng(0)
    columns = {"label": dice.integers(2, size=ROWS_A_FILE, dtype=np.int8)}
    columns |= {f"x{n}": dice.random(ROWS_A_FILE, np.float32) for n in range(12)}
    for n in range(12):
        ids = dice.integers(10 ** (1 + n % 5), size=ROWS_A_FILE)
        columns[f"id{n}"] = [f"name-{each}" for each in ids] if n < texts else ids
    pq.write_table(pa.table(columns), paths[0], row_group_size=group)
    for path in paths[1:]:
        path.write_bytes(paths[0].read_bytes())


def _rounds(paths: list[Path]) -> dict[str, list[float]]:
    """Rows a second over whole passes, start-up included. The first round only warms up."""
    sides: dict[str, Batches] = {
        "threads": partial(_pyarrow, threads=True),
        "in order": partial(_aioloader, shuffle=False),
        "shuffled": partial(_aioloader, shuffle=True),
        "no threads": partial(_pyarrow, threads=False),
    }
    rates: dict[str, list[float]] = {side: [] for side in sides}
    for turn in range(ROUNDS + 1):
        for side in list(sides)[:: -1 if turn % 2 else 1]:
            began = time.perf_counter()
            rows = sum(len(batch["label"]) for batch in sides[side](paths))
            if rows != FILES * ROWS_A_FILE:
                raise AssertionError(f"{side} gave {rows} rows")
            rates[side] += [rows / (time.perf_counter() - began)] if turn else []
    return rates


def _aioloader(paths: list[Path], shuffle: bool) -> Iterable[dict[str, Any]]:
    return AioLoader(Shards(paths, batch=BATCH), batch_size=None, shuffle=shuffle, seed=0)


def _pyarrow(paths: list[Path], threads: bool) -> Iterator[dict[str, Any]]:
    """The same dicts, in order and with no checkpoint. Its tensors share Arrow's memory."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    for path in paths:
        file = pq.ParquetFile(path)
        is_text = [pa.types.is_string(field.type) for field in file.schema_arrow]
        for batch in file.iter_batches(BATCH, use_threads=threads):
            yield {
                name: column.to_pylist() if text else torch.from_numpy(column.to_numpy())
                for name, column, text in zip(
                    batch.schema.names, batch.columns, is_text, strict=True
                )
            }
