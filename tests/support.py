"""Helpers and datasets that many tests use."""

import asyncio
import gc
import os
import subprocess
import sys
import textwrap
import threading
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

ROOT = Path(__file__).parent.parent
PATIENCE = 30
"""Seconds after which a test gives up on something that should happen at once."""
PROGRAM_PATIENCE = 900
"""For a child program, which may compile and import whole frameworks on a busy machine."""


def loader_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("aioloader")]


def wait_for_threads_to_end():
    """A worker may still refer to a pass's cycle for a moment, so one collection can miss it."""

    def ended():
        if loader_threads():
            gc.collect()
        return not loader_threads()

    wait_until(ended, loader_threads)


def wait_until(condition, describe=lambda: "the condition never held", patience=PATIENCE):
    """For state that offers no event to wait on, such as a thread's end."""
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline, describe()
        time.sleep(0.002)


async def await_until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.002)


def start_script(source, folder, *arguments, env=None):
    script = Path(folder) / "script.py"
    script.write_text(textwrap.dedent(source))
    return subprocess.Popen(
        [sys.executable, str(script), *map(str, arguments)],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT), **(env or {})},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run_script(source, folder, *arguments, env=None, timeout=PROGRAM_PATIENCE):
    """Run `source` in a new Python, which must succeed. Return its stdout and stderr."""
    with start_script(source, folder, *arguments, env=env) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        finally:
            process.kill()
    assert process.returncode == 0, out + err
    return out, err


def plain(value):
    """Turn a batch into nested Python values that `==` compares exactly, types included."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return type(value).__name__, str(value.dtype), tuple(value.shape), value.tolist()
    if isinstance(value, Mapping):
        return type(value).__name__, [(key, plain(part)) for key, part in value.items()]
    if isinstance(value, list | tuple):
        return type(value).__name__, [plain(part) for part in value]
    return value


def flat(batches):
    """The samples of batches that are one tensor or list each."""
    return [sample for b in batches for sample in (b.tolist() if torch.is_tensor(b) else b)]


class Numbers:
    """Sample `i` is `read(i)`."""

    def __init__(self, length, read=None):
        self.length = length
        self.read = read or (lambda index: index)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.read(index)


class AsyncNumbers(Numbers):
    """`read` may be a coroutine function."""

    async def __getitem__(self, index):
        await asyncio.sleep(0)
        value = self.read(index)
        return await value if asyncio.iscoroutine(value) else value


class Batched(Numbers):
    def __getitems__(self, indices):
        return [self.read(index) for index in indices]


class AsyncBatched(Numbers):
    async def __getitems__(self, indices):
        return [self.read(index) for index in indices]


class Stream(Numbers):
    __getitem__ = torch.utils.data.Dataset.__getitem__

    def __iter__(self):
        for index in range(self.length):
            yield self.read(index)


class AsyncStream(Numbers):
    __getitem__ = torch.utils.data.Dataset.__getitem__

    async def __aiter__(self):
        for index in range(self.length):
            await asyncio.sleep(0)
            value = self.read(index)
            yield await value if asyncio.iscoroutine(value) else value


KINDS = [Numbers, AsyncNumbers, Stream, AsyncStream]
