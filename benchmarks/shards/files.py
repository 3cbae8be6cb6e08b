"""The shards that the rows read, as webdataset and pyarrow write them."""

import itertools
import random
import sysconfig
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ..fixtures import Fixtures
from ..isolate import in_child

IMAGES_A_SHARD = 1000
ROWS_A_SHARD, ROWS_A_GROUP = 20_000, 1000


def tar(fixtures: Fixtures, images: int = IMAGES_A_SHARD) -> Path:
    """Photographs of 500x375 pixels, each with a class."""
    return _made(fixtures, f"{images}.tar", partial(_write_tar, fixtures.jpegs(), images))


def parquet(fixtures: Fixtures, rows: int = ROWS_A_SHARD, group: int = ROWS_A_GROUP) -> Path:
    """Documents of about 3 kB from the standard library's source, with two small columns."""
    return _made(fixtures, f"{rows}.parquet", partial(_write_parquet, rows, group))


def _made(fixtures: Fixtures, name: str, write: Callable[[Path], None]) -> Path:
    if not (path := fixtures.folder / name).exists():
        in_child(partial(write, path))
    return path


def _write_tar(folder: Path, images: int, path: Path) -> None:
    import webdataset

    photographs = [each.read_bytes() for each in sorted(folder.glob("*/*.jpg"))]
    with webdataset.TarWriter(str(path)) as writer:
        for number in range(images):
            label = number % len(photographs)
            writer.write({"__key__": f"{number:07}", "jpg": photographs[label], "cls": label})


def _write_parquet(rows: int, group: int, path: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    text, dice = "".join(source.read_text("utf-8") for source in sources), random.Random(0)

    def table(first: int) -> pa.Table:
        numbers = range(first, first + group)
        starts = [dice.randrange(len(text) - 6000) for _ in numbers]
        documents = [text[start : start + dice.randrange(6000)] for start in starts]
        return pa.table({"id": numbers, "url": [f"doc/{n}" for n in numbers], "text": documents})

    tables = map(table, range(0, rows, group))
    with pq.ParquetWriter(path, (first := next(tables)).schema) as writer:
        for each in itertools.chain([first], tables):
            writer.write_table(each, group)
