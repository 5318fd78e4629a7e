"""Private copies of files, for code that needs a real one. They lie beside the cache but are no part of it."""

import contextlib
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO, TypeVar

from xxhash import xxh32_intdigest

from .._base.clock import Clock, Timer
from .._base.descriptor import Descriptor
from .._base.job import Job
from .._base.locks import LockFile
from .._base.system import real_open
from .._base.text import printable
from .._base.threads import new_lock, try_thread
from .disk import Disk, StallGuard

T = TypeVar("T")
#: Gives a file's bytes from its start, each time that it is called.
Chunks = Callable[[], Iterable[bytes]]

_NAME = re.compile(r"(?P<copy>loan-(?P<job>\d+-\d+)-\w+)(-\w+)?")
_OPEN_FILES = "/proc/self/fd"
_MOST_KEPT = 8
_KEPT_FOR = 60.0  # seconds after the last use
_SYSTEM_DISK = Disk()


@dataclass(slots=True)
class _Recent:
    used_at: float
    copy: Descriptor | None


class _SourceError(Exception):
    """Carries the source's OSError past the handling of the disk's."""


class TempFiles:
    def __init__(
        self, folder: str | None, job: Job, clock: Clock, timer: Timer, guard: StallGuard, only_there: bool = False
    ) -> None:
        self._folder = folder
        self._job = job
        self._clock = clock
        self._guard = guard
        self._only_there = only_there
        self._is_swept = False
        self._lock = new_lock(self)
        self._recent: dict[object, _Recent] = {}  # by identity, the oldest first
        self._expiry = timer.every(1, self._expire)

    def unnamed(self, chunks: Chunks = tuple) -> IO[bytes]:
        """A file that ends with its descriptor."""

        def make(parent: str, disk: Disk) -> IO[bytes]:
            with contextlib.ExitStack() as undo:
                file = undo.enter_context(disk.temporary_file(parent))
                _fill(disk, file.fileno(), chunks)
                undo.pop_all()
                return file

        return self._somewhere(make)

    def reusable(self, identity: object, chunks: Chunks) -> IO[bytes]:
        """An unnamed file to read. A copy that is asked for twice in a short time is kept for more.

        Loops that call numpy.memmap for each batch would otherwise copy the file each time. Only Linux can open such
        a file again, with a position of its own. `identity` is None for content that cannot be told from other content.
        """
        recent = self._recent.get(identity)
        kept = recent.copy if recent else None
        if kept is None or not kept.is_open():
            with self.unnamed(chunks) as copy:
                if not (recent and os.path.isdir(_OPEN_FILES)):
                    self._note(identity, None)
                    return real_open(os.dup(copy.fileno()), "rb", buffering=0)
                kept = Descriptor(f"{_OPEN_FILES}/{copy.fileno()}")
        self._note(identity, kept)
        return real_open(f"{_OPEN_FILES}/{kept.fd}", "rb", buffering=0)

    @contextlib.contextmanager
    def named(self, name: str, chunks: Chunks) -> Iterator[str]:
        def make(parent: str, disk: Disk) -> tuple[str, contextlib.ExitStack]:
            folder = os.path.join(parent, f"loan-{self._job.name}-{os.urandom(8).hex()}")
            with contextlib.ExitStack() as undo:
                if disk is not _SYSTEM_DISK:
                    locks = self._locks_in(parent)
                    if locks.try_lock(lock := _lock_of(os.path.basename(folder))):
                        undo.callback(locks.unlock, lock)
                undo.callback(self._remove, disk, folder)
                disk.make_private(folder)
                path = os.path.join(folder, name)
                file = disk.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
                _fill(disk, file.fd, chunks)
                return path, undo.pop_all()

        path, undo = self._somewhere(make)
        owner = os.getpid()
        try:
            yield path
        finally:
            if os.getpid() == owner:
                undo.close()

    def sweep(self) -> int:
        """Remove the copies that killed jobs left behind, and count them."""
        self._is_swept = True
        if not self._folder:
            return 0
        disk = self._guard.disk
        removed = 0
        for found in filter(None, map(_NAME.fullmatch, disk.names_in(self._folder))):
            if self._job.is_running(found["job"]):
                continue
            locks = self._locks_in(self._folder)
            if locks.try_lock(lock := _lock_of(found["copy"])):
                disk.remove_tree(os.path.join(self._folder, found[0]))
                locks.unlock(lock)
                removed += 1
        return removed

    def disown(self) -> None:
        """In a forked child, where nothing would ever let go of the parent's copies."""
        self._recent = {}

    def _somewhere(self, make: Callable[[str, Disk], T]) -> T:
        """Beside the cache or, if that disk fails, in the system's temporary folder."""
        try:
            if self._folder:
                try:
                    self._guard.run_detached(partial(self._prepare, self._folder))
                    return make(self._folder, self._guard.disk)
                except OSError as error:
                    if self._only_there:
                        raise
                    if not self._guard.is_stalled:  # or the cache says so
                        self._job.warn("cache", f"cannot write to {printable(self._folder)} ({error.strerror})")
            return make(tempfile.gettempdir(), _SYSTEM_DISK)
        except _SourceError as carrier:
            (source_error,) = carrier.args
        raise source_error

    def _prepare(self, folder: str) -> None:
        """Making the folder waits on a frozen disk even if it exists, so this also shows that the disk takes writes."""
        self._guard.disk.make_private(folder)
        if not self._is_swept:
            self.sweep()

    def _remove(self, disk: Disk, folder: str) -> None:
        if disk is _SYSTEM_DISK:
            disk.remove_tree(folder)
            return
        with contextlib.suppress(OSError):  # a later sweep gets it
            self._guard.run_detached(partial(disk.remove_tree, folder))

    def _locks_in(self, folder: str) -> LockFile:
        """A container that shares only this folder sees neither our processes nor our job, but it sees these locks."""
        return self._guard.disk.open_locks(os.path.join(folder, "loans"))

    def _note(self, identity: object, copy: Descriptor | None) -> None:
        if identity is None:
            return
        with self._lock:
            self._recent.pop(identity, None)
            self._recent[identity] = _Recent(self._clock.monotonic(), copy)
            if len(self._recent) > _MOST_KEPT:
                del self._recent[next(iter(self._recent))]
        self._expiry.start()

    def _expire(self) -> bool:
        oldest = self._clock.monotonic() - _KEPT_FOR
        with self._lock:
            expired = [self._recent.pop(key) for key, recent in list(self._recent.items()) if recent.used_at < oldest]
        if expired:
            try_thread(expired.clear)  # closing a copy frees its blocks, which the timer must not wait for
        return bool(self._recent)


def _fill(disk: Disk, fd: int, chunks: Chunks) -> None:
    offset = 0
    for chunk in _from_source(chunks):
        disk.pwritev(fd, [chunk], offset)
        offset += len(chunk)


def _from_source(chunks: Chunks) -> Iterator[bytes]:
    try:
        yield from chunks()
    except OSError as error:
        raise _SourceError(error) from None


def _lock_of(copy: str) -> int:
    return xxh32_intdigest(copy.encode())
