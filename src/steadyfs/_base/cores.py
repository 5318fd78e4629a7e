"""Keeping the threads that fetch small files on one core.

They take turns with the GIL whatever we do. On one core, each turn is a cheap switch to code that is in its caches.
Spread out, each is an interrupt, and a core that stands idle meanwhile. The user's own threads are never bound.
"""

import contextlib
import ctypes
import os
import sys
import time

if sys.platform == "linux":
    _libc = ctypes.PyDLL(None)

    def current() -> int | None:
        core: int = _libc.sched_getcpu()
        return core if core >= 0 else None

    def bind(core: int | None) -> None:
        """Keep this thread on `core` or, for None, on those that the process may use."""
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, os.sched_getaffinity(os.getpid()) if core is None else [core])

    def run_as_batch() -> None:
        """When its answer comes, let this thread wait its turn, and not push aside one that holds the GIL."""
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

    def count() -> int:
        return len(os.sched_getaffinity(0))

else:

    def current() -> int | None:
        return None

    def bind(core: int | None) -> None:
        pass

    def run_as_batch() -> None:
        pass

    def count() -> int:
        return os.cpu_count() or 1


def rebind() -> int | None:
    """Let the scheduler place this thread anew, and keep it there."""
    bind(None)
    time.sleep(0.0002)
    bind(core := current())
    return core
