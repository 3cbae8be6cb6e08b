import os
import subprocess
import sys

import pytest
from celery import Celery

from tests.integration.conftest import free_port, server
from tests.integration.jobs import read_epoch
from tests.support import PATIENCE, ROOT


@pytest.fixture
def redis_url(tmp_path):
    port = free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with server(command, port, cwd=tmp_path):
        yield f"redis://127.0.0.1:{port}"


def test_prefork_children_read_where_dataloader_cannot(redis_url):
    command = [sys.executable, "-m", "tests.integration.jobs.celery_worker"]
    env = {**os.environ, "REDIS_URL": redis_url, "C_FORCE_ROOT": "1"}
    with (
        subprocess.Popen(command, cwd=ROOT, env=env) as worker,
        Celery(broker=redis_url, backend=redis_url, set_as_current=False) as app,
    ):
        try:
            results = [app.send_task("read").get(timeout=4 * PATIENCE) for _ in range(3)]
            worker.terminate()
            assert worker.wait(PATIENCE) == 0
        finally:
            worker.kill()
    for result in results:
        assert result["parent"] == worker.pid
        assert "daemonic processes" in result["dataloader"]
        assert result["sync"] == result["async"] == result["inherited"] == read_epoch()
