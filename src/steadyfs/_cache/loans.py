"""Private copies of files, for code that needs a real one. They lie beside the cache but are no part of it."""

import contextlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import IO, TypeVar

from cachetools import TTLCache
from xxhash import xxh32_intdigest

from .._base.descriptor import Descriptor
from .._base.errors import SourceUnavailableError
from .._base.job import Job
from .._base.locks import LockFile
from .._base.system import make_private, real_open, scandir
from .._base.text import printable
from .._base.threads import new_lock, try_thread

T = TypeVar("T")
_NAME = re.compile(r"(?P<loan>loan-(?P<job>\d+-\d+)-\w+)(-\w+)?")
_OPEN_FILES = "/proc/self/fd"
_MOST_KEPT, _KEPT_FOR = 8, 60.0  # files, and seconds after the last use


class Loans:
    def __init__(self, folder: str | None, job: Job, only_there: bool = False) -> None:
        self._only_there = only_there
        self._folder = folder
        self._job = job
        self._swept = False
        self._lock = new_lock(self)
        self._recent: TTLCache[object, Descriptor | None] = TTLCache(_MOST_KEPT, _KEPT_FOR)
        self._tending = False

    def reusable(self, content: object, fill: Callable[[IO[bytes]], None]) -> IO[bytes]:
        """An unnamed file to read. A copy of `content` that is asked for twice in a short time is kept for more.

        Loops that call numpy.memmap for each batch would otherwise copy the file each time. Only Linux can open such
        a file again, with a position of its own. None is content that cannot be told from other content.
        """
        with self._lock:
            wanted_again, kept = content in self._recent, self._recent.get(content)
        if kept is None or not kept.is_open():
            with self.unnamed(fill) as copy:
                if not (wanted_again and os.path.isdir(_OPEN_FILES)):
                    self._note(content, None)
                    return real_open(os.dup(copy.fileno()), "rb", buffering=0)
                kept = Descriptor(f"{_OPEN_FILES}/{copy.fileno()}")
        self._note(content, kept)
        return real_open(f"{_OPEN_FILES}/{kept.fd}", "rb", buffering=0)

    def disown(self) -> None:
        """In a forked child, where nothing would ever let go of the parent's copies."""
        self._recent = TTLCache(_MOST_KEPT, _KEPT_FOR)

    def _note(self, content: object, kept: Descriptor | None) -> None:
        with self._lock:
            if content is not None:
                self._recent[content] = kept
            if kept and not self._tending:
                self._tending = try_thread(self._tend) is not None

    def _tend(self) -> None:
        while True:
            time.sleep(self._recent.ttl / 4)
            with self._lock:
                self._recent.expire()
                if not any(self._recent.values()):
                    self._tending = False
                    return

    def unnamed(self, fill: Callable[[IO[bytes]], None] = lambda file: None) -> IO[bytes]:
        """A file that ends with its descriptor."""

        def make(parent: str | None) -> IO[bytes]:
            with contextlib.ExitStack() as undo:
                file = undo.enter_context(tempfile.TemporaryFile(dir=parent))
                fill(file)
                file.flush()
                undo.pop_all()
                return file

        return self._somewhere(make)

    @contextlib.contextmanager
    def named(self, name: str, fill: Callable[[IO[bytes]], None]) -> Iterator[str]:
        def make(parent: str | None) -> tuple[str, contextlib.ExitStack]:
            loan = f"loan-{self._job.name}-{os.urandom(8).hex()}"
            with contextlib.ExitStack() as undo:
                if parent and (locks := _locks_in(parent)).try_lock(_lock_of(loan)):
                    undo.callback(locks.unlock, _lock_of(loan))
                folder = tempfile.mkdtemp(prefix=f"{loan}-", dir=parent)
                undo.callback(shutil.rmtree, folder, ignore_errors=True)
                with open(os.path.join(folder, name), "wb") as file:
                    fill(file)
                return folder, undo.pop_all()

        (folder, undo), owner = self._somewhere(make), os.getpid()
        try:
            yield os.path.join(folder, name)
        finally:
            if os.getpid() == owner:
                undo.close()

    def sweep(self) -> int:
        """Remove the copies that killed jobs left behind, and count them."""
        self._swept = True
        if not self._folder:
            return 0
        with scandir(self._folder) as entries:
            loans = [found for entry in entries if (found := _NAME.fullmatch(entry.name))]
        removed = 0
        for found in loans:
            lock = _lock_of(found["loan"])
            if not self._job.is_running(found["job"]) and (locks := _locks_in(self._folder)).try_lock(lock):
                shutil.rmtree(os.path.join(self._folder, found[0]), ignore_errors=True)
                locks.unlock(lock)
                removed += 1
        return removed

    def _somewhere(self, make: Callable[[str | None], T]) -> T:
        """Beside the cache or, if that disk fails, in the system's temporary folder."""
        if self._folder:
            try:
                make_private(self._folder)
                if not self._swept:
                    self.sweep()
                return make(self._folder)
            except OSError as error:
                named = str(error.filename or self._folder)
                if (
                    self._only_there
                    or isinstance(error, SourceUnavailableError)
                    or not (named.startswith(self._folder) or self._folder.startswith(named + os.sep))
                ):
                    raise  # it is about the source
                self._job.warn("cache", f"cannot write to {printable(self._folder)} ({error.strerror})")
        return make(None)


def _locks_in(folder: str) -> LockFile:
    """A container that shares only this folder sees neither our processes nor our job, but it does see these locks."""
    return LockFile.at(os.path.join(folder, "loans"))


def _lock_of(loan: str) -> int:
    return xxh32_intdigest(loan.encode())
