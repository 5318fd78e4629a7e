"""One shared copy of a large file, and `cached_path`."""

import errno
import mmap
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import steadyfs
from steadyfs._cache.copies import Copies

from .support import (
    KB,
    MB,
    SkippingClock,
    assert_nothing_left,
    command,
    disk_use,
    files_in,
    finish,
    flush,
    make_files,
    new_job,
    posix_only,
    python,
    report,
    start,
    write,
)

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
MAP = """
    import hashlib, mmap
    steadyfs.install(os.path.dirname(sys.argv[1]))
    with open(sys.argv[1], "rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    print(hashlib.md5(memory).hexdigest())
"""


@pytest.fixture(scope="module")
def data():
    return random.Random(0).randbytes(40 * MB + 1)


@pytest.fixture
def path(mount, source, data):
    return mount.path / write(source / "large.bin", data).name


def mapping(path):
    with steadyfs.open(path) as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def copies_in(cache):
    flush()
    return [path for path in cache.glob("*/copies/*") if not path.suffix]


def flip_a_byte(path, at):
    mode = path.stat().st_mode
    path.chmod(0o600)
    with path.open("r+b") as file:
        file.seek(at)
        byte = file.read(1)
        file.seek(at)
        file.write(bytes([byte[0] ^ 1]))
    path.chmod(mode)


def test_four_processes_fetch_it_once_and_a_later_one_not_at_all(mount, path, data, cache):
    mount.set(latency_us=2000)
    digests = {finish(child) for child in [start(MAP, path) for _ in range(4)]}
    assert len(data) <= mount.counters()["bytes_read"] < len(data) + MB
    assert disk_use(cache) < len(data) + 6 * MB
    mount.reset_counters()
    assert {python(MAP, path)} == digests
    assert mount.counters()["bytes_read"] == 0
    assert mapping(path)[:] == data


@pytest.mark.parametrize("first", [steadyfs.prewarm, steadyfs.cached_path, mapping])
def test_a_warm_copy_is_not_verified_again(path, data, first, monkeypatch):
    first(path)
    new_job()
    monkeypatch.setattr(Copies, "drop_damaged", None)
    for _ in range(2):
        assert mapping(path)[-9:] == data[-9:]
        assert os.path.getsize(steadyfs.cached_path(path)) == len(data)


def test_a_copy_is_verified_again_after_a_restart(path, monkeypatch):
    mapping(path)
    verified, verify = [], Copies.drop_damaged
    monkeypatch.setattr(Copies, "drop_damaged", lambda *args: verified.append(args) or verify(*args))
    monkeypatch.setattr("steadyfs._cache.copies.boot", lambda: "another")
    mapping(path), mapping(path)
    assert len(verified) == 1


def test_holders_keep_the_old_version(path, source, data, cache):
    old, old_path = mapping(path), steadyfs.cached_path(path)
    write(source / path.name, data[::-1])
    assert mapping(path)[:] == Path(steadyfs.cached_path(path)).read_bytes() == data[::-1]
    assert old[:] == Path(old_path).read_bytes() == data
    assert len(copies_in(cache)) == 2


@pytest.mark.parametrize("size", [0, 100, 2 * MB])
def test_cached_path_is_shared_read_only_and_checked(cached, size):
    original = write(cached / "a b.nii.gz", os.urandom(size))
    copy = Path(steadyfs.cached_path(original))
    assert copy != original and copy.name == original.name and copy.read_bytes() == original.read_bytes()
    assert not copy.stat().st_mode & 0o222
    assert python("print(steadyfs.cached_path(sys.argv[1]))", original).strip() == str(copy)
    assert steadyfs.read_bytes(original) == original.read_bytes()
    assert Path(steadyfs.cached_path(write(original, b"new"))).read_bytes() == b"new"


def test_cached_path_of_a_local_file_is_that_file(source):
    assert steadyfs.cached_path(write(source / "a", b"")) == str(source / "a")
    assert steadyfs.cached_path(source) == str(source)
    with pytest.raises(FileNotFoundError):
        steadyfs.cached_path(source / "missing")


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def test_folders(mount, source):
    make_files(source / "set", 70, KB, prefix="a/b/"), make_files(source / "set", 2, 2 * MB)
    (source / "set/empty").mkdir()
    (source / "set/link").symlink_to("0000.bin")
    mount.set(error_ppm=50_000, short_ppm=50_000)
    first = steadyfs.cached_path(mount.path / "set")
    assert os.path.basename(first) == "set" and contents(first) == contents(source / "set")
    mount.reset_counters()
    assert steadyfs.cached_path(f"{mount.path}/set/") == first
    with steadyfs.local_path(mount.path / "set") as private:
        assert contents(private) == contents(first)
        write(Path(private, "0001.bin"), b"the caller's own")
    assert not os.path.exists(private) and mount.counters()["bytes_read"] == 0
    before = contents(source / "set")
    write(source / "set/new", b"new"), (source / "set/0001.bin").unlink()
    assert contents(steadyfs.cached_path(mount.path / "set")) == contents(source / "set")
    assert contents(first) == before
    assert_nothing_left()


@pytest.mark.parametrize("read", [steadyfs.read_bytes, mapping, lambda p: Path(steadyfs.cached_path(p)).read_bytes()])
@pytest.mark.parametrize("damage", ["data", "checksum", "size", "truncated", "deleted"])
def test_damage_is_found_and_only_that_range_fetched(mount, path, data, cache, read, damage):
    steadyfs.cached_path(path)
    (copy,) = copies_in(cache)
    sums = copy.with_suffix(".sums")
    {
        "data": lambda: flip_a_byte(copy, 30 * MB),
        "checksum": lambda: flip_a_byte(sums, 8000),
        "size": lambda: flip_a_byte(sums, 1),
        "truncated": lambda: (copy.chmod(0o600), os.truncate(copy, MB)),
        "deleted": copy.unlink,
    }[damage]()
    new_job()
    mount.reset_counters()
    assert read(path)[:] == data
    assert damage not in ("data", "checksum") or mount.counters()["bytes_read"] < 10 * MB
    new_job()
    steadyfs.read_bytes(path)
    assert report("verify")["damaged"] == 0


def test_the_commands_know_copies(mount, path, source, data, cache):
    write(source / "other", data[: 2 * MB])
    assert report("prewarm", mount.path)["fetched_bytes"] == len(data) + 2 * MB
    assert report("prewarm", mount.path)["already_cached"] == 2
    assert 42 * MB < report("status")["cache"]["large_files_size"] < 43 * MB
    assert report("verify").items() >= {"entries": 2, "bytes": len(data) + 2 * MB, "damaged": 0}.items()
    flip_a_byte(max(copies_in(cache), key=os.path.getsize), 5)
    assert report("verify", expect=1)["damaged"] == 1
    assert report("prewarm", mount.path, "--dry-run")["fetched"] == 1
    assert report("clear", path)["entries"] == 1
    assert 2 * MB < report("status")["cache"]["large_files_size"] < 3 * MB
    python("steadyfs.cached_path(sys.argv[1])", mount.path / "other")
    command("clear")
    assert disk_use(cache) < 5 * MB and not list(cache.glob("*/trees/*")) and not copies_in(cache)


def test_clear_leaves_what_is_held(path, data):
    memory, copy = mapping(path), steadyfs.cached_path(path)
    command("clear")
    assert memory[:] == Path(copy).read_bytes() == data
    assert Path(steadyfs.cached_path(path)).read_bytes() == data


@posix_only
@pytest.mark.parametrize("hold", ["memory = mmap.mmap(file.fileno(), 0, access=1)", "steadyfs.cached_path(file.name)"])
def test_a_copy_is_evicted_only_when_nobody_holds_it(cached, cache, monkeypatch, hold):
    monkeypatch.setenv("STEADYFS_CACHE_MAX_SIZE", "5MB")
    old, new = (write(cached / name, os.urandom(3 * MB)) for name in ("old", "new"))
    script = f"""
        import mmap
        with steadyfs.open(sys.argv[1]) as file:
            {hold}
        print(flush=True)
        sys.stdin.readline()
    """
    holder = start(script, old, stdin=subprocess.PIPE)
    holder.stdout.readline()
    python("steadyfs.read_bytes(sys.argv[1])", old)  # so the last to use it has ended
    assert report("prewarm", new, expect=1)["did_not_fit"] == 1
    finish(holder)
    assert report("prewarm", new)["fetched"] == 1
    assert disk_use(cache) < 5 * MB


def test_a_full_cache_makes_room_for_large_files_that_are_missed_twice(cached, cache):
    steadyfs.configure(cache_max_size="10MB")
    for files in (make_files(cached, 4, 2 * MB, 1, "old"), make_files(cached, 4, 2 * MB, 2, "new")):
        new_job(SkippingClock(10))
        steadyfs.configure(cache_max_size="10MB")
        for _ in range(4):
            hits = steadyfs.stats()["hits"]
            for name, data in files.items():
                assert steadyfs.read_bytes(cached / name) == data
                flush()
        assert steadyfs.stats()["hits"] - hits == 4
        assert disk_use(cache) <= 10 * MB


def test_a_long_wait_shows_progress(mount, path, warned, monkeypatch):
    monkeypatch.setattr("steadyfs._read.real_files._QUIET_FOR", 0)
    mapping(path)
    (message,) = warned()
    assert f"making a local copy of {path}" in message and "of 40 MB" in message


# No room


@pytest.mark.parametrize("setting", [{"cache_max_size": "10MB"}, {"use_cache": False}, {"cache_dir": "/proc/none"}])
def test_without_the_cache_a_read_is_still_protected(mount, path, data, setting):
    steadyfs.configure(**setting)
    mount.set(error_ppm=50_000, short_ppm=50_000)
    memory, copy = mapping(path), steadyfs.cached_path(path)
    mount.set(error_ppm=0, short_ppm=0)
    assert steadyfs.cached_path(path) == copy and not os.stat(copy).st_mode & 0o222
    mount.set(hang=1)
    assert memory[:] == Path(copy).read_bytes() == data


def test_a_private_copy_for_cached_path_ends_with_its_process(cached, monkeypatch):
    monkeypatch.setenv("STEADYFS_CACHE_MAX_SIZE", "3MB")
    make_files(cached / "set", 2, 2 * MB)
    script = "copy = steadyfs.cached_path(sys.argv[1]); print(copy, *sorted(os.listdir(copy)))"
    copy, *names = python(script, cached / "set").split()
    assert names == ["0000.bin", "0001.bin"] and not os.path.exists(copy)


@pytest.fixture
def small_disk(tmp_path, monkeypatch):
    """It holds the cache and the system's temporary folder."""
    disk = tmp_path / "disk"
    disk.mkdir()
    if sys.platform != "linux" or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=50m", "small", disk]).returncode:
        pytest.skip("mounting a small disk needs root on Linux")
    monkeypatch.setattr(tempfile, "tempdir", str(disk))
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_file_that_the_disk_cannot_hold(mount, path, data, small_disk, warned):
    steadyfs.configure(cache_dir=small_disk, cache_max_size="1GB", cache_min_free="20MB")
    assert steadyfs.cached_path(path) == str(path)
    assert mapping(path)[:] == data
    (message,) = warned()
    assert str(path) in message and "needs 40 MB, and there is room for 3" in message
    with pytest.raises(OSError, match="needs 40 MB") as raised, steadyfs.local_path(path):
        pass
    assert raised.value.errno == errno.ENOSPC
    assert steadyfs.read_bytes(path) == data
    flush()
    assert shutil.disk_usage(small_disk).free >= 19.9 * MB


def test_a_disk_that_others_have_filled(cached, small_disk):
    steadyfs.configure(cache_dir=small_disk)
    steadyfs.read_bytes(write(cached / "first", b""))
    flush()
    with pytest.raises(OSError, match="No space"):
        write(small_disk / "filler", bytes(60 * MB))
    for size in (100, 2 * MB):
        data = os.urandom(size)
        assert mapping(write(cached / "a", data))[:] == data
        assert Path(steadyfs.cached_path(cached / "a")).read_bytes() == data


@linux_only
def test_the_descriptor_cannot_change_the_copy(path):
    with steadyfs.open(path) as file, pytest.raises(OSError):
        os.write(file.fileno(), b"x")


def test_a_copys_files_may_be_let_go_of_at_any_moment(cached, monkeypatch):
    def files_and_let_go(copies, id, files=Copies._files):
        found = files(copies, id)
        copies.close_all()
        return found

    monkeypatch.setattr(Copies, "_files", files_and_let_go)
    path = write(cached / "large", bytes(2 * MB))
    assert Path(steadyfs.cached_path(path)).read_bytes() == steadyfs.read_bytes(path) == bytes(2 * MB)
    assert steadyfs.stats()["bytes_from_source"] == 2 * MB


def test_old_versions_that_were_given_out_count_towards_max_size(cached, cache, monkeypatch):
    monkeypatch.setenv("STEADYFS_CACHE_MAX_SIZE", "5MB")
    for version in range(6):
        new_job(SkippingClock(10))
        path = write(cached / "draft", bytes([version]) * 2 * MB).replace(cached / "large")
        assert Path(steadyfs.cached_path(path)).read_bytes() == path.read_bytes()
    sizes = {found.st_ino: found.st_size for found in map(os.stat, files_in(cache))}
    assert sum(sizes.values()) < 5 * MB


def test_a_file_that_was_put_into_a_cached_folder_is_not_given_out_again(cached):
    make_files(cached / "set", 2)
    folder = Path(steadyfs.cached_path(cached / "set"))
    folder.chmod(0o700)
    write(folder / "stray", b"")
    assert sorted(os.listdir(steadyfs.cached_path(cached / "set"))) == ["0000.bin", "0001.bin"]


def test_prewarm_keeps_its_rate_with_a_large_file(path):
    assert steadyfs.prewarm(path, rate="40MB").seconds > 0.8
