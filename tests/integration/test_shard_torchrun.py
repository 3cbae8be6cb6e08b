import json
import os
import subprocess
import sys
from collections import Counter

import pytest
import torch.distributed.checkpoint as dcp

from aioloader import AioLoader
from aioloader.integrations.distributed import AllRanks
from tests.integration.conftest import free_port
from tests.integration.jobs import pretraining as job
from tests.integration.shard_files import write_many
from tests.store import FileStore
from tests.support import PROGRAM_PATIENCE, ROOT, flat


def torchrun(folder, ranks, job, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command += [ROOT / f"tests/integration/jobs/{job}.py", *map(str, arguments)]
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    return subprocess.run(
        command, cwd=folder, env=env, capture_output=True, text=True, timeout=PROGRAM_PATIENCE
    )


def test_two_ranks_are_killed_and_three_train_on_exactly_what_is_left(tmp_path):
    def trained(name):
        return [samples for _, samples in json.loads((tmp_path / name).read_text())]

    name = write_many(tmp_path, "tar", [40, 90, 0, 30, 45, 35])
    with FileStore(tmp_path, latency=lambda: 0.01) as server:
        assert "SIGKILL" in torchrun(tmp_path, 2, "shard_ranks", f"{server.url}/{name}", 6).stderr
        resumed = torchrun(tmp_path, 3, "shard_ranks", f"{server.url}/{name}", 0)
    assert resumed.returncode == 0, resumed.stderr
    before, after = trained("checkpoint.json"), trained("end.json")
    assert list(map(len, before)) == [16, 16] and len(after) == 3 and all(after)
    assert sorted(n for rank in before + after for n in rank) == list(range(240))


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
def test_pretraining_goes_on_with_three_ranks_and_new_weights_and_loses_no_token(tmp_path):
    def reports(name, ranks):
        return [json.loads((tmp_path / f"{name}-{n}.json").read_text()) for n in range(ranks)]

    def share_of_code(tokens):
        return sum(token % job.VOCABULARY >= 200 for token in tokens) / len(tokens)

    write_many(tmp_path, "parquet", [30, 50, 40, 35, 45], size=14)
    write_many(tmp_path, "jsonl.gz", [110, 90, 100], first=200, size=22)
    assert "SIGKILL" in (killed := torchrun(tmp_path, 2, "pretraining", 1)).stderr, killed.stderr
    assert (resumed := torchrun(tmp_path, 3, "pretraining", 9)).returncode == 0, resumed.stderr
    first, second = reports("checkpoint", 2), reports("end", 3)
    assert {rank["weights"][0] for rank in second} == {rank["weights"][-1] for rank in first}
    assert len({rank["weights"][-1] for rank in second} - {first[0]["weights"][-1]}) == 1
    before, after = (flat(rank["tokens"] for rank in run) for run in (first, second))
    assert len(after) == 3 * (job.STEPS - job.SAVED_AT) * 64
    # The new weights hold once the documents that were read before the checkpoint have come.
    settled = flat(rank["tokens"][len(rank["tokens"]) // 2 :] for rank in second)
    assert 0.2 < share_of_code(before) < 0.3 and 0.68 < share_of_code(settled) < 0.82

    # One more rank reads on past the first round, which must then have come exactly once.
    with job.loader_of(tmp_path, 3, steps=200) as rest:
        dcp.load({"loader": AllRanks(rest)}, checkpoint_id=tmp_path / "end")
        counts = Counter(before + after + flat(b["input_ids"].flatten() for b in rest))
    whole = {"seed": 0, "shard": (0, 1), "even": False, "transform": job.tokenize}
    documents = list(AioLoader(job.mix_of(tmp_path, 1), None, True, **whole))
    assert len(documents) == 500 and set(before + after) <= set(flat(documents))
    assert [counts[tokens[0]] for tokens in documents] == list(map(len, documents))
