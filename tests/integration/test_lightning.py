import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import boto3
import grpc
import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from aioloader import AioLoader
from tests.integration.jobs import (
    Indices,
    assert_shared_out,
    assert_trained_together,
    augment,
    forks,
    run_job,
)
from tests.integration.jobs.lightning_ranks import (
    Recorder,
    fit,
    make_trainer,
    resume_in_fabric,
    shuffled,
)
from tests.sources import CountsEpochs, Deferred, Shuffled
from tests.support import KINDS, PATIENCE, Numbers, flat

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*LeafSpec.*",
    "ignore:You defined a `validation_step` but have no `val_dataloader`",
    "ignore:Be aware that when using `ckpt_path`, callbacks",
    "ignore:GPU available but not used",
)


@pytest.fixture(autouse=True)
def keep_environment():
    with mock.patch.dict(os.environ):  # seed_everything writes to it
        yield


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_job("lightning_ranks", tmp_path_factory.mktemp("lightning"), ranks=2)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_fit_validate_and_predict_with_default_workers(kind):
    def negated():
        return AioLoader(kind(5), 2, transform=lambda i: -i)

    model, trainer = Recorder(), make_trainer()
    trainer.fit(model, AioLoader(kind(12), 4, shuffle=True), negated())
    assert_shared_out([model.result()["epochs"]], 12)
    trainer.validate(model, negated(), verbose=False)
    assert model.validated == [0, -1, -2, -3, -4] * 3
    assert flat(trainer.predict(model, negated())) == [0, -1, -2, -3, -4]


@pytest.mark.filterwarnings("ignore:.*does not have many workers", "ignore:.*has `__len__` defined")
@pytest.mark.parametrize("kind", KINDS[2:])
def test_fit_on_a_stream(kind):
    assert fit(AioLoader(kind(6), 4))["epochs"] == [list(range(6))] * 2


def test_seed_everything_repeats_a_run_at_any_worker_count():
    def run(seed, workers):
        lightning.seed_everything(seed, workers=True, verbose=False)
        loader = AioLoader(Numbers(24, augment), 4, shuffle=True, num_workers=workers)
        return fit(loader), torch.rand(()).item()

    assert run(1, None) == run(1, 2) == run(1, 5) != run(2, 2)


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before the epoch")
@pytest.mark.parametrize("step", [2, 5, 6, 8])
def test_resume_from_the_middle_of_an_epoch(tmp_path, step):
    whole = fit(shuffled(seed=5), tmp_path)
    resumed = fit(shuffled(seed=5), resume=tmp_path / f"step={step}.ckpt")
    assert flat(resumed["epochs"]) == flat(whole["epochs"])[4 * step :]
    assert resumed["weights"] == whole["weights"]


def test_resume_without_a_seed_finishes_the_same_epoch(tmp_path):
    whole = fit(shuffled(), tmp_path)
    resumed = fit(shuffled(), resume=tmp_path / "step=8.ckpt")
    assert resumed["epochs"] == [whole["epochs"][1][8:]]


def test_grpc_channel_and_boto3_client_made_before_fit(s3_endpoint):
    class Remote:
        def __init__(self, channel, s3):
            self.double, self.s3 = channel.unary_unary("/numbers/double"), s3

        def __len__(self):
            return 12

        def __getitem__(self, index):
            stored = self.s3.get_object(Bucket="lightning", Key=str(index))["Body"].read()
            return int(self.double(stored, timeout=PATIENCE)) // 2

    s3 = boto3.client("s3", endpoint_url=s3_endpoint)
    s3.create_bucket(Bucket="lightning")
    for index in range(12):
        s3.put_object(Bucket="lightning", Key=str(index), Body=b"%d" % index)
    double = grpc.unary_unary_rpc_method_handler(lambda number, _: b"%d" % (2 * int(number)))
    with ThreadPoolExecutor(2) as pool:
        server = grpc.server(
            pool, [grpc.method_handlers_generic_handler("numbers", {"double": double})]
        )
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            with grpc.insecure_channel(
                f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]
            ) as channel:
                dataset, before = Remote(channel, s3), len(forks)
                assert dataset[3] == 3
                result = fit(AioLoader(dataset, 4, shuffle=True))
                assert dataset[4] == 4
        finally:
            server.stop(None).wait()
            s3.close()
    assert_shared_out([result["epochs"]], 12)
    assert len(forks) == before


@pytest.mark.parametrize("step", [2, 8, 12])
def test_fabric_saves_and_loads_the_loader(tmp_path, step):
    fabric = lightning.Fabric(accelerator="cpu", devices=1)
    resumed, expected = resume_in_fabric(fabric, tmp_path / "state.ckpt", step)
    assert resumed == expected
    assert len(resumed) == 72 - 4 * step


def test_fabric_resumed_at_the_end_of_epoch_0_has_an_empty_pass_first(tmp_path):
    fabric = lightning.Fabric(accelerator="cpu", devices=1)
    loader = shuffled(seed=5)
    batches = iter(fabric.setup_dataloaders(loader))
    for _ in range(6):
        next(batches)
    again = shuffled(seed=5)
    again.load_state_dict(loader.state_dict())
    resumed = fabric.setup_dataloaders(again)
    assert [flat(resumed), flat(resumed)] == [[], flat(loader)]


@pytest.mark.parametrize("how", ["fabric_resumed", "fabric_all_ranks"])
def test_fabric_resumes_on_two_ranks(ranks, how):
    for rank in ranks:
        resumed, expected = rank[how]
        assert resumed == expected
        assert len(resumed) == 20


def test_fabric_keeps_the_transform():
    fabric = lightning.Fabric(accelerator="cpu", devices=1)
    loader = fabric.setup_dataloaders(AioLoader(Indices(3), 2, transform=lambda i: -i))
    assert flat(loader) == [0, -1, -2]


@pytest.mark.parametrize("how", ["default", "seed", "shard", "fabric", "fabric-seed"])
def test_ddp_has_disjoint_data_and_a_new_shuffle_each_epoch(ranks, how):
    results = [rank["trained"][how] for rank in ranks]
    assert_trained_together(results, 24)
    assert len({value % 1 for each in results for value in flat(each["epochs"])}) == 48
    assert [rank["forks"] for rank in ranks] == [0, 0]


@pytest.mark.parametrize("how", ["default", "seed"])
def test_ddp_resumes_from_the_middle_of_an_epoch(ranks, how):
    for rank in ranks:
        whole, resumed = rank["trained"][how], rank["resumed"][how]
        assert resumed["epochs"] == [whole["epochs"][1][4:]]
        assert resumed["weights"] == whole["weights"]


@pytest.mark.parametrize("how", ["window", "mix"])
def test_ddp_resumes_where_each_rank_has_a_state_of_its_own(ranks, how):
    for rank in ranks:
        whole, resumed = rank["own_states"][how]
        assert resumed["epochs"] == [whole["epochs"][1][4:]] and len(resumed["epochs"][0]) == 8
        assert resumed["weights"] == whole["weights"]


def test_ddp_validates_and_predicts_each_sample_once(ranks):
    assert [rank["validated"] for rank in ranks] == [[0, -2, -4, -6], [-1, -3, -5, -7]]
    assert [rank["predicted"] for rank in ranks] == [[0, -2, -4, -6], [-1, -3, -5]]


def test_ddp_splits_a_stream_with_shard(ranks):
    assert [rank["stream"] for rank in ranks] == [[[0, 2, 4, 6]] * 2, [[1, 3, 5, 7]] * 2]


@pytest.mark.filterwarnings("ignore:You're resuming from", "ignore:.*does not have many workers")
@pytest.mark.parametrize("step", range(1, 8))
@pytest.mark.parametrize("dataset", [Shuffled, Deferred])
def test_resuming_a_stream_with_no_length_skips_no_batch(tmp_path, dataset, step):
    whole = fit(AioLoader(dataset(), 3, seed=0), tmp_path)
    resumed = fit(AioLoader(dataset(), 3, seed=0), resume=tmp_path / f"step={step}.ckpt")
    assert flat(resumed["epochs"]) == flat(whole["epochs"])[3 * step - step // 4 :]
    assert resumed["weights"] == whole["weights"]


@pytest.mark.filterwarnings("ignore:.*does not have many workers")
def test_a_state_that_lightning_leaves_out_is_warned_of_and_the_remedy_is_exact(tmp_path):
    def loader():
        return AioLoader(CountsEpochs(), 3, num_workers=0, seed=0)

    model, trainer, path = Recorder(), make_trainer(), tmp_path / "epoch=0.ckpt"
    trainer.callbacks.append(ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1))
    trainer.fit(model, loader())
    with pytest.warns(RuntimeWarning, match="Lightning does not restore a loader"):
        fit(loader(), resume=path)
    resumed, loop = loader(), torch.load(path, weights_only=False)["loops"]["fit_loop"]
    resumed.load_state_dict(loop["state_dict"]["combined_loader"][0])
    assert fit(resumed, resume=path)["epochs"] == model.result()["epochs"][1:]
