"""The line with which `steadyfs run` ends."""

import contextlib
import os
import sys

import psutil

from .._base.job import Job, is_alive
from .._base.mounts import MountTable
from .._base.run import Run
from .._base.shared_file import shared_folder
from .._base.text import counted, span

_STDERR = 2


def line(run: Run) -> str:
    folder = shared_folder(MountTable())
    if folder is None:
        return "steadyfs: the reads were not counted. Set STEADYFS_RUNTIME_DIR to a local folder that you can write to."
    totals = Job(f"{run.pid}-{run.started_ns}", folder).totals_of(run)
    reads = totals["hits"] + totals["misses"]
    hit_rate = f" ({totals['hits'] / reads:.0%})" if reads else ""
    parts = [
        counted(reads, "read"),
        counted(totals["hits"], "hit") + hit_rate,
        counted(totals["retries"], "retry", "retries"),
        f"{span(round(totals['wait_seconds'], 2))} waited",
    ]
    return f"steadyfs: {', '.join(parts)}"


def write(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(_STDERR, f"{text}{os.linesep}".encode())


def write_as_command(name: str, first_stderr: os.stat_result) -> None:
    """At the exit of a command that is Python, so that the line comes before the prompt. The watcher then keeps quiet.

    It is left to the watcher if the program has redirected its stderr, or has become another user.
    """
    run = Run.named(name)
    if run is None or run.pid != os.getpid():
        return
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # it may be closed, or anything that the program has put there
            stream.flush()
    with contextlib.suppress(OSError, psutil.AccessDenied):
        if os.path.samestat(os.fstat(_STDERR), first_stderr):
            text = line(run)
            _stop_watcher(run)
            write(text)


def _stop_watcher(run: Run) -> None:
    if run.watcher and is_alive(run.watcher, run.started_ns):
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(run.watcher).kill()
