"""ObjectFolder against the obstore client that it is built on."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from .. import contenders, measure
from ..datasets import Virtual
from ..fixtures import Fixtures
from ..store import HOST
from ..workloads import Workload
from . import Line, compare

SECONDS, ROUNDS = 3, 41
CONCURRENCIES = (128, 192, 256, 384, 512, 768, 1024)


class BareObjects(Virtual):
    def __init__(self, store: Any, keys: list[str]) -> None:
        super().__init__(len(keys))
        self.store = store
        self.keys = keys

    async def __getitem__(self, index: int) -> tuple[bytes, int]:
        response = await self.store.get_async(self.keys[index])
        return bytes(await response.bytes_async()), index


def object_folder(fixtures: Fixtures) -> Iterator[Line]:
    from obstore.store import HTTPStore

    from aioloader.datasets import ObjectFolder

    url = f"http://{HOST}:{fixtures.port}/"

    def build(dataset_class: type, length: int) -> Any:
        store = HTTPStore.from_url(url, client_options={"allow_http": True})
        return dataset_class(store, keys=[f"class{i % 10}/{i}.bin" for i in range(length)])

    def bare(concurrency: int, samples: float, limit: float) -> float:
        workload = Workload("async", partial(build, BareObjects))
        return measure.rate(
            workload, partial(contenders.bare, concurrency=concurrency), samples, limit
        )

    sweep = compare([partial(bare, n, 10**5, SECONDS) for n in CONCURRENCIES], rounds=5)
    pilot, concurrency = max(zip(sweep, CONCURRENCIES, strict=True))
    run = (pilot * SECONDS, 2 * SECONDS)
    folder = Workload("async", partial(build, ObjectFolder))
    ours, theirs = compare(
        [
            partial(measure.rate, folder, contenders.aioloader, *run),
            partial(bare, concurrency, *run),
        ],
        rounds=ROUNDS,
    )
    yield Line(
        f"`ObjectFolder` against bare obstore at its best concurrency, {concurrency}; medians of "
        f"{ROUNDS} rounds",
        f"{ours:,.0f}/s and {theirs:,.0f}/s ({ours / theirs:.0%})",
        "at least 85%",
        ours >= 0.85 * theirs,
    )
