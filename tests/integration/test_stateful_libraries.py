"""Resumes and shards of other libraries' datasets, with torchdata's loader as the oracle."""

import io
import itertools
import random
import tarfile

import datasets
import pandas
import pytest
import torch
import webdataset
from datasets.distributed import split_dataset_by_node
from PIL import Image
from torchdata import stateful_dataloader
from torchdata.stateful_dataloader.sampler import RandomSampler, StatefulDistributedSampler

from aioloader import AioLoader
from tests.isolation.tools import forks
from tests.resuming import assert_resumes_at_every_step, stored
from tests.sources import CountsEpochs, CountsReads, N, OwnIterator, StateOnIterator
from tests.support import Stream, flat

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*set_vital.*", r"ignore:unclosed file .*\.tar:ResourceWarning"
)

ARGUMENTS = {
    "counts epochs": lambda: {"dataset": CountsEpochs()},
    "state on the iterator": lambda: {"dataset": StateOnIterator(), "collate_fn": whole},
    "own iterator": lambda: {"dataset": OwnIterator(), "collate_fn": whole},
    "map-style": lambda: {"dataset": CountsReads(N)},
    "their sampler": lambda: {
        "dataset": range(N),
        "sampler": StatefulDistributedSampler(range(N), 2, 1),
    },
}


def whole(samples):
    return [int(sample) for sample in samples]


@forks
@pytest.mark.parametrize("name", ARGUMENTS)
@pytest.mark.parametrize("workers", [0, 2])
def test_resumed_passes_equal_stateful_dataloaders(name, workers):
    def run(kind, steps, resumes=True):
        first, second = (
            kind(
                **ARGUMENTS[name](),
                batch_size=2,
                num_workers=workers,
                persistent_workers=bool(workers),
                snapshot_every_n_steps=2,
            )
            for _ in "12"
        )
        head = flat(itertools.islice(first, steps))
        second.load_state_dict(first.state_dict())
        return head, *(flat(second if resumes else first) for _ in range(2))

    theirs = stateful_dataloader.StatefulDataLoader
    for steps in (1, 2):
        assert run(AioLoader, steps) == run(theirs, steps)
    # Between epochs, their own resume can start with the wrong worker.
    assert run(AioLoader, None) == run(theirs, None, resumes=False)


def test_their_random_sampler():
    def make():
        sampler = RandomSampler(range(N), generator=torch.Generator().manual_seed(1))
        return AioLoader(range(N), 2, sampler=sampler)

    assert_resumes_at_every_step(make)


def rows(count=16, shards=4):
    return datasets.Dataset.from_dict({"n": range(count)}).to_iterable_dataset(num_shards=shards)


def numbers(samples):
    return [sample["n"] for sample in samples]


class Wrapper(torch.utils.data.IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])


@pytest.mark.parametrize(
    "stream", [rows, lambda: rows().shuffle(seed=1, buffer_size=6), lambda: Wrapper(rows())]
)
@pytest.mark.parametrize(
    "settings", [{}, {"num_workers": 0}, {"num_workers": 2, "persistent_workers": True}], ids=str
)
def test_a_hugging_face_stream_resumes_and_later_epochs_are_whole(stream, settings):
    def make():
        return AioLoader(stream(), 3, collate_fn=numbers, seed=0, **settings)

    passes = assert_resumes_at_every_step(make, epochs=3)
    assert [sum(len(batch) for _, batch in each) for each in passes] == [16] * 3


def test_a_hugging_face_streams_epoch_is_restored():
    first, second = (AioLoader(rows(), 3, collate_fn=numbers) for _ in "12")
    first.set_epoch(2)
    batches = iter(first)
    next(batches)
    second.load_state_dict(stored(first))
    assert flat(second) == flat(batches)


@pytest.mark.parametrize("wrap", [lambda stream: stream, Wrapper])
@pytest.mark.parametrize("seed", [None, 0])
def test_ranks_of_a_split_stream_draw_differently(wrap, seed):
    def make(rank):
        torch.manual_seed(0)
        stream = split_dataset_by_node(rows(), rank, 2).map(lambda _: {"own": random.random()})
        return AioLoader(
            wrap(stream),
            2,
            collate_fn=list,
            transform=lambda row: (row["n"], row["own"], random.random()),
            seed=seed,
            shard=(rank, 2),
        )

    shares = [flat(make(rank)) for rank in range(2)]
    items, own, transformed = zip(*flat(shares), strict=True)
    assert sorted(items) == list(range(16))
    assert len({*own, *transformed}) == 32
    first, second = make(0), make(1)
    next(iter(first))
    second.load_state_dict(stored(first))
    if seed is not None:
        assert flat(second) == shares[1][2:]


def test_webdataset_under_shard(tmp_path):
    with tarfile.open(tmp_path / "0.tar", "w") as archive:
        for index in range(100):
            member = tarfile.TarInfo(f"{index}.cls")
            member.size = 2
            archive.addfile(member, io.BytesIO(b"%02d" % index))

    def share(rank, **shuffle):
        stream = webdataset.WebDataset(str(tmp_path / "0.tar"), shardshuffle=False)
        stream = stream.shuffle(30, **shuffle).map(lambda sample: int(sample["cls"]))
        return flat(AioLoader(stream, 10, shard=(rank, 2)))

    assert sorted(share(0, seed=1) + share(1, seed=1)) == list(range(100))
    with pytest.raises(RuntimeError, match="gives every rank the same items"):
        share(0)


def encoded_image(n):
    file = io.BytesIO()
    Image.new("L", (4, 4), n).save(file, "PNG")
    return Image.open(file)


@pytest.mark.parametrize(
    "item",
    [lambda n: Image.new("L", (4, 4), n), encoded_image, lambda n: pandas.Series({"id": n})],
)
def test_a_replay_tells_images_and_table_rows_apart(item):
    first, same, other = (
        AioLoader(Stream(20, made), 5, collate_fn=list)
        for made in (item, item, lambda n: item(19 - n))
    )
    next(iter(first))
    for loader in (same, other):
        loader.load_state_dict(stored(first))
    assert sum(map(len, same)) == 15
    with pytest.raises(RuntimeError, match="cannot resume"):
        list(other)
