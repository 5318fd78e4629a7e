"""Numbered locks in a file, exclusive between threads and between processes, and freed when their process dies."""

import os
import threading
import weakref

from .system import Descriptor, stat, try_lock, unlock

# Far past any data, because Windows refuses to read a range that another process has locked.
_FIRST_LOCK = 1 << 40

# Closing any descriptor of a file drops all of the process's POSIX locks on it. So a process opens
# each file once, and a forked child goes on using the descriptors that it inherited.
_opened: weakref.WeakValueDictionary[str, "LockFile"] = weakref.WeakValueDictionary()
_opening = threading.Lock()


class LockFile(Descriptor):
    __slots__ = ("_held",)

    def __init__(self, path: str) -> None:
        super().__init__(path, os.O_CREAT)
        self._held: dict[int, object] = {}

    @staticmethod
    def at(path: str) -> "LockFile":
        with _opening:
            file = _opened.get(path)
            if file is None or not file.is_at(path):
                file = _opened[path] = LockFile(path)
            return file

    def is_at(self, path: str) -> bool:
        try:
            return os.path.samestat(os.fstat(self.fd), stat(path))
        except OSError:
            return False

    def try_lock(self, number: int) -> bool:
        mine = object()
        if self._held.setdefault(number, mine) is not mine:
            return False
        if try_lock(self.fd, _FIRST_LOCK + number):
            return True
        del self._held[number]
        return False

    def unlock(self, number: int) -> None:
        unlock(self.fd, _FIRST_LOCK + number)
        self._held.pop(number, None)

    def is_locked(self, count: int) -> bool:
        """Whether anyone holds one of the first `count` locks."""
        if self._held or not try_lock(self.fd, _FIRST_LOCK, count):
            return True
        unlock(self.fd, _FIRST_LOCK, count)
        return False


def _after_fork() -> None:
    global _opening
    _opening = threading.Lock()
    for file in _opened.values():
        file._held = {}


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
