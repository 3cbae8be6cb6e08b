"""What observation does about each kind of finding, beyond giving the right samples."""

import asyncio
import collections
import gc
import io
import itertools
import math
import multiprocessing
import os
import random
import signal
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    IterableDataset,
    TensorDataset,
    get_worker_info,
)

from aioloader import AioLoader
from aioloader._engine.queue import StageQueue
from aioloader._tuning.costs import Allowance, affordable
from aioloader._workers import observer
from aioloader._workers.demands import Setup
from tests.isolation.patterns import COUNT, PATTERNS, pause, reading
from tests.isolation.tools import Meeting, forks, samples, stock
from tests.support import PATIENCE, Numbers, Stream, flat, loader_threads, plain, wait_until

workers = pytest.mark.parametrize("workers", [None, 4])


def at_any_worker_count(make, counts=(None, 1, 3, 8), **settings):
    runs = [plain(samples(make(), num_workers=n, seed=0, batch_size=4, **settings)) for n in counts]
    assert runs == [runs[0]] * len(runs)
    return runs[0][1]


@pytest.mark.parametrize("name", [name for name, each in PATTERNS.items() if not each.warning])
def test_without_a_warning_reads_stay_parallel(name, tmp_path):
    meet, reads = Meeting(), []

    def read(self, index):
        reads.append(index)
        if index >= 30:
            meet()
        return self.inner[index]

    dataset = reading(read, inner=PATTERNS[name].make(tmp_path))
    assert len(list(AioLoader(dataset, 2, num_workers=3))) == COUNT // 2
    assert set(reads) == set(range(COUNT))


# Samples that alias the dataset


def lower(sample):
    sample["size"] -= 1
    return sample


RECORDS = {
    "list": lambda: [{"size": torch.ones(1)} for _ in range(8)],
    "dataset": lambda: Numbers(8, [{"size": np.ones(1)} for _ in range(8)].__getitem__),
    "views": lambda: reading(lambda self, n: {"size": self.rows[n]}, rows=torch.ones(COUNT, 1)),
    "memo": lambda: reading(lambda self, n: self.memo.setdefault(n, {"size": np.ones(1)}), memo={}),
}


@workers
@pytest.mark.parametrize("make", RECORDS.values(), ids=RECORDS)
@pytest.mark.parametrize("who", ["transform", "collate_fn", "trainer"])
def test_nobody_changes_the_dataset_through_a_sample(make, who, workers):
    settings = {} if who == "trainer" else {who: lower}
    loader = AioLoader(make(), None, num_workers=workers, **settings)
    for _ in range(2):
        got = [lower(sample) if who == "trainer" else sample for sample in loader]
        assert {sample["size"].item() for sample in got} == {0}


def test_unbatched_rows_of_a_tensor_dataset_are_the_trainers_own():
    dataset = TensorDataset(torch.zeros(4, 2))
    for (row,) in AioLoader(dataset, None, num_workers=2):
        row += 1
    assert not dataset.tensors[0].any()


def test_with_no_workers_writes_last_as_under_dataloader(tmp_path):
    make = PATTERNS["row_scaled_in_place"].make
    ours, theirs = AioLoader(make(tmp_path), 4, num_workers=0), DataLoader(make(tmp_path), 4)
    assert flat(ours) + flat(ours) == flat(theirs) + flat(theirs)


@workers
def test_a_transforms_large_buffer_is_its_workers_own(workers):
    class Padded:
        def __init__(self):
            self.canvas = np.zeros(1 << 18)

        def __call__(self, value):
            self.canvas[:2] = value
            pause()
            return self.canvas[:2]

    got = AioLoader(range(40), 4, num_workers=workers, transform=Padded())
    assert flat(got) == [[n, n] for n in range(40)]


# What is meant to be shared


@pytest.mark.parametrize("persistent", [False, True])
def test_shared_memory_stays_shared_both_ways(persistent):
    class Scale:
        def __init__(self):
            self.factor = torch.ones(()).share_memory_()
            self.calls = multiprocessing.get_context("fork").Value("i")
            self.seen = np.frombuffer(multiprocessing.RawArray("b", 8), np.int8)

        def __call__(self, index):
            with self.calls.get_lock():
                self.calls.value += 1
            self.seen[index] = self.factor
            return int(self.seen[index])

    scale = Scale()
    with AioLoader(Numbers(8, scale), 2, num_workers=2, persistent_workers=persistent) as loader:
        assert flat(loader) == [1] * 8
        scale.factor.fill_(5)
        assert flat(loader) == scale.seen.tolist() == [5] * 8
    assert scale.calls.value == 16


def test_a_transforms_memo_is_shared_whatever_its_name():
    class Slow:
        def __init__(self):
            self.answers = {}

        def __call__(self, value):
            if value not in self.answers:
                self.answers[value] = [value]
            return self.answers[value][0]

    assert samples(Numbers(20), transform=(slow := Slow()), num_workers=4) == list(range(20))
    assert len(slow.answers) == 20


def test_a_closure_over_a_running_loop_stays_parallel():
    loop, meet = asyncio.new_event_loop(), Meeting()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    def read(index):
        meet()
        return asyncio.run_coroutine_threadsafe(asyncio.sleep(0, index), loop).result()

    try:
        assert samples(Numbers(8, read), num_workers=2) == list(range(8))
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


# Samples that depend on earlier ones


def mosaic(self, index):
    self.recent.append(index)
    if len(self.recent) > 5:
        self.recent.pop(0)
    pause()
    return index + 100 * self.recent[0]


def mixup(self, index):
    mixed = row = np.full(1, index)
    if self.previous is not None:
        mixed = row + 100 * self.previous
    self.previous = row
    return int(mixed[0])


HISTORIES = {
    "recent": lambda: reading(mosaic, recent=[]),
    "previous": lambda: reading(mixup, previous=None),
    "noise": lambda: reading(lambda self, _: next(self.noise), noise=itertools.cycle(range(COUNT))),
}


@workers
@pytest.mark.parametrize("slow", [0.0, math.inf], ids=["slow reads", "quick reads"])
@pytest.mark.parametrize("name", HISTORIES)
def test_samples_that_depend_on_earlier_ones_are_read_in_order(monkeypatch, name, slow, workers):
    monkeypatch.setattr(observer, "_SLOW", slow)
    expected = flat(DataLoader(HISTORIES[name](), 4))
    loader = AioLoader(HISTORIES[name](), 4, num_workers=workers)
    with pytest.warns(RuntimeWarning, match=rf"dataset.{name} carries data") as caught:
        assert flat(loader) == flat(loader) == expected
    assert len(caught) == 1


@pytest.mark.parametrize("name", HISTORIES)
@pytest.mark.parametrize("change", ["the width", "a stage"])
def test_first_reads_that_keep_state_stay_with_one_worker(monkeypatch, name, change):
    """Each worker has its own state, so a change of hands would start the history again."""
    monkeypatch.setattr(observer, "_PATIENCE", PATIENCE)
    take = StageQueue.take

    def flip(queue, *args):  # as the tuner may, once a job has begun
        job = take(queue, *args)
        queue.configure(2 * queue.inline, 1, 0.0, 0.0)
        return job

    def slowly(sample):
        pause()
        return sample

    if change == "the width":
        monkeypatch.setattr(StageQueue, "take", flip)
    loader = AioLoader(HISTORIES[name](), 4, transform=slowly if change == "a stage" else None)
    with pytest.warns(RuntimeWarning, match="carries data"):
        assert flat(loader) == flat(DataLoader(HISTORIES[name](), 4))


@pytest.mark.usefixtures("on_threads")
def test_a_collate_method_that_changes_size_every_few_batches_is_called_in_order():
    class Data(Numbers):
        def collate(self, samples):
            self.batches += 1
            if self.batches % 3 == 0:
                self.size = random.randrange(1000)
            return self.size

    def sizes(workers, read=None):
        dataset = Data(40, read or int)
        vars(dataset).update(batches=0, size=1)
        return list(AioLoader(dataset, 2, num_workers=workers, collate_fn=dataset.collate, seed=0))

    def first_comes_late(index):
        if index == 7:
            overtaken.set()
        assert index or overtaken.wait(PATIENCE)
        return index

    for workers in (None, 4):
        overtaken = threading.Event()
        with pytest.warns(RuntimeWarning, match="size carries data from one call into later ones"):
            assert sizes(workers, first_comes_late) == sizes(0)


@pytest.mark.parametrize("follows", ["fetch", "stage"])
def test_a_collate_functions_first_call_has_what_it_fills_to_itself(monkeypatch, follows):
    monkeypatch.setattr(observer, "_PATIENCE", PATIENCE)
    made, first, filled = [], threading.Lock(), threading.Event()

    def make(index):
        made.append(index)
        return index

    def collate(batch):
        if first.acquire(blocking=False):
            wait_until(lambda: len(made) >= 12)  # other batches are finished meanwhile
            filled.set()
        assert filled.is_set()
        return batch

    dataset = reading(lambda _, index: make(index) if follows == "fetch" else index)
    transform = make if follows == "stage" else None
    loader = AioLoader(dataset, 2, num_workers=4, collate_fn=collate, transform=transform)
    assert flat(loader) == list(range(COUNT))


def test_a_write_that_begins_in_mid_pass_does_not_last():
    def read(self, index):
        row = self.rows[index]
        getattr(row, "fill" if index >= 30 else "item")(0)
        return row.copy()

    dataset = reading(read, rows=np.ones((COUNT, 1)))
    assert flat(AioLoader(dataset, 2, num_workers=1)) == [[1]] * 30 + [[0]] * 18
    assert dataset.rows.all()


# Randomness

GENERATORS = [None]
RNG = None


class ClassRandom(Numbers):
    rng, early = random.Random(0), random.random

    def __getitem__(self, index):
        return self.rng.random(), ClassRandom.early()


def seeds_itself(self, index):
    if not self.seeded:
        self.seeded = True
        random.seed(get_worker_info().id)
        torch.manual_seed(get_worker_info().id)
    pause()
    return random.random(), torch.rand(1).item()


def makes_a_generator(self, index):
    if self.rng is None:
        self.rng = np.random.default_rng(get_worker_info().seed)
    pause()
    return self.rng.random()


def with_a_global():
    global RNG
    RNG = np.random.default_rng(0)
    return reading(lambda self, index: pause() or RNG.random())


ESCAPES = {
    "global": with_a_global,
    "class": lambda: ClassRandom(COUNT),
    "seeds itself": lambda: reading(seeds_itself, seeded=False),
    "first use": lambda: reading(makes_a_generator, rng=None),
}


@pytest.mark.parametrize("make", ESCAPES.values(), ids=ESCAPES)
def test_draws_from_any_generator_follow_the_sample(make):
    assert len({str(each) for each in at_any_worker_count(make)}) == COUNT


def test_a_table_seeded_on_first_use_is_the_same_in_every_worker():
    def read(self, index):
        if self.table is None:
            np.random.seed(7)
            self.table = np.random.rand(COUNT)
        pause()
        return self.table[index].item()

    expected = np.random.RandomState(7).rand(COUNT).tolist()
    assert at_any_worker_count(lambda: reading(read, table=None)) == expected


def test_workers_that_begin_during_the_first_call_do_not_keep_their_seeding():
    def read(self, index):
        if not self.seeded:
            np.random.seed(get_worker_info().id)
            self.seeded = True
        meet()
        return np.random.rand()

    runs = []
    for workers in (1, 3):
        meet = Meeting(workers)
        runs.append(samples(reading(read, seeded=False), seed=0, num_workers=workers))
    assert runs[0] == runs[1]


def test_a_generator_seeded_by_the_index_keeps_its_numbers():
    def read(self, index):
        self.rng = np.random.default_rng(index)
        return self.rng.random()

    expected = [np.random.default_rng(index).random() for index in range(COUNT)]
    assert at_any_worker_count(lambda: reading(read, rng=None), counts=(0, None, 3)) == expected


# worker_init_fn, signals and event loops

HANDLE = WORKER = None


def test_globals_set_by_worker_init_fn_belong_to_that_worker():
    def init(id):
        global HANDLE, WORKER
        HANDLE, WORKER = io.BytesIO(bytes(range(COUNT))), id

    def read(index):
        HANDLE.seek(index)
        pause()
        return HANDLE.read(1)[0] if get_worker_info().id == WORKER else None

    with pytest.warns(RuntimeWarning, match="HANDLE is set for each worker") as caught:
        assert samples(Numbers(COUNT, read), num_workers=3, worker_init_fn=init) == [*range(COUNT)]
    assert (len(caught), HANDLE, WORKER) == (1, None, None)


def test_a_default_dtype_set_by_worker_init_fn_is_not_the_trainers():
    def init(_):
        torch.set_default_dtype(torch.float64)

    loader = AioLoader(Numbers(8, lambda _: torch.ones(1)), 2, num_workers=2, worker_init_fn=init)
    with pytest.warns(RuntimeWarning, match="set_default_dtype"):
        kinds = {(batch.dtype, torch.get_default_dtype()) for batch in loader}
    assert kinds == {(torch.float64, torch.float32)}


def test_filters_set_by_worker_init_fn_apply_to_workers_alone(monkeypatch):
    def init(_):
        warnings.filterwarnings("ignore", "odd file")
        os.environ["AIOLOADER_TEST"] = "1"

    def read(index):
        meet()
        warnings.warn("odd file", stacklevel=1)
        return os.environ["AIOLOADER_TEST"]

    monkeypatch.setenv("AIOLOADER_TEST", "1")
    meet, before = Meeting(), list(warnings.filters)
    for batch in AioLoader(Numbers(4, read), None, num_workers=2, worker_init_fn=init):
        assert batch == "1"
        with pytest.raises(UserWarning):
            warnings.warn("odd file", stacklevel=1)
    wait_until(lambda: not loader_threads())
    assert warnings.filters == before


def test_a_workers_signal_handlers_are_not_installed():
    def init(_):
        assert signal.signal(signal.SIGINT, signal.SIG_IGN) is before
        assert signal.signal(signal.SIGINT, signal.SIG_DFL) is signal.SIG_IGN

    before = signal.getsignal(signal.SIGINT)
    assert samples(range(4), num_workers=2, worker_init_fn=init) == [0, 1, 2, 3]
    assert signal.getsignal(signal.SIGINT) is before


def test_an_alarm_in_a_worker_is_reported_and_never_rings():
    def read(index):
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.alarm(1000)
        return index

    left = signal.getitimer(signal.ITIMER_REAL)[0]  # pytest-timeout's
    with pytest.warns(RuntimeWarning, match=r"SIGALRM\) \(.*py:\d+\).*sample_timeout"):
        assert samples(Numbers(4, read)) == [0, 1, 2, 3]
    assert signal.getitimer(signal.ITIMER_REAL)[0] <= left


def test_a_worker_gets_an_event_loop_where_a_main_thread_would():
    def read(index):
        return (loop := asyncio.get_event_loop()).run_until_complete(asyncio.sleep(0, index)), loop

    if sys.version_info >= (3, 14):
        with pytest.raises(RuntimeError, match="no current event loop"):
            samples(Numbers(8, read))
        return
    got = samples(Numbers(8, read), num_workers=3)
    wait_until(lambda: not loader_threads())
    assert [(index, loop.is_closed()) for index, loop in got] == [(n, True) for n in range(8)]


@workers
def test_a_breakpoint_stops_one_read_at_a_time_while_the_trainer_waits(monkeypatch, workers):
    def stop():
        assert prompt.acquire(blocking=False)
        stops.append(sys._getframe(1).f_locals["index"])
        pause()
        prompt.release()

    def read(index):
        if index >= 20:
            breakpoint()
        return index

    prompt, stops = threading.Lock(), []
    monkeypatch.setattr(sys, "breakpointhook", stop)
    for _ in AioLoader(Numbers(COUNT, read), 4, num_workers=workers):
        assert not prompt.locked()
    assert stops == list(range(20, COUNT))


def test_another_trace_function_is_given_back():
    def theirs(frame, event, arg):
        return None

    before = sys.gettrace()
    sys.settrace(theirs)
    try:
        assert samples(Numbers(8), num_workers=0) == list(range(8))
        assert sys.gettrace() is theirs
    finally:
        sys.settrace(before)


# Streams


class Epochs(IterableDataset):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        try:
            yield from itertools.repeat(self.epoch, 1000)
        finally:
            self.epoch += 10


class Place(IterableDataset):
    at = 0

    def __iter__(self):
        while True:
            self.at += 1
            yield self.at


@pytest.mark.parametrize("kind", [Epochs, Place])
def test_by_default_a_streams_attributes_last_as_under_dataloader(kind):
    def passes(loader):
        return [flat(itertools.islice(loader, 3)) for _ in range(3)]

    assert passes(AioLoader(kind(), 4)) == passes(DataLoader(kind(), 4))


def refilled(make, fill):
    class Data(IterableDataset):
        def __iter__(self):
            buffers = make()
            for number in range(40):
                yield fill(buffers, number)

    return Data()


def fill_row(rows, number):
    if not number % len(rows):
        rows[:] = np.arange(len(rows))[:, None] + number
    return {"x": rows[number % len(rows)]}


REFILLS = {
    "array": (lambda: np.zeros(2), lambda buffer, n: buffer.fill(n) or buffer),
    "tensor": (lambda: torch.zeros(2), lambda buffer, n: (buffer.fill_(n), n)),
    "dict": (dict, lambda buffer, n: buffer.update(x=n) or buffer),
    "ring": (
        lambda: [np.zeros(2) for _ in range(8)],
        lambda ring, n: ring[n % 8].fill(n) or ring[n % 8],
    ),
    "block": (lambda: np.zeros((20, 2)), fill_row),
}


@pytest.mark.parametrize("name", REFILLS)
def test_a_stream_may_refill_its_buffers(name):
    expected = [plain(item) for item in DataLoader(refilled(*REFILLS[name]), None)]
    assert [plain(item) for item in list(AioLoader(refilled(*REFILLS[name]), None))] == expected


class Halves(IterableDataset):
    def __init__(self, width):
        self.rows = np.ones((8, width))
        self.records = [{"x": [1.0]} for _ in range(400)]

    def __iter__(self):
        for number in range(get_worker_info().id, 8, 2):
            self.rows[number] /= 2
            self.records[number]["x"][0] /= 2
            yield number, self.rows[number, 0], self.records[number]["x"][0]


@forks
@pytest.mark.parametrize("width", [2, 600_000])
def test_with_workers_a_streams_writes_do_not_last(width):
    expected, loader = stock(Halves(width), num_workers=2), AioLoader(Halves(width), num_workers=2)
    assert plain(list(loader)) == plain(list(loader)) == expected


@forks
def test_a_streams_own_buffer_is_no_cause_for_serial_reads():
    class Packed(IterableDataset):
        def __init__(self):
            self.tokens = []

        def __iter__(self):
            for number in range(get_worker_info().id, 40, 2):
                self.tokens.extend([number] * 3)
                while len(self.tokens) >= 2:
                    yield torch.tensor(self.tokens[:2])
                    self.tokens = self.tokens[2:]

    assert plain(list(AioLoader(Packed(), num_workers=2))) == stock(Packed(), num_workers=2)


def test_a_stream_written_for_workers_is_told_that_its_writes_last():
    class Data(IterableDataset):
        def __init__(self):
            self.rows = np.ones((COUNT, 2))

        def __iter__(self):
            info = get_worker_info()
            for row in self.rows[info.id :: info.num_workers]:
                row /= 2
                yield row.copy()

    with pytest.warns(RuntimeWarning, match=r"dataset.rows is changed in place.*num_workers=1"):
        list(AioLoader(Data(), 4))


def test_a_stream_that_uses_up_its_attributes_is_reported():
    class Data(IterableDataset):
        def __init__(self):
            self.files = [1, 2, 3]

        def __iter__(self):
            while self.files:
                yield self.files.pop()

    loader = AioLoader(Data(), 4)
    assert flat(loader) == [3, 2, 1]
    with pytest.warns(RuntimeWarning, match="gave nothing in this pass.*work on a copy"):
        assert flat(loader) == []


def test_a_streams_redirected_output_never_takes_the_trainers():
    def read(index):
        sys.stdout = io.StringIO()
        return index

    before = sys.stdout
    with pytest.warns(RuntimeWarning, match="sys.stdout"):
        assert all(sys.stdout is before for _ in AioLoader(Stream(COUNT, read), 4))


# What a worker costs


def test_only_the_parts_that_are_read_are_copied():
    class Part(Numbers):
        def __del__(self):
            pass

        def __getitem__(self, index):
            self.index = index
            return sum(type(each) is Part and "index" in vars(each) for each in parts)

    parts = [Part(1) for _ in range(3000)]
    loader = AioLoader(ConcatDataset(parts), 2, sampler=range(4), num_workers=2)
    work = iter(loader)
    assert flat(work) == [0] * 4
    assert sum(type(each) is Part for each in gc.get_objects()) < len(parts) + 20


def test_a_slow_set_up_is_not_repeated_by_many_workers():
    def read(self, index):
        if self.table is None:
            threading.Event().wait(0.15)
            self.table = np.ones(4)
            loads[get_worker_info().id] += 1
        return index

    loads = collections.Counter()
    assert flat(AioLoader(reading(read, table=None), 4)) == list(range(COUNT))
    assert 1 <= loads.total() <= 8


@pytest.mark.parametrize(
    ("setup", "busy", "most"),
    [
        (Setup(), 0, float("inf")),
        (Setup(seconds=2), 8, 2),
        (Setup(seconds=2), 48, 22),
        (Setup(size=1 << 26), 0, 16),
        (Setup(size=1 << 32), 0, 8),
        (Setup(descriptors=50), 0, 10),
    ],
)
def test_widening_counts_time_memory_and_descriptors(setup, busy, most):
    assert affordable(setup, Allowance(8, 500, 1 << 30), 4, busy) == most
