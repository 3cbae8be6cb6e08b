import itertools
from unittest import mock

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState

from aioloader import AioLoader
from aioloader.integrations.accelerate import prepare
from tests.integration.jobs import Indices, Placed, assert_shared_out, augment, forks, run_job
from tests.support import KINDS, Numbers, flat

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")


@pytest.fixture
def accelerator():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    yield accelerator
    accelerator.free_memory()
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """Three, because with two any padding falls at the end of a gathered batch by luck."""
    return run_job("accelerate_ranks", tmp_path_factory.mktemp("accelerate"), ranks=3)


def test_without_the_adapter_the_transform_is_lost(accelerator):
    loader = accelerator.prepare(AioLoader(range(4), 2, num_workers=0, transform=lambda i: -i))
    assert not isinstance(loader, AioLoader)
    assert flat(loader) == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", KINDS)
def test_arguments_are_kept_and_nothing_forks(accelerator, kind):
    before = len(forks)
    original = AioLoader(kind(9), 2, transform=augment, seed=1)
    loader = prepare(accelerator, original)
    assert (len(loader), loader.seed, original.device) == (5, 1, None)
    assert [flat(loader), flat(loader)] == [flat(original), flat(original)]
    assert loader.stats().samples == 9
    assert len(forks) == before


def test_setting_an_argument_reaches_the_loader(accelerator):
    loader = prepare(accelerator, AioLoader(range(3)))
    loader.transform = lambda i: -i
    assert flat(loader) == [0, -1, -2]


async def test_async_for(accelerator):
    loader = prepare(accelerator, AioLoader(Indices(5), 2))
    ends = [(b.tolist(), accelerator.gradient_state.end_of_dataloader) async for b in loader]
    assert ends == [([0, 1], False), ([2, 3], False), ([4], True)]


def test_batches_go_to_the_accelerators_device(accelerator):
    loader = prepare(accelerator, AioLoader(range(2), 2, collate_fn=Placed))
    assert [batch.device for batch in loader] == [str(accelerator.device)]
    own = prepare(accelerator, AioLoader(range(2), 2, device="meta"))
    assert [batch.device.type for batch in own] == ["meta"]


def test_device_placement_and_attributes_are_accelerates(accelerator):
    def facts(loader):
        return loader.total_dataset_length, type(loader.get_sampler()), next(iter(loader)).device

    arguments = {"dataset": range(5), "batch_size": 2, "shuffle": True, "collate_fn": Placed}
    for placed in ([None], [False]):
        ours = prepare(accelerator, AioLoader(**arguments), device_placement=placed)
        stock = torch.utils.data.DataLoader(**arguments)
        assert facts(ours) == facts(accelerator.prepare(stock, device_placement=placed))
    with pytest.raises(ValueError, match="one entry for each of the 1 objects"):
        prepare(accelerator, AioLoader(range(2)), device_placement=[])


def test_the_remainder_follows_a_dataset_that_grows(accelerator):
    rows = list(range(5))
    loaders = prepare(accelerator, AioLoader(rows, 4), torch.utils.data.DataLoader(rows, 4))
    for expected in (1, 2):
        for loader in loaders:
            assert {accelerator.gradient_state.remainder for _ in loader} == {expected}
        rows.append(0)


def test_a_mesh_that_is_made_while_preparing_is_followed(accelerator):
    """DeepSpeed's is. The mocks are of process 3 of 4, with two to each replica."""
    mesh = mock.MagicMock(mesh_dim_names=("tp",))
    mesh["tp"].size.return_value = 2
    real = accelerator.prepare
    with (
        mock.patch.multiple(Accelerator, process_index=3, num_processes=4),
        mock.patch.object(accelerator, "_prepare_device_mesh", return_value=None) as meshes,
        mock.patch.object(accelerator, "prepare") as preparing,
    ):
        preparing.side_effect = lambda *a, **k: meshes.configure_mock(return_value=mesh) or real(*a)
        loader = prepare(accelerator, AioLoader(range(8), 2))
    assert (flat(loader), loader.total_batch_size) == ([2, 3, 6, 7], 4)


def test_accumulation_steps_at_the_end_of_an_epoch(accelerator):
    model, loader = prepare(accelerator, torch.nn.Linear(1, 1), AioLoader(Indices(5)))
    synced = []
    for _ in loader:
        with accelerator.accumulate(model):
            synced.append(accelerator.sync_gradients)
    assert synced == [False, True, False, True, True]
    next(iter(loader))
    assert not accelerator.gradient_state.in_dataloader


def test_a_failure_keeps_its_place(accelerator):
    batches = iter(prepare(accelerator, AioLoader(Numbers(4, lambda i: 1 // (2 - i)))))
    assert flat(itertools.islice(batches, 2)) == [0, 1]
    with pytest.raises(ZeroDivisionError):
        next(batches)


@pytest.mark.parametrize("tell_epoch", [False, True])
@pytest.mark.parametrize("order", ["seed", "global", "generator"])
@pytest.mark.parametrize("stop", range(1, 7))
def test_load_state_goes_on_from_any_step(accelerator, tmp_path, stop, order, tell_epoch):
    def make():
        options = {"seed": {"seed": 1}, "generator": {"generator": torch.Generator()}}
        loader = AioLoader(Indices(6), 2, True, transform=augment, **options.get(order, {}))
        return prepare(accelerator, loader)

    def batches(loader, epochs):
        for epoch in epochs:
            if tell_epoch:
                loader.set_epoch(epoch)
            yield from loader

    whole = []
    for batch in batches(make(), range(3)):
        whole.append(batch.tolist())
        if len(whole) == stop:
            accelerator.save_state(tmp_path)
    accelerator.free_memory()
    loader = make()
    accelerator.load_state(tmp_path)
    first = (stop - 1) // 3 if tell_epoch else stop // 3
    assert [batch.tolist() for batch in batches(loader, range(first, 3))] == whole[stop:]
    assert len(loader.dataset.reads) == 2 * (9 - stop)


def test_state_after_a_break_leaves_out_the_batch_held_back(accelerator):
    loader = prepare(accelerator, AioLoader(Indices(6), 2))
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    assert flat(loader) == [2, 3, 4, 5]


def test_checkpoint_without_a_position_is_reported(accelerator, tmp_path):
    accelerator.save_state(tmp_path)
    prepare(accelerator, AioLoader(range(4)))
    with pytest.warns(UserWarning, match="no position for loader 0"):
        accelerator.load_state(tmp_path)


def test_misuse_is_refused(accelerator):
    loader = prepare(accelerator, AioLoader(range(4)))
    assert prepare(accelerator, loader) is accelerator.prepare(loader) is loader
    with pytest.raises(RuntimeError, match="load_state"):
        accelerator.skip_first_batches(loader, 1)
    with pytest.raises(TypeError, match="must be the Accelerator"):
        prepare(loader, accelerator)
    with pytest.raises(ValueError, match="not the state of a prepared loader"):
        loader.load_state_dict(loader.loader.state_dict())


def test_ranks_train_one_model_without_a_fork(ranks):
    trained = [rank["trained"] for rank in ranks]
    assert_shared_out([each["epochs"] for each in trained], 24)
    assert all(each["weights"] == trained[0]["weights"] != each["before"] for each in trained)
    assert len({value % 1 for each in trained for value in each["epochs"][0]}) == 24
    assert [(rank["length"], rank["forks"]) for rank in ranks] == [(4, 0)] * 3


@pytest.mark.parametrize("how", ["seed", "shard", "sampler"])
def test_data_is_sharded_once(ranks, how):
    assert_shared_out([rank["shared"][how] for rank in ranks], 24)


def test_streams_batch_samplers_and_batch_settings(ranks):
    assert [rank["stream"] for rank in ranks] == [list(range(r, 24, 3)) for r in range(3)]
    assert [rank["batch_sampler"] for rank in ranks] == [[0, 1], [2], [3, 4, 5]]
    assert [rank["dropped"] for rank in ranks] == [[0, 1], [2, 3], [4, 5]]
    assert ranks[1]["split"] == [[2, 3], [8, 9]]
    assert "even_batches" in ranks[0]["refusals"][0]
    assert "3 processes can divide" in ranks[0]["refusals"][1]


def test_gather_for_metrics_gives_each_sample_once_in_order(ranks):
    for rank in ranks:
        assert rank["gathered"] == {str(n): list(range(n)) for n in (1, 7, 10, 12)}


@pytest.mark.parametrize("how", ["unseeded", "seeded", "stream", "sampler", "window", "mix"])
def test_every_rank_resumes_exactly(ranks, how):
    for rank in ranks:
        got, expected = rank["resumed"][how]
        assert got == expected
        assert [len(epoch) for epoch in got] == [4, 8]
