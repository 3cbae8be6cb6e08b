"""One case of each kind that a copy, a comparison or a limit must get right."""

import collections
import json
import mmap
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

from aioloader import AioLoader
from aioloader._workers import inspection, parts, precautions
from tests.isolation.patterns import COUNT, pause, reading
from tests.isolation.tools import Meeting, draws, global_states, samples
from tests.support import Numbers, flat

workers = pytest.mark.parametrize("workers", [None, 3])


@workers
def test_an_option_taken_out_of_a_dict_on_first_use(workers):
    def read(self, index):
        self.scale = self.scale or self.options.pop("scale")
        pause()
        return index * self.scale

    options = {"scale": 2}
    loader = AioLoader(reading(read, options=options, scale=None), 4, num_workers=workers)
    assert flat(loader) == flat(loader) == list(range(0, 2 * COUNT, 2))
    assert options == {"scale": 2}


@pytest.mark.parametrize("width", [4, 1 << 15], ids=["small", "large"])
@pytest.mark.parametrize("ones", [np.ones, torch.ones])
def test_a_row_changed_in_a_rare_branch_through_a_view(ones, width):
    def read(self, index):
        row = getattr(self, "box" + "es")[index]
        if index == COUNT - 1:
            row.reshape(-1, 2)[:, 0] *= -1
        return float(row[0])

    loader = AioLoader(reading(read, boxes=ones((COUNT, width))), 4)
    assert flat(loader) == flat(loader) == [1] * (COUNT - 1) + [-1]


@pytest.fixture
def trusting(monkeypatch):
    monkeypatch.setattr(precautions, "_CLEAN_READS", 8)
    monkeypatch.setattr(precautions, "_CHEAP_READ_SECONDS", 1e9)


@pytest.mark.parametrize("kind", [list, lambda rows: dict(enumerate(rows))])
def test_a_long_container_that_the_trainer_changes_in_mid_pass_is_reported(kind):
    rows = kind([[number] for number in range(1000)])
    batches = iter(AioLoader(reading(lambda self, index: self.rows[index][0], rows=rows), 4))
    next(batches)
    rows[0] = [-1]
    with pytest.warns(RuntimeWarning, match="dataset.rows is changed during a pass"):
        list(batches)


def test_a_dict_that_grows_while_it_is_looked_at():
    class Key:
        def __hash__(self):
            counts[len(counts)] = 1  # This stands for another thread, at the worst moment.
            return 0

    counts = collections.Counter()
    counts[key := Key()] = 2
    counts["last"] = 3
    assert list(parts.contents(counts)) == [0, key, "last"]


def test_short_epochs_add_up_to_trust(monkeypatch):
    monkeypatch.setattr(precautions, "_CLEAN_READS", 2 * COUNT)
    monkeypatch.setattr(precautions, "_CHEAP_READ_SECONDS", 1e9)

    def read(self, index):
        return self.rows[index][0], type(self.rows) is np.ndarray

    loader = AioLoader(reading(read, rows=np.ones((COUNT, 1 << 15))), 4, num_workers=2)
    direct = [all(batch[1].all() for batch in list(loader)) for _ in range(4)]
    assert (direct[0], direct[-1]) == (False, True)


def written_late(self, index):
    row = self.rows[index]
    if index == COUNT - 1:
        row[:] = -row
    return float(row[0])


@pytest.mark.usefixtures("trusting")
def test_a_trusted_array_that_is_then_written_is_copied():
    dataset = reading(written_late, rows=np.ones((COUNT, 1 << 15)))
    loader = AioLoader(dataset, 4, num_workers=1)
    assert flat(loader) == flat(loader) == [1] * (COUNT - 1) + [-1]
    assert dataset.rows.min() == 1


@pytest.mark.usefixtures("trusting")
def test_a_trusted_tensor_that_is_then_written_is_reported():
    dataset = reading(written_late, rows=torch.ones(COUNT, 1 << 15))
    with pytest.warns(RuntimeWarning, match="dataset.rows is changed during a pass"):
        assert flat(AioLoader(dataset, 4, num_workers=1)) == [1] * (COUNT - 1) + [-1]


@pytest.mark.usefixtures("trusting")
def test_a_trusted_lists_tensor_that_is_then_written_is_reported():
    dataset = reading(written_late, rows=[torch.ones(2) for _ in range(1000)])
    with pytest.warns(RuntimeWarning, match="a tensor in a long list or dict is changed"):
        assert flat(AioLoader(dataset, 4, num_workers=1)) == [1] * (COUNT - 1) + [-1]


@pytest.mark.usefixtures("trusting")
def test_a_lists_tensors_that_go_on_to_other_code_are_never_trusted():
    dataset = reading(lambda self, n: self.rows[n], rows=[torch.ones(2) for _ in range(1000)])
    for row in AioLoader(dataset, None, num_workers=1):
        row.zero_()
    assert torch.stack(dataset.rows).min() == 1


def rescaled(self, index):
    self.layer.weight.data.fill_(index)
    pause()
    return self.layer.weight[0, 0].item()


def test_a_modules_parameters_are_each_workers_own():
    dataset = reading(rescaled, layer=torch.nn.Linear(2, 2))
    before = dataset.layer.weight.tolist()
    assert samples(dataset, num_workers=4) == list(range(COUNT))
    assert dataset.layer.weight.tolist() == before


def test_a_change_to_a_parameter_that_is_too_large_to_copy_is_reported():
    with pytest.warns(RuntimeWarning, match=r"weight'\] is changed during a pass"):
        samples(reading(rescaled, layer=torch.nn.Linear(1024, 1024)), num_workers=1)


def test_native_code_that_refuses_a_stand_in_gets_the_real_thing():
    dataset = reading(lambda self, index: json.dumps([index, self.meta]), meta={})
    assert samples(dataset) == [f"[{index}, {{}}]" for index in range(COUNT)]


def test_a_calls_locals_end_with_it():
    def read(index):
        with open(__file__, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            view = np.frombuffer(data, np.uint8)
            value = int(view[index])
            del view  # The map refuses to close while a view of it is alive.
        return value

    assert bytes(samples(Numbers(16, read))) == Path(__file__).read_bytes()[:16]


def test_each_worker_has_its_own_reading_of_an_iterator():
    class Rows(IterableDataset):
        def __init__(self):
            self.rows = (row for row in range(24))

        def __iter__(self):
            info = get_worker_info()
            return (row for at, row in enumerate(self.rows) if at % info.num_workers == info.id)

    loader = AioLoader(Rows(), None, num_workers=3)
    assert list(loader) == list(loader) == list(range(24))


def test_a_sampler_that_only_inherits_state_methods_has_no_state():
    class Refusing(list):
        def state_dict(self):
            raise NotImplementedError

        load_state_dict = state_dict

    first, second = (AioLoader(range(8), 2, sampler=Refusing(range(8))) for _ in range(2))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert flat(second) == list(range(2, 8))


# What outlasts the workers


@workers
def test_memos_logs_and_counters_reach_the_original(workers):
    def read(self, index):
        self.log.append(index)
        self.kinds[index % 2] += 1
        self.counts["reads"] += 1
        if self.slots[index] is None:
            self.slots[index] = [index]
        return self.slots[index][0]

    counters = {"kinds": collections.Counter(), "counts": {"reads": 0}}
    dataset = reading(read, log=[], slots=[None] * COUNT, **counters)
    loader = AioLoader(dataset, 4, num_workers=workers)
    assert flat(loader) == flat(loader) == list(range(COUNT))
    assert sorted(dataset.log) == sorted([*range(COUNT)] * 2)
    assert (dataset.kinds, dataset.counts) == ({0: COUNT, 1: COUNT}, {"reads": 2 * COUNT})
    assert dataset.slots == [[index] for index in range(COUNT)]


def test_a_list_that_was_a_log_may_be_filled_with_data():
    def read(self, index):
        return self.items[index] if self.filled else self.items.append(index) or index

    dataset = reading(read, items=[], filled=False)
    loader = AioLoader(dataset, 4)
    list(loader)
    dataset.items[:], dataset.filled = [-n for n in range(COUNT)], True
    assert flat(loader) == dataset.items


# Functions that remember


class Carries:
    def __init__(self):
        self.tokens = []

    def __call__(self, index):
        self.tokens += [index] * 3
        while len(self.tokens) >= 2:
            block, self.tokens = self.tokens[:2], self.tokens[2:]
            yield tuple(block)


class Smooths:
    mean = 0.0

    def __call__(self, index):
        self.mean = (self.mean + index) / 2
        return self.mean


@pytest.mark.parametrize("stage", [Carries, Smooths])
def test_a_stage_that_remembers_gives_the_same_bytes_and_a_checkpoint_says_so(stage):
    def uneven(index):
        for _ in range(index * 7 % 5):
            pause()
        return index

    expected = samples(Numbers(COUNT), transform=[stage()], num_workers=0)
    for workers in (None, 2, 5):
        loader = AioLoader(
            Numbers(COUNT, uneven), 4, transform=[stage()], num_workers=workers, collate_fn=list
        )
        with pytest.warns(RuntimeWarning, match="carries data from one call into later ones"):
            assert flat(loader) == expected
    next(iter(loader))
    with pytest.warns(RuntimeWarning, match="will not resume exactly"):
        loader.state_dict()


@pytest.mark.parametrize("workers", [None, 3])
def test_what_a_persistent_worker_remembers_goes_on_in_the_next_epoch(workers):
    settings = {"transform": Smooths(), "persistent_workers": True, "num_workers": workers}
    smooths = Smooths()
    loader = AioLoader(Numbers(COUNT, lambda index: pause() or index), 4, **settings)
    with loader, pytest.warns(RuntimeWarning, match="carries data"):
        for _ in range(5):
            assert flat(loader) == [smooths(index) for index in range(COUNT)]


def test_scratch_state_is_no_history_however_slow_the_first_call():
    def read(self, index):
        time.sleep(0.03 * (self.scratch is None))
        self.scratch = np.full(2, index + random.random())
        return int(self.scratch[0])

    assert samples(reading(read, scratch=None)) == list(range(COUNT))


def test_a_counter_that_no_sample_uses_is_harmless():
    def read(self, index):
        self.reads += 1
        if index >= 30:
            meet()
        return index

    meet = Meeting()
    loader = AioLoader(reading(read, reads=0), 2, num_workers=2)
    assert flat(loader) == list(range(COUNT))
    next(iter(loader))
    assert loader.state_dict()


# Variables and the process

NUMBER, ROWS, LABELS = 0, np.arange(24), [{"label": n} for n in range(1000)]


def test_a_long_list_in_a_global_is_not_changed():
    def read(index):
        LABELS[10 * index]["label"] -= 1
        return LABELS[10 * index]["label"]

    loader = AioLoader(Numbers(COUNT, read), 4, sampler=range(5, COUNT))
    with pytest.warns(RuntimeWarning, match="LABELS is changed in place"):
        assert flat(loader) == flat(loader) == [10 * n - 1 for n in range(5, COUNT)]
    assert [record["label"] for record in LABELS] == list(range(1000))


def test_a_global_that_first_changes_in_mid_pass_is_reported():
    def read(index):
        global NUMBER, ROWS
        if index // 24 != NUMBER:
            NUMBER, ROWS = index // 24, np.arange(24) + 24 * (index // 24)
        return ROWS[index % 24]

    with pytest.warns(RuntimeWarning, match="ROWS is changed.*earlier samples may be wrong"):
        assert flat(AioLoader(Numbers(COUNT, read), COUNT, num_workers=1)) == list(range(COUNT))


def test_the_trainers_own_variables_are_left_alone():
    global step

    def read(self, index):
        pause()
        return index + self.step

    for step, batch in enumerate(AioLoader(reading(read, step=0), None)):
        assert batch == step


def test_a_workers_environment_is_its_own(monkeypatch):
    def init(worker):
        os.environ["AIOLOADER_SEED"] = str(worker)

    def read(_):
        meet()
        return (
            os.environ["AIOLOADER_SEED"]
            == dict(os.environ)["AIOLOADER_SEED"]
            == str(get_worker_info().id)
        )

    monkeypatch.setenv("AIOLOADER_SEED", "the trainer's")
    meet = Meeting(3)
    assert samples(Numbers(9, read), num_workers=3, worker_init_fn=init) == [True] * 9
    assert os.environ["AIOLOADER_SEED"] == "the trainer's"


def test_a_scratch_file_with_a_fixed_name(tmp_path):
    def read(index):
        (tmp_path / "scratch").write_text(str(index))
        pause()
        return int((tmp_path / "scratch").read_text())

    with pytest.warns(RuntimeWarning, match="scratch' is written by one call after another"):
        assert samples(Numbers(COUNT, read)) == list(range(COUNT))


@workers
def test_a_datasets_threads_draw_for_the_sample(workers):
    def read(index):
        got = []
        thread = threading.Thread(target=lambda: got.append(draws()))
        thread.start()
        thread.join()
        return (
            *got,
            *pool.map(draws, range(2)),
            pool.submit(get_worker_info).result() is get_worker_info(),
        )

    before = global_states()
    with ThreadPoolExecutor(2) as pool:
        got = samples(Numbers(8, read), seed=0, num_workers=workers)
        assert got == samples(Numbers(8, read), seed=0, num_workers=1)
        assert global_states() == before
        assert pool.submit(get_worker_info).result() is None
    assert len({each for sample in got for each in sample}) == 3 * 8 + 1
    assert all(sample[-1] for sample in got)


# Giving up


def test_a_dataset_too_deep_to_copy_is_read_serially():
    chain = None
    for _ in range(2000):
        chain = {"next": chain}

    def read(self, index):
        self.index = index
        pause()
        return self.index

    with pytest.warns(RuntimeWarning, match="could not be copied.*serially"):
        assert samples(reading(read, chain=chain), num_workers=4) == list(range(COUNT))


def test_an_error_of_the_loaders_own_ends_in_serial_calls(monkeypatch):
    monkeypatch.setattr(inspection.Inspection, "_findings", lambda _: 1 / 0)
    with pytest.warns(RuntimeWarning, match="could not be observed.*ZeroDivision.*serially"):
        assert samples(Numbers(COUNT, lambda n: n + 0 * random.random())) == list(range(COUNT))
