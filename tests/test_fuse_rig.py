"""The FUSE rig does what its knobs say, so that tests built on it prove something."""

import errno
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.rigs.fuse_mount import FaultyMount, unavailable

pytestmark = pytest.mark.skipif(unavailable() is not None, reason=unavailable() or "")

DATA = bytes(range(1, 251)) * 40
HALF = len(DATA) // 2


@pytest.fixture
def mount(source):
    (source / "file").write_bytes(DATA)
    with FaultyMount(source) as mount:
        yield mount


def errno_of(call, *args):
    try:
        call(*args)
    except OSError as error:
        return error.errno
    return 0


def stat_errors(mount, count):
    """Of names that are new to the kernel, which may repeat a failed lookup of one it knows."""
    for number in range(count):
        (mount.source / str(number)).touch()
    return [errno_of(os.stat, mount.path / str(number)) for number in range(count)]


def seconds_for(call, *args):
    start = time.monotonic()
    call(*args)
    return time.monotonic() - start


def wait_until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_mirrors_the_source(mount):
    names = [os.fsdecode(b"\xff-%d" % number) for number in range(1500)]
    for name in names:
        os.link(mount.source / "file", mount.source / name)
    (mount.source / "link").symlink_to(names[0])
    assert sorted(os.listdir(mount.path)) == sorted([*names, "file", "link"])
    assert (mount.path / "link").read_bytes() == DATA
    seen, real = (mount.path / "file").stat(), (mount.source / "file").stat()
    assert (seen.st_ino, seen.st_mtime_ns, seen.st_ctime_ns) == (real.st_ino, real.st_mtime_ns, real.st_ctime_ns)
    assert errno_of(os.stat, mount.path / "absent") == errno.ENOENT
    assert errno_of(os.mkdir, mount.path / "new") == errno.EROFS


def test_an_open_file_outlives_its_replacement(mount):
    with open(mount.path / "file", "rb", buffering=0) as old:
        (mount.source / "draft").write_bytes(b"new")
        (mount.source / "draft").replace(mount.source / "file")
        assert (mount.path / "file").read_bytes() == b"new"
        assert old.read(len(DATA)) == DATA


def test_every_read_of_a_file_costs_three_trips(mount):
    for _ in range(2):
        mount.reset_counters()
        with open(mount.path / "file", "rb", buffering=0) as file:
            file.read(len(DATA))
        expected = {"trips": 3, "lookups": 1, "opens": 1, "reads": 1, "bytes_read": len(DATA), "faults": 0}
        assert expected.items() <= mount.counters().items()


def test_latency_overlaps(mount):
    os.path.exists(mount.path / "first")  # until its handshake is through, the kernel makes one lookup at a time
    mount.set(latency_us=100_000)
    paths = [mount.path / str(number) for number in range(16)]
    with ThreadPoolExecutor(16) as pool:
        assert 0.1 <= seconds_for(lambda: list(pool.map(os.path.exists, paths))) < 1


def test_chosen_trips_fail_or_stall(mount):
    mount.set(fail_from=2, fail_count=2, error_errno=errno.EIO, stall_trip=5, stall_ms=100)
    assert stat_errors(mount, 4) == [0, errno.EIO, errno.EIO, 0]
    assert seconds_for(os.stat, mount.path / "file") >= 0.1
    assert mount.counters()["faults"] == 3


def test_random_errors_repeat(mount):
    mount.set(error_ppm=300_000)
    first = stat_errors(mount, 200)
    mount.remount()
    assert stat_errors(mount, 200) == first
    assert 40 < first.count(errno.EREMOTEIO) < 80


def test_silent_damage(mount):
    mount.set(zero_opens=2)
    zeroed = DATA[:HALF] + bytes(HALF)
    assert [(mount.path / "file").read_bytes() for _ in range(3)] == [zeroed, zeroed, DATA]
    mount.set(short_ppm=1_000_000)
    with open(mount.path / "file", "rb") as file:
        assert file.read() == DATA[:HALF]
        assert os.fstat(file.fileno()).st_size == len(DATA)


def test_handle_limit(mount):
    mount.set(handle_limit=1)
    with open(mount.path / "file", "rb"):
        assert errno_of(open, mount.path / "file") == errno.EREMOTEIO
    wait_until(lambda: mount.counters()["handles"] == 0)
    assert (mount.path / "file").read_bytes() == DATA
    assert (mount.counters()["refused"], mount.counters()["peak_handles"]) == (1, 2)


def test_cached_names_and_coarse_times(mount):
    os.utime(mount.source / "file", (1.5, 1.5))
    mount.set(cache_names_s=60, whole_seconds=1)
    assert [(mount.path / "file").stat().st_mtime for _ in range(3)] == [1, 1, 1]
    assert mount.counters()["trips"] == 1


@pytest.mark.parametrize("hang", [1, 2])
def test_hang(mount, hang):
    mount.set(hang=hang)
    reader = subprocess.Popen(["cat", mount.path / "file"])
    wait_until(lambda: mount.counters()["waiting"] == 1)
    reader.kill()
    if hang == 2:
        time.sleep(0.1)
        assert reader.poll() is None
        mount.set(hang=0)
    reader.wait(10)
    assert mount.counters()["waiting"] == 0


def test_drop_unmount_and_remount(mount):
    mount.drop()
    assert errno_of(os.stat, mount.path / "file") == errno.ENOTCONN
    mount.unmount()
    assert os.listdir(mount.path) == []
    with ThreadPoolExecutor(1) as short_lived:
        short_lived.submit(mount.remount).result()
    assert (mount.path / "file").read_bytes() == DATA


def test_a_killed_owner_leaves_no_mount_even_if_stuck_in_it(tmp_path):
    script = (
        "import signal, sys; from tests.rigs.fuse_mount import FaultyMount;"
        "mount = FaultyMount(sys.argv[1], hang=2); signal.setitimer(signal.ITIMER_REAL, 0.1); mount.path.stat()"
    )
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    owner = subprocess.Popen([sys.executable, "-c", script, tmp_path], cwd=Path(__file__).parents[1], env=env)
    assert owner.wait(10) < 0
    wait_until(lambda: str(tmp_path) not in Path("/proc/self/mountinfo").read_text())
