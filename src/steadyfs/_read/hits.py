"""The one place that decides whether a cached copy may be served."""

from typing import Any

from .._base.clock import Clock
from .._base.errors import SourceUnavailableError
from .._base.job import Job
from .._cache.cache import Cache
from .._cache.copies import RANGE
from .._cache.entry import COPY, PIXELS, WHOLE, Copy, Entry
from .._source.attempt import Attempt, Cancelled
from .._source.backend import Checked, Span, Version
from .._source.source import Source
from .._source.writes import Writes
from .items import Item, RangeItem, Result

#: Bytes that a job's first check of an entry compares, where the version alone is weak.
SAMPLE = Span(0, 8192)


class Hits:
    def __init__(self, cache: Cache, writes: Writes, job: Job, clock: Clock) -> None:
        self._cache = cache
        self._writes = writes
        self._job = job
        self._clock = clock

    def unchecked[T](self, item: Item[T], holds: float) -> Result[T] | None:
        """A copy that may be served without asking the source, if a check holds for this many seconds."""
        if isinstance(item, RangeItem):
            return self._range(item)
        entry = self._find(item) if holds else None
        if entry is None or not self._cache.is_trusted(entry, holds):
            return None
        return self._serve(item, entry)

    def in_outage[T](self, item: Item[T]) -> Result[T] | None:
        """A copy that the source has vouched for since the job began."""
        return self.unchecked(item, self._clock.time() - self._job.started)

    def checked[T](self, item: Item[T], source: Source, attempt: Attempt) -> Result[T] | None:
        """A copy that needs no check, or passes one. One that fails it is dropped."""
        if isinstance(item, RangeItem):
            return self._range(item)
        entry = self._find(item) if item.is_checkable else None
        if entry is None:
            return None
        attempt.reserve(entry.size)
        if self._cache.is_trusted(entry, attempt.policy.revalidate):
            return self._serve(item, entry)
        asked_at = self._clock.time()
        sample = None if self._cache.was_checked_last(entry) else self._sample_of(item, entry)
        checked = self._check(entry, source, attempt, sample)
        if not entry.tag:  # it cannot be checked, and stays until it is fetched again, to serve in an outage
            return None
        if checked.version.tag != entry.tag:
            self._cache.retire(entry)
            return None
        if not self._matches(item, entry, sample, checked.sample):
            self._cache.drop(entry)
            return None
        return self._serve(item, entry, checked.version, asked_at)

    def is_there(self, item: Item[Any]) -> bool:
        """Whether the cache has all that the item would fetch, checked or not."""
        if isinstance(item, RangeItem):
            return item.copy is not None and self._cache.sharing.has(item.copy, *item.span)
        return self._find(item) is not None

    def size_of_part(self, item: Item[Any]) -> int:
        """How many bytes the cache has of a file that it keeps as a shared copy, checked or not."""
        entry = None if item.key is None else self._cache.find(item.key)
        copy = self._copy_of(item, entry) if entry else None
        return self._cache.sharing.stored_size(copy) if copy else 0

    def _range(self, item: RangeItem) -> Result[Any] | None:
        if item.only_to_store:
            data = b"" if self.is_there(item) else None
        else:
            data = self._cache.sharing.read(item.copy, *item.span) if item.copy else None
        return None if data is None else Result(data, None, True, True)

    def _find(self, item: Item[Any]) -> Entry | None:
        """The entry, unless this machine has written the file since in a way that a check would miss."""
        if item.key is None or item.bypass_cache:
            return None
        source = item.target.route.source
        written_at = self._writes.last_change(item.target.path) if source and source.backend.hides_writes else 0
        entry = self._cache.find(item.key)
        if entry and max(written_at, item.last_write()) > entry.checked:
            self._cache.drop(entry)
            return None
        if entry is None or entry.kind in (WHOLE, PIXELS):
            return entry
        copy = self._copy_of(item, entry)
        is_enough = copy and (copy.size > item.whole_limit or self._cache.sharing.is_complete(copy))
        return entry if is_enough else None

    def _copy_of(self, item: Item[Any], entry: Entry) -> Copy | None:
        size = self._cache.load(item.key, entry, is_use=False) if item.key and entry.kind == COPY else None
        return None if size is None else Copy(item.name, entry.tag, int.from_bytes(size, "little"))

    def _sample_of(self, item: Item[Any], entry: Entry) -> Span:
        copy = self._copy_of(item, entry)
        start = self._cache.sharing.first_stored(copy) if copy else 0
        return Span(start, start + SAMPLE.end)

    def _check(self, entry: Entry, source: Source, attempt: Attempt, sample: Span | None) -> Checked:
        try:
            return source.check(attempt, sample)
        except Cancelled, SourceUnavailableError:
            raise
        except Exception:
            self._cache.doubt(entry)  # and no more: an expired token says nothing against the copy
            raise

    def _matches(self, item: Item[Any], entry: Entry, span: Span | None, sample: bytes | None) -> bool:
        if span is None or sample is None or item.key is None:
            return True
        if copy := self._copy_of(item, entry):
            stored = self._cache.sharing.read(copy, span.start, min(span.start + RANGE, copy.size))
            return stored is None or stored[: SAMPLE.end] == sample
        return item.beginning_in(self._cache.load(item.key, entry) or b"")[: SAMPLE.end] == sample

    def _serve[T](
        self, item: Item[T], entry: Entry, version: Version | None = None, checked_at: float | None = None
    ) -> Result[T] | None:
        data = None if item.key is None else self._cache.load(item.key, entry, checked_at)
        if data is None:
            return None
        return Result(item.from_cache(entry, data), version, True, True, entry.tag)
