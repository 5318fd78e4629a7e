"""The one place that decides whether a cached copy may be served."""

from typing import Any, TypeVar

from .._base.clock import Clock
from .._base.errors import SourceUnavailableError
from .._base.job import Job
from .._cache.cache import Cache
from .._cache.entry import HEAD, WHOLE, Entry
from .._source.attempt import Attempt, Cancelled
from .._source.backend import Checked, Span, Version
from .._source.source import Source
from .._source.writes import Writes
from .items import BlockItem, Item, Result, blocks_covering
from .routing import Target

T = TypeVar("T")

#: Bytes that a job's first check of an entry compares, where the version alone is weak.
SAMPLE = Span(0, 8192)


class Hits:
    def __init__(self, cache: Cache, writes: Writes, job: Job, clock: Clock) -> None:
        self._cache = cache
        self._writes = writes
        self._job = job
        self._clock = clock

    def unchecked(self, item: Item[T], holds: float) -> Result[T] | None:
        """A copy that may be served without asking the source, if a check holds for this many seconds."""
        entry = self._find(item) if holds or item.version else None
        if entry is None or not self._needs_no_check(item, entry, holds):
            return None
        return self._serve(item, entry)

    def in_outage(self, item: Item[T]) -> Result[T] | None:
        """A copy that the source has vouched for since the job began."""
        return self.unchecked(item, self._clock.time() - self._job.started)

    def checked(self, item: Item[T], source: Source, attempt: Attempt) -> Result[T] | None:
        """A copy that needs no check, or passes one. One that fails it is dropped."""
        entry = self._find(item)
        if entry is None:
            return None
        attempt.reserve(entry.size)
        if self._needs_no_check(item, entry, attempt.policy.revalidate):
            return self._serve(item, entry)
        if item.version:  # the entry is of another
            self._cache.drop(entry)
            return None
        asked_at = self._clock.time()
        is_first_check = not self._cache.was_checked_last(entry)
        checked = self._check(entry, source, attempt, SAMPLE if is_first_check and entry.kind == WHOLE else None)
        if not entry.tag:  # it cannot be checked, and stays until it is fetched again, to serve in an outage
            return None
        is_same = checked.version.tag == entry.tag
        if is_same and is_first_check and checked.version.weak:
            if entry.kind == HEAD:
                self.drop_look_alike_blocks(item.target, checked.version, source, attempt)
            else:
                is_same = self._begins_with(item, entry, checked.sample)
        if not is_same:
            self._cache.drop(entry)
            return None
        return self._serve(item, entry, checked.version, asked_at)

    def drop_look_alike_blocks(self, target: Target, version: Version, source: Source, attempt: Attempt) -> None:
        """Drop a large file's cached blocks if the first of them is another file's, whose weak version is the same."""
        is_other_file = False
        for number in blocks_covering(0, version.size):
            block = BlockItem(target, version, number)
            entry = None if block.key is None else self._cache.find(block.key)
            if entry is None or entry.tag != version.tag:
                continue
            if not is_other_file:
                start = block.span.start
                if self._begins_with(block, entry, source.check(attempt, Span(start, start + SAMPLE.end)).sample):
                    return
                is_other_file = True
            self._cache.drop(entry)

    def _needs_no_check(self, item: Item[Any], entry: Entry, holds: float) -> bool:
        if item.version:
            return entry.tag == item.version.tag
        return self._cache.is_trusted(entry, holds)

    def _find(self, item: Item[Any]) -> Entry | None:
        """The entry, unless this machine has written the file since in a way that a check would miss."""
        if item.key is None or item.bypass_cache:
            return None
        source = item.target.route.source
        written_at = self._writes.last_change(item.target.path) if source and source.backend.hides_writes else 0
        entry = self._cache.find(item.key)
        if entry and written_at > entry.checked:
            self._cache.drop(entry)
            return None
        return entry

    def _check(self, entry: Entry, source: Source, attempt: Attempt, sample: Span | None) -> Checked:
        try:
            return source.check(attempt, sample)
        except (Cancelled, SourceUnavailableError):
            raise
        except Exception:
            self._cache.doubt(entry)  # and no more: an expired token says nothing against the copy
            raise

    def _begins_with(self, item: Item[Any], entry: Entry, sample: bytes | None) -> bool:
        if sample is None or item.key is None:
            return True
        return (self._cache.load(item.key, entry) or b"")[: SAMPLE.end] == sample

    def _serve(
        self, item: Item[T], entry: Entry, version: Version | None = None, checked_at: float | None = None
    ) -> Result[T] | None:
        data = None if item.key is None else self._cache.load(item.key, entry, checked_at)
        if data is None:
            return None
        return Result(item.from_cache(entry, data), version, True, True)
