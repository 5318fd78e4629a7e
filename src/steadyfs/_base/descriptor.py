"""Descriptors that the program may close behind our back, as a daemon does with `os.closerange`.

Their numbers then go to the program's own files, which must never be written, locked or closed in their place.
"""

import contextlib
import ctypes
import errno
import os
import sys
from collections.abc import Callable

from .system import BINARY

#: For each number, the Descriptor that had it last.
_holders: dict[int, object] = {}

if sys.platform == "linux":
    import fcntl

    # An open file can name the signal that asynchronous I/O on it raises. Nobody asks for this one, so it is a mark
    # that any kind of file can bear, and that is read without asking its file system.
    _MARK = 61
    # A new file gets the lowest free number. From here up, none takes ours between a look at the mark and the use.
    _LOWEST = 32
    _fcntl = ctypes.PyDLL(None).fcntl  # it keeps the GIL, as the call waits for nothing
    _GET_MARK = fcntl.F_GETSIG

    def mark(fd: int) -> object:
        """Returns what `mark_of` gives for as long as the number stands for this file."""
        return mark_of(fd) if _fcntl(fd, fcntl.F_SETSIG, _MARK) else _MARK

    def mark_of(fd: int) -> object:
        return _fcntl(fd, _GET_MARK)

    def _moved_up(fd: int) -> int:
        with contextlib.suppress(OSError):  # there is no free number up there
            higher = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, _LOWEST)
            os.close(fd)
            return higher
        return fd

else:

    def mark_of(fd: int) -> object:
        with contextlib.suppress(OSError):
            found = os.fstat(fd)
            return found.st_dev, found.st_ino
        return None

    mark = mark_of

    def _moved_up(fd: int) -> int:
        return fd


class Descriptor:
    """A file that stays open while any thread refers to it, so that its number is never reused under one."""

    __slots__ = ("__weakref__", "_mark", "_ticket", "number")

    def __init__(self, file: str | int, flags: int = os.O_RDWR) -> None:
        """Opens a path, or takes over an open file."""
        #: For `pread` and `poll`, which do a file of the program's no harm, where the result is verified anyway.
        self.number = -1
        self._ticket = object()
        fd = _moved_up(file if isinstance(file, int) else os.open(file, flags | BINARY, 0o600))
        self.number, self._mark = fd, mark(fd)
        _holders[fd] = self._ticket

    def is_open(self) -> bool:
        return _holders.get(self.number) is self._ticket and mark_of(self.number) == self._mark

    @property
    def fd(self) -> int:
        """For one use, and not to be kept."""
        if not self.is_open():
            raise OSError(errno.EBADF, "The program has closed a descriptor of steadyfs's")
        return self.number

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and self.is_open():  # at exit, this module's names may be gone
            os.close(self.number)
