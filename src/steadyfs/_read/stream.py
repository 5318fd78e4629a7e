"""The file object that `open` returns, and whole-file reads."""

import errno
import io
import os
import sys
from collections.abc import Iterable, Sequence
from typing import IO, TYPE_CHECKING

from .._base.system import WRITE_SIZE
from .._source import faults
from . import process, tree
from .blocks import MOST_AHEAD, Blocks, FileChangedError
from .reader import BLOCK_SIZE
from .routes import Target

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_RESTARTS = 5


def fetch(owner: process.Process, target: Target, again: bool = False) -> bytes | Blocks | io.FileIO:
    """A file's bytes, the blocks of a large one, or an open local one. `again` goes past every cache."""
    source = target.route.source
    if owner.reader.observers and not again:
        owner.reader.note(target)
    if source is None:
        try:
            return io.FileIO(target.shown)
        except OSError:
            owner.router.forget(target)  # a mount may have appeared here since the folder was routed
            target = owner.router.locate(target.shown)
            if (source := target.route.source) is None:
                raise
    content = owner.reader.read_again(target, source) if again else owner.reader.read(target, source)
    return content if isinstance(content, bytes) else Blocks(target, content)


def read_all(owner: process.Process, target: Target) -> bytes:
    for restarts_left in reversed(range(_RESTARTS)):
        content = fetch(owner, target)
        if isinstance(content, bytes):
            return content
        try:
            return content.readall() if isinstance(content, io.FileIO) else read_range(content, 0, content.size)
        except FileChangedError:
            if not restarts_left:
                raise
        finally:
            content.close()
    raise AssertionError("unreachable")


def read_range(blocks: Blocks, start: int, end: int, then: Sequence[int] = ()) -> bytes:
    """`then` are the blocks that the caller reads afterwards."""
    whole = io.BytesIO()  # hands its buffer over without the copy that joining the blocks would make
    numbers = blocks.covering(start, end)
    for at, number in enumerate(numbers, 1):
        block, first = blocks.get(number, [*numbers[at : at + MOST_AHEAD], *then]), number * BLOCK_SIZE
        whole.write(memoryview(block)[max(start - first, 0) : end - first])
    return whole.getvalue()


class Stream(io.RawIOBase):
    """One version of a file. It holds no descriptor of the source, and none at all until `fileno` is called."""

    mode = "rb"

    def __init__(self, target: Target, content: bytes | Blocks) -> None:
        self.target = target
        self.name: object = target.shown
        self.content = content
        self.size = len(content) if isinstance(content, bytes) else content.size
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
        at, end = self._position, min(self._position + len(view), self.size)
        while at < end:
            if isinstance(self.content, bytes):
                part = memoryview(self.content)[at:end]
            else:
                number, offset = divmod(at, BLOCK_SIZE)
                block = self.content.get(number, self.content.covering(at, end)[1:])
                part = memoryview(block)[offset : offset + end - at]
            view[at - self._position :][: len(part)] = part
            at += len(part)
        done, self._position = at - self._position, at  # only now, so that a read that failed can be repeated
        return done

    def readall(self) -> bytes:
        start = self.tell()
        data = self.content[start:] if isinstance(self.content, bytes) else read_range(self.content, start, self.size)
        self.seek(start + len(data))
        return data

    def fileno(self) -> int:
        """The descriptor of a private copy, for numpy, mmap and the like. From then on the two share a position."""
        self._require_open()
        if self._copy is None:
            identity = self.content.identity if isinstance(self.content, Blocks) else None
            if is_secret(self.target):
                self._copy = self._off_the_disk()
            else:
                self._copy = process.current().loans.reusable(identity, self.copy_to)
            self._copy.seek(self._position)
        return self._copy.fileno()

    def _off_the_disk(self) -> IO[bytes]:
        """A copy in memory or, where that may not hold it, the file itself."""
        if sys.platform == "linux" and isinstance(self.content, bytes) and hasattr(os, "memfd_create"):
            with open(os.memfd_create("steadyfs"), "wb") as copy:
                self.copy_to(copy)
                return io.FileIO(f"/proc/self/fd/{copy.fileno()}")
        file = io.FileIO(self.target.path)
        found = os.fstat(file.fileno())
        if found.st_size != self.size or (isinstance(self.content, Blocks) and found.st_ino != self.content.inode):
            file.close()
            raise FileChangedError(errno.ESTALE, "The file changed since it was opened", self.target.shown)
        return file

    def copy_to(self, file: IO[bytes]) -> None:
        """The whole file, whatever the position."""
        blocks: Iterable[bytes] = [self.content] if isinstance(self.content, bytes) else self.content
        for block in blocks:
            for at in range(0, len(block), WRITE_SIZE):
                file.write(memoryview(block)[at : at + WRITE_SIZE])

    def close(self) -> None:
        if self._copy:
            self._copy.close()
        if isinstance(self.content, Blocks):
            self.content.close()
        self.content = b""
        super().close()

    def _require_open(self) -> None:
        if self.closed:
            raise ValueError("I/O operation on closed file")


def is_secret(target: Target) -> bool:
    """Whether a mount decrypts the file, which must then reach no disk. A symlink may lead into such a mount."""
    mount = target.route.mount
    if mount is None or target.route.policy.use_cache:
        return False
    decrypting = {device for device, other in process.current().table.by_device().items() if other.decrypts}
    if mount.decrypts or not decrypting:
        return mount.decrypts
    found = tree.or_missing(tree.ask_info(target))
    return found is None or found["stat"].st_dev in decrypting


def open_raw(target: Target) -> Stream | io.FileIO:
    content = fetch(process.current(), target)
    return content if isinstance(content, io.FileIO) else Stream(target, content)
