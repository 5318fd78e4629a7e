"""Reading a file that stays open, through its handle."""

import contextlib
import errno
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..._base.descriptor import Descriptor
from ..._base.system import pread, set_direct
from .. import faults
from ..attempt import Attempt, Cancelled
from ..backend import Span, Version
from ..handle import Handle
from . import attributes, descriptors, reads
from .attributes import Attributes
from .descriptors import Held

if TYPE_CHECKING:
    from .backend import MountBackend


#: A descriptor that fails with one of these is no use any more.
_DEAD = (errno.ESTALE, errno.ENOENT, errno.ENOTCONN, errno.ECONNABORTED, errno.EBADF)


def anchor_at(path: str, flags: int = 0) -> Descriptor:
    return Descriptor(path, attributes.O_PATH | flags)


def anchor_of(fd: int) -> Descriptor | None:
    with contextlib.suppress(OSError):
        if sys.platform == "linux":
            return anchor_at(_path_of(fd))
    return None


class OpenFiles:
    def __init__(self, backend: MountBackend) -> None:
        self._backend = backend

    def read_range(self, attempt: Attempt, handle: Handle, span: Span) -> tuple[bytes, Attributes]:
        """Of the handle's version."""
        version = handle.version
        assert version
        start, end = span.within(version.size)

        def read(fd: int) -> tuple[bytes, Attributes]:
            if attempt.last_error:
                self._require_unchanged(attempt, handle, fd)
            attempt.begin_transfer(end - start)
            data = self._backend.read(fd, start, end, handle.seen or attributes.of_file(fd), version, attempt)
            return data, self._require_unchanged(attempt, handle, fd)

        return self._with_file(attempt, handle, read, is_checked=True)

    def read_as_it_is(self, attempt: Attempt, handle: Handle, span: Span) -> bytes:
        """Of whatever version. It is short only where the server says that the file ends."""

        def read(fd: int) -> bytes:
            data = pread(fd, span.end - span.start, span.start)
            while (at := span.start + len(data)) < span.end and at < self._size(fd):
                more = pread(fd, span.end - at, at)
                if not more:
                    raise reads.ended_early(at)
                data += more
            return data

        return self._with_file(attempt, handle, read)

    def lend(self, attempt: Attempt, handle: Handle) -> int:
        """A descriptor of the file, for the program's own calls."""

        def as_open_leaves_it(fd: int) -> int:
            set_direct(fd, False)
            self._size(fd)  # so that the kernel drops what it holds of an older version
            return fd

        handle.is_lent = True
        return self._with_file(attempt, handle, as_open_leaves_it)

    def hold(self, attempt: Attempt, handle: Handle) -> None:
        self._with_file(attempt, handle, lambda fd: None)

    def version(self, attempt: Attempt, handle: Handle) -> Version:
        self._backend.begin_watch(attempt)
        return self._asking(attempt, handle, lambda fd: self._backend.version(self._backend.ask_server(fd), attempt))

    def stat(self, attempt: Attempt, handle: Handle) -> os.stat_result:
        def ask(fd: int) -> os.stat_result:
            self._size(fd)
            return os.fstat(fd)

        return self._asking(attempt, handle, ask)

    def _asking[T](self, attempt: Attempt, handle: Handle, question: Callable[[int], T]) -> T:
        anchor = handle.anchor
        if anchor and not attempt.last_error and not self._backend.check_opens:
            with contextlib.suppress(FileNotFoundError):
                return question(anchor.fd)
        holds_nothing = anchor is None and handle.file is None
        try:
            return self._with_file(attempt, handle, question, is_checked=True)
        finally:
            if holds_nothing and not handle.is_lent:  # as descriptors may be scarce
                handle.file = None

    def _size(self, fd: int) -> int:
        """0 for a file that has been removed, which some FUSE daemons still read but no longer describe."""
        try:
            return self._backend.ask_server(fd).size
        except FileNotFoundError:
            return 0

    def _with_file[T](
        self, attempt: Attempt, handle: Handle, action: Callable[[int], T], is_checked: bool = False
    ) -> T:
        """After a fault the file is opened anew if it can be, and so it is where only that shows its version."""
        if handle.is_closed:
            raise Cancelled
        file = handle.file
        is_last_resort = False
        try:
            if file is None or attempt.last_error or (is_checked and self._backend.check_opens and not handle.is_lent):
                reopened = self._reopen(attempt, handle)
                is_last_resort = reopened is None
                file = reopened or file
            if file is None:
                raise faults.changed_since_opening(attempt.display)
            return action(descriptors.require(file.fd))
        except OSError as error:
            if is_last_resort and error.errno in _DEAD:
                raise faults.changed_since_opening(attempt.display) from None
            raise
        finally:
            file = reopened = None  # or an error's traceback would keep it open

    def _reopen(self, attempt: Attempt, handle: Handle) -> Held | None:
        """None if the file is no longer to be had."""
        anchor = handle.anchor
        if anchor:
            try:
                if file := self._open(attempt, handle, lambda: descriptors.acquire(_path_of(anchor.fd))):
                    return file
            except OSError as error:
                if error.errno not in _DEAD:
                    raise
        try:
            return self._open(attempt, handle, lambda: self._backend.open(attempt), is_other=anchor is not None)
        except FileNotFoundError, NotADirectoryError, PermissionError:
            if handle.file is None:
                raise
            return None

    def _open(
        self, attempt: Attempt, handle: Handle, acquire: Callable[[], int], is_other: bool = False
    ) -> Held | None:
        """With `is_other`, it is taken for another file unless it has the handle's version."""
        fd = acquire()
        try:
            found = self._backend.just_opened(fd, attempt)
        except BaseException:
            descriptors.release(fd)
            raise
        file = Held(fd)
        wanted = handle.version
        assert wanted
        if self._backend.version(found, attempt).tag == wanted.tag:
            handle.seen = found
        elif is_other or (self._backend.has_inodes and wanted.inode not in (0, found.inode)):
            return None
        handle.keep(file)
        return file

    def _require_unchanged(self, attempt: Attempt, handle: Handle, fd: int) -> Attributes:
        """A new link, mode or name moves the version, and leaves the bytes."""
        now = self._backend.ask_server(fd)
        seen = handle.seen
        assert handle.version
        if self._backend.version(now, attempt).tag != handle.version.tag:
            if seen is None or (now.inode, now.size, now.mtime_ns) != (seen.inode, seen.size, seen.mtime_ns):
                raise faults.changed_since_opening(attempt.display)
            is_explained = now.ctime_ns == seen.ctime_ns or (now.nlink, now.mode) != (seen.nlink, seen.mode)
            if not (is_explained or self._has_moved(attempt, now)):
                raise faults.changed_since_opening(attempt.display)
        handle.seen = now
        return now

    def _has_moved(self, attempt: Attempt, found: Attributes) -> bool:
        try:
            return attributes.of_file(attempt.path).inode != found.inode
        except FileNotFoundError, NotADirectoryError:
            return True


def _path_of(fd: int) -> str:
    return f"/proc/self/fd/{fd}"
