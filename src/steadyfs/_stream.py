"""The raw file object that `open` returns for a file on a mount or at a URL."""

import errno
import io
import operator
import os
import sys
from typing import TYPE_CHECKING, NoReturn

from ._cache.temp_files import NoRoomError
from ._read import live, real_files
from ._read.content import Content
from ._runtime import Runtime, current_runtime
from ._source import faults
from ._source.backend import Span
from ._source.mount.open_files import OpenFiles

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_SEEK_DATA, _SEEK_HOLE = getattr(os, "SEEK_DATA", None), getattr(os, "SEEK_HOLE", None)


class Stream(io.RawIOBase):
    """One version of a file."""

    mode = "rb"
    closefd = True

    def __init__(self, content: Content) -> None:
        self.content = content
        self.name: object = content.target.display
        self._position = 0
        #: Once there is one, it has the position.
        self._descriptor: io.FileIO | None = None
        self._has_copy = False  # behind the descriptor

    def __repr__(self) -> str:
        return f"<steadyfs file {self.name!r}>"

    def readable(self) -> bool:
        self._require_open()
        return True

    def seekable(self) -> bool:
        return self.readable()

    def writable(self) -> bool:
        return not self.readable()

    def write(self, data: object) -> NoReturn:
        self._require_open()
        raise io.UnsupportedOperation("File not open for writing")

    def truncate(self, size: int | None = None) -> NoReturn:
        self.write(b"")

    def tell(self) -> int:
        self._require_open()
        return self._descriptor.tell() if self._descriptor else self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._require_open()
        offset = operator.index(offset)
        if whence == os.SEEK_CUR:
            offset += self.tell()
        elif whence != os.SEEK_SET:
            offset = self._offset_from_size(offset, whence)
        if offset < 0:
            raise faults.failure(errno.EINVAL)
        if offset > sys.maxsize:
            raise OverflowError("Python int too large to convert to C long")
        self._move_to(offset)
        return offset

    def readinto(self, buffer: WriteableBuffer) -> int:
        start = self.tell()
        with memoryview(buffer) as given, given.cast("B") as view:
            if view.readonly:
                raise TypeError("readinto() argument must be read-write bytes-like object")
            length = self._read_into(view, start)
        self._move_to(start + length)  # only now, so that a read that failed can be repeated
        return length

    def read(self, size: int | None = -1) -> bytes:
        return self.readall() if size is None else super().read(size) or b""

    def readall(self) -> bytes:
        start = self.tell()
        data = self._read_from(start)
        self._move_to(start + len(data))
        return data

    def fileno(self) -> int:
        """The descriptor of a local copy, for numpy, mmap and the like. From then on the two share a position."""
        self._require_open()
        if self._descriptor is None:
            self._set_descriptor(*self._open_descriptor(current_runtime()))
        assert self._descriptor
        return self._descriptor.fileno()

    def close(self) -> None:
        if self.closed:
            return
        try:
            if self._descriptor:
                self._descriptor.close()
        finally:
            self.content.close()
            super().close()

    def _read_into(self, buffer: memoryview, start: int) -> int:
        if self._descriptor and self._has_copy:
            return self._descriptor.readinto(buffer)
        return self._readable_content().read_into(buffer, start)

    def _read_from(self, start: int) -> bytes:
        if self._descriptor and self._has_copy:
            return self._descriptor.readall()
        return self._readable_content().read_at(Span(start, sys.maxsize))

    def _offset_from_size(self, offset: int, whence: int) -> int:
        size = self._readable_content().size
        if whence == os.SEEK_END:
            return size + offset
        if whence not in (_SEEK_DATA, _SEEK_HOLE):
            raise faults.failure(errno.EINVAL)
        if not 0 <= offset < size:
            raise faults.failure(errno.ENXIO)
        return offset if whence == _SEEK_DATA else size

    def _move_to(self, position: int) -> None:
        if self._descriptor:
            self._descriptor.seek(position)
        self._position = position

    def _set_descriptor(self, file: io.FileIO, is_copy: bool) -> None:
        """One that the program has already keeps its number."""
        file.seek(self.tell())
        if self._descriptor:
            with file:
                os.dup2(file.fileno(), self._descriptor.fileno(), os.get_inheritable(self._descriptor.fileno()))
        else:
            self._descriptor = file
        self._has_copy = is_copy

    def _open_descriptor(self, runtime: Runtime) -> tuple[io.FileIO, bool]:
        """And whether it is a copy's."""
        content = self._readable_content()
        if not runtime.files.is_secret(content.target):
            try:
                return runtime.real_files.descriptor(content, runtime.temp_files), True
            except NoRoomError as error:
                if content.target.route.mount is None:
                    raise OSError(error.errno, error.strerror, content.target.display) from None
                runtime.real_files.warn_of_no_room(content.target, error)
        elif content.in_memory is not None and real_files.can_make_memory_file():
            return real_files.memory_file(content.in_memory), True
        if live.ask(runtime.reader, content, OpenFiles.version).tag != content.version.tag:
            raise faults.changed_since_opening(content.target.display)
        return live.own_descriptor(runtime.reader, content), False

    def _readable_content(self) -> Content:
        if self.content.in_memory is None:
            self.content.use(current_runtime().reader)
        return self.content

    def _require_open(self) -> None:
        if self.closed:
            raise ValueError("I/O operation on closed file")


def as_raw_file(content: Content) -> Stream | io.FileIO:
    return content.local_file or Stream(content)


def buffer_size(content: Content) -> int:
    """A buffer is filled for each read after a seek, so a large one would fetch what a random reader never wants."""
    return 4096 if content.in_memory is None and content.local_file is None else io.DEFAULT_BUFFER_SIZE
