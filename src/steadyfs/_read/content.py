"""One version of a file's bytes, wherever they are. Adapters read through this, and need not know which kind it is."""

import io
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import IO

from xxhash import xxh3_128_intdigest

from .._base.system import pread
from .._cache.entry import Copy
from .._source.backend import Span, Version
from .._source.handle import Handle
from .._source.writes import Watch
from . import items
from .allowance import Allowance
from .reader import Reader
from .routing import Target


class Content(ABC):
    target: Target
    size: int
    version: Version
    handle: Handle | None = None
    #: For this machine's writes to the file since it was checked.
    watch: Watch | None = None
    #: It was read past the cache, whose copy its version cannot vouch for.
    is_bypassed = False

    @property
    def read_so_far(self) -> int:
        """How much from its start on has been read, as far as that is known."""
        return self.size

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
        return map(self.read_at, items.blocks_of(self.size))

    def fill(self) -> Iterator[int]:
        """Fetch what its shared copy lacks. It gives the offset that it has reached, now and then."""
        return iter(())

    @property
    def in_memory(self) -> bytes | None:
        """All of it, if that costs nothing."""
        return None

    @property
    def local_file(self) -> io.FileIO | None:
        """The open file itself, if it is on a local disk."""
        return None

    @property
    def copy(self) -> Copy | None:
        """Its shared copy, which need not exist yet. None if the cache may not keep one."""
        return None if self.is_bypassed else items.copy_of(self.target, self.version)

    @property
    def identity(self) -> object:
        """The same for the same bytes. None if the source cannot vouch for that."""
        if self.in_memory is not None:
            return xxh3_128_intdigest(self.in_memory)
        is_vouched_for = self.version.tag and self.version.trusted and not self.is_bypassed
        return (self.target.cache_name, self.version.tag) if is_vouched_for else None

    def own_handle(self) -> Handle:
        """For a file on a mount."""
        self.handle = self.handle or Handle()
        self.handle.version = self.version
        return self.handle

    def use(self, reader: Reader) -> None:
        """Go on with this reader. An open file can outlast the one that opened it, as it does in a fork."""
        if self.target.route.source not in reader.router.sources.all():
            self.target = reader.router.relocate(self.target)

    def close(self) -> None:
        """A finaliser may call it."""
        if self.handle:
            source = self.target.route.source
            self.handle.close(wait=source is not None and not source.health.is_down)


class InMemory(Content):
    _allowance: Allowance | None = None

    def __init__(self, target: Target, data: bytes, version: Version) -> None:
        self.target = target
        self.version = version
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

    def draw_on(self, allowance: Allowance) -> bool:
        """For a file that stays open. False if there is no room."""
        if not allowance.has_room_for_whole(self.size):
            return False
        self._allowance = allowance
        allowance.note(self, self.size)
        return True

    def give_back(self) -> bool:
        return False

    def close(self) -> None:
        self._data = b""
        if self._allowance:
            self._allowance.note(self, 0)
        super().close()


class InTempFile(Content):
    """A large file whose source cannot be read by range, or one for which there is no memory."""

    def __init__(self, target: Target, file: IO[bytes], version: Version) -> None:
        self.target = target
        self.version = version
        self.size = version.size
        self._file = file

    @property
    def copy(self) -> None:
        return None

    def read_at(self, span: Span) -> bytes:
        start, end = span.within(self.size)
        steps = range(start, end, items.BLOCK_SIZE)  # one call reads 2 GB at most
        whole = io.BytesIO()
        whole.writelines(pread(self._file.fileno(), min(items.BLOCK_SIZE, end - at), at) for at in steps)
        return whole.getvalue()

    def close(self) -> None:
        self._file.close()
        super().close()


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
