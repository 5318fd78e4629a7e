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
from dataclasses import dataclass, field

import psutil

from .settings import Settings


@dataclass
class InheritedState:
    job: str
    #: What `configure` was given.
    configured: Settings = field(default_factory=Settings)
    #: Those over the config file and the environment. None until they are first needed.
    settings: Settings | None = None
    #: The working folders in which steadyfs has been set up, the latest first. A chdir must not lose the config file.
    folders: list[str] = field(default_factory=list)
    #: Those of `install`.
    roots: list[str] | None = None
    readers: list[str] = field(default_factory=list)
    #: Unpickling it makes a spawned worker import the module that installs.
    installer: Callable[[], None] | None = None


def _job_name() -> str:
    """A job is named by its first process and the time when it imported steadyfs.

    If it never did, its workers agree on the time when it started. They do not meet, as each epoch has new ones.
    """
    pid = _parent_pid()
    with contextlib.suppress(psutil.Error):
        if pid:
            return f"{pid}-{int(psutil.Process(pid).create_time() * 1e9)}"
    return f"{pid or os.getpid()}-{time.time_ns()}"


def _parent_pid() -> int | None:
    """None unless this is a worker."""
    if parent := multiprocessing.parent_process():
        return parent.pid
    # Under spawn and forkserver, there is no parent_process() yet while the worker's arguments are unpickled.
    is_starting = getattr(multiprocessing.current_process(), "_inheriting", False)
    return os.getppid() if is_starting else None


state = InheritedState(_job_name())
#: Run in a new worker once it has adopted its parent's state.
on_adoption: list[Callable[[], None]] = []


def adopt(parents: InheritedState, environment: dict[str, str] | None = None) -> _Carrier:
    global state
    if environment is not None:  # a forkserver's is as old as the server
        for name in _own_variables():
            del os.environ[name]
        os.environ.update(environment)
    state = parents
    for action in on_adoption:
        action()
    return _Carrier()


def _own_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith("STEADYFS_")}


class _Carrier:
    """Unpickling it adopts the state of the process that pickled it."""

    def __reduce__(self) -> tuple[object, ...]:
        return adopt, (state, _own_variables())


getattr(multiprocessing.current_process(), "_config", {})["steadyfs"] = _Carrier()
