"""`python -m aioloader run` keeps a free-threaded Python's GIL off, unless the user has chosen."""

import os
import subprocess
import sys
import sysconfig

import pytest

from tests.support import PROGRAM_PATIENCE, ROOT

FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))

# On a free-threaded build, importing triton switches the GIL on unless it is held off.
PROGRAM = """
import importlib.util, os, subprocess, sys

if "t" in sys.abiflags and importlib.util.find_spec("triton"):
    import triton
gil = getattr(sys, "_is_gil_enabled", lambda: True)()
print(gil, getattr(sys.flags, "gil", None) == 0, os.environ.get("PYTHON_GIL"), *sys.argv[1:])
if sys.argv[1:] != ["child"]:
    subprocess.run([sys.executable, __file__, "child"], check=True)
    sys.exit(3)
"""

CASES = [([], {}, ["True False None a b", "True False None child"])]
if FREE_THREADED:
    CASES = [
        ([], {}, ["False True None a b", "False True None child"]),
        (["-E"], {}, ["False True None a b", "False True None child"]),
        ([], {"PYTHON_GIL": "1"}, ["True False 1 a b", "True False 1 child"]),
        (["-X", "gil=1"], {}, ["True False None a b"]),
    ]


@pytest.mark.parametrize(("options", "chosen", "expected"), CASES)
def test_the_gil_in_the_program_and_its_child(tmp_path, options, chosen, expected):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    env = {name: value for name, value in os.environ.items() if name != "PYTHON_GIL"}
    done = subprocess.run(
        [sys.executable, "-u", *options, "-m", "aioloader", "run", program, "a", "b"],
        cwd=ROOT,
        env=env | chosen,
        capture_output=True,
        text=True,
        timeout=PROGRAM_PATIENCE,
    )
    assert done.returncode == 3, done.stderr
    assert done.stdout.splitlines()[: len(expected)] == expected
