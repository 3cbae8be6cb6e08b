import json
import os
import subprocess
import sys

from tests.integration.conftest import free_port
from tests.integration.shard_files import write_many
from tests.store import FileStore
from tests.support import PROGRAM_PATIENCE, ROOT


def test_two_ranks_are_killed_and_three_train_on_exactly_what_is_left(tmp_path):
    def torchrun(ranks, source, killed_at):
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        command += [ROOT / "tests/integration/jobs/shard_ranks.py", source, str(killed_at)]
        env = {**os.environ, "PYTHONPATH": str(ROOT)}
        return subprocess.run(
            command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=PROGRAM_PATIENCE
        )

    def trained(name):
        return [samples for _, samples in json.loads((tmp_path / name).read_text())]

    name = write_many(tmp_path, "tar", [40, 90, 0, 30, 45, 35])
    with FileStore(tmp_path, latency=lambda: 0.01) as server:
        assert "SIGKILL" in torchrun(2, f"{server.url}/{name}", 6).stderr
        resumed = torchrun(3, f"{server.url}/{name}", 0)
    assert resumed.returncode == 0, resumed.stderr
    before, after = trained("checkpoint.json"), trained("end.json")
    assert list(map(len, before)) == [16, 16] and len(after) == 3 and all(after)
    assert sorted(n for rank in before + after for n in rank) == list(range(240))
