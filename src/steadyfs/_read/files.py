"""Opening a file: from a local disk, from what was read ahead, or through the reader."""

import contextlib
import enum
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from .._base import inherited
from .._base.clock import Clock, Timer
from .._base.job import Job
from .._base.mounts import MountTable
from .._base.system import descriptor_limit
from .._cache.entry import SMALL, Copy
from .._cache.temp_files import Need, TempFiles
from .._source.backend import WHOLE_LIMIT, Version
from .._source.faults import FileChangedError
from .._source.handle import Handle
from .._source.mount.open_files import OpenFiles
from .content import Content, InMemory, InTempFile, OnLocalDisk
from .items import FileItem, LargeFile, Result
from .live import OpenFileItem
from .mappings import Mappings
from .metadata import Metadata
from .observers import Observation, Observers
from .pixels import Original, Pixels, ScaledItem
from .questions import Questions
from .ranges import InRanges
from .read_ahead import ReadAhead
from .reader import Reader
from .routing import Target
from .scans import Scans
from .written import Written

RESTARTS = 4
_NO_STEP = contextlib.nullcontext()


class Use(enum.Enum):
    WHOLE = enum.auto()  # all of it is read at once
    STREAM = enum.auto()  # it stays open
    PARTS = enum.auto()  # and much of it may never be read
    FOLLOWED = enum.auto()  # and its changes are to be noticed


_WHOLE, _STREAM, _, _FOLLOWED = Use


class _Opened(NamedTuple):
    target: Target
    size: int
    data: bytes | None
    copy: Copy | None


class Files:
    def __init__(
        self, reader: Reader, temp_files: TempFiles, table: MountTable, job: Job, clock: Clock, timer: Timer
    ) -> None:
        self.written = written = Written(reader, job, timer)
        self.read_ahead = ReadAhead(reader, written, clock, timer)
        self.pixels = Pixels(reader, job)
        self._last_opened = threading.local()  # only where pixels are kept
        self._reader = reader
        self._temp_files = temp_files
        self._table = table
        self._mappings = Mappings(table)
        self._observers = Observers()
        self._scans = Scans(reader.router, self.read_ahead, clock, timer)
        self.questions = Questions(reader, self.read_ahead, self._scans, self._observers, written)

    def observe(self, on_first_read: Callable[[Target], None] | None = None) -> Observation:
        return Observation(self._observers, on_first_read)

    def open(self, target: Target, use: Use = _WHOLE) -> Content:
        if not (inherited.state.roots and target.route.source and target.route.mount):
            return self._open(target, use)
        with (step := self._scans.step(target, may_search=not self._observers.by_thread)):
            content = self._open(target, use)
        step.note_opened(content)
        if target.route.policy.keep_pixels:
            self._last_opened.file = _Opened(content.target, content.size, content.in_memory, content.copy)
        return content

    def last_opened_with(self, data: bytes) -> Target | None:
        """The file that this thread opened last under `install`, if it holds these bytes and its pixels are kept."""
        file: _Opened | None = getattr(self._last_opened, "file", None)
        if file is None or file.size != len(data) or not file.target.route.keeps_pixels:
            return None
        held = (
            self._reader.cache.sharing.read(file.copy, 0, file.size) if file.data is None and file.copy else file.data
        )
        return file.target if held == data else None

    def scaled(self, target: Target) -> Result[memoryview | Original]:
        """For a target whose question is that of a scaled image."""
        if self._observers.by_thread:
            self._observers.note(target)
        result = self.read_ahead.take(target) if self.read_ahead.is_active else None
        result = result or self._reader.get(ScaledItem(target, self._reader))
        if self._is_mapped_for_writing(target, result):
            return Result(Original(None, 0))
        if not isinstance(result.value, Original):
            self.pixels.count_hit(target)
            self._reader.count(target, len(result.value), is_hit=True)
        elif result.value.data is not None:
            self._reader.count(target, len(result.value.data), is_hit=False)
        return result

    def _open(self, target: Target, use: Use) -> Content:
        item = FileItem(target)
        if use is not _WHOLE:
            self._prepare(item, use)
        found = self._get(item)
        if isinstance(found, Content):
            return found
        content = self._content(item, found)
        if use is _WHOLE:
            return content
        if use is _FOLLOWED:
            content.watch = found.watch
        return self._keep_open(content)

    def open_again(self, target: Target) -> Content:
        """From the source, past every cache."""
        if target.route.source is None:
            return OnLocalDisk(target)
        self._reader.forget(target)
        item = FileItem(target, bypass_cache=True)
        return self._content(item, self._reader.get(item))

    def read_all(self, target: Target) -> bytes:
        """A large file that changes between its blocks is started over, a few times."""
        restarts = 0
        while True:
            item = FileItem(target)
            with self._scans.step(target) if inherited.state.roots else _NO_STEP:
                found = self._get(item)
            if isinstance(found, Result) and isinstance(found.value, bytes):  # wrapping them would slow a hit down
                self._reader.count(target, len(found.value), found.is_hit)
                return found.value
            with contextlib.closing(found if isinstance(found, Content) else self._content(item, found)) as content:
                try:
                    return content.read_all()
                except FileChangedError:
                    if restarts == RESTARTS:
                        raise
                    restarts += 1

    def is_secret(self, target: Target) -> bool:
        """Whether a mount decrypts the file, which must then reach no disk. A symlink may lead into such a mount."""
        mount = target.route.mount
        if mount is None or target.route.policy.use_cache:
            return False
        decrypting = {device for device, other in self._table.by_device().items() if other.decrypts}
        if mount.decrypts or not decrypting:
            return mount.decrypts
        found = Metadata(self._reader).info_if_there(target.path)
        return found is None or found["stat"].st_dev in decrypting

    def _prepare(self, item: FileItem, use: Use) -> None:
        if use is not _STREAM or not self._reader.allowance.has_room_for_whole(WHOLE_LIMIT):
            item.whole_limit = SMALL
        if item.target.route.mount:
            item.handle = Handle(wants_anchor=use is _FOLLOWED)
            if use is _FOLLOWED:
                item.is_watched = True
                self._reader.writes.keep_watching()

    def _get(self, item: FileItem) -> Result[bytes | LargeFile] | Content:
        """It may change the item."""
        target = item.target
        if self._observers.by_thread:
            self._observers.note(target)
        if target.route.source is None:
            try:
                return OnLocalDisk(target)
            except OSError:
                target = self._reader.router.locate_anew(target)  # a mount may have appeared here since
                if target.route.source is None:
                    raise
                item.aim_at(target)
        result = self._from_read_ahead(target) or self._reader.get(item)
        if self._is_mapped_for_writing(target, result):
            item.bypass_cache = True
            return self._reader.get(item)
        return result

    def _is_mapped_for_writing(self, target: Target, result: Result[Any]) -> bool:
        mount = target.route.mount
        inode = result.version.inode if result.version else 0
        return bool(mount and mount.writable and self._mappings.is_writable(target.path, inode))

    def _from_read_ahead(self, target: Target) -> Result[bytes | LargeFile] | None:
        read_ahead = self.read_ahead
        result = read_ahead.take(target) if read_ahead.is_active else None
        if not (inherited.state.roots and target.route.mount):
            return result
        if result is None and (result := read_ahead.repeats.take(target.cache_name)) and target.route.source:
            target.route.source.counters.read_ahead += 1
        elif result and result.handle is None:
            read_ahead.repeats.allow(target.cache_name, result)
        return result

    def _content(self, item: FileItem, result: Result[bytes | LargeFile]) -> Content:
        value = result.value
        # A check may learn the tag and not the size.
        version = result.version if result.version and result.version.size >= 0 else None
        if not isinstance(value, bytes):
            if value.copy:
                return InTempFile(item.target, value.copy, value.version)
            handle = result.handle or item.handle
            return InRanges(self._reader, item.target, version or value.version, handle, item.bypass_cache)
        self._reader.count(item.target, len(value), result.is_hit)
        content = InMemory(item.target, value, version or Version(result.tag, len(value)))
        content.handle = item.handle
        content.is_bypassed = item.bypass_cache
        return content

    def _keep_open(self, content: Content) -> Content:
        if isinstance(content, InRanges):
            self._hold(content)
        elif isinstance(content, InMemory) and not content.draw_on(self._reader.allowance):
            content = self._out_of_memory(content)
        handle = content.handle
        if handle and handle.anchor and handle.anchor.number > descriptor_limit() // 4:
            handle.anchor = None  # the program counts on one descriptor for each file, and may yet ask for that
        return content

    def _hold(self, content: InRanges) -> None:
        """So that it can be read on after it has been removed: its shared copy, or else the file on the mount."""
        if content.handle and not content.handle.file and not content.hold_copy():
            with contextlib.suppress(FileChangedError):
                self._reader.task(OpenFileItem(content, OpenFiles.hold)).result(in_outage=lambda: Result(None))

    def _out_of_memory(self, content: InMemory) -> Content:
        """Other open files have the allowance."""
        if self.is_secret(content.target):
            return content
        with contextlib.suppress(OSError):
            copy = self._temp_files.unnamed(content.chunks, Need(content.size))
            spilled = InTempFile(content.target, copy, content.version)
            spilled.handle, spilled.watch, spilled.is_bypassed = content.handle, content.watch, content.is_bypassed
            return spilled
        return content
