import pytest

from tests.integration.jobs import read_epoch, run_job


@pytest.fixture(scope="module")
def pools(tmp_path_factory):
    return run_job("pool", tmp_path_factory.mktemp("pool"))[0]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_pool_workers_read_where_dataloader_cannot(pools, method):
    assert "daemonic processes" in pools[method]["dataloader"]
    assert pools[method]["made"] == pools[method]["sent"] == read_epoch()
    assert pools[method]["objects"] == [0, 1, 2]


def test_a_fork_in_the_middle_of_a_pass_harms_neither_side(pools):
    assert pools["inherited"] == pools["parent"] == read_epoch()


def test_object_folder_listed_before_a_fork_raises_where_it_would_hang(pools):
    assert "after the fork" in pools["listed_before_fork"]
