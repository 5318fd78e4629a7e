"""Items are what the reader gets. A new kind says here how it is fetched, and what the cache keeps of it."""

import errno
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import IO, Generic, NamedTuple, TypeVar

from .._cache import names
from .._cache.entry import BLOCK, HEAD, WHOLE, Entry
from .._cache.writer import Add
from .._source.attempt import Attempt
from .._source.backend import Span, Version
from .._source.source import Source
from .routing import Target

T = TypeVar("T")

BLOCK_SIZE = 4 << 20


class FileChangedError(OSError):
    """Raised with ESTALE, as NFS does for a file that is replaced while it is open."""


class LargeFile(NamedTuple):
    """Too large to hold in memory: read by blocks of this version or, if its source cannot do that, from a copy."""

    version: Version
    copy: IO[bytes] | None = None


@dataclass(slots=True)
class Result(Generic[T]):
    value: T
    version: Version | None = None  # None if the source was not asked for it
    is_hit: bool = False
    #: Its place in the writer's queue, or else whether the cache has it.
    write: Add | bool = False
    #: What the cache may keep of it.
    data: bytes | None = None
    kind: int = WHOLE

    @property
    def is_stored(self) -> bool | None:
        """None while it is queued."""
        return self.write if isinstance(self.write, bool) else self.write.is_stored


class Item(ABC, Generic[T]):
    target: Target
    #: In the cache. None for an item that is never kept there.
    key: int | None = None
    name = b""
    #: The version that it is part of. An entry of that version then needs no check, and no other will do.
    version: Version | None = None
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

    @abstractmethod
    def fetch(self, source: Source, attempt: Attempt) -> Result[T]:
        """On one of the source's threads."""

    def from_cache(self, entry: Entry, data: bytes) -> T:
        """For an item with a key."""
        raise NotImplementedError

    def from_local_disk(self, attempt: Attempt) -> T:
        """For an item that may have no source. It runs on the caller's thread."""
        raise NotImplementedError


class FileItem(Item[bytes | LargeFile]):
    def __init__(self, target: Target, bypass_cache: bool = False) -> None:
        self.target = target
        self.name = target.cache_name
        self.key = names.key_of(self.name) if target.route.cached else None
        self.bypass_cache = bypass_cache

    def fetch(self, source: Source, attempt: Attempt) -> Result[bytes | LargeFile]:
        fetched = source.fetch(attempt)
        version = fetched.version
        if isinstance(fetched.data, bytes):
            return Result(fetched.data, version, data=None if fetched.is_secret else fetched.data)
        large = LargeFile(version, fetched.data)
        has_cached_blocks = large.copy is None and version.trusted and not fetched.is_secret
        return Result(large, version, data=version.size.to_bytes(8, "little") if has_cached_blocks else None, kind=HEAD)

    def from_cache(self, entry: Entry, data: bytes) -> bytes | LargeFile:
        if entry.kind == HEAD:
            return LargeFile(Version(entry.tag, int.from_bytes(data, "little")))
        return data


class BlockItem(Item[bytes]):
    version: Version

    def __init__(self, target: Target, version: Version, number: int, *, bypass_cache: bool = False) -> None:
        self.target = target
        self.version = version
        self.name = names.of_block(target.cache_name, number)
        self.key = names.key_of(self.name) if target.route.cached and version.trusted else None
        self.bypass_cache = bypass_cache
        self.span = Span(number * BLOCK_SIZE, (number + 1) * BLOCK_SIZE)

    def fetch(self, source: Source, attempt: Attempt) -> Result[bytes]:
        fetched = source.fetch(attempt, self.span)
        if fetched.version.tag != self.version.tag:
            words = "The file changed while it was being read; open it again"
            raise FileChangedError(errno.ESTALE, words, self.target.display)
        assert isinstance(fetched.data, bytes)
        return Result(fetched.data, fetched.version, data=None if fetched.is_secret else fetched.data, kind=BLOCK)

    def from_cache(self, entry: Entry, data: bytes) -> bytes:
        return data


def blocks_covering(start: int, end: int) -> range:
    return range(start // BLOCK_SIZE, -(-end // BLOCK_SIZE) if start < end else 0)
