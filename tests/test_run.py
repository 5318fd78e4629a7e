"""The last line of `steadyfs run`, how it starts a Python, and what `status` says of finished jobs and of paths."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import steadyfs
from steadyfs._base.history import KEPT

from .support import KB, MB, ROOT, command, make_files, new_job, posix_only, report, until, write

LINE = re.compile(r"steadyfs: (\d+) reads?, (\d+) hits?(?: \(\d+%\))?, (\d+) retr(?:y|ies), ([\d.]+)s waited")
READ = "import os, sys\nfor name in sys.argv[1:]: open(name, 'rb').read()\n"
BOOT = ROOT / "src/steadyfs/_install/boot"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def run(root, *argv, **options):
    return command("run", "--root", root, *argv, **options)


def argv_of_run(root, *argv):
    return [sys.executable, "-m", "steadyfs", "run", "--root", str(root), *map(str, argv)]


def counts(stderr):
    """Reads, hits, retries and seconds, from what must be the only line."""
    found = LINE.fullmatch(stderr.removesuffix("\n"))
    assert found, stderr
    return tuple(map(float, found.groups()))


@contextlib.contextmanager
def waiting_shell(root):
    """A run that lasts until its stdin is closed, and its name."""
    argv = argv_of_run(root, "sh", "-c", "echo $STEADYFS_RUN; read line")
    with subprocess.Popen(argv, stdin=-1, stdout=-1, stderr=-1, text=True, start_new_session=True) as shell:
        yield shell, shell.stdout.readline().strip()


def short_jobs(path, count):
    """The first reads once, the second twice, and so on."""
    for reads in range(1, count + 1):
        new_job()
        for _ in range(reads):
            steadyfs.read_bytes(path)
    new_job()


@posix_only
def test_one_line_counts_all_the_jobs_of_a_command_and_no_others(mount, source):
    paths = [mount.path / name for name in make_files(source, 20)]
    steadyfs.read_bytes(mount.path / write(source / "other", b"data").name)
    job = shlex.join([sys.executable, "-c", READ, *map(str, paths)])
    mount.set(error_ppm=200_000, latency_us=1000)
    reads, hits, retries, waited = counts(run(mount.path, "sh", "-c", f"{job}; {job}; exit 3", expect=3).stderr)
    assert (reads, hits) == (40, 20) and retries > 0 and waited > 0


def test_a_python_command_prints_it_last_and_before_it_ends(cached, tmp_path):
    path = write(cached / "a", b"data")
    script = f"import atexit; atexit.register(lambda: print(open({str(path)!r}).read()))"
    with (tmp_path / "log").open("w") as log:
        subprocess.run(argv_of_run(cached, sys.executable, "-c", script), stdout=log, stderr=log, check=True)
    first, last = (tmp_path / "log").read_text().splitlines()
    assert first == "data" and counts(last)[:2] == (1, 0)


@posix_only
@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("", 0),
        ("os._exit(5)", 5),
        ("os.kill(os.getpid(), 9)", -9),
        ("import warnings; warnings.simplefilter('ignore'); os.fork() and os.wait()", 0),
        ("os.dup2(os.open(os.devnull, os.O_WRONLY), 2)", 0),
    ],
)
def test_the_line_comes_once_however_python_ends(cached, ending, status):
    done = run(cached, sys.executable, "-c", READ + ending, write(cached / "a", b"data"), expect=status)
    assert counts(done.stderr)[:2] == (1, 0)


def test_there_is_no_line_if_it_is_quiet_or_cannot_start(cached):
    assert run(cached, "--quiet", sys.executable, "-c", READ, write(cached / "a", b"data")).stderr == ""
    assert len(run(cached, "no-such-program", expect=127).stderr.splitlines()) == 1


def test_mistakes_are_one_line(cached):
    for argv in (["--reader", "imread", "true"], ["--root", "s3://bucket", "true"], ["--loud", "true"], []):
        assert len(run(cached, *argv, expect=2).stderr.splitlines()) == 1


@linux_only
def test_the_watcher_is_out_of_the_commands_way_and_outlasts_ctrl_c(cached):
    with waiting_shell(cached) as (shell, name):
        watcher = psutil.Process(int(name.split("-")[2]))
        assert name.startswith(f"{shell.pid}-") and not psutil.Process(shell.pid).children()
        until(lambda: os.listdir(f"/proc/{watcher.pid}/fd") == ["2"] and watcher.cwd() == "/")
        os.killpg(shell.pid, signal.SIGINT)
        assert counts(shell.stderr.read()) == (0, 0, 0, 0)  # while the shell is a zombie


@linux_only
def test_a_python_that_adopts_orphans_as_pid_1_does_gets_no_child(cached):
    adopt = "import ctypes, os, sys; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0); os.execv(sys.argv[1], sys.argv[1:])"
    argv = argv_of_run(cached, sys.executable, "-c", "import psutil; print(psutil.Process().children())")
    done = subprocess.run([sys.executable, "-c", adopt, *argv], capture_output=True, text=True)
    assert done.stdout == "[]\n" and counts(done.stderr) == (0, 0, 0, 0)


@posix_only
def test_run_imports_little(cached):
    argv = argv_of_run(cached, "--quiet", "true")
    imported = subprocess.run([argv[0], "-X", "importtime", *argv[1:]], capture_output=True, text=True).stderr.split()
    assert "steadyfs._cli.launch" in imported
    assert not {"click", "steadyfs._runtime", "steadyfs._base.settings", "PIL"} & set(imported)


def test_the_roots_and_the_file_of_the_config_are_passed_on(cached):
    config = write(Path("steadyfs.toml").absolute(), f"[mounts.'{cached}']\n[mounts.'s3://bucket']".encode())
    script = READ + "print(os.environ['STEADYFS_CONFIG'])"
    done = command("run", sys.executable, "-c", script, write(cached / "a", b"data"))
    assert done.stdout.strip() == str(config) and counts(done.stderr)[0] == 1


def test_python_starts_once_if_two_environments_offer_to_start_it(cached, tmp_path, monkeypatch):
    other = shutil.copytree(BOOT, tmp_path / "other/steadyfs/_install/boot")
    monkeypatch.setenv("PYTHONPATH", str(other), prepend=os.pathsep)
    assert counts(run(cached, sys.executable, "-c", "").stderr) == (0, 0, 0, 0)


def test_status_keeps_the_last_finished_jobs(cached, tmp_path):
    path = write(cached / "a", b"data")
    short_jobs(path, KEPT + 2)
    script = write(tmp_path / "train.py", b"import sys; open(sys.argv[1]).read()")
    run(cached, sys.executable, script, path, "--token=secret")
    text = command("status", cached).stdout
    jobs = report("status")["finished_jobs"]
    assert [job["hits"] for job in jobs] == [1, *range(KEPT + 2, 3, -1)]
    assert jobs[0]["program"] == "train.py" and 0 < time.time() - jobs[0]["started"] < 60 and "train.py" in text
    assert len(list((tmp_path / "run").rglob("finished.*"))) == KEPT
    assert not any(b"secret" in file.read_bytes() for file in (tmp_path / "run").rglob("finished.*"))


@posix_only
def test_a_run_loses_none_of_its_many_jobs(cached, tmp_path, monkeypatch):
    path = write(cached / "a", b"data")
    with waiting_shell(cached) as (shell, name):
        with monkeypatch.context() as in_run:
            in_run.setenv("STEADYFS_RUN", name)
            short_jobs(path, KEPT + 5)
        short_jobs(path, KEPT + 1)
        assert counts(shell.communicate()[1])[0] == sum(range(KEPT + 6))
    until(lambda: short_jobs(path, 2) or len(list((tmp_path / "run").rglob("finished.*"))) == KEPT)


def test_status_says_how_much_of_a_path_is_cached(mount, source):
    names = list(make_files(source, 10, 10 * KB, prefix="small/"))
    make_files(source, 1, 50 * MB, prefix="large/")
    for name in names[:4]:
        steadyfs.read_bytes(mount.path / name)
    with steadyfs.open(mount.path / "large/0000.bin") as file:
        file.seek(30 * MB)
        file.read(MB)
    paths = [mount.path / name for name in ("small", "s*/000[3-5].bin", names[0], "large")]
    *small, large, local = report("status", *paths, source)["paths"]
    found = [(row["cached_files"], row["files"], row["cached_bytes"] / KB, row["bytes"] / KB) for row in small]
    assert found == [(4, 10, 40, 100), (1, 3, 10, 30), (1, 1, 10, 10)]
    assert (large["cached_files"], large["bytes"]) == (0, 50 * MB) and MB <= large["cached_bytes"] < 20 * MB
    assert (local["files"], local["not_cacheable"]) == (0, 11)
    (source / "small/broken").symlink_to("nothing")
    text = command("status", paths[0], source / "large", expect=1).stdout
    assert all(words in text for words in ("4 of 10 files, 40 KB of 100 KB (40%)", "Not counted: 1", "Never cached: 1"))
    assert "no file matched" in command("status", mount.path / "typo", expect=2).stderr


def test_status_of_a_path_gives_up_on_a_mount_that_hangs(mount, monkeypatch):
    monkeypatch.setenv("STEADYFS_TIMEOUT", "0.3s")
    mount.set(hang=1)
    assert "is not answering" in command("status", mount.path / "data", expect=1).stdout
