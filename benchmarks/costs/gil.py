"""How long an image holds the GIL, which caps the rate of one process on any number of cores."""

import random
import resource
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from aioloader import AioLoader

from ..fixtures import Fixtures
from ..isolate import in_child
from ..lines import Line
from ..workloads import WORKLOADS

_SECONDS = 1.5
_EPOCHS = {"fast-500x375": 256, "fast-1600x1200": 64, "fast-cifar": 4096}


def images(fixtures: Fixtures) -> Iterator[Line]:
    for name, length in _EPOCHS.items():
        workload = WORKLOADS[name](fixtures)
        (held, taken), (stock_held, stock_taken) = (
            in_child(partial(_microseconds, dataset, length, workload.batch_size))
            for dataset in (workload.dataset, workload.blocking)
        )
        yield Line(
            f"GIL time and whole time an image, {name}, with `fast` and with the stock steps",
            f"{held:,.0f} of {taken:,.0f} µs, and {stock_held:,.0f} of {stock_taken:,.0f} µs",
        )


def _microseconds(dataset: Callable[[int], Any], length: int, batch: int) -> tuple[float, float]:
    loader = AioLoader(dataset(length), batch, shuffle=True, num_workers=0)
    deque(loader, maxlen=0)
    done, found_held = threading.Event(), []
    probe = threading.Thread(target=_probe, args=(done, found_held))
    probe.start()
    count, start = 0, time.thread_time()
    while (seconds := time.thread_time() - start) < _SECONDS:
        deque(loader, maxlen=0)
        count += length
    done.set()
    probe.join()
    taken = 1e6 * seconds / count
    return taken * sum(found_held) / len(found_held), taken


def _probe(done: threading.Event, found_held: list[bool]) -> None:
    """A thread that wakes while another has the GIL goes to sleep a second time."""
    draw, due = random.Random(0), time.perf_counter()
    while not done.is_set():
        due += draw.uniform(0.0003, 0.001)
        if (pause := due - time.perf_counter()) < 0:  # this moment passed in the wait for the GIL
            found_held.append(found_held[-1] if found_held else False)
            continue
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        time.sleep(pause)
        found_held.append(resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - before > 1)
