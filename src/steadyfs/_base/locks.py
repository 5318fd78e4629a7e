"""Numbered locks in a file, exclusive between threads and between processes, and freed when their process dies."""

import contextlib
import functools
import os
import threading
import time
import weakref

import psutil

from .descriptor import Descriptor
from .system import lock_holder, stat, try_lock, unlock

# Far past any data, because Windows refuses to read a range that another process has locked.
_FIRST_LOCK = 1 << 40
_LOOKS_A_SECOND = 20  # at whether a lock's holder is stopped

# Closing any descriptor of a file drops all of the process's POSIX locks on it. So a process opens
# each file once, and a forked child goes on using the descriptors that it inherited.
_opened: weakref.WeakValueDictionary[str, LockFile] = weakref.WeakValueDictionary()
_opening = threading.RLock()


class LockFile(Descriptor):
    __slots__ = ("_held",)

    def __init__(self, path: str) -> None:
        super().__init__(path, os.O_RDWR | os.O_CREAT)
        self._held: dict[int, object] = {}

    @staticmethod
    def at(path: str) -> LockFile:
        # Not without end: a signal handler that has interrupted the holder may be waiting for this thread.
        opening = _opening
        is_held = opening.acquire(timeout=0.5)
        try:
            file = _opened.get(path)
            if file is None or not file.is_at(path):
                file = _opened[path] = LockFile(path)
            return file
        finally:
            if is_held:
                opening.release()

    def is_at(self, path: str) -> bool:
        try:
            return os.path.samestat(os.fstat(self.fd), stat(path))
        except OSError:
            return False

    def try_lock(self, number: int) -> bool:
        mine = object()
        if self._held.setdefault(number, mine) is not mine:
            return False
        if not self.is_open() or try_lock(self.number, _FIRST_LOCK + number):  # locks only save work
            return True
        del self._held[number]
        return False

    def share(self, number: int) -> None:
        """Take a lock that any number of processes can hold in this way, and that keeps `try_lock` out."""
        self._held[number] = None
        try_lock(self.fd, _FIRST_LOCK + number, shared=True)

    def unlock(self, number: int) -> None:
        if self.is_open():
            unlock(self.number, _FIRST_LOCK + number)
        self._held.pop(number, None)

    def forget_held(self) -> None:
        """A forked child has none of its parent's locks."""
        self._held = {}

    def is_locked(self, count: int) -> bool:
        """Whether anyone holds one of the first `count` locks."""
        if self._held or not try_lock(self.fd, _FIRST_LOCK, count):
            return True
        unlock(self.fd, _FIRST_LOCK, count)
        return False

    @property
    def held(self) -> list[int]:
        """By this process."""
        return list(self._held)

    def holder(self, number: int) -> int:
        """The process that holds a lock; 0 if it cannot be told."""
        if number in self._held:
            return os.getpid()
        with contextlib.suppress(OSError):
            return lock_holder(self.fd, _FIRST_LOCK + number)
        return 0

    def is_holder_stopped(self, number: int) -> bool:
        """A process keeps its locks after Ctrl-Z or SIGSTOP, and may never go on."""
        pid = self.holder(number)
        return pid not in (0, os.getpid()) and _is_stopped(pid, int(time.monotonic() * _LOOKS_A_SECOND))


@functools.lru_cache(maxsize=64)
def _is_stopped(pid: int, moment: int) -> bool:
    """`moment` only makes the remembered answer expire."""
    with contextlib.suppress(psutil.Error, OSError, KeyError):  # at exit, psutil misses its own module
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False


def after_fork() -> None:
    global _opening
    _opening = threading.RLock()
    for file in _opened.values():
        file.forget_held()
