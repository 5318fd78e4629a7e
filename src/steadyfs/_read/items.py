"""Items are what the reader gets. A new kind says here how it is fetched, and what the cache keeps of it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, NamedTuple

from .._cache import names
from .._cache.entry import COPY, SMALL, Copy, Entry, Part
from .._cache.writer import Add
from .._source.attempt import Attempt
from .._source.backend import WHOLE_LIMIT, Span, Version
from .._source.faults import changed_since_opening
from .._source.handle import Handle
from .._source.source import Source
from .._source.writes import Watch
from .routing import Target

#: The most of a large file that one task fetches.
BLOCK_SIZE = 4 << 20


class LargeFile(NamedTuple):
    """Not at hand: read by ranges of this version or, if its source cannot do that, from a temporary file."""

    version: Version
    copy: IO[bytes] | None = None


@dataclass(slots=True)
class Result[T]:
    value: T
    version: Version | None = None  # None if the source was not asked for it
    is_hit: bool = False
    #: Its place in the writer's queue, or else whether the cache has it.
    write: Add | bool = False
    #: Of the entry that it came from.
    tag: int = 0
    #: What the cache may keep of it.
    keep: bytes | Part | None = None
    watch: Watch | None = None
    #: Of a large file that was opened ahead.
    handle: Handle | None = None

    @property
    def is_stored(self) -> bool | None:
        """None while it is queued."""
        return self.write if isinstance(self.write, bool) else self.write.is_stored


class Item[T](ABC):
    target: Target
    #: In the cache. None for an item that is never kept there.
    key: int | None = None
    name = b""
    #: Of the open file that it belongs to.
    handle: Handle | None = None
    #: A larger file is left to be read by range.
    whole_limit: float = WHOLE_LIMIT
    #: No cache on the way may answer, as the last bytes did not decode, or the file is mapped for writing.
    bypass_cache = False
    #: Make room for it in a full cache, without waiting for a second miss.
    evict_now = False
    #: Fail with TooLarge in place of transferring this many bytes or more.
    size_limit = math.inf
    #: Give its attempt a watch for this machine's writes.
    is_watched = False
    #: It takes much work that needs no GIL, such as decoding, so it may run on any core.
    is_heavy = False
    #: If not, its entry serves only in an outage.
    is_checkable = True

    @abstractmethod
    def fetch(self, source: Source, attempt: Attempt) -> Result[T]:
        """On one of the source's threads."""

    def from_cache(self, entry: Entry, data: bytes) -> T:
        """For an item with a key."""
        raise NotImplementedError

    def beginning_in(self, data: bytes) -> bytes:
        """What its entry holds of the file's first bytes."""
        return data

    def last_write(self) -> float:
        """An entry that was checked before this time is outdated."""
        return 0

    def from_local_disk(self, attempt: Attempt) -> T:
        """For an item that may have no source. It runs on the caller's thread."""
        raise NotImplementedError


class FileItem(Item[bytes | LargeFile]):
    def __init__(self, target: Target, bypass_cache: bool = False) -> None:
        self.aim_at(target)
        self.bypass_cache = bypass_cache

    def aim_at(self, target: Target) -> None:
        self.target = target
        self.name = target.cache_name
        self.key = names.key_of(self.name) if target.route.cached else None

    def fetch(self, source: Source, attempt: Attempt) -> Result[bytes | LargeFile]:
        fetched = source.fetch(attempt)
        version, data = fetched.version, fetched.data
        value = data if isinstance(data, bytes) else LargeFile(version, data)
        if fetched.is_secret or not (data is None or isinstance(data, bytes)):
            return Result(value, version)
        copy = copy_of(self.target, version) if data is None or len(data) > SMALL else None
        if copy is None:
            return Result(value, version, keep=data)
        return Result(value, version, keep=None if self.bypass_cache else Part(copy, 0, data or b""))

    def from_cache(self, entry: Entry, data: bytes) -> bytes | LargeFile:
        if entry.kind == COPY:
            return LargeFile(Version(entry.tag, int.from_bytes(data, "little")))
        return data


class RangeItem(Item[bytes]):
    """Whole ranges of one version of a large file. Those in its shared copy need no check."""

    def __init__(
        self,
        target: Target,
        version: Version,
        span: Span,
        handle: Handle | None = None,
        bypass_cache: bool = False,
        only_to_store: bool = False,
    ) -> None:
        """With `only_to_store`, a hit has no bytes."""
        self.target = target
        self.span = span
        self.copy = None if bypass_cache else copy_of(target, version)
        self.key = self.copy.key_of_span(*span) if self.copy else None
        self.bypass_cache = bypass_cache
        self.only_to_store = self.evict_now = only_to_store
        self.handle = handle
        self._version = version
        if handle is None and target.route.mount:
            self.handle = Handle()
            self.handle.version = version

    def fetch(self, source: Source, attempt: Attempt) -> Result[bytes]:
        try:
            fetched = source.fetch(attempt, self.span)
        except FileNotFoundError, NotADirectoryError:
            raise changed_since_opening(self.target.display) from None
        if fetched.version.tag != self._version.tag:
            raise changed_since_opening(self.target.display)
        assert isinstance(fetched.data, bytes)
        part = Part(self.copy, self.span.start, fetched.data) if self.copy and not fetched.is_secret else None
        return Result(fetched.data, fetched.version, keep=part)


def copy_of(target: Target, version: Version) -> Copy | None:
    """None if the cache may not keep one."""
    is_kept = target.route.cached and version.trusted and version.tag
    return Copy(target.cache_name, version.tag, version.size) if is_kept else None


def blocks_of(size: int) -> Iterator[Span]:
    return (Span(start, min(start + BLOCK_SIZE, size)) for start in range(0, size, BLOCK_SIZE))
