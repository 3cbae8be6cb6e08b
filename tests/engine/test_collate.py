"""Collation equals default_collate's, and reused memory never changes a batch that is kept."""

import collections.abc
import dataclasses
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from aioloader import AioLoader
from aioloader._batching import buffers, collate
from tests.support import AsyncNumbers, Numbers, plain

Pair = collections.namedtuple("Pair", "left right")

LEAVES = [
    lambda i: i,
    lambda i: i / 2,
    lambda i: i % 2 == 0,
    lambda i: 2**70,
    lambda i: None,
    str,
    np.float32,
    np.int64,
    lambda i: np.array(i),
    lambda i: np.full(3, i, np.uint8),
    lambda i: np.full(3, i, np.float32),
    lambda i: np.full(3, i, np.uint16),
    lambda i: np.full(3, i, ">i4"),
    lambda i: np.full(4, i, np.float32),
    lambda i: np.zeros((0, 2)),
    lambda i: np.arange(i, i + 3)[::-1],
    lambda i: np.arange(i, i + 6).reshape(2, 3).T,
    lambda i: np.array(["a", "b"]),
    lambda i: torch.tensor(i),
    lambda i: torch.full((3,), i, dtype=torch.bfloat16),
    lambda i: torch.full((3,), float(i)),
    lambda i: torch.full((3,), float(i), requires_grad=True),
    lambda i: torch.full((3,), complex(i, 1)).conj(),
    lambda i: torch.arange(i, i + 6).view(2, 3).T,
    lambda i: torch.eye(2).to_sparse(),
    lambda i: torch.nn.Parameter(torch.ones(3)),
]


def containers(parts):
    def build(kind, makers):
        def make(i):
            values = [maker(i) for maker in makers]
            if kind in (dict, collections.OrderedDict):
                return kind(zip("abc", values, strict=False))
            return Pair(values[0], values[-1]) if kind is Pair else kind(values)

        return make

    kinds = st.sampled_from([list, tuple, dict, collections.OrderedDict, Pair])
    return st.builds(build, kinds, st.lists(parts, min_size=1, max_size=3))


leaves = st.sampled_from(LEAVES)
mixed = st.builds(lambda a, b: lambda i: (b if i % 4 == 2 else a)(i), leaves, leaves)


def results(step, count):
    for number in range(count):
        try:
            yield plain(step(number))
        except Exception as error:
            yield type(error), str(error)


@settings(max_examples=400)
@given(make=st.recursive(leaves | mixed, containers, max_leaves=4), large=st.booleans())
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_values_dtypes_containers_and_errors_equal_default_collates(make, large):
    with pytest.MonkeyPatch.context() as patch:
        for module in (buffers, collate) if large else ():
            patch.setattr(module, "LARGE_BYTES", 1)
        batches = iter(AioLoader(Numbers(12, make), batch_size=4, num_workers=0))
        ours = list(results(lambda _: next(batches), 3))
    theirs = results(lambda n: default_collate([make(i) for i in range(4 * n, 4 * n + 4)]), 3)
    assert ours == list(theirs)


@pytest.mark.parametrize(
    "samples",
    [
        [(1, 2), (3,)],
        [(1,), (2, 3)],
        [(1, 2), (3,), 4],
        [(1, 2), 3],
        [(1, 2), [3, 4]],
        [(1, 2), Pair(3, 4)],
        [(b"a", 1), (b"b", 2)],
        [(), ()],
    ],
    ids=str,
)
def test_tuples_of_any_length_collate_as_torchs_do(samples):
    ours = results(lambda _: next(iter(AioLoader(samples, len(samples)))), 1)
    assert list(ours) == list(results(lambda _: default_collate(samples), 1))


@pytest.mark.parametrize(
    ("kind", "sample"),
    [(int, 1), (tuple, (1,)), (collections.abc.Sequence, (1,)), (collections.abc.Mapping, {1: 1})],
)
def test_a_registered_collate_function_is_used(monkeypatch, kind, sample):
    monkeypatch.setitem(default_collate_fn_map, kind, lambda batch, **_: ["mine", *batch])
    assert list(AioLoader([sample] * 2, batch_size=2)) == [["mine", sample, sample]]


@pytest.mark.parametrize("indices", [[3, 0, 3], [-1, 2], [np.int64(1), 2], [True, True]])
def test_tensor_datasets_are_indexed_once_with_the_same_result(indices):
    dataset = TensorDataset(torch.rand(4, 2**18), torch.rand(3, 4).T, torch.arange(4).bool())
    for wrapped in (dataset, Subset(dataset, [3, 2, 1, 0])):
        (ours,) = AioLoader(wrapped, batch_sampler=[indices])
        (theirs,) = DataLoader(wrapped, batch_sampler=[indices])
        assert type(ours) is type(theirs)
        assert all(map(torch.equal, ours, theirs))


def test_a_bad_index_into_a_tensor_dataset_is_named():
    with pytest.raises(IndexError) as raised:
        list(AioLoader(TensorDataset(torch.arange(4)), batch_sampler=[[1, 9]]))
    assert raised.value.__notes__ == ["aioloader: raised in the fetch stage, at index 9"]


def test_a_tensor_dataset_subclass_keeps_its_getitem():
    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return 2 * self.tensors[0][index]

    assert next(iter(AioLoader(Doubled(torch.arange(3)), batch_size=3))).tolist() == [0, 2, 4]


KEEP = {
    "batch": lambda batch: batch,
    "view": lambda batch: batch[1, 5:9],
    "numpy": lambda batch: batch.numpy()[1][5:9],
    "detached": lambda batch: batch.detach(),
    "dlpack": lambda batch: np.from_dlpack(batch),
    "storage": lambda batch: torch.empty(0).set_(batch.untyped_storage()),
}


@pytest.mark.parametrize("keep", KEEP)
@pytest.mark.parametrize("kind", [Numbers, AsyncNumbers])
@pytest.mark.parametrize("full", [torch.full, np.full])
def test_what_the_user_keeps_never_changes(keep, kind, full):
    def read(index):
        dtype = torch.float32 if full is torch.full else np.float32
        return {"x": full((2**17,), index // 4, dtype=dtype)}

    kept = {}
    for number, batch in enumerate(AioLoader(kind(160, read), batch_size=4)):
        assert (batch["x"] == number).all()
        if number % 5 == 0:
            kept[number] = KEEP[keep](batch["x"])
    assert all((value == number).all() for number, value in kept.items())


def test_memory_is_reused_only_when_free():
    pool = buffers.Buffers(2**30)
    first = pool.empty((2**20,), torch.uint8)
    address, view = first.data_ptr(), first[5:]
    del first
    second = pool.empty((2**20,), torch.uint8)
    assert second.data_ptr() != address
    del view
    assert pool.empty((2**20,), torch.uint8).data_ptr() == address


def test_large_batches_with_dropped_samples_and_the_datasets_own_objects():
    samples = [{"x": torch.full((2**17,), float(index))} for index in range(24)]
    originals = [sample["x"] for sample in samples]
    dataset = Numbers(24, lambda index: samples[index] if index != 13 else 1 / 0)
    batches = list(AioLoader(dataset, batch_size=4, on_error="drop"))
    assert torch.cat([batch["x"][:, 0] for batch in batches]).tolist() == [
        *range(13),
        *range(14, 24),
    ]
    assert all(sample["x"] is x for sample, x in zip(samples, originals, strict=True))


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor


class Movable:
    def to(self, device):
        return str(device), threading.get_ident()


def nested(samples):
    x = torch.tensor(samples)
    return {"x": x, "rest": [Pair(x, "text"), Record(x)], "own": Movable()}


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.usefixtures("on_threads")
def test_device_moves_every_tensor_off_the_consumers_thread(device):
    for batch in AioLoader(range(8), batch_size=4, collate_fn=nested, device=device):
        pair, record = batch["rest"]
        assert {t.device.type for t in (batch["x"], pair.left, record.x)} == {device}
        assert pair.right == "text"
        assert batch["own"][0].startswith(device)
        assert batch["own"][1] != threading.get_ident()


@pytest.mark.cuda
@pytest.mark.parametrize("pin_memory", [False, True])
def test_cuda_batches_hold_the_right_values_while_the_consumer_computes(pin_memory):
    dataset = Numbers(400, lambda index: torch.full((2**18,), float(index // 4)))
    busy = torch.rand(2048, 2048, device="cuda")
    means = []
    for batch in AioLoader(dataset, batch_size=4, device="cuda", pin_memory=pin_memory):
        busy @ busy
        means.append(batch.mean())
    assert torch.stack(means).tolist() == list(range(100))
