"""`python -m benchmarks.host`, small and on the CPU."""

import subprocess
import sys

from benchmarks.host.scaling import core_counts
from tests.support import PROGRAM_PATIENCE, ROOT


def test_it_gives_rates_and_step_times():
    small = "--only cifar --cores 1 --seconds 0.01 --device cpu --batch-size 2"
    command = [sys.executable, "-m", "benchmarks.host", *small.split()]
    done = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, timeout=PROGRAM_PATIENCE
    )
    assert done.returncode == 0, done.stdout + done.stderr
    lines = [line[2:-2].split(" | ") for line in done.stdout.splitlines() if line.startswith("|")]
    rates, steps = lines[2], lines[5:]
    assert rates[:2] == ["cifar", "1"]
    assert [name.partition(" ")[0] for name, *_ in steps] == ["aioloader"] * 2 + ["DataLoader,"]
    figures = [*rates[2:4], *(time for line in steps for time in line[1:3])]
    assert all(float(figure.replace(",", "")) > 0 for figure in figures)
    assert all(line[3].endswith("%") for line in steps)


def test_a_host_of_any_size_gets_at_most_six_core_counts():
    assert [core_counts(n) for n in (1, 2, 12)] == [[1], [1, 2], [1, 2, 4, 8, 12]]
    assert core_counts(224) == [1, 16, 32, 64, 128, 224]
