"""A wheel, and an install from a git URL, run the demo outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support import ROOT


def python(*arguments, **settings):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


# Without git, or outside a clone, the source archive stands in: it too leaves out ignored files.
HAS_GIT = shutil.which("git") and (ROOT / ".git").exists()


@pytest.mark.parametrize("source", ["wheel", "git" if HAS_GIT else "sdist"])
def test_an_install_runs_the_demo(source, tmp_path):
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        python("-m", "pip", "wheel", *offline, "--wheel-dir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
        with zipfile.ZipFile(requirement) as wheel:
            assert "aioloader/py.typed" in wheel.namelist()
    if source == "sdist":
        python("-m", "hatchling", "build", "--target", "sdist", "--directory", tmp_path, cwd=ROOT)
        (requirement,) = tmp_path.glob("*.tar.gz")
    python("-m", "pip", "install", *offline, "--target", tmp_path / "site", requirement)
    outside = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(tmp_path / "site")}}
    where = "import importlib.util; print(importlib.util.find_spec('aioloader').origin)"
    assert python("-c", where, **outside).startswith(str(tmp_path))
    assert "bottleneck" in python("-m", "aioloader", "demo", **outside)
