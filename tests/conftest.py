import gc
import os
import sys
import sysconfig
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings, strategies

# Nothing here imports torch at the top. The process that hands out the tests does not need it, and
# the others must first see this: idle OpenMP threads spin by default, on cores that tests share.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

INTEGRATION = Path(__file__).parent / "integration"

# Several libraries reach outside the machine by default. Child processes inherit these.
os.environ.update(
    AWS_ACCESS_KEY_ID="test",
    AWS_SECRET_ACCESS_KEY="test",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    MASTER_ADDR="127.0.0.1",
    NO_ALBUMENTATIONS_UPDATE="1",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_USAGE_STATS_ENABLED="0",
)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_xdist_auto_num_workers():
    """One more than the cores, since many tests wait. Each costs an import of torch."""
    return min((os.cpu_count() or 1) + 1, 8)


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    """Tests for a newer Python are left to that Python's run. Only GPU tests are skipped."""
    import torch

    newer = [
        i for i in items if i.get_closest_marker("interpreters") and sys.version_info < (3, 14)
    ]
    config.hook.pytest_deselected(items=newer)
    items[:] = [item for item in items if item not in newer]
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))
        if item.path.is_relative_to(INTEGRATION):  # a file's tests share its clusters and servers
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


def refuse_skip(report, node):
    if report.skipped and not hasattr(report, "wasxfail") and not node.get_closest_marker("cuda"):
        report.outcome = "failed"
        report.longrepr = f"only tests marked cuda may be skipped: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return refuse_skip((yield), item)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return refuse_skip((yield), collector)


def pytest_collection_finish():
    """Many tests run the collector. Spare it the objects that the imports made."""
    # Hypothesis's first run looks for its generator's referrers, and would miss frozen ones.
    given(strategies.none())(lambda _: None)()
    gc.collect()
    gc.freeze()


@pytest.fixture
def on_threads(monkeypatch):
    """For tests of what threads do ahead of the consumer: neither a trial nor a late wake, which a
    busy machine can pass off as a held GIL, makes the work wait for it."""
    from aioloader._tuning.gil import GilWatch
    from aioloader._tuning.width import UNLIMITED
    from tests import widths

    widths.follow(monkeypatch, UNLIMITED)
    monkeypatch.setattr(GilWatch, "probe", lambda *_: None)


@pytest.fixture(autouse=True)
def leaves_nothing_behind():
    from tests.support import wait_for_threads_to_end

    yield
    wait_for_threads_to_end()
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        assert not sys._is_gil_enabled()
