"""Files that their format's usual reader reads, and files past a limit, which are never dropped."""

import bz2
import gzip
import json
import lzma
import subprocess
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from aioloader import AioLoader, Shuffle
from aioloader._util.sizes import size_of
from aioloader.datasets import Shards, _format, _jsonl, _parquet, _tar
from aioloader.datasets._compression import _zstd
from tests.integration.shard_files import loader_of, numbers_in, samples_in, write, write_tar
from tests.resuming import assert_resumes_at_every_step
from tests.store import FileStore
from tests.support import flat

zstd = _zstd()


def long_window(data):
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    return packer.compress(data) + packer.flush()


PACKERS = {
    "plain": bytes,
    "gzip": gzip.compress,
    "gzip members": lambda data: gzip.compress(data[:99]) + gzip.compress(data[99:]),
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd --long": long_window,
    "pzstd": lambda data: b"\x50\x2a\x4d\x18\4\0\0\0size" + zstd.compress(data),
}


def packed(folder, kind, packer, suffix=""):
    data = write(folder / f"plain.{kind}", range(9)).read_bytes()
    (path := folder / f"x.{kind}{suffix}").write_bytes(PACKERS[packer](data))
    return path


@pytest.mark.parametrize("packer", PACKERS)
@pytest.mark.parametrize("kind", ["tar", "jsonl"])
def test_compression_is_told_by_the_first_bytes_whatever_the_name(tmp_path, kind, packer):
    for suffix in ("", ".gz", ".bz2", ".xz", ".zst", ".zstd"):
        assert numbers_in(packed(tmp_path, kind, packer, suffix)) == list(range(9))


@pytest.mark.parametrize(("packer", "suffix"), [("gzip", ""), ("plain", ".gz")])
@pytest.mark.parametrize("kind", ["tar", "jsonl"])
def test_a_misnamed_file_is_shared_and_resumed_from_a_store(tmp_path, kind, packer, suffix):
    with FileStore(tmp_path) as store:
        shards = Shards(f"{store.url}/{packed(tmp_path, kind, packer, suffix).name}")
        shares = [flat(loader_of(shards, shard=(rank, 2), even=False)) for rank in range(2)]
        assert all(shares) and sorted(flat(shares)) == list(range(9))
        assert_resumes_at_every_step(lambda: loader_of(shards, 3, [Shuffle(3)], seed=0), epochs=1)


@pytest.mark.parametrize("packer", ["gzip", "bzip2", "xz", "pzstd"])
def test_nothing_after_a_compressed_stream_is_lost_in_silence(tmp_path, packer):
    first, second, path = PACKERS[packer](b"1\n"), PACKERS[packer](b"2\n"), tmp_path / "x.jsonl"
    for zeros in 0, 8, 512, 1 << 17:
        path.write_bytes(first + bytes(zeros) + second + bytes(zeros))
        assert list(Shards(path)) == [1, 2]
    for rest in b"?" + second[1:], b"3\n", bytes(8) + b"not a stream" * 9, second[:-1]:
        path.write_bytes(first + rest)
        with pytest.raises(ValueError, match="truncated or corrupt"):
            list(Shards(path))


def by_tarfile(path):
    with tarfile.open(path) as archive:
        return [{"__key__": m.name[0], "x": archive.extractfile(m).read()} for m in archive]


@pytest.mark.parametrize(
    "options",
    ["-b 1", "-b 512", "-b 300", "-b 2000", "-z -b 4096", "-S", "-S -H posix", "-H v7"],
)
def test_what_tar_writes_gives_what_tarfile_gives(tmp_path, options):
    with (tmp_path / "a.x").open("wb") as file:
        for offset in range(0, 7 << 16, 1 << 16):
            file.seek(offset + 9000)
            file.write(b"between holes")
    (tmp_path / "b.x").write_text("b")
    subprocess.run(
        ["tar", *options.split(), "-cf", "x.tar", "a.x", "b.x"], cwd=tmp_path, check=True
    )
    assert samples_in(tmp_path / "x.tar") == by_tarfile(tmp_path / "x.tar")


def test_a_parquet_footer_with_no_total(tmp_path):
    data = bytearray((path := write(tmp_path / "x.parquet", range(6), group=6)).read_bytes())
    data[data.rindex(b"\x16\x0c\x19\x1c") + 1] = 0
    path.write_bytes(data)
    assert pq.read_metadata(path).num_rows == 0
    assert samples_in(path) == pq.read_table(path).to_pylist() != []


def test_a_lone_surrogate_is_read_as_json_reads_it(tmp_path):
    (path := tmp_path / "x.jsonl").write_bytes(b'{"a": "\xed\xa0\x80"}')
    assert samples_in(path) == [json.loads(path.read_bytes())]


def repeats(numbers, values):
    return pa.DictionaryArray.from_arrays(pa.array(numbers, pa.int32()), values)


@pytest.mark.parametrize(
    ("make", "options", "most"),
    [
        (lambda: repeats([0] * 400, [bytes(500_000)]), {}, 4),
        (lambda: repeats([0] * 3 + [1] * 400, [b"", bytes(500_000)]), {}, 100),
        (lambda: repeats([0] * 400, [bytes(500_000)]), {"compression": "zstd"}, 4),
        (lambda: pa.repeat(pa.scalar([0] * 4000), 1000), {}, 4),
        (
            lambda: pa.repeat(bytes(50_000), 1000),
            {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"},
            4,
        ),
    ],
    ids=["dictionary", "after small ones", "zstd", "runs of numbers", "common prefixes"],
)
def test_a_repeated_parquet_value_is_decoded_a_little_at_a_time(
    tmp_path, monkeypatch, make, options, most
):
    table, sizes, values = pa.table({"a": make()}), [], _parquet._values
    pq.write_table(table, path := tmp_path / "x.parquet", store_schema=False, **options)

    def noted(batch, *rest):
        sizes.append(batch.get_total_buffer_size())
        return values(batch, *rest)

    monkeypatch.setattr(_parquet, "_values", noted)
    assert sum(1 for _ in Shards(path)) == len(table)
    assert max(sizes) < most << 20


def assert_never_dropped(path, message, **options):
    with pytest.raises(ValueError, match=message) as caught:
        list(AioLoader(Shards(path, **options), None, on_error="drop"))
    assert "corrupt" not in str(caught.value).replace(str(path), "")
    assert path.name in str(caught.value)


@pytest.mark.parametrize("suffix", ["tar", "jsonl", "parquet"])
def test_a_record_past_the_limit_is_never_dropped(tmp_path, monkeypatch, suffix):
    for module in (_format, _jsonl, _parquet, _tar):
        monkeypatch.setattr(module, "LARGEST_RECORD", 1 << 20)
    assert_never_dropped(write(tmp_path / f"x.{suffix}", [0], size=2 << 20), "limit of 1 MiB")


def test_a_large_member_that_is_no_sample_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr(_tar, "LARGEST_RECORD", 100)
    path = write_tar(tmp_path / "x.tar", [("index", bytes(999)), ("a.x", b"1")])
    assert samples_in(path) == [{"__key__": "a", "x": b"1"}]


def with_dictionary(data):
    lines = [json.dumps({"n": n, "text": "some words " * (n % 9)}).encode() for n in range(999)]
    return zstd.compress(data, zstd_dict=zstd.train_dict(lines, 2000))


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("tar", lambda data: data * 2, "data follows the end mark"),
        ("tar", lambda data: data + bytes(511 * 512), "past the limit .* download broke off"),
        ("jsonl", with_dictionary, "zstd dictionary"),
        ("jsonl", lambda data: data.replace(b"\n", b"\r"), "CR alone"),
        ("jsonl", lambda data: data.decode().encode("utf-16"), "UTF-16"),
        ("jsonl", lambda data: data.decode().encode("utf-16-be"), "UTF-16"),
        ("jsonl", lambda data: data.decode().encode("utf-32"), "UTF-32"),
        ("jsonl", lambda data: data + b"1" * 5000, "line 3 .* limit of Python's json"),
        ("jsonl", lambda data: b"[" * 10**5 + b"]" * 10**5, "line 1 .* limit of Python's json"),
        ("parquet", lambda data: b"PARE" + data[4:-4] + b"PARE", "crypt"),
    ],
)
def test_a_file_that_may_be_sound_is_never_dropped(tmp_path, kind, change, message):
    path = write(tmp_path / f"x.{kind}", range(2))
    path.write_bytes(change(path.read_bytes()))
    assert_never_dropped(path, message)


def test_a_parquet_value_that_python_cannot_hold_is_never_dropped(tmp_path):
    table = pa.table({"at": pa.array([2**62], pa.timestamp("us")), "a.b": [1]})
    pq.write_table(table, path := tmp_path / "x.parquet")
    assert_never_dropped(path, "cannot give to Python")
    assert_never_dropped(path, "no column 'a'", columns=["a"])
    assert samples_in(path, columns=["a.b"]) == [{"a.b": 1}]


def test_a_file_given_to_read_has_its_name(tmp_path):
    path = write(tmp_path / "x.jsonl", [0])
    with FileStore(tmp_path) as store:
        for name in (str(path), f"{store.url}/x.jsonl"):
            assert samples_in(name, read=lambda file: [file.name]) == [name]


def test_a_slice_of_an_arrow_array_counts_a_whole_that_is_its_own():
    shared = pa.array(np.zeros(1 << 20, np.uint8))
    rows = [shared.slice(start, 4) for start in range(3)]
    assert max([size_of(row) for row in rows][1:]) < 1000
    crop = pa.array(np.zeros(1 << 20, np.uint8)).slice(0, 4)
    assert size_of(crop) == 1 << 20
