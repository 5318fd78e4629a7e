"""Kept pixels: what a decoder made of a file. An entry is named by the file and a recipe: all else that shapes it."""

import functools
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from .._base.job import Job
from .._cache import names
from .._cache.claims import Claim
from .._cache.entry import LARGEST_IN_PACK, PIXELS, SMALL, WHOLE, Entry, NewEntry
from .._cache.writer import Add
from .._source.attempt import Attempt
from .._source.backend import Version
from .._source.source import Source
from .hits import SAMPLE, Hits
from .items import FileItem, Item, Result
from .reader import Reader
from .routing import Target

#: What the question of a scaled image begins with.
SCALED = "\0scaled "
_LENGTH = 2  # bytes, at an entry's end: how much of the file's beginning it begins with


class Original(NamedTuple):
    """What a scaled image that is not kept is to be made of."""

    data: bytes | None  # None if it is to be opened as usual
    asked_at: float


class ScaledItem(Item[memoryview | Original]):
    """Its entry has the file's version, so a hit reads nothing of the file. That is fetched on a miss, and not kept."""

    def __init__(self, target: Target, reader: Reader) -> None:
        self.target = target
        self.name = target.cache_name
        self.key = names.key_of(self.name)
        self._hits: Hits = reader.hits
        self._clock = reader.clock

    def fetch(self, source: Source, attempt: Attempt) -> Result[memoryview | Original]:
        asked_at = self._clock.time()
        if self._hits.is_there(FileItem(self.target.of_file())):
            return Result(Original(None, asked_at))
        fetched = source.fetch(attempt)
        is_usable = isinstance(fetched.data, bytes) and not fetched.is_secret
        return Result(Original(fetched.data if is_usable else None, asked_at), fetched.version)  # type: ignore[arg-type]

    def from_cache(self, entry: Entry, data: bytes) -> memoryview:
        return memoryview(data)[len(self.beginning_in(data)) : -_LENGTH]

    def beginning_in(self, data: bytes) -> bytes:
        return data[: int.from_bytes(data[-_LENGTH:])]


class Pixels:
    def __init__(self, reader: Reader, job: Job) -> None:
        self._cache = reader.cache
        self._clock = reader.clock
        self._job = job
        #: Make room without waiting for a second miss, as prewarm does.
        self.evicts_now = False

    def find(self, target: Target, recipe: str, file: bytes) -> bytes | None:
        """What was made of these very bytes, so it needs no check."""
        _keep_freed_memory()
        key = names.key_of(_name(target, recipe))
        entry = self._cache.find(key)
        pixels = self._cache.load(key, entry) if entry and entry.tag == _tag(file) else None
        if pixels is not None:
            self.count_hit(target)
        return pixels

    def keep(self, target: Target, recipe: str, file: bytes, pixels: bytes) -> Add | None:
        return self._put(_name(target, recipe), pixels, _tag(file), PIXELS, self._clock.time())

    def keep_scaled(self, target: Target, version: Version, original: Original, pixels: bytes) -> Add | None:
        """The file is kept too if it is the smaller, as there may be no room for the other."""
        if not (version.tag and version.trusted):
            return None
        data = original.data or b""
        if data and len(data) <= min(len(pixels), SMALL):
            self._put(target.of_file().cache_name, data, version.tag, WHOLE, original.asked_at)
        beginning = data[: SAMPLE.end] if version.weak else b""
        entry = b"".join([beginning, pixels, len(beginning).to_bytes(_LENGTH)])
        return self._put(target.cache_name, entry, version.tag, PIXELS, original.asked_at)

    def count_hit(self, target: Target) -> None:
        if source := target.route.source:
            source.counters.pixel_hits += 1

    def _put(self, name: bytes, data: bytes, tag: int, kind: int, checked: float) -> Add | None:
        while self.evicts_now and self._cache.has_backlog:
            self._clock.sleep(0.005)
        if len(data) > LARGEST_IN_PACK or (kind == PIXELS and self._cache.has_backlog):  # files go first
            return None
        new = NewEntry(names.key_of(name), name, data, tag, kind, self._job.id, checked, self._clock.time())
        return self._cache.put(new, Claim(None, 0), evict_now=self.evicts_now, is_background=True)


@functools.cache
def _keep_freed_memory() -> None:
    """glibc gives back free memory above twice the largest block so far, and each image would then fault it in anew."""
    bytes(16 << 20)


def _name(target: Target, recipe: str) -> bytes:
    return b"%s\0pixels %s" % (target.cache_name, recipe.encode())


def _tag(file: bytes) -> int:
    return xxh3_64_intdigest(file) or 1
