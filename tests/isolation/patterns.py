"""Datasets as people write them, which are right in worker processes and unsafe on threads.

Each function makes one in a folder. `pause` lets other threads run where a read would.
"""

import asyncio
import collections
import contextlib
import dataclasses
import difflib
import fractions
import functools
import io
import multiprocessing
import os
import sqlite3
import sys
import threading
import time
import types
import warnings
import zipfile
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset, get_worker_info

COUNT = 48
PATTERNS = {}


class Pattern(NamedTuple):
    make: object
    warning: str | None
    """Without one, it must stay parallel and quiet."""


def pattern(warning=None):
    def register(make):
        PATTERNS[make.__name__] = Pattern(make, warning)
        return make

    return register


def pause():
    time.sleep(0.0002)


class Base(Dataset):
    def __len__(self):
        return COUNT


def reading(read, **attributes):
    """A dataset whose `__getitem__` is `read`."""
    dataset = type("Data", (Base,), {"__getitem__": read})()
    vars(dataset).update(attributes)
    return dataset


def numbers_file(folder):
    np.arange(COUNT, dtype=np.int64).tofile(folder / "numbers")
    return folder / "numbers"


def seek_and_read(file, index):
    file.seek(8 * index)
    pause()
    return int.from_bytes(file.read(8), "little")


def annotations(count=COUNT):
    return [{"box": [1.0, 2.0, n, 4.0], "label": n + 1, "size": np.ones(2)} for n in range(count)]


# Lasting writes


@pattern()
def row_scaled_in_place(_):
    def read(self, index):
        row = self.rows[index]
        row /= 2
        return row.sum()

    return reading(read, rows=np.full((COUNT, 4), 8.0))


@pattern()
def row_of_a_large_array(_):
    def read(self, index):
        self.rows[index, :2] -= 1
        return self.rows[index, :4]

    return reading(read, rows=np.zeros((COUNT, 1 << 16)))


@pattern()
def label_shifted_in_an_array(_):
    def read(self, index):
        self.labels[index] -= 1
        return self.labels[index]

    return reading(read, labels=np.arange(COUNT) + 1)


@pattern()
def tensor_view_of_an_array(_):
    return reading(
        lambda self, index: torch.from_numpy(self.rows[index]).mul_(3), rows=np.ones((COUNT, 2))
    )


@pattern()
def tensor_changed_by_a_helper(_):
    def centre(x):
        return x.sub_(1)

    return reading(lambda self, index: centre(self.rows[index]), rows=torch.zeros(COUNT, 2))


@pattern()
def box_converted_in_a_long_list(_):
    def read(self, index):
        record = self.records[self.ids[index]]
        record["box"][2] += record["box"][0]
        return torch.tensor(record["box"])

    return reading(read, records=annotations(2000), ids=list(range(0, 2000, 40)))


@pattern()
def label_shifted_in_a_record(_):
    def read(self, index):
        self.records[index]["label"] -= 1
        return self.records[index]["label"]

    return reading(read, records=annotations())


@pattern()
def key_popped_from_a_record(_):
    def read(self, index):
        record = self.records[index]
        return record.pop("label", -1)

    return reading(read, records=annotations())


@pattern()
def record_found_by_a_method(_):
    class Data(Base):
        def __init__(self):
            self.records = {f"image{n}": each for n, each in enumerate(annotations(1000))}

        def name(self, index):
            return f"image{index}"

        def __getitem__(self, index):
            record = self.records[self.name(index)]
            record["size"] *= 2
            return record["size"]

    return Data()


@dataclasses.dataclass
class Target:
    boxes: np.ndarray


@pattern()
def flipped_only_late_in_the_epoch(_):
    def read(self, index):
        target = self.targets[index]
        if index > 30:
            target.boxes[:, 0] = 9 - target.boxes[:, 0]
        return target.boxes.copy()

    return reading(read, targets=[Target(np.ones((2, 4))) for _ in range(COUNT)])


class Flip:
    def __call__(self, boxes):
        boxes[0] = 9 - boxes[0]
        return boxes


@pattern()
def flipped_by_a_transform_that_seldom_runs(_):
    def read(self, index):
        boxes = self.boxes[index]
        for transform in self.transforms[: index // 40]:
            boxes = transform(boxes)
        return boxes

    return reading(read, boxes=[np.ones(4) for _ in range(COUNT)], transforms=[Flip()])


@pattern()
def memo_changed_after_it_is_stored(_):
    def read(self, index):
        if index not in self.cache:
            self.cache[index] = np.full(2, 5.0)
        image = self.cache[index]
        image -= 1
        return image

    return reading(read, cache={})


@pattern()
def array_memo_with_flags(_):
    def read(self, index):
        if not self.done[index // 2]:
            self.rows[index // 2] = index // 2 + 1
            self.done[index // 2] = True
        return self.rows[index // 2]

    return reading(read, rows=np.zeros((COUNT, 2)), done=[False] * COUNT)


@pattern()
def wrapper_that_changes_a_tensor_dataset(_):
    def read(self, index):
        (x,) = self.inner[index]
        x += 1
        return x

    return reading(read, inner=Subset(TensorDataset(torch.zeros(COUNT, 2)), range(COUNT)))


@pattern()
def parts_of_a_long_concatenation(_):
    class Part:
        def __init__(self):
            self.row = np.ones(2)

        def __len__(self):
            return 1

        def __getitem__(self, index):
            row = self.row
            row *= 2
            return row

    return Subset(ConcatDataset([Part() for _ in range(600)]), range(0, 600, 10))


@pattern()
def boxes_of_an_image_that_has_some(_):
    def read(self, index):
        for box in self.images[index]["boxes"]:
            box[2] += box[0]
        return sum(box[2] for box in self.images[index]["boxes"])

    return reading(read, images=[{"boxes": [[1, 2, n]] * (n > 30)} for n in range(COUNT)])


@pattern()
def records_zipped_with_their_weights(_):
    def read(self, index):
        for record, weight in zip(self.groups[index], (2, 3), strict=True):
            record["size"] *= weight
        return self.groups[index][1]["size"].copy()

    return reading(read, groups=[annotations(2) for _ in range(COUNT)])


def halved(row):
    row /= 2
    return row


@pattern()
def one_of_several_functions_changes_its_input(_):
    def read(self, index):
        return self.loaders[self.kinds[index]](self.rows[index]).copy()

    kinds = ["plain"] * 40 + ["half"] * 8
    loaders = {"plain": lambda row: row, "half": halved}
    return reading(read, loaders=loaders, kinds=kinds, rows=np.ones((COUNT, 2)))


@pattern()
def last_part_of_a_concatenation_changes_its_rows(_):
    rows = np.ones((COUNT, 2))
    harmless = reading(lambda self, index: self.rows[index].copy(), rows=rows.copy())
    return ConcatDataset([harmless, reading(lambda self, n: halved(self.rows[n]), rows=rows)])


@pattern()
def changed_on_the_line_that_names_it(_):
    def read(self, index):
        row = self.rows[int(str(index).strip())]; row += 1  # fmt: skip  # noqa: E702
        return row.copy()

    return reading(read, rows=[np.ones(2) for _ in range(COUNT)])


@pattern()
def rows_changed_under_one_name_and_read_under_another(_):
    def read(self, index):
        self.rows[index] += 1
        return self.images[index].copy()

    rows = np.ones((COUNT, 2))
    return reading(read, rows=rows, images=rows)


ROWS = None


@pattern(r"ROWS is changed in place.*serially")
def global_array_changed_in_place(_):
    global ROWS
    ROWS = np.ones((COUNT, 2))

    def read(self, index):
        row = ROWS[index]
        row *= 2
        return row

    return reading(read)


@pattern("table.*serially")
def cached_function_whose_result_is_changed(_):
    @functools.cache
    def table(index):
        return np.ones(2)

    def read(self, index):
        row = table(index)
        row += 1
        return row

    return reading(read)


# Working state


def shard(number):
    pause()
    return np.arange(8) + 8 * number


@pattern()
def current_shard_in_a_dict(_):
    def read(self, index):
        if self.number != index // 8:
            self.number = index // 8
            self.columns["x"] = shard(self.number)
        pause()
        return self.columns["x"][index % 8]

    return reading(read, number=None, columns={})


@pattern()
def current_shard_with_its_tag_in_a_dict(_):
    def read(self, index):
        state = self.state
        if state.get("number") != index // 8:
            state["number"] = index // 8
            state["rows"] = shard(index // 8)
        return state["rows"][index % 8]

    return reading(read, state={})


@pattern()
def current_shard_on_a_namespace(_):
    def read(self, index):
        if self.now.number != index // 8:
            self.now.number, self.now.rows = index // 8, shard(index // 8)
        pause()
        return self.now.rows[index % 8]

    return reading(read, now=types.SimpleNamespace(number=0, rows=shard(0)))


@pattern()
def cache_that_evicts_later(_):
    class Data(Base):
        def __init__(self):
            self.cache = collections.OrderedDict()

        def evict(self):
            self.cache.popitem(last=False)

        def __getitem__(self, index):
            key = index // 8
            if key not in self.cache:
                if len(self.cache) >= 2:
                    self.evict()
                self.cache[key] = shard(key)
            pause()
            return self.cache[key][index % 8]

    return Data()


@pattern()
def scratch_array(_):
    def read(self, index):
        np.copyto(self.buffer, index)
        pause()
        return self.buffer.sum()

    return reading(read, buffer=np.full(1 << 18, -1.0))


@pattern()
def scratch_list(_):
    def read(self, index):
        self.pieces.clear()
        self.pieces.append(index)
        pause()
        return sum(self.pieces)

    return reading(read, pieces=[])


@pattern()
def item_taken_out_and_put_back(_):
    def read(self, index):
        self.items.remove(index)
        pause()
        others = len(self.items)
        self.items.add(index)
        return others

    return reading(read, items=set(range(1000)))


@pattern(r"dataset.size carries data from one call into later ones")
def size_changed_every_few_reads(_):
    def read(self, index):
        if self.reads % 5 == 0:
            self.size = self.reads
        self.reads += 1
        return self.size

    return reading(read, reads=0, size=1)


CURRENT = CURRENT_ROWS = None


@pattern(r"CURRENT.* is changed and then read")
def current_shard_in_globals(_):
    def read(self, index):
        global CURRENT, CURRENT_ROWS
        if index // 8 != CURRENT:
            CURRENT = index // 8
            CURRENT_ROWS = shard(CURRENT)
        pause()
        return CURRENT_ROWS[index % 8]

    return reading(read)


@pattern(r"Data.buffer is changed")
def scratch_on_the_class(_):
    class Data(Base):
        buffer = np.zeros(2)

        def __getitem__(self, index):
            self.buffer[:] = index
            pause()
            return self.buffer.sum()

    return Data()


@pattern(r"last is changed and then read")
def scratch_in_a_closure(_):
    last = None

    def read(self, index):
        nonlocal last
        last = [index]
        pause()
        return last[0]

    return reading(read)


@pattern(r"buffer is changed")
def scratch_in_a_default_argument(_):
    def through(self, index, buffer=[0]):  # noqa: B006
        buffer[0] = index
        pause()
        return buffer[0]

    methods = {"through": through, "__getitem__": lambda self, index: self.through(index)}
    return type("Data", (Base,), methods)()


@pattern(r"Data.current is changed")
def class_attribute_read_through_self(_):
    class Data(Base):
        current = None

        def __getitem__(self, index):
            Data.current = [index]
            pause()
            return self.current[0]

    return Data()


@pattern()
def parser_fed_and_then_asked(_):
    def read(self, index):
        self.parser.set_seqs("a" * index, "a" * COUNT)
        pause()
        return self.parser.ratio()

    return reading(read, parser=difflib.SequenceMatcher())


# Handles


@pattern()
def handle_deep_in_a_long_list(folder):
    def read(self, index):
        entry = self.shards[index // 24 * 5000]["parts"][0]
        entry["file"] = entry["file"] or open(entry["path"], "rb")  # noqa: SIM115
        return seek_and_read(entry["file"], index)

    path = numbers_file(folder)
    return reading(read, shards=[{"parts": [{"path": path, "file": None}]} for _ in range(6000)])


@pattern()
def handle_in_a_table(folder):
    def read(self, index):
        if index % 2 not in self.files:
            self.files[index % 2] = open(self.path, "rb")  # noqa: SIM115
        return seek_and_read(self.files[index % 2], index)

    return reading(read, files={}, path=numbers_file(folder))


@pattern()
def handle_keyed_by_process(folder):
    def read(self, index):
        if os.getpid() not in self.files:
            self.files[os.getpid()] = open(self.path, "rb")  # noqa: SIM115
        return seek_and_read(self.files[os.getpid()], index)

    return reading(read, files={}, path=numbers_file(folder))


@pattern()
def handle_on_a_dict_subclass(folder):
    class Files(dict):
        def __missing__(self, path):
            self[path] = file = io.BytesIO(path.read_bytes())
            return file

    return reading(
        lambda self, index: seek_and_read(self.files[self.path], index),
        files=Files(),
        path=numbers_file(folder),
    )


@pattern()
def handle_in_a_cached_method(folder):
    class Data(Base):
        @functools.cache  # noqa: B019
        def file(self):
            return io.BytesIO(path.read_bytes())

        def __getitem__(self, index):
            return seek_and_read(self.file(), index)

    path = numbers_file(folder)
    return Data()


CONNECTION = None


@pattern(r"CONNECTION is given an open handle")
def connection_in_a_global(folder):
    with contextlib.closing(sqlite3.connect(folder / "db")) as made, made:
        made.execute("create table if not exists t as select 1 as n")

    def read(self, index):
        global CONNECTION
        if CONNECTION is None:
            CONNECTION = sqlite3.connect(folder / "db")
        return CONNECTION.execute("select n + ? from t", (index,)).fetchone()[0]

    return reading(read)


@pattern(r"Data.files is given an open handle")
def handles_on_the_class(folder):
    class Data(Base):
        files: ClassVar = {}

        def __getitem__(self, index):
            if path not in Data.files:
                Data.files[path] = open(path, "rb")  # noqa: SIM115
            return seek_and_read(Data.files[path], index)

    path = numbers_file(folder)
    return Data()


@functools.lru_cache(8)
def opened(path):
    return io.BytesIO(path.read_bytes())


@pattern("opened is given an open handle")
def handle_in_a_cached_function(folder):
    path = numbers_file(folder)
    return reading(lambda self, index: seek_and_read(opened(path), index))


@pattern(r"dataset.deep\[0\]\['a'\].* is an open BytesIO")
def open_handle_beyond_any_walk(folder):
    file = io.BytesIO(numbers_file(folder).read_bytes())
    deep = [{"a": [[[[file]]]]}] + [None] * 1000
    return reading(lambda s, index: seek_and_read(s.deep[0]["a"][0][0][0][0], index), deep=deep)


# The process


@pattern(r"a name made from os.getpid\(\) \(.*patterns.py:\d+\)")
def scratch_file_named_by_pid(folder):
    def read(self, index):
        np.int64([index]).tofile(f"{folder}/{os.getpid()}")
        pause()
        return np.fromfile(f"{folder}/{os.getpid()}", np.int64)

    return reading(read)


@pattern("getpid")
def scratch_path_joined_from_pid(folder):
    def read(self, index):
        path = folder / ("part" + str(os.getpid()))
        path.write_text(str(index))
        pause()
        return int(path.read_text())

    return reading(read)


@pattern(r"a name made from current_process\(\)")
def scratch_file_named_by_process(folder):
    def read(self, index):
        path = folder / f"{multiprocessing.current_process().name}.txt"
        path.write_text(str(index))
        pause()
        return int(path.read_text())

    return reading(read)


@pattern("redirect")
def captured_output(_):
    def read(self, index):
        with contextlib.redirect_stdout(io.StringIO()) as captured:
            pause()
            print(index)
        return int(captured.getvalue())

    return reading(read)


@pattern("sys.stdout is changed")
def output_silenced_by_hand(_):
    def read(self, index):
        sys.stdout = io.StringIO()
        pause()
        print(index)
        return int(sys.stdout.getvalue())

    return reading(read)


@pattern("catch_warnings")
def warnings_counted(_):
    def read(self, index):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            pause()
            for _ in range(index % 3):
                warnings.warn("odd file", stacklevel=1)
        return len(caught)

    return reading(read)


@pattern("set_default_dtype")
def default_dtype_set_once(_):
    def read(self, index):
        if not self.ready:
            torch.set_default_dtype(torch.float64)
            self.ready = True
        return torch.tensor(index / 7)

    return reading(read, ready=False)


@pattern("chdir")
def folder_changed(folder):
    def read(self, index):
        os.chdir(folder / str(index % 2))
        pause()
        return os.path.basename(os.getcwd())

    for name in "01":
        (folder / name).mkdir(exist_ok=True)
    return reading(read)


@pattern(r"dataset.loop is an open .*Loop")
def loop_kept_on_the_dataset(_):
    def read(self, index):
        return self.loop.run_until_complete(asyncio.sleep(0.0002, index))

    return reading(read, loop=asyncio.new_event_loop())


@pattern()
def loop_made_on_first_use(_):
    def read(self, index):
        self.loop = self.loop or asyncio.new_event_loop()
        return self.loop.run_until_complete(asyncio.sleep(0.0002, index))

    return reading(read, loop=None)


# Harmless


@pattern()
def memo(_):
    def read(self, index):
        try:
            rows = self.cache[index // 8]
        except KeyError:
            rows = self.cache[index // 8] = shard(index // 8)
        return rows[index % 8]

    return reading(read, cache={})


MEMO, CALLS, LOG = {}, 0, []


@pattern()
def global_memo_counter_and_log(_):
    def read(self, index):
        global CALLS
        CALLS += 1
        LOG.append(index)
        self.seen["reads"] += 1
        self.counts[index] += 1
        if len(LOG) % 1000 == 0:
            print(f"process {os.getpid()} has read {CALLS}, on average {np.mean(LOG)}")
        if index not in MEMO:
            MEMO[index] = [index]
        return MEMO[index][0]

    return reading(read, seen=collections.Counter(), counts=np.zeros(COUNT))


@pattern()
def copied_before_it_is_changed(_):
    def read(self, index):
        row = self.rows[index].copy()
        row /= 2
        if self.plot:
            os.chdir("/")
        return row

    return reading(read, rows=np.ones((COUNT, 2)), plot=False)


@pattern()
def slice_of_a_list_changed(_):
    def read(self, index):
        if index > COUNT:
            window = self.items[abs(index) :]
            window[0] = window[0].real
        return self.items[index].numerator

    return reading(read, items=[fractions.Fraction(n) for n in range(COUNT)])


@pattern()
def log_appended_to_by_process(folder):
    def read(self, index):
        with open(f"{folder}/{os.getpid()}.log", "a") as log:
            log.write(f"{index}\n")
        return index

    return reading(read)


@pattern()
def handle_behind_a_lock(folder):
    def read(self, index):
        with lock:
            if not files:
                files.append(io.BytesIO(numbers_file(folder).read_bytes()))
            return seek_and_read(files[0], index)

    files, lock = [], threading.Lock()
    return reading(read)


@pattern()
def handle_for_each_thread(folder):
    def read(self, index):
        if not hasattr(local, "file"):
            local.file = io.BytesIO(path.read_bytes())
        return seek_and_read(local.file, index)

    local, path = threading.local(), numbers_file(folder)
    return reading(read)


@pattern()
def archive_opened_on_first_use(folder):
    def read(self, index):
        if self.archives.get("a") is None:
            self.archives["a"] = zipfile.ZipFile(io.BytesIO((folder / "zip").read_bytes()))
        return int(self.archives["a"].read(str(index)))

    with zipfile.ZipFile(folder / "zip", "w") as archive:
        for index in range(COUNT):
            archive.writestr(str(index), str(index))
    return reading(read, archives={})


@pattern()
def reopened_in_each_process(folder):
    def read(self, index):
        if self.pid != os.getpid():
            self.pid, self.file = os.getpid(), open(self.path, "rb")  # noqa: SIM115
        return seek_and_read(self.file, index) + 0 * get_worker_info().id

    return reading(read, pid=None, path=numbers_file(folder))
