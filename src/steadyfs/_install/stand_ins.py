"""The stand-ins for `open`, `os.stat` and the like. Each takes the function that it replaces first."""

import io
import os
import stat as modes
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

from .. import _files
from .._base.errors import SourceUnavailableError
from .._read.files import Use
from .._read.metadata import AccessItem, Metadata
from .._read.routing import Question, Target
from .._runtime import current_runtime
from .._source.backend import Child
from .._source.faults import NotAFileError
from .._stream import Stream
from . import descriptors
from .open_files import OpenFile
from .outages import OutageGuard
from .roots import Roots

_STATS = {True: Question.STAT, False: Question.LSTAT}  # by whether a symlink is followed


class StandIns:
    def __init__(self, roots: Roots) -> None:
        self.target = roots.target
        self._guard = OutageGuard()
        self._is_read_only = _files.is_read_only  # a finaliser may open a file after this module's names are gone

    def open(self, original: Callable[..., Any], /, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        target = self.target(file) if self._is_read_only(mode) else None
        if target is None or len(args) > 4 or kwargs.get("opener") or not kwargs.get("closefd", True):
            return original(file, mode, *args, **kwargs)
        kwargs = {key: value for key, value in kwargs.items() if key not in ("opener", "closefd")}
        try:
            return _files.open_target(
                target, Use.FOLLOWED, partial(OpenFile, name=os.fspath(file)), mode, *args, **kwargs
            )
        except NotAFileError as error:
            opened = error.opened
            return original(file, mode, *args, **kwargs, opener=lambda *_: os.dup(opened.fileno()))
        except OSError as error:
            _name_as_given(error, file)
            raise

    def open_image(self, original: Callable[..., Any], /, fp: Any, *args: Any, **kwargs: Any) -> Any:
        raw = fp.raw if isinstance(fp, io.BufferedReader) else fp
        if isinstance(raw, Stream) or self.target(fp):
            from .._image import open_like_pillow  # only now, as a program may have no use for Pillow

            return open_like_pillow(fp, *args, **kwargs)
        return original(fp, *args, **kwargs)

    def stat(
        self, original: Callable[..., Any], /, path: Any, *, dir_fd: Any = None, follow_symlinks: bool = True
    ) -> Any:
        if type(path) is int:
            return descriptors.fstat(partial(original, dir_fd=dir_fd, follow_symlinks=follow_symlinks), path)
        target = self.target(path, follow_symlinks) if dir_fd is None else None
        if target is None:
            return original(path, dir_fd=dir_fd, follow_symlinks=follow_symlinks)
        return self._look_up(target, _STATS[bool(follow_symlinks)], path)["stat"]

    def lstat(self, original: Callable[..., Any], /, path: Any, *, dir_fd: Any = None) -> Any:
        target = self.target(path, follow=False) if dir_fd is None else None
        if target is None:
            return original(path, dir_fd=dir_fd)
        return self._look_up(target, Question.LSTAT, path)["stat"]

    def test(self, follow: bool, kind: int | None, original: Callable[..., bool], /, *args: Any, **kwargs: Any) -> bool:
        """`os.path.exists` and its relatives."""
        path = args[0] if args else next(iter(kwargs.values()), None)  # its keyword differs between the functions
        target = self.target(path, follow)
        if target is None:
            return original(*args, **kwargs)
        try:
            info = self._look_up(target, _STATS[bool(follow)], path)
        except SourceUnavailableError:
            raise
        except OSError:
            return False
        return kind is None or kind == modes.S_IFMT(info["mode"])

    def access(self, original: Callable[..., bool], /, path: Any, mode: int, **kwargs: Any) -> bool:
        follow = kwargs.get("follow_symlinks", True)
        target = self.target(path, follow) if kwargs.get("dir_fd") is None else None
        if target is None or not isinstance(mode, int):
            return original(path, mode, **kwargs)
        if not self.test(follow, None, os.path.exists, path):
            return False
        if mode == os.F_OK:
            return True
        item = AccessItem(target, lambda path: original(path, mode, **kwargs))
        return self._guard.ask(lambda: Metadata(current_runtime().reader).ask(item))

    def listdir(self, original: Callable[..., Any], /, path: Any = None) -> Any:
        target = self.target("." if path is None else path)
        if target is None:
            return original(path)
        listing = self._look_up(target, Question.LIST, path)
        return [_in_type_of(path, child.name) for children in listing.chunks() for child in children]

    def scandir(self, original: Callable[..., Any], /, path: Any = None) -> Any:
        folder = "." if path is None else path
        target = self.target(folder)
        if target is None:
            return original(path)
        metadata = Metadata(current_runtime().reader)
        listing = self._look_up(target, Question.LIST, path)
        children = self._guard.ask(lambda: list(metadata.complete(target.path, listing)))
        return _Entries(_Entry(os.fspath(folder), child) for child in children)

    def _look_up(self, target: Target, question: Question, path: Any) -> Any:
        try:
            return self._guard.ask(lambda: current_runtime().files.questions.ask(target.asking(question)))
        except OSError as error:
            _name_as_given(error, path)
            raise


def _name_as_given(error: OSError, path: Any) -> None:
    if error.filename is not None and path is not None:
        error.filename = os.fspath(path)


def _in_type_of(path: Any, name: str) -> Any:
    """A folder that was given as bytes has its names in bytes."""
    return os.fsencode(name) if path is not None and isinstance(os.fspath(path), bytes) else name


class _Entry:
    """os.DirEntry, whose own methods would go to the mount from the caller's thread."""

    def __init__(self, folder: Any, child: Child) -> None:
        self.name = _in_type_of(folder, child.name)
        self.path = os.path.join(folder, self.name)
        self._child = child
        self._stats = {True: child.info["stat"]} if child.info else {}

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance, as os.DirEntry cannot be subclassed
        return os.DirEntry

    def __reduce__(self) -> NoReturn:
        raise TypeError("cannot pickle 'posix.DirEntry' object")

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def inode(self) -> int:
        return self._child.inode or self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._child.kind == "directory" and (follow_symlinks or not self._child.link)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._child.kind == "file" and (follow_symlinks or not self._child.link)

    def is_symlink(self) -> bool:
        return bool(self._child.link)

    def is_junction(self) -> bool:
        return False

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        if follow_symlinks not in self._stats:
            self._stats[follow_symlinks] = os.stat(self.path, follow_symlinks=follow_symlinks)
        found: os.stat_result = self._stats[follow_symlinks]
        return found


class _Entries:
    def __init__(self, entries: Iterator[_Entry]) -> None:
        self._entries = entries

    def __iter__(self) -> _Entries:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> _Entries:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
