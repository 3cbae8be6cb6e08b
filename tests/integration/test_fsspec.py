"""Stores that are reached through fsspec: its own file systems, and a Hub on loopback."""

import hashlib
import itertools
import json
import os
import pickle
import threading
import uuid
import warnings
import zipfile
from urllib.parse import parse_qs, unquote, urlsplit

import fsspec
import numpy as np
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.local import LocalFileSystem
from huggingface_hub import close_session, constants

from aioloader.datasets import Shards, Tokens
from tests.integration.shard_files import loader_of, numbers_in, write
from tests.integration.web import Web, file_reply
from tests.resuming import stored
from tests.support import flat

TOKEN = "hf_sesame"


class Hub:
    """The part of the Hub's API that lists and serves one private dataset, `org/name`.

    A download is redirected to another server, as that of a large file is.
    """

    def __init__(self):
        self.revisions, self.cdn, self.refusals = {"main": {}}, None, 0

    def __call__(self, request):
        if request.headers["Authorization"] != f"Bearer {TOKEN}":
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if self.refusals:
            self.refusals -= 1
            return 503, {}, b""
        action, revision, path = self.place(request)
        if (files := self.revisions.get(revision)) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if action == "resolve" and path in files:
            return 302, {"Location": self.cdn.url + request.target}, b""
        if action in ("", "revision"):
            return 200, {}, json.dumps({"id": "org/name", "sha": "0" * 40}).encode()
        if action != "tree" or not (entries := self.tree(files, path and f"{path}/")):
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        return 200, {}, json.dumps(entries).encode()

    def deliver(self, request):
        _, revision, path = self.place(request)
        return file_reply(request, self.revisions[revision][path])

    def place(self, request):
        steps = urlsplit(request.target).path.partition("/datasets/org/name/")[2].split("/", 2)
        action, revision, path = map(unquote, [*steps, "", ""][:3])
        return action, revision or "main", path

    def tree(self, files, folder):
        entries = {}
        for path, body in files.items():
            if path.startswith(folder):
                name, deeper, _ = path.removeprefix(folder).partition("/")
                kind, oid = "directory" if deeper else "file", hashlib.sha1(body).hexdigest()
                entries[name] = {"type": kind, "path": folder + name, "size": len(body), "oid": oid}
        return list(entries.values())


@pytest.fixture
def hub(monkeypatch):
    with Web(hub := Hub()) as hub.api, Web(hub.deliver) as hub.cdn:
        # The library derives both of these from HF_ENDPOINT when it is imported.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.api.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.api.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield hub
        close_session()


@pytest.fixture
def ftp(tmp_path):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # for asyncore
        from pyftpdlib.authorizers import DummyAuthorizer
        from pyftpdlib.handlers import FTPHandler
        from pyftpdlib.ioloop import IOLoop
        from pyftpdlib.servers import FTPServer

    (tmp_path / "ftp").mkdir()
    authorizer = DummyAuthorizer()
    authorizer.add_user("me", "hunter2", str(tmp_path / "ftp"))
    handler = type("Handler", (FTPHandler,), {"authorizer": authorizer, "auth_failed_timeout": 0})
    server, over = FTPServer(("127.0.0.1", 0), handler, IOLoop()), threading.Event()

    def serve():
        while not over.is_set():
            server.ioloop.loop(0.01, blocking=False)
        server.close_all()

    (thread := threading.Thread(target=serve)).start()
    yield f"ftp://me:hunter2@127.0.0.1:{server.address[1]}"
    over.set()
    thread.join()


class OnArrow(ArrowFSWrapper):
    """`hdfs://` is this wrapper around pyarrow's Hadoop client. Here it is around a disk."""

    def __init__(self, **options):
        super().__init__(pyarrow.fs.LocalFileSystem(), **options)


@pytest.fixture(params=["hf", "memory", "local", "arrow", "ftp"])
def place(request, tmp_path):
    """A folder's URL, and `put(name, body)`."""
    if request.param == "hf":
        files = request.getfixturevalue("hub").revisions["main"]
        return "hf://datasets/org/name", files.__setitem__
    if request.param == "memory":
        url = f"memory://{uuid.uuid4().hex}"
        return url, lambda name, body: fsspec.filesystem("memory").pipe(f"{url}/{name}", body)

    def put(name, body):
        (path := tmp_path / request.param / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(body)

    fsspec.register_implementation("arrow", OnArrow, clobber=True)
    local = f"{request.param}://{tmp_path}/{request.param}"
    return request.getfixturevalue("ftp") if request.param == "ftp" else local, put


@pytest.fixture
def body_of(tmp_path):
    return lambda suffix, *args, **options: write(
        tmp_path / f"x.{suffix}", *args, **options
    ).read_bytes()


@pytest.mark.parametrize("suffix", ["tar", "parquet"])
def test_globs_resume_the_cache_and_the_check_for_changes(place, body_of, tmp_path, suffix):
    url, put = place
    for number, name in enumerate(["a b/0", "a b/deep/1", "é/2"]):
        put(f"{name}.{suffix}", body_of(suffix, range(6 * number, 6 * number + 6)))
    put(f".hidden/3.{suffix}", b"")
    glob = f"{url}/**/*.{suffix}"
    assert numbers_in(f"{url}/{{a b/0,é/2}}.{suffix}") == [*range(6), *range(12, 18)]
    assert numbers_in(f"{url}/a*/*.{suffix}") == list(range(6))
    loader = loader_of(pickle.loads(pickle.dumps(Shards(glob, cache=tmp_path / "cache"))))
    list(itertools.islice(loader, 2))
    loader.load_state_dict(state := stored(loader))
    assert flat(loader) == list(range(8, 18))
    assert "hunter2" not in f"{state} {loader.dataset}" and TOKEN not in str(state)
    assert list((tmp_path / "cache").glob("*/??/*"))

    put(f"a b/0.{suffix}", body_of(suffix, range(100, 120)))
    assert numbers_in(loader.dataset) == [*range(100, 120), *range(6, 18)]
    with pytest.raises(FileNotFoundError, match="no file matches"):
        Shards(f"{url}/*.absent")
    with pytest.raises(FileNotFoundError, match="absent"):
        Shards(f"{url}/absent/*.{suffix}")
    with pytest.raises(FileNotFoundError, match=rf"absent\.{suffix}"):
        list(Shards(f"{url}/absent.{suffix}"))


def test_a_file_that_changes_is_refused_while_it_is_read_and_on_resume(place, body_of):
    url, put = place
    put("x.tar", body_of("tar", range(150), size=20_000))
    loader = loader_of(Shards(f"{url}/*.tar"), max_buffer_bytes=1 << 20)
    next(batches := iter(loader))
    state = stored(loader)
    put("x.tar", body_of("tar", range(1, 152), size=20_000))
    with pytest.raises(RuntimeError, match=r"x\.tar changed"):
        list(batches)
    with pytest.raises((ValueError, RuntimeError), match="changed"):
        (loader := loader_of(Shards(f"{url}/*.tar"))).load_state_dict(state)
        list(loader)


def test_tokens(place):
    url, put = place
    put("a.bin", np.arange(100, dtype="uint16").tobytes())
    assert Tokens(f"{url}/*.bin", 3, dtype="uint16")[20].tolist() == [60, 61, 62]


def test_files_in_an_archive(tmp_path, body_of):
    for number in range(2):
        with zipfile.ZipFile(tmp_path / f"{number}.zip", "w") as archive:
            archive.writestr("a.jsonl", body_of("jsonl", [number]))
    assert numbers_in([f"zip://*.jsonl::{tmp_path}/{number}.zip" for number in range(2)]) == [0, 1]


def test_a_refused_login_is_not_shown(ftp):
    with pytest.raises(PermissionError, match="530") as caught:
        Shards(ftp.replace("hunter2", "hunter3") + "/*.tar")
    assert "hunter" not in str(caught.value) and caught.value.__context__ is None


def test_an_ftp_login_is_decoded(ftp, tmp_path):
    write(tmp_path / "ftp" / "a.jsonl", [1, 2])
    assert numbers_in(ftp.replace("me:hunter2", "%6De:hunter%32") + "/*.jsonl") == [1, 2]


def test_a_file_that_an_ftp_server_cannot_send_is_no_outage(ftp, tmp_path):
    (tmp_path / "ftp" / "a.jsonl").symlink_to("gone")
    with pytest.raises(FileNotFoundError):
        list(Shards(f"{ftp}/a.jsonl", retry_for=1))
    system = Shards(f"{ftp}/a.jsonl")._catalog[0].store
    with pytest.raises(FileNotFoundError, match="550"):
        system.call(lambda client, path: client.ftp.retrbinary(f"RETR {path}", print), "host/no")


def test_a_missing_archive_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"the archive \S*no\.zip: it does not exist") as e:
        Shards(f"zip://*.jsonl::{tmp_path}/no.zip")
    assert "glob" not in str(e.value)


@pytest.mark.parametrize("revision", ["v1", "refs%2Fconvert%2Fparquet", "refs/convert/parquet"])
def test_a_revision_on_the_hub(hub, body_of, revision):
    hub.revisions["main"]["data/a.parquet"] = body_of("parquet", [1])
    hub.revisions[unquote(revision)] = {"data/a.parquet": body_of("parquet", [2])}
    assert numbers_in(f"hf://datasets/org/name@{revision}/**/*.parquet") == [2]
    assert not any(request.headers["Authorization"] for request in hub.cdn.seen)
    with pytest.raises(FileNotFoundError, match="revision not found"):
        Shards("hf://datasets/org/name@other/*.parquet")


def test_the_hub_without_its_token(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(FileNotFoundError, match="repository not found") as caught:
        Shards("hf://datasets/org/name/*.parquet")
    assert "hf_wrong" not in str(caught.value)


def test_the_hub_is_asked_little_and_only_for_the_wanted_columns(hub, body_of):
    body = hub.revisions["main"]["a.parquet"] = body_of(
        "parquet", range(200), size=10_000, group=50
    )
    hub.refusals = 2
    shards = Shards("hf://datasets/org/name/*.parquet", columns=["n"])
    hub.refusals = 2
    hub.api.seen.clear()
    assert list(shards) == [{"n": n} for n in range(200)]
    spans = [request.headers["Range"][6:].split("-") for request in hub.cdn.seen[1:]]
    assert sum(int(last) - int(first) for first, last in spans) < len(body) / 20
    assert len(hub.api.seen) == 2 + 2


def webhdfs(request, files):
    """Answers as the WebHDFS REST API is documented to."""

    def status(name):
        size = len(files[name])
        return {"pathSuffix": name, "type": "FILE", "length": size, "modificationTime": 1}

    _, _, path, query, _ = urlsplit(request.target)
    name, asked = path.rpartition("/")[2], {k: v for k, (v,) in parse_qs(query).items()}
    if asked["op"] == "OPEN" and "datanode" not in asked:
        return (
            307,
            {"Location": f"http://{request.headers['Host']}{request.target}&datanode=1"},
            b"",
        )
    if asked["op"] == "OPEN":
        return 200, {}, files[name][int(asked["offset"]) :][: int(asked["length"])]
    if asked["op"] == "GETFILESTATUS":
        return 200, {}, json.dumps({"FileStatus": status(name)}).encode()
    return 200, {}, json.dumps({"FileStatuses": {"FileStatus": [*map(status, files)]}}).encode()


def test_webhdfs_that_goes_down_meanwhile(body_of):
    files, count = {"a.tar": body_of("tar", range(9))}, itertools.count()

    def answer(request):
        return (503, {}, b"<html>") if next(count) in (3, 4, 5) else webhdfs(request, files)

    with Web(answer) as server:
        loader = loader_of(Shards(server.url.replace("http", "webhdfs") + "/data/*.tar"))
        assert flat(loader) == list(range(9))
        assert loader.stats().retries == 3


def test_nothing_past_a_range_is_downloaded():
    with Web(lambda request: webhdfs(request, {"a.bin": bytes(1 << 20)})) as server:
        tokens = Tokens(server.url.replace("http", "webhdfs") + "/a.bin", 10, dtype="uint8")
        assert tokens[3].tolist() == [0] * 10
    asked = [parse_qs(urlsplit(each.target).query) for each in server.seen]
    assert [(q["offset"], q["length"]) for q in asked if "datanode" in q] == [(["30"], ["10"])]


def test_a_token_from_fsspecs_configuration_is_not_shown(monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "webhdfs", {"token": "sesame"})
    with Web(None) as server:
        url = server.url.replace("http", "webhdfs")
    with pytest.raises(OSError, match="ConnectionError") as caught:
        Shards(f"{url}/*.tar")
    assert "sesame" not in str(caught.value)


class LikeHdfsNative(LocalFileSystem):
    """A disk with the field names and errors of the hdfs-native package."""

    protocol = "native"

    @classmethod
    def _strip_protocol(cls, path):
        return urlsplit(path).path

    def info(self, path, **options):
        info = super().info(path, **options)
        kept = {name: info[name] for name in ("name", "size", "type")}
        return {**kept, "modification_time": info["mtime"]}

    def _open(self, path, *args, **options):
        if "private" in path:
            trace = "\tat org.apache.hadoop.hdfs.Server.run(Server.java:1)\n" * 50
            raise RuntimeError(f"AccessControlException: Permission denied: user=guest\n{trace}")
        return super()._open(path, *args, **options)


@pytest.fixture
def native(tmp_path):
    fsspec.register_implementation("native", LikeHdfsNative, clobber=True)
    return f"native://{tmp_path}"


def test_a_change_at_the_same_size_is_seen_however_the_date_is_spelt(native, tmp_path):
    os.utime(write(tmp_path / "a.tar", range(9)), (1, 1))
    next(iter(loader := loader_of(Shards(f"{native}/*.tar"))))
    state = stored(loader)
    write(tmp_path / "a.tar", range(1, 10))
    with pytest.raises(ValueError, match="changed"):
        loader_of(Shards(f"{native}/*.tar")).load_state_dict(state)


def test_refused_access_fails_at_once_whatever_its_type(native, tmp_path):
    write(tmp_path / "private.tar", [0])
    with pytest.raises(PermissionError, match="user=guest") as caught:
        list(Shards(f"{native}/*.tar", retry_for=5))
    assert len(str(caught.value)) < 1000


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("hg://datasets/a.tar", "neither obstore nor fsspec knows hg://"),
        ("simplecache::memory://a.tar", "pass cache="),
        ("memory://a.tar?token=sesame", "seems to hold options"),
    ],
)
def test_a_url_that_cannot_be_used(url, message):
    with pytest.raises(ValueError, match=message) as caught:
        Shards(url)
    assert "sesame" not in str(caught.value)


@pytest.mark.parametrize("scheme", ["", "local://"])
def test_parquet_wildcards_pass_over_folders_with_an_underscore(tmp_path, scheme):
    root = tmp_path / "_out"
    for number, folder in enumerate(["", "a", "_temporary/0", "a/_delta_log"]):
        (root / folder).mkdir(parents=True, exist_ok=True)
        write(root / folder / "part.parquet", [number])
    expected = sorted(pq.read_table(root)["n"].to_pylist())
    assert sorted(numbers_in(f"{scheme}{root}/**/*.parquet")) == expected == [0, 1]
    assert numbers_in(f"{scheme}{root}/_*/*/*.parquet") == [2]
    assert numbers_in(f"{scheme}{root}/*/_delta_log/*.parquet") == [3]
    write(root / "_temporary" / "a.tar", [4])
    assert numbers_in(f"{scheme}{root}/**/*.tar") == [4]
    (root / "_temporary").rename(root / "_c0=1")
    assert sorted(numbers_in(f"{scheme}{root}/**/*.parquet")) == [0, 1, 2]
