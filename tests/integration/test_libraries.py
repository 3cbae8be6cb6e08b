"""Datasets written for worker processes, on the real libraries that they use."""

import gc
import io
import tarfile
import uuid

import boto3
import datasets
import h5py
import lmdb
import numpy as np
import pandas as pd
import pfio
import pytest
import tokenizers
import torch
import transformers
import webdataset
from PIL import Image

from aioloader import AioLoader, check
from tests.isolation.tools import Meeting, alone, forks, samples, stock
from tests.support import Numbers, flat, loader_threads, plain, run_script, wait_until

COUNT = 48
RECORDS = [b"%04d" % n * 50 for n in range(COUNT)]
workers = pytest.mark.parametrize("workers", [None, 4])


class Reads:
    """Opens `handle` on first use, unless it is given one. Its first two reads overlap."""

    def __init__(self, read, handle=None, opener=None):
        self.read, self.handle, self.opener, self.meet = read, handle, opener, Meeting()

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        if self.handle is None:
            self.handle = self.opener()
        self.meet()
        return self.read(self.handle, index)


def two_epochs(dataset, workers):
    loader = AioLoader(dataset, 2, num_workers=workers, collate_fn=list)
    first = flat(loader)
    assert flat(loader) == first
    wait_until(lambda: not loader_threads())
    return first


@workers
def test_h5py(tmp_path, workers):
    def read(file, index):
        return bytes(file["records"][index])

    with h5py.File(tmp_path / "h5", "w") as file:
        file.create_dataset("records", data=np.array(RECORDS), compression="gzip")
    assert two_epochs(Reads(read, opener=lambda: h5py.File(tmp_path / "h5")), workers) == RECORDS
    with h5py.File(tmp_path / "h5", "a") as file:  # refused if a worker left it open
        assert two_epochs(Reads(read, file), workers) == RECORDS
        assert read(file, 1) == RECORDS[1]


@pytest.fixture
def open_lmdb(tmp_path):
    with lmdb.open(str(tmp_path)) as environment, environment.begin(write=True) as transaction:
        for index, record in enumerate(RECORDS):
            transaction.put(b"%d" % index, record)
    yield lambda: lmdb.open(str(tmp_path), readonly=True, lock=False)
    with lmdb.open(str(tmp_path)) as environment:  # refused if a worker left it open
        assert isinstance(environment, lmdb.Environment)


def from_environment(environment, index):
    with environment.begin() as transaction:
        return transaction.get(b"%d" % index)


@workers
def test_lmdb_opened_before_iteration(open_lmdb, workers):
    with open_lmdb() as environment:
        assert two_epochs(Reads(from_environment, environment), workers) == RECORDS
        assert from_environment(environment, 1) == RECORDS[1]


@workers
def test_lmdb_opened_on_first_use(open_lmdb, workers):
    assert two_epochs(Reads(from_environment, opener=open_lmdb), workers) == RECORDS


@workers
def test_lmdb_with_only_a_transaction_kept(open_lmdb, workers):
    dataset = Reads(lambda txn, index: txn.get(b"%d" % index), opener=lambda: open_lmdb().begin())
    assert two_epochs(dataset, workers) == RECORDS


@workers
def test_lmdb_opened_for_each_sample(open_lmdb, workers):
    meet = Meeting()

    def read(index):
        with open_lmdb() as environment, environment.begin() as transaction:
            meet()
            return transaction.get(b"%d" % index)

    assert two_epochs(Numbers(COUNT, read), workers) == RECORDS


def test_lmdb_shared_by_two_loaders_and_the_trainer(open_lmdb):
    loaders = [AioLoader(Reads(from_environment, opener=open_lmdb), None) for _ in range(2)]
    for index, pair in enumerate(zip(*loaders, strict=True)):
        with open_lmdb() as environment:
            assert pair == (from_environment(environment, index),) * 2
    wait_until(lambda: not loader_threads())


def test_lmdb_imported_inside_the_dataset(open_lmdb, tmp_path):
    run_script(
        """
        from aioloader import AioLoader
        from tests.isolation.tools import Meeting

        class Late:
            environment, meet = None, Meeting()

            def __len__(self):
                return 8

            def __getitem__(self, index):
                import lmdb

                self.environment = self.environment or lmdb.open(".", readonly=True, lock=False)
                self.meet()
                return int(self.environment.begin().get(b"%d" % index)[:4])

        assert list(AioLoader(Late(), None, num_workers=4)) == list(range(8))
        """,
        tmp_path,
    )


WORDS = [f"w{n}" for n in range(40)]
TEXT = " ".join(WORDS * 20)


@pytest.fixture
def tokenizer():
    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[UNK]", *WORDS])}
    native = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    native.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=native, pad_token="[PAD]")


def encode(tokenizer, index):
    return tokenizer(TEXT, truncation=True, max_length=index + 1)["input_ids"]


class Pads:
    def __init__(self, tokenizer):
        self.tokenizer, self.meet = tokenizer, Meeting()

    def __call__(self, batch):
        self.meet()
        return encode(self.tokenizer, batch[0])


@workers
def test_a_fast_tokenizer_with_changing_truncation(tokenizer, workers):
    expected = [encode(tokenizer, index) for index in range(COUNT)]
    assert two_epochs(Reads(encode, tokenizer), workers) == expected
    for collate in (Pads(tokenizer), lambda batch: encode(tokenizer, batch[0])):
        assert list(AioLoader(Numbers(COUNT), num_workers=workers, collate_fn=collate)) == expected


def test_each_worker_has_its_own_tokenizer_settings(tokenizer):
    meet = Meeting()

    def read(tokenizer, index):
        tokenizer.backend_tokenizer.enable_truncation(index + 1)
        meet()
        return len(tokenizer.backend_tokenizer.encode(TEXT))

    assert samples(Reads(read, tokenizer), num_workers=4) == list(range(1, COUNT + 1))
    assert tokenizer.backend_tokenizer.truncation is None


@workers
def test_a_transformers_collator(tokenizer, workers):
    rows = [{"input_ids": encode(tokenizer, index)} for index in range(COUNT)]
    collate = transformers.DataCollatorWithPadding(tokenizer)
    got = list(AioLoader(rows, 4, num_workers=workers, collate_fn=collate))
    assert plain(got) == stock(rows, batch_size=4, collate_fn=collate)


@pytest.fixture(scope="module")
def bucket(s3_endpoint):
    client, name = boto3.client("s3", endpoint_url=s3_endpoint), uuid.uuid4().hex
    client.create_bucket(Bucket=name)
    for index, record in enumerate(RECORDS):
        client.put_object(Bucket=name, Key=str(index), Body=record)
    yield client, name
    client.close()


@workers
def test_boto3(bucket, workers):
    client, name = bucket

    def read(held, index):
        return id(held), held.get_object(Bucket=name, Key=str(index))["Body"].read()

    assert samples(Reads(read, client), num_workers=workers) == [(id(client), r) for r in RECORDS]


@workers
def test_pfio(bucket, s3_endpoint, workers):
    def read(filesystem, index):
        with filesystem.open(str(index), "rb") as file:
            return file.read()

    with pfio.v2.S3(bucket[1], endpoint=s3_endpoint) as filesystem:
        assert samples(Reads(read, filesystem), num_workers=workers) == RECORDS
        assert read(filesystem, 1) == RECORDS[1]


@workers
def test_pandas(workers):
    frame = pd.DataFrame(
        {"record": RECORDS, "n": range(COUNT)}, index=[f"r{n}" for n in range(COUNT)]
    )

    def read(held, index):
        return held.iloc[index]["record"], held.loc[f"r{index}", "n"]

    expected = [(record, n) for n, record in enumerate(RECORDS)]
    assert two_epochs(Reads(read, frame), workers) == expected


def test_a_multi_page_image_is_read_serially(tmp_path):
    pages = [Image.new("L", (2, 2), n) for n in range(COUNT)]
    pages[0].save(tmp_path / "pages.tiff", save_all=True, append_images=pages[1:])
    with Image.open(tmp_path / "pages.tiff") as image:
        dataset = Reads(lambda held, index: held.seek(index) or held.getpixel((0, 0)), image)
        dataset.meet = alone
        with pytest.warns(RuntimeWarning, match=r"dataset\.handle is an open"):
            assert samples(dataset, num_workers=4) == list(range(COUNT))


@pytest.fixture
def table(tmp_path):
    rows = {"n": list(range(COUNT)), "x": [[n, n / 2] for n in range(COUNT)]}
    datasets.Dataset.from_dict(rows).save_to_disk(tmp_path / "table")
    return datasets.load_from_disk(tmp_path / "table")


@workers
def test_a_hugging_face_dataset(table, workers):
    for dataset in (
        table.with_format("torch"),
        table.shuffle(seed=0, keep_in_memory=True).with_format("numpy"),
        table.with_transform(lambda rows: {"n": [2 * n for n in rows["n"]]}),
    ):
        loader = AioLoader(dataset, 5, num_workers=workers)
        assert plain(list(loader)) == stock(dataset, batch_size=5)
    assert check(loader)


def double(row):
    return {"double": 2 * row["n"]}


async def double_later(row):
    return double(row)


STREAMS = {
    "plain": lambda stream: stream,
    "shuffled": lambda stream: stream.shuffle(seed=1, buffer_size=8).map(double),
    "async map": lambda stream: stream.map(double_later).with_format("torch"),
}


@forks
@pytest.mark.filterwarnings(  # an async map makes an event loop and never closes it
    "ignore:unclosed event loop:ResourceWarning", "ignore:unclosed <socket.socket:ResourceWarning"
)
@pytest.mark.parametrize("change", STREAMS.values(), ids=STREAMS)
def test_a_hugging_face_stream(table, change):
    stream = change(table.to_iterable_dataset(num_shards=12))
    loader = AioLoader(stream, 5, num_workers=3)
    for epoch in range(2):
        loader.set_epoch(epoch)
        assert plain(list(loader)) == stock(stream, batch_size=5, num_workers=3)
    assert sorted(int(row["n"]) for row in samples(stream)) == list(range(COUNT))
    wait_until(lambda: not loader_threads())
    del stream, loader
    gc.collect()


def test_a_hugging_face_stream_leaves_fsspecs_loop_alone(table):
    from fsspec import asyn

    loop = asyn.get_loop()
    assert len(samples(table.to_iterable_dataset(num_shards=2), num_workers=2)) == COUNT
    assert asyn.get_loop() is loop


@forks
@pytest.mark.filterwarnings(  # webdataset never closes its shards
    r"ignore:unclosed file .*\.tar:ResourceWarning",
)
def test_webdataset(tmp_path):
    for shard in range(6):
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as archive:
            for index in range(shard, COUNT, 6):
                member = tarfile.TarInfo(f"{index}.cls")
                member.size = 4
                archive.addfile(member, io.BytesIO(RECORDS[index][:4]))
    shards = webdataset.WebDataset(f"{tmp_path}/{{0..5}}.tar", shardshuffle=False)
    stream = shards.shuffle(8, seed=3).decode().to_tuple("cls").map(lambda s: (*s, torch.rand(1)))
    torch.manual_seed(0)
    expected = stock(stream, batch_size=5, num_workers=3)
    torch.manual_seed(0)
    assert plain(list(AioLoader(stream, 5, num_workers=3))) == expected
    assert sorted(label for label, _ in samples(stream)) == list(range(COUNT))
    wait_until(lambda: not loader_threads())
    gc.collect()


TOKENIZER = None


@pytest.mark.parametrize("slow", [False, True])
def test_a_tokenizer_in_a_global_with_two_length_limits(tokenizer, monkeypatch, slow):
    if slow:  # Only two of a slow function's calls are observed at first.
        monkeypatch.setattr("aioloader._workers.observer._SLOW", 0.0)

    def read(index):
        return encode(TOKENIZER, index), encode(TOKENIZER, 0)

    monkeypatch.setitem(globals(), "TOKENIZER", tokenizer)
    expected = [read(index) for index in range(COUNT)]
    with pytest.warns(RuntimeWarning, match="TOKENIZER.* is given other settings by each call"):
        assert samples(Numbers(COUNT, read), num_workers=4) == expected
