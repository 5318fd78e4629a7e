"""A FUSE daemon that people use, with caches of its own, and a server that goes away."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import steadyfs

from .rigs import daemons
from .rigs.servers import SftpServer
from .support import KB, MB, assert_nothing_left, make_files, until

OLD = 100_000  # seconds: long enough ago for a time in whole seconds to vouch for a file


@pytest.fixture
def server(tmp_path):
    if reason := SftpServer.unavailable():
        pytest.skip(reason)
    with SftpServer(tmp_path / "server") as server:
        yield server


@pytest.fixture
def point(server, tmp_path):
    with daemons.sshfs(server, tmp_path / "sshfs") as point:
        yield point


def test_a_hit_is_checked_and_a_change_is_seen_as_soon_as_open_sees_it(server, point):
    for number, data in enumerate([b"first", b"other", b"a longer one", b"short", bytes(300 * KB), b"last"]):
        server.put("a", data, OLD - number)
        assert [steadyfs.read_bytes(point / "a") for _ in range(2)] == [data] * 2
    assert steadyfs.stats()["hits"] == 6
    server.delete("a")
    with pytest.raises(FileNotFoundError):
        steadyfs.read_bytes(point / "a")
    assert_nothing_left()


def test_connections_that_are_cut(server, point):
    files = make_files(server.root, 40, 100 * KB) | make_files(server.root, 1, 5 * MB, prefix="large")
    server.proxy.set(cut_next=3)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(steadyfs.read_bytes, [point / name for name in files])) == list(files.values())
    assert steadyfs.stats()["retries"]
    assert_nothing_left()


@pytest.mark.parametrize("outage", ["hang", "refuse"])
def test_an_outage_serves_the_cache_and_other_reads_wait(server, point, warned, outage):
    steadyfs.configure(timeout=1)
    for name in ("known", "other"):
        server.put(name, name.encode(), OLD)
    steadyfs.read_bytes(point / "known")
    server.proxy.set(**{outage: 1})
    with ThreadPoolExecutor(1) as pool:
        try:
            waiting = pool.submit(steadyfs.read_bytes, point / "other")
            assert steadyfs.read_bytes(point / "known") == b"known"
            assert not waiting.done() and "fuse.sshfs" in until(warned)[0]
        finally:
            server.proxy.heal()
        assert waiting.result(30) == b"other"
