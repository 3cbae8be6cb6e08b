import pytest

from tests.integration.jobs import assert_trained_together, read_epoch, run_job


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    home = tmp_path_factory.mktemp("ray")
    # Without this file Ray asks cloud metadata addresses, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    env = {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_memory_monitor_refresh_ms": "0",
        "RAY_worker_niceness": "0",  # By default, other tests would starve Ray's workers.
    }
    return run_job("ray_cluster", home, env=env)[0]


def each_rank(cluster, name):
    return [rank[name] for rank in cluster["ranks"]]


def test_task(cluster):
    assert cluster["task"] == read_epoch()


def test_async_actor_with_two_calls_at_once(cluster):
    assert cluster["actor"] == [read_epoch()] * 2


def test_two_workers_train_one_model_without_a_fork(cluster):
    assert_trained_together(cluster["ranks"], 24)
    assert all(value % 1 for epochs in each_rank(cluster, "epochs") for value in epochs[0])
    assert each_rank(cluster, "forks") == [0, 0]
    assert each_rank(cluster, "devices") == [["cpu"], ["cpu"]]


def test_data_is_sharded_once(cluster):
    halves = [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert each_rank(cluster, "sampler") == each_rank(cluster, "twice") == halves
    assert each_rank(cluster, "whole") == [[0, -1, -2, -3]] * 2


def test_a_stream_is_split_only_on_request(cluster):
    assert each_rank(cluster, "stream") == [[0, 1, 2, 3]] * 2
    assert each_rank(cluster, "split_stream") == [[0, 2], [1, 3]]


def test_resume(cluster):
    assert each_rank(cluster, "resumed") == each_rank(cluster, "rest")
    assert [len(rest) for rest in each_rank(cluster, "rest")] == [8, 8]


def test_without_the_helper_the_transform_is_lost(cluster):
    assert each_rank(cluster, "without_helper") == [[0, 2], [1, 3]]


def test_auto_transfer_switches_the_copy_stream(cluster):
    assert each_rank(cluster, "overlap") == [[True, False]] * 2


def test_helper_refuses_a_dataloader(cluster):
    assert "expected an AioLoader" in each_rank(cluster, "refusal")[0]
