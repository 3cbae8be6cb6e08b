"""How much of the machine this process may use."""

import contextlib
import math
import os
import sys
import sysconfig
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from aioloader._errors import warn
from aioloader._stats.report import gil_enabled

if sys.platform != "win32":
    import resource

_RANKS_ON_HOST = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")

_warned_of_gil = False


def cores() -> int:
    """This rank's share of the cores, within CPU affinity and cgroup quotas."""
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    declared = (os.environ.get(name, "") for name in _RANKS_ON_HOST)
    ranks = next((int(text) for text in declared if text.isdecimal() and int(text)), 1)
    return share_of_cores(machine, allowed, cgroup_quota(), ranks)


def share_of_cores(machine: int, allowed: int, quota: float, ranks: int) -> int:
    # A launcher that pinned this rank to its own cores has already divided them.
    mine = allowed if allowed * ranks <= machine else allowed / ranks
    return max(1, math.ceil(min(mine, quota / ranks)))


def cgroup_quota(root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> float:
    """The tightest CPU quota on this process, in cores."""
    return min(_quotas(Path(root), Path(membership)), default=math.inf)


def _quotas(root: Path, membership: Path) -> Iterator[float]:
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                with contextlib.suppress(OSError, ValueError):  # no file, or "max"
                    texts = ((root / controllers / level / name).read_text() for name in names)
                    quota, period = map(int, " ".join(texts).split())
                    if quota > 0:
                        yield quota / period


def spare_descriptors() -> int:
    """How many reads may each hold a descriptor, leaving half of those free to the program."""
    if sys.platform == "win32":
        return sys.maxsize
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit == resource.RLIM_INFINITY:
        return sys.maxsize
    try:
        used = len(os.listdir("/dev/fd"))
    except OSError:
        used = limit // 2
    return max(2, (limit - used) // 2)


def thread_clock() -> int | None:
    """The CPU clock of the calling thread, where other threads can read it."""
    reader = getattr(time, "pthread_getcpuclockid", None)
    return reader(threading.get_ident()) if reader else None


def process_cpu(clocks: Iterable[int | None]) -> float:
    """CPU seconds of the process, up to date for the threads that have `clocks`.

    Linux adds a running thread's time every few milliseconds, or when its own clock is read. In
    between, a busy thread would pass for one that waits.
    """
    for clock in clocks:
        if clock is not None:
            with contextlib.suppress(OSError):  # the thread has ended
                time.clock_gettime(clock)
    return time.process_time()


def thread_sleeps() -> int:
    """How often the calling thread has given up its core, or 0 where that is not counted."""
    if sys.platform != "linux":
        return 0
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def report_gil_switched_on() -> None:
    global _warned_of_gil
    if _warned_of_gil or not gil_enabled() or not sysconfig.get_config_var("Py_GIL_DISABLED"):
        return
    if getattr(sys.flags, "gil", None) != 1:
        _warned_of_gil = True
        warn(
            "this is free-threaded Python, but an import has switched the GIL back on (triton "
            "does, which torchvision and torch.optim load), so workers cannot run Python code in "
            "parallel. Start Python with PYTHON_GIL=0 or -X gil=0 to keep it off"
        )
