"""A forked process that sends one message after another through a pipe, and its end. Linux only."""

import _thread
import contextlib
import gc
import os
import posix
import random
import re
import select
import signal
import struct
import sys
import time
import warnings
import weakref
from collections.abc import Callable
from typing import NoReturn

from ..._base import descriptor
from . import confinement

assert sys.platform == "linux"

_LENGTH = struct.Struct("Q")
_PIPE_SIZE = 1 << 16


class Child:
    """It calls `produce` until that raises, and pauses while the pipe is full. It ends when this object is dropped."""

    def __init__(self, produce: Callable[[], bytes]) -> None:
        self._received = bytearray()
        #: Whether it has ended, and all that it sent has been taken.
        self.has_ended = False
        self._pipe, writing_end = os.pipe()
        try:
            self._mark = descriptor.mark(self._pipe)
            pid = _fork(produce, writing_end)
        except BaseException:
            os.close(self._pipe)
            raise
        finally:
            os.close(writing_end)
        self.end = weakref.finalize(self, _end, pid, self._pipe, self._mark)

    def receive(self, seconds: float) -> bytes | None:
        """The next message, if it comes in that time."""
        deadline = time.monotonic() + seconds
        while (message := self._take_message()) is None:
            if self.has_ended or not self._is_readable(deadline - time.monotonic()):
                return None
            data = os.read(self._pipe, _PIPE_SIZE)
            self._received += data
            self.has_ended = not data
        return message

    def _take_message(self) -> bytes | None:
        if len(self._received) < _LENGTH.size:
            return None
        end = _LENGTH.size + _LENGTH.unpack_from(self._received)[0]
        if len(self._received) < end:
            return None
        message = bytes(self._received[_LENGTH.size : end])
        del self._received[:end]
        return message

    def _is_readable(self, seconds: float) -> bool:
        if descriptor.mark_of(self._pipe) != self._mark:
            raise OSError("the program has closed the pipe")
        poll = select.poll()
        poll.register(self._pipe, select.POLLIN)
        return bool(poll.poll(max(seconds, 0) * 1000))


def _fork(produce: Callable[[], bytes], pipe: int) -> int:
    # Python warns that the child of a threaded process may hang, which costs nothing here. The filter stays, since
    # catch_warnings is not safe beside other threads.
    warnings.filterwarnings("ignore", category=DeprecationWarning, module=re.escape(__name__))
    parent = os.getpid()
    random_state = random.getstate()  # a fork reseeds it
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        pid = posix.fork()  # a wrapper of os.fork would be blamed for the warning, past the filter
        if pid == 0:
            gc.disable()  # finalisers are the parent's to run
            random.setstate(random_state)
            _send_all(produce, confinement.confine(parent, pipe))
        return pid
    finally:
        if os.getpid() != parent:
            confinement.leave()
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _send_all(produce: Callable[[], bytes], pipe: int) -> NoReturn:
    try:
        while True:
            message = produce()
            unsent = memoryview(_LENGTH.pack(len(message)) + message)
            while unsent:
                unsent = unsent[os.write(pipe, unsent) :]
    finally:
        os.close(pipe)  # an exit would do so only after freeing all memory, with the parent waiting


def _end(pid: int, pipe: int, mark: object) -> None:
    with contextlib.suppress(OSError):  # the program has reaped it, or this is another of the parent's children
        if os.waitpid(pid, os.WNOHANG)[0] == 0:
            os.kill(pid, signal.SIGKILL)
            _reap_soon(pid)
    with contextlib.suppress(OSError):
        if descriptor.mark_of(pipe) == mark:
            os.close(pipe)


def _reap_soon(pid: int) -> None:
    """A large process takes a while to die, and one that is stuck on a mount may never."""
    with contextlib.suppress(RuntimeError):  # no thread is to be had
        # Not a Thread, whose start needs a lock that the code which a finaliser has interrupted may hold.
        _thread.start_new_thread(_reap, (pid,))


def _reap(pid: int) -> None:
    with contextlib.suppress(OSError):
        os.waitpid(pid, 0)
