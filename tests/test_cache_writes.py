"""The reader does not wait for the cache."""

import contextlib
import logging
import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import steadyfs
from steadyfs._base import system
from steadyfs._cache import eviction
from steadyfs._cache.disk import Disk
from steadyfs._runtime import current_runtime

from .support import (
    KB,
    MB,
    SkippingClock,
    assert_nothing_left,
    finish,
    flush,
    make_files,
    new_job,
    open_store,
    posix_only,
    python,
    report,
    start,
    until,
    write,
)


class Gate:
    """Calls that go through it wait while it is shut."""

    def __init__(self):
        self._is_open = threading.Event()
        self._is_open.set()
        self.is_waited_at = threading.Event()

    def before(self, function):
        def call(*args):
            if not self._is_open.is_set():
                self.is_waited_at.set()
                self._is_open.wait()
            return function(*args)

        return call

    @contextlib.contextmanager
    def shut(self):
        self._is_open.clear()
        try:
            yield
        finally:
            self._is_open.set()


def read_all(folder, files):
    return {name: steadyfs.read_bytes(folder / name) for name in files}


def gated_writes(gate):
    return Disk(pwrite=gate.before(system.pwrite), pwritev=gate.before(system.pwritev))


@pytest.mark.parametrize("revalidate", ["always", "never"])
def test_a_file_is_delivered_before_it_is_stored_and_is_a_hit_meanwhile(cached, revalidate):
    gate, files = Gate(), make_files(cached, 5)
    new_job(disk=gated_writes(gate))
    steadyfs.configure(revalidate=revalidate)
    with gate.shut():
        assert [read_all(cached, files) for _ in range(2)] == [files] * 2
        assert (steadyfs.stats()["misses"], steadyfs.stats()["hits"]) == (5, 5)
        assert gate.is_waited_at.wait(5)
    assert report("verify")["entries"] == 5


def test_a_queued_entry_is_checked_like_any_other(cached):
    gate = Gate()
    new_job(disk=gated_writes(gate))
    with gate.shut():
        for data in (b"old", b"newer"):
            assert steadyfs.read_bytes(write(cached / "a", data)) == data
        (cached / "a").unlink()
        with pytest.raises(FileNotFoundError):
            steadyfs.read_bytes(cached / "a")
        assert not current_runtime().cache.is_stalled
    new_job()
    steadyfs.configure(revalidate="never")
    with pytest.raises(FileNotFoundError):
        steadyfs.read_bytes(cached / "a")


@pytest.mark.parametrize("method", [pytest.param("fork", marks=posix_only), "spawn", "main", "atexit"])
def test_a_process_that_ends_loses_no_entry(cached, tmp_path, method):
    make_files(cached, 20)
    program = """
import atexit, multiprocessing, os, sys, time
from pathlib import Path

def read():
    import steadyfs
    from steadyfs import _runtime
    from steadyfs._base.clock import Clock
    from steadyfs._cache.disk import Disk
    slow = Disk(pwrite=lambda *args: (time.sleep(0.01), Disk().pwrite(*args)))
    _runtime.start_over(f"{os.getpid()}-{time.time_ns()}", Clock(), slow)
    for path in Path(sys.argv[1]).iterdir():
        steadyfs.read_bytes(path)

if __name__ == "__main__":
    if sys.argv[2] == "main":
        read()
    elif sys.argv[2] == "atexit":
        atexit.register(read)
        import steadyfs
    else:
        worker = multiprocessing.get_context(sys.argv[2]).Process(target=read)
        worker.start()
        worker.join()
"""
    subprocess.run([sys.executable, write(tmp_path / "job.py", program.encode()), cached, method], check=True)
    assert report("verify")["entries"] == 20


def test_reads_go_on_during_an_eviction(cached, monkeypatch):
    monkeypatch.setenv("STEADYFS_CACHE_MAX_SIZE", "1MB")
    read_all(cached, make_files(cached, 60, prefix="old/"))
    gate, files = Gate(), make_files(cached, 10, seed=1, prefix="new/")
    new_job(SkippingClock(10), Disk(unlink=gate.before(Disk().unlink)))
    read_all(cached, files)
    flush()
    with gate.shut():
        assert read_all(cached, files) == files
        assert gate.is_waited_at.wait(5)
        assert read_all(cached, files) == files
        script = "print(sum(len(steadyfs.read_bytes(path)) for path in sys.argv[1:]), steadyfs.stats()['timeouts'])"
        other = subprocess.run(
            [sys.executable, "-c", f"import sys, steadyfs; {script}", *(cached / name for name in files)],
            capture_output=True,
            check=True,
        )
        assert other.stdout.split() == [b"200000", b"0"]
    assert steadyfs.stats()["timeouts"] == 0


def test_what_is_queued_is_bounded(cached):
    gate = Gate()
    new_job(disk=gated_writes(gate))
    paths = [write(cached / f"{number}", b"") for number in range(12)]
    for path in paths:
        with path.open("wb") as file:
            file.truncate(30 * MB)
    with gate.shut():
        assert all(len(steadyfs.read_bytes(path)) == 30 * MB for path in paths)
    until(lambda: not current_runtime().cache.is_stalled)  # as it is if those reads took two seconds
    assert 1 <= report("verify")["entries"] <= 5


def test_a_disk_on_which_every_call_hangs_is_named_and_not_the_mount(mount, source, cache, warned):
    gate, files = Gate(), make_files(source, 20)
    new_job(disk=Disk().wrapped(gate.before))
    read_all(mount.path, list(files)[:10])
    flush()
    with gate.shut():
        assert read_all(mount.path, files) == files
        with steadyfs.local_path(mount.path / "0000.bin") as copy:
            assert Path(copy).read_bytes() == files["0000.bin"]
        (message,) = warned()
    assert f"the cache in {cache}" in message and "has not answered" in message
    assert steadyfs.stats()["timeouts"] == 0
    until(lambda: read_all(mount.path, files) and steadyfs.stats()["hits"] >= 20)
    assert_nothing_left()


def test_readers_do_not_queue_behind_one_whose_look_at_the_cache_hangs(cached):
    gate, files = Gate(), make_files(cached, 2)
    clock = new_job(SkippingClock(), Disk(is_at=gate.before(Disk().is_at)))
    read_all(cached, files)
    flush()
    with ThreadPoolExecutor(2) as threads, gate.shut():
        clock.skip(1)
        threads.submit(current_runtime().cache.store)
        assert gate.is_waited_at.wait(5)
        assert threads.submit(current_runtime().cache.store).result(timeout=10) is None


@pytest.fixture
def freezer(tmp_path):
    """A context manager that freezes the disk of the folder `disk`."""
    image, disk = tmp_path / "image", tmp_path / "disk"
    disk.mkdir()
    with image.open("wb") as file:
        file.truncate(64 * MB)
    if not shutil.which("fsfreeze") or not shutil.which("mkfs.ext4"):
        pytest.skip("needs fsfreeze and mkfs.ext4")
    subprocess.run(["mkfs.ext4", "-q", image], check=True)
    if subprocess.run(["mount", "-o", "loop", image, disk]).returncode:
        pytest.skip("mounting an image needs root")

    @contextlib.contextmanager
    def frozen():
        subprocess.run(["fsfreeze", "--freeze", disk], check=True)
        thaw = ["fsfreeze", "--unfreeze", disk]
        rescue = threading.Timer(60, subprocess.run, [thaw])  # no signal ends a call that waits for the disk
        rescue.start()
        try:
            yield
        finally:
            rescue.cancel()
            subprocess.run(thaw, check=True)

    yield frozen
    new_job()
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize("revalidate", ["always", "never"])
@pytest.mark.parametrize("when", ["before the job", "in the job"])
def test_a_frozen_disk(mount, source, tmp_path, monkeypatch, warned, freezer, when, revalidate):
    monkeypatch.setenv("STEADYFS_CACHE_DIR", str(tmp_path / "disk"))
    monkeypatch.setenv("STEADYFS_REVALIDATE", revalidate)
    files = make_files(source, 700, KB)
    python("list(map(steadyfs.read_bytes, sys.argv[1:]))", *(mount.path / name for name in list(files)[:50]))
    if when == "in the job":
        read_all(mount.path, list(files)[:1])
        flush()
    with freezer():
        steadyfs.prefetch(mount.path / name for name in list(files)[100:])
        assert read_all(mount.path, files) == files
        with steadyfs.local_path(mount.path / "0000.bin") as copy:
            assert Path(copy).read_bytes() == files["0000.bin"]
        (message,) = until(warned)
    assert f"the cache in {tmp_path}/disk" in message and steadyfs.stats()["timeouts"] == 0
    until(lambda: steadyfs.prewarm(mount.path).complete, 20)
    assert report("verify")["damaged"] == 0


def test_new_workers_and_the_commands_keep_away_from_a_frozen_disk(cached, tmp_path, monkeypatch, warned, freezer):
    monkeypatch.setenv("STEADYFS_CACHE_DIR", str(tmp_path / "disk"))
    files = make_files(cached, 3)
    read_all(cached, list(files)[:1])
    flush()
    with freezer():
        doctor = start("from steadyfs._cli.main import main; sys.argv[0] = 'steadyfs'; main()", "doctor", cached)
        read_all(cached, list(files)[:2])
        until(warned)
        worker = multiprocessing.get_context("fork").Process(target=read_all, args=(cached, files))
        worker.start()
        worker.join(20)
        assert worker.exitcode == 0
        assert "has not answered" in doctor.stderr.readline()
    assert "its disk is not answering" in finish(doctor)


def test_prewarm_waits_out_a_short_stall_and_gives_up_on_a_long_one(cached):
    gate = Gate()
    clock = new_job(SkippingClock(), gated_writes(gate))
    make_files(cached, 600, KB, prefix="a/"), make_files(cached, 600, KB, prefix="b/")
    with ThreadPoolExecutor(1) as pool:
        with gate.shut():
            short = pool.submit(steadyfs.prewarm, cached / "a")
            until(lambda: current_runtime().cache.is_stalled)
        assert short.result().fetched == 600
        with gate.shut():
            long = pool.submit(steadyfs.prewarm, cached / "b")
            until(lambda: current_runtime().cache.is_stalled)
            clock.skip(11)
            assert long.result().did_not_fit == 600


def test_an_entry_that_is_dropped_while_eviction_moves_it_stays_dropped(cached):
    steadyfs.configure(revalidate="never")
    steadyfs.read_bytes(write(cached / "a", b"old"))
    store = open_store()
    (entry,) = store.index.entries()
    eviction.rewrite(store, {entry.pack: 0}, lambda entry: True)
    current_runtime().cache.drop(entry)
    flush()
    assert steadyfs.read_bytes(write(cached / "a", b"new")) == b"new"


def test_a_large_file_that_has_changed_is_fetched_once_by_many_readers(mount, source):
    def first_bytes(_):
        return steadyfs.filesystem().cat_file(mount.path / "large", 0, 3)

    for start_of_file in (b"old", b"new"):
        os.truncate(write(source / "large", start_of_file), 40 * MB)
        mount.set(latency_us=20_000)
        before = steadyfs.stats()["bytes_from_source"]
        with ThreadPoolExecutor(6) as pool:
            assert set(pool.map(first_bytes, range(6))) == {start_of_file}
        assert steadyfs.stats()["bytes_from_source"] - before == 8 << 10


def test_ctrl_c_as_the_writer_starts_does_not_stop_it_for_good(cached, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    files = make_files(cached, 3)
    read_all(cached, list(files)[:1])
    new_job()
    steadyfs.configure(revalidate="never")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("steadyfs._cache.writer.try_thread", interrupt)
        read_all(cached, list(files)[:1])
    read_all(cached, files)
    assert report("verify")["entries"] == 3


@posix_only
def test_a_signal_handler_reads_in_the_middle_of_a_debug_line(cached):
    script = """
        import logging, signal
        class Interrupted(logging.Handler):
            def emit(self, record):
                if record.msg == "mine":
                    signal.raise_signal(signal.SIGUSR1)
        logging.basicConfig(level=logging.DEBUG, handlers=[Interrupted()])
        steadyfs.configure(timeout=1, give_up_after=2)
        signal.signal(signal.SIGUSR1, lambda *_: print(steadyfs.read_bytes(sys.argv[1])))
        logging.debug("mine")
    """
    assert python(script, write(cached / "a", b"data")) == "b'data'\n"


def test_debug_logging_tells_of_routes_misses_retries_hedges_and_evictions(mount, source, caplog):
    def said(word):
        flush()
        return [line for line in caplog.messages if line.startswith(f"{word} ")]

    caplog.set_level(logging.DEBUG, "steadyfs")
    steadyfs.configure(timeout=0.3, cache_max_size="100kB")
    path = mount.path / write(source / "a\x1b", b"data").name
    mount.reset_counters()
    mount.set(fail_from=1, fail_count=1, stall_trip=3, stall_ms=2000)
    steadyfs.read_bytes(path)
    assert any(f"{mount.path}/ to {mount.path}" in line for line in said("route"))
    assert all(f"{mount.path}/a\\x1b" in said(word)[0] for word in ("miss", "retry", "hedge"))
    assert "Remote I/O error" in said("retry")[0]
    caplog.clear()
    steadyfs.read_bytes(path)
    assert not said("miss")
    make_files(source, 10, prefix="many/")
    steadyfs.prewarm(mount.path / "many")
    assert said("evict")
