"""Daemon threads, which a stuck call cannot turn into a process that never exits, and the locks between them."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable

_locks: list[threading.RLock] = []
_owners: set[weakref.ref[object]] = set()
_starting: list[threading.Thread] = []
_this_thread = threading.local()
_is_owned = type(threading.RLock())._is_owned  # type: ignore[attr-defined]


def start_thread(target: Callable[..., object], *args: object) -> threading.Thread:
    if sys.is_finalizing():  # Python 3.11 would wait for good for it to start
        raise RuntimeError("can't create new thread at interpreter shutdown")

    def run() -> None:
        _this_thread.is_ours = True
        target(*args)

    thread = threading.Thread(target=run, name="steadyfs", daemon=True)
    starting = _starting
    starting.append(thread)
    try:
        thread.start()
    finally:
        starting.remove(thread)
    return thread


def try_thread(target: Callable[..., object], *args: object) -> threading.Thread | None:
    """None if no more threads are to be had just now."""
    try:
        return start_thread(target, *args)
    except RuntimeError:
        return None


def is_ours() -> bool:
    return hasattr(_this_thread, "is_ours")


def new_lock(owner: object) -> threading.RLock:
    """For any lock that a read takes. A signal handler or a finaliser that reads can then tell that it holds it."""
    lock, locks = threading.RLock(), _locks

    def forget(reference: weakref.ref[object], owners: set[weakref.ref[object]] = _owners) -> None:
        owners.discard(reference)
        locks.remove(lock)

    locks.append(lock)
    _owners.add(weakref.ref(owner, forget))
    return lock


def obstacles() -> tuple[object, ...]:
    """What keeps this thread from taking our locks, or from waiting for threads that need them. Mostly nothing.

    A signal handler or a finaliser may have interrupted code that holds one. A finaliser may also run on a new
    thread while its starter waits with one. And at exit, a daemon thread may have ended with one in its hand.
    """
    if not (any(map(_is_owned, _locks)) or _starting or sys.is_finalizing()):
        return ()
    found: list[object] = list(filter(_is_owned, _locks))
    if _starting and _is_being_started():
        found.append(threading.get_ident())
    if sys.is_finalizing():
        found.append("exit")
    return tuple(found)


def _is_being_started() -> bool:
    """At the very beginning, a new thread has not even noted its identity."""
    me = threading.get_ident()
    is_known = any(thread.ident == me for thread in threading.enumerate())
    return not is_ours() and (not is_known or any(thread.ident == me for thread in list(_starting)))


def _after_fork() -> None:
    """A new thread may get the identity of one of the parent's, and so seem to hold its locks."""
    global _locks, _starting
    _locks, _starting = [], []


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
