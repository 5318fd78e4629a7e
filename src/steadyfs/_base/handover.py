"""What a process hands to its workers, however they are started.

A forked worker inherits it. Under spawn and forkserver, multiprocessing pickles each new process together with
its parent's `_config` table. Unlike the environment, that reaches the children of a forkserver that is already
running, and keeps credentials out of programs that are not workers.
"""

import contextlib
import multiprocessing
import os
import time
from collections.abc import Callable
from typing import Any

import psutil


def _job_name() -> str:
    """A job is named by its first process and the time when it imported steadyfs.

    If it never did, its workers agree on the time when it started. They do not meet, as each epoch has new ones.
    """
    parent = multiprocessing.parent_process()
    # Under spawn and forkserver, there is no parent_process() yet while the worker's arguments are unpickled.
    starting = getattr(multiprocessing.current_process(), "_inheriting", False)
    pid = parent.pid if parent else os.getppid() if starting else None
    with contextlib.suppress(psutil.Error):
        if pid:
            return f"{pid}-{int(psutil.Process(pid).create_time() * 1e9)}"
    return f"{pid or os.getpid()}-{time.time_ns()}"


values: dict[str, Any] = {"job": _job_name()}
#: Run in a new worker once `values` has arrived.
on_arrival: list[Callable[[], None]] = []


def arrive(handed: dict[str, Any], environment: dict[str, str] | None = None) -> "_Parcel":
    if environment is not None:  # a forkserver's is as old as the server
        for name in _own_variables():
            del os.environ[name]
        os.environ.update(environment)
    values.clear()
    values.update(handed)
    for action in on_arrival:
        action()
    return _Parcel()


def _own_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith("STEADYFS_")}


class _Parcel:
    def __reduce__(self) -> tuple[object, ...]:
        return arrive, (values, _own_variables())


multiprocessing.current_process()._config["steadyfs"] = _Parcel()  # type: ignore[attr-defined]
