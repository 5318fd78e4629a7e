"""Opening a file: from a local disk, from what was read ahead, or through the reader."""

from collections.abc import Callable

from .._base.clock import Clock, Timer
from .._base.mounts import MountTable
from .blocks import InBlocks
from .content import Content, InMemory, InTempFile, OnLocalDisk
from .items import FileChangedError, FileItem, LargeFile, Result
from .mappings import Mappings
from .observers import Observation, Observers
from .read_ahead import ReadAhead
from .reader import Reader
from .routing import Target

_RESTARTS = 4


class Files:
    def __init__(self, reader: Reader, table: MountTable, clock: Clock, timer: Timer) -> None:
        self.read_ahead = ReadAhead(reader, clock, timer)
        self._reader = reader
        self._mappings = Mappings(table)
        self._observers = Observers()

    def observe(self, on_first_read: Callable[[Target], None] | None = None) -> Observation:
        return Observation(self._observers, on_first_read)

    def open(self, target: Target) -> Content:
        opened = self._open(target)
        return InMemory(target, opened) if isinstance(opened, bytes) else opened

    def open_again(self, target: Target) -> Content:
        """From the source, past every cache."""
        if target.route.source is None:
            return OnLocalDisk(target)
        self._reader.forget(target)
        opened = self._read_past_the_cache(target)
        return InMemory(target, opened) if isinstance(opened, bytes) else opened

    def read_all(self, target: Target) -> bytes:
        """A large file that changes between its blocks is started over, a few times."""
        restarts = 0
        while not isinstance(opened := self._open(target), bytes):
            try:
                return opened.read_all()
            except FileChangedError:
                if restarts == _RESTARTS:
                    raise
                restarts += 1
            finally:
                opened.close()
        return opened

    def _open(self, target: Target) -> bytes | Content:
        """Bytes as they are, since wrapping them would add several percent to a hit."""
        if self._observers.by_thread:
            self._observers.note(target)
        if target.route.source is None:
            try:
                return OnLocalDisk(target)
            except OSError:
                target = self._reader.router.locate_anew(target)  # a mount may have appeared here since
                if target.route.source is None:
                    raise
        result = self.read_ahead.take(target) if self.read_ahead.is_active else None
        if result is None:
            result = self._reader.get(FileItem(target))
        mount = target.route.mount
        if mount and mount.writable and self._mappings.is_writable(target.path, _inode_of(result)):
            return self._read_past_the_cache(target)
        return self._hand_over(target, result, False)

    def _read_past_the_cache(self, target: Target) -> bytes | Content:
        return self._hand_over(target, self._reader.get(FileItem(target, bypass_cache=True)), True)

    def _hand_over(self, target: Target, result: Result[bytes | LargeFile], bypass_cache: bool) -> bytes | Content:
        value = result.value
        if isinstance(value, bytes):
            self._reader.count(target, result)
            return value
        if value.copy:
            return InTempFile(target, value.copy, value.version.size)
        return InBlocks(self._reader, target, value.version, bypass_cache)


def _inode_of(result: Result[bytes | LargeFile]) -> int:
    return result.version.inode if result.version else 0
