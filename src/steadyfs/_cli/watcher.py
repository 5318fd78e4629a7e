"""The process that prints a run's last line if the command does not, as when that is a shell or is killed."""

import contextlib
import os
import signal
import sys
import time

from .._base.run import Run

assert sys.platform != "win32"

_LOOK_EVERY = 0.05
_STDERR = 2


def start() -> Run:
    """Begin a run whose command this process is about to become."""
    pid, started_ns = os.getpid(), time.time_ns()
    try:
        watcher = _detach(pid, started_ns)
    except OSError:  # no more processes are to be had
        watcher = 0
    run = Run(pid, started_ns, watcher)
    if watcher and _is_child(watcher):  # PID 1 adopts all orphans, and a command may wait for all its children
        stop(run)
        reap(watcher)
        return Run(pid, started_ns, watcher=0)
    return run


def stop(run: Run) -> None:
    if run.watcher:
        with contextlib.suppress(ProcessLookupError):
            os.kill(run.watcher, signal.SIGKILL)


def close_all_but(kept: int) -> None:
    os.closerange(0, kept)
    os.closerange(kept + 1, os.sysconf("SC_OPEN_MAX"))


def reap(child: int) -> None:
    with contextlib.suppress(ChildProcessError):  # SIGCHLD is ignored
        os.waitpid(child, 0)


def _is_child(pid: int) -> bool:
    try:
        return os.waitpid(pid, os.WNOHANG) == (0, 0)
    except ChildProcessError:
        return False


def _detach(pid: int, started_ns: int) -> int:
    """Returns the watcher's pid, once it has let go of this process's descriptors."""
    answers, answer = os.pipe()
    with open(answers, "rb") as pipe:
        try:
            parent = os.fork()
            if not parent:
                _fork_watcher(pid, started_ns, answer)
        finally:
            os.close(answer)
        watcher = int(pipe.read() or 0)
    reap(parent)
    return watcher


def _fork_watcher(pid: int, started_ns: int, answer: int) -> None:
    try:
        os.setsid()  # out of reach of Ctrl-C
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler sends it to all of a job's processes
        if sys.stderr and not os.fork():
            os.write(answer, str(os.getpid()).encode())
            close_all_but(_STDERR)
            _watch(Run(pid, started_ns, os.getpid()))
    finally:
        os._exit(0)


def _watch(run: Run) -> None:
    _leave_working_folder()
    import psutil

    with contextlib.suppress(psutil.NoSuchProcess):
        command = psutil.Process(run.pid)
        while command.is_running() and command.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_LOOK_EVERY)
    from . import summary

    summary.write(summary.line(run))


def _leave_working_folder() -> None:
    """Or its mount could not be unmounted when the command has ended."""
    if folder := os.environ.get("STEADYFS_RUNTIME_DIR"):
        os.environ["STEADYFS_RUNTIME_DIR"] = os.path.abspath(folder)
    os.chdir("/")
