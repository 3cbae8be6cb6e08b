"""Plain, async and generator stages, and `Stage`'s settings."""

import asyncio
import functools
import itertools
import json
import pickle
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from aioloader import AioLoader, Budget, Pack, Shuffle, Stage, check
from aioloader._tuning.pacer import Pacer
from tests.sources import draw
from tests.support import KINDS, PATIENCE, AsyncStream, Batched, Numbers, Stream, flat, wait_until

ALL = pytest.mark.parametrize("kind", KINDS)


async def negate(value):
    await asyncio.sleep(0)
    return -value


def repeat(value):
    yield from [value] * (value % 3)


async def repeat_awaited(value):
    for output in repeat(value):
        yield await negate(-output)


def double(value):
    return 2 * value


def fail_at_3(value):
    if value == 3:
        raise OSError("three")
    return value


async def fail_at_3_awaited(value):
    return fail_at_3(value)


def fail_at_3_yielding(value):
    yield fail_at_3(value)


def outcomes(loader):
    batches, got = iter(loader), []
    while True:
        try:
            got.append(next(batches).tolist())
        except StopIteration:
            return got
        except OSError as error:
            got.append(error.__notes__[0])


@ALL
@pytest.mark.parametrize("workers", [None, 0, 1])
@pytest.mark.parametrize("generator", [repeat, repeat_awaited])
async def test_a_chain_gives_what_plain_python_does(kind, workers, generator):
    expected = [-2 * output for n in range(200) for output in repeat(n)]
    loader = AioLoader(kind(200), 7, num_workers=workers, transform=[generator, negate, double])
    async with loader:
        batches = [batch.tolist() async for batch in loader]
        assert batches == [expected[at : at + 7] for at in range(0, len(expected), 7)]
        assert await asyncio.to_thread(flat, loader) == expected


@ALL
def test_a_list_of_one_function_gives_the_functions_bytes(kind):
    def run(transform):
        return flat(AioLoader(kind(9), 2, seed=1, transform=transform))

    assert run([draw]) == run((Stage(draw, concurrency=2),)) == run(Stage(draw)) == run(draw)
    assert run([]) == list(range(9))


def test_every_stage_and_output_has_its_own_draws_at_any_worker_count_and_batch_size():
    def note(drawn):
        return [*drawn, random.random()]

    async def note_awaited(drawn):
        return note(drawn)

    def split(drawn):
        yield from (note([]), note(drawn))

    def run(workers, batch_size, executor=None):
        stages = [note, note, split, note_awaited, Shuffle(9), Stage(note, executor=executor)]
        settings = {"num_workers": workers, "seed": 4, "collate_fn": list, "transform": stages}
        return flat(AioLoader(Numbers(40, lambda _: note([])), batch_size, True, **settings))

    samples = run(0, 3)
    assert len(set(flat(samples))) == len(flat(samples)) == 40 * 9
    with ThreadPoolExecutor(2) as pool:
        assert run(None, 16) == run(5, 1) == run(2, 4, pool) == samples


@ALL
@pytest.mark.usefixtures("on_threads")
def test_an_async_stage_runs_many_at_once_up_to_its_concurrency(kind):
    full, flying, most = asyncio.Event(), set(), []

    async def download(value):
        flying.add(value)
        most.append(len(flying))
        if len(flying) == 12:
            full.set()
        await asyncio.wait_for(full.wait(), PATIENCE)
        await asyncio.sleep(0)
        flying.remove(value)
        return value

    assert flat(AioLoader(kind(60), 2, transform=download, concurrency=12)) == list(range(60))
    assert max(most) == 12


def test_a_plain_stage_keeps_to_its_concurrency():
    together, inside, most = threading.Barrier(3, timeout=PATIENCE), set(), []

    def work(value):
        inside.add(value)
        most.append(len(inside))
        if value < 3:
            together.wait()
        inside.remove(value)
        return value

    assert flat(AioLoader(range(90), 5, transform=[Stage(work, concurrency=3)])) == list(range(90))
    assert max(most) == 3


@pytest.mark.parametrize("form", [lambda client: client, lambda client: client.__call__])
def test_an_async_stage_that_is_a_context_manager_is_entered_on_its_loop(form):
    events = []

    class Client:
        async def __aenter__(self):
            self.loop = asyncio.get_running_loop()
            events.append("enter")

        async def __aexit__(self, *error):
            events.append("exit")

        async def __call__(self, value):
            return self.loop is asyncio.get_running_loop()

    with AioLoader(Stream(3), transform=[form(Client())]) as loader:
        assert flat(loader) == flat(loader) == [True] * 3
    assert events == ["enter", "exit"]


def test_a_partial_is_of_its_functions_kind():
    async def scale(factor, value):
        yield factor * value

    assert flat(AioLoader(range(3), transform=[functools.partial(scale, 3)])) == [0, 3, 6]


@pytest.mark.parametrize("transform", [lambda n: negate(n), [lambda n: negate(n), double]])
def test_a_plain_function_that_returns_a_coroutine_is_explained(transform):
    with pytest.raises(TypeError, match="must itself be `async def`"):
        list(AioLoader(range(1), transform=transform))


@pytest.mark.parametrize("awaits", [False, True])
@pytest.mark.parametrize("workers", [None, 0, 1])
def test_an_endless_generator_is_held_back_stays_where_it_began_and_is_closed(awaits, workers):
    made, begun, closed = Counter(), [], []

    def forever(value, where=threading.get_ident):
        home = where()
        begun.append(value)
        try:
            for number in itertools.count():
                made[value] = number
                yield number if where() == home else -1
        finally:
            closed.append(value)

    async def forever_awaited(value):
        outputs = forever(value, asyncio.current_task)
        try:
            for output in outputs:
                yield output
        finally:
            outputs.close()

    stage = forever_awaited if awaits else forever
    with AioLoader(range(10**6), 50, num_workers=workers, transform=[stage]) as loader:
        assert flat(itertools.islice(loader, 40)) == list(range(2000))
    wait_until(lambda: sorted(closed) == sorted(begun))
    assert made[0] < 20_000 and all(count <= 256 for value, count in made.items() if value)


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize("awaits", [False, True])
def test_paused_generators_count_towards_concurrency_and_never_block_the_first(kind, awaits):
    begun, most = set(), []

    def frames(video):
        begun.add(video)
        most.append(len(begun))
        yield from [video] * 600
        begun.remove(video)

    async def frames_awaited(video):
        for frame in frames(video):
            yield frame

    stage = Stage(frames_awaited if awaits else frames, concurrency=2)
    loader = AioLoader(kind(24), 100, transform=[stage], timeout=PATIENCE)
    assert flat(loader) == [video for video in range(24) for _ in range(600)]
    assert max(most) <= 2 + 1


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
@pytest.mark.parametrize("workers", [None, 0, 1])
def test_a_paused_generators_modes_are_its_own(mode, workers):
    def modes(*before):
        return *before, torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")

    def inside(_):
        with mode():
            for _ in range(600):
                yield modes()

    settings = {"num_workers": workers, "collate_fn": set}
    loader = AioLoader(range(3), 100, transform=[inside, lambda own: modes(*own)], **settings)
    for batch in itertools.islice(loader, 14):
        assert (batch, modes()) == ({(False, True)}, (True,))
    with torch.no_grad():
        loader.close()
        assert not torch.is_grad_enabled()
    assert modes() == (True,) and not torch.is_inference_mode_enabled()


@pytest.mark.parametrize("form", [lambda buffer: buffer, lambda buffer: {"x": buffer[:2]}])
def test_a_generator_that_refills_one_buffer_is_an_error(form):
    def frames(count):
        buffer = np.zeros(4)
        for number in range(3):
            buffer[:] = number * count
            yield form(buffer)

    assert len(list(AioLoader([0], num_workers=0, transform=[frames]))) == 3
    with pytest.raises(TypeError, match="Yield a copy"):
        list(AioLoader([1], num_workers=0, transform=[frames]))


@pytest.mark.parametrize("awaits", [False, True])
def test_outputs_arrive_while_their_generator_waits(awaits):
    release = threading.Event()

    def live(value):
        yield from (1, 2)
        release.wait(PATIENCE)

    async def live_awaited(value):
        for output in (1, 2):
            yield output
        await asyncio.Future()

    stage = live_awaited if awaits else live
    with AioLoader(range(1), 2, transform=[stage], timeout=PATIENCE / 2) as loader:
        assert next(iter(loader)).tolist() == [1, 2]
        release.set()


@ALL
@pytest.mark.parametrize("stage", [fail_at_3, fail_at_3_awaited])
def test_an_error_names_its_stage_and_takes_its_batch(kind, stage):
    got = outcomes(AioLoader(kind(6), 2, transform=[abs, stage, double]))
    place = "item 3 of worker 0's stream" if kind in KINDS[2:] else "index 3"
    assert got == [[0, 2], f"aioloader: raised in the {stage.__name__} stage, at {place}", [8, 10]]


@ALL
@pytest.mark.parametrize("stages", [[fail_at_3_yielding], [Shuffle(1), fail_at_3]])
def test_where_batches_are_made_later_an_error_takes_only_its_sample(kind, stages):
    before, note, *after = outcomes(AioLoader(kind(7), 2, transform=stages))
    assert (before, after) == ([0, 1], [[2, 4], [5, 6]])
    assert f"in the {stages[-1].__name__} stage, at i" in note and " 3" in note
    loader = AioLoader(kind(7), 2, transform=stages, on_error="drop")
    assert outcomes(loader) == [[0, 1], [2, 4], [5, 6]]
    assert [(f.index, f.stage) for f in loader.stats().failures] == [(3, stages[-1].__name__)]


@pytest.mark.parametrize("kind", [Numbers, Batched])
def test_replace_fetches_a_substitute_for_the_stages_before_a_window(kind):
    loader = AioLoader(kind(8), 2, transform=[fail_at_3, Shuffle(3)], on_error="replace", seed=0)
    got = flat(loader)
    assert len(got) == 8 and set(got) == {0, 1, 2, 4, 5, 6, 7}
    assert {failure.index for failure in loader.stats().failures} == {3}


@pytest.mark.parametrize("transform", [fail_at_3, [fail_at_3_yielding]])
def test_max_errors(transform):
    def make(limit):
        return AioLoader([3] * 150 + [1], transform=transform, on_error="drop", max_errors=limit)

    assert flat(make(None)) == [1]
    with pytest.raises(RuntimeError, match="more than max_errors=100"):
        list(make(100))


@ALL
@pytest.mark.parametrize("workers", [None, 0])
def test_a_stages_retries_change_no_byte_and_repeat_no_output(kind, workers):
    def stages(failures):
        left = Counter()

        def flaky(value):
            left[int(value * 1e6)] += 1
            if int(value) == 2 and left[int(value * 1e6)] <= failures:
                raise ConnectionError
            return draw(value)

        def flaky_generator(value):
            yield draw(value)
            yield flaky(value)

        return [Stage(flaky, retries=1), Stage(flaky_generator, retries=1)]

    loaders = [AioLoader(kind(4), num_workers=workers, seed=0, transform=stages(n)) for n in (0, 1)]
    assert flat(loaders[0]) == flat(loaders[1])
    assert loaders[1].stats().retries >= 2


@ALL
@pytest.mark.parametrize("workers", [None, 0])
@pytest.mark.parametrize("paced", ["fetch", "plain", "async"])
def test_every_start_is_granted_by_the_rate(monkeypatch, kind, workers, paced):
    granted, started, try_start = [], [], Pacer.try_start

    def watched(self, now):
        return try_start(self, now) and not granted.append(now)

    def start(value):
        started.append(len(granted) > len(started))
        return value

    async def start_awaited(value):
        return start(value)

    monkeypatch.setattr(Pacer, "try_start", watched)
    stage = Stage(start if paced == "plain" else start_awaited, rate=200)
    dataset, settings = kind(8, start), {"rate": 200}
    if paced != "fetch":
        dataset, settings = kind(8), {"transform": [stage]}
    with AioLoader(dataset, 4, num_workers=workers, **settings) as loader:
        assert flat(loader) == flat(loader) == list(range(8))
    assert started == [True] * 16
    assert all(now - granted[0] >= n / 200 - 0.0021 for n, now in enumerate(granted))


def test_a_pacer_makes_up_for_late_timers_but_not_for_a_pause():
    pacer = Pacer(100)
    ticks = [tick * 0.0007 for tick in range(1, 1430)]
    assert sum(map(pacer.try_start, ticks)) in (100, 101)
    assert [pacer.try_start(now) for now in (5.0, 5.0, 5.009, 5.01)] == [True, False, False, True]


def test_stats_advice_trace_and_bar_name_the_stages(tmp_path, capsys):
    def slow(value):
        time.sleep(0.02)
        return value

    stages = [abs, Stage(slow, concurrency=1, name="café/1"), abs, repeat, Shuffle(3)]
    loader = AioLoader(AsyncStream(15), 2, transform=stages, progress="train", prefetch_factor=1)
    with loader.trace(tmp_path / "trace.json"):
        assert len(flat(loader)) == 15
    stats, names = loader.stats(), ["abs", "café/1", "abs#2", "repeat", "Shuffle", "batch"]
    assert {name: stage.count for name, stage in stats.stages.items()} == {
        "fetch": stats.fetch.count,
        **dict.fromkeys(names, 15),
        "collate": 8,
    }
    assert (stats.bottleneck, stats.transform) == ("café/1", stats.stages["café/1"])
    assert "the café/1 stage" in stats.advice and "concurrency, now 1" in stats.advice
    assert all(f"\n{name} " in str(stats) for name in names)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {e["name"] for e in events if e["ph"] == "X"} == {"fetch", "collate", "wait", *names}
    assert "train" in capsys.readouterr().err


def test_stages_that_share_a_job_are_timed_apart():
    loader = AioLoader(range(8), 2, transform=[abs, lambda n: time.sleep(0.02) or n, double])
    list(loader)
    stats = loader.stats()
    assert stats.transform == stats.stages["<lambda>"]
    assert stats.transform.p50 >= 0.019 > stats.stages["double"].p50


@pytest.mark.parametrize(
    ("dataset", "settings", "offered"),
    [
        (Numbers(1), {}, ["hedge=True", "in_order=False"]),
        (Numbers(1), {"in_order": False}, ["hedge=True"]),
        (Numbers(1), {"num_workers": 0}, []),
        (Numbers(1), {"isolation": "serial"}, []),
        (Stream(1), {}, []),
        (Stream(0), {"num_workers": 2}, ["in_order=False"]),
    ],
)
def test_advice_on_slow_fetches_offers_only_what_the_loader_accepts(dataset, settings, offered):
    batches = iter(AioLoader(dataset, **settings))
    list(batches)
    advice = batches._pass.run.scheduler.meters.advice.tail
    assert [remedy for remedy in ("hedge=True", "in_order=False") if remedy in advice] == offered


@ALL
def test_check_reads_through_every_kind_of_stage(kind):
    stages = [Stage(double, concurrency=4), repeat_awaited, Shuffle(5), lambda n: [n] * 3, Pack(4)]
    assert check(AioLoader(kind(20), 2, transform=stages))
    report = check(AioLoader(kind(20), 2, transform=[repeat, lambda _: time.perf_counter()]))
    assert (report.verdict, report.stage) == ("unstable", "transform")


def test_a_loader_with_stages_pickles_in_the_middle_of_a_pass():
    stages = [Stage(double, rate=1e6), repeat, Shuffle(4)]
    loader = AioLoader(range(20), budget=Budget(99, abs, 4), transform=stages, seed=0)
    batches = iter(loader)
    next(batches)
    copy = pickle.loads(pickle.dumps(loader))
    copy.load_state_dict(copy.state_dict())
    assert flat(copy) == flat(batches)
    assert repr(copy).startswith("AioLoader(range, transform=[Stage(double), repeat, Shuffle(win")


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: {"transform": [abs, 3]}, TypeError, r"transform\[1\] must be callable or a stage"),
        (lambda: {"transform": [[abs]]}, TypeError, "one flat list"),
        (lambda: {"transform": [Shuffle]}, TypeError, r"write Shuffle\(...\)"),
        (lambda: {"transform": [repeat(1)]}, TypeError, "without calling it"),
        (lambda: {"transform": [Budget(3)]}, TypeError, "pass it as budget="),
        (lambda: {"transform": repeat}, TypeError, r"transform=\[function\]"),
        (lambda: {"transform": [abs] * 300}, ValueError, "the limit is 256"),
        (lambda: {"transform": [Stage(Shuffle(3))]}, TypeError, "needs a function"),
        (lambda: {"transform": [Stage(abs, name="a")] * 2}, ValueError, "give each its own"),
        (lambda: {"transform": [Stage(abs, name="fetch")]}, ValueError, "choose another"),
        (lambda: {"transform": [Stage(abs, rate=0)]}, ValueError, "above 0"),
        (lambda: {"transform": [Stage(abs, retries=-1)]}, ValueError, "at least 0"),
        (lambda: {"transform": Stage(negate, executor=ThreadPoolExecutor())}, ValueError, "plain"),
        (lambda: {"transform": negate, "executor": ThreadPoolExecutor()}, ValueError, "plain"),
        (lambda: {"transform": Stage(abs, concurrency=4), "num_workers": 2}, ValueError, "fewer"),
        (lambda: {"transform": [Shuffle(0)]}, ValueError, "at least 1"),
        (lambda: {"transform": [Pack(2.5)]}, TypeError, "must be an int"),
        (
            lambda: {"transform": [Shuffle(2), abs], "on_error": "replace"},
            ValueError,
            "put Shuffle",
        ),
        (lambda: {"transform": [repeat], "batch_sampler": [[0]]}, ValueError, "would undo"),
        (lambda: {"transform": [repeat], "shard": (0, 2)}, ValueError, "give steps=N"),
        (lambda: {"transform": [Pack(2)], "shard": (0, 2)}, ValueError, "the Pack stage, ranks"),
        (
            lambda: {"transform": Shuffle(2), "shard": (0, 2), "on_error": "drop"},
            ValueError,
            "hang",
        ),
        (lambda: {"budget": Budget(4), "shard": (0, 2)}, ValueError, "give even=False"),
        (lambda: {"budget": 4096}, TypeError, "must be a Budget"),
        (lambda: {"budget": Budget(4), "batch_size": 2}, ValueError, "leave batch_size out"),
        (lambda: {"budget": Budget(4), "drop_last": True}, ValueError, "drop_last cannot"),
        (lambda: {"max_wait": 1}, ValueError, "for a live stream"),
        (lambda: {"dataset": Stream(1), "max_wait": 1, "num_workers": 0}, ValueError, "interrupt"),
        (lambda: {"dataset": Stream(1), "max_wait": 1, "batch_size": None}, ValueError, "needs a"),
        (lambda: {"steps": 0}, ValueError, "at least 1"),
        (lambda: {"even": False}, ValueError, "add shard=True"),
        (lambda: {"even": False, "shard": True, "steps": 3}, ValueError, "use one"),
        (lambda: {"rate": "fast"}, TypeError, "starts a second"),
        (lambda: {"progress": 1}, TypeError, "or a name"),
        (lambda: {"concurrency": 4}, RuntimeWarning, "concurrency= has no effect"),
        (lambda: {"dataset": AsyncStream(1), "concurrency": 4}, RuntimeWarning, "no effect"),
    ],
)
def test_a_bad_stage_or_combination_is_refused_in_the_constructor(make, error, message):
    with pytest.raises(error, match=message):
        AioLoader(**{"dataset": range(4), **make()})


def test_a_lone_generator_function_still_makes_a_generator_of_each_sample():
    loader = AioLoader(range(3), transform=repeat, collate_fn=lambda batch: list(batch[0]))
    assert list(loader) == [[], [1], [2, 2]]
