"""No silent hang."""

import errno
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import steadyfs
from steadyfs._source.mount import descriptors
from steadyfs._source.source import Source

from .rigs import fuse_server
from .support import assert_nothing_left, finish, make_files, new_job, python, start, until, write

HANG, ERRORS = {"hang": 1}, {"error_ppm": 1_000_000, "error_errno": errno.ENOTCONN}
HEALTHY = {"hang": 0, "error_ppm": 0}


@pytest.mark.parametrize(("outage", "code"), [(HANG, errno.ETIMEDOUT), (ERRORS, errno.ENOTCONN)])
def test_a_cold_read_gives_up_on_time_and_later_ones_at_once(mount, source, warned, outage, code):
    files = make_files(source, 3)
    steadyfs.configure(timeout=0.5, give_up_after=2)
    mount.set(**outage)
    began = time.monotonic()
    with pytest.raises(steadyfs.SourceUnavailableError, match=r"0000\.bin.*down for.*attempt") as raised:
        steadyfs.read_bytes(mount.path / "0000.bin")
    assert 2 <= time.monotonic() - began < 3
    assert raised.value.errno == code
    with pytest.raises(steadyfs.SourceUnavailableError, match="0 attempts"):
        steadyfs.read_bytes(mount.path / "0001.bin")
    assert len(warned()) == 1 and str(mount.path / "0000.bin") in warned()[0]
    mount.set(**HEALTHY)
    until(
        lambda: not steadyfs._runtime.current_runtime().router.locate(mount.path / "x").route.source.health.is_down, 2
    )
    assert steadyfs.read_bytes(mount.path / "0002.bin") == files["0002.bin"]
    assert_nothing_left()


def test_the_process_exits_with_threads_stuck_on_the_mount(mount, source):
    write(source / "a", b"data")
    mount.set(hang=1)
    script = """
        steadyfs.configure(timeout=0.2, give_up_after=0.6)
        try:
            steadyfs.read_bytes(sys.argv[1])
        except steadyfs.SourceUnavailableError:
            print("gave up")
    """
    assert finish(start(script, mount.path / "a"), 20) == "gave up\n"


@pytest.mark.parametrize("outage", [HANG, ERRORS])
def test_files_that_this_job_has_read_cost_one_timeout_in_all(mount, source, outage):
    files = make_files(source, 40)
    steadyfs.configure(timeout=0.5)
    for name in files:
        steadyfs.read_bytes(mount.path / name)
    mount.set(**outage)
    began = time.monotonic()
    assert {name: steadyfs.read_bytes(mount.path / name) for name in files} == files
    assert 0.5 <= time.monotonic() - began < 1.5
    assert steadyfs.stats()["outage_hits"] == 40


def test_a_copy_that_only_an_earlier_job_checked_is_not_served_in_an_outage(mount, source):
    make_files(source, 2)
    for name in ("0000.bin", "0001.bin"):
        steadyfs.read_bytes(mount.path / name)
    new_job()
    steadyfs.configure(timeout=0.2, give_up_after=0.6)
    checked = steadyfs.read_bytes(mount.path / "0000.bin")
    mount.set(hang=1)
    assert steadyfs.read_bytes(mount.path / "0000.bin") == checked
    with pytest.raises(steadyfs.SourceUnavailableError):
        steadyfs.read_bytes(mount.path / "0001.bin")


def test_a_file_seen_to_be_deleted_is_not_served_in_an_outage(mount, source):
    steadyfs.configure(timeout=0.2, give_up_after=0.6)
    steadyfs.read_bytes(mount.path / write(source / "a", b"old").name)
    (source / "a").unlink()
    with pytest.raises(FileNotFoundError):
        steadyfs.read_bytes(mount.path / "a")
    mount.set(hang=1)
    with pytest.raises(steadyfs.SourceUnavailableError):
        steadyfs.read_bytes(mount.path / "a")


@pytest.mark.parametrize("outage", [HANG, ERRORS])
def test_waiting_reads_finish_soon_after_the_mount_returns(mount, source, warned, outage):
    files = make_files(source, 20)
    steadyfs.configure(timeout=0.5, max_open=4)
    mount.set(**outage)
    with ThreadPoolExecutor(20) as pool:
        reads = [pool.submit(steadyfs.read_bytes, mount.path / name) for name in files]
        until(warned)
        mount.set(**HEALTHY)
        returned = time.monotonic()
        assert [read.result() for read in reads] == list(files.values())
    assert time.monotonic() - returned < 2


def test_an_outage_that_ended_unwatched_does_not_fail_the_next_read(mount, source):
    write(source / "a", b"data")
    script = """
        import multiprocessing
        steadyfs.configure(timeout=0.2, give_up_after=0.5)
        worker = multiprocessing.get_context("fork").Process(target=steadyfs.read_bytes, args=sys.argv[1:])
        worker.start()
        worker.join()
        print(worker.exitcode, flush=True)
        sys.stdin.readline()
        print(steadyfs.read_bytes(sys.argv[1]))
    """
    mount.set(hang=1)
    child = start(script, mount.path / "a", stdin=-1)
    assert child.stdout.readline() == "1\n"
    mount.set(hang=0)
    time.sleep(0.3)
    assert finish(child) == "b'data'\n"


def test_read_ahead_that_is_caught_by_an_outage_is_served_from_the_cache(mount, source):
    steadyfs.configure(timeout=0.5)
    files = {mount.path / name: data for name, data in make_files(source, 5).items()}
    assert {path: steadyfs.read_bytes(path) for path in files} == files
    mount.set(hang=1)
    steadyfs.prefetch(files)
    assert {path: steadyfs.read_bytes(path) for path in files} == files
    assert steadyfs.stats()["outage_hits"] == 5 and steadyfs.stats()["timeouts"] == 1


def test_a_read_that_stalls_while_its_mount_answers_is_given_up(mount, source):
    steadyfs.configure(timeout=5, give_up_after=2.5)
    path = mount.path / write(source / "a", b"data").name
    mount.reset_counters()
    mount.set(stall_trip=2, stall_ms=4000)
    with pytest.raises(steadyfs.SourceUnavailableError, match=r"got nowhere .* although the mount answers"):
        steadyfs.read_bytes(path)
    assert_nothing_left()


def test_a_wait_that_has_no_end_is_announced_as_such(mount, source, warned):
    steadyfs.configure(timeout=0.3, give_up_after="never")
    mount.set(hang=1)
    with ThreadPoolExecutor(1) as pool:
        read = pool.submit(steadyfs.read_bytes, mount.path / write(source / "a", b"data").name)
        until(warned)
        mount.set(hang=0)
    assert read.result() == b"data" and "give_up_after = never" in warned()[0]


def test_stuck_threads_are_bounded(mount, source):
    steadyfs.configure(timeout=0.3, give_up_after=0.5)
    before, fs = threading.active_count(), steadyfs.filesystem()
    mount.set(hang=1)
    for turn in range(6):
        with pytest.raises(steadyfs.SourceUnavailableError):
            fs.sizes([mount.path / f"{turn}-{number}" for number in range(100)])
    assert threading.active_count() - before < 140


def test_one_mount_does_not_hold_up_another(make_mount, source, warned):
    files = make_files(source, 80)
    steadyfs.configure(timeout=0.3)
    hung, healthy = make_mount(source, hang=1), make_mount(source)
    before = threading.active_count()
    with ThreadPoolExecutor(1) as pool:
        steadyfs.prefetch(hung.path / name for name in files)
        stuck = pool.submit(steadyfs.read_bytes, hung.path / "0000.bin")
        until(warned)
        assert {name: steadyfs.read_bytes(healthy.path / name) for name in files} == files
        assert threading.active_count() - before < 40
        hung.set(hang=0)
        assert stuck.result() == files["0000.bin"]


def test_ctrl_c_ends_a_read_that_hangs(mount, source):
    mount.set(hang=1)
    restore = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    child = start(restore + "steadyfs.read_bytes(sys.argv[1])", mount.path / "a")
    until(lambda: mount.counters()["waiting"])
    child.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in child.communicate(timeout=10)[1]


def test_routing_and_frozen_hits_do_not_touch_the_mount(mount, source, tmp_path, monkeypatch):
    files = make_files(source, 5, prefix="deep/er/")
    (tmp_path / "data").symlink_to(mount.path / "deep")
    monkeypatch.setenv("STEADYFS_REVALIDATE", "never")
    for name in files:
        steadyfs.read_bytes(mount.path / name)
    mount.set(hang=1)
    assert python("print(len(steadyfs.read_bytes(sys.argv[1])))", tmp_path / "data/er/0003.bin") == "20000\n"
    assert mount.counters()["waiting"] == 0


@pytest.mark.parametrize("how", ["drop", "unmount"])
def test_a_mount_that_goes_away_is_an_outage_and_not_a_missing_file(mount, source, warned, how):
    files = make_files(source, 2)
    steadyfs.configure(timeout=0.3)
    steadyfs.read_bytes(mount.path / "0000.bin")
    getattr(mount, how)()
    steadyfs.configure(timeout=0.3)  # forgets the routes, as time would
    with ThreadPoolExecutor(2) as pool:
        read = pool.submit(steadyfs.read_bytes, mount.path / "0001.bin")
        listing = pool.submit(steadyfs.filesystem().ls, mount.path)
        until(warned)
        assert steadyfs.read_bytes(mount.path / "0000.bin") == files["0000.bin"]
        mount.remount()
        assert read.result() == files["0001.bin"]
        assert len(listing.result()) == 2


def test_a_suspended_reader_does_not_take_the_pause_for_an_outage(mount, source):
    write(source / "a", b"data")
    mount.set(latency_us=200_000)
    child = start(
        "steadyfs.configure(timeout=1, give_up_after=2); print(steadyfs.read_bytes(sys.argv[1]))", mount.path / "a"
    )
    until(lambda: mount.counters()["lookups"])
    child.send_signal(signal.SIGSTOP)
    time.sleep(2.5)
    child.send_signal(signal.SIGCONT)
    assert finish(child) == "b'data'\n"


@pytest.mark.parametrize("processes", [1, 4])
def test_reads_do_not_pile_onto_a_mount_that_is_down(mount, source, processes):
    make_files(source, 64)
    script = """
        import logging, threading, time
        from concurrent.futures import ThreadPoolExecutor
        root, processes = sys.argv[1], int(sys.argv[2])
        steadyfs.configure(timeout=0.3)
        is_down = threading.Event()
        logging.getLogger("steadyfs").addFilter(lambda line: "not answered" in line.getMessage() and is_down.set())
        threading.Thread(target=steadyfs.read_bytes, args=[f"{root}/0000.bin"]).start()
        is_down.wait()
        share = next((share for share in range(1, processes) if not os.fork()), 0)
        with ThreadPoolExecutor(64) as pool:
            reads = pool.map(steadyfs.read_bytes, [f"{root}/{n:04d}.bin" for n in range(share, 64, processes)])
            print("waiting", flush=True)
            assert all(len(data) == 20_000 for data in reads)
        if share:
            os._exit(0)
        assert not any(os.wait()[1] for _ in range(1, processes))
    """
    mount.set(hang=1)
    child = start(script, mount.path, processes)
    try:
        assert [child.stdout.readline() for _ in range(processes)] == ["waiting\n"] * processes
        time.sleep(2.5)  # for second attempts and further probes
        assert 1 < mount.counters()["waiting"] <= 16
    finally:
        mount.set(hang=0)
        finish(child)


def test_reads_go_on_once_a_wedged_mount_is_replaced(mount, source, make_mount, warned, request):
    if os.geteuid():
        pytest.skip("a bind mount needs root")
    files = make_files(source, 20)
    steadyfs.configure(timeout=0.01, give_up_after=30)
    other = make_mount(source)
    old_root = os.open(mount.path, os.O_RDONLY)  # or the old server would end, and unmount the new one
    request.addfinalizer(lambda: (mount.drop(), os.close(old_root)))
    mount.set(hang=1)
    with ThreadPoolExecutor(20) as pool:
        reads = pool.map(steadyfs.read_bytes, [mount.path / name for name in files])
        until(lambda: any("has not answered" in line for line in warned()))
        time.sleep(1.5)  # until its probes have grown rare
        try:
            fuse_server.unmount(mount.path)
            subprocess.run(["mount", "--bind", other.path, mount.path], check=True)
            assert steadyfs.read_bytes(mount.path / write(source / "new", b"data").name) == b"data"
            assert mount.counters()["waiting"] > 8
        finally:
            mount.set(hang=0)
        assert list(reads) == list(files.values())


def test_a_mount_that_returns_just_after_a_try_has_not_found_it(mount, source, monkeypatch):
    def miss_and_return(path, flags=0):
        monkeypatch.setattr(descriptors, "acquire", acquire)
        try:
            return acquire(path, flags)
        finally:
            mount.remount()

    (known, known_data), (other, other_data) = make_files(source, 2).items()
    assert steadyfs.read_bytes(mount.path / known) == known_data
    mount.unmount()
    acquire = descriptors.acquire
    monkeypatch.setattr(descriptors, "acquire", miss_and_return)
    monkeypatch.setattr(Source, "_looks", lambda self, opens: 1)  # as on NFS
    assert steadyfs.read_bytes(mount.path / other) == other_data
