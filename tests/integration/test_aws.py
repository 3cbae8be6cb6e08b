"""`Shards` and `ObjectFolder` on moto's S3 server: profiles, public buckets, regions, odd keys."""

import itertools
import os
import pickle
import uuid

import boto3
import pytest

from aioloader import AioLoader
from aioloader.datasets import ObjectFolder, Shards
from tests.integration.shard_files import loader_of, numbers_in, write
from tests.resuming import stored
from tests.store import FileStore, Store, _Handler
from tests.support import flat


@pytest.fixture
def bare(monkeypatch, tmp_path):
    """No AWS settings, and a metadata service of our own that knows nothing."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".aws").mkdir()
    with FileStore(tmp_path / ".aws") as metadata:
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", metadata.url)
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", metadata.url)
        yield monkeypatch


class Bucket:
    def __init__(self, endpoint):
        self.client, self.name = boto3.client("s3", endpoint_url=endpoint), uuid.uuid4().hex
        self.url = f"s3://{self.name}"
        self.client.create_bucket(Bucket=self.name, ACL="public-read")

    def put(self, key, body):
        self.client.put_object(Bucket=self.name, Key=key, Body=body, ACL="public-read")


@pytest.fixture
def bucket(s3_endpoint, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_endpoint)
    monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
    bucket = Bucket(s3_endpoint)
    yield bucket
    bucket.client.close()


class _Redirect(_Handler):
    def do_GET(self):
        self.server.signatures.append(self.headers["Authorization"])
        self.send_response(301)
        self.send_header("Content-Length", "0")
        self.end_headers()


class Elsewhere(Store):
    """Notes how requests are signed, and answers as S3 does for a bucket in another region."""

    handler = _Redirect

    def __init__(self):
        super().__init__()
        self.signatures, self.url = [], f"http://127.0.0.1:{self.server_port}"


def read(folder):
    return flat(AioLoader(folder, 4, collate_fn=list))


@pytest.mark.parametrize("suffix", ["tar", "parquet", "jsonl.zst"])
def test_shards_in_a_bucket_resume_and_notice_a_changed_file(bucket, tmp_path, suffix):
    def put(number, first):
        path = write(tmp_path / f"x.{suffix}", range(first, first + 6))
        bucket.put(f"é +%20/{number}.{suffix}", path.read_bytes())

    for number in range(3):
        put(number, 6 * number)
    glob = f"{bucket.url}/é +%20/*.{suffix}"
    assert numbers_in(glob.replace("*", "{0..2}")) == list(range(18))
    loader = loader_of(Shards(glob))
    list(itertools.islice(loader, 2))
    loader.load_state_dict(state := stored(loader))
    assert flat(loader) == list(range(8, 18))
    put(0, 100)
    with pytest.raises(ValueError, match="changed"):
        loader_of(Shards(glob)).load_state_dict(state)
    with pytest.raises(FileNotFoundError, match="no file matches"):
        Shards(f"{bucket.url}/other/*.{suffix}")


def test_odd_keys_are_read_and_none_is_cached_outside_the_cache(bucket, tmp_path):
    keys = ["a//b.x", "/a/c.x", "a/../../../up.x", "a/./d.x", "a/tab\t.x", "b/plain.x"]
    for key in [*keys, "a/", "b/marker/"]:
        bucket.put(key, key.encode())
    cache = tmp_path / "one" / "two" / "cache"
    for folder in (ObjectFolder(bucket.url), ObjectFolder(bucket.url, cache=cache)):
        assert folder.classes == ["a", "b"]
        shown = [key for key in keys if "/." not in key]
        assert sorted(read(folder)) == sorted((k.encode(), int(k[0] == "b")) for k in shown)
    names = [f"{bucket.url}/{key}" for key in keys]
    shards = Shards(names, read=lambda file: [file.read().decode()], cache=cache)
    assert list(shards) == keys
    assert all(path.is_relative_to(cache) for path in tmp_path.rglob("*") if path.is_file())


def test_a_folder_marker_with_contents_is_no_sample(bucket):
    for key in ("data/", "data/a/", "data/a/1.x"):
        bucket.put(key, key.encode())
    assert read(ObjectFolder(f"{bucket.url}/data")) == [(b"data/a/1.x", 0)]


@pytest.mark.parametrize("profile", ["default", "work"])
def test_a_profile_gives_keys_region_and_endpoint(bare, tmp_path, profile):
    if profile != "default":
        bare.setenv("AWS_PROFILE", profile)
    keys = "aws_access_key_id = PROFILEKEY\naws_secret_access_key = profile-secret"
    (tmp_path / ".aws/credentials").write_text(f"[{profile}]\n{keys}")
    with Elsewhere() as server:
        section = profile if profile == "default" else f"profile {profile}"
        settings = f"region = eu-north-1\nendpoint_url = {server.url}"
        (tmp_path / ".aws/config").write_text(f"[{section}]\n{settings}")
        pickled = pickle.dumps(ObjectFolder("s3://bucket", keys=["a/1.x"]))
        assert b"profile-secret" not in pickled
        for attempt in (lambda: read(pickle.loads(pickled)), lambda: Shards("s3://bucket/*.tar")):
            with pytest.raises(OSError, match="another region; set AWS_REGION"):
                attempt()
    assert len(server.signatures) == 2
    assert all("=PROFILEKEY/" in each and "/eu-north-1/" in each for each in server.signatures)


def test_an_unknown_profile_is_named(bare):
    bare.setenv("AWS_PROFILE", "wrok")
    with pytest.raises(ValueError, match=r"wrok.* check AWS_PROFILE"):
        ObjectFolder("s3://bucket", keys=["a/1.x"])


@pytest.mark.parametrize("metadata", ["answers 404", "is switched off"])
def test_without_credentials_the_error_says_how_to_read_a_public_bucket(
    bucket, bare, s3_endpoint, metadata
):
    bucket.put("a/1.x", b"public")
    bare.setenv("AWS_ENDPOINT_URL", s3_endpoint)
    bare.setenv("AWS_ALLOW_HTTP", "true")
    bare.setenv("AWS_EC2_METADATA_DISABLED", str(metadata == "is switched off"))
    for keys in (None, ["a/1.x"]):
        with pytest.raises(PermissionError, match=r"no AWS credentials.*AWS_SKIP_SIGNATURE"):
            read(ObjectFolder(bucket.url, keys=keys))
    bare.setenv("AWS_SKIP_SIGNATURE", "true")
    assert read(ObjectFolder(bucket.url)) == [(b"public", 0)]


def test_a_profiles_services_section_comes_before_its_endpoint(bare, tmp_path):
    keys = "aws_access_key_id = KEY\naws_secret_access_key = secret"
    with Elsewhere() as general, Elsewhere() as own, Elsewhere() as variable:
        (tmp_path / ".aws/config").write_text(
            f"[default]\n{keys}\nendpoint_url = {general.url}\nservices = mine\n"
            f"[services mine]\ns3 =\n  endpoint_url = {own.url}"
        )
        for expected in own, variable:
            assert boto3.Session().client("s3").meta.endpoint_url == expected.url
            with pytest.raises(OSError, match="another region"):
                Shards("s3://bucket/*.tar")
            assert len(expected.signatures) == 1
            bare.setenv("AWS_ENDPOINT_URL_S3", variable.url)
            bare.setenv("AWS_ALLOW_HTTP", "true")
    assert not general.signatures
