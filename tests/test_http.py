"""What is sent to an HTTP server, and what is made of its headers."""

import base64
import hashlib
import os
import ssl
import time
from email.utils import formatdate

import pytest

import steadyfs
from steadyfs._base.system import user
from steadyfs._source.backend import tag_of

from .rigs.scripted import Reply, ScriptedServer
from .support import MB, disk_use, flush, new_job
from .test_migration import WHOLE, write_format_1

pytest.importorskip("aiohttp")

SENT_AS = {
    "/a.jpg?type=image%2Fjpeg&Signature=s": "/a.jpg?type=image%2Fjpeg&Signature=s",
    "/a%2Cb%281%29.jpg": "/a%2Cb%281%29.jpg",
    "/a,b(1)%7e.jpg?x=a+b%3d": "/a,b(1)%7e.jpg?x=a+b%3d",
    "/a b%2C100%.jpg?q=a b#part": "/a%20b%2C100%25.jpg?q=a%20b",
}

SIGNED = {
    "S3": "X-Amz-Algorithm=A&X-Amz-Credential={0}&X-Amz-Date={0}&X-Amz-Security-Token={0}&X-Amz-Signature={0}",
    "S3, version 2": "AWSAccessKeyId={0}&Expires={0}&Signature={0}",
    "GCS": "X-Goog-Credential={0}&X-Goog-Date={0}&X-Goog-Expires={0}&X-Goog-Signature={0}",
    "GCS, version 2": "GoogleAccessId={0}&Expires={0}&Signature={0}",
    "Azure": "sv=2024-11-04&sp=r&sr=b&st={0}&se={0}&sig={0}",
    "CloudFront": "Policy={0}&Signature={0}&Key-Pair-Id={0}",
}


@pytest.fixture
def web(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with ScriptedServer() as server:
        yield server


@pytest.mark.parametrize(("given", "sent"), [*SENT_AS.items(), ("/é%2C", "/%C3%A9%2C")])
def test_a_url_is_sent_as_given_and_only_what_is_illegal_is_quoted(web, given, sent):
    for _ in ("fetched", "checked"):
        assert steadyfs.read_bytes(web.origin + given) == b"data"
    assert web.targets == [sent, sent]


@pytest.mark.parametrize(("given", "sent"), SENT_AS.items())
def test_a_redirect_is_followed_as_given(web, given, sent):
    web.answer = lambda request: Reply(302, b"", {"Location": given}) if request.target == "/moved" else Reply()
    assert steadyfs.read_bytes(f"{web.origin}/moved") == b"data"
    assert web.targets == ["/moved", sent]


def test_http_proxy_and_no_proxy_hold_for_each_step_of_a_redirect(web, monkeypatch):
    with ScriptedServer() as proxy, ScriptedServer() as behind:
        monkeypatch.setenv("http_proxy", proxy.origin.replace("://", "://user:dummy@"))
        monkeypatch.setenv("no_proxy", web.origin.removeprefix("http://"))
        web.answer = lambda request: Reply(302, b"", {"Location": f"{behind.origin}/a%2Cb"})
        assert steadyfs.read_bytes(f"{web.origin}/moved") == b"data"
    assert (web.targets, proxy.targets, behind.targets) == (["/moved"], [f"{behind.origin}/a%2Cb"], [])
    assert proxy.requests[0].headers["Proxy-Authorization"] == f"Basic {base64.b64encode(b'user:dummy').decode()}"
    assert "Proxy-Authorization" not in web.requests[0].headers


@pytest.mark.parametrize(("status", "as_date"), [(429, False), (403, False), (503, True)])
def test_a_server_is_left_alone_for_as_long_as_it_asks(web, status, as_date):
    def answer(request):
        if request.at - web.requests[0].at >= 1:
            return Reply()
        return Reply(status, b"", {"Retry-After": formatdate(time.time() + 2, usegmt=True) if as_date else "1"})

    web.answer = answer
    steadyfs.configure(timeout=0.4)
    assert steadyfs.read_bytes(f"{web.origin}/a") == b"data"
    assert web.targets.count("/a") == 2
    assert len([request for request in web.requests if request.at - web.requests[0].at < 1]) <= 2  # with one probe


def test_retry_after_does_not_make_a_missing_file_worth_waiting_for(web):
    web.answer = lambda request: Reply(404, b"", {"Retry-After": "1"})
    steadyfs.configure(give_up_after=2)
    with pytest.raises(FileNotFoundError):
        steadyfs.read_bytes(f"{web.origin}/a")


@pytest.mark.parametrize("size", [10, 2 * MB])
def test_a_reply_that_says_no_store_is_not_kept(web, cache, size):
    url = f"{web.origin}/a"
    steadyfs.configure(revalidate="24h")
    web.answer = lambda request: Reply(200, bytes(size), {"ETag": '"page"', "Cache-Control": "private, No-Store"})
    assert steadyfs.read_bytes(url) == bytes(size)
    with steadyfs.local_path(url) as path:
        assert os.path.getsize(path) == size
    flush()
    assert disk_use(cache) < MB
    web.answer = lambda request: Reply()
    assert steadyfs.read_bytes(url) == b"data"


@pytest.mark.parametrize("service", SIGNED)
def test_a_url_that_is_signed_afresh_hits_once_the_server_accepts_it(web, service):
    def read(version, signature):
        return steadyfs.read_bytes(f"{web.origin}/a?versionId={version}&{SIGNED[service].format(signature)}")

    web.answer = lambda request: Reply(403) if "expired" in request.target else Reply(200, request.target.encode())
    first = read(1, "first")
    assert read(1, "later") == first
    assert read(2, "first") != first
    with pytest.raises(PermissionError):
        read(1, "expired")


@pytest.mark.parametrize("name", ["Signature", "Expires", "sig", "se"])
def test_a_parameter_that_only_looks_like_part_of_a_signature_names_a_file(web, name):
    web.answer = lambda request: Reply(200, request.target.encode())
    for target in (f"/a?{name}=1", f"/a?{name}=2"):
        assert steadyfs.read_bytes(web.origin + target) == target.encode()


def test_only_options_that_pick_the_content_name_a_file(web):
    web.answer = lambda request: Reply(200, request.headers["Accept"].encode())
    contexts = [ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) for _ in range(3)]
    for context, accept, hits in zip(contexts, ["image/png", "image/png", "image/webp"], [0, 1, 0], strict=True):
        new_job()
        steadyfs.configure(storage_options={"ssl": context, "headers": {"Accept": accept}})
        assert steadyfs.read_bytes(f"{web.origin}/a") == accept.encode()
        assert steadyfs.stats()["hits"] == hits


@pytest.mark.parametrize("query", ["", "?id=1", "?" + SIGNED["S3"].format("old")])
@pytest.mark.parametrize("options", [{}, {"ssl": False}])
def test_an_entry_that_0_3_0_wrote_is_found(web, cache, query, options):
    url = f"{web.origin}/a{query}"
    parts = [f"{tag_of(sorted(options.items())):x}" if options else "", f"{web.origin}/a"]
    if query:
        parts.append(hashlib.sha256(url.encode()).hexdigest()[:32])
    folder = cache / f"steadyfs-v1-{user()}"
    folder.mkdir(0o700, parents=True)
    write_format_1(folder, [("\0".join(parts).encode(), tag_of('"1"', None, 4), WHOLE, b"kept")], MB)
    steadyfs.configure(storage_options=options)
    assert steadyfs.read_bytes(url) == b"kept"
