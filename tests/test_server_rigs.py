"""The rigs themselves: the servers serve plain fsspec, and the proxy's faults really happen."""

import base64
import contextlib
import http.client
import random
import time

import fsspec
import pytest

from tests.rigs.proxy import HOST
from tests.rigs.servers import HttpServer, S3Server, SftpServer

DATA = random.Random(0).randbytes(100_000)
ALWAYS = 1_000_000


def start(kind, folder):
    if reason := kind.unavailable():
        pytest.skip(reason)
    return kind(folder)


@pytest.fixture(scope="module")
def nginx(tmp_path_factory):
    with start(HttpServer, tmp_path_factory.mktemp("nginx")) as server:
        server.put("data", DATA)
        yield server


@pytest.fixture
def proxy(nginx):
    nginx.proxy.heal()
    nginx.proxy.reset_counters()
    return nginx.proxy


@pytest.fixture
def client(proxy):
    with contextlib.closing(http.client.HTTPConnection(HOST, proxy.port, timeout=5)) as connection:
        connection.connect()
        yield connection


def get(client, path="/data", **headers):
    client.request("GET", path, headers=headers)
    response = client.getresponse()
    return response.status, response.read(), response.headers


@pytest.mark.parametrize("kind", [S3Server, HttpServer, SftpServer])
def test_serves_fsspec_through_the_proxy(kind, tmp_path):
    with start(kind, tmp_path) as server:
        server.put("a/b", b"old")
        server.put("a/b", DATA)
        server.put("a/gone", b"")
        server.delete("a/gone")
        assert server.proxy.counters()["connections"] == 0

        fs, folder = fsspec.url_to_fs(server.url("a"), skip_instance_cache=True, **server.storage_options)
        assert fs.ls(folder + "/", detail=False) == [folder + "/b"]
        assert fs.cat_file(folder + "/b", start=10, end=5000) == DATA[10:5000]
        assert server.proxy.counters()["bytes_down"] > 4990


def test_put_backdates_files(nginx):
    nginx.put("old", b"", age=3600)
    assert time.time() - (nginx.root / "old").stat().st_mtime == pytest.approx(3600, abs=10)


def test_http_locations(nginx, client):
    token = base64.b64encode(f"{nginx.user}:{nginx.password}".encode()).decode()
    assert get(client, "/private/data")[0] == 401
    assert get(client, "/private/data", Authorization=f"Basic {token}")[:2] == (200, DATA)
    assert get(client, "/forbidden/data")[0] == 403
    assert get(client, Range="bytes=0-9")[:2] == (206, DATA[:10])
    status, body, headers = get(client, "/bare/data", Range="bytes=0-9")
    assert (status, body, headers["ETag"], headers["Last-Modified"]) == (200, DATA, None, None)


@pytest.mark.parametrize("knobs", [{"cut_next": 1}, {"cut_ppm": ALWAYS}])
def test_cut_resets_the_connection(proxy, client, knobs):
    proxy.set(**knobs)
    with pytest.raises(ConnectionResetError):
        get(client)
    assert proxy.counters()["faults"] == 1
    assert 0 < proxy.counters()["bytes_down"] < len(DATA)


@pytest.mark.parametrize("knobs", [{"stall_next": 1}, {"stall_ppm": ALWAYS}, {"hang": 1}])
def test_silence(proxy, client, knobs):
    proxy.set(**knobs)
    client.sock.settimeout(0.2)
    with pytest.raises(TimeoutError):
        get(client)


def test_fsspec_fails_until_the_countdown_ends(nginx, proxy):
    import aiohttp

    fs = fsspec.filesystem("http", skip_instance_cache=True, retries=0)
    proxy.set(cut_next=1)
    with pytest.raises(aiohttp.ClientError):
        fs.cat_file(nginx.url("data"))
    assert fs.cat_file(nginx.url("data")) == DATA


def test_held_traffic_flows_after_a_hang(proxy, client):
    proxy.set(hang=1)
    client.request("GET", "/data")
    proxy.set(hang=0)
    assert client.getresponse().read() == DATA


def test_busy_on_a_kept_alive_connection(proxy, client):
    assert get(client)[0] == 200
    connection = client.sock
    proxy.set(busy_ppm=ALWAYS)
    assert get(client)[0] == 503
    proxy.set(busy_status=429)
    assert get(client)[0] == 429
    proxy.set(busy_ppm=0)
    assert get(client)[:2] == (200, DATA)
    assert client.sock is connection
    assert (proxy.counters()["requests"], proxy.counters()["faults"]) == (4, 2)


def test_refuse_closes_the_port(proxy, client):
    get(client)
    proxy.set(refuse=1)
    assert proxy.counters()["open_connections"] == 0
    with pytest.raises(ConnectionResetError):
        client.sock.recv(1)
    client.close()
    with pytest.raises(ConnectionRefusedError):
        client.connect()
    proxy.set(refuse=0)
    assert get(client)[1] == DATA


def test_latency(proxy, client):
    proxy.set(latency_us=100_000)
    started = time.monotonic()
    get(client)
    assert time.monotonic() - started >= 0.1
