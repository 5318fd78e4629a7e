"""The cache can fail; the read cannot."""

import os
import random
import shutil
import subprocess
import sys
import time

import pytest

import steadyfs

from .support import KB, files_in, flush, make_files, new_job, posix_only, report, start, until


def read_all(folder, files):
    read = {name: steadyfs.read_bytes(folder / name) for name in files}
    flush()
    return read


@pytest.mark.parametrize("revalidate", ["always", "never", "1h"])
def test_a_flipped_byte_anywhere(cached, cache, monkeypatch, revalidate):
    monkeypatch.setenv("STEADYFS_CACHE_MAX_SIZE", "100kB")
    monkeypatch.setenv("STEADYFS_REVALIDATE", revalidate)
    files = make_files(cached, 2, 40)
    read_all(cached, files)
    originals = {path: path.read_bytes() for path in files_in(cache)}
    assert len(originals) == 2
    for path, original in originals.items():
        used = [*range(48), *range(4096, 4096 + 3 * 64)] if path.name == "index" else range(len(original))
        for at in used:
            for other, content in originals.items():
                with other.open("r+b") as file:
                    file.write(content)
            with path.open("r+b") as file:
                file.seek(at)
                file.write(bytes([original[at] ^ 1 << at % 8]))
            assert read_all(cached, files) == files
            assert read_all(cached, files) == files


@pytest.mark.parametrize("damage", ["truncate", "halve", "scramble", "zero"])
@pytest.mark.parametrize("which", ["index", "pack-*"])
def test_a_ruined_file_gives_one_warning_at_most_and_the_cache_recovers(cached, cache, warned, damage, which):
    steadyfs.configure(revalidate="never", cache_max_size="10MB")
    files = make_files(cached, 50)
    read_all(cached, files)
    for path in cache.rglob(which):
        size = path.stat().st_size
        with path.open("r+b") as file:
            if damage in ("truncate", "halve"):
                file.truncate(size // 2 if damage == "halve" else 0)
            else:
                file.write(random.Random(0).randbytes(size) if damage == "scramble" else bytes(size))
    for _ in range(2):
        assert read_all(cached, files) == files
    hits = steadyfs.stats()["hits"]
    assert read_all(cached, files) == files
    assert steadyfs.stats()["hits"] - hits == 50
    assert len(warned()) <= 1


@posix_only
@pytest.mark.parametrize("folder", ["cache", "run"])
def test_a_folder_deleted_in_mid_run(cached, tmp_path, warned, folder):
    files = make_files(cached, 30)
    for name, data in list(files.items()) * 2:
        assert steadyfs.read_bytes(cached / name) == data
        if name.endswith("5.bin"):
            shutil.rmtree(tmp_path / folder, ignore_errors=True)
    until(lambda: read_all(cached, files) == files and files_in(tmp_path / "cache"))
    assert len(warned()) == (folder == "cache")


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if sys.platform != "linux" or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "small", disk]).returncode:
        pytest.skip("mounting a small disk needs root on Linux")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_full_disk(cached, small_disk, warned, monkeypatch, when):
    monkeypatch.setenv("STEADYFS_RUNTIME_DIR", str(small_disk))
    steadyfs.configure(cache_dir=small_disk, cache_max_size="1GB")
    files = make_files(cached, 100)
    if when == "during":
        read_all(cached, list(files)[:10])
    subprocess.run(["dd", "if=/dev/zero", f"of={small_disk}/hog"], capture_output=True)
    for _ in range(2):
        assert read_all(cached, files) == files
    with steadyfs.local_path(cached / "0001.bin") as path, open(path, "rb") as copy:
        assert copy.read() == files["0001.bin"]
    assert steadyfs.stats()["hits"] >= (20 if when == "during" else 0)
    assert len(warned()) == 1


def test_min_free_is_kept(cached, small_disk):
    steadyfs.configure(cache_dir=small_disk, cache_max_size="10MB", cache_min_free="50%")
    files = make_files(cached, 100)
    assert read_all(cached, files) == files
    assert 0.48 < shutil.disk_usage(small_disk).free / 2**20 < 0.6


def test_a_disk_that_is_below_min_free_from_the_start_is_reported(cached, warned):
    steadyfs.configure(cache_min_free="99.9%")
    files = make_files(cached, 3)
    assert read_all(cached, files) == files
    assert len(warned()) == 1 and "min_free" in warned()[0]


def test_a_read_only_disk(cached, small_disk, warned):
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    steadyfs.configure(cache_dir=small_disk)
    files = make_files(cached, 10)
    assert read_all(cached, files) == files
    assert len(warned()) == 1 and "Read-only" in warned()[0]


def test_a_cache_folder_that_is_a_file(cached, cache, warned):
    cache.write_text("mine")
    files = make_files(cached, 3)
    assert read_all(cached, files) == files
    assert cache.read_text() == "mine"
    assert len(warned()) == 1


def test_kills_at_random_moments(cached, monkeypatch):
    monkeypatch.setenv("STEADYFS_CACHE_MAX_SIZE", "12MB")
    monkeypatch.setenv("STEADYFS_REVALIDATE", "never")
    sets = [make_files(cached, 100, 90 * KB, 1, "a/"), make_files(cached, 30, 300 * KB, 2, "b/")]
    script = """
        import glob
        paths = glob.glob(sys.argv[1] + "/*")
        print(flush=True)
        while True:
            steadyfs.prefetch(paths)
            list(map(steadyfs.read_bytes, paths))
    """
    rng = random.Random(0)
    for turn in range(8):
        child = start(script, cached / "ab"[turn % 2])
        child.stdout.readline()
        time.sleep(rng.uniform(0.005, 0.08))
        child.kill()
        child.communicate()
    assert report("verify")["damaged"] == 0
    for files in sets:
        assert read_all(cached, files) == files


@posix_only
def test_the_cache_is_private(cached, cache):
    steadyfs.read_bytes(cached / next(iter(make_files(cached, 1))))
    flush()
    (own,) = cache.iterdir()
    assert not any(path.stat().st_mode & 0o077 for path in (own, *own.iterdir()))


@posix_only
def test_a_folder_that_somebody_else_planted_is_not_used(cached, cache, tmp_path, warned):
    (tmp_path / "theirs").mkdir()
    cache.mkdir()
    (cache / f"steadyfs-v2-{os.geteuid()}").symlink_to(tmp_path / "theirs")
    files = make_files(cached, 2)
    assert read_all(cached, files) == files
    assert not files_in(tmp_path / "theirs")
    assert len(warned()) == 1


def test_a_cache_in_format_1_opens_whole(cached, cache):
    """Written by hand from the description in docs/architecture.md, so that neither can drift."""
    import struct

    from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

    from steadyfs._runtime import current_runtime

    steadyfs.configure(revalidate="never")
    folder = cache / os.path.basename(current_runtime().cache.folder)
    name, data = b"\0https://example.invalid/a.jpg", b"stored by an earlier release"
    key, version = xxh3_128_intdigest(name), 7
    header = struct.pack("<QQQQ", 1, 0xABC, len(data + name), 0)
    checksum = xxh3_64_intdigest(data) ^ key >> 64 ^ version
    slot = struct.pack("<QQQIIIHHIIdd", key % 2**64, version, checksum, 0xABC, 0, len(data), len(name), 0, 0, 0, 0, 0)
    folder.mkdir(parents=True)
    (folder / "pack-00000abc").write_bytes(data + name)
    pages = header + struct.pack("<Q", xxh3_64_intdigest(header)), slot
    (folder / "index").write_bytes(b"".join(page.ljust(4096, b"\0") for page in pages))
    assert folder.name.startswith("steadyfs-v2-")
    assert report("verify")["entries"] == 1
    new_job()
    cache_now = current_runtime().cache
    assert cache_now.load(key, cache_now.find(key)) == data
