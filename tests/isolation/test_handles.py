"""Handles opened on first use, and handles that a dataset already holds."""

import codecs
import contextlib
import functools
import gc
import gzip
import http.client
import http.server
import io
import mmap
import re
import sqlite3
import tarfile
import tempfile
import threading
import zipfile

import numpy as np
import pytest
from torch.utils.data import get_worker_info

from aioloader import AioLoader
from aioloader._workers.handles import SHARES_ZIP_FILES
from tests.isolation.patterns import pause
from tests.isolation.tools import Meeting, alone, samples
from tests.support import Numbers, Stream, flat, loader_threads, wait_until

COUNT = 24
RECORDS = [b"%04d" % n for n in range(COUNT)]
workers = pytest.mark.parametrize("workers", [None, 4])


@pytest.fixture
def path(tmp_path):
    (tmp_path / "records").write_bytes(b"".join(RECORDS))
    return tmp_path / "records"


@pytest.fixture
def database(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as connection, connection:
        connection.execute("create table t (n, record)")
        connection.executemany("insert into t values (?, ?)", enumerate(RECORDS))
    return tmp_path / "db"


def seek_and_read(file, index, meet=alone):
    file.seek(4 * index)
    meet()
    return file.read(4)


def query(connection, index, meet=alone):
    meet()
    return connection.execute("select record from t where n = ?", (index,)).fetchone()[0]


class Lazy:
    def __init__(self, opener, read=seek_and_read, meet=None):
        self.opener, self.read, self.meet = opener, read, meet or Meeting()
        self.prepare()

    def prepare(self):
        self.handle = None

    def get(self):
        if self.handle is None:
            self.handle = self.opener()
        return self.handle

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.read(self.get(), index, self.meet)


class ByProperty(Lazy):
    @functools.cached_property
    def opened(self):
        return self.opener()

    def get(self):
        return self.opened


class InTable(Lazy):
    key = "file"

    def prepare(self):
        self.table = {}

    def get(self):
        if self.key not in self.table:
            self.table.setdefault(self.key, self.opener())
        return self.table[self.key]


class InSlots(InTable):
    key = 1

    def prepare(self):
        self.table = [None, None]

    def get(self):
        if self.table[self.key] is None:
            self.table[self.key] = self.opener()
        return self.table[self.key]


class BesideSettings(InSlots):
    key = "file"

    def prepare(self):
        self.table = {**dict.fromkeys("abcdefghij", 1), "file": None}


class Shard:
    handle = None


class InHelper(Lazy):
    def prepare(self):
        self.shards = [Shard()]

    def get(self):
        shard = self.shards[0]
        shard.handle = shard.handle or self.opener()
        return shard.handle


@workers
@pytest.mark.parametrize("kind", [Lazy, ByProperty, InHelper])
def test_each_worker_opens_its_own_file_and_closes_it(path, kind, workers):
    descriptors = []

    def opener():
        file = open(path, "rb")  # noqa: SIM115
        descriptors.append(file.raw)
        return file

    assert samples(kind(opener), num_workers=workers) == RECORDS
    wait_until(lambda: not loader_threads())
    assert len(descriptors) >= 2
    assert all(raw.closed for raw in descriptors)


@workers
@pytest.mark.parametrize("kind", [InTable, InSlots, BesideSettings])
def test_a_table_that_turns_out_to_hold_handles_is_unshared(kind, workers):
    dataset = kind(lambda: io.BytesIO(b"".join(RECORDS)), meet=pause)
    before = dataset.table.copy()
    for _ in range(2):
        assert samples(dataset, num_workers=workers) == RECORDS
        wait_until(lambda: not loader_threads())
        assert dataset.table == before


@workers
def test_sqlite_opened_on_first_use(database, workers):
    dataset = Lazy(lambda: sqlite3.connect(database), query)
    for _ in range(2):
        assert samples(dataset, num_workers=workers) == RECORDS
    assert dataset.handle is None


def test_a_workers_connection_is_closed_when_it_ends(database):
    class WithCursor(Lazy):
        def get(self):
            self.cursor = super().get().cursor()
            return self.cursor

    def connect():
        connection = sqlite3.connect(database, isolation_level=None)
        connection.execute("begin")
        return connection

    gc.disable()
    try:
        assert samples(WithCursor(connect, query), num_workers=4) == RECORDS
        wait_until(lambda: not loader_threads())
        with contextlib.closing(sqlite3.connect(database, timeout=0)) as connection:
            connection.execute("begin exclusive")  # refused while any reader is open
    finally:
        gc.enable()


def test_serial_epochs_do_not_inherit_a_dead_threads_connection(database):
    dataset = Lazy(lambda: sqlite3.connect(database), query, alone)
    for _ in range(2):
        assert samples(dataset, isolation="serial") == RECORDS
        wait_until(lambda: not loader_threads())
    assert dataset.handle is None


@workers
def test_memmap_is_read_in_parallel(path, workers):
    table, meet = np.memmap(path, "S4", "r"), Meeting()
    dataset = Lazy(None, lambda table, index, meet: meet() or bytes(table[index]), meet)
    dataset.handle = table
    assert samples(dataset, num_workers=workers) == RECORDS


class Held:
    """Fails if two reads overlap."""

    def __init__(self, handle, read=seek_and_read):
        self.handle, self.read, self.busy = handle, read, threading.Lock()

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        assert self.busy.acquire(blocking=False)
        try:
            return self.read(self.handle, index)
        finally:
            self.busy.release()


class Records(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", "4")
        self.end_headers()
        self.wfile.write(RECORDS[int(self.path[1:])])

    def log_message(self, *args):
        pass


def get(connection, index):
    connection.request("GET", f"/{index}")
    return connection.getresponse().read()


@pytest.fixture(params=["file", "gzip", "temporary", "mmap", "codecs", "tar", "sqlite", "http"])
def held(request, path, database):
    with contextlib.ExitStack() as stack:
        match request.param:
            case "file":
                yield Held(stack.enter_context(open(path, "rb")))
            case "gzip":
                path.write_bytes(gzip.compress(path.read_bytes()))
                yield Held(stack.enter_context(gzip.open(path)))
            case "temporary":
                file = stack.enter_context(tempfile.NamedTemporaryFile())
                file.write(path.read_bytes())
                yield Held(file)
            case "mmap":
                yield Held(
                    stack.enter_context(
                        mmap.mmap(stack.enter_context(open(path, "r+b")).fileno(), 0)
                    )
                )
            case "codecs":  # stands for any library's reader that wraps a file
                yield Held(codecs.EncodedFile(stack.enter_context(open(path, "rb")), "ascii"))
            case "tar":
                with tarfile.open(path, "w") as archive:
                    for number, record in enumerate(RECORDS):
                        member = tarfile.TarInfo(str(number))
                        member.size = 4
                        archive.addfile(member, io.BytesIO(record))
                yield Held(
                    stack.enter_context(tarfile.open(path)),
                    lambda t, i: t.extractfile(str(i)).read(),
                )
            case "sqlite":
                yield Held(
                    stack.enter_context(contextlib.closing(sqlite3.connect(database))), query
                )
            case "http":
                server = stack.enter_context(
                    http.server.ThreadingHTTPServer(("127.0.0.1", 0), Records)
                )
                threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
                stack.callback(server.shutdown)
                connection = http.client.HTTPConnection(*server.server_address)
                yield Held(stack.enter_context(contextlib.closing(connection)), get)


@workers
def test_a_held_handle_is_read_serially_with_one_warning(held, workers):
    loader = AioLoader(held, 2, num_workers=workers, collate_fn=list)
    with pytest.warns(RuntimeWarning, match=r"dataset\.handle.* is an open .*first use") as caught:
        assert flat(loader) == flat(loader) == RECORDS
    assert len(caught) == 1
    assert caught[0].filename.endswith("support.py")  # the caller's line
    wait_until(lambda: not loader_threads())
    assert held[3] == RECORDS[3]


@workers
def test_the_transform_still_runs_in_parallel(held, workers):
    meet = Meeting()
    with pytest.warns(RuntimeWarning, match="serially"):
        got = samples(held, num_workers=workers, transform=lambda record: meet() or int(record))
    assert got == list(range(COUNT))


def test_the_training_loop_may_use_the_handle_between_batches(held):
    got = []
    with pytest.warns(RuntimeWarning, match="serially"):
        for batch in AioLoader(held, 2, num_workers=4, collate_fn=list):
            got += batch
            assert [held[n] for n in range(COUNT)] == RECORDS
    assert got == RECORDS


def test_two_loaders_may_share_a_handle(held):
    with pytest.warns(RuntimeWarning, match="serially"):
        pairs = list(zip(*(AioLoader(held, None) for _ in range(2)), strict=True))
    assert pairs == [(record, record) for record in RECORDS]


class Box:
    def __init__(self, file):
        self.file = file


PLACES = {
    "dataset.handle['a'][0]": (lambda f: {"a": [f]}, lambda h: h["a"][0]),
    "dataset.handle.file": (Box, lambda h: h.file),
    "dataset.handle[0]": (lambda f: [f] * 1000, lambda h: h[0]),
    "dataset.handle[0][1]": (lambda f: [("name", f)] * 1000, lambda h: h[0][1]),
    "dataset.handle[0].file": (lambda f: [Box(f)] * 1000, lambda h: h[0].file),
    "dataset.handle.f": (lambda f: lambda: f, lambda h: h()),
    "dataset.handle.box.file": (lambda f: (lambda box: lambda: box)(Box(f)), lambda h: h().file),
    "dataset.handle.__self__": (lambda f: f.read, lambda h: h.__self__),
}


@pytest.mark.parametrize("place", PLACES)
def test_the_warning_names_the_attribute(path, place):
    hide, find = PLACES[place]
    with open(path, "rb") as file:
        dataset = Held(hide(file), lambda handle, index: seek_and_read(find(handle), index))
        with pytest.warns(RuntimeWarning, match=re.escape(f"{place} is an open BufferedReader")):
            assert samples(dataset, num_workers=4) == RECORDS


def test_a_video_capture_is_known_by_name():
    capture = type("VideoCapture", (), {"__module__": "cv2"})()
    with pytest.warns(RuntimeWarning, match="open VideoCapture"):
        assert samples(Held(capture, lambda _, index: index)) == list(range(COUNT))


def test_a_transform_that_holds_a_handle_runs_serially(path):
    with open(path, "rb") as file, pytest.warns(RuntimeWarning, match="transform"):
        assert samples(Numbers(COUNT), transform=Held(file).__getitem__, num_workers=4) == RECORDS


def test_a_stream_that_holds_a_handle_is_read_once(path):
    with open(path, "rb") as file, pytest.warns(RuntimeWarning, match="serially"):
        assert samples(Stream(COUNT, Held(file).__getitem__), num_workers=4) == RECORDS


def test_handles_that_are_safe_do_not_stop_parallel_reads(path, tmp_path):
    with zipfile.ZipFile(tmp_path / "zip", "w") as archive:
        archive.writestr("a", "a")
    with open(path, "rb") as closed:
        pass
    with open(tmp_path / "log", "w") as log, zipfile.ZipFile(tmp_path / "zip") as archive:
        meet = Meeting()
        dataset = Numbers(4, lambda index: meet() or index)
        dataset.held = [closed, log, archive] if SHARES_ZIP_FILES else [closed, log]
        assert samples(dataset, num_workers=2) == [0, 1, 2, 3]


@pytest.mark.parametrize("held", [False, True], ids=["opened on first use", "held"])
def test_a_zip_file_is_shared_only_where_python_makes_that_safe(tmp_path, held):
    with zipfile.ZipFile(tmp_path / "zip", "w") as archive:
        for index, record in enumerate(RECORDS):
            member = zipfile.ZipInfo(str(index))
            member.extra = b"UT\5\0\1\0\0\0\0"  # a time, as the zip program adds
            archive.writestr(member, record)

    class Members(Numbers):
        archive = None

        def __getitem__(self, index):
            if self.archive is None:
                self.archive = zipfile.ZipFile(tmp_path / "zip")
            return self.archive.read(str(index % COUNT))

    dataset, serial = Members(100 * COUNT), held and not SHARES_ZIP_FILES
    with zipfile.ZipFile(tmp_path / "zip") as archive:
        dataset.archive = archive if held else None
        with pytest.warns(RuntimeWarning, match="serially") if serial else contextlib.nullcontext():
            assert samples(dataset, num_workers=8, batch_size=50) == 100 * RECORDS


@pytest.mark.parametrize("settings", [{"num_workers": 0}, {"isolation": "serial"}])
def test_no_warning_where_serial_reads_were_asked_for(held, settings):
    assert samples(held, **settings) == RECORDS


def test_copy_isolation_lets_worker_init_fn_reopen_the_handle(path):
    def reopen(_):
        get_worker_info().dataset.handle = open(path, "rb")  # noqa: SIM115

    dataset = Lazy(None)
    with open(path, "rb") as dataset.handle:
        assert samples(dataset, num_workers=4, isolation="copy", worker_init_fn=reopen) == RECORDS
        wait_until(lambda: not loader_threads())
        assert not dataset.handle.closed


def test_a_held_handle_rules_out_abandoning_a_read(path):
    with open(path, "rb") as file, pytest.raises(ValueError, match="cannot be timed out"):
        samples(Held(file), sample_timeout=5)
