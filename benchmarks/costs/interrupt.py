"""Time from Ctrl-C to the end of the process."""

import signal
import subprocess
import sys
import time
from collections.abc import Iterator

from ..fixtures import Fixtures
from ..lines import Line

_PROGRAM = """
import os, sys, threading, torch
from aioloader import AioLoader

def forever(_):
    os.write(1, b".")
    threading.Event().wait()

def compute(index):
    if index == 99:
        os.write(1, b".")
    return torch.rand(200, 200).exp().sum()

arguments = {
    "at start-up": {"worker_init_fn": forever},
    "mid-epoch": {"transform": compute},
    "with a read stuck for ever": {"transform": forever},
}[sys.argv[1]]
with AioLoader(range(10**7), batch_size=8, **arguments) as loader:
    for batch in loader:
        pass
"""


def ctrl_c(fixtures: Fixtures) -> Iterator[Line]:
    for case in ("at start-up", "mid-epoch", "with a read stuck for ever"):
        seconds = max(_exit_time(case) for _ in range(2))
        yield Line(f"Exit after Ctrl-C {case}", f"{seconds:.2f} s")


def _exit_time(case: str) -> float:
    command = [sys.executable, "-c", _PROGRAM, case]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell may ignore it
    ) as process:
        process.stdout.read(1)
        start = time.perf_counter()
        process.send_signal(signal.SIGINT)
        process.wait()
        return time.perf_counter() - start
