"""Daemon threads, which a stuck call cannot turn into a process that never exits, and the locks between them."""

import multiprocessing.util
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


class Detached[T]:
    """An action on a thread of its own, so that the caller can stop waiting. With no thread to be had, it runs here."""

    _value: T

    def __init__(self, action: Callable[[], T]) -> None:
        self._error: Exception | None = None
        self._thread = try_thread(self._run, action)
        if self._thread is None:
            self._run(action)

    def wait(self, seconds: float) -> bool:
        """Whether it has ended."""
        if self._thread:
            self._thread.join(seconds)
        return not (self._thread and self._thread.is_alive())

    def result(self) -> T:
        if self._error:
            raise self._error
        return self._value

    def _run(self, action: Callable[[], T]) -> None:
        try:
            self._value = action()
        except Exception as error:
            self._error = error


class AtExit:
    """Unlike atexit's handlers, it also runs in multiprocessing's workers. The higher priority runs first."""

    def __init__(self, action: Callable[[], object], priority: int) -> None:
        self._action = action
        self._priority = priority
        self._registered: multiprocessing.util.Finalize[object] | None = None

    def arm(self) -> None:
        """Call it on each use, since a new worker forgets what was registered before its target began."""
        if self._registered is None or not self._registered.still_active():
            self._registered = multiprocessing.util.Finalize(None, self._action, exitpriority=self._priority)

    def disarm(self) -> None:
        if self._registered:
            self._registered.cancel()


def is_exiting() -> bool:
    """Whether it is too late for an AtExit."""
    return multiprocessing.util.is_exiting()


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


def after_fork() -> None:
    """A new thread may get the identity of one of the parent's, and so seem to hold its locks."""
    global _locks, _starting
    _locks, _starting = [], []
