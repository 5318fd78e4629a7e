"""Workers belong to their parent's job, however they are started."""

import multiprocessing
import os
import ssl
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ProcessPoolExecutor

import pytest

import steadyfs
from steadyfs._runtime import current_runtime

from .support import make_files, python, until, write

METHODS = multiprocessing.get_all_start_methods()


def in_worker(method, function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        return pool.submit(function, *args).result()


def timeout_in_force():
    return current_runtime().router.locate("x").route.policy.timeout


def read_all(paths):
    return [steadyfs.read_bytes(path) for path in paths]


def source_descriptors(folder):
    return [fd for fd in os.listdir("/proc/self/fd") if os.path.realpath(f"/proc/self/fd/{fd}").startswith(folder)]


@pytest.mark.parametrize("method", METHODS)
def test_a_worker_reads_after_its_parent_has_and_is_counted(cached, method):
    files = make_files(cached, 20)
    paths = [cached / name for name in files]
    read_all(paths[:5])
    assert in_worker(method, read_all, paths) == list(files.values())
    assert (steadyfs.stats()["misses"], steadyfs.stats()["hits"]) == (20, 5)
    assert read_all(paths) == list(files.values())


@pytest.mark.parametrize("method", METHODS)
def test_configure_reaches_a_worker_also_once_a_forkserver_runs(method):
    for timeout in (3, 4):
        steadyfs.configure(timeout=timeout)
        assert in_worker(method, timeout_in_force) == timeout


def test_another_program_is_another_job(cached):
    python("steadyfs.read_bytes(sys.argv[1])", write(cached / "a", b"data"))
    assert steadyfs.stats()["misses"] == 0


def test_ended_jobs_leave_nothing_in_shared_memory(cached, tmp_path):
    for _ in range(3):
        python("steadyfs.read_bytes(sys.argv[1])", write(cached / "a", b"data"))
    steadyfs.read_bytes(cached / "a")
    jobs = {path.name.split(".")[1] for path in (tmp_path / "run").rglob("job.*")}
    assert jobs == {current_runtime().job.name}


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_forking_in_the_middle_of_read_ahead(mount, source):
    files = make_files(source, 400)
    paths = [mount.path / name for name in files]
    mount.set(latency_us=5000)
    steadyfs.prefetch(paths)
    for _ in range(3):
        assert in_worker("fork", source_descriptors, str(mount.path)) == []
        assert in_worker("fork", read_all, paths[-3:]) == list(files.values())[-3:]
    assert read_all(paths) == list(files.values())


def test_importing_reads_no_config_starts_no_thread_and_loads_no_torch(tmp_path):
    write(tmp_path / "work" / "steadyfs.toml", b"not toml")
    script = "import threading; steadyfs.open_image; print(threading.active_count(), 'torch' in sys.modules)"
    assert python(script).split() == ["1", "False"]
    assert set(steadyfs.__all__) <= set(dir(steadyfs))
    assert not hasattr(steadyfs, "no_such_name")


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_the_users_threads_keep_their_cores_and_their_scheduling(mount, source):
    paths, before = [mount.path / name for name in make_files(source, 600, 100)], os.sched_getaffinity(0)
    steadyfs.prewarm(files=paths[:300])
    for first in range(0, 600, 100):
        steadyfs.prefetch(paths[first : first + 100])
        read_all(paths[first : first + 100])
    ours = [thread for thread in threading.enumerate() if thread.name == "steadyfs"]
    assert any(len(os.sched_getaffinity(thread.native_id)) == 1 for thread in ours)
    assert (os.sched_getaffinity(0), os.sched_getscheduler(0)) == (before, os.SCHED_OTHER)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_fork_while_a_read_is_stalled_spoils_neither_side(mount, source, both_ways_of_reading):
    files = make_files(source, 2)
    steadyfs.read_bytes(mount.path / "0001.bin")
    mount.reset_counters()
    mount.set(stall_trip=3, stall_ms=1500)
    steadyfs.prefetch(mount.path / "0000.bin")
    until(lambda: mount.counters()["waiting"])
    assert in_worker("fork", read_all, [mount.path / "0001.bin"]) == [files["0001.bin"]]
    assert steadyfs.read_bytes(mount.path / "0000.bin") == files["0000.bin"]


@pytest.mark.parametrize("method", METHODS)
def test_a_storage_option_that_cannot_be_pickled_stops_no_worker(cached, method):
    steadyfs.configure(mounts={"memory://": {"storage_options": {"ssl": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}}})
    assert in_worker(method, read_all, [write(cached / "a", b"data")]) == [b"data"]


def test_a_worker_that_needs_such_an_option_says_so_and_does_not_go_without():
    steadyfs.configure(storage_options={"ssl": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)})
    with pytest.raises(steadyfs.ConfigError, match="ssl cannot be pickled"):
        in_worker("spawn", read_all, ["memory://a"])


@pytest.mark.parametrize("method", METHODS)
def test_workers_that_are_first_to_import_steadyfs_are_one_job(cached, method):
    script = """
        import multiprocessing, sys

        def epoch():
            import steadyfs
            steadyfs.read_bytes(sys.argv[1])
            print(steadyfs.stats()["misses"], steadyfs.stats()["hits"])

        if __name__ == "__main__":
            for _ in range(3):
                worker = multiprocessing.get_context(sys.argv[2]).Process(target=epoch)
                worker.start(), worker.join()
    """
    train = write(cached / "train.py", textwrap.dedent(script).encode())
    done = subprocess.run([sys.executable, train, write(cached / "a", b"data"), method], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["1 0", "1 1", "1 2"], done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_fork_while_another_thread_reads_the_mount_table(cached):
    """The other thread is stopped at each line in turn."""
    script = """
        import signal, threading
        from steadyfs._base import mounts
        seen = set()

        def trace(frame, event, _):
            if frame.f_code.co_filename == mounts.__file__ and frame.f_lineno not in seen:
                seen.add(frame.f_lineno)
                stopped.release()
                resume.acquire()
            return trace

        def read_table():
            sys.settrace(trace)
            mounts.MountTable().current()
            seen.add("end")
            stopped.release()

        stopped, resume = threading.Semaphore(0), threading.Semaphore(0)
        threading.Thread(target=read_table, daemon=True).start()
        while stopped.acquire() and "end" not in seen:
            if not (child := os.fork()):
                signal.alarm(10)
                os._exit(steadyfs.read_bytes(sys.argv[1]) != b"data")
            assert os.waitpid(child, 0)[1] == 0
            resume.release()
        print(len(seen))
    """
    assert int(python(script, write(cached / "a", b"data"))) > 20
