"""The work for each batch that only one thread can do at a time, on free-threaded Python.

More cores do not shorten it, so it caps the batches a second on a host of any size.
"""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from aioloader import AioLoader
from aioloader._engine.scheduler import Scheduler

from .. import publish
from ..fixtures import Fixtures
from ..isolate import in_child
from ..lines import Line
from ..workloads import WORKLOADS, Workload

ROUNDS, BATCHES, UNTIMED = 7, 48, 128
_WORKLOADS = ("windows", "numpy", "text")


class TimedLock:
    """A re-entrant lock that adds up the CPU time of its holders. The lock guards the sum."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self._depth = 0
        self._since = self.seconds = 0.0

    def acquire(self, *args: Any, **kwargs: Any) -> bool:
        if not self._inner.acquire(*args, **kwargs):
            return False
        self._depth += 1
        if self._depth == 1:
            self._since = time.thread_time()
        return True

    def release(self, *exc_info: object) -> None:
        self._depth -= 1
        if not self._depth:
            self.seconds += time.thread_time() - self._since
        self._inner.release()

    __enter__, __exit__ = acquire, release

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


def per_batch(fixtures: Fixtures) -> Iterator[Line]:
    if publish.gil_enabled():
        sys.exit("the serial row needs free-threaded Python, with the GIL off")
    for name in _WORKLOADS:
        workload = WORKLOADS[name](fixtures)
        locked, consumer = in_child(partial(_seconds, workload))
        cap = 1 / max(locked, consumer)
        yield Line(
            f"CPU time a batch under the scheduler's lock, and on the consumer's thread, {name}",
            f"{1e6 * locked:,.0f} and {1e6 * consumer:,.0f} µs; at most {cap:,.0f} batches, or "
            f"{cap * workload.batch_size:,.0f} samples, a second",
        )


def _seconds(workload: Workload) -> tuple[float, float]:
    """Timing the lock costs the consumer time too, so the two are measured in separate passes."""
    consumer = _median(workload, time.thread_time)
    locks = _time_locks()
    locked = _median(workload, lambda: sum(lock.seconds for lock in locks))
    if not any(lock.seconds for lock in locks):
        raise AssertionError("the pass never took a lock that was timed")
    return locked, consumer


def _median(workload: Workload, clock: Callable[[], float]) -> float:
    dataset, costs = workload.dataset(workload.longest_epoch), []
    with AioLoader(dataset, workload.batch_size, True, collate_fn=workload.collate) as loader:
        batches = iter(loader)
        for count in (UNTIMED, *[BATCHES] * ROUNDS):
            start = clock()
            taken = sum(1 for _ in islice(batches, count))
            costs.append((clock() - start) / taken)
    return statistics.median(costs[1:])


def _time_locks() -> list[TimedLock]:
    """From now on, every scheduler in this process has a timed lock, which joins the list."""
    locks, build = [], Scheduler.__init__

    def timed(scheduler: Scheduler, *args: Any, **kwargs: Any) -> None:
        build(scheduler, *args, **kwargs)
        scheduler.lock = TimedLock(scheduler.lock)
        locks.append(scheduler.lock)

    Scheduler.__init__ = timed
    return locks
