"""One version of a file's bytes, wherever they are. Adapters read through this, and need not know which kind it is."""

import io
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import IO

from .._base.system import pread
from .._source.backend import Span
from . import items
from .reader import Reader
from .routing import Target


class Content(ABC):
    __slots__ = ()

    target: Target
    size: int

    @abstractmethod
    def read_at(self, span: Span) -> bytes:
        """As far as the file reaches."""

    def read_all(self) -> bytes:
        return self.read_at(Span(0, self.size))

    def read_into(self, buffer: memoryview, offset: int) -> int:
        data = self.read_at(Span(offset, offset + len(buffer)))
        buffer[: len(data)] = data
        return len(data)

    def read_spans(self, spans: list[Span]) -> list[bytes]:
        return [self.read_at(span) for span in spans]

    def chunks(self) -> Iterator[bytes]:
        for start in range(0, self.size, items.BLOCK_SIZE):
            yield self.read_at(Span(start, start + items.BLOCK_SIZE))

    @property
    def in_memory(self) -> bytes | None:
        """All of it, if that costs nothing."""
        return None

    @property
    def local_file(self) -> io.FileIO | None:
        """The open file itself, if it is on a local disk."""
        return None

    @property
    def identity(self) -> object:
        """The same for the same bytes of a large file. None if the source cannot vouch for that."""
        return None

    @property
    def inode(self) -> int:
        """Of a large file; 0 if it is not known."""
        return 0

    def use(self, reader: Reader) -> None:  # noqa: B027
        """Go on with this reader. An open file can outlast the one that opened it, as it does in a fork."""

    def close(self) -> None:  # noqa: B027
        """A finaliser may call it."""


class InMemory(Content):
    __slots__ = ("_data", "size", "target")

    def __init__(self, target: Target, data: bytes) -> None:
        self.target = target
        self.size = len(data)
        self._data = data

    def read_at(self, span: Span) -> bytes:
        return self._data[span.start : span.end]

    def read_all(self) -> bytes:
        return self._data

    def read_into(self, buffer: memoryview, offset: int) -> int:
        part = memoryview(self._data)[offset : offset + len(buffer)]
        buffer[: len(part)] = part
        return len(part)

    @property
    def in_memory(self) -> bytes:
        return self._data

    def close(self) -> None:
        self._data = b""


class InTempFile(Content):
    """A large file whose source cannot be read by range."""

    def __init__(self, target: Target, copy: IO[bytes], size: int) -> None:
        self.target = target
        self.size = size
        self._copy = copy

    def read_at(self, span: Span) -> bytes:
        start, end = span.within(self.size)
        steps = range(start, end, items.BLOCK_SIZE)  # one call reads 2 GB at most
        whole = io.BytesIO()
        whole.writelines(pread(self._copy.fileno(), min(items.BLOCK_SIZE, end - at), at) for at in steps)
        return whole.getvalue()

    def close(self) -> None:
        self._copy.close()


class OnLocalDisk(Content):
    """It may also be a pipe, or a file of the kernel's, whose size says nothing."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._file = io.FileIO(target.display)

    @property
    def size(self) -> int:  # type: ignore[override]
        return os.fstat(self._file.fileno()).st_size

    def read_at(self, span: Span) -> bytes:
        file = io.BufferedReader(self._file)
        try:
            file.seek(span.start)
            return file.read(max(span.end - span.start, 0))
        finally:
            file.detach()

    def read_all(self) -> bytes:
        return self._file.readall()

    @property
    def local_file(self) -> io.FileIO:
        return self._file

    def close(self) -> None:
        self._file.close()
