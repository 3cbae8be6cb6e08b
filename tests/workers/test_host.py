"""The limits that tuning respects."""

import math
import os
import sys
import sysconfig
import threading
import time
import warnings
from types import SimpleNamespace

import pytest

from aioloader import AioLoader
from aioloader._tuning import host
from tests.support import run_script


@pytest.mark.parametrize(
    ("launchers", "allowed", "quota", "ranks", "expected"),
    [
        (64, 64, math.inf, 1, 64),
        (64, 64, math.inf, 8, 8),
        (64, 8, math.inf, 8, 8),
        (8, 8, math.inf, 8, 1),
        (64, 32, math.inf, 8, 8),
        (10, 10, math.inf, 4, 2),
        (64, 64, 2.5, 1, 3),
        (64, 64, 10, 4, 2),
        (64, 64, 16, 4, 4),
        (2, 2, 0.1, 8, 1),
    ],
)
def test_share_of_cores(launchers, allowed, quota, ranks, expected):
    assert host.share_of_cores(launchers, allowed, quota, ranks) == expected


@pytest.mark.parametrize(
    ("variables", "world", "gpus", "expected"),
    [
        ({}, 0, 8, 1),
        ({"LOCAL_WORLD_SIZE": "4"}, 16, 8, 4),
        ({"LOCAL_WORLD_SIZE": "0", "SLURM_STEP_TASKS_PER_NODE": "8(x2)"}, 0, 0, 8),
        ({"MASTER_ADDR": "127.0.0.1"}, 6, 0, 6),
        ({"MASTER_ADDR": "node-0"}, 16, 8, 8),
        ({"MASTER_ADDR": "node-0"}, 16, 0, 1),
    ],
)
def test_ranks_on_the_host_are_counted(monkeypatch, variables, world, gpus, expected):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(host.dist, "is_initialized", lambda: bool(world))
    monkeypatch.setattr(host.dist, "get_world_size", lambda: world)
    monkeypatch.setattr(host.torch.cuda, "device_count", lambda: gpus)
    assert host.ranks() == expected


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/pod/box", {"pod/cpu.max": "150000 100000", "pod/box/cpu.max": "max 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("3:cpu:/box", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
    ],
)
def test_cgroup_quotas(tmp_path, membership, files, expected):
    for name, text in {**files, "cgroup": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert host.cgroup_quota(str(tmp_path), str(tmp_path / "cgroup")) == expected


def test_affinity_and_ranks_on_the_host(monkeypatch):
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(before)])
    try:
        assert host.cores() == 1
    finally:
        os.sched_setaffinity(0, before)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4096")
    assert host.cores() == 1


def test_tuning_stays_within_the_descriptor_limit(tmp_path):
    run_script(
        """
        import asyncio, resource, time
        from aioloader import AioLoader
        from tests.support import AsyncNumbers, Numbers

        def blocking(index):
            with open(__file__):
                time.sleep(0.01)
            return index

        async def awaiting(index):
            with open(__file__):
                return await asyncio.sleep(0.01, index)

        resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
        for dataset in (Numbers(1000, blocking), AsyncNumbers(1000, awaiting)):
            assert len(list(AioLoader(dataset, batch_size=10))) == 100
        """,
        tmp_path,
    )


def test_a_gil_that_an_import_switched_on_is_reported_once(monkeypatch):
    monkeypatch.setitem(sysconfig.get_config_vars(), "Py_GIL_DISABLED", 1)
    monkeypatch.setattr(host, "gil_enabled", lambda: True)
    monkeypatch.setattr(host, "_warned_of_gil", False)
    monkeypatch.setattr(host, "sys", SimpleNamespace(**{**vars(sys), "flags": None}))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            list(AioLoader(range(2)))
    assert len(caught) == 1
    assert "PYTHON_GIL=0" in str(caught[0].message)


def test_the_clock_of_a_thread_that_has_ended_is_passed_over():
    clocks = [None, host.thread_clock()]
    thread = threading.Thread(target=lambda: clocks.append(host.thread_clock()))
    thread.start()
    thread.join()
    assert len(set(clocks)) == 3
    assert time.process_time() <= host.process_cpu(clocks) <= time.process_time()
