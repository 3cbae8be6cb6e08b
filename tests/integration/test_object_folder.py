import http.server
import pickle
import threading
import traceback
import uuid

import boto3
import pytest
from obstore.store import AzureStore, GCSStore, HTTPStore, MemoryStore, S3Store
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

from aioloader import AioLoader
from aioloader.datasets import ObjectFolder
from tests.support import run_script

IMAGES = [
    "cat/b.jpg",
    "cat/a b.JPG",
    "cat/été.jpg",
    "cat/100%.jpg",
    "cat/a%20b.jpg",
    "cat/a+b.png",
    "cat/#1?.jpg",
    "cat/a/z.jpg",
    "cat/a/b/c.jpg",
    "cat/a b/y.jpg",
    "cat-2/x.jpg",
    "Dog é+%/1.jpg",
    "Dog é+%/10.jpg",
    "Dog é+%/2.jpg",
]
SECRET, TOKEN = "very/secret+key", "private-session-token"


def write(folder, keys):
    for key in keys:
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        (folder / key).write_bytes(key.encode())


def read(dataset):
    return list(AioLoader(dataset, batch_size=None, collate_fn=lambda sample: sample))


@pytest.fixture
def bucket(s3_endpoint, monkeypatch):
    """Returns `put(keys, prefix)`, which uploads and gives the prefix's URL."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_endpoint)
    monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
    client, name = boto3.client("s3", endpoint_url=s3_endpoint), uuid.uuid4().hex
    client.create_bucket(Bucket=name)

    def put(keys, prefix="data"):
        for key in keys:
            body = b"" if key.endswith(("/", "$")) or not key else key.encode()
            client.put_object(Bucket=name, Key=f"{prefix}/{key}", Body=body)
        return f"s3://{name}/{prefix}"

    yield put
    client.close()


@pytest.fixture(params=["local", "s3"])
def place(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("bucket")
    (tmp_path / "data").mkdir()
    return lambda keys: write(tmp_path / "data", keys) or tmp_path / "data"


@pytest.fixture
def refusing_server():
    """Answers 403 and echoes the request, as S3 does for a bad signature."""

    class Refuse(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = (
                f"<?xml version='1.0'?><Error><Code>AccessDenied</Code><Message>no {TOKEN}"
                f"</Message><CanonicalRequest>{self.headers}</CanonicalRequest></Error>"
            ).encode()
            self.send_response(403)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Refuse) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()
        thread.join()


def test_classes_order_and_bytes_are_image_folders(place, tmp_path):
    keys = [*IMAGES, "cat/notes.txt", "top.jpg"]
    write(tmp_path / "reference", keys)
    reference = ImageFolder(tmp_path / "reference", loader=lambda path: path)
    folder = ObjectFolder(place(keys), extensions=["jpg", ".PNG"])
    assert folder.classes == reference.classes
    assert folder.class_to_idx == reference.class_to_idx
    assert folder.targets == reference.targets
    assert read(folder) == [
        (path.partition("reference/")[2].encode(), label) for path, label in reference
    ]


def test_flat_prefix_has_no_labels(place):
    folder = ObjectFolder(place(["b.bin", "a.bin", ".DS_Store"]))
    assert (folder.classes, folder.targets) == ([], None)
    assert read(folder) == [b"a.bin", b"b.bin"]


def test_hidden_files_and_folders_are_left_out(place):
    folder = ObjectFolder(place(["a/1.jpg", "a/._1.jpg", "a/.cache/2.jpg", ".git/3.jpg"]))
    assert (folder.keys, folder.classes) == (["a/1.jpg"], ["a"])


def test_a_class_without_samples_keeps_its_number(place):
    folder = ObjectFolder(place(["a/1.txt", "b/1.jpg"]), extensions=".jpg")
    assert read(folder) == [(b"b/1.jpg", 1)]


def test_objects_mostly_outside_class_folders_are_reported(place):
    with pytest.warns(UserWarning, match="2 of the 3 objects"):
        assert ObjectFolder(place(["1.jpg", "2.jpg", "thumbs/1.jpg"])).keys == ["thumbs/1.jpg"]


def test_folder_markers_are_not_samples(bucket):
    markers = ["", "a/", "a/empty/", "a/v1.0/", "b/", "c_$folder$"]
    folder = ObjectFolder(bucket([*markers, "a/v1.0/1.jpg", "c/1.jpg"]))
    assert folder.classes == ["a", "b", "c"]
    assert read(folder) == [(b"a/v1.0/1.jpg", 0), (b"c/1.jpg", 2)]


def test_prefix_is_literal_and_ends_at_a_slash(bucket):
    bucket(["a/other.jpg"], prefix="é %20+#1b")
    url = bucket(["a/1.jpg"], prefix="é %20+#1")
    assert read(ObjectFolder(url)) == read(ObjectFolder(url + "/")) == [(b"a/1.jpg", 0)]


def test_listing_of_more_than_one_page(bucket, s3_endpoint):
    url = bucket([])
    keys = [f"{i % 3}/{i:04}.bin" for i in range(1010)]
    store = S3Store.from_url(url)
    for key in keys:
        store.put(key, b"x")
    assert ObjectFolder(url).keys == sorted(keys)


def test_keys_replace_the_listing_and_keep_their_order(place):
    folder = ObjectFolder(place(IMAGES), keys=iter(["cat/100%.jpg", "Dog é+%/1.jpg", "cat/no.jpg"]))
    assert read(Subset(folder, [0, 1])) == [(b"cat/100%.jpg", 1), ("Dog é+%/1.jpg".encode(), 0)]
    with pytest.raises(FileNotFoundError, match=r"cannot read 'cat/no.jpg'.*does not exist"):
        read(folder)


def test_it_pickles(place):
    folder = ObjectFolder(place(IMAGES))
    assert read(pickle.loads(pickle.dumps(folder))) == read(folder)


async def test_configured_store_with_a_transform(bucket, s3_endpoint):
    name = bucket(["a/1.jpg", "b/22.jpg"]).split("/")[2]
    store = S3Store(name, prefix="data", endpoint=s3_endpoint, client_options={"allow_http": True})
    loader = AioLoader(ObjectFolder(store), 2, transform=lambda s: (len(s[0]), s[1]), retries=3)
    assert [[part.tolist() for part in batch] async for batch in loader] == [[[7, 8], [0, 1]]]


def test_relative_path_survives_a_change_of_folder(tmp_path, monkeypatch):
    write(tmp_path / "data", ["a/1.jpg"])
    monkeypatch.chdir(tmp_path)
    stored = pickle.dumps(ObjectFolder("data"))
    monkeypatch.chdir(tmp_path / "data")
    assert read(pickle.loads(stored)) == read(ObjectFolder((tmp_path / "data").as_uri()))


def test_gcs_and_azure_urls_make_their_stores(monkeypatch):
    monkeypatch.setenv("GOOGLE_SKIP_SIGNATURE", "true")
    monkeypatch.setenv("AZURE_SKIP_SIGNATURE", "true")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "account")
    for url, kind in [("gs://bucket/a b", GCSStore), ("az://container/a b", AzureStore)]:
        folder = ObjectFolder(url, keys=["1.jpg"])  # with keys, no request is made
        assert (type(folder.store), folder.store.prefix) == (kind, "a b")
        assert kind.__name__ in repr(pickle.loads(pickle.dumps(folder)))


def test_missing_bucket(bucket):
    with pytest.raises(FileNotFoundError, match=r"cannot list .*absent.*does not exist"):
        ObjectFolder("s3://absent/data")


def test_nothing_to_read(place):
    with pytest.raises(FileNotFoundError, match="it is empty; check the prefix"):
        ObjectFolder(place([]))
    with pytest.raises(FileNotFoundError, match=r"none of its 1 objects ends in \('.png',\)"):
        ObjectFolder(place(["a/1.jpg"]), extensions="png")


def assert_tells_no_secret(error):
    text = "".join(traceback.format_exception(error))
    assert error.__context__ is None
    assert not [part for part in (SECRET, TOKEN, "Signature=") if part in text], text


@pytest.mark.parametrize("keys", [None, ["a/1.jpg"]])
@pytest.mark.parametrize("configured", [False, True])
def test_refused_access(refusing_server, monkeypatch, keys, configured):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{refusing_server}")
    monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
    source = "s3://private/data"
    if configured:
        source = S3Store.from_url(source, secret_access_key=SECRET, session_token=TOKEN)
    else:
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        monkeypatch.setenv("AWS_SESSION_TOKEN", TOKEN)
    with pytest.raises(PermissionError, match=r"access was refused.*AccessDenied") as caught:
        read(ObjectFolder(source, keys=keys))
    assert_tells_no_secret(caught.value)


def test_credentials_in_an_http_url_are_not_shown(refusing_server):
    url = f"http://user:hunter2@{refusing_server}/data?sig=signed"
    store = HTTPStore.from_url(url, client_options={"allow_http": True})
    folder = ObjectFolder(store, keys=["1.jpg"])
    with pytest.raises(PermissionError) as caught:
        read(folder)
    text = repr(folder) + str(caught.value)
    assert "hunter2" not in text
    assert "signed" not in text


@pytest.mark.parametrize(
    "url", [f"s3://id:{SECRET}@bucket/x", f"az://box/x?sig={TOKEN}", "ftp://127.0.0.1/x"]
)
def test_unusable_url(url):
    with pytest.raises(ValueError, match="configured obstore store") as caught:
        ObjectFolder(url)
    assert_tells_no_secret(caught.value)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"source": 3}, TypeError, "a URL, a path or an obstore store"),
        ({"source": "no/such/folder"}, FileNotFoundError, "there is no folder"),
        ({"source": __file__}, NotADirectoryError, "there is no folder"),
        ({"source": "s3:/bucket"}, ValueError, "pass a str, not a Path"),
        ({"extensions": []}, ValueError, "extensions must be"),
        ({"extensions": 3}, ValueError, "extensions must be"),
        ({"keys": "a.jpg"}, TypeError, "list of strings"),
        ({"keys": [1]}, TypeError, "must be strings"),
        ({"keys": []}, ValueError, "keys is empty"),
        ({"keys": ["a.jpg"], "extensions": "png"}, ValueError, "keys is empty but for"),
        ({"keys": ["s3://b/a.jpg"]}, ValueError, "relative to the source"),
        ({"keys": ["a/1.jpg", "2.jpg"]}, ValueError, "'2.jpg' has no class folder"),
    ],
)
def test_bad_arguments(options, kind, message):
    with pytest.raises(kind, match=message):
        ObjectFolder(**{"source": MemoryStore(), **options})


def test_without_obstore_the_import_names_the_extra(tmp_path):
    source = """
        import sys
        sys.modules["obstore"] = None
        try:
            import aioloader.datasets
        except ImportError as error:
            print(error)
    """
    assert "[objects] extra" in run_script(source, tmp_path)[0]


POLICIES = """
    import contextlib, os, pathlib, threading
    from aioloader import AioLoader
    from aioloader.datasets import ObjectFolder

    def policies(native):
        found, pythons = set(), {thread.native_id for thread in threading.enumerate()}
        for task in pathlib.Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):  # the thread has ended
                if "tokio" in (task / "comm").read_text() if native else int(task.name) in pythons:
                    found.add(os.sched_getscheduler(int(task.name)))
        return found
"""


@pytest.mark.parametrize("keys", [None, ["a.txt"]])
def test_only_obstores_threads_get_the_batch_policy(tmp_path, keys):
    write(tmp_path / "objects", ["a.txt"])
    source = f"""
    batches = iter(AioLoader(ObjectFolder("objects", keys={keys}), sampler=[0] * 100))
    assert next(batches) == [b"a.txt"]
    assert policies(native=True) == {{os.SCHED_BATCH}}
    assert policies(native=False) == {{os.SCHED_OTHER}}
    """
    run_script(POLICIES + source, tmp_path)


@pytest.mark.parametrize(
    ("prepare", "policy"),
    [
        ("os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))", "SCHED_IDLE"),
        ("os.sched_setscheduler = lambda *_: os.close(-1)", "SCHED_OTHER"),
        ("import obstore; obstore.store.MemoryStore().put('a', b'')", "SCHED_OTHER"),
    ],
    ids=["chosen", "refused", "already running"],
)
def test_a_policy_that_is_not_ours_to_change_stays(tmp_path, prepare, policy):
    write(tmp_path / "objects", ["a.txt"])
    source = f"""
    {prepare}
    assert list(AioLoader(ObjectFolder("objects"))) == [[b"a.txt"]]
    assert policies(native=True) == {{os.sched_getscheduler(0)}} == {{os.{policy}}}
    """
    run_script(POLICIES + source, tmp_path)
