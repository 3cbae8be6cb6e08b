import os
import subprocess
import sys

from tests.integration.jobs import read_epoch, read_third_party
from tests.integration.jobs.celery_worker import make_app
from tests.isolation.tools import forks
from tests.support import PATIENCE, PROGRAM_PATIENCE, ROOT


def ask_worker(folder, task, *launcher):
    """Return the worker's process id, and the results of three such tasks."""
    command = [sys.executable, *launcher, "-m", "tests.integration.jobs.celery_worker", folder]
    with make_app(folder) as app:
        # Sent first, because a running worker could take a message's file before it is written.
        sent = [app.send_task(task) for _ in range(3)]
        with subprocess.Popen(command, cwd=ROOT, env={**os.environ, "C_FORCE_ROOT": "1"}) as worker:
            try:
                results = [each.get(timeout=PROGRAM_PATIENCE, interval=0.05) for each in sent]
                worker.terminate()
                assert worker.wait(PATIENCE) == 0
            finally:
                worker.kill()
    return worker.pid, results


@forks
def test_a_third_party_dataloader_works_in_a_worker_under_run(tmp_path):
    _, results = ask_worker(tmp_path, "third party", "-m", "aioloader", "run")
    assert results == [read_third_party()] * 3


def test_prefork_children_read_where_dataloader_cannot(tmp_path):
    pid, results = ask_worker(tmp_path, "read")
    for result in results:
        assert result["parent"] == pid
        assert "daemonic processes" in result["dataloader"]
        assert result["sync"] == result["async"] == result["inherited"] == read_epoch()
