"""Open files under `install`. One is a snapshot until it changes or is locked, and from then on the real file."""

import contextlib
import dis
import io
import math
import os
import sys
import time
import weakref
from collections.abc import Callable
from types import FrameType
from typing import IO, Any

from .._base import system
from .._read import live
from .._read.content import Content
from .._read.items import Result
from .._read.live import Live, OpenFileItem
from .._runtime import current_runtime
from .._source.backend import WHOLE_LIMIT
from .._source.faults import FileChangedError
from .._source.mount.open_files import OpenFiles
from .._stream import Stream

#: Seconds for which the end of a file is taken to be where it was. One that has been written lately is asked each time.
_END_HOLDS, _LATELY = 0.05, 10.0
#: Seconds for which a check holds where no watch can tell of writes.
_UNWATCHED_HOLDS = 1.0
#: Calls that take a descriptor, and have no use for the file's bytes.
_NEED_NO_BYTES = frozenset(["fstat", "flock", "lockf", "fsync", "fdatasync", "fchmod", "fchown", "fstatvfs"])
_IN_TUPLE = ("st_mode", "st_ino", "st_dev", "st_nlink", "st_uid", "st_gid", "st_size")

_by_descriptor: weakref.WeakValueDictionary[int, OpenFile] = weakref.WeakValueDictionary()
_open: weakref.WeakValueDictionary[int, OpenFile] = weakref.WeakValueDictionary()


def look_at_all() -> None:
    """Before a file is removed. FUSE keeps only a file that is open, so those that have been written must be."""
    for file in filter(None, (reference() for reference in _open.valuerefs())):
        with contextlib.suppress(OSError, ValueError):  # its next read reports that
            file.hold_if_written()


def behind(file: Any) -> OpenFile | None:
    """The open file that a descriptor or a file object stands for, if it is one of ours."""
    if type(file) is int:
        return _by_descriptor.get(file)
    if isinstance(file, io.TextIOWrapper):
        file = file.buffer
    if isinstance(file, io.BufferedReader):
        file = file.raw
    if isinstance(file, OpenFile):
        return None if file.closed else file
    with contextlib.suppress(Exception):  # for the original call to report
        return _by_descriptor.get(file.fileno()) if _by_descriptor and not isinstance(file, io.FileIO) else None
    return None


class OpenFile(Stream):
    def __init__(self, content: Content, name: object) -> None:
        super().__init__(content)
        self.name = name
        self._checked_at = time.monotonic()
        #: It is the real file, or that is gone, so there is nothing more to find out.
        self._is_settled = False
        self._is_placeholder = False  # the descriptor, which is the real file's until a copy is needed
        self._for_locks: IO[bytes] | None = None
        _open[id(self)] = self
        if content.is_bypassed:  # this process has it mapped for writing
            self.become_real()

    def fileno(self) -> int:
        self._require_open()
        self._look(at_end=False)
        if not isinstance(self.content, Live) and (self._descriptor is None or self._is_placeholder):
            self._give_descriptor(sys._getframe(1))
        return self.real_fileno() if self._descriptor is None else self._descriptor.fileno()

    def real_fileno(self) -> int:
        """From here on, it is the real file. If that is gone, it stays a copy."""
        self.become_real()
        if self._descriptor is None and isinstance(self.content, Live):
            self._set_descriptor(live.own_descriptor(current_runtime().reader, self.content), is_copy=False)
        return super().fileno()

    def lock_fileno(self) -> int:
        fd = self.real_fileno()
        if self._has_copy:  # the real file is gone, and other processes' holds on the copy are none of its locks
            self._for_locks = self._for_locks or current_runtime().temp_files.unnamed()
            return self._for_locks.fileno()
        handle = self.content.handle
        if handle and handle.file and handle.was_locked is None:
            handle.was_locked = [handle.file]
        return fd

    def stat(self) -> os.stat_result:
        try:
            found = self._ask(OpenFiles.stat)
        except FileChangedError:
            found = None
        if found is None:
            return self._stat_as_opened()
        if not self._is_settled:
            version = self.content.version
            if found.st_size != version.size or version.modified not in (0, found.st_mtime_ns / 1e9):
                self.become_real()
        return found

    def hold_if_written(self) -> None:
        """Another thread may be reading, so it is left to the next read to become the real file."""
        content = self.content
        if not self.closed and content.watch and not content.watch.is_quiet() and content.watch.saw_write():
            live.ask(current_runtime().reader, content, OpenFiles.hold)

    def become_real(self) -> None:
        if self._is_settled:
            return
        reader = current_runtime().reader
        snapshot = self.content
        with contextlib.suppress(FileChangedError):
            live.ask(reader, snapshot, OpenFiles.lend)
            self.content = Live(reader, snapshot.target, snapshot.version, snapshot.own_handle())
            snapshot.handle = None
            snapshot.close()
            if self._descriptor:
                self._set_descriptor(live.own_descriptor(reader, self.content), is_copy=False)
        self._is_settled = True

    def close(self) -> None:
        _open.pop(id(self), None)
        if self._for_locks:
            self._for_locks.close()
        if self._descriptor and not self._descriptor.closed:
            _by_descriptor.pop(self._descriptor.fileno(), None)
        super().close()

    def _read_into(self, buffer: memoryview, start: int) -> int:
        return self._reading(start, lambda: Stream._read_into(self, buffer, start))

    def _read_from(self, start: int) -> bytes:
        return self._reading(start, lambda: Stream._read_from(self, start))

    def _offset_from_size(self, offset: int, whence: int) -> int:
        if whence != os.SEEK_END:
            return os.lseek(self.real_fileno(), offset, whence)
        self._look(at_end=True)
        return super()._offset_from_size(offset, whence)

    def _set_descriptor(self, file: io.FileIO, is_copy: bool) -> None:
        super()._set_descriptor(file, is_copy)
        assert self._descriptor
        self._is_placeholder = False
        _by_descriptor[self._descriptor.fileno()] = self

    def _stat_as_opened(self) -> os.stat_result:
        """For a file that is gone, or whose mount is down: the copy's, with what is known of the file."""
        assert self._descriptor
        of_copy, version = system.stat(self._descriptor.fileno()), self.content.version
        if not version.mode:
            return of_copy
        fields = (version.mode, version.inode, of_copy.st_dev, 1, *of_copy[4:8], int(version.modified), of_copy[9])
        others = {name: getattr(of_copy, name) for name in dir(of_copy) if name.startswith("st_")}
        others |= {"st_mtime": version.modified, "st_mtime_ns": round(version.modified * 1e9)}
        return os.stat_result(fields, {name: value for name, value in others.items() if name not in _IN_TUPLE})

    def _give_descriptor(self, caller: FrameType) -> None:
        runtime = current_runtime()
        try:
            if self.content.size <= WHOLE_LIMIT or _called_for(caller) not in _NEED_NO_BYTES:
                self._set_descriptor(*self._open_descriptor(runtime))
            elif self._descriptor is None:
                self._set_descriptor(live.own_descriptor(runtime.reader, self.content), is_copy=False)
                self._is_placeholder = True
        except FileChangedError:
            self.become_real()

    def _reading[T](self, start: int, read: Callable[[], T]) -> T:
        if not self._is_settled:
            self._look(at_end=start >= self.content.size)
        try:
            return read()
        except FileChangedError:
            if self._is_settled:
                raise
        self.become_real()
        return read()

    def _look(self, at_end: bool) -> None:
        """Become the real file if it has changed. Mostly, this machine's watch says that it has not."""
        if self._is_settled:
            return
        watch = self.content.watch
        is_watched = watch is not None and watch.is_active
        if watch and is_watched and not watch.is_quiet():
            if watch.saw_write():
                self.become_real()
                return
        elif time.monotonic() - self._checked_at < self._check_holds(at_end, is_watched):
            return
        try:
            version = self._ask(OpenFiles.version, renew_watch=True)
        except FileChangedError:
            self._is_settled = True
            return
        self._checked_at = time.monotonic()
        if version and version.tag != self.content.version.tag:
            self.become_real()

    def _check_holds(self, at_end: bool, is_watched: bool) -> float:
        """Only the source can tell of another machine's writes."""
        if at_end:
            is_lately = abs(time.time() - self.content.version.modified) < _LATELY
            seconds = 0 if is_lately else _END_HOLDS
        else:
            seconds = math.inf if is_watched else _UNWATCHED_HOLDS
        return max(seconds, self.content.target.route.policy.revalidate)

    def _ask[T](self, question: Callable[[OpenFiles, Any, Any], T], renew_watch: bool = False) -> T | None:
        """None while the mount is down."""
        reader = current_runtime().reader
        self.content.use(reader)
        item: OpenFileItem[T | None] = OpenFileItem(self.content, question)
        item.is_watched = renew_watch
        task = reader.task(item)
        answer = task.result(in_outage=lambda: Result(None)).value
        if renew_watch and answer:
            self.content.watch = task.attempt.watch
        return answer


def _called_for(caller: FrameType) -> str | None:
    """The function to which the caller is about to hand the descriptor, as in `os.fstat(self.file.fileno())`.

    A copy of a large file would be a high price for its size, or for a lock.
    """
    before = [one for one in dis.get_instructions(caller.f_code) if one.offset < caller.f_lasti]
    loads = [one for one in reversed(before) if one.opname not in ("PRECALL", "CALL", "PUSH_NULL", "EXTENDED_ARG")]
    if not loads or loads[0].argval != "fileno":
        return None
    for position, load in enumerate(loads[:-1]):
        if load.opname not in ("LOAD_ATTR", "LOAD_METHOD"):  # it loads the object that those began with
            function = loads[position + 1]
            return function.argval if load.opname.startswith("LOAD_") and isinstance(function.argval, str) else None
    return None
