"""ObjectFolder against the obstore client that it is built on."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from .. import contenders, measure
from ..datasets import Virtual
from ..fixtures import Fixtures
from ..lines import Line
from ..store import HOST
from ..workloads import Workload
from . import compare

SECONDS, ROUNDS = 1.5, 7
CONCURRENCIES = (192, 384, 768)


class BareObjects(Virtual):
    def __init__(self, store: Any, keys: list[str]) -> None:
        super().__init__(len(keys))
        self.store = store
        self.keys = keys

    async def __getitem__(self, index: int) -> tuple[bytes, int]:
        response = await self.store.get_async(self.keys[index])
        return bytes(await response.bytes_async()), index


def _batch_scheduled(job: measure.Job, concurrency: int) -> Iterator[Any]:
    """As under `chrt --batch`. ObjectFolder gives obstore's threads this policy."""
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    yield from contenders.bare(job, concurrency)


def object_folder(fixtures: Fixtures) -> Iterator[Line]:
    from obstore.store import HTTPStore

    from aioloader.datasets import ObjectFolder

    url = f"http://{HOST}:{fixtures.port}/"

    def build(dataset_class: type, length: int) -> Any:
        store = HTTPStore.from_url(url, client_options={"allow_http": True})
        return dataset_class(store, keys=[f"class{i % 10}/{i}.bin" for i in range(length)])

    def bare(client: Callable[..., Any], concurrency: int, samples: float, limit: float) -> float:
        workload = Workload("async", partial(build, BareObjects))
        return measure.rate(workload, partial(client, concurrency=concurrency), samples, limit)

    def best(client: Callable[..., Any]) -> tuple[float, int]:
        sweep = compare([partial(bare, client, n, 10**5, SECONDS) for n in CONCURRENCIES], rounds=1)
        return max(zip(sweep, CONCURRENCIES, strict=True))

    pilot, concurrency = best(contenders.bare)
    _, batch_concurrency = best(_batch_scheduled)
    run = (pilot * SECONDS, 2 * SECONDS)
    folder = Workload("async", partial(build, ObjectFolder))
    theirs, ours, batched = compare(
        [
            partial(bare, contenders.bare, concurrency, *run),
            partial(measure.rate, folder, contenders.aioloader, *run),
            partial(bare, _batch_scheduled, batch_concurrency, *run),
        ],
        rounds=ROUNDS,
    )
    yield Line(
        f"`ObjectFolder` against bare obstore at its best concurrency, {concurrency}; medians of "
        f"{ROUNDS} rounds",
        f"{ours:,.0f}/s and {theirs:,.0f}/s ({ours / theirs:.0%})",
    )
    yield Line(
        "The same, with bare obstore also under `SCHED_BATCH`, at its best concurrency, "
        f"{batch_concurrency}",
        f"{ours:,.0f}/s and {batched:,.0f}/s ({ours / batched:.0%})",
    )
