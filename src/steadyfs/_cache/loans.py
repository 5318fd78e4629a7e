"""Private copies of files, for code that needs a real one. They lie beside the cache but are no part of it."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, TypeVar

from .._base.errors import SourceUnavailableError
from .._base.job import Job
from .._base.system import make_private, scandir
from .._base.text import printable

T = TypeVar("T")
_NAME = re.compile(r"loan-(\d+-\d+)-\w+")


class Loans:
    def __init__(self, folder: str | None, job: Job) -> None:
        self._folder = folder
        self._job = job
        self._swept = False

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
        def make(parent: str | None) -> str:
            folder = tempfile.mkdtemp(prefix=f"loan-{self._job.name}-", dir=parent)
            try:
                with open(os.path.join(folder, name), "wb") as file:
                    fill(file)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            return folder

        folder, owner = self._somewhere(make), os.getpid()
        try:
            yield os.path.join(folder, name)
        finally:
            if os.getpid() == owner:
                shutil.rmtree(folder, ignore_errors=True)

    def sweep(self) -> int:
        """Remove the copies that killed jobs left behind, and count them."""
        self._swept = True
        if not self._folder:
            return 0
        with scandir(self._folder) as entries:
            loans = [(entry.path, found[1]) for entry in entries if (found := _NAME.fullmatch(entry.name))]
        left = [path for path, job in loans if not self._job.is_running(job)]
        for path in left:
            shutil.rmtree(path, ignore_errors=True)
        return len(left)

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
                if isinstance(error, SourceUnavailableError) or not (
                    named.startswith(self._folder) or self._folder.startswith(named + os.sep)
                ):
                    raise  # it is about the source
                self._job.warn("cache", f"cannot write to {printable(self._folder)} ({error.strerror})")
        return make(None)
