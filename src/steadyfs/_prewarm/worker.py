"""One process's share of a prewarm: it keeps a window of files under way, and counts how each one ends."""

import contextlib
import errno
import io
import math
import os
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._cache.entry import Copy, Entry
from .._read.items import BLOCK_SIZE, FileItem, Item, LargeFile, RangeItem, Result, blocks_of, copy_of
from .._read.metadata import InfoItem, Metadata
from .._read.routing import Target
from .._read.window import Window
from .._runtime import current_runtime
from .._source.attempt import Attempt, TooLarge
from .._source.backend import WHOLE_LIMIT
from .._source.faults import FileChangedError
from .._source.source import Source
from .._source.task import Task
from .pixels import PixelsItem
from .report import Report

_MOST_BYTES = 32 << 20
_MOST_FILES = 256
_REPORT_EVERY = 0.1
#: Seconds for which a cache disk that stalls is waited for. After that, files do not fit until it is back.
_DISK_PATIENCE = 10.0
_KNOWN_BUT_NOT_DECODED = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")


@dataclass(frozen=True)
class Options:
    jobs: int | None = None
    rate: float | None = None
    dry_run: bool = False
    check_images: bool = False
    keep_pixels: bool = False
    size: int | None = None  # of those


class Progress(NamedTuple):
    """What a worker has done since it last said."""

    report: Report
    folders: list[str]  # listed names that turned out to be folders
    wants_more: bool


#: Gives more paths if they are wanted: an empty list when there are none just now, None when there will be no more.
Exchange = Callable[[Progress], list[str] | None]


@dataclass(slots=True)
class _File:
    target: Target
    unfinished_items: int = 1
    was_cached: bool = True
    is_stored: bool = True
    is_sound_image: bool = False
    needs_pixels: bool = False
    error: Exception | None = None
    copy: Copy | None = None  # of a file that is fetched by blocks


@dataclass(slots=True, eq=False)
class _Part:
    """A file, or one block of it."""

    file: _File
    item: Item[Any]


class _ImageItem(FileItem):
    """It is decoded on the source's threads, many at a time."""

    is_heavy = True

    def __init__(self, file: _File) -> None:
        super().__init__(file.target)
        self._file = file

    def fetch(self, source: Source, attempt: Attempt) -> Result[bytes | LargeFile]:
        result = super().fetch(source, attempt)
        self._decode(result.value)
        return result

    def from_cache(self, entry: Entry, data: bytes) -> bytes | LargeFile:
        value = super().from_cache(entry, data)
        self._decode(value)
        return value

    def _decode(self, value: bytes | LargeFile) -> None:
        from PIL import Image

        with contextlib.suppress(Exception):  # `Worker._check_image` has the last word
            self._file.is_sound_image = isinstance(value, bytes) and Image.open(io.BytesIO(value)).load() is not None


class Worker:
    def __init__(self, options: Options, exchange: Exchange) -> None:
        self._options = options
        self._exchange = exchange
        self._runtime = current_runtime()
        self._now = self._runtime.clock.monotonic
        self._window: Window[_Part] = self._runtime.reader.window(options.jobs or _MOST_FILES, _MOST_BYTES)
        self._report = Report()
        self._folders: list[str] = []
        self._paths: deque[str] = deque()
        self._are_more_to_come = True
        self._blocks: deque[_Part] = deque()
        self._being_stored: deque[tuple[_File, Result[Any]]] = deque()
        #: The smallest size that found no room. What could not be kept is not transferred, unless it is to be decoded.
        self._size_limit = math.inf
        self._began = self._reported_at = self._now()
        self._disk_answered_at = self._began
        self._bytes_spent = 0
        self._typical_size = 0

    def run(self) -> None:
        with self._window:
            while self._are_more_to_come or self._paths or self._blocks or self._window or self._being_stored:
                wants_more = self._are_more_to_come and len(self._paths) < _MOST_FILES
                if wants_more or self._now() - self._reported_at > _REPORT_EVERY:
                    self._hand_over(wants_more)
                if not self._is_waiting_for_disk():
                    self._add_more()
                for part, started in self._window.as_completed():
                    self._count(part, _outcome(started.task))
                self._count_stored()
        self._runtime.cache.flush()
        self._hand_over(wants_more=False)

    def _hand_over(self, wants_more: bool) -> None:
        paths = self._exchange(Progress(self._report, self._folders, wants_more))
        self._report = Report()
        self._folders = []
        self._reported_at = self._now()
        self._paths += paths or ()
        if wants_more and paths is None:
            self._are_more_to_come = False

    def _is_waiting_for_disk(self) -> bool:
        cache = self._runtime.cache
        if not cache.is_stalled:
            self._disk_answered_at = self._now()
        return cache.is_stalled and self._now() - self._disk_answered_at < _DISK_PATIENCE

    def _add_more(self) -> None:
        is_futile = self._runtime.cache.is_stalled and not self._options.check_images
        parts = []
        for _ in range(self._room()):
            if self._blocks:
                parts.append(self._blocks.popleft())
            elif self._paths and (part := self._begin(self._paths.popleft())):
                parts.append(part)
        for part in parts:
            part.item.evict_now = True
            part.item.size_limit = 0 if is_futile else self._size_limit
        self._window.add((part, part.item) for part in parts)

    def _room(self) -> int:
        """For how many more items."""
        under_way = len(self._window)
        room = min(_MOST_FILES - under_way - len(self._being_stored), len(self._paths) + len(self._blocks))
        if not self._options.rate:
            return room
        allowed = self._options.rate * (self._now() - self._began) - self._bytes_spent
        affordable = int(allowed // self._typical_size) + 1 if self._typical_size else 1
        return min(room, affordable - under_way)

    def _begin(self, path: str) -> _Part | None:
        """None if there is nothing to fetch."""
        try:
            target = self._runtime.router.locate(path)
            if target.route.source and target.route.cached:
                file = _File(target)
                return _Part(file, self._first_item(file))
            if Metadata(self._runtime.reader).info(path)["type"] == "directory":
                self._folders.append(path)
            else:
                self._check_image(target)
                self._report.not_cacheable += 1
        except (OSError, ValueError, ImportError) as error:
            self._report.fail(path, error)
        return None

    def _first_item(self, file: _File) -> Item[Any]:
        if self._options.dry_run:
            return InfoItem(file.target)
        if self._options.size and _is_image(file.target):
            return PixelsItem(file.target, self._options.size)
        file.needs_pixels = self._options.keep_pixels and _is_image(file.target)
        return _ImageItem(file) if self._is_image_to_check(file.target) else FileItem(file.target)

    def _count(self, part: _Part, outcome: Result[Any] | Exception) -> None:
        file = part.file
        if isinstance(outcome, Result):
            if not self._options.dry_run:
                self._spend(outcome)
                self._being_stored.append((file, outcome))
                return
            self._count_dry_run(file, outcome.value)
        elif isinstance(outcome, TooLarge):
            file.is_stored = False
        elif isinstance(outcome, FileChangedError):
            self._runtime.reader.forget(file.target)
            file.error = ValueError("It changed meanwhile")
        else:
            file.error = outcome
        self._finish_item(file)

    def _spend(self, result: Result[Any]) -> None:
        size = 0 if result.is_hit or isinstance(result.value, LargeFile) else len(result.value)
        self._bytes_spent += size
        is_large = isinstance(result.value, LargeFile)
        self._typical_size = BLOCK_SIZE if is_large else size or self._typical_size or 1

    def _count_dry_run(self, file: _File, info: dict[str, Any]) -> None:
        self._typical_size = 1
        whole = FileItem(file.target)
        whole.whole_limit = math.inf
        if info["type"] == "directory":
            file.error = IsADirectoryError(errno.EISDIR, "")
            return
        hits = self._runtime.reader.hits
        size = info["size"] or 0
        file.was_cached = hits.is_there(whole)
        self._report.total_bytes += size
        if file.was_cached:
            self._report.cached_bytes += size
        else:
            self._report.cached_bytes += min(hits.size_of_part(whole), size)
            self._report.fetched_bytes += size

    def _count_stored(self) -> None:
        is_stalled = self._runtime.cache.is_stalled
        while self._being_stored:
            file, result = self._being_stored[0]
            is_stored = result.is_stored
            if is_stored is None and (not is_stalled or self._is_waiting_for_disk()):
                return
            self._being_stored.popleft()
            file.was_cached &= result.is_hit
            file.is_stored &= bool(is_stored)
            if isinstance(result.value, LargeFile):
                self._add_blocks(file, result.value)
            elif result.value and not is_stored and not is_stalled and not self._options.check_images:
                self._size_limit = min(self._size_limit, len(result.value))
            elif is_stored and not result.is_hit:
                self._report.fetched_bytes += len(result.value)
            self._finish_item(file)

    def _add_blocks(self, file: _File, large: LargeFile) -> None:
        if large.copy:
            large.copy.close()
        file.is_stored &= large.version.size <= self._runtime.cache.max_size
        is_complete = file.was_cached and large.version.size <= WHOLE_LIMIT
        if file.is_stored and not is_complete:
            file.copy = copy_of(file.target, large.version)
            for block in blocks_of(large.version.size):
                file.unfinished_items += 1
                self._blocks.append(_Part(file, RangeItem(file.target, large.version, block, only_to_store=True)))

    def _finish_item(self, file: _File) -> None:
        file.unfinished_items -= 1
        if file.unfinished_items:
            return
        if file.needs_pixels and file.is_stored and file.error is None:
            file.needs_pixels, file.unfinished_items = False, 1
            self._blocks.append(_Part(file, PixelsItem(file.target, None)))
            return
        if file.copy and file.is_stored and file.error is None:  # so that the job's first mapping need not verify it
            file.is_stored = self._runtime.cache.sharing.seal(file.copy)
        if file.error is None and self._options.check_images and not file.is_sound_image:
            try:
                self._check_image(file.target)
            except Exception as error:  # one bad file stops nothing
                file.error = error
        if isinstance(file.error, IsADirectoryError):
            self._folders.append(file.target.path)
        elif file.error is not None:
            self._report.fail(file.target.display, file.error)
        elif not file.is_stored:
            self._report.did_not_fit += 1
        elif file.was_cached:
            self._report.already_cached += 1
        else:
            self._report.fetched += 1

    def _check_image(self, target: Target) -> None:
        if self._is_image_to_check(target):
            from .._scaled import load_image

            load_image(target.path, None)

    def _is_image_to_check(self, target: Target) -> bool:
        return self._options.check_images and not self._options.dry_run and _is_image(target)


def _is_image(target: Target) -> bool:
    from PIL import Image

    kind = Image.registered_extensions().get(os.path.splitext(target.display)[1].lower())
    return kind in Image.OPEN and kind not in _KNOWN_BUT_NOT_DECODED


def _outcome(task: Task[Result[Any]]) -> Result[Any] | Exception:
    try:
        return task.result()
    except Exception as error:  # one bad file stops nothing
        return error.with_traceback(None)
