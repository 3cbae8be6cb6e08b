"""Shards as webdataset, pyarrow and the standard library write them. Each sample has a number."""

import gzip
import io
import itertools
import json
import random
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import webdataset

from aioloader import AioLoader
from aioloader.datasets import Shards
from aioloader.datasets._compression import _zstd
from tests.support import flat

SUFFIXES = ["tar", "tar.gz", "parquet", "jsonl", "jsonl.gz", "jsonl.zst"]


def payload(number, size):
    return random.Random(number).randbytes(size // 2).hex()


def write(path, numbers, size=20, group=4):
    rows = [{"n": number, "text": payload(number, size)} for number in numbers]
    path.parent.mkdir(parents=True, exist_ok=True)
    if ".tar" in path.name:
        with (
            path.open("wb") as file,
            webdataset.TarWriter(file, compress=".gz" in path.name) as writer,
        ):
            for row in rows:
                writer.write({"__key__": f"a/{row['n']}", "cls": row["n"], "txt": row["text"]})
    elif path.suffix == ".parquet":
        schema = pa.schema({"n": pa.int64(), "text": pa.string()})
        pq.write_table(pa.Table.from_pylist(rows, schema), path, row_group_size=group)
    else:
        opened = {".gz": gzip.open, ".zst": _zstd().open}.get(path.suffix, open)
        with opened(path, "wb") as file:
            file.write(b"".join(json.dumps(row).encode() + b"\n" for row in rows))
    return path


def write_many(folder, suffix, counts, first=0, **options):
    """Return the files' name as a brace range."""
    ends = list(itertools.accumulate(counts, initial=first))
    for number, (start, end) in enumerate(itertools.pairwise(ends)):
        write(folder / f"{number:02}.{suffix}", range(start, end), **options)
    return f"{{00..{len(counts) - 1:02}}}.{suffix}"


def write_tar(path, members, **options):
    """`members` are pairs of a name and its bytes, or `None` for a folder."""
    with tarfile.open(path, "w", **options) as archive:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.type = tarfile.DIRTYPE if data is None else tarfile.REGTYPE
            member.size = len(data or b"")
            archive.addfile(member, io.BytesIO(data or b""))
    return path


def number(sample):
    """Check the sample's contents too."""
    if "cls" in sample:
        sample = {"n": int(sample["cls"]), "text": sample["txt"].decode()}
    assert sample["text"] == payload(sample["n"], len(sample["text"]))
    return sample["n"]


def loader_of(dataset, batch_size=4, stages=(), **options):
    return AioLoader(dataset, batch_size, transform=[number, *stages], collate_fn=list, **options)


def numbers_in(source, **options):
    with loader_of(source if isinstance(source, Shards) else Shards(source), **options) as loader:
        return flat(loader)


def samples_in(source, **options):
    with AioLoader(Shards(source, **options), 4, collate_fn=list) as loader:
        return flat(loader)
