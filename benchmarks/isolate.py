"""Runs each measurement in a forked child, so that none inherits another's leftovers.

The parent only imports. It must never run a torch op: OpenMP's pool does not survive a fork.
"""

import ctypes
import gc
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NoReturn, TypeVar

import psutil

T = TypeVar("T")


class ChildFailed(Exception):
    """The function raised, crashed or ran out of time."""


def in_child(function: Callable[[], T], timeout: float = 120) -> T:
    """Return `function()` from a fresh child."""
    with child(function, timeout) as call:
        return call()


@contextmanager
def child(function: Callable[[], T], timeout: float) -> Iterator[Callable[[], T]]:
    """Give a way to call `function` in one child, then kill the child and all that it started."""
    gc.freeze()  # Otherwise the child's first full collection copies the parent's whole heap.
    ours, theirs = multiprocessing.Pipe()
    pid = os.fork()
    if pid == 0:
        ours.close()
        _answer(function, theirs)
    os.setpgid(pid, pid)
    theirs.close()
    try:
        yield partial(_ask, ours, timeout)
    finally:
        _end_group(pid)
        ours.close()


def _ask(child: Connection, timeout: float) -> Any:
    try:
        child.send(None)
        if not child.poll(timeout):
            raise ChildFailed(f"no result in {timeout:.0f} s")
        succeeded, value = child.recv()
    except (EOFError, ConnectionError):
        raise ChildFailed("the process died") from None
    if not succeeded:
        raise ChildFailed(value)
    return value


def _answer(function: Callable[[], object], parent: Connection) -> NoReturn:
    try:
        os.setpgid(0, 0)
        _own_memory()
        while True:  # until killed, so that the parent can still find our workers
            parent.recv()
            try:
                parent.send((True, function()))
            except Exception as error:
                traceback.print_exc()
                parent.send((False, f"{type(error).__name__}: {error}".splitlines()[0]))
    finally:
        os._exit(1)


def _own_memory() -> None:
    """Copy the parent's heap now. A real program does not pay a page fault for each object.

    A region of over a gibibyte is an array that is only read, and stays shared.
    """
    populate_write = 23  # MADV_POPULATE_WRITE
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    for region in psutil.Process().memory_maps(grouped=False):
        if region.perms == "rw-p" and region.size / 4 < region.anonymous < 2**30:
            madvise(int(region.addr.partition("-")[0], 16), region.size, populate_write)


def _end_group(pid: int) -> None:
    descendants = psutil.Process(pid).children(recursive=True)
    os.killpg(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    deadline = time.monotonic() + 10
    for process in descendants:  # A dying worker would take a core from the next measurement.
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.005)
