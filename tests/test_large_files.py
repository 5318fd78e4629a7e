"""Large files are read by range, in bounded memory, and as one version."""

import errno
import hashlib
import multiprocessing
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

import steadyfs
from steadyfs._read.ranges import InRanges

from .support import MB, assert_nothing_left, disk_use, leftovers, picture, python, until, write

SIZE = 45 * MB


@pytest.fixture(scope="module")
def data():
    return random.Random(0).randbytes(SIZE)


@pytest.fixture
def path(mount, source, data):
    return mount.path / write(source / "big.bin", data).name


def test_through_faults_and_then_from_the_cache(mount, path, data):
    mount.set(error_ppm=50_000, short_ppm=50_000)
    assert steadyfs.read_bytes(path) == data
    mount.reset_counters()
    with steadyfs.local_path(path) as copy, open(copy, "rb") as file:
        assert file.read() == data
    assert mount.counters()["bytes_read"] == 0
    assert_nothing_left()


@pytest.mark.parametrize("no_direct", [0, 1])
@pytest.mark.parametrize("size", [(128 << 10) - 1, 128 << 10, 512 << 10, (512 << 10) + 1, (8 << 20) + 4095, SIZE])
def test_sizes_at_which_the_way_of_reading_changes(mount, source, data, size, no_direct):
    write(source / "a", data[:size])
    mount.set(no_direct=no_direct)
    assert steadyfs.read_bytes(mount.path / "a") == data[:size]
    assert steadyfs.stats()["retries"] == 0


def test_a_slice_does_not_wait_for_the_rest(mount, path, data):
    with steadyfs.open(path) as file:
        assert file.read(4000) == data[:4000]
    assert steadyfs.filesystem().cat_file(path, -10) == data[-10:]
    assert mount.counters()["bytes_read"] < 10 * MB


def test_random_seeks_and_ranges(path, source, data):
    rng = random.Random(1)
    spans = [(start := rng.randrange(SIZE), start + rng.choice([1, 5000, 9 * MB])) for _ in range(30)]
    with steadyfs.open(path) as file:
        assert all(file.read(end - file.seek(start)) == data[start:end] for start, end in spans)
    starts, ends = map(list, zip(*spans, strict=True))
    for file in (path, source / "big.bin"):
        assert steadyfs.filesystem().cat_ranges([file] * 30, starts, ends) == [data[start:end] for start, end in spans]
    assert_nothing_left()


@pytest.mark.parametrize("revalidate", ["always", "never"])
def test_an_open_file_never_gives_bytes_of_a_newer_version(path, source, data, revalidate):
    steadyfs.configure(revalidate=revalidate)
    with steadyfs.open(path) as file:
        file.read(10)
        write(source / "big.bin", data[::-1])
        assert file.read(10) == data[10:20]
        with pytest.raises(OSError, match="changed while") as raised:
            file.read()
    assert raised.value.errno == errno.ESTALE
    assert steadyfs.read_bytes(path) == data[::-1]


def test_read_bytes_starts_over_if_the_cached_version_is_incomplete_and_gone(path, source, data):
    steadyfs.configure(revalidate="never")
    steadyfs.filesystem().cat_file(path, 0, 10)
    write(source / "big.bin", data[::-1])
    assert steadyfs.read_bytes(path) == data[::-1]


def test_a_file_larger_than_the_cache(path, data, cache):
    steadyfs.configure(cache_max_size="20MB")
    for _ in range(2):
        assert steadyfs.read_bytes(path) == data
    assert disk_use(cache) <= 21 * MB
    assert steadyfs.stats()["bytes_from_cache"] > 12 * MB


def test_the_deadline_is_on_progress(mount, source, warned):
    steadyfs.configure(timeout=0.5, give_up_after=0.6)
    write(source / "a", bytes(30 * MB))
    mount.set(latency_us=50_000)
    assert steadyfs.read_bytes(mount.path / "a") == bytes(30 * MB)
    assert steadyfs.stats()["wait_seconds"] > 0.6
    assert warned() == []


def test_cached_blocks_are_served_in_an_outage(mount, path, data):
    steadyfs.configure(timeout=0.3, give_up_after=1)
    steadyfs.read_bytes(path)
    mount.set(hang=1)
    assert steadyfs.read_bytes(path) == data


def test_memory_is_bounded(mount, source):
    with (source / "huge").open("wb") as file:
        file.truncate(400 * MB)
    script = """
        import hashlib
        with steadyfs.open(sys.argv[1]) as file:
            print(hashlib.file_digest(file, "sha1").hexdigest())
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """
    digest, peak_kb = python(script, mount.path / "huge").split()
    assert digest == hashlib.sha1(bytes(400 * MB)).hexdigest()
    assert int(peak_kb) < 270_000  # Python, the read-ahead, and the writer's queue if that falls behind


def test_a_file_opened_before_a_fork_reads_on_in_both(path, data):
    with steadyfs.open(path) as file:
        file.read(9 * MB)
        child = multiprocessing.get_context("fork").Process(target=lambda: exit(file.read() != data[9 * MB :]))
        child.start()
        assert file.read() == data[9 * MB :]
        child.join()
    assert child.exitcode == 0


def test_an_open_file_reads_on_after_configure(path, data):
    with steadyfs.open(path) as file, steadyfs.open(path) as idle:
        assert file.read(9 * MB) == idle.read(9 * MB)
        steadyfs.configure(timeout=5)
        assert file.read() == data[9 * MB :]
    assert_nothing_left()


def test_a_block_that_failed_to_be_read_ahead_is_asked_for_again(mount, path, data):
    with steadyfs.open(path) as file:
        file.read(MB), file.read(2 * MB), file.read(2 * MB)
        until(lambda: leftovers().keys() == {"descriptors"})
        mount.set(error_ppm=1_000_000, error_errno=errno.EACCES)
        assert file.read(5 * MB) == data[5 * MB : 10 * MB]
        until(lambda: mount.counters()["faults"] and leftovers().keys() == {"descriptors"})
        mount.set(error_ppm=0)
        assert file.read() == data[10 * MB :]


def test_read_bytes_gives_up_on_a_file_that_never_stops_changing(source, path, monkeypatch):
    def change_and_read(*args):
        os.utime(source / path.name)
        return read_range(*args)

    read_range = InRanges.read_at
    monkeypatch.setattr(InRanges, "read_at", change_and_read)
    with pytest.raises(OSError, match="changed while"):
        steadyfs.read_bytes(path)
    assert_nothing_left()


def test_one_page_of_a_large_image(mount, source):
    pages = [picture(seed, (1000, 1000)) for seed in range(14)]
    pages[0].save(source / "a.tif", save_all=True, append_images=pages[1:])
    for root in (mount.path, source):
        with steadyfs.open_image(root / "a.tif") as image:
            assert isinstance(image, Image.Image) and image.tobytes() == pages[0].tobytes()
    assert mount.counters()["bytes_read"] < 20 * MB


def test_read_bytes_starts_over_when_the_file_changes_between_its_blocks(mount, path, source, data):
    draft = write(source / "draft", data[::-1])
    mount.set(latency_us=300_000)
    with ThreadPoolExecutor(1) as pool:
        read = pool.submit(steadyfs.read_bytes, path)
        until(lambda: mount.counters()["reads"])
        draft.replace(source / "big.bin")
        mount.set(latency_us=0)
        assert read.result() == data[::-1]
