"""Open files cost what is read of them, and under `install` behave as they do plainly."""

import errno
import io
import os
import random
import subprocess
import sys
import threading
import time

import pytest
from PIL import Image

import steadyfs

from .support import (
    KB,
    MB,
    assert_nothing_left,
    encoded,
    finish,
    flush,
    make_files,
    picture,
    python,
    start,
    until,
    write,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs FUSE")
fcntl = pytest.importorskip("fcntl")

from . import differential


@pytest.fixture(scope="module")
def data():
    return random.Random(0).randbytes(40 * MB)


@pytest.fixture
def root(writable):
    steadyfs.install(writable)
    return writable


def test_random_operations_give_what_they_give_plainly(writable):
    differential.compare(writable, range(12), is_fuse=True)


# Pay for what you read


def test_random_rows_move_little_and_are_then_hits(mount, source, data):
    write(source / "rows", data)
    steadyfs.install(mount.path)
    offsets = random.Random(1).sample(range(0, len(data), 4000), 100)
    for most_bytes, most_trips in [(100 * 14 * KB, 210), (0, 5)]:
        mount.reset_counters()
        with open(mount.path / "rows", "rb") as file:
            for offset in offsets:
                file.seek(offset)
                assert file.read(4000) == data[offset : offset + 4000]
        assert mount.counters()["bytes_read"] <= most_bytes
        assert mount.counters()["trips"] <= most_trips
    assert_nothing_left()


def test_a_scan_of_headers_fetches_no_pixels(mount, source):
    png = encoded(picture(0, (1000, 900)), compress_level=0)
    paths = [mount.path / write(source / f"{number}.png", png).name for number in range(5)]
    steadyfs.install(mount.path)
    assert [Image.open(path).size for path in paths] == [(1000, 900)] * 5
    assert mount.counters()["bytes_read"] < 5 * 50 * KB
    assert Image.open(paths[0]).tobytes() == picture(0, (1000, 900)).tobytes()


def test_a_reader_of_lines_gets_wide_read_ahead(mount, source):
    write(source / "lines", (b"x" * 99 + b"\n") * 200_000)
    steadyfs.install(mount.path)
    with open(mount.path / "lines") as file:
        assert sum(1 for _ in file) == 200_000
    assert steadyfs.stats()["misses"] < 40
    assert mount.counters()["bytes_read"] < 21 * MB


@pytest.mark.parametrize(
    ("opener", "size", "first_read"),
    [("open", 30 << 20, 16), ("steadyfs.open", 30 << 20, 16), ("open", MB, 16), ("open", 30 << 20, 3 * MB)],
)
def test_open_files_share_one_memory_budget_and_hold_few_descriptors(mount, source, opener, size, first_read):
    count = 600 if first_read == 16 else 100
    for number in range(count):
        os.truncate(write(source / f"{number}", b"%16d" % number), size)
    script = f"""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, ({1024 if size > MB else 2048},) * 2)
        steadyfs.configure(cache_max_size="50MB")
        steadyfs.install(sys.argv[1])
        files = []
        for number in reversed(range({count})):  # the newest shows that the server's clock has moved on for all
            files.append({opener}(f"{{sys.argv[1]}}/{{number}}", "rb"))
            assert int(files[-1].read({first_read})[:16]) == number
        assert all(file.read(100) == bytes(100) for file in files)
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """
    time.sleep(0.05)
    assert int(python(script, mount.path)) * KB < 300 * MB


def test_the_size_or_a_lock_of_a_large_file_costs_no_copy(mount, source, data):
    write(source / "large", data)
    steadyfs.install(mount.path)
    with open(mount.path / "large", "rb") as file:
        size = os.fstat(file.fileno()).st_size
        assert size == len(data) and mount.counters()["bytes_read"] == 0
        descriptor = file.fileno()
        mount.set(error_ppm=1_000_000)
        assert os.pread(descriptor, 10, 39 * MB) == data[39 * MB :][:10]
        mount.set(error_ppm=0)


# As plainly


COUNTER = """
    import fcntl
    steadyfs.install(os.path.dirname(sys.argv[1]))
    for _ in range(50):
        with open(sys.argv[1]) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            count = int(file.read())
            with open(sys.argv[1], "r+") as output:
                output.write(f"{count + 1:9}")
"""


def test_a_counter_under_a_lock(writable):
    counter = write(writable / "counter", b"0")
    for child in [start(COUNTER, counter) for _ in range(4)]:
        finish(child)
    assert int(counter.read_bytes()) == 200


@pytest.mark.parametrize("size", [10, 2 * MB])
def test_calls_on_the_descriptor_reach_the_file(root, source, size):
    path = write(root / "a", bytes(size))
    with open(path, "rb") as file:
        descriptor = file.fileno()
        assert os.fstat(descriptor) == os.stat(descriptor) == path.stat()
        os.fchmod(descriptor, 0o640)
        os.fsync(file)
        fcntl.lockf(file, fcntl.LOCK_SH)
        assert file.fileno() == descriptor
        refusal = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
        assert subprocess.run([sys.executable, "-c", refusal, path], capture_output=True).returncode
    assert subprocess.run([sys.executable, "-c", refusal, path]).returncode == 0
    assert (source / "a").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("size", [10, 2 * MB])
def test_tailing_a_log_that_another_machine_writes(mount, source, size):
    log = write(source / "log", b"x" * size + b"\n")
    steadyfs.install(mount.path)
    mount.set(error_ppm=50_000, short_ppm=50_000)
    with open(mount.path / "log") as file:
        assert len(file.readline()) == size + 1
        for number in range(30):
            with log.open("a") as output:
                print(number, file=output)
            assert (file.readline(), file.readline()) == (f"{number}\n", "")
    assert_nothing_left()


@pytest.mark.parametrize(("size", "read"), [(10, open), (10, steadyfs.open), (2 * MB, open), (2 * MB, steadyfs.open)])
def test_a_log_that_keeps_growing_can_be_read(mount, source, size, read):
    def append():
        with log.open("ab", buffering=0) as output:
            while not done.wait(0.005):
                output.write(b"line\n")

    log, done = write(source / "log", b"line\n" * (size // 5)), threading.Event()
    steadyfs.install(mount.path)
    writer = threading.Thread(target=append)
    writer.start()
    try:
        with (io.open if read is open else read)(mount.path / "log", "rb") as file:
            text = file.read()
    finally:
        done.set()
        writer.join()
    assert len(text) >= size and log.read_bytes().startswith(text)


CHANGES = {
    "link": lambda path: os.link(path, path.with_name("other")),
    "chmod": lambda path: path.chmod(0o600),
    "rename": lambda path: path.rename(path.with_name("other")),
    "remove": lambda path: path.unlink(),
    "replace": lambda path: write(path.with_name("other"), b"new").replace(path),
}


def read_on(path, data, change, opener):
    with opener(write(path, data), "rb") as file:
        assert file.read(100) == data[:100]
        CHANGES[change](path)
        assert file.read() == data[100:]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("is_installed", [False, True])
def test_an_open_file_reads_on(writable, data, change, is_installed):
    if is_installed:
        steadyfs.install(writable)
    read_on(writable / "large", data, change, open if is_installed else steadyfs.open)
    assert_nothing_left()


@pytest.mark.parametrize("size", [100, 2 * MB])
@pytest.mark.parametrize("is_cached", [False, True])
def test_a_change_in_place_is_seen(root, size, is_cached):
    path = write(root / "a", bytes(size))
    if is_cached:
        path.read_bytes()
    with open(path, "rb", buffering=0) as file:
        assert file.read(10) == bytes(10)
        with path.open("r+b") as output:
            output.write(b"n" * 50)
        assert file.read(10) == b"n" * 10


def test_small_matters(root):
    def observe():
        with open(os.fsencode(path), "rb") as file, open(path, "rb", buffering=0) as raw:
            with pytest.raises(io.UnsupportedOperation):
                raw.write(b"x")
            with pytest.raises(OSError) as beyond:
                raw.seek(10**6, os.SEEK_DATA)
            seen = [file.name, raw.name, raw.seek(5, os.SEEK_DATA), raw.seek(5, os.SEEK_HOLE), beyond.value.errno]
        with Image.open(path) as image, pytest.raises(OSError) as truncated:
            seen.append(image.fp.name)
            image.load()
        with pytest.raises(OSError) as unknown:
            Image.open(root / "text")
        with pytest.raises(OSError) as missing:
            os.stat(os.fsencode(root / "missing"))
        seen += [missing.value.filename, [isinstance(entry, os.DirEntry) for entry in os.scandir(root)]]
        errors = [(type(error.value), str(error.value)) for error in (truncated, unknown)]
        return [*seen, *errors, os.path.exists(f"{path}/."), os.path.isdir(f"{root}/.")]

    path = write(root / "a.jpg", encoded(picture(0, (200, 200)), "JPEG")[:-3000])
    write(root / "text", b"no image")
    installed = observe()
    steadyfs.uninstall()
    assert installed == observe()


def test_an_open_file_rides_out_a_remount(mount, source, data):
    write(source / "large", data)
    steadyfs.install(mount.path)
    with open(mount.path / "large", "rb") as file:
        assert file.read(100) == data[:100]
        mount.remount()
        assert file.read() == data[100:]


def test_closing_does_not_wait_out_an_outage(mount, source, data):
    write(source / "large", data)
    steadyfs.configure(timeout=0.2, give_up_after=0.4)
    with steadyfs.open(mount.path / "large") as file:
        file.read(10)
        mount.set(hang=1)
        with pytest.raises(steadyfs.SourceUnavailableError) as raised:
            file.read()
    assert raised.value.errno == errno.ETIMEDOUT
    mount.set(hang=0)
    flush()
    until(lambda: not mount.counters()["handles"])


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("cached_bytes", [100, None])
@pytest.mark.parametrize("is_installed", [False, True])
def test_a_cached_file_reads_on_while_its_name_is_read_again(writable, data, change, cached_bytes, is_installed):
    path = write(writable / "large", data)
    if is_installed:
        steadyfs.install(writable)
    opener = open if is_installed else steadyfs.open
    with opener(path, "rb") as file:
        file.read(cached_bytes)
    flush()
    with opener(path, "rb") as file:
        CHANGES[change](path)
        python("os.path.exists(sys.argv[1]) and steadyfs.open(sys.argv[1]).read(1)", path)
        assert file.read() == data


def test_reading_a_file_does_not_end_a_lock_on_it(root):
    refusal = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    with open(write(root / "a", b"a"), "r+") as writer:
        fcntl.lockf(writer, fcntl.LOCK_EX)
        with open(root / "a") as reader:
            assert reader.read() == "a"
            assert subprocess.run([sys.executable, "-c", refusal, root / "a"], capture_output=True).returncode


def test_a_lock_on_a_file_that_is_gone_does_not_wait_for_its_copy(root, source):
    path = write(root / "a", bytes(2 * MB))
    path.read_bytes()
    with open(path, "rb") as mapped, open(path, "rb") as locked:
        mapped.fileno()
        (source / "a").unlink()
        fcntl.flock(locked, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_a_file_that_was_written_before_it_is_opened_is_cached(root):
    write(root / "first", b"a").read_bytes()
    path = write(root / "a", bytes(2 * MB))
    with open(path, "rb") as file:
        assert "copies" in os.readlink(f"/proc/self/fd/{file.fileno()}")


def test_an_open_file_takes_about_one_descriptor(writable):
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        steadyfs.install(sys.argv[1])
        files = [open(f"{sys.argv[1]}/{name}", "rb") for name in os.listdir(sys.argv[1])]
        assert {os.fstat(file.fileno()).st_size for file in files} == {10}
    """
    make_files(writable, 190, 10)
    python(script, writable)
