"""Linux's batch scheduling policy, for a native client's threads."""

import contextlib
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def new_threads_batched() -> Iterator[None]:
    """Threads that the caller starts in here inherit `SCHED_BATCH`, and pass it on to theirs.

    They keep their share of the CPU, but do not preempt another thread when they wake. A client
    that wakes a thread for each reply otherwise keeps preempting the holder of the GIL, only to
    wait for it. A policy that the user chose stays, and so does one that cannot be changed.
    """
    with contextlib.ExitStack() as undo:
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                if os.sched_getscheduler(0) == os.SCHED_OTHER:
                    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                    undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
