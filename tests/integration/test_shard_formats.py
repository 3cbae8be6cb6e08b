"""What `Shards` makes of files and of their names, sound or not."""

import csv
import datetime
import gzip
import io
import pickle
import tarfile
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset
from obstore.store import LocalStore, MemoryStore
from torch.utils.data import DataLoader

from aioloader import AioLoader
from aioloader.datasets import Shards, _parquet
from aioloader.datasets._parquet_ahead import Ahead
from tests.integration.shard_files import (
    SUFFIXES,
    loader_of,
    number,
    numbers_in,
    payload,
    samples_in,
    write,
    write_many,
    write_tar,
)
from tests.store import FileStore
from tests.support import flat


@pytest.fixture(params=["disk", "server"])
def root(request, tmp_path):
    """How `tmp_path` is named."""
    if request.param == "disk":
        yield str(tmp_path)
        return
    with FileStore(tmp_path) as store:
        yield store.url


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_samples_come_in_the_order_of_the_names_and_of_each_file(root, tmp_path, suffix):
    source = f"{root}/{write_many(tmp_path, suffix, [5, 0, 1, 30, 0])}"
    for workers in (None, 0, 3):
        assert numbers_in(source, num_workers=workers) == list(range(36))


async def test_async_for_and_plain_iteration_and_a_pickle_give_the_same(root, tmp_path):
    shards = Shards(f"{root}/{write_many(tmp_path, 'tar', [3, 4])}")
    assert flat([batch async for batch in loader_of(shards)]) == list(range(7))
    assert list(map(number, pickle.loads(pickle.dumps(shards)))) == list(range(7))


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
def test_dataloaders_workers_share_the_files(tmp_path):
    shards = Shards(tmp_path / write_many(tmp_path, "jsonl", [3, 4, 2]))
    assert sorted(map(number, DataLoader(shards, None, num_workers=2))) == list(range(9))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_tar_gives_what_webdataset_gives(tmp_path, format):
    long = "dossier é/" + "長" * 90
    names = ["a.b/1.jpg", "a.b/1.seg.PNG", f"{long}.jpg", f"{long}.cls", "README", "2.txt"]
    members = [("a.b", None), *((name, name.encode()) for name in names), ("2.empty", b"")]
    path = write_tar(tmp_path / "x.TAR", members, format=format)
    with path.open("rb") as file:
        entries = webdataset.tariterators.tar_file_expander([{"url": "", "stream": file}])
        theirs = list(webdataset.tariterators.group_by_keys(entries))
    assert len(theirs) == 3
    for sample in theirs:
        del sample["__url__"]
    assert samples_in(path) == theirs


def test_dot_prefixes_folders_and_hidden_files_in_a_tar(tmp_path):
    members = [(".", None), ("./a", None), ("./a/1.x", b"1"), ("./a/._1.x", b""), ("a/1.y", b"2")]
    assert samples_in(write_tar(tmp_path / "x.tar", members)) == [
        {"__key__": "a/1", "x": b"1", "y": b"2"}
    ]


@pytest.mark.parametrize(
    ("names", "message"),
    [(["1.x", "2.x", "1.y"], "tar --sort=name"), (["1.x", "1.X"], "comes twice")],
)
def test_a_tar_that_would_give_partial_samples_is_refused(tmp_path, names, message):
    with pytest.raises(ValueError, match=message):
        samples_in(write_tar(tmp_path / "x.tar", [(name, b"") for name in names]))


@pytest.mark.parametrize(
    ("names", "message"),
    [(["1.x", "2.x", "1.y"], "not next to each other"), (["a/1", "a/2"], "none with an extension")],
)
def test_a_tar_in_another_layout_is_not_a_bad_file_to_skip(tmp_path, names, message):
    path = write_tar(tmp_path / "x.tar", [(name, b"") for name in names])
    with pytest.raises(ValueError, match=message):
        list(AioLoader(Shards(path), None, on_error="drop"))


def test_a_volume_label_is_no_sample(tmp_path):
    label = tarfile.TarInfo("label.x")
    label.type = b"V"
    path = write(tmp_path / "x.tar", range(2))
    path.write_bytes(label.tobuf(tarfile.GNU_FORMAT) + path.read_bytes())
    assert numbers_in(path) == [0, 1]


def test_tars_joined_with_cat_are_refused(tmp_path):
    path = write(tmp_path / "x.tar", range(2))
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(ValueError, match="data follows the end mark"):
        samples_in(path)


@pytest.mark.parametrize("name", ["x.JSONL", "x.jsonl.GZ"])
def test_jsonl_as_people_save_it(root, tmp_path, name):
    text = '\ufeff{"a": "é\u2028"}\r\n\r\n  \n[1]\nnull\n"last"'.encode()
    (tmp_path / name).write_bytes(gzip.compress(text) if "GZ" in name else text)
    assert samples_in(f"{root}/{name}") == [{"a": "é\u2028"}, [1], None, "last"]


@pytest.mark.parametrize("suffix", ["ndjson", "ndjson.zst", "json.gz", "json.zst"])
def test_other_names_for_json_lines(tmp_path, suffix):
    assert numbers_in(write(tmp_path / f"x.{suffix}", range(5))) == list(range(5))


@pytest.mark.parametrize("text", [b'[{"a": 1}, {"a": 2}]', b'{\n "a": 1\n}'])
def test_a_whole_json_document_is_not_taken_for_lines(tmp_path, text):
    (path := tmp_path / "x.json.gz").write_bytes(gzip.compress(text))
    with pytest.raises(ValueError, match=r"line 1 of .* is no JSON object"):
        list(AioLoader(Shards(path), None, on_error="drop"))


@pytest.mark.parametrize("result", [b"ab", "ab", {"a": 1}, None])
def test_a_read_that_returns_one_sample_is_refused(tmp_path, result):
    shards = Shards(write(tmp_path / "x.jsonl", [0]), read=lambda file: result)
    with pytest.raises(ValueError, match="write yield in place of return"):
        list(AioLoader(shards, None, on_error="drop"))


def test_a_file_is_named_twice_through_a_link_to_its_folder(tmp_path):
    path = write(tmp_path / "a" / "x.jsonl", [0])
    (tmp_path / "b").symlink_to("a")
    with pytest.raises(ValueError, match="2 times"):
        Shards([path, tmp_path / "b" / "x.jsonl"])


def test_parquet_rows_are_pyarrows(root, tmp_path):
    rows = [
        {"a": {"b": n, "c": [n] * n}, "a2": None, "t": datetime.date(2020, 1, n + 1), "x": b"\0"}
        for n in range(9)
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "x.Parquet", row_group_size=4)
    assert samples_in(f"{root}/x.Parquet") == rows
    assert samples_in(f"{root}/x.Parquet", columns=["a"]) == [{"a": row["a"]} for row in rows]
    loader = loader_of(Shards(f"{root}/x.Parquet", columns=["txet"]), on_error="drop")
    with pytest.raises(ValueError, match=r"no column 'txet'; it has \['a', 'a2'"):
        list(loader)


@pytest.mark.parametrize("kind", ["sound", "damaged", "dictionary"])
def test_row_groups_that_are_decoded_ahead_give_what_streamed_ones_give(
    root, tmp_path, monkeypatch, kind
):
    texts = [payload(n // 1000 if kind == "dictionary" else n, 4000) for n in range(6000)]
    rows = [{"n": n, "text": text, "id": payload(n, 300)} for n, text in enumerate(texts)]
    options = {"row_group_size": 1000, "write_batch_size": 50, "write_page_checksum": True}
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "x.parquet", **options)
    if kind == "damaged":
        data = bytearray(path.read_bytes())
        data[len(data) * 3 // 5] ^= 1
        path.write_bytes(data)
    begun = []
    monkeypatch.setattr(_parquet, "Ahead", lambda *given: begun.append(1) or Ahead(*given))

    def read(room):
        shards, options = Shards(f"{root}/x.parquet"), {"max_buffer_bytes": room * 64}
        return flat(AioLoader(shards, 50, collate_fn=list, on_error="drop", **options))

    streamed = read(1 << 17)
    assert not begun and streamed == rows[: len(streamed)]
    assert len(streamed) in (range(3001, 4000) if kind == "damaged" else [6000])
    assert read(1 << 20 if kind == "dictionary" else 8 << 20) == streamed
    assert begun or root.startswith("http")  # where it depends on what has arrived


def test_read_takes_any_file_and_may_seek(root, tmp_path):
    def rows(file):
        yield from csv.DictReader(io.TextIOWrapper(file, "utf-8"))

    def table(file):
        yield from pq.read_table(file, use_threads=False)["n"].to_pylist()

    (tmp_path / "x.csv").write_text("a,b\n1,2\n3,4\n")
    write(tmp_path / "x.bin.parquet", range(300), size=20_000, group=50)
    assert samples_in(f"{root}/x.csv", read=rows) == [{"a": "1", "b": "2"}, {"a": "3", "b": "4"}]
    assert samples_in(f"{root}/x.bin.parquet", read=table) == list(range(300))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_cut_anywhere_is_an_error_that_names_it(tmp_path, suffix):
    path = write(tmp_path / f"x.{suffix}", range(6), size=600)
    whole = path.read_bytes()
    used = len(whole.rstrip(b"\0")) + 512 if suffix == "tar" else len(whole) - 1
    for size in {*range(0, used, 512), *range(1, used, used // 13), used - 1}:
        if suffix == "jsonl" and (not size or b"\n" in whole[size - 1 : size + 1]):
            continue  # what is left is a sound file
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=rf"x\.{suffix} is truncated .* (offset|line) \d"):
            list(Shards(path))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_on_error_skips_the_rest_of_a_bad_file_and_counts_it(root, tmp_path, suffix):
    source = f"{root}/{write_many(tmp_path, suffix, [4, 40, 4], size=400)}"
    bad = tmp_path / f"01.{suffix}"
    bad.write_bytes(bad.read_bytes()[: bad.stat().st_size // 2 + 7])
    with pytest.raises(ValueError, match=bad.name):
        numbers_in(source)
    loader = loader_of(Shards(source), on_error="drop")
    read = flat(loader)
    assert read == [*range(len(read) - 4), *range(44, 48)] and 8 <= len(read) < 48
    (failure,) = loader.stats().failures
    assert bad.name in str(failure.error)


def test_a_bad_line_fails_alone_and_in_its_place(tmp_path):
    (path := tmp_path / "x.jsonl").write_bytes(b"1\n\n{oops\n2\n\xff\n3\n")
    batches = iter(AioLoader(Shards(path), None))
    assert next(batches) == 1
    with pytest.raises(ValueError, match=r"x\.jsonl .* line 3: .* column 2"):
        next(batches)
    assert next(batches) == 2
    with pytest.raises(ValueError, match=r"line 5: .* UTF-8"):
        next(batches)
    assert list(batches) == [3]


@pytest.mark.parametrize("bad", [(), (0,), (7,), (8,), (8, 9, 10, 11), (50, 131, 299)])
@pytest.mark.parametrize("fails_in", ["file", "stage"])
def test_batches_stay_full_and_failures_keep_their_place(tmp_path, bad, fails_in):
    lines = ["{" if n in bad and fails_in == "file" else str(n) for n in range(300)]
    (path := tmp_path / "x.jsonl").write_text("\n".join(lines))

    def check(n):
        if n in bad:
            raise ValueError(n)
        return n

    def loader():
        return AioLoader(Shards(path), 4, transform=[check], collate_fn=list, on_error="drop")

    good, first, batches = [n for n in range(300) if n not in bad], loader(), []
    for batch in first:
        batches.append(batch)
        if len(batch) == 4:
            assert len(first.stats().failures) == sum(n < batch[-1] for n in bad)
        if len(batches) in (2, 41):
            (resumed := loader()).load_state_dict(first.state_dict())
            assert flat(batches) + flat(resumed) == good
    assert batches == [good[at : at + 4] for at in range(0, len(good), 4)]


def test_a_damaged_tar_header_is_not_taken_for_the_end(tmp_path):
    path = write_tar(tmp_path / "x.tar", [(f"{n}.x", b"data") for n in range(4)])
    data = bytearray(path.read_bytes())
    data[2048] ^= 1
    path.write_bytes(data)
    with pytest.raises(ValueError, match="corrupt at offset 2048"):
        samples_in(path)


def test_a_record_past_the_limit_is_refused_unread(tmp_path):
    member = tarfile.TarInfo("1.x")
    member.size = 1 << 40
    (tmp_path / "x.tar.gz").write_bytes(gzip.compress(member.tobuf() + bytes(1024)))
    # 64 GiB in one line
    (tmp_path / "x.jsonl.gz").write_bytes(gzip.compress(b"1" * (1 << 24), 9) * 4096)
    for name in ("x.tar.gz", "x.jsonl.gz"):
        with pytest.raises(ValueError, match=rf"{name} .* offset 0 .* limit of \d+ MiB"):
            samples_in(tmp_path / name)


@pytest.mark.parametrize("suffix", ["tar", "jsonl", "parquet"])
def test_memory_does_not_follow_a_files_size(root, tmp_path, suffix):
    write(tmp_path / f"x.{suffix}", range(640), size=50_000, group=32)
    loader = AioLoader(Shards(f"{root}/x.{suffix}"), 4, collate_fn=len, max_buffer_bytes=4 << 20)
    tracemalloc.start()
    try:
        assert sum(loader) == 640
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("a/*.jsonl", [0, 1]),
        ("**/*.jsonl", [0, 1, 2, 3]),
        ("{b c,a}/[01].jsonl", [3, 0, 1]),
        (["b c/0.jsonl", "a/{1..0}.jsonl"], [3, 1, 0]),
    ],
)
def test_names_are_found_alike_on_disk_and_in_a_store(tmp_path, monkeypatch, source, expected):
    names = ["a/0", "a/1", "a/deep/0", "b c/0", "a/.hidden"]
    for n, name in enumerate(names):
        write(tmp_path / f"{name}.jsonl", [n])
    write(tmp_path / "b c/1.jsonl", [])
    monkeypatch.chdir(tmp_path)
    assert numbers_in(source) == expected
    assert numbers_in(Shards(source, store=LocalStore(tmp_path))) == expected


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        ("*.tra", {}, FileNotFoundError, r"no file matches .*\*\.tra; .* 0\.tar"),
        ("{0..2}.tar", {}, FileNotFoundError, r"no file matches .*2\.tar"),
        ("*.tar", {"store": MemoryStore()}, FileNotFoundError, "no file matches"),
        (".", {}, IsADirectoryError, r"\*\.tar"),
        ([], {}, ValueError, "empty list"),
        ({"0.tar"}, {}, TypeError, "sorted"),
        (["0.tar", "*.tar"], {}, ValueError, "2 times"),
        ("{0..9.tar", {}, ValueError, "no partner"),
        ("{0..999999999999}.tar", {}, ValueError, "limit"),
        ("*", {}, ValueError, r"cannot tell how to read .*notes\.txt"),
        ("0.tar", {"columns": ["a"]}, ValueError, "for Parquet"),
        ("0.tar", {"columns": "a"}, TypeError, "list of names"),
        ("0.tar", {"read": "tar"}, TypeError, "generator function"),
        ("0.tar", {"cache_bytes": 1}, ValueError, "also give cache="),
        ("s3://b/0.tar", {"store": MemoryStore()}, ValueError, "relative to the store"),
        ("http://127.0.0.1:1/*.tar", {}, ValueError, "cannot be listed"),
    ],
)
def test_bad_arguments_raise_at_once(tmp_path, monkeypatch, source, options, error, message):
    write(tmp_path / "0.tar", [0])
    (tmp_path / "notes.txt").touch()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        Shards(source, **options)


@pytest.mark.parametrize(
    "option",
    [{"retries": 1}, {"hedge": True}, {"rate": 5}, {"on_error": "replace"}, {"shard": (0, 2)}],
)
def test_options_that_cannot_apply_are_refused(tmp_path, option):
    with pytest.raises(ValueError, match=r"does not apply|give steps=N"):
        loader_of(Shards(write(tmp_path / "0.tar", [0])), **option)


def test_the_log_says_that_a_reader_which_raises_ends_its_file(tmp_path, caplog):
    (tmp_path / "a.txt").write_text("1\nx\n3\n")
    shards = Shards(tmp_path / "a.txt", read=lambda file: map(int, file))
    assert list(AioLoader(shards, None, on_error="drop")) == [1]
    assert f"the rest of {tmp_path / 'a.txt'} is not read" in caplog.text
