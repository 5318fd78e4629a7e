"""A hit is as fresh as open(), and a read never mixes versions."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import steadyfs
from steadyfs._base.clock import Clock
from steadyfs._runtime import current_runtime

from .support import KB, SkippingClock, make_files, new_job, rewrite_keeping_size_and_mtime, until, write


def replace(path, data):
    draft = write(path.with_name("draft"), data)
    os.utime(draft, ns=(path.stat().st_atime_ns, path.stat().st_mtime_ns))
    draft.replace(path)


@pytest.mark.parametrize("change", [rewrite_keeping_size_and_mtime, replace])
def test_a_change_is_seen_at_once(mount, source, change, both_ways_of_reading):
    write(source / "a", b"v000")
    for number in range(1, 30):
        change(source / "a", b"v%03d" % number)
        assert [steadyfs.read_bytes(mount.path / "a") for _ in range(2)] == [b"v%03d" % number] * 2
    assert steadyfs.stats()["hits"] == 29
    (source / "a").unlink()
    with pytest.raises(FileNotFoundError):
        steadyfs.read_bytes(mount.path / "a")


def test_a_change_is_seen_where_the_kernel_caches_names_and_attributes(mount, source, both_ways_of_reading):
    mount.set(cache_names_s=60)
    for data in (b"one", b"two", b"a longer one", b"x"):
        write(source / "a", data)
        assert [steadyfs.read_bytes(mount.path / "a") for _ in range(3)] == [data] * 3
    assert steadyfs.stats()["hits"] == 8


def test_timestamps_in_whole_seconds_do_not_vouch_for_a_new_file(mount, source, both_ways_of_reading):
    mount.set(whole_seconds=1)
    for number in range(20):
        write(source / "a", b"v%03d" % number)
        assert steadyfs.read_bytes(mount.path / "a") == b"v%03d" % number
    until(lambda: steadyfs.read_bytes(mount.path / "a") and steadyfs.stats()["hits"])


@pytest.mark.parametrize("cache_names_s", [0, 60])
def test_a_hit_takes_no_more_round_trips_than_open_and_moves_no_data(mount, source, cache_names_s):
    mount.set(cache_names_s=cache_names_s)
    paths = [mount.path / name for name in make_files(source, 20)]
    for path in paths:
        steadyfs.read_bytes(path)
    mount.reset_counters()
    for path in paths:
        path.open("rb").close()
    opening = mount.counters()["trips"]
    mount.reset_counters()
    for path in paths:
        steadyfs.read_bytes(path)
    assert 20 <= mount.counters()["trips"] <= opening
    assert mount.counters()["bytes_read"] == 0


@pytest.mark.parametrize(
    ("old", "new"), [(5000 * KB, 5000 * KB), (200 * KB, 300 * KB), (20 * KB, 50 * KB), (50 * KB, 20 * KB)]
)
def test_a_rewrite_in_mid_read_gives_one_version(mount, source, old, new, both_ways_of_reading):
    write(source / "a", b"o" * old)
    mount.set(latency_us=150_000)
    with ThreadPoolExecutor(1) as pool:
        read = pool.submit(steadyfs.read_bytes, mount.path / "a")
        until(lambda: mount.counters()["reads"] > (old > 500 * KB) * 2)
        write(source / "a", b"n" * new)
        mount.set(latency_us=0)
        assert read.result() in (b"o" * old, b"n" * new)
    assert steadyfs.read_bytes(mount.path / "a") == b"n" * new


@pytest.mark.parametrize("change", [replace, write])
@pytest.mark.parametrize(("old", "new"), [(100, 200), (200, 100), (100, 100), (100, 0), (0, 100), (8192, 200 * KB)])
@pytest.mark.parametrize("step", ["opens", "reads"])
def test_a_small_file_that_changes_after_its_lookup_is_whole(
    mount, source, change, old, new, step, both_ways_of_reading
):
    steadyfs.read_bytes(mount.path / write(source / "first", b"x").name)
    write(source / "a", b"o" * old)
    mount.reset_counters()
    mount.set(latency_us=30_000)
    with ThreadPoolExecutor(1) as pool:
        read = pool.submit(steadyfs.read_bytes, mount.path / "a")
        until(lambda: mount.counters()[step] or read.done())
        change(source / "a", b"n" * new)
        mount.set(latency_us=0)
        assert read.result() in (b"o" * old, b"n" * new)
    assert steadyfs.read_bytes(mount.path / "a") == b"n" * new


@pytest.mark.parametrize(
    ("cache_names_s", "revalidate", "stall_ms"), [(60, "always", 0), (0, "never", 0), (0, "always", 200)]
)
def test_a_small_file_that_is_overwritten_bit_by_bit_is_whole(mount, source, cache_names_s, revalidate, stall_ms):
    steadyfs.configure(revalidate=revalidate)
    mount.set(cache_names_s=cache_names_s)
    write(source / "a", b"o" * 10_000), write(source / "first", b"x")
    time.sleep(2.1)
    steadyfs.read_bytes(mount.path / "first")
    os.stat(mount.path / "a")
    mount.reset_counters()
    mount.set(latency_us=20_000, stall_trip=3, stall_ms=stall_ms)
    with ThreadPoolExecutor(1) as pool, open(source / "a", "r+b", buffering=0) as file:
        read = pool.submit(steadyfs.read_bytes, mount.path / "a")
        until(lambda: mount.counters()["opens"])
        for _ in range(100):
            file.write(b"n" * 100)
            time.sleep(0.004)
        assert read.result() in (b"o" * 10_000, b"n" * 10_000)


@pytest.mark.parametrize(("no_direct", "trips"), [(0, 3), (1, 4)])
def test_a_small_file_at_rest_takes_three_round_trips_where_the_mount_allows(mount, source, no_direct, trips):
    files = make_files(source, 10, 10 * KB)
    write(source / "first", b"x")
    mount.set(no_direct=no_direct)
    time.sleep(2.1)
    assert steadyfs.read_bytes(mount.path / "first") == b"x"
    assert steadyfs.read_bytes(mount.path / "0000.bin") == files.pop("0000.bin")
    mount.reset_counters()
    assert {name: steadyfs.read_bytes(mount.path / name) for name in files} == files
    assert mount.counters()["trips"] == trips * len(files)
    assert steadyfs.stats()["retries"] == 0


def test_reads_beside_a_busy_writer_are_whole(mount, source):
    write(source / "a", bytes(300 * KB))
    stop = threading.Event()

    def keep_replacing():
        number = 0
        while not stop.wait(0.03):
            number += 1
            replace(source / "a", bytes([number % 256]) * (300 * KB + number % 256))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(keep_replacing)
        try:
            seen = set()
            while len(seen) < 20:
                data = steadyfs.read_bytes(mount.path / "a")
                assert data == data[:1] * (300 * KB + data[0])
                seen.add(data[0])
        finally:
            stop.set()


def test_a_duration_trusts_a_check_for_that_long(cached):
    steadyfs.configure(revalidate="1s")
    began = time.monotonic()
    assert steadyfs.read_bytes(write(cached / "a", b"old")) == b"old"
    write(cached / "a", b"newer")
    until(lambda: steadyfs.read_bytes(cached / "a") == b"newer")
    assert time.monotonic() - began >= 0.99


def test_bytes_read_ahead_are_used_once_and_not_after_their_shelf_life(mount, source):
    clock = new_job(SkippingClock())
    write(source / "a", b"old")
    steadyfs.prefetch(mount.path / "a")
    until(lambda: steadyfs.stats()["bytes_from_source"])
    assert steadyfs.read_bytes(mount.path / "a") == b"old"
    assert steadyfs.stats()["read_ahead"] == 1
    write(source / "a", b"new")
    assert steadyfs.read_bytes(mount.path / "a") == b"new"
    write(source / "b", b"old")
    steadyfs.prefetch([mount.path / "b", mount.path / "missing", ""])
    until(lambda: steadyfs.stats()["bytes_from_source"] == 9)
    clock.skip(31)
    until(lambda: not current_runtime().files.read_ahead.is_active)
    write(source / "b", b"new")
    assert steadyfs.read_bytes(mount.path / "b") == b"new"


def test_a_job_that_mostly_waits_for_checks_is_told_both_fixes_once(mount, source, warned):
    new_job(Clock(monotonic=lambda: 50 * time.monotonic()))
    steadyfs.configure(timeout="10m", give_up_after="1h")
    files = make_files(source, 10, prefix="set/a/") | make_files(source, 10, prefix="set/ab/")
    mount.set(latency_us=10_000)
    for name in list(files)[::5] * 12:
        steadyfs.read_bytes(mount.path / name)
    (message,) = warned()
    assert "steadyfs.torch.DataLoader" in message
    assert f'[mounts."{mount.path}/set"]\n    revalidate = "never"' in message


def test_a_change_is_seen_through_a_symlink_from_one_mount_into_another(mount, source, make_mount, tmp_path):
    other = make_mount(write(tmp_path / "other/a", b"").parent, cache_names_s=60)
    (source / "data").symlink_to(other.path)
    steadyfs.read_bytes(mount.path / write(source / "own", b"x").name)
    for data in (b"one", b"two", b"a longer one"):
        write(other.source / "a", data)
        assert [steadyfs.read_bytes(mount.path / "data/a") for _ in range(2)] == [data] * 2


def test_a_file_that_was_found_missing_is_not_served_unchecked(cached):
    steadyfs.read_bytes(write(cached / "a", b"data"))
    (cached / "a").unlink()
    for revalidate in ("always", "1h", "never"):
        steadyfs.configure(revalidate=revalidate)
        with pytest.raises(FileNotFoundError):
            steadyfs.read_bytes(cached / "a")
