"""`retry_for`: stores that throttle, fail, stall and go away, and credentials that expire."""

import itertools
import math
import signal
import threading
import time
from collections import Counter
from datetime import UTC, datetime, timedelta
from email.utils import formatdate
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest
from obstore.store import HTTPStore, S3Store

from aioloader import AioLoader, Mix
from aioloader.datasets import ObjectFolder, Shards, Tokens, _http, _outages
from tests.integration.conftest import free_port
from tests.integration.web import Web, file_reply, lines
from tests.support import PATIENCE, flat, start_script, wait_until

DATED = {"Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
MOMENT = "2024-01-01T00:00:00Z"
BODY = lines(range(8))


@pytest.fixture(autouse=True)
def unknown_stores(monkeypatch):
    """An earlier test's server may have had the same port."""
    monkeypatch.setattr(_outages, "_records", _outages._Records())


@pytest.fixture(params=["link", "s3"])
def url_of(request, monkeypatch):
    def url_of(server_url):
        monkeypatch.setenv("AWS_ENDPOINT_URL", server_url)
        monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
        return server_url if request.param == "link" else "s3://bucket"

    return url_of


class Outage:
    """Serves `after` requests, gives `reply` for `seconds`, and then serves again."""

    def __init__(self, reply, seconds, after=0):
        self.reply, self.seconds, self.after = reply, seconds, after
        self.count, self.refused, self.ends = itertools.count(), 0, None

    def __call__(self, request):
        if next(self.count) >= self.after:
            self.ends = self.ends or request.time + self.seconds
            if request.time < self.ends:
                self.refused += 1
                return self.reply
        return file_reply(request, BODY, **DATED)


def shards(url, **options):
    return Shards(f"{url}/{{0..19}}.jsonl", **options), list(range(8)) * 20


def folder(url, **options):
    return ObjectFolder(url, keys=map(str, range(40)), **options), [BODY] * 40


def tokens(url, **options):
    dataset = Tokens(f"{url}/{{0..1}}.bin", 2, dtype="uint8", **options)
    return dataset, np.frombuffer(BODY * 2, np.uint8).reshape(-1, 2).tolist()


def mixed(url, **options):
    dataset, expected = shards(url, **options)
    return Mix([dataset]), expected


def plain(batch):
    return [sample.tolist() if hasattr(sample, "tolist") else sample for sample in batch]


@pytest.mark.parametrize(
    ("make", "reply"),
    [(shards, 429), (shards, None), (folder, 500), (tokens, 503), (mixed, 502)],
)
def test_an_outage_is_ridden_out_quietly_and_counted(url_of, caplog, make, reply):
    with Web(outage := Outage(reply and (reply, {}, b""), 0.4, after=3)) as server:
        dataset, expected = make(url_of(server.url))
        loader = AioLoader(dataset, 4, collate_fn=plain)
        assert flat(loader) == expected
        assert [record.message.count("trying again") for record in caplog.records] == [1]
        assert 0 < loader.stats().retries <= outage.refused
        assert flat(loader) == expected
        assert loader.stats().retries == 0


def test_a_store_that_is_refusing_gets_few_requests(url_of):
    with Web(Outage((503, {}, b""), 1)) as server:
        dataset, expected = shards(url_of(server.url))
        assert list(dataset) == expected
    assert sum(request.time < server.answer.ends for request in server.seen) < 20 + 12


@pytest.mark.parametrize("form", ["seconds", "date", "hub"])
def test_no_request_comes_before_retry_after(form):
    headers = {
        "seconds": {"Retry-After": 1},
        "date": {"Retry-After": formatdate(time.time() + 2.5, usegmt=True)},
        "hub": {"RateLimit": '"resolvers";r=0;t=1'},
    }
    with Web(Outage((429, headers[form], b""), 1e-9, after=1)) as server:
        assert list(Shards(f"{server.url}/a.jsonl")) == list(range(8))
    _, refused, again = server.seen
    assert again.time - refused.time >= 1


@pytest.mark.parametrize("kind", ["s3", "http"])
def test_retry_after_is_honoured_also_under_obstore(kind):
    """obstore does not show the header, so it is learnt from the first request that follows."""
    with Web(Outage((503, {"Retry-After": 1}, b""), 1, after=1)) as server:
        options = {"client_options": {"allow_http": True}, "retry_config": {"max_retries": 0}}
        store = HTTPStore(server.url, **options)
        if kind == "s3":
            store = S3Store("bucket", endpoint=server.url, **options)
        assert list(Shards("a.jsonl", store=store)) == list(range(8))
    assert server.answer.refused <= 2
    assert server.seen[3].time - server.seen[1].time >= 1


def test_a_retry_after_past_retry_for_fails_without_waiting():
    with Web(lambda _: (429, {"Retry-After": 86400}, b"")) as server:
        with pytest.raises(OSError, match="retry_for=300 s, and it asks for 86400 s more"):
            list(Shards(f"{server.url}/a.jsonl"))
        assert len(server.seen) == 1


@pytest.mark.parametrize("retry_for", [0, 0.3])
def test_an_outage_that_outlasts_retry_for_is_raised(url_of, retry_for):
    with Web(lambda _: (503, {}, b"")) as server:
        with pytest.raises(OSError, match=rf"a\.jsonl.*503.*retry_for={retry_for} s"):
            list(Shards(f"{url_of(server.url)}/a.jsonl", retry_for=retry_for))
        assert (len(server.seen) == 1) == (retry_for == 0)


@pytest.mark.parametrize("make", [shards, folder, tokens])
def test_what_waiting_cannot_mend_fails_at_once(url_of, make, caplog):
    def read(url):
        with AioLoader(make(url_of(url), retry_for=math.inf)[0], timeout=PATIENCE) as loader:
            list(loader)

    with pytest.raises(OSError, match="cannot read"):
        read(f"http://127.0.0.1:{free_port()}")
    for status, error in (404, FileNotFoundError), (403, PermissionError):
        with Web(lambda _, status=status: (status, {}, b"")) as server, pytest.raises(error):
            read(server.url)
    assert not caplog.records


def test_a_listing_rides_out_an_outage_and_a_fault_on_every_page(monkeypatch):
    outage, asked = iter([(503, {}, b""), None, (429, {}, b"")] * 2), Counter()

    def answer(request):
        if (refusal := next(outage, False)) is not False:
            return refusal
        page = int(parse_qs(urlsplit(request.target).query).get("continuation-token", [0])[0])
        asked[page] += 1
        if asked[page] % 2:
            return 500, {}, b""
        item = f"<Key>{page}.jsonl</Key><Size>1</Size><LastModified>{MOMENT}</LastModified>"
        more = f"<NextContinuationToken>{page + 1}</NextContinuationToken>" * (page < 3)
        listed = f"<ListBucketResult><Contents>{item}</Contents>{more}</ListBucketResult>"
        return 200, {}, listed.encode()

    with Web(answer) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
        assert repr(Shards("s3://bucket/*.jsonl")) == "<Shards: 4 from s3://bucket/0.jsonl>"
    assert asked == dict.fromkeys(range(4), 2)


def test_a_reply_that_breaks_off_goes_on_from_its_offset(url_of):
    def answer(request):
        status, headers, part = file_reply(request, BODY, **DATED)
        return status, {**headers, "Content-Length": len(part)}, part[:6]

    with Web(answer) as server:
        assert list(Shards(f"{url_of(server.url)}/a.jsonl")) == list(range(8))
        asked = [request.headers["Range"] for request in server.seen]
        assert asked[-3:] == ["bytes=0-15", "bytes=6-15", "bytes=12-15"]
        objects = ObjectFolder(url_of(server.url), keys=["a"])
        assert flat(AioLoader(objects, collate_fn=list)) == [BODY]


def test_a_stalled_request_is_sent_again(monkeypatch):
    monkeypatch.setattr(_http, "STALL_SECONDS", 0.5)
    over, count = threading.Event(), itertools.count()

    def answer(request):
        if next(count) == 1:
            over.wait()
        return file_reply(request, BODY)

    with Web(answer) as server:
        try:
            assert list(Shards(f"{server.url}/a.jsonl")) == list(range(8))
        finally:
            over.set()


@pytest.mark.parametrize("make", [shards, folder])
def test_timeout_works_during_an_outage(url_of, make):
    with Web(lambda _: (503, {}, b"")) as server:
        loader = AioLoader(make(url_of(server.url))[0], timeout=0.3)
        with loader, pytest.raises(RuntimeError, match=r"(?s)timed out.*retry_for.*503"):
            list(loader)
        assert loader.stats().abandoned_threads == 0


def test_ctrl_c_works_during_an_outage_and_the_exit_is_quiet(tmp_path):
    script = """
        import signal, sys
        from aioloader import AioLoader
        from aioloader.datasets import Shards, Tokens

        signal.signal(signal.SIGINT, signal.default_int_handler)
        url = sys.argv[1]
        for read in (
            lambda: list(AioLoader(Shards(f"{url}/0.jsonl"))),
            lambda: list(Shards(f"{url}/1.jsonl")),
            lambda: list(AioLoader(Tokens(f"{url}/2.bin", 4, dtype="uint8"))),
        ):
            try:
                read()
            except KeyboardInterrupt:
                print("interrupted")
        rows = iter(Shards(f"{url}/up-{{0..99}}.jsonl", cache="cache"))
        next(rows)
    """

    def answer(request):
        works = request.method == "HEAD" or "up" in request.target
        return file_reply(request, BODY) if works else (503, {}, b"")

    with Web(answer) as server, start_script(script, tmp_path, server.url) as process:
        for number in "012":
            wait_until(
                lambda n=number: sum(each.target[1] == n for each in server.seen.copy()) > 2,
                patience=120,
            )
            process.send_signal(signal.SIGINT)
        out, err = process.communicate()
    assert (process.returncode, out.split()) == (0, ["interrupted"] * 3)
    assert [line for line in err.splitlines() if "trying again" not in line] == []


@pytest.mark.parametrize("source", ["file", "variables", "provider"])
def test_credentials_that_expire_during_a_pass_are_renewed(monkeypatch, tmp_path, source):
    valid, rotating = ["KEY0"], threading.Lock()

    def rotate(key):
        """Reads are under way, and none is refused before it can find the new key."""
        with rotating:
            valid[0] = key
            (tmp_path / "keys").write_text(
                f"[default]\naws_access_key_id = {key}\naws_secret_access_key = secret"
            )
            if source == "variables":
                monkeypatch.setenv("AWS_ACCESS_KEY_ID", key)

    def provider():
        later = datetime.now(UTC) + timedelta(days=1)
        return {"access_key_id": valid[0], "secret_access_key": "secret", "expires_at": later}

    def answer(request):
        with rotating:
            if f"={valid[0]}/" not in request.headers["Authorization"]:
                return 400, {}, b"<Error><Code>ExpiredToken</Code></Error>"
        return file_reply(request, BODY, **DATED)

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    if source != "variables":
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    rotate("KEY0")
    with Web(answer) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
        store = S3Store("bucket", credential_provider=provider) if source == "provider" else None
        dataset = Shards(f"{'' if store else 's3://bucket/'}{{0..59}}.jsonl", store=store)
        first = next(rows := iter(dataset))
        rotate("KEY1")
        assert [first, *rows] == list(range(8)) * 60
        valid[0] = "KEY2"
        if source != "provider":
            with pytest.raises(OSError, match="400"):
                list(dataset)


@pytest.mark.parametrize(
    ("value", "error"), [(-1, ValueError), (math.nan, ValueError), (None, TypeError)]
)
@pytest.mark.parametrize("make", [shards, folder, tokens])
def test_a_bad_retry_for_is_refused(make, value, error):
    with pytest.raises(error, match="retry_for must be"):
        make("nowhere", retry_for=value)
