"""`Tokens` against slices of the arrays that were saved."""

import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from obstore.store import MemoryStore
from torch.utils.data import DataLoader, Subset

from aioloader import AioLoader, Mix
from aioloader.datasets import Tokens
from tests.store import FileStore
from tests.support import flat, run_script


def save(folder, counts, dtype="uint16", header=b""):
    folder.mkdir(exist_ok=True)
    dice = np.random.default_rng(0)
    arrays = [dice.integers(np.iinfo(dtype).max, size=count).astype(dtype) for count in counts]
    for number, array in enumerate(arrays):
        (folder / f"{number}.bin").write_bytes(header + array.tobytes())
    return arrays


def windows(arrays, length, overlap=0):
    return [
        array[start : start + length].tolist()
        for array in arrays
        for start in range(0, len(array) - length + 1, length - overlap)
    ]


@pytest.fixture(params=["disk", "disk, cached", "link", "link, cached", "store"])
def opened(request, tmp_path):
    """Opens `tmp_path/data/{0..last}.bin` in one of the ways."""
    options = {"cache": tmp_path / "cache"} if "cached" in request.param else {}
    with FileStore(folder := tmp_path / "data") as server:

        def opened(last, *args, **more):
            name = f"{{0..{last}}}.bin"
            if request.param != "store":
                root = server.url if "link" in request.param else folder
                return Tokens(f"{root}/{name}", *args, **options, **more)
            store = MemoryStore()
            for path in folder.iterdir():
                store.put(path.name, path.read_bytes())
            return Tokens(name, *args, store=store, **more)

        yield opened


@pytest.mark.parametrize(
    ("length", "overlap", "dtype", "header"),
    [
        (5, 0, "uint16", b""),
        (5, 1, "uint32", b"abc"),
        (4, 3, ">i2", bytes(1024)),
        (1, 0, "u1", b""),
    ],
    ids=str,
)
def test_samples_are_slices_of_the_files(opened, tmp_path, length, overlap, dtype, header):
    arrays = save(tmp_path / "data", [0, 17, 2, 5, 10, 4], dtype, header)
    tokens = opened(5, length, dtype=dtype, header=len(header), overlap=overlap)
    expected = windows(arrays, length, overlap)
    assert [sample.tolist() for sample in tokens] == expected
    assert (len(tokens), tokens[-1].tolist()) == (len(expected), expected[-1])
    assert tokens[torch.tensor(0)].dtype == torch.int64


def test_threads_and_loaders_give_the_same_samples(opened, tmp_path):
    expected = windows(save(tmp_path / "data", [150_000, 3000]), 2049, 1)
    tokens = opened(1, 2049, dtype=torch.uint16, overlap=1)
    with ThreadPoolExecutor(8) as threads:
        assert (
            flat([torch.stack([*threads.map(tokens.__getitem__, range(len(tokens)))])]) == expected
        )
    assert flat(DataLoader(tokens, 8)) == expected
    orders = [flat(AioLoader(tokens, 8, True, num_workers=n, seed=0)) for n in (None, 0, 3)]
    assert orders[0] == orders[1] == orders[2] != expected
    assert sorted(orders[0]) == sorted(expected)
    assert flat(AioLoader(Mix([tokens]), 8)) == expected


@pytest.mark.parametrize("size", [3, 70])
def test_batches_are_dataloaders_and_keep_their_own_memory(tmp_path, size):
    save(tmp_path, [300_000, 200_000], ">u2")
    tokens = Tokens(tmp_path / "*.bin", 2049, dtype=">u2", overlap=1)
    for dataset in tokens, Subset(tokens, range(-1, -200, -1)):
        batches = [batch.add_(1) for batch in AioLoader(dataset, size)]
        for got, due in zip(batches, DataLoader(dataset, size), strict=True):
            assert got.dtype == torch.int64 and got.is_contiguous() and torch.equal(got, due + 1)


def test_a_bad_index_fails_its_own_batch(tmp_path):
    expected = windows(save(tmp_path, [20]), 5)
    tokens = Tokens(tmp_path / "0.bin", 5, dtype="uint16")
    batches = iter(AioLoader(tokens, 2, sampler=[0, 9, 2, 3]))
    with pytest.raises(IndexError, match="index 9 is out of range"):
        next(batches)
    assert flat(batches) == expected[2:]


def test_a_dataloaders_forked_workers_after_the_parent_has_read(tmp_path):
    save(tmp_path / "data", [100, 100])
    script = """
        import sys, torch
        from torch.utils.data import DataLoader
        from aioloader.datasets import Tokens

        for root in "data", sys.argv[1]:
            tokens = Tokens(root + "/{0,1}.bin", 10, dtype="uint16")
            loader = DataLoader(tokens, 4, num_workers=2, multiprocessing_context="fork")
            assert torch.equal(torch.stack(list(tokens)), torch.cat(list(loader)))
    """
    with FileStore(tmp_path / "data") as server:
        quiet = {"PYTHONWARNINGS": "ignore::DeprecationWarning,ignore::UserWarning"}
        assert run_script(script, tmp_path, server.url, env=quiet) == ("", "")


def test_npy_files_give_their_own_types(tmp_path):
    arrays = [np.arange(12, dtype="uint8"), np.arange(70_000, 70_012, dtype=">u4")]
    np.save(tmp_path / "0.npy", arrays[0])
    with open(tmp_path / "1.NPY", "wb") as file:
        np.lib.format.write_array(file, arrays[1].reshape(2, 6), version=(2, 0))
    assert flat(AioLoader(Tokens(tmp_path / "*", 5), 3)) == windows(arrays, 5)
    arrays[0].tofile(tmp_path / "bare.npy")
    assert Tokens(tmp_path / "bare.npy", 5, dtype="uint8")[1].tolist() == [5, 6, 7, 8, 9]


def test_only_the_samples_are_downloaded_and_with_a_cache_only_once(tmp_path):
    save(tmp_path / "data", [300_000])
    with FileStore(tmp_path / "data") as server:
        Tokens(url := f"{server.url}/0.bin", 100, dtype="uint16").__getitems__([5, 2000])
        assert server.downloaded() == 400
        Tokens(url, 1000, dtype="uint16", cache=tmp_path / "cache").__getitems__(range(300))
        assert server.downloaded() == 600_000
        list(AioLoader(Tokens(url, 7777, dtype="uint16", cache=tmp_path / "cache"), 4))
        assert server.downloaded() == 0


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("count", [100, 50])
def test_a_file_that_changes_is_refused(tmp_path, remote, count):
    save(tmp_path / "data", [100])
    with FileStore(tmp_path / "data") as server:
        tokens = Tokens(f"{server.url if remote else server.folder}/0.bin", 10, dtype="uint16")
        (tmp_path / "new").write_bytes(bytes(2 * count))
        os.utime(tmp_path / "new", (1, 1))
        (tmp_path / "new").replace(tmp_path / "data" / "0.bin")
        with pytest.raises(RuntimeError, match=r"0\.bin changed"):
            tokens[9]


@pytest.mark.parametrize("cache", [False, True])
def test_a_pickle_reads_another_hosts_copy(tmp_path, cache):
    expected = windows(save(tmp_path / "data", [20]), 10)
    options = {"cache": tmp_path / "cache"} if cache else {}
    pickled = pickle.dumps(Tokens(tmp_path / "data" / "0.bin", 10, dtype="uint16", **options))
    shutil.copytree((tmp_path / "data").rename(tmp_path / "old"), tmp_path / "data")
    assert flat(AioLoader(pickle.loads(pickled), 2)) == expected


def test_a_subclass_makes_its_own_samples(tmp_path):
    class Shifted(Tokens):
        def __getitem__(self, index):
            return super().__getitem__(index)[1:]

    expected = [window[1:] for window in windows(save(tmp_path, [20]), 5)]
    assert flat(AioLoader(Shifted(tmp_path / "0.bin", 5, dtype="uint16"), 2)) == expected


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("0.bin", {}, "not a .npy file; say what it holds"),
        ("0.bin", {"dtype": "float16"}, "type of integer"),
        ("0.bin", {"dtype": "unit16"}, "type of integer"),
        ("0.bin", {"dtype": "uint32"}, "22 bytes.*check dtype= and header="),
        ("0.bin", {"dtype": "uint16", "header": 24}, "check dtype= and header="),
        ("0.bin", {"dtype": "uint16", "length": 12}, "longest file has 11 tokens"),
        ("0.bin", {"dtype": "uint16", "overlap": 4}, "overlap must be less than length"),
        ("0.bin", {"dtype": "uint16", "length": 0}, "length must be at least 1"),
        ("0.bin.gz", {"dtype": "uint16"}, "unpack it first"),
        ("0.parquet", {"dtype": "uint8"}, "read it with Shards"),
        ("bare.npy", {}, "has no .npy header"),
        ("sound.npy", {"dtype": "uint16"}, "holds int32, not uint16"),
        ("sound.npy", {"header": 128}, "leave header= out"),
        ("floats.npy", {}, "tokens are integers"),
        ("columns.npy", {}, "column by column"),
        ("cut.npy", {}, "is truncated"),
    ],
)
def test_what_does_not_fit_is_refused_at_once(tmp_path, name, options, message):
    save(tmp_path, [11])
    for copy in "0.bin.gz", "0.parquet", "bare.npy":
        shutil.copy(tmp_path / "0.bin", tmp_path / copy)
    np.save(tmp_path / "sound.npy", np.arange(8, dtype="int32"))
    np.save(tmp_path / "floats.npy", np.ones(8))
    np.save(tmp_path / "columns.npy", np.arange(8).reshape(2, 4).T)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "sound.npy").read_bytes()[:-4])
    with pytest.raises(ValueError, match=message):
        Tokens(tmp_path / name, **{"length": 4, **options})


def test_a_token_that_no_int64_holds_is_refused(tmp_path):
    np.array([1, 2**63 - 1, 3, 2**63], "uint64").tofile(tmp_path / "0.bin")
    tokens = Tokens(tmp_path / "0.bin", 2, dtype="uint64")
    assert tokens[0].tolist() == [1, 2**63 - 1]
    with pytest.raises(ValueError, match="does not fit an int64"):
        list(AioLoader(tokens, 2))
