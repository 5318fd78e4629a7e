"""Keeping the threads that fetch and store small files on one core. The user's own threads are never bound.

They take turns with the GIL whatever we do. On one core, each turn is a cheap switch to code that is in its caches.
Spread out, each is an interrupt, and a core that stands idle meanwhile. docs/benchmarks.md has what this is worth.
"""

import contextlib
import ctypes
import os
import sys
import threading
import time

from .threads import is_ours

#: Larger files cost mostly work that needs no GIL, so they are best spread over the cores.
_SMALL = 256 << 10
_HOLDS_FOR = 0.25  # seconds


class _ThisThread(threading.local):
    core: int | None = -1  # unknown: it has the cores of whichever thread started it
    placed_at = 0.0


_this_thread = _ThisThread()
_leaders_core: int | None = None
_led_at = 0.0


def lead(typical_size: int) -> int | None:
    """For a thread that starts many tasks: the core for them to run on, if there should be one."""
    global _leaders_core, _led_at
    now = time.monotonic()
    core = _current() if typical_size <= _SMALL else None
    if is_ours():  # so it may be bound too. Now and then the scheduler gets to place it anew.
        if core is not None and now - _this_thread.placed_at > _HOLDS_FOR:
            bind(None)
            time.sleep(0.0002)
            core = _current()
            _this_thread.placed_at = now
        bind(core)
    _leaders_core = core
    _led_at = now
    return core


def follow() -> None:
    """For a thread of ours that works for any task."""
    bind(_leaders_core if time.monotonic() - _led_at < _HOLDS_FOR else None)


def bind(core: int | None) -> None:
    """Keep this thread of ours on `core` or, for None, on those that the process may use."""
    if core == _this_thread.core:
        return
    _this_thread.core = core
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, os.sched_getaffinity(os.getpid()) if core is None else [core])
            # When its answer comes, it then waits its turn, and does not push aside one that holds the GIL.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


if sys.platform == "linux":
    _libc = ctypes.PyDLL(None)

    def _current() -> int | None:
        core: int = _libc.sched_getcpu()
        return core if core >= 0 else None

else:

    def _current() -> int | None:
        return None
