"""What a process hands to its workers, however they are started.

A forked worker inherits it. Under spawn and forkserver, multiprocessing pickles each new process together with
its parent's `_config` table. Unlike the environment, that reaches the children of a forkserver that is already
running, and keeps credentials out of programs that are not workers.
"""

import multiprocessing
import os
import time
from collections.abc import Callable
from typing import Any

_first = multiprocessing.parent_process() or multiprocessing.current_process()

#: A job is named by its first process and the time when it imported steadyfs.
values: dict[str, Any] = {"job": f"{_first.pid}-{time.time_ns()}"}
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
