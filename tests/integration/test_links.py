"""http(s) links: sent as typed, read from servers with odd habits, and kept out of messages."""

import base64
import errno
import fcntl
import itertools
import logging
import os
import pickle
import re
import traceback
from urllib.parse import urlsplit

import pytest
from obstore.exceptions import BaseError
from obstore.store import AzureStore, HTTPStore, S3Store

from aioloader import AioLoader
from aioloader.datasets import ObjectFolder, Shards, _http
from tests.integration.web import Web, file_reply, lines
from tests.resuming import stored
from tests.support import flat

BODY = lines(range(9))
DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


def loader_of(url, **options):
    return AioLoader(Shards(url, **options), 4, collate_fn=list)


@pytest.mark.parametrize(
    ("typed", "sent"),
    [
        ("/refs%2Fconvert%2fparquet/a.jsonl", None),
        ("/a+b,c=d@e:f~%7E//./g.jsonl?sig=a%2bb%3D&x=[1]&&y", None),
        ("/a b/é/100%.jsonl#part", "/a%20b/%C3%A9/100%25.jsonl"),
    ],
)
def test_a_link_reaches_the_server_as_typed(typed, sent):
    with Web(lambda request: file_reply(request, BODY)) as server:
        assert list(Shards(server.url + typed)) == list(range(9))
    assert {request.target for request in server.seen} == {sent or typed}


@pytest.fixture
def clouds(monkeypatch):
    """Makes every client's request for any host end at the server that is passed.

    The package's own requests arrive under the link's host, and signed ones for S3 as at an
    endpoint. For all others the server is the proxy, and it refuses them.
    """

    def divert(server):
        def send(method, url, headers, name, send=_http.send):
            _, host, path, query, _ = urlsplit(url)
            return send(method, f"{server.url}/{host}{path}{query and '?'}{query}", headers, name)

        monkeypatch.setattr(_http, "send", send)
        for name in list(os.environ):
            if re.match("(AWS|AZURE)_.*(ENDPOINT|PROXY)|REQUEST_METHOD", name):
                monkeypatch.delenv(name)
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
        monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "dGVzdA==")  # No identity is looked up.
        proxies = dict.fromkeys(["http_proxy", "https_proxy", "all_proxy"], server.url)
        for name, value in {**proxies, "no_proxy": "127.0.0.1"}.items():
            monkeypatch.setenv(name, value)
            monkeypatch.setenv(name.upper(), value)
        assert_obstore_takes_the_proxy(server)

    return divert


def assert_obstore_takes_the_proxy(server):
    """The URL is the same server's under another name, so a client that goes direct stays here."""
    host = f"localhost:{server.server_port}"
    url = f"https://{host}"
    options = {"retry_config": {"max_retries": 0}, "client_options": {"timeout": "5s"}}
    for store in (
        HTTPStore(url, **options),
        S3Store("b", endpoint=url, **options),
        AzureStore("c", account_name="a", endpoint=url, **options),
    ):
        with pytest.raises(BaseError):
            store.head("k")
        assert [request[:2] for request in server.seen] == [("CONNECT", host)]
        server.seen.clear()


@pytest.mark.parametrize(
    "link",
    [
        "s3.amazonaws.com/b/k.jsonl",
        "b.s3-us-west-2.amazonaws.com/k.jsonl",
        "s3.eu-west-1.amazonaws.com/b/k.jsonl",
        "b.s3.amazonaws.com/k.jsonl",
        "b.s3.amazonaws.com/k.jsonl?X-Amz-Signature=1",
        "a.r2.cloudflarestorage.com/b/k.jsonl?X-Amz-Signature=1",
        "a.blob.core.windows.net/c/k.jsonl?sv=1&sig=a%2Bb",
    ],
)
def test_a_clouds_host_changes_nothing(clouds, link):
    with Web(lambda request: file_reply(request, BODY)) as server:
        clouds(server)
        assert list(Shards(f"https://{link}")) == list(range(9))
        folder = ObjectFolder(f"https://{link.replace('/k.jsonl', '')}", keys=["k.jsonl"])
        assert flat(AioLoader(folder, collate_fn=list)) == [BODY]
    assert {request.target for request in server.seen} == {f"/{link}"}
    assert not any("Authorization" in request.headers for request in server.seen)


def test_a_plain_link_into_a_private_bucket_is_signed(clouds):
    def answer(request):
        signed = "AWS4-HMAC" in request.headers.get("Authorization", "")
        return file_reply(request, BODY, **{"Last-Modified": DATE}) if signed else (403, {}, b"")

    with Web(answer) as server:
        clouds(server)
        assert list(Shards("https://b.s3.us-east-1.amazonaws.com/k.jsonl")) == list(range(9))
        server.seen.clear()
        folder = ObjectFolder("https://s3.us-east-1.amazonaws.com/b/data", keys=["1", "2"])
        assert flat(AioLoader(folder, collate_fn=list, concurrency=1)) == [BODY] * 2
        assert ["Authorization" in each.headers for each in server.seen] == [False, True, True]


def test_a_proxy_from_the_environment_is_used(monkeypatch):
    with Web(lambda request: file_reply(request, BODY)) as proxy, Web(None) as server:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        assert list(Shards(f"{server.url}/a.jsonl")) == list(range(9))
    assert {request.target for request in proxy.seen} == {f"{server.url}/a.jsonl"}


def heads(reply):
    return lambda request, body: reply if request.method == "HEAD" else file_reply(request, body)


def tags(head, get):
    def answer(request, body):
        status, headers, part = file_reply(request, body)
        tag = head if request.method == "HEAD" else get
        return status, {**headers, "ETag": tag and tag.format(headers["ETag"])}, part

    return answer


HABITS = {
    "HEAD is not signed": heads((403, {}, b"")),
    "HEAD is not allowed": heads((405, {}, b"")),
    "HEAD is not implemented": heads((501, {}, b"")),
    "HEAD fails": heads((500, {}, b"")),
    "HEAD says 0 bytes": heads((200, {}, b"")),
    "HEAD has no length": heads((200, {"Content-Length": None}, b"")),
    "weak ETag for HEAD": tags("W/{}", "{}"),
    "weak ETag for GET": tags("{}", "W/{}"),
    "ETag only for HEAD": tags("{}", None),
    "ETag only for GET": tags(None, "{}"),
    "no Range": lambda request, body: (200, {}, body),
    "no Range or length": lambda request, body: (200, {"Content-Length": None}, body),
}


@pytest.mark.parametrize("habit", HABITS)
def test_a_server_with_odd_habits_is_read_resumed_and_checked(habit):
    files = {"/a.jsonl": BODY, "/b.jsonl": b""}
    with Web(lambda request: HABITS[habit](request, files[request.target])) as server:
        loader = loader_of(url := f"{server.url}/{{a,b}}.jsonl")
        assert next(iter(loader)) == [0, 1, 2, 3]
        state = stored(loader)
        (loader := loader_of(url)).load_state_dict(state)
        assert flat(loader) == [4, 5, 6, 7, 8]
        files["/a.jsonl"] = lines(range(1, 10))
        (loader := loader_of(url)).load_state_dict(state)
        with pytest.raises(RuntimeError, match=r"a\.jsonl has changed"):
            list(loader)


def test_a_server_that_ignores_range_is_read_from_one_copy():
    body = b"".join(b'"%01000d"\n' % number for number in range(20_000))
    with Web(lambda request: (200, {"ETag": '"1"'}, body)) as server:
        shards = Shards(f"{server.url}/a.jsonl")
        loader = AioLoader(shards, 100, collate_fn=list, max_buffer_bytes=4 << 20)
        assert list(map(int, flat(loader))) == list(range(20_000))
    assert len(server.seen) < 10


@pytest.mark.parametrize("target", ["/a=1/+,@:~.jsonl?x=a%2bb&&[y]", "/a%2fb.jsonl", "/a.jsonl?'"])
@pytest.mark.parametrize("fault", [None, "refuses", "changes"])
def test_large_ranges_are_sent_as_typed_retried_and_checked(target, fault):
    body, count = b"".join(b'"%04000d"\n' % number for number in range(300)), itertools.count()

    def answer(request):
        if (asked := next(count)) == 1 and fault == "refuses":
            return 503, {}, b""
        tag = f'"{asked > 0 and fault == "changes"}"'
        return file_reply(request, body, **{"Accept-Ranges": "bytes", "ETag": tag})

    with Web(answer) as server:
        loader = loader_of(server.url + target)
        if fault == "changes":
            with pytest.raises(RuntimeError, match="changed"):
                list(loader)
        else:
            assert list(map(int, flat(loader))) == list(range(300))
            assert loader.stats().retries == (fault == "refuses")
    assert {request.target for request in server.seen} == {target}


def test_the_cache_tells_queries_apart_and_outlives_a_signature(tmp_path):
    def answer(request):
        return file_reply(request, lines([int(request.target[-1])]), ETag='"alike"')

    with Web(answer) as server:
        for signature, downloads in ("first", 2), ("second", 0):
            url = f"{server.url}/a.jsonl?X-Amz-Signature={signature}&part={{1,2}}"
            assert list(Shards(url, cache=tmp_path)) == [1, 2]
            assert [request.method for request in server.seen].count("GET") == downloads
            server.seen.clear()


def test_a_state_tells_queries_apart_and_outlives_a_signature():
    def answer(request):
        first = 8 * int(request.target[-1])
        return file_reply(request, lines(range(first, first + 8)))

    def signed(key, parts):
        return loader_of([f"{server.url}/a.jsonl?k={key}&token={key}{n}&part={n}" for n in parts])

    with Web(answer) as server:
        loader = signed("a", [0, 1, 2])
        assert next(iter(loader)) == [0, 1, 2, 3]
        state = stored(loader)
        (loader := signed("b", [0, 1, 2])).load_state_dict(state)
        assert flat(loader) == list(range(4, 24))
        for parts in [0, 4, 5], [0, 2, 1]:
            with pytest.raises(ValueError, match="from other data"):
                signed("a", parts).load_state_dict(state)


def test_the_advice_for_jsonl_links_names_only_what_applies():
    loader = loader_of("http://127.0.0.1:1/a.jsonl")
    assert loader.dataset._remedies() == ["keep remote files in a cache="]


def test_a_login_goes_to_its_own_server_only_and_a_redirect_is_renewed():
    generation = [0]

    def deliver(request):
        if not request.target.endswith(f"={generation[0]}"):
            return 403, {}, b""
        status, headers, part = file_reply(request, BODY)
        generation[0] += request.method == "GET"
        return status, {**headers, "Content-Length": len(part)}, part[:8]

    with (
        Web(deliver) as far,
        Web(lambda _: (302, {"Location": f"{far.url}/x%2fy?n={generation[0]}"}, b"")) as near,
    ):
        assert list(Shards(near.url.replace("//", "//me:p%40ss@") + "/a.jsonl")) == list(range(9))
    login = f"Basic {base64.b64encode(b'me:p@ss').decode()}"
    assert {request.headers["Authorization"] for request in near.seen} == {login}
    assert {request.headers["Authorization"] for request in far.seen} == {None}
    assert {request.target[:6] for request in far.seen} == {"/x%2fy"}


@pytest.mark.parametrize("ending", [403, 404, 503, 302, "hang up"])
def test_no_secret_is_in_an_error_a_log_a_state_or_the_cache(tmp_path, caplog, ending):
    def answer(request):
        if "/0." in request.target:
            return file_reply(request, BODY)
        echo = f"<Code>Denied</Code><Message>{request}</Message>".encode()
        return None if ending == "hang up" else (ending, {"Location": request.target}, echo)

    caplog.set_level(logging.DEBUG)
    with Web(answer) as server:
        url = server.url.replace("//", "//me:hunter2@") + "/{0,1}.jsonl?token=sesame"
        loader = loader_of(url, cache=tmp_path, retry_for=0.3)
        next(batches := iter(loader))
        state = pickle.dumps(loader.state_dict())
        with pytest.raises(OSError, match=r"1\.jsonl") as caught:
            list(batches)
        batches.close()
    assert caught.value.__context__ is None
    texts = [*traceback.format_exception(caught.value), caplog.text, repr(loader.dataset), state]
    texts += [(path, path.is_file() and path.read_bytes()) for path in tmp_path.rglob("*")]
    assert "hunter2" not in (text := f"{texts} {loader.stats()}") and "sesame" not in text


@pytest.mark.parametrize("separator", "/?#")
def test_a_password_with_a_separator_is_refused_without_showing_it(separator):
    with pytest.raises(ValueError, match="%2F") as caught:
        Shards(f"http://me:hunter{separator}2@127.0.0.1/a.jsonl")
    assert "hunter" not in str(caught.value)


@pytest.mark.filterwarnings("ignore:.*flock")
def test_the_cache_works_on_a_file_system_without_flock(tmp_path, monkeypatch, caplog):
    def flock(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    with Web(lambda request: file_reply(request, BODY)) as server:
        for _ in range(2):
            assert list(Shards(f"{server.url}/a.jsonl", cache=tmp_path)) == list(range(9))
    assert [request.method for request in server.seen] == ["HEAD", "GET", "HEAD"]
    assert not caplog.records
