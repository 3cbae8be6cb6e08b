"""A sample counts the memory that it keeps alive, and not what its dataset holds anyway."""

import weakref
from collections import deque

import numpy as np
import pytest
import torch

from aioloader import AioLoader, Shuffle
from aioloader._util.sizes import size_of

MIB = 1 << 20


def tensor():
    return torch.empty(MIB, dtype=torch.uint8)


def array():
    return np.empty(MIB, np.uint8)


def two_crops(whole):
    return {"a": whole[:10], "b": whole[-10:]}


CUTS = {
    "tensor": (tensor, lambda whole: whole[:10]),
    "view of a view": (tensor, lambda whole: (whole.view(-1, 8)[3], 0)),
    "two crops of a tensor": (tensor, two_crops),
    "tensor as an array": (tensor, lambda whole: whole[:10].numpy()),
    "array": (array, lambda whole: whole[:10]),
    "two crops of an array": (array, two_crops),
    "array over bytes": (lambda: bytes(MIB), lambda whole: np.frombuffer(whole, np.uint8)[:10]),
    "array over some bytes": (lambda: bytes(MIB), lambda whole: np.frombuffer(whole, np.uint8, 10)),
    "memoryview": (lambda: bytes(MIB), lambda whole: memoryview(whole)[:10]),
    "memoryview of an array": (array, lambda whole: memoryview(whole)[:10]),
    "memoryview of a slice": (array, lambda whole: memoryview(whole[:10])),
    "two crops of a memoryview": (lambda: memoryview(array()), two_crops),
}


@pytest.mark.parametrize(("make", "cut"), CUTS.values(), ids=CUTS)
def test_a_slice_counts_its_whole_only_where_nothing_else_holds_that(make, cut):
    whole = make()
    sample = cut(whole)
    assert size_of(sample) < 100
    del whole
    assert MIB <= size_of(sample) < MIB + 100


def test_rows_that_a_list_holds_share_their_tensor():
    rows = list(tensor().view(1024, -1))
    assert size_of(rows[5]) == 1024


def test_a_slice_of_a_memory_map_counts_itself(tmp_path):
    array().tofile(path := tmp_path / "x")
    crop = np.memmap(path, mode="r")[:10]
    assert size_of(crop) == 10
    crop = memoryview(np.memmap(path, mode="r"))[:10]
    assert size_of(crop) == 10


@pytest.mark.parametrize("kind", [list, tuple, deque, lambda items: np.array(items, object)])
@pytest.mark.parametrize("small", [b"x", "x", None, {"a": 1}, torch.ones(1)], ids=type)
def test_a_large_item_counts_wherever_it_is_in_a_long_list(kind, small):
    for at in (1, 501, 2998):
        items = [small] * 3000
        items[at] = bytes(MIB)
        assert MIB < size_of({"items": kind(items)}) < 1.5 * MIB


def test_a_sparse_tensor_counts_its_values():
    dense = torch.eye(1000)
    assert 4000 < size_of([dense.to_sparse(), 1]) < 30_000


def shuffled(crop):
    return AioLoader(range(400), 4, transform=[crop, Shuffle(300)], max_buffer_bytes=16 * MIB)


def test_a_window_of_crops_is_refused_before_it_outgrows_the_budget():
    alive, counts = weakref.WeakValueDictionary(), []

    def crop(index):
        alive[index] = clip = array()
        counts.append(len(alive))
        return torch.from_numpy(clip)[:1000]

    with pytest.raises(ValueError, match="max_buffer_bytes"):
        list(shuffled(crop))
    assert max(counts) <= 36


@pytest.mark.parametrize("wrapped", ["once", "for each sample"])
def test_rows_of_a_datasets_own_array_fit_a_budget_that_the_array_would_not(wrapped):
    data = np.zeros((400, 100_000), np.uint8)
    whole = torch.from_numpy(data)

    def crop(index):
        return (whole if wrapped == "once" else torch.from_numpy(data))[index, :1000]

    assert len(list(shuffled(crop))) == 100
