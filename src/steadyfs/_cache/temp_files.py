"""Private copies of files, for code that needs a real one. They lie beside the cache but are no part of it."""

import contextlib
import errno
import io
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO, NamedTuple

from .._base.clock import Clock, Timer
from .._base.descriptor import Descriptor
from .._base.job import Job
from .._base.locks import LockFile
from .._base.options import CacheSettings
from .._base.text import printable, size
from .._base.threads import new_lock, try_thread
from .disk import Disk, StallGuard
from .entry import SMALL

#: Gives a file's bytes from its start, each time that it is called.
Chunks = Callable[[], Iterable[bytes]]

_NAME = re.compile(r"loan-(?P<job>\d+-\d+)-[\w-]+")
_OPEN_FILES = "/proc/self/fd"
_MOST_KEPT = 8
_KEPT_FOR = 60.0  # seconds after the last use
_SYSTEM_DISK = Disk()
_TAKING_ROOM = 1 << 32  # a lock's number, above those of jobs


class NoRoomError(OSError):
    def __init__(self, needed: int, room: float) -> None:
        left = size(max(room, 0))
        super().__init__(errno.ENOSPC, f"A local copy needs {size(needed)}, and there is room for {left}")
        self.room = room

    def __reduce__(self) -> tuple[object, ...]:
        return OSError, (self.errno, self.strerror, self.filename)


class Need(NamedTuple):
    size: int = 0
    is_vital: bool = True  # nothing else will do, so it may go to memory, or to a disk with an unknown quota


class NewFile(NamedTuple):
    name: str  # relative
    chunks: Chunks | None = None  # None for a folder
    size: int = 0
    #: Makes the file at this path in a cheaper way, if it can.
    shortcut: Callable[[str], bool] = lambda path: False


@dataclass(slots=True)
class _Recent:
    used_at: float
    copy: Descriptor | None


class _Place(NamedTuple):
    folder: str
    disk: Disk


class _SourceError(Exception):
    """Carries the source's OSError past the handling of the disk's."""


_NOTHING_YET = Need()


class TempFiles:
    def __init__(
        self,
        folder: str | None,
        settings: CacheSettings,
        most_in: Callable[[str, bool], float],
        job: Job,
        clock: Clock,
        timer: Timer,
        guard: StallGuard,
        only_there: bool = False,
    ) -> None:
        """`most_in` gives the size that a copy may have in a folder whatever is free, if it is vital or not."""
        self._folder = folder
        self._settings = settings
        self._most_in = most_in
        self._job = job
        self._clock = clock
        self._guard = guard
        self._only_there = only_there
        self._is_swept = False
        self._lock = new_lock(self)
        self._recent: dict[object, _Recent] = {}  # by identity, the oldest first
        self._expiry = timer.every(1, self._expire)

    def unnamed(self, chunks: Chunks = tuple, need: Need = _NOTHING_YET) -> IO[bytes]:
        """A file that ends with its descriptor."""

        def make(place: _Place) -> IO[bytes]:
            with contextlib.ExitStack() as undo:
                file = undo.enter_context(place.disk.temporary_file(place.folder))
                self._fill(place, file.fileno(), chunks, need.size)
                undo.pop_all()
                return file

        return self._somewhere(make, need)

    def reusable(self, identity: object, chunks: Chunks, need: Need) -> io.FileIO:
        """An unnamed file to read. A copy that is asked for twice in a short time is kept for more.

        Loops that call numpy.memmap for each batch would otherwise copy the file each time. Only Linux can open such
        a file again, with a position of its own. `identity` is None for content that cannot be told from other content.
        """
        recent = self._recent.get(identity)
        kept = recent.copy if recent else None
        if kept is None or not kept.is_open():
            with self.unnamed(chunks, need) as copy:
                if not os.path.isdir(_OPEN_FILES):
                    return io.FileIO(os.dup(copy.fileno()))
                kept = Descriptor(f"{_OPEN_FILES}/{copy.fileno()}", os.O_RDONLY)
        self._note(identity, kept if recent else None)
        return io.FileIO(f"{_OPEN_FILES}/{kept.fd}")

    @contextlib.contextmanager
    def folder(self, files: Callable[[], Iterable[NewFile]], need: Need) -> Iterator[str]:
        """A folder with these files in it."""

        def make(place: _Place) -> tuple[str, contextlib.ExitStack]:
            folder = os.path.join(place.folder, f"loan-{self._job.name}-{os.urandom(8).hex()}")
            with contextlib.ExitStack() as undo:
                if place.disk is not _SYSTEM_DISK:
                    self._job.show_life_in(self._locks_in(place.folder))
                undo.callback(self._remove, place.disk, folder)
                place.disk.make_private(folder)
                for file in _from_source(files):
                    self._write(place, os.path.join(folder, file.name), file)
                return folder, undo.pop_all()

        folder, undo = self._somewhere(make, need)
        owner = os.getpid()
        try:
            yield folder
        finally:
            if os.getpid() == owner:
                undo.close()

    def sweep(self) -> int:
        """Remove the copies that killed jobs left behind, and count them."""
        self._is_swept = True
        folder = self._folder
        if not folder:
            return 0
        disk = self._guard.disk
        removed = 0
        for found in filter(None, map(_NAME.fullmatch, disk.names_in(folder))):
            if not self._job.is_running(found["job"], self._locks_in(folder)):
                disk.remove_tree(os.path.join(folder, found[0]))
                removed += 1
        return removed

    def disown(self) -> None:
        """In a forked child, where nothing would ever let go of the parent's copies."""
        self._recent = {}

    def _somewhere[T](self, make: Callable[[_Place], T], need: Need) -> T:
        """Beside the cache or, if that disk fails or has no room, in the system's temporary folder."""
        try:
            return self._beside_the_cache_or_not(make, need)
        except _SourceError as carrier:
            (source_error,) = carrier.args
        raise source_error

    def _beside_the_cache_or_not[T](self, make: Callable[[_Place], T], need: Need) -> T:
        room = 0.0
        if self._folder:
            place = _Place(self._folder, self._guard.disk)
            try:
                self._guard.run_detached(partial(self._prepare, self._folder))
                self._require_room(place, need)
                return make(place)
            except OSError as error:
                if self._only_there:
                    raise
                if isinstance(error, NoRoomError):
                    room = error.room
                elif not self._guard.is_stalled:  # or the cache says so
                    self._job.warn("cache", f"cannot write to {printable(self._folder)} ({error.strerror})")
        place = _Place(tempfile.gettempdir(), _SYSTEM_DISK)
        try:
            self._require_room(place, need)
            return make(place)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise NoRoomError(need.size, max(room, getattr(error, "room", 0))) from None

    def _prepare(self, folder: str) -> None:
        """Making the folder waits on a frozen disk even if it exists, so this also shows that the disk takes writes."""
        self._guard.disk.make_private(folder)
        if not self._is_swept:
            self.sweep()

    def _require_room(self, place: _Place, need: Need) -> None:
        if need.size > SMALL:
            usage = place.disk.usage(place.folder)
            above_min_free = usage.free - self._settings.min_free_of(usage.total)
            room = min(above_min_free, self._most_in(place.folder, need.is_vital))
            if need.size > room:
                raise NoRoomError(need.size, room)

    def _write(self, place: _Place, path: str, file: NewFile) -> None:
        if file.chunks is None:
            place.disk.mkdir(path, 0o700)
        elif not file.shortcut(path):
            opened = place.disk.open(path, os.O_WRONLY | os.O_CREAT)
            self._fill(place, opened.fd, file.chunks, file.size)

    def _fill(self, place: _Place, fd: int, chunks: Chunks, size: int) -> None:
        if size > SMALL:
            with self._one_at_a_time():
                self._require_room(place, Need(size))
                place.disk.allocate(fd, 0, size)
        offset = 0
        for chunk in _from_source(chunks):
            place.disk.pwritev(fd, [chunk], offset)
            offset += len(chunk)

    @contextlib.contextmanager
    def _one_at_a_time(self) -> Iterator[None]:
        """Workers that want copies at the same moment must not all count on the same free space."""
        with contextlib.ExitStack() as undo:
            with contextlib.suppress(OSError):
                if self._folder and not self._guard.is_stalled:
                    locks = self._locks_in(self._folder)
                    for _ in range(200):
                        if locks.try_lock(_TAKING_ROOM):
                            undo.callback(locks.unlock, _TAKING_ROOM)
                            break
                        self._clock.sleep(0.005)
            yield

    def _remove(self, disk: Disk, folder: str) -> None:
        if disk is _SYSTEM_DISK:
            disk.remove_tree(folder)
            return
        with contextlib.suppress(OSError):  # a later sweep gets it
            self._guard.run_detached(partial(disk.remove_tree, folder))

    def _locks_in(self, folder: str) -> LockFile:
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


def _from_source[T](things: Callable[[], Iterable[T]]) -> Iterator[T]:
    try:
        yield from things()
    except OSError as error:
        raise _SourceError(error) from None
