"""What holds on every remote store."""

import multiprocessing
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import steadyfs

from ..support import KB, MB, new_job, until

OLD = 100_000  # seconds: long enough ago for a time in whole seconds to vouch for a file


def put(server, name, size=KB):
    data = random.Random(name).randbytes(size)
    server.put(name, data, OLD)
    return server.url(name), data


def connect(server):
    """So that what follows meets no log-in."""
    url, data = put(server, "first")
    assert steadyfs.read_bytes(url) == data


def counted(name):
    return steadyfs.stats()[name]


def test_the_right_bytes(server):
    for size in (0, 1, 100 * KB, 3 * MB):
        url, data = put(server, f"sizes/{size}", size)
        assert [steadyfs.read_bytes(url) for _ in range(2)] == [data, data]
    assert counted("retries") == 0


def test_a_cached_file_as_a_local_one(server):
    url, data = put(server, "local")
    steadyfs.read_bytes(url)
    assert Path(steadyfs.cached_path(url)).read_bytes() == data


def test_odd_names(server):
    names = ["a b", "é+ü"]
    if not server.url().startswith("smb"):  # which allows no colon
        names += ["a::b"]
    if not server.url().startswith("http"):  # where these have a meaning
        names += ["a#b", "a%20b"]
    for name in names:
        url, data = put(server, f"odd/{name}")
        assert steadyfs.read_bytes(url) == data
        assert steadyfs.filesystem().size(url) == len(data)


def test_a_hit_and_what_it_costs(store, server, monkeypatch):
    def requests_for_a_read():
        before = requests()
        assert steadyfs.read_bytes(url) == data
        return requests() - before

    requests = store.count(server, monkeypatch)
    url, data = put(server, "counted")
    connect(server)
    cold = requests_for_a_read()
    first_check = requests_for_a_read()
    check = requests_for_a_read()
    assert counted("hits") == 2
    assert (cold, check, first_check) == (store.cold, store.check, store.first_check or store.check)
    assert not store.speaks_http or (cold <= 2 and first_check == 1)


def test_a_change_is_seen(server):
    url = server.url("changing")
    for age, data in [(OLD, b"one"), (OLD - 10, b"two"), (0, b"six"), (0, b"ten")]:
        server.put("changing", data, age)
        assert [steadyfs.read_bytes(url) for _ in range(2)] == [data, data]
    server.delete("changing")
    with pytest.raises(FileNotFoundError):
        steadyfs.read_bytes(url)


def test_a_new_job_tells_files_of_the_same_size_and_age_apart(server):
    for data in (b"one", b"two"):
        new_job()
        steadyfs.configure(storage_options=server.storage_options)
        server.put("twin", data, OLD)
        if hasattr(server, "root"):
            os.utime(server.root / "twin", (1e9, 1e9))
        assert steadyfs.read_bytes(server.url("twin")) == data


def test_not_found_at_once(server):
    with pytest.raises(FileNotFoundError):
        steadyfs.read_bytes(server.url("no/such/file"))
    assert counted("retries") == 0


def test_denied_at_once(store, server):
    url, _ = put(server, "denied")
    store.deny(server)
    with pytest.raises(PermissionError):
        steadyfs.read_bytes(url)
    with pytest.raises(PermissionError):
        steadyfs.filesystem().info(url)
    assert counted("retries") == 0


def test_a_dropped_connection_is_retried(server):
    url, data = put(server, "dropped")
    connect(server)
    server.proxy.set(refuse=1)
    with ThreadPoolExecutor(1) as pool:
        read = pool.submit(steadyfs.read_bytes, url)
        until(lambda: counted("retries") >= 2 or read.done())
        server.proxy.heal()
        assert read.result() == data


def test_a_cut_body_is_retried(store, server):
    url, data = put(server, "cut", 600 * KB)
    connect(server)
    store.cut(server)
    assert steadyfs.read_bytes(url) == data
    assert counted("retries") or server.proxy.counters()["faults"]  # Azure's client retries by itself


def test_forked_workers_after_the_parent_has_read(server):
    files = dict(put(server, f"forked/{number}") for number in range(6))
    connect(server)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map_async(steadyfs.read_bytes, files).get(60) == list(files.values())
    assert [steadyfs.read_bytes(url) for url in files] == list(files.values())
    assert counted("retries") == 0


def test_a_large_file(server):
    url, data = put(server, "large", 40 * MB)
    with steadyfs.open(url) as file:
        file.seek(30 * MB)
        assert file.read(100) == data[30 * MB :][:100]
    assert counted("bytes_from_source") < 5 * MB
    is_right = steadyfs.read_bytes(url) == data  # apart, or a failure would print it all
    assert is_right
    assert counted("retries") == 0


def test_a_large_file_that_changes_while_it_is_open(server):
    url, _ = put(server, "replaced", 34 * MB)
    with steadyfs.open(url) as file:
        file.read(100)
        server.put("replaced", bytes(34 * MB), OLD - 10)
        file.seek(30 * MB)
        with pytest.raises(OSError, match="changed while"):
            file.read(100)


def test_listings(server):
    fs = steadyfs.filesystem()
    top, _ = put(server, "tree/a")
    below, _ = put(server, "tree/sub/b", 9)
    assert fs.find(server.url("tree")) == [top, below]
    assert fs.ls(below) == [below]
    assert fs.size(below) == 9
    assert fs.isdir(server.url("tree/sub"))
    assert not fs.exists(server.url("tree/c"))
    with pytest.raises(FileNotFoundError):
        fs.ls(server.url("no/such/folder"))
    added, _ = put(server, "tree/c")
    assert fs.find(server.url("tree")) == [top, added, below]
    assert steadyfs.prewarm(server.url("tree")).done == 3
