import os
import subprocess
import sys

from tests.integration.jobs import read_epoch
from tests.integration.jobs.celery_worker import make_app
from tests.support import PATIENCE, ROOT


def test_prefork_children_read_where_dataloader_cannot(tmp_path):
    command = [sys.executable, "-m", "tests.integration.jobs.celery_worker", tmp_path]
    with make_app(tmp_path) as app:
        # Sent first, because a running worker could take a message's file before it is written.
        sent = [app.send_task("read") for _ in range(3)]
        with subprocess.Popen(command, cwd=ROOT, env={**os.environ, "C_FORCE_ROOT": "1"}) as worker:
            try:
                results = [each.get(timeout=4 * PATIENCE, interval=0.05) for each in sent]
                worker.terminate()
                assert worker.wait(PATIENCE) == 0
            finally:
                worker.kill()
    for result in results:
        assert result["parent"] == worker.pid
        assert "daemonic processes" in result["dataloader"]
        assert result["sync"] == result["async"] == result["inherited"] == read_epoch()
