"""The report, its verdicts, the bar and the timeline."""

import asyncio
import dataclasses
import hashlib
import itertools
import json
import statistics
import time

import pytest

from aioloader import AioLoader
from aioloader._stats.report import gil_enabled, verdict
from aioloader.datasets import Shards
from tests.support import AsyncNumbers, Numbers, Stream, run_script


def slowly(value):
    time.sleep(0.02)
    return value


def finished(loader, step=lambda batch: None):
    for batch in loader:
        step(batch)
    return loader.stats()


def test_the_verdict_is_a_function_of_numbers():
    loads = {"fetch": 1.0, "transform": 3.0, "collate": 2.0}
    assert verdict(0.01, True, loads) == "consumer"
    assert verdict(0.5, True, loads) == "gil"
    assert verdict(0.5, False, loads) == "transform"


def test_the_consumer_is_the_bottleneck():
    assert finished(AioLoader(range(80), 2), slowly).bottleneck == "consumer"


@pytest.mark.parametrize(
    "dataset", [Numbers(40, slowly), AsyncNumbers(40, lambda index: asyncio.sleep(0.02, index))]
)
def test_fetch_is_the_bottleneck(dataset):
    concurrency = 2 if isinstance(dataset, AsyncNumbers) else None
    stats = finished(AioLoader(dataset, 4, num_workers=2, concurrency=concurrency, transform=abs))
    assert stats.bottleneck == "fetch"
    assert stats.fetch.count == 40 and stats.fetch.p50 >= 0.019 and stats.fetch.limit == 2


def test_transform_is_the_bottleneck():
    loader = AioLoader(AsyncNumbers(40), 4, num_workers=2, transform=slowly)
    assert finished(loader).bottleneck == "transform"


def test_collate_is_the_bottleneck():
    assert (
        finished(AioLoader(range(80), 4, num_workers=2, collate_fn=slowly)).bottleneck == "collate"
    )


def test_the_gil_is_the_bottleneck_and_the_step_runs_alone(tmp_path):
    run_script(
        """
        import contextlib, os, torch
        from aioloader import AioLoader
        from tests.support import Numbers

        with contextlib.suppress(PermissionError):
            os.nice(-10)  # the verdict needs most of a core, which other tests compete for
        inside = []

        def python(index):
            inside.append(index)
            total = sum(n * n for n in range(100_000))
            inside.remove(index)
            return total

        for dataset, transform in ((Numbers(10**6, python), None), (range(10**6), python)):
            loader, alone = AioLoader(dataset, 8, transform=transform), 0
            for step, batch in enumerate(loader):
                beside = False
                for _ in range(200):
                    torch.ones(2000).cumsum(0)
                    beside |= bool(inside)
                alone = 0 if beside else alone + 1
                assert step < 1000
                if alone >= 5 and (stats := loader.stats()).bottleneck == "gil":
                    break
            assert "executor='interpreter'" in stats.advice and stats.gil_enabled
        """,
        tmp_path,
        env={"PYTHON_GIL": "1"},
    )


def test_work_that_releases_the_gil_is_not_blamed_on_it():
    """A busy machine can mislead the verdict for a few batches, until later probes correct it."""
    block = bytes(2**22)
    loader = AioLoader(range(300), 4, transform=lambda _: hashlib.sha512(block).digest())
    assert statistics.mode(loader.stats().bottleneck for _ in loader) == "transform"


def test_the_report_fits_on_a_screen_and_is_frozen():
    def read(index):
        if index == 70:
            time.sleep(0.3)
        return 1 // (index % 9)

    loader = AioLoader(Numbers(200, read), 8, transform=abs, on_error="replace", seed=0)
    assert "0 samples" in str(loader.stats())
    stats = finished(loader)
    assert (stats.samples, stats.batches, stats.gil_enabled) == (200, 25, gil_enabled())
    lines = str(stats).splitlines()
    assert len(lines) <= 24 and max(map(len, lines[:-1])) <= 120
    for word in ("samples/s", "waited", "p99", "transform", "buffer", "retries", "hedges", "GIL"):
        assert word in str(stats)
    assert stats.slowest[0][1] >= 0.3
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.samples = 0


def test_a_slow_sample_among_cheap_ones_is_named():
    loader = AioLoader(Numbers(5000, lambda i: time.sleep(0.5) or i if i == 4321 else i), 100)
    assert finished(loader).slowest[0][0] == 4321


@pytest.mark.parametrize(
    ("dataset", "shard", "shown"),
    [(range(8), None, "4/4"), (Stream(8), (0, 2), "2/2"), (range(8), (1, 2), None)],
)
def test_the_bar_shows_on_rank_0(capsys, dataset, shard, shown):
    list(AioLoader(dataset, 2, progress=True, shard=shard))
    err = capsys.readouterr().err
    assert all(word in err for word in (shown, "samples/s", "bottleneck")) if shown else not err


def test_the_timeline(tmp_path):
    loader = AioLoader(AsyncNumbers(12, lambda i: asyncio.sleep(0.01, i)), 4, transform=abs)
    with loader.trace(tmp_path / "trace.json"):
        list(loader)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert {span["name"] for span in spans} == {"fetch", "transform", "collate", "wait"}
    assert sum(span["name"] == "fetch" for span in spans) == 12
    for track in (event["tid"] for event in events if event["ph"] == "M"):
        times = sorted((s["ts"], s["ts"] + s["dur"]) for s in spans if s["tid"] == track)
        assert all(a[1] <= b[0] + 0.01 for a, b in itertools.pairwise(times))


def test_the_report_on_shards_names_its_records_and_settings_that_shards_have(tmp_path):
    (path := tmp_path / "a-name-of-more-than-twenty-letters.jsonl").write_text("1\n2\n")

    def slowly(file):
        for line in file:
            time.sleep(0.02)
            yield int(line)

    def fails_on_two(number):
        time.sleep(0.001)
        return 1 // (number - 2)

    loader = AioLoader(Shards(path, read=slowly), transform=fails_on_two, on_error="drop")
    assert len(list(loader)) == 1
    lines = str(loader.stats()).splitlines()
    assert f"<record 0 of {path}>" in next(line for line in lines if line.startswith("slowest"))
    assert any(f"index <record 1 of {path}>: ZeroDivisionError" in line for line in lines)
    assert "num_workers" not in loader.stats().advice
    assert "get_worker_info" not in loader.stats().advice
