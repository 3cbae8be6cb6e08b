"""Downloads from a server that is slow or fails, and the cache."""

import itertools
import logging
import os
import random
import threading
from datetime import timedelta

import pytest
from obstore.store import HTTPStore, LocalStore

from aioloader import AioLoader
from aioloader.datasets import ObjectFolder, Shards
from tests.integration.shard_files import loader_of, numbers_in, samples_in, write, write_many
from tests.resuming import stored
from tests.store import FileStore
from tests.support import PATIENCE, flat, run_script, start_script


def impatient(server):
    """obstore waits 0.1 s and more between its attempts by default."""
    pause = timedelta(milliseconds=1)
    backoff = {"init_backoff": pause, "max_backoff": 2 * pause, "base": 2}
    retries = {"max_retries": 4, "backoff": backoff, "retry_timeout": timedelta(seconds=PATIENCE)}
    return HTTPStore(server.url, client_options={"allow_http": True}, retry_config=retries)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_the_first_batch_of_10000_shards_needs_only_the_first_few(tmp_path):
    write(tmp_path / "0000.tar", range(200))
    asked = itertools.count()
    with FileStore(tmp_path, latency=lambda: 0 * next(asked)) as server:
        shards = Shards(f"{server.url}/{{0000..9999}}.tar")
        assert next(asked) == 0
        assert next(iter(loader_of(shards, num_workers=0))) == [0, 1, 2, 3]
    assert next(asked) < 40


def test_several_files_download_at_once(tmp_path):
    together = threading.Barrier(6, timeout=PATIENCE)
    name = write_many(tmp_path, "tar", [2] * 6)
    with FileStore(tmp_path, latency=lambda: 0 * together.wait()) as server:
        assert numbers_in(f"{server.url}/{name}") == list(range(12))


def test_only_the_wanted_columns_are_downloaded(tmp_path):
    path = write(tmp_path / "x.parquet", range(200), size=10_000, group=50)
    with FileStore(tmp_path) as server:
        assert samples_in(f"{server.url}/x.parquet", columns=["n"]) == [
            {"n": n} for n in range(200)
        ]
        assert server.downloaded() < path.stat().st_size / 20


@pytest.mark.parametrize("suffix", ["tar", "parquet", "jsonl.gz"])
def test_faults_and_latency_change_nothing(tmp_path, suffix):
    name, dice = write_many(tmp_path, suffix, [40] * 6, size=5000, group=20), random.Random(0)
    faults = {1: "truncate", 2: "503", 3: "reset", 5: "truncate"}
    with FileStore(tmp_path, lambda _, n: faults.get(n), lambda: dice.random() / 100) as server:
        assert numbers_in(Shards(name, store=impatient(server))) == list(range(240))
        assert min(server.faults[fault] for fault in faults.values()) >= 6


def test_a_broken_connection_goes_on_from_its_offset(tmp_path):
    write(tmp_path / "x.tar", range(20), size=5000)
    with FileStore(tmp_path, lambda name, attempt: "truncate") as server:
        assert numbers_in(Shards("x.tar", store=impatient(server))) == list(range(20))
        offsets = [offset for _, offset, _ in server.ranges]
    assert len(offsets) > 10 and offsets.count(0) <= 2


@pytest.mark.parametrize(
    ("fault", "error"), [("503", OSError), ("403", PermissionError), (None, FileNotFoundError)]
)
def test_a_store_that_fails_is_not_a_bad_file_to_skip(tmp_path, fault, error):
    write(tmp_path / "0.tar", range(4))
    if fault:
        write(tmp_path / "1.tar", range(4))
    with FileStore(tmp_path, lambda name, _: fault if name == "1.tar" else None) as server:
        shards = Shards("{0,1}.tar", store=impatient(server), retry_for=0.1)
        batches = iter(loader_of(shards, on_error="drop"))
        assert next(batches) == [0, 1, 2, 3]
        with pytest.raises(error, match=r"1\.tar"):
            next(batches)
        batches.close()


def test_a_state_saved_after_an_outage_has_lost_nothing(tmp_path):
    name, down = write_many(tmp_path, "tar", [6, 6, 6]), {"01.tar": "503"}
    with FileStore(tmp_path, lambda name, _: down.get(name)) as server:
        loader, seen = loader_of(Shards(name, store=impatient(server), retry_for=0.1)), []
        with pytest.raises(OSError, match="503"):
            for batch in loader:
                seen += batch
        down.clear()
        loader.load_state_dict(stored(loader))
        assert seen + flat(loader) == list(range(18))


def test_a_file_that_changes_is_refused_while_it_is_read_and_on_resume(tmp_path):
    write(tmp_path / "x.tar", range(300), size=20_000)
    with FileStore(tmp_path) as server:
        shards = Shards(f"{server.url}/x.tar")
        loader = loader_of(shards, max_buffer_bytes=1 << 20, on_error="drop")
        next(batches := iter(loader))
        state = stored(loader)
        write(tmp_path / "new.tar", range(1, 301), size=20_000).rename(tmp_path / "x.tar")
        with pytest.raises(RuntimeError, match=r"x\.tar changed"):
            list(batches)
        loader.load_state_dict(state)
        with pytest.raises(RuntimeError, match=r"x\.tar has changed"):
            list(loader)


@pytest.mark.parametrize("suffix", ["tar", "parquet", "jsonl"])
@pytest.mark.parametrize("first", [1000, 1], ids=["same layout", "another"])
def test_a_local_file_that_is_rewritten_in_place_is_refused(tmp_path, suffix, first):
    path = write(tmp_path / f"x.{suffix}", range(2000, 2300), size=20_000)
    batches = iter(loader_of(Shards(path), num_workers=0, on_error="drop"))
    seen = next(batches)
    write(path, range(first, first + 300), size=20_000)
    with pytest.raises(RuntimeError, match=rf"x\.{suffix} changed"):
        for batch in batches:
            seen += batch
    assert seen == list(range(2000, 2000 + len(seen)))


def test_without_an_etag_a_resume_knows_a_file_by_its_contents(tmp_path):
    write(tmp_path / "x.tar", range(9))
    with FileStore(tmp_path) as server:
        server.versions = False
        loader = loader_of(Shards(f"{server.url}/x.tar"))
        next(iter(loader))
        loader.load_state_dict(state := stored(loader))
        assert flat(loader) == list(range(4, 9))
        write(tmp_path / "x.tar", range(1, 10))
        (loader := loader_of(loader.dataset)).load_state_dict(state)
        with pytest.raises(RuntimeError, match=r"x\.tar has changed"):
            list(loader)


def test_it_stops_with_a_download_stuck_for_ever(tmp_path):
    name = write_many(tmp_path, "tar", [8, 8])
    with FileStore(tmp_path, lambda name, _: "hang" if name == "01.tar" else None) as server:
        loader = loader_of(Shards(f"{server.url}/{name}"), timeout=0.3)
        with loader, pytest.raises(RuntimeError, match="timed out"):
            list(loader)
        assert loader.stats().abandoned_threads == 0


@pytest.fixture
def server(tmp_path):
    (tmp_path / "data").mkdir()
    with FileStore(tmp_path / "data") as server:
        yield server


@pytest.mark.parametrize("suffix", ["tar", "parquet", "jsonl.gz"])
def test_a_second_epoch_downloads_nothing_until_a_file_changes(server, tmp_path, suffix):
    source = f"{server.url}/{write_many(server.folder, suffix, [60, 60], size=30_000)}"

    def epoch(seed):
        return sorted(numbers_in(Shards(source, cache=tmp_path / "c"), shuffle=True, seed=seed))

    assert epoch(0) == list(range(120)) and server.downloaded()
    assert epoch(1) == list(range(120)) and not server.downloaded()
    write(server.folder / f"01.{suffix}", range(200, 260), size=30_000)
    assert epoch(2) == [*range(60), *range(200, 260)]
    assert {name for name, _, _ in server.ranges} == {f"01.{suffix}"}


def test_the_cache_notices_a_local_file_with_the_same_size_and_mtime(tmp_path):
    (path := tmp_path / "data" / "a" / "x.jsonl").parent.mkdir(parents=True)
    for text in "12":
        path.write_text(text)
        os.utime(path, (1, 1))
        cache = {"cache": tmp_path / "cache"}
        assert samples_in(path, **cache) == [int(text)]
        assert samples_in(path.name, store=LocalStore(path.parent), **cache) == [int(text)]
        folder = ObjectFolder(tmp_path / "data", keys=["a/x.jsonl"], **cache)
        assert [data for data, _ in AioLoader(folder, None, collate_fn=tuple)] == [text.encode()]


def test_ranks_share_a_cache_and_keep_to_its_limit(server, tmp_path):
    source = f"{server.url}/{write_many(server.folder, 'tar', [20] * 16, size=20_000)}"
    cache, limit, seen = tmp_path / "cache", 2 << 20, []

    def rank(number):
        shards = Shards(source, cache=cache, cache_bytes=limit)
        seen.extend(numbers_in(shards, shard=(number, 4), even=False))

    threads = [threading.Thread(target=rank, args=[number]) for number in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert sorted(seen) == list(range(320))
    assert limit / 2 < size_of(cache) <= limit


def test_damaged_entries_are_not_served(server, tmp_path):
    source = f"{server.url}/{write_many(server.folder, 'tar', [5] * 4)}"
    shards = Shards(source, cache=tmp_path / "cache")
    numbers_in(shards)
    cut, zeroed, swapped, other = (tmp_path / "cache").glob("*/??/*")
    cut.write_bytes(cut.read_bytes()[:1000])
    zeroed.write_bytes(bytes(zeroed.stat().st_size))
    swapped.write_bytes(other.read_bytes())
    server.downloaded()
    assert numbers_in(shards) == list(range(20))
    assert len(server.ranges) == 3


def test_the_cache_survives_a_kill_in_the_middle_of_a_write(server, tmp_path):
    source = f"{server.url}/{write_many(server.folder, 'tar', [5] * 6)}"
    script = """
        import itertools, os, signal, sys
        from aioloader.datasets import Shards

        def die(event, arguments, renames=itertools.count()):
            if event == "os.rename" and "incoming" in str(arguments[0]) and next(renames) == 2:
                os.truncate(arguments[0], 100)
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(die)
        list(Shards(sys.argv[1], cache="cache"))
    """
    with start_script(script, tmp_path, source) as process:
        process.communicate()
    assert process.returncode == -9
    shards = Shards(source, cache=tmp_path / "cache")
    for downloads in (4, 0):
        server.downloaded()
        assert numbers_in(shards) == list(range(30))
        assert len(server.ranges) == downloads


def test_reading_goes_on_when_the_disk_is_full(server, tmp_path):
    source = f"{server.url}/{write_many(server.folder, 'tar', [5, 50, 50, 5], size=2000)}"
    script = """
        import resource, sys
        from aioloader.datasets import Shards

        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        shards = Shards(sys.argv[1], cache="cache")
        for _ in range(2):
            assert [int(sample["cls"]) for sample in shards] == list(range(110))
    """
    assert run_script(script, tmp_path, source)[1].count("without adding to the cache") == 1
    assert [server.requests[f"{n:02}.tar"] for n in range(4)] == [1, 2, 2, 1]
    assert size_of(tmp_path / "cache") < 100_000


def test_object_folder_has_the_cache_too(server, tmp_path, caplog):
    keys = ["cat/1.txt", "dog/é %2e.txt"]
    for key in keys:
        (server.folder / key).parent.mkdir()
        (server.folder / key).write_text(key)
    folder = ObjectFolder(impatient(server), keys=keys, cache=tmp_path / "cache")

    def epoch():
        return [data.decode() for data, _ in AioLoader(folder, None, collate_fn=tuple)]

    assert epoch() == keys and server.downloaded()
    assert epoch() == keys and not server.downloaded()
    (server.folder / keys[0]).write_text("new")
    assert epoch() == ["new", keys[1]]
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
