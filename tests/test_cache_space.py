"""The cache suits shuffled epochs, and stays within its size."""

import os
import random
import subprocess
import sys

import psutil
import pytest

import steadyfs

from .support import (
    KB,
    MB,
    SkippingClock,
    disk_use,
    finish,
    flush,
    make_files,
    new_job,
    posix_only,
    report,
    start,
    write,
)

LONG_AFTER_A_WRITE = 10  # seconds; a pack that has just been written is not evicted


def epoch(folder, files, rng, watch=lambda: None):
    """The share of hits."""
    hits = steadyfs.stats()["hits"]
    for number, name in enumerate(rng.sample(list(files), len(files))):
        assert steadyfs.read_bytes(folder / name) == files[name]
        if number % 20 == 0:
            watch()
    flush()
    return (steadyfs.stats()["hits"] - hits) / len(files)


@pytest.mark.parametrize(("count", "size"), [(400, 50 * KB), (1600, 5 * KB)])
def test_room_for_half_gives_half_as_hits_and_a_later_job_takes_over(cached, cache, monkeypatch, count, size):
    room, rng = count * size // 2, random.Random(0)
    monkeypatch.setenv("STEADYFS_CACHE_MAX_SIZE", str(room))
    first, second = make_files(cached, count, size, 1, "a/"), make_files(cached, count, size, 2, "b/")

    def within_limit():
        assert disk_use(cache) <= 1.05 * room

    assert min([epoch(cached, first, rng, within_limit) for _ in range(4)][1:]) >= 0.45
    new_job()  # a restart keeps its hits from the first epoch on
    assert min(epoch(cached, first, rng, within_limit) for _ in range(2)) >= 0.45
    new_job()
    assert min([epoch(cached, second, rng, within_limit) for _ in range(4)][2:]) >= 0.45


def test_files_that_the_new_job_shares_with_the_old_one_stay(cached, monkeypatch):
    monkeypatch.setenv("STEADYFS_CACHE_MAX_SIZE", "6MB")
    rng = random.Random(0)
    old, shared, new = (make_files(cached, n, 20 * KB, n, f"{n}/") for n in (230, 50, 200))
    epoch(cached, old | shared, rng)
    new_job(SkippingClock(LONG_AFTER_A_WRITE))
    for _ in range(2):
        assert epoch(cached, shared, rng) == 1
        epoch(cached, new, rng)
    assert epoch(cached, shared | new, rng) > 0.97
    assert report("verify")["damaged"] == 0


def test_a_running_job_keeps_its_entries(cached, monkeypatch):
    monkeypatch.setenv("STEADYFS_CACHE_MAX_SIZE", "2500kB")
    theirs, ours = make_files(cached, 100, seed=1, prefix="a/"), make_files(cached, 100, seed=2, prefix="b/")
    script = """
        for _ in range(2):
            list(map(steadyfs.read_bytes, sys.argv[1:]))
            print(steadyfs.stats()["hits"], flush=True)
            sys.stdin.readline()
    """
    child = start(script, *(cached / name for name in theirs), stdin=-1)
    assert child.stdout.readline() == "0\n"
    for _ in range(3):
        epoch(cached, ours, random.Random(0))
    assert finish(child) == "100\n"


def test_one_job_that_moves_on_to_other_data_takes_over_from_itself(cached):
    clock = new_job(SkippingClock())
    steadyfs.configure(cache_max_size="2500kB")
    rng = random.Random(0)
    epoch(cached, make_files(cached, 120, seed=1, prefix="a/"), rng)
    clock.skip(601)
    later = make_files(cached, 100, seed=2, prefix="b/")
    assert [epoch(cached, later, rng) for _ in range(3)][-1] > 0.9


def test_space_held_by_old_versions_is_reclaimed(cached, cache):
    new_job(SkippingClock(LONG_AFTER_A_WRITE))
    steadyfs.configure(cache_max_size="1MB")
    rng = random.Random(0)
    for seed in range(5):
        files = make_files(cached, 30, seed=seed)
        shares = [epoch(cached, files, rng) for _ in range(3)]
    assert shares[-1] > 0.9
    assert disk_use(cache) <= 1.05 * MB


def test_many_processes_stay_within_max_size(cached, cache, monkeypatch):
    monkeypatch.setenv("STEADYFS_CACHE_MAX_SIZE", "5MB")
    names = [cached / name for name in make_files(cached, 120, 300 * KB)]
    script = "steadyfs.prefetch(sys.argv[1:]); list(map(steadyfs.read_bytes, sys.argv[1:]))"
    for child in [start(script, *names[first::4]) for first in range(4)]:
        finish(child)
    assert 4 * MB < disk_use(cache) <= 5.25 * MB


def test_the_index_grows_under_a_process_that_has_it_open(cached, cache, monkeypatch):
    monkeypatch.setenv("STEADYFS_CACHE_MAX_SIZE", "1500kB")
    steadyfs.read_bytes(write(cached / "first", b"1"))
    flush()
    (index,) = cache.rglob("index")
    before = index.stat().st_size
    files = make_files(cached, 1500, 10, prefix="many/")
    assert report("prewarm", cached / "many")["fetched"] == 1500
    assert index.stat().st_size > 16 * before
    assert epoch(cached, files, random.Random(0)) == 1
    assert report("verify")["entries"] == 1501


def test_tiny_files_cannot_grow_the_index_past_max_size(cached, cache):
    steadyfs.configure(cache_max_size="110kB")
    assert 0.2 < [epoch(cached, files, random.Random(0)) for files in [make_files(cached, 900, 1)] * 2][1] < 1
    assert disk_use(cache) <= 115 * KB + 4096 * 20  # small packs round up to whole blocks
    assert report("status")["cache"]["size"] <= 110 * KB


def test_a_file_larger_than_the_cache_evicts_nothing(cached):
    steadyfs.configure(cache_max_size="1MB")
    small = make_files(cached, 10)
    epoch(cached, small, random.Random(0))
    new_job()
    steadyfs.configure(cache_max_size="1MB")
    big = make_files(cached, 1, 2 * MB, prefix="big")
    assert [epoch(cached, big, random.Random(0)) for _ in range(3)] == [0, 0, 0]
    assert epoch(cached, small, random.Random(0)) == 1


@pytest.mark.parametrize("key", ["max_size", "min_free"])
def test_a_size_that_seems_to_lack_its_unit_gets_a_warning(cached, warned, key):
    steadyfs.configure(**{f"cache_{key}": 15})
    assert steadyfs.read_bytes(write(cached / "a", b"data")) == b"data"
    assert [f"{key} is 15 bytes" in message for message in warned()] == [True]


@posix_only
def test_packs_that_another_process_removed_are_not_kept_open(cached):
    clock = new_job(SkippingClock())
    path, held = write(cached / "a", b"data"), []
    for _ in range(4):
        for _ in range(2):
            assert steadyfs.read_bytes(path) == b"data"
            flush()  # so that the second read opens the pack, and is not served from the queue
        held.append(psutil.Process().num_fds())
        report("clear")
        clock.skip(1)
    assert held[-1] <= held[0]


@pytest.mark.parametrize("in_use", [0, 40])
def test_a_smaller_max_size_evicts_only_what_it_must(cached, cache, monkeypatch, in_use):
    rng = random.Random(0)
    old, new = make_files(cached, 420, 20 * KB, 1, "old/"), make_files(cached, 10, 20 * KB, 2, "new/")
    monkeypatch.setenv("STEADYFS_CACHE_MAX_SIZE", "20GB")
    epoch(cached, old, rng)
    new_job(SkippingClock(LONG_AFTER_A_WRITE))
    steadyfs.configure(cache_max_size="11MB")  # of which the index takes 4
    used = dict(list(old.items())[:in_use])
    list(map(steadyfs.read_bytes, (cached / name for name in used)))
    assert steadyfs.prewarm(cached / "new").fetched == len(new)
    assert 10 * MB < report("status")["cache"]["size"] <= 11 * MB
    assert epoch(cached, used | new, rng) == 1
    found = report("verify")
    assert found["entries"] > 280 and found["damaged"] == 0


@posix_only
def test_a_process_that_is_out_of_descriptors_drops_no_entry(cached):
    script = """
        import contextlib
        first, other = sys.argv[1:]
        steadyfs.configure(revalidate="never", give_up_after=0.2, timeout=0.1)
        with contextlib.suppress(FileNotFoundError):
            steadyfs.read_bytes(other)
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        with contextlib.suppress(OSError):
            steadyfs.read_bytes(first)
        os._exit(0)
    """
    steadyfs.read_bytes(write(cached / "a", b"data"))
    finish(start(script, cached / "a", cached / "missing"))
    assert report("verify")["entries"] == 1


@posix_only
def test_another_container_leaves_a_copy_alone_while_it_is_in_use(cached, tmp_path, monkeypatch):
    if subprocess.run(["unshare", "--pid", "--fork", "--mount-proc", "true"]).returncode:
        pytest.skip("a PID namespace needs root")
    sweep = ["unshare", "--pid", "--fork", "--mount-proc", sys.executable, "-m", "steadyfs", "verify"]
    with steadyfs.local_path(write(cached / "a", b"data")) as copy:
        monkeypatch.setenv("STEADYFS_RUNTIME_DIR", str(tmp_path / "its own"))
        subprocess.run(sweep, check=True, capture_output=True)
        assert os.path.exists(copy)
