"""The stand-ins for `open`, `os.stat` and the like. Each takes the function that it replaces first."""

import io
import os
import re
import stat as modes
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from .. import _files, _image
from .._base.errors import SourceUnavailableError
from .._read import process, tree
from .._read.stream import Stream
from .._source.backend import Item
from .._source.faults import NotAFileError
from .roots import Roots

# These catch every OSError, and answer False or leave files out.
_SWALLOWING_MODULES = ("os", "glob", "genericpath", "posixpath", "ntpath", "pathlib", "pathlib._local", "pathlib._abc")
_SWALLOWING = re.compile(r"_?f?walk|_iter\w+|_?select\w+|_?scandir|l?exists|is(file|dir|link|mount)")
_is_answering = ContextVar("is_answering", default=False)


class Outage(RuntimeError):
    """Carries a SourceUnavailableError through the standard library's `except OSError`."""


class Calls:
    def __init__(self, roots: Roots) -> None:
        self.target = roots.target
        self._is_read_only = _files.is_read_only  # a finaliser may open a file after this module's names are gone

    def open(self, original: Callable[..., Any], /, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        target = self.target(file) if self._is_read_only(mode) else None
        if target is None or len(args) > 4 or kwargs.get("opener") or not kwargs.get("closefd", True):
            return original(file, mode, *args, **kwargs)
        kwargs = {key: value for key, value in kwargs.items() if key not in ("opener", "closefd")}
        try:
            return _files.open_target(target, mode, *args, **kwargs)
        except NotAFileError as error:
            opened = error.opened
            return original(file, mode, *args, **kwargs, opener=lambda *_: os.dup(opened.fileno()))

    def open_image(self, original: Callable[..., Any], /, fp: Any, *args: Any, **kwargs: Any) -> Any:
        ours = isinstance(fp.raw if isinstance(fp, io.BufferedReader) else fp, Stream) or self.target(fp)
        return (_image.open_image if ours else original)(fp, *args, **kwargs)

    def stat(
        self, original: Callable[..., Any], /, path: Any, *, dir_fd: Any = None, follow_symlinks: bool = True
    ) -> Any:
        target = self.target(path, follow_symlinks) if dir_fd is None else None
        if target is None:
            return original(path, dir_fd=dir_fd, follow_symlinks=follow_symlinks)
        return _unswallowed(lambda: tree.info(target, follow_symlinks)["stat"])

    def lstat(self, original: Callable[..., Any], /, path: Any, *, dir_fd: Any = None) -> Any:
        target = self.target(path, follow=False) if dir_fd is None else None
        if target is None:
            return original(path, dir_fd=dir_fd)
        return _unswallowed(lambda: tree.info(target, follow=False)["stat"])

    def test(self, follow: bool, kind: int | None, original: Callable[..., bool], /, *args: Any, **kwargs: Any) -> bool:
        """`os.path.exists` and its relatives."""
        target = self.target(next(iter([*args, *kwargs.values()]), None), follow)
        if target is None:
            return original(*args, **kwargs)
        try:
            return kind in (None, modes.S_IFMT(tree.info(target, follow)["mode"]))
        except SourceUnavailableError:
            raise
        except OSError:
            return False

    def access(self, original: Callable[..., bool], /, path: Any, mode: int, **kwargs: Any) -> bool:
        follow = kwargs.get("follow_symlinks", True)
        target = self.target(path, follow) if kwargs.get("dir_fd") is None else None
        if target is None or not isinstance(mode, int):
            return original(path, mode, **kwargs)
        if not self.test(follow, None, os.path.exists, path):
            return False
        return mode == os.F_OK or bool(tree.ask_access(target, lambda path: original(path, mode, **kwargs)).result())

    def listdir(self, original: Callable[..., Any], /, path: Any = None) -> Any:
        target = self.target("." if path is None else path)
        if target is None:
            return original(path)
        listing = _unswallowed(lambda: tree.ask_listing(target).result())
        return [_like(path, item.name) for items in listing.chunks() for item in items]

    def scandir(self, original: Callable[..., Any], /, path: Any = None) -> Any:
        folder = "." if path is None else path
        target = self.target(folder)
        if target is None:
            return original(path)
        locate = process.current().router.locate
        items = _unswallowed(lambda: list(tree.complete(target.path, tree.ask_listing(target).result(), locate)))
        return _Entries(_Entry(os.fspath(folder), item) for item in items)


def _like(path: Any, name: str) -> Any:
    return os.fsencode(name) if path is not None and isinstance(os.fspath(path), bytes) else name


def _unswallowed(action: Callable[[], Any]) -> Any:
    try:
        return action()
    except SourceUnavailableError as error:
        caller = sys._getframe(2)
        module, function = caller.f_globals.get("__name__"), caller.f_code.co_name
        if _is_answering.get() or (module in _SWALLOWING_MODULES and _SWALLOWING.fullmatch(function)):
            raise Outage(*error.args[-1:]) from error
        raise


def answering(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function that catches every OSError, and lets an outage through it."""
    before = _is_answering.set(True)
    try:
        return original(*args, **kwargs)
    except Outage as outage:
        raise outage.__cause__ or outage from None
    finally:
        _is_answering.reset(before)


def reraising(original: Callable[..., Iterator[Any]], /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    """`os.walk` and the globs. Where they were imported by name before `install`, the Outage itself arrives."""

    def results(inner: Iterator[Any]) -> Iterator[Any]:
        try:
            yield from inner
        except Outage as outage:
            raise outage.__cause__ or outage from None

    return results(answering(original, *args, **kwargs))  # iglob looks for its first result at once


class _Entry:
    """os.DirEntry, whose own methods would go to the mount from the caller's thread."""

    def __init__(self, folder: Any, item: Item) -> None:
        self.name = _like(folder, item.name)
        self.path = os.path.join(folder, self.name)
        self._item = item
        self._stats = {True: item.info["stat"]} if item.info else {}

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def inode(self) -> int:
        return self._item.inode or self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._item.kind == "directory" and (follow_symlinks or not self._item.link)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._item.kind == "file" and (follow_symlinks or not self._item.link)

    def is_symlink(self) -> bool:
        return bool(self._item.link)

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

    def __iter__(self) -> "_Entries":
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> "_Entries":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
