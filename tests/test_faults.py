"""Passing faults are invisible, and lasting errors come at once."""

import errno
import os
import pickle
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import steadyfs
from steadyfs._source import retry

from .support import KB, MB, assert_nothing_left, make_files, posix_only, python, write


def read_all(mount, files, threads=8):
    with ThreadPoolExecutor(threads) as pool:
        return dict(zip(files, pool.map(steadyfs.read_bytes, [mount.path / name for name in files]), strict=True))


@pytest.mark.parametrize("code", [121, 116, 5, 125, 107, 108, 110, 11, 103, 112, 113])
def test_a_fifth_of_round_trips_fail(mount, source, code):
    files = make_files(source, 60, 100 * KB) | make_files(source, 4, 3 * MB, prefix="sub/")
    mount.set(error_ppm=200_000, error_errno=code)
    assert read_all(mount, files) == files
    assert read_all(mount, files) == files
    assert mount.counters()["faults"] > 20
    mount.set(error_ppm=0)
    assert read_all(mount, files) == files
    assert steadyfs.stats()["misses"] == len(files)
    assert steadyfs.stats()["retries"] > 10
    assert_nothing_left()


def test_a_fifth_of_opens_end_early(mount, source, both_ways_of_reading):
    files = make_files(source, 100, 100 * KB) | make_files(source, 10, 2 * MB, prefix="sub/")
    mount.set(short_ppm=200_000)
    assert read_all(mount, files) == files
    assert mount.counters()["faults"] > 5
    mount.set(short_ppm=0)
    assert read_all(mount, files) == files


@pytest.mark.parametrize("size", [1, 4096, 100 * KB, 700 * KB])
def test_one_readers_failure_does_not_clip_anothers_file(mount, source, size, both_ways_of_reading):
    # A failed read makes the kernel shrink its idea of the file's size, for every process.
    steadyfs.configure(cache_max_size="1kB")
    data = write(source / "a", random.Random(0).randbytes(size)).read_bytes()
    mount.set(error_ppm=150_000, latency_us=100)
    with ThreadPoolExecutor(8) as pool:
        lengths = {(len(got), got == data) for got in pool.map(steadyfs.read_bytes, [mount.path / "a"] * 400)}
    assert lengths == {(size, True)}


@pytest.mark.parametrize("name", ["missing", "folder", "file/below", "file/", "loop", "x" * 300])
def test_a_lasting_error_is_the_one_that_open_raises(mount, source, name):
    (source / "folder").mkdir()
    (source / "loop").symlink_to("loop")
    write(source / "file", b"data")
    path = f"{mount.path}/{name}"
    with pytest.raises(OSError) as expected:
        open(path, "rb").close()
    with pytest.raises(OSError) as raised:
        steadyfs.read_bytes(path)
    assert (type(raised.value), str(raised.value)) == (type(expected.value), str(expected.value))
    assert steadyfs.stats()["retries"] == 0


def test_denied_fails_with_a_hint_unless_it_is_to_be_retried(mount, source):
    files = make_files(source, 30)
    mount.set(error_ppm=1_000_000, error_errno=errno.EACCES)
    with pytest.raises(PermissionError, match="retry_also"):
        steadyfs.read_bytes(mount.path / "0000.bin")
    steadyfs.configure(mounts={str(mount.path): {"retry_also": ["EACCES"]}})
    mount.set(error_ppm=300_000)
    assert read_all(mount, files) == files


def test_a_file_that_keeps_failing_on_a_mount_that_answers_is_given_up(mount, source, monkeypatch):
    monkeypatch.setattr(retry, "FILE_PATIENCE", 1.5)
    write(source / "a.bin", bytes(1000))
    mount.set(short_ppm=1_000_000)
    with pytest.raises(steadyfs.SourceUnavailableError) as raised:
        steadyfs.read_bytes(mount.path / "a.bin")
    message = str(raised.value)
    for part in ("[Errno 5]", f"{mount.path}/a.bin", "fuse.", "attempts", "although the mount answers", "doctor"):
        assert part in message
    mount.set(short_ppm=0)
    assert steadyfs.read_bytes(mount.path / "a.bin") == bytes(1000)


def test_the_error_survives_being_rebuilt_from_its_message_or_pickled():
    error = steadyfs.SourceUnavailableError(121, "Remote I/O error")
    assert steadyfs.SourceUnavailableError(f"Caught in worker 0.\nTraceback...\n{error}").errno == 121
    assert pickle.loads(pickle.dumps(error)).errno == 121


def test_retries_leave_the_global_random_numbers_alone(mount, source):
    files = make_files(source, 30)
    mount.set(error_ppm=400_000)
    state = random.getstate()
    read_all(mount, files)
    assert random.getstate() == state


def test_a_stalled_request_is_overtaken(mount, source, warned):
    steadyfs.configure(timeout=0.4)
    write(source / "a", b"data")
    mount.set(stall_trip=2, stall_ms=60_000)
    began = time.monotonic()
    assert steadyfs.read_bytes(mount.path / "a") == b"data"
    assert time.monotonic() - began < 10
    assert steadyfs.stats()["timeouts"] == 1
    assert len(warned()) == 1 and f"{mount.path}/a" in warned()[0]


def test_a_late_answer_is_used(mount, source):
    steadyfs.configure(timeout=0.1)
    write(source / "a", b"data")
    mount.set(latency_us=300_000)
    assert steadyfs.read_bytes(mount.path / "a") == b"data"


def test_running_out_of_descriptors_is_waited_out(mount, source):
    write(source / "a", b"data")
    script = """
        import resource, threading
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        steadyfs.configure(use_cache=False)
        steadyfs.read_bytes(sys.argv[1])
        hogs = []
        try:
            while True:
                hogs.append(os.dup(1))
        except OSError:
            threading.Timer(0.3, os.close, hogs[:1]).start()
        data = steadyfs.read_bytes(sys.argv[1])
        list(map(os.close, hogs[1:]))
        print(data, steadyfs.stats()["retries"] > 0)
    """
    assert python(script, mount.path / "a").strip() == "b'data' True"


def test_a_lasting_lack_of_descriptors_comes_with_advice(mount, source, monkeypatch):
    monkeypatch.setattr(retry, "FILE_PATIENCE", 0.2)
    steadyfs.configure(timeout=0.3, give_up_after=0.5)
    mount.set(error_ppm=1_000_000, error_errno=errno.EMFILE)
    with pytest.raises(steadyfs.SourceUnavailableError, match="ulimit -n"):
        steadyfs.read_bytes(mount.path / "a")


@pytest.mark.parametrize(("kind", "found"), [("s3fs", True), ("faulty", False)])
def test_not_found_gets_a_second_look_and_on_some_mounts_also_for_exists(make_mount, source, kind, found):
    mount = make_mount(source, kind=kind)
    path = mount.path / write(source / "a", b"data").name
    mount.set(fail_from=1, fail_count=2, error_errno=errno.ENOENT)
    mount.reset_counters()
    assert steadyfs.filesystem().exists(path) == found
    mount.reset_counters()
    assert steadyfs.read_bytes(path) == b"data"
    with pytest.raises(FileNotFoundError):
        steadyfs.read_bytes(mount.path / "missing")


@pytest.mark.parametrize("name", ["x[1].jpg", "a::b.jpg", "two words", "line\nbreak", "é", "\udcff\udcfe", "*"])
def test_a_plain_path_is_literal(mount, source, name, monkeypatch):
    write(source / "x1.jpg", b"wrong")
    write(source / name, b"right")
    monkeypatch.chdir(mount.path)
    for path in (mount.path / name, os.fsencode(mount.path / name), name, f"./{name}", f"file://{mount.path}/{name}"):
        assert steadyfs.read_bytes(path) == b"right"
    assert steadyfs.stats()["misses"] == 1


@posix_only
def test_a_pipe_is_refused(cached):
    os.mkfifo(cached / "pipe")
    with subprocess.Popen(["sh", "-c", "echo > pipe"], cwd=cached), pytest.raises(OSError) as raised:
        steadyfs.read_bytes(cached / "pipe")
    assert str(pickle.loads(pickle.dumps(raised.value))) == f"[Errno 22] Not a file: '{cached}/pipe'"


def test_an_empty_file(mount, source, both_ways_of_reading):
    write(source / "empty", b"")
    assert [steadyfs.read_bytes(mount.path / "empty") for _ in range(2)] == [b"", b""]
    assert steadyfs.stats()["hits"] == 1


def test_a_false_not_found_from_any_fuse_mount(mount, source):
    files = make_files(source, 300, KB)
    mount.set(error_ppm=30_000, error_errno=errno.ENOENT)
    for _ in range(2):
        assert read_all(mount, files) == files
        assert len(steadyfs.filesystem().ls(mount.path)) == len(files)
    assert mount.counters()["faults"] > 20 and steadyfs.stats()["misses"] == len(files)


@pytest.mark.parametrize(("latency_us", "most_trips"), [(0, 4), (300_000, 3)])
def test_a_typo_is_looked_for_briefly_and_exists_asks_once(mount, source, latency_us, most_trips):
    steadyfs.read_bytes(mount.path / write(source / "a", b"data").name)
    mount.set(latency_us=latency_us)
    mount.reset_counters()
    with pytest.raises(FileNotFoundError):
        steadyfs.read_bytes(mount.path / "typo")
    assert mount.counters()["trips"] <= most_trips
    mount.reset_counters()
    assert not steadyfs.filesystem().exists(mount.path / "typo")
    assert mount.counters()["trips"] == 1


def test_an_error_in_describing_an_error_loses_no_thread(mount, monkeypatch):
    steadyfs.configure(timeout=0.5, give_up_after=2)
    monkeypatch.setattr("steadyfs._source.mount.backend.MountBackend.translate", lambda *_: 1 / 0)
    with pytest.raises(FileNotFoundError):
        steadyfs.read_bytes(mount.path / "missing")
    assert_nothing_left()
