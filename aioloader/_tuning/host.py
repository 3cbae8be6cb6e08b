"""How much of the machine this process may use."""

import contextlib
import functools
import math
import os
import re
import sys
import sysconfig
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from aioloader._stats.report import gil_enabled
from aioloader._util.errors import warn

if sys.platform != "win32":
    import resource

_RANKS_ON_HOST = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_NTASKS_PER_NODE",
    "SLURM_STEP_TASKS_PER_NODE",
)

_QUOTA_SECONDS = 10

_warned_of_gil = False


def cores() -> int:
    """This rank's share of the cores, within CPU affinity and cgroup quotas."""
    allowed, quota = _allowed(0), _recent_quota(time.monotonic() // _QUOTA_SECONDS)
    return share_of_cores(max(allowed, _allowed(os.getppid())), allowed, quota, ranks())


@functools.lru_cache(maxsize=1)
def _recent_quota(period: float) -> float:
    """Reading it takes longer than the rest of a short pass, so it is read once in a `period`."""
    return cgroup_quota()


def share_of_cores(launchers: int, allowed: int, quota: float, ranks: int) -> int:
    """The ranks divide the cores that their launcher has, whether or not it pins each to some."""
    share = min(allowed, launchers / ranks, quota / ranks)
    return max(1, math.ceil(share) if ranks == 1 else math.floor(share))


def _allowed(pid: int) -> int:
    with contextlib.suppress(AttributeError, OSError):
        return len(os.sched_getaffinity(pid))
    return os.cpu_count() or 1


def ranks() -> int:
    """How many ranks this host runs. Lightning and `mp.spawn` do not say."""
    for name in _RANKS_ON_HOST:
        if count := re.match(r"[1-9]\d*", os.environ.get(name, "")):  # Slurm writes 8(x2)
            return int(count[0])
    if not (dist.is_available() and dist.is_initialized()):
        return 1
    if os.environ.get("MASTER_ADDR") in ("localhost", "127.0.0.1", "::1"):
        return dist.get_world_size()
    return min(dist.get_world_size(), torch.cuda.device_count() or 1)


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


def sleeps(*, all_threads: bool) -> int:
    """How often this thread, or all of the process's, gave up a core. Only Linux counts that."""
    if sys.platform != "linux":
        return 0
    who = resource.RUSAGE_SELF if all_threads else resource.RUSAGE_THREAD
    return resource.getrusage(who).ru_nvcsw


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
