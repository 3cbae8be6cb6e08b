"""`python -m aioloader run`, with plain `python` as the oracle."""

import json
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from aioloader.__main__ import main
from tests.integration.conftest import free_port
from tests.support import PROGRAM_PATIENCE, ROOT

PROGRAMS = Path(__file__).with_name("programs")
RUN = ["-m", "aioloader", "run"]


def python(folder, *arguments, forks=True):
    path = [ROOT] if forks else [ROOT, PROGRAMS / "no_fork"]
    env = {"PYTHONPATH": os.pathsep.join(map(str, path)), "MASTER_PORT": str(free_port())}
    folder.mkdir(exist_ok=True)
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env={**os.environ, "OMP_NUM_THREADS": "1", **env},
        capture_output=True,
        text=True,
        timeout=PROGRAM_PATIENCE,
    )


@pytest.mark.parametrize(
    ("name", "ranks"), [("lightning", 2), ("accelerate", 1), ("transformers", 1)]
)
def test_an_unmodified_script_trains_to_the_same_weights_without_a_fork(tmp_path, name, ranks):
    def results(launcher):
        folder = tmp_path / ("patched" if launcher else "stock")
        done = python(folder, *launcher, PROGRAMS / f"with_{name}.py", forks=not launcher)
        assert done.returncode == 0 and "aioloader:" not in done.stderr, done.stderr
        return [json.loads((folder / f"result-{n}.json").read_text()) for n in range(ranks)]

    with ThreadPoolExecutor() as pool:
        expected, got = pool.map(results, ([], RUN))
    assert all(seen for seen, _, _ in expected)
    assert got == expected


SELF_PORTRAIT = """
    import atexit, pickle, sys

    class Own:
        pass

    main = sys.modules["__main__"]
    print(sys.argv, sys.path, __name__, __file__, __package__, __spec__ and __spec__.name)
    print(vars(main) is globals(), type(__builtins__), type(__loader__), sorted(globals()))
    atexit.register(lambda: print(pickle.loads(pickle.dumps(Own)) is Own))
    sys.exit(3)
"""


@pytest.mark.parametrize("target", [["tool/__main__.py"], ["-m", "tool"], ["tool"]])
def test_the_program_sees_what_python_would_give_it(tmp_path, target):
    (tmp_path / "tool").mkdir()
    (tmp_path / "tool" / "__main__.py").write_text(textwrap.dedent(SELF_PORTRAIT))
    arguments = [*target, "--num-workers", "x", "-h", "--", "-m", "y"]
    stock, ours = python(tmp_path, *arguments), python(tmp_path, *RUN, *arguments)
    assert (ours.returncode, ours.stdout, ours.stderr) == (3, stock.stdout, "")
    assert stock.stdout.endswith("True\n")


@pytest.mark.parametrize("source", ["raise KeyboardInterrupt from KeyError()", "def ("])
def test_an_error_is_reported_as_python_reports_it(tmp_path, source):
    (tmp_path / "script.py").write_text(source + "\n")
    stock, ours = python(tmp_path, "script.py"), python(tmp_path, *RUN, "script.py")
    assert stock.returncode and (ours.returncode, ours.stderr) == (stock.returncode, stock.stderr)


def test_the_worker_count_reaches_children_and_an_error_ends_the_program(tmp_path):
    source = """
    import multiprocessing, os, subprocess, sys

    def count(_):
        from torch.utils.data import get_worker_info
        return get_worker_info().num_workers

    def read():
        from torch.utils.data import DataLoader
        print(*DataLoader(range(1), num_workers=1, collate_fn=count), flush=True)

    if __name__ == "__main__":
        read()
        child = multiprocessing.get_context("spawn").Process(target=read, daemon=True)
        child.start()
        child.join()
        subprocess.run([sys.executable, "-c", "import aioloader, script; script.read()"])
        subprocess.run([sys.executable, "-c", "import sys; print('torch' in sys.modules)"])
        subprocess.run([sys.executable, "-c", "import os; os.fork()"])
        raise KeyError("mine")
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(source))
    done = python(tmp_path, *RUN, "--num-workers", "3", "script.py", forks=False)
    assert (done.returncode, done.stdout.split()) == (1, ["3", "3", "3", "False"])
    assert "forking is switched off" in done.stderr  # the program's own sitecustomize still runs
    assert done.stderr.endswith("KeyError: 'mine'\n")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "give a script, or -m"),
        (["missing.py"], "there is no file 'missing.py'"),
        (["--num-workers", "many", __file__], "expected auto or a number"),
        (["--num-workers=-1", __file__], "expected auto or a number"),
        (["-u", __file__], "no option -u. Python's own options go before -m aioloader"),
        (["-m"], "expected one argument"),
    ],
)
def test_a_bad_command_is_refused(capsys, arguments, words):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments])
    assert words in capsys.readouterr().err
