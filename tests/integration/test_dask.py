import asyncio
import multiprocessing
import os

import pytest
import torch
from dask_pytorch_ddp import dispatch
from distributed import Client, LocalCluster, get_client, get_worker

import aioloader
from aioloader import AioLoader
from tests.integration import jobs
from tests.isolation.tools import forks
from tests.support import ROOT, AsyncNumbers, Numbers, flat


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            protocol="tcp",
            processes=True,
            scheduler_port=0,
            dashboard_address="127.0.0.1:0",
            memory_limit=None,
            local_directory=str(tmp_path_factory.mktemp("dask")),
            env={"PYTHONPATH": str(ROOT)},
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def test_dataloader_fails_in_a_daemonic_worker(client):
    assert client.submit(lambda: multiprocessing.current_process().daemon).result()
    assert "daemonic processes" in client.submit(jobs.read_with_dataloader).result()


@pytest.mark.parametrize("task", [jobs.read_epoch, jobs.read_epoch_async])
def test_task_reads_what_a_local_loader_reads(client, task):
    assert client.submit(task).result() == jobs.read_epoch()


@forks
def test_a_third_party_dataloader_works_in_patched_workers(client):
    client.run(aioloader.patch)
    try:
        assert client.submit(jobs.read_third_party).result() == jobs.read_third_party()
    finally:
        client.run(lambda: aioloader._patch.switch._active[0].undo())


@pytest.mark.parametrize("how", ["thread", "task", "to_thread"])
def test_a_dataset_reaches_the_worker_and_its_client(client, how):
    def ask(index):
        return get_worker().address, get_client().scheduler.address

    def read():
        dataset = {
            "thread": Numbers(4, ask),
            "task": AsyncNumbers(4, ask),
            "to_thread": AsyncNumbers(4, lambda index: asyncio.to_thread(ask, index)),
        }[how]
        return ask(0), list(AioLoader(dataset, None, collate_fn=tuple))

    own, samples = client.submit(read).result()
    assert samples == [own] * 4


def test_loader_can_be_sent_to_a_worker(client):
    assert client.submit(flat, jobs.seeded_loader()).result() == jobs.read_epoch()


def test_two_workers_train_one_model(client):
    def train():
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        loader = AioLoader(jobs.Indices(24), 4, shuffle=True, shard=True)
        return jobs.train_two_epochs(model, loader)

    jobs.assert_trained_together(client.gather(dispatch.run(client, train, backend="gloo")), 24)


def test_transforms_run_on_the_cluster_with_the_same_seeds(client):
    assert flat(jobs.seeded_loader(executor=client.get_executor())) == jobs.read_epoch()
    loader = AioLoader(range(8), 4, transform=lambda _: os.getpid(), executor=client.get_executor())
    assert set(flat(loader)) <= set(client.run(os.getpid).values())


def test_failure_on_the_cluster_comes_back_as_itself(client):
    loader = AioLoader(range(4), transform=lambda i: 1 // (2 - i), executor=client.get_executor())
    batches = iter(loader)
    assert flat([next(batches), next(batches)]) == [0, 1]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert flat(batches) == [-1]
