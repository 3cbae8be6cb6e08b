"""Loaders in torch.distributed.checkpoint, within one process."""

import itertools
import json

import pytest
import torch
import torch.distributed.checkpoint as dcp

from aioloader import AioLoader, Mix, Shuffle
from aioloader.integrations.distributed import AllRanks
from tests.resuming import assert_resumes_at_every_step
from tests.support import AsyncStream, flat

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is (disabled|unavailable)",
    "ignore:TypedStorage is deprecated",  # torch 2.6 warns of its own code as it saves a tensor.
)

LOADERS = {
    "indices": lambda **more: AioLoader(range(12), 2, True, seed=0, **more),
    "stream": lambda **more: AioLoader(AsyncStream(12), 2, seed=0, **more),
    "mix": lambda **more: AioLoader(
        Mix([range(6), range(6, 12)]), 2, True, seed=0, transform=[Shuffle(3)], **more
    ),
}


class Application:
    """A stateful wrapper, as torch's guide to distributed checkpoints recommends."""

    def __init__(self, loader):
        self.loader = loader

    def state_dict(self):
        return {"weights": torch.ones(2), "data": self.loader.state_dict()}

    def load_state_dict(self, state):
        self.loader.load_state_dict(state["data"])


def save_in_the_background(state, checkpoint_id):
    dcp.async_save(state, checkpoint_id=checkpoint_id).result()


@pytest.mark.parametrize("wrap", [AllRanks, Application, lambda loader: loader])
@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
@pytest.mark.parametrize(
    ("step", "save"), [(0, dcp.save), (2, save_in_the_background), (9, dcp.save)]
)
def test_a_fresh_loader_goes_on_from_a_distributed_checkpoint(tmp_path, wrap, make, step, save):
    with make() as loader, make() as resumed:
        batches = itertools.chain.from_iterable([loader] * 3)
        list(itertools.islice(batches, step))
        save({"loader": wrap(loader)}, checkpoint_id=tmp_path)
        dcp.load({"loader": wrap(resumed)}, checkpoint_id=tmp_path)
        assert flat(itertools.chain.from_iterable([resumed] * (3 - step // 6))) == flat(batches)


def test_a_plain_state_from_between_epochs_still_loads(tmp_path):
    with LOADERS["indices"]() as loader, LOADERS["indices"]() as resumed:
        list(loader)
        dcp.save({"loader": loader.state_dict()}, checkpoint_id=tmp_path)
        dcp.load({"loader": resumed}, checkpoint_id=tmp_path)
        assert flat(resumed) == flat(loader)


def test_resume_through_all_ranks_at_every_step():
    class Gathering(AioLoader):
        def load_state_dict(self, state):
            AllRanks(self.other).load_state_dict(state)
            super().load_state_dict(json.loads(json.dumps(AllRanks(self.other).state_dict())))

    def make():
        loader = Gathering(Mix([range(4), range(4, 8)]), 2, True, seed=0, transform=[Shuffle(3)])
        loader.other = AioLoader(loader.dataset, 2, True, seed=0, transform=loader.transform)
        return loader

    assert_resumes_at_every_step(make, epochs=1)


@pytest.mark.parametrize("copies", [1, 2], ids=["data parallel", "tensor parallel"])
@pytest.mark.parametrize("world", [1, 2, 3])
@pytest.mark.parametrize("kind", ["indices", "mix"])
def test_each_rank_finds_its_part_of_all_processes_states(kind, world, copies):
    options, seen, states = {"even": False} if kind == "mix" else {}, [], []
    for rank in range(2):
        with LOADERS[kind](shard=(rank, 2), **options) as loader:
            seen += flat(itertools.islice(loader, 2 if kind == "mix" else 1))
            states += [loader.state_dict()] * copies
    for rank in range(world):
        with LOADERS[kind](shard=(rank, world), **options) as loader:
            AllRanks(loader).load_state_dict({"ranks": states})
            seen += flat(loader)
    assert set(seen) == set(range(12)) and len(seen) == 12 + (kind == "indices" and world == 3)


def test_only_a_loader_is_taken():
    with pytest.raises(TypeError, match="AllRanks needs an AioLoader, not a DataLoader"):
        AllRanks(torch.utils.data.DataLoader(range(2)))
