"""Gentle on the server, across processes."""

import hashlib
import os
import random
import signal
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import steadyfs
from steadyfs._base import mounts, shared_file
from steadyfs._base.clock import Clock
from steadyfs._runtime import current_runtime
from steadyfs._source import adaptive_limit

from .support import (
    KB,
    encoded,
    finish,
    flush,
    make_files,
    new_job,
    picture,
    posix_only,
    python,
    start,
    until,
    write,
)

READ_ALL = """
    import hashlib
    from concurrent.futures import ThreadPoolExecutor
    folder, threads = sys.argv[1], int(sys.argv[2])
    sys.stdin.readline()
    with ThreadPoolExecutor(threads) as pool:
        read = pool.map(steadyfs.read_bytes, [f"{folder}/{name}" for name in sys.argv[3:]])
        print(hashlib.sha256(b"".join(read)).hexdigest())
"""


def race(mount, shares, threads, first=""):
    script = textwrap.dedent(first) + textwrap.dedent(READ_ALL)
    children = [start(script, mount.path, threads, *names, stdin=-1) for names in shares]
    for child in children:
        child.stdin.write("\n")
        child.stdin.flush()
    return [finish(child).strip() for child in children]


def test_eight_processes_transfer_each_file_once(mount, source):
    files = make_files(source, 200, 100 * KB)
    mount.set(latency_us=2000)
    assert race(mount, [files] * 8, threads=2) == [hashlib.sha256(b"".join(files.values())).hexdigest()] * 8
    assert mount.counters()["bytes_read"] <= 1.05 * 200 * 100 * KB


def test_max_open_holds_across_processes(mount, source, monkeypatch):
    names = list(make_files(source, 240))
    monkeypatch.setenv("STEADYFS_MAX_OPEN", "4")
    mount.set(latency_us=5000)
    race(mount, [names[first::8] for first in range(8)], threads=8)
    assert 4 <= mount.counters()["peak_handles"] <= 4 + 2  # the kernel reports a close a moment late


def test_five_hundred_open_images_fit_in_64_descriptors(mount, source):
    for number in range(500):
        write(source / f"{number}.png", encoded(picture(number, (8, 8))))
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        steadyfs.configure(cache_max_size="400kB")
        for folder in sys.argv[1:]:
            paths = [f"{folder}/{number}.png" for number in range(500)]
            steadyfs.prefetch(paths)
            images = [steadyfs.open_image(path) for path in paths]
            print(len({image.tobytes() for image in images}))
    """
    assert python(script, mount.path, mount.path, source).split() == ["500"] * 3
    until(lambda: mount.counters()["handles"] == 0)


@pytest.mark.parametrize("blow", ["SIGKILL", "SIGSTOP"])
def test_a_killed_or_stopped_process_gives_up_its_slot_and_its_claim(mount, source, monkeypatch, blow):
    files = make_files(source, 2)
    monkeypatch.setenv("STEADYFS_MAX_OPEN", "1")
    monkeypatch.setenv("STEADYFS_TIMEOUT", "1s")
    mount.set(latency_us=200_000)
    child = start("steadyfs.read_bytes(sys.argv[1])", mount.path / "0000.bin")
    try:
        until(lambda: mount.counters()["opens"])
        child.send_signal(getattr(signal, blow))
        mount.set(latency_us=0)
        assert {name: steadyfs.read_bytes(mount.path / name) for name in files} == files
    finally:
        child.kill()
        child.communicate()


def test_nobody_waits_for_the_files_that_a_stopped_process_was_fetching(mount, source, monkeypatch):
    files = make_files(source, 40)
    monkeypatch.setenv("STEADYFS_MAX_OPEN", "8")
    monkeypatch.setenv("STEADYFS_TIMEOUT", "10m")
    mount.set(latency_us=500_000)
    child = start("steadyfs.prewarm(files=sys.argv[1:])", *(mount.path / name for name in files))
    try:
        until(lambda: mount.counters()["opens"] >= 8, 60)
        child.send_signal(signal.SIGSTOP)
        mount.set(latency_us=0)
        reader = start("print(sum(len(steadyfs.read_bytes(p)) for p in sys.argv[1:]))", *mount.path.iterdir())
        assert int(finish(reader, 30)) == 40 * 20 * KB
    finally:
        child.kill()
        child.communicate()


def test_a_holder_that_cannot_be_seen_is_waited_for_once(mount, source, monkeypatch):
    """As one in another container is."""
    files = make_files(source, 8)
    monkeypatch.setattr("steadyfs._base.locks.lock_holder", lambda *_: 0, raising=False)
    mount.set(latency_us=500_000)
    child = start("steadyfs.prewarm(files=sys.argv[1:])", *(mount.path / name for name in files))
    try:
        until(lambda: mount.counters()["opens"] == 8, 60)
        child.send_signal(signal.SIGSTOP)
        mount.set(latency_us=0)
        steadyfs.configure(timeout=1)
        assert {name: steadyfs.read_bytes(mount.path / name) for name in files} == files
        assert steadyfs.stats()["timeouts"] <= 1
    finally:
        child.kill()
        child.communicate()


@pytest.mark.parametrize("stride", [3, 40])
def test_read_ahead_keeps_up_with_a_reader_that_skips_files(mount, source, stride):
    paths = [mount.path / name for name in make_files(source, 1500, 10)]
    steadyfs.prefetch(paths)
    for path in paths[::stride]:
        steadyfs.read_bytes(path)
    assert steadyfs.stats()["read_ahead"] == len(paths[::stride])


def test_one_look_at_a_file_far_ahead_costs_no_read_ahead(mount, source):
    paths = [mount.path / name for name in make_files(source, 700, 10)]
    steadyfs.prefetch(paths)
    for path in [paths[-1], *paths[:-1]]:
        steadyfs.read_bytes(path)
    assert steadyfs.stats()["read_ahead"] == len(paths) - 1


def test_max_open_holds_for_a_jobs_fortieth_source(mount, source, monkeypatch):
    names = list(make_files(source, 60))
    monkeypatch.setenv("STEADYFS_MAX_OPEN", "2")
    script = """
        import fsspec
        for number in range(40):
            fsspec.filesystem("memory").pipe(f"/{number}/a", b"data")
            steadyfs.read_bytes(f"memory://{number}/a")
    """
    mount.set(latency_us=20_000)
    race(mount, [names[first::4] for first in range(4)], threads=8, first=script)
    assert mount.counters()["peak_handles"] <= 2 + 2  # the kernel reports a close a moment late


def test_a_stopped_process_that_holds_the_cache_lock_fails_no_read(cached, warned):
    new_job(Clock(monotonic=lambda: 20 * time.monotonic()))
    steadyfs.configure(timeout="10m", give_up_after="1h")
    files = make_files(cached, 20)
    script = """
        steadyfs.read_bytes(sys.argv[1])
        cache = steadyfs._runtime.current_runtime().cache
        cache.flush()
        with cache.store().index:
            print("locked", flush=True)
            sys.stdin.readline()
    """
    child = start(script, cached / "0000.bin", stdin=-1)
    assert child.stdout.readline() == "locked\n"
    assert {name: steadyfs.read_bytes(cached / name) for name in files} == files
    assert len(warned()) == 1
    finish(child)


def test_queueing_is_not_an_outage(mount, source, warned):
    files = make_files(source, 40)
    steadyfs.configure(max_open=1, timeout=0.5, give_up_after=1)
    mount.set(latency_us=20_000)
    with ThreadPoolExecutor(40) as pool:
        assert list(pool.map(steadyfs.read_bytes, [mount.path / name for name in files])) == list(files.values())
    assert warned() == []


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_waiting_reader_goes_before_read_ahead_and_prewarm(mount, source, monkeypatch, elsewhere):
    names = list(make_files(source, 300, prefix="many/"))
    write(source / "urgent", b"now")
    monkeypatch.setenv("STEADYFS_MAX_OPEN", "2")
    mount.set(latency_us=10_000)
    child = start("steadyfs.prewarm(sys.argv[1])" if elsewhere else "", mount.path / "many")
    try:
        if not elsewhere:
            steadyfs.prefetch(mount.path / name for name in names)
        before = until(lambda: mount.counters()["opens"] > 4 and mount.counters()["opens"])
        assert steadyfs.read_bytes(mount.path / "urgent") == b"now"
        assert mount.counters()["opens"] - before < 14
    finally:
        child.kill()
        child.communicate()


def test_a_server_that_fails_under_load_gets_less_of_it(mount, source):
    files = make_files(source, 1500, 5 * KB)
    mount.set(latency_us=2000, handle_limit=8)
    steadyfs.prefetch(mount.path / name for name in files)
    assert {name: steadyfs.read_bytes(mount.path / name) for name in files} == files
    assert mount.counters()["faults"] < 0.05 * mount.counters()["opens"]


@pytest.mark.parametrize("share", [0.1, 0.4])
def test_random_errors_do_not_lower_the_limit_for_long(share):
    rng, limits = random.Random(0), []
    estimate = adaptive_limit.AdaptiveLimit(adaptive_limit.LimitState())
    estimate.restart()
    for _ in range(20_000):
        estimate.record(rng.randint(1, min(estimate.limit, 64)), rng.random() < share)
        limits.append(estimate.limit)
    assert sum(limit < 24 for limit in limits) < 0.05 * len(limits)


def test_read_ahead_is_bounded_in_memory(mount, source, monkeypatch):
    monkeypatch.setattr("steadyfs._read.read_ahead.MOST_BYTES", 3000 * KB)
    steadyfs.configure(use_cache=False)
    files = make_files(source, 20, 5 * KB, prefix="a") | make_files(source, 40, 500 * KB, prefix="b")
    steadyfs.prefetch(mount.path / name for name in files)
    read = 0
    for name, data in files.items():
        assert steadyfs.read_bytes(mount.path / name) == data
        read += len(data)
        time.sleep(0.005)  # a consumer slower than the mount
        assert steadyfs.stats()["bytes_from_source"] - read <= 3000 * KB
    assert steadyfs.stats()["read_ahead"] > 30
    assert steadyfs.stats()["bytes_from_source"] == read
    assert current_runtime().files.read_ahead.bytes_held == 0


def test_stalled_read_ahead_keeps_no_reader_waiting(mount, source):
    names = list(make_files(source, 40))
    steadyfs.read_bytes(mount.path / names.pop())
    mount.set(stall_ppm=1_000_000, stall_ms=60_000)
    steadyfs.prefetch(mount.path / name for name in names[1:])
    until(lambda: mount.counters()["waiting"] >= 16)
    mount.set(stall_ppm=0)
    steadyfs.read_bytes(mount.path / names[0])
    assert steadyfs.stats()["timeouts"] == 0


def test_a_stopped_process_that_is_evicting_holds_no_read_up(cached):
    steadyfs.configure(cache_max_size="500kB")
    files = make_files(cached, 60)
    script = """
        steadyfs.read_bytes(sys.argv[1])
        store = steadyfs._runtime.current_runtime().cache.store()
        print(store.index.file.try_lock(steadyfs._cache.index.EVICTING), flush=True)
        sys.stdin.readline()
    """
    child = start(script, cached / "0000.bin", stdin=-1)
    assert child.stdout.readline() == "True\n"
    for name, data in [*files.items()] * 3:
        before = steadyfs.stats()["wait_seconds"]
        assert steadyfs.read_bytes(cached / name) == data
        assert steadyfs.stats()["wait_seconds"] - before < 1  # which is how long the writer waits for it
        flush()
    finish(child)


def test_without_shared_memory_it_reads_on_its_own(cached, tmp_path, monkeypatch):
    monkeypatch.setenv("STEADYFS_RUNTIME_DIR", str(write(tmp_path / "a file", b"")))
    files = make_files(cached, 5)
    for _ in range(2):
        assert {name: steadyfs.read_bytes(cached / name) for name in files} == files
    assert steadyfs.stats()["hits"] == 5


@posix_only
def test_jobs_meet_in_one_private_folder_whatever_their_temporary_folders_are(tmp_path, monkeypatch):
    monkeypatch.delenv("STEADYFS_RUNTIME_DIR")
    folder = shared_file.shared_folder(mounts.MountTable())
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert shared_file.shared_folder(mounts.MountTable()) == folder and os.stat(folder).st_mode & 0o777 == 0o700


@pytest.mark.parametrize("spare", [0, 3])
def test_reads_go_on_when_no_more_threads_are_to_be_had(cached, monkeypatch, spare):
    files = make_files(cached, 30, 2 * 10**6)
    steadyfs.read_bytes(write(cached / "first", b"x"))
    allowed, start_thread = iter(range(spare)), threading.Thread.start

    def start_or_refuse(thread):
        if next(allowed, None) is None:
            raise RuntimeError("can't start new thread")
        start_thread(thread)

    monkeypatch.setattr(threading.Thread, "start", start_or_refuse)
    steadyfs.prefetch(cached / name for name in files)
    assert {name: steadyfs.read_bytes(cached / name) for name in files} == files
