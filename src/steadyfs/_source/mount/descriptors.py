"""Descriptors of source files, kept from holding up an exit.

On NFS 4, closing a file is a call to the server. A process that ends in an outage while it holds a descriptor,
even an inherited one, hangs past SIGKILL. Closing it from a daemon thread first lets the process go.
"""

import _thread
import contextlib
import errno
import multiprocessing.util
import os
import sys
import threading
import time
from collections.abc import Callable

from ..._base import descriptor
from ..._base.system import BINARY
from ..._base.threads import AtExit, is_ours, start_thread

_open: dict[int, object] = {}  # with their marks
_held: set[int] = set()  # those among them that outlast a read
_opening: list[None] = []  # one for each open that may have made a descriptor that is not listed yet
_forking: list[None] = []

if sys.platform == "win32":
    import _winapi
    import msvcrt

    def _open_file(path: str, flags: int) -> int:
        """os.open would lose the winerror, and keep others from replacing the file while we read it."""
        share_all, folders_too = 7, 0x02000000
        handle = _winapi.CreateFile(path, _winapi.GENERIC_READ, share_all, 0, _winapi.OPEN_EXISTING, folders_too, 0)
        return msvcrt.open_osfhandle(handle, flags | os.O_NOINHERIT)

else:

    def _open_file(path: str, flags: int) -> int:
        return os.open(path, flags)


def acquire(path: str, flags: int = 0) -> int:
    _at_exit.arm()
    # Not without end: a signal handler that has interrupted the fork may be waiting for this read.
    until = time.monotonic() + 0.5 if _forking else 0
    while _forking and time.monotonic() < until:
        time.sleep(0.001)
    _opening.append(None)
    try:
        fd = _open_file(path, os.O_RDONLY | BINARY | flags)
        _open[fd] = descriptor.mark(fd) if sys.platform == "linux" else None  # elsewhere it may cost a round trip
        return fd
    finally:
        _opening.pop()


def _take(fd: int) -> bool:
    """Whether it is the caller's to close: no other thread has, nor the program with `os.closerange`."""
    try:
        return _has_mark(fd, _open.pop(fd))
    except KeyError:
        return False


def _has_mark(fd: int, mark: object) -> bool:
    return mark is None or descriptor.mark_of(fd) == mark


def require(fd: int) -> int:
    """Before changing an open file, whose number may be the program's by now."""
    if fd not in _open or not _has_mark(fd, _open.get(fd)):
        raise OSError(errno.EBADF, os.strerror(errno.EBADF))
    return fd


def release(fd: int) -> None:
    if _take(fd):
        try:  # noqa: SIM105 (contextlib.suppress would double the cost)
            os.close(fd)
        except OSError:  # the descriptor is gone all the same, and nothing was written
            pass


class Held:
    """A descriptor that stays open while a handle or a read refers to it."""

    __slots__ = ("closed", "fd")

    def __init__(self, fd: int) -> None:
        """Takes over one from `acquire`."""
        self.fd = fd
        #: It is released once the file is.
        self.closed = threading.Lock()
        self.closed.acquire()
        _held.add(fd)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing():  # it has been abandoned, and nobody must wait for it
            self.closed.release()
            return
        if is_ours():
            _release_held(self.fd, self.closed)
            return
        try:
            # Not a Thread, whose start needs a lock that the code which this has interrupted may hold.
            _thread.start_new_thread(_release_held, (self.fd, self.closed))
        except RuntimeError:
            _release_held(self.fd, self.closed)


def _release_held(fd: int, closed: threading.Lock) -> None:
    _held.discard(fd)
    release(fd)
    closed.release()


def _abandon(fd: int) -> None:
    # Not close: a thread that is still reading must not find another file under this number.
    with contextlib.suppress(OSError):
        nothing = os.open(os.devnull, os.O_RDONLY)
        os.dup2(nothing, fd, inheritable=False)
        os.close(nothing)


def _abandon_all() -> None:
    with contextlib.suppress(RuntimeError):  # no thread is to be had
        threads = [start_thread(_abandon, fd) for fd in list(_open) if _take(fd)]
        until = time.monotonic() + 0.2
        for thread in threads:
            thread.join(max(0, until - time.monotonic()))


_at_exit = AtExit(_abandon_all, priority=-100)
multiprocessing.util.register_after_fork(_at_exit, AtExit.arm)  # a worker may have inherited open files


def before_fork() -> None:
    """Let healthy reads finish. What is still open after that is stuck, and so is listed."""
    _forking.append(None)
    until = time.monotonic() + 0.1
    while (len(_open) > len(_held) or _opening) and time.monotonic() < until:
        time.sleep(0.001)


def after_fork_in_parent() -> None:
    _forking.pop()


def after_fork_in_child() -> None:
    _at_exit.disarm()  # it belongs to the parent
    _forking.clear()
    _opening.clear()
    for fd in _open.keys() - _held:
        start_thread(release, fd)
    if _held:
        _at_exit.arm()


def held() -> list[int]:
    return list(_open)
