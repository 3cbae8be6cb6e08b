"""The cost of the counters behind `stats()`.

They cannot be switched off, and their cost is far below the noise between two runs. So this times
one update, and multiplies it by the updates that a run makes.
"""

import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial

from aioloader import AioLoader
from aioloader._stats.meters import Advice, Meter, Meters

from ..fixtures import Fixtures
from ..isolate import in_child
from ..lines import Line
from ..workloads import WORKLOADS, Workload

_SAMPLES = {"tiny": 2**18, "rows": 2**18, "async": 8192}


def counters(fixtures: Fixtures) -> Iterator[Line]:
    for name, samples in _SAMPLES.items():
        share = in_child(partial(_share, WORKLOADS[name](fixtures), samples))
        yield Line(f"Collecting statistics, {name}", f"{share:.2%}")


def _share(workload: Workload, samples: int) -> float:
    meters = Meters(0, 0, Advice({}), None)
    one_call = {
        "record": partial(Meter.record, Meter(), 1, 0.01, 1),
        "note_slow": partial(Meters.note_slow, meters, 0.01, 1, 1),
    }
    calls = dict.fromkeys(one_call, 0)
    for owner, name in ((Meter, "record"), (Meters, "note_slow")):
        setattr(owner, name, _counted(getattr(owner, name), calls))
    loader = AioLoader(workload.dataset(samples), batch_size=workload.batch_size, shuffle=True)
    start = time.perf_counter()
    for _ in loader:
        pass
    elapsed = time.perf_counter() - start
    spent = sum(timeit.timeit(one_call[name], number=count) for name, count in calls.items())
    return spent / elapsed


def _counted(method: Callable[..., None], calls: dict[str, int]) -> Callable[..., None]:
    def counted(*arguments: object) -> None:
        calls[method.__name__] += 1
        method(*arguments)

    return counted
