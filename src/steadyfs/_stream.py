"""The raw file object that `open` returns for a file on a mount or at a URL."""

import errno
import io
import os
import sys
from typing import IO, TYPE_CHECKING

from ._read.content import Content
from ._read.items import FileChangedError
from ._read.metadata import Metadata
from ._read.routing import Target
from ._runtime import Runtime, current_runtime
from ._source import faults
from ._source.backend import Span

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


class Stream(io.RawIOBase):
    """One version of a file. It holds no descriptor of the source, and none at all until `fileno` is called."""

    mode = "rb"

    def __init__(self, content: Content) -> None:
        self.content = content
        self.name: object = content.target.display
        self.size = content.size
        self._position = 0
        self._copy: IO[bytes] | None = None

    def __repr__(self) -> str:
        return f"<steadyfs file {self.name!r}>"

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.seek(0, os.SEEK_CUR)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._require_open()
        if self._copy:
            return self._copy.seek(offset, whence)
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            raise faults.failure(errno.EINVAL)
        self._position = position
        return position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        self._require_open()
        view = memoryview(buffer).cast("B")
        if self._copy:
            data = self._copy.read(len(view))
            view[: len(data)] = data
            return len(data)
        length = self._readable_content().read_into(view, self._position)
        self._position += length  # only now, so that a read that failed can be repeated
        return length

    def readall(self) -> bytes:
        start = self.tell()
        data = self._readable_content().read_at(Span(start, self.size))
        self.seek(start + len(data))
        return data

    def fileno(self) -> int:
        """The descriptor of a private copy, for numpy, mmap and the like. From then on the two share a position."""
        self._require_open()
        if self._copy is None:
            runtime = current_runtime()
            content = self._readable_content()
            if is_secret(runtime, content.target):
                self._copy = _off_the_disk(runtime, content)
            else:
                self._copy = runtime.temp_files.reusable(content.identity, content.chunks)
            self._copy.seek(self._position)
        return self._copy.fileno()

    def close(self) -> None:
        if self._copy:
            self._copy.close()
        self.content.close()
        super().close()

    def _readable_content(self) -> Content:
        if self.content.in_memory is None:
            self.content.use(current_runtime().reader)
        return self.content

    def _require_open(self) -> None:
        if self.closed:
            raise ValueError("I/O operation on closed file")


def as_raw_file(content: Content) -> Stream | io.FileIO:
    return content.local_file or Stream(content)


def is_secret(runtime: Runtime, target: Target) -> bool:
    """Whether a mount decrypts the file, which must then reach no disk. A symlink may lead into such a mount."""
    mount = target.route.mount
    if mount is None or target.route.policy.use_cache:
        return False
    decrypting = {device for device, other in runtime.table.by_device().items() if other.decrypts}
    if mount.decrypts or not decrypting:
        return mount.decrypts
    found = Metadata(runtime.reader).info_if_there(target.path)
    return found is None or found["stat"].st_dev in decrypting


def _off_the_disk(runtime: Runtime, content: Content) -> IO[bytes]:
    """A copy in memory or, where that may not hold it, the file itself."""
    if sys.platform == "linux" and content.in_memory is not None:
        if not hasattr(os, "memfd_create"):  # in Pythons that were built against an old C library
            return runtime.temp_files_in_memory().reusable(None, content.chunks)
        with open(os.memfd_create("steadyfs"), "wb") as copy:
            copy.write(content.in_memory)
            return io.FileIO(f"/proc/self/fd/{copy.fileno()}")
    file = io.FileIO(content.target.path)
    found = os.fstat(file.fileno())
    if found.st_size != content.size or content.inode not in (0, found.st_ino):
        file.close()
        raise FileChangedError(errno.ESTALE, "The file changed since it was opened", content.target.display)
    return file
