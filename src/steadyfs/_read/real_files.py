"""Real files on the local disk for code that needs a descriptor or a path: the shared copy, or else a private one."""

import io
import sys
from collections.abc import Callable, Iterator
from functools import partial

from .._base import system
from .._base.job import Job
from .._base.text import printable, size
from .._cache.entry import SMALL, Copy, Part
from .._cache.temp_files import Need, NewFile, NoRoomError, TempFiles
from .content import Content
from .reader import Reader
from .routing import Target

_TRIES = 3  # to complete a copy of which parts turn out to be damaged
_QUIET_FOR = 3.0
_PROGRESS_EVERY = 10.0


class Progress:
    """Says how far a copy has got, once that has taken a while."""

    def __init__(self, reader: Reader, job: Job, target: Target, total: int) -> None:
        self._now = reader.clock.monotonic
        self._began = self._now()
        self._job = job
        self._name = target.display
        self._total = total
        self._before = 0

    def show(self, done: int) -> None:
        self._say(f"{size(self._before + done)} of {size(self._total)}")

    def show_verifying(self) -> None:
        self._say(f"verifying {size(self._total)}")

    def count(self, finished_file: int) -> None:
        self._before += finished_file
        self.show(0)

    def _say(self, state: str) -> None:
        if self._now() - self._began > _QUIET_FOR:
            self._job.warn("copy", f"making a local copy of {printable(self._name)}: {state}", every=_PROGRESS_EVERY)


class RealFiles:
    def __init__(self, reader: Reader, job: Job) -> None:
        self._reader = reader
        self._sharing = reader.cache.sharing
        self._job = job

    def progress(self, target: Target, total: int) -> Progress:
        return Progress(self._reader, self._job, target, total)

    def begin_sharing(self, content: Content) -> None:
        """Queue what is at hand, so that many small files are stored together."""
        copy, data = content.copy, content.in_memory
        if copy and data is not None and not self._sharing.is_complete(copy):
            self._sharing.store(Part(copy, 0, data))

    def share(self, content: Content, progress: Progress) -> Copy | None:
        """Complete and seal the file's shared copy. None if the cache cannot keep it."""
        copy = content.copy
        if copy is None:
            return None
        tries = 0
        while not self._sharing.seal(copy, progress.show_verifying):
            tries += 1
            if tries > _TRIES or not self._sharing.reserve(copy):
                return None
            self.begin_sharing(content)
            for done in content.fill():
                progress.show(done)
        if content.in_memory is None:  # or it has been counted
            self._reader.count(content.target, content.size, is_hit=not tries)
        return copy

    def open_shared(self, content: Content) -> io.FileIO | None:
        """The file's shared copy, which is held while this is open. None if it has none."""
        progress = self.progress(content.target, content.size)
        for _ in range(_TRIES):  # while another process links it, it seems not to be sealed
            copy = self.share(content, progress) if content.size > SMALL else None
            if copy is None:
                break
            if file := self._sharing.open_sealed(copy):
                return file
        return None

    def descriptor(self, content: Content, temp_files: TempFiles) -> io.FileIO:
        """Raises NoRoomError if no disk can hold the file."""
        if file := self.open_shared(content):
            return file
        progress = self.progress(content.target, content.size)
        identity = content.identity if content.size > SMALL else None
        try:
            return temp_files.reusable(identity, partial(_chunks, content, progress), need_of(content))
        except NoRoomError:
            if content.in_memory is None or not can_make_memory_file():
                raise
        return memory_file(content.in_memory)

    def new_file(self, name: str, content: Content, progress: Progress) -> NewFile:
        """For a private copy."""
        copy = content.copy if content.size > SMALL else None
        shortcut: Callable[[str], bool] = partial(self._clone, copy)
        return NewFile(name, partial(_chunks, content, progress), content.size, shortcut)

    def warn_of_no_room(self, target: Target, error: NoRoomError) -> None:
        self._job.warn(
            "no room",
            f"{printable(target.display)} is read straight from its mount, with no retries or deadlines. "
            f"{error.strerror}. Free some space, lower min_free, or set dir under [cache].",
        )

    def _clone(self, copy: Copy | None, path: str) -> bool:
        source = self._sharing.open_sealed(copy) if copy else None
        if source is None:
            return False
        with source, io.FileIO(path, "w") as destination:
            return system.clone(source.fileno(), destination.fileno())


def need_of(content: Content) -> Need:
    return Need(content.size, is_vital=content.target.route.mount is None)


def can_make_memory_file() -> bool:
    return sys.platform == "linux"


def memory_file(data: bytes) -> io.FileIO:
    with system.real_open(system.new_memory_file(), "wb") as copy:
        copy.write(data)
        copy.flush()
        return io.FileIO(f"/proc/self/fd/{copy.fileno()}")


def _chunks(content: Content, progress: Progress) -> Iterator[bytes]:
    done = 0
    for chunk in content.chunks():
        yield chunk
        done += len(chunk)
        progress.show(done)
