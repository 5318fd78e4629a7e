"""Every call that the cache makes to its disk, and noticing when one of them does not return."""

import contextlib
import dataclasses
import errno
import io
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

from .._base import system
from .._base.clock import Timer
from .._base.descriptor import Descriptor
from .._base.job import Job
from .._base.locks import LockFile
from .._base.threads import Detached

_TICK = 0.25
#: Counted, and not timed, so that a process that was suspended does not blame its disk.
_TICKS_TO_STALL = 8
STALLED = "it has not answered for 2s"


def _names_in(folder: str) -> list[str]:
    with system.scandir(folder) as entries:
        return [entry.name for entry in entries]


def _make_read_only(path: str) -> None:
    """Its time is set back, so that even a write within the clock's present tick moves it."""
    earlier = time.time() - 2
    os.utime(path, (earlier, earlier))
    os.chmod(path, 0o400)


def _remove_tree(folder: str) -> None:
    """With what is read-only in it. It reports no error."""
    with contextlib.suppress(OSError):
        os.chmod(folder, 0o700)
        with system.scandir(folder) as entries:
            children = [(entry.path, entry.is_dir(follow_symlinks=False)) for entry in entries]
        for path, is_folder in children:
            with contextlib.suppress(OSError):
                _remove_tree(path) if is_folder else system.unlink(path)
        os.rmdir(folder)


@dataclass(frozen=True, slots=True)
class Disk:
    """Each may raise OSError, or not return. Tests pass one that does."""

    pread: Callable[[int, int, int], bytes] = system.pread
    pread_into: Callable[[int, memoryview, int], int] = system.pread_into
    pwrite: Callable[[int, bytes, int], None] = system.pwrite
    pwritev: Callable[[int, list[bytes], int], None] = system.pwritev
    allocate: Callable[[int, int, int], None] = system.allocate
    open: Callable[[str, int], Descriptor] = Descriptor
    open_file: Callable[[str], io.FileIO] = io.FileIO
    open_locks: Callable[[str], LockFile] = LockFile.at
    is_at: Callable[[LockFile, str], bool] = LockFile.is_at
    stat: Callable[[str | int], os.stat_result] = system.stat
    truncate: Callable[[str | int, int], None] = os.truncate
    unlink: Callable[[str], None] = system.unlink
    rename: Callable[[str, str], None] = os.rename
    link: Callable[[str, str], None] = os.link
    mkdir: Callable[[str, int], None] = os.mkdir
    chmod: Callable[[str, int], None] = os.chmod
    make_read_only: Callable[[str], None] = _make_read_only
    names_in: Callable[[str], list[str]] = _names_in
    make_private: Callable[[str], None] = system.make_private
    usage: Callable[[str], Any] = shutil.disk_usage
    temporary_file: Callable[[str], IO[bytes]] = lambda folder: tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
    remove_tree: Callable[[str], None] = _remove_tree

    def wrapped(self, wrap: Callable[[Callable[..., Any]], Any]) -> Disk:
        return Disk(*(wrap(getattr(self, field.name)) for field in dataclasses.fields(self)))


class StallGuard:
    """A disk is stalled for as long as a call to it has been under way for two seconds.

    The job's other processes then keep away from it too, since the kernel ends no process that waits for a disk.
    """

    def __init__(self, disk: Disk, job: Job, timer: Timer) -> None:
        self._job = job
        self._is_stuck = False
        self.is_stalled = False
        #: Called when a stall begins.
        self.on_stall: list[Callable[[], None]] = []
        self._under_way: dict[object, None] = {}
        self._is_watching = False
        self.disk = disk.wrapped(self._watched)
        self._ticks: dict[object, int] = {}
        self._watcher = timer.every(_TICK, self._watch)

    def ask_the_job(self) -> None:
        """Before a use of the disk that follows a pause."""
        if not self.is_stalled and self._job.is_disk_stalled():
            self._set_stalled(True)
            self._watcher.start()

    def run_detached[T](self, action: Callable[[], T], while_waiting: Callable[[], None] = lambda: None) -> T:
        """For a reader's own thread, which must not be lost to the disk. Raises TimeoutError if that stalls."""
        self.ask_the_job()
        if not self.is_stalled:
            detached = Detached(action)
            while not self.is_stalled:
                if detached.wait(_TICK / 4):
                    return detached.result()
                while_waiting()
        raise TimeoutError(errno.ETIMEDOUT, STALLED)

    def _watched[T](self, function: Callable[..., T]) -> Callable[..., T]:
        under_way = self._under_way

        def call(*args: Any) -> T:
            ticket = object()
            try:
                under_way[ticket] = None
                if not self._is_watching:
                    self._is_watching = True
                    self._watcher.start()
                return function(*args)
            finally:
                under_way.pop(ticket, None)

        return call

    def _watch(self) -> bool:
        self._is_watching = False  # so the next call asks for another tick
        self._ticks = {ticket: self._ticks.get(ticket, -1) + 1 for ticket in self._under_way.copy()}
        is_stuck = max(self._ticks.values(), default=0) >= _TICKS_TO_STALL
        if is_stuck or self._is_stuck:
            self._job.note_disk(is_stuck)
        self._is_stuck = is_stuck
        self._set_stalled(is_stuck or self._job.is_disk_stalled())
        return bool(self._ticks) or self.is_stalled

    def _set_stalled(self, is_stalled: bool) -> None:
        begins = is_stalled and not self.is_stalled
        self.is_stalled = is_stalled
        if begins:
            for action in self.on_stall:
                action()
