"""Copying files to the local disk."""

import contextlib
import io
import os
import shutil
from collections.abc import Callable
from glob import has_magic
from typing import Any, NamedTuple

from fsspec import AbstractFileSystem
from fsspec.callbacks import DEFAULT_CALLBACK

from .._base.system import WRITE_SIZE
from .listing import Kinds
from .reading import ReadingMethods


class CopyingMethods(ReadingMethods):
    def get(
        self, rpath: Any, lpath: Any, recursive: bool = False, callback: Any = DEFAULT_CALLBACK, **kwargs: Any
    ) -> None:
        if isinstance(rpath, str) and has_magic(rpath) and self.isfile(rpath):  # a name, and not a pattern
            if str(lpath).endswith(("/", os.sep)) or os.path.isdir(lpath):
                lpath = os.path.join(lpath, os.path.basename(rpath))
            self.get_file(rpath, lpath, callback)
            return
        dry_run = _DryRun(self._expand, self.isdir)
        dry_run.get(rpath, lpath, recursive, **kwargs)
        for folder in dry_run.folders:
            os.makedirs(folder, exist_ok=True)
        callback.set_size(len(dry_run.copies))
        sources = self._normalize([copy.source for copy in dry_run.copies])
        destinations = callback.wrap([copy.destination for copy in dry_run.copies])
        with self._reading_ahead(sources) as in_turn:
            for destination, source in zip(destinations, in_turn, strict=True):
                self.get_file(source, destination)

    def get_file(self, rpath: Any, lpath: Any = None, callback: Any = DEFAULT_CALLBACK, **kwargs: Any) -> None:
        destination = kwargs.get("outfile") or lpath
        try:
            source = self.open(rpath)
        except IsADirectoryError, FileNotFoundError, PermissionError:
            if not self.isdir(rpath):
                raise
            os.makedirs(destination, exist_ok=True)
            return
        with source:
            callback.set_size(source.size)
            if hasattr(destination, "write"):
                shutil.copyfileobj(source, destination, WRITE_SIZE)
            else:
                _save(source, os.fspath(destination))
            callback.relative_update(source.size)


class _Copy(NamedTuple):
    source: Any
    destination: Any


class _DryRun(AbstractFileSystem):  # type: ignore[misc]
    """Notes what fsspec's `get` would copy, and where to, so that the copies can be made afterwards and overlap.

    The rules, and the check that no name leads out of the destination, stay those of the installed fsspec.
    """

    cachable = False

    def __init__(self, expand: Callable[..., Kinds], is_folder: Callable[[str], bool]) -> None:
        super().__init__()
        self._expand = expand
        self._is_folder = is_folder
        self._kinds: Kinds = {}
        self.folders: list[str] = []
        self.copies: list[_Copy] = []

    def expand_path(self, path: Any, recursive: bool = False, maxdepth: int | None = None, **kwargs: Any) -> list[str]:
        self._kinds = self._expand(path, recursive, maxdepth, **kwargs)
        return sorted(self._kinds)

    def isdir(self, path: str) -> bool:
        kind = self._kinds.get(path)
        return self._is_folder(path) if kind is None else kind == "directory"

    def get_file(self, rpath: Any, lpath: Any, **kwargs: Any) -> None:
        if self._kinds.get(rpath) == "directory":
            self.folders.append(lpath)
        else:
            self.copies.append(_Copy(rpath, lpath))


def _save(source: io.BufferedReader, path: str) -> None:
    """Under another name first, so that a failure leaves neither half a file nor a spoiled one."""
    folder = os.path.dirname(path)
    os.makedirs(folder or ".", exist_ok=True)
    draft = os.path.join(folder, f".steadyfs-{os.urandom(6).hex()}")
    try:
        with open(draft, "xb") as file:
            shutil.copyfileobj(source, file, WRITE_SIZE)
        os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise
