"""The read path. `Reader._load` is all of it, and nothing else fetches and stores."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from .._base.clock import Clock
from .._base.job import Job
from .._cache.cache import Cache
from .._cache.claims import Claim
from .._cache.entry import WHOLE, NewEntry, Part
from .._source.attempt import LOCAL, QUEUED, REMOTE, Attempt, Cancelled
from .._source.source import Source
from .._source.task import Task
from .._source.writes import Watch, Writes
from .advice import SlowChecks
from .allowance import Allowance
from .hits import Hits
from .items import FileItem, Item, RangeItem, Result
from .routing import Router, Target
from .window import Window

#: Seconds for which a process's claims are not waited for, once it has held one for too long.
_SHUN_FOR = 60.0


class Reader:
    def __init__(self, router: Router, cache: Cache, job: Job, clock: Clock) -> None:
        self.router = router
        self.writes = Writes()
        self.hits = Hits(cache, self.writes, job, clock)
        self.allowance = Allowance()
        #: Seconds that this process's readers have waited so far.
        self.waited = 0.0
        self.cache = cache
        self._job = job
        self.clock = clock
        self._slow_checks = SlowChecks(job, clock)
        self._shunned_until: dict[int, float] = {}  # by process

    def _load[T](self, item: Item[T], source: Source, attempt: Attempt) -> Result[T]:
        """On one of the source's threads: look up, check, fetch, and queue for the cache."""
        if item.key is None:
            return item.fetch(source, attempt)
        self._wait_while(attempt, lambda: self.cache.is_migrating)
        with self.cache.claim(item.key) as claim:
            if hit := self.hits.checked(item, source, attempt):
                return hit
            if claim.is_contested:
                self._wait_for_holder(claim, item, source, attempt)
                if hit := self.hits.checked(item, source, attempt):
                    return hit
            attempt.debug("miss")
            self._wait_while(attempt, lambda: attempt.is_background and self.cache.has_backlog)
            asked_at = self.clock.time()
            result = item.fetch(source, attempt)
            if new := self._new_entry(item, item.key, result, asked_at):
                queued = self.cache.put(new, claim, evict_now=item.evict_now, is_background=attempt.is_background)
                result.write = queued or False
            return result

    def get[T](self, item: Item[T]) -> Result[T]:
        """A hit that needs no check is served on the caller's thread."""
        return self.hits.unchecked(item, item.target.route.policy.revalidate) or self._get_by_task(item)

    def task[T](self, item: Item[T], is_background: bool = False) -> Task[Result[T]]:
        """One that is not started yet."""
        target = item.target
        source = target.route.source
        is_watched = item.is_watched
        if source and source.backend.hides_writes:  # a copy must be dropped after a write that a check would miss
            is_watched |= item.key is not None and not is_background
        attempt = Attempt(
            target.path,
            target.display,
            target.route.policy,
            self.clock,
            is_background=is_background,
            watch=Watch(self.writes) if is_watched else None,
            bypass_cache=item.bypass_cache,
            size_limit=item.size_limit,
            whole_limit=item.whole_limit,
            handle=item.handle,
        )
        if source is None:
            return Task(None, lambda attempt: Result(item.from_local_disk(attempt)), attempt)
        return Task(source, partial(self._load, item, source), attempt)

    def window(
        self,
        max_items: int,
        max_bytes: float = math.inf,
        *,
        is_background: bool = True,
        skip: Callable[[Item[Any]], bool] | None = None,
    ) -> Window[Any]:
        return Window(lambda item: self.task(item, is_background), self.clock, max_items, max_bytes, skip)

    def wait[T](self, item: Item[T], task: Task[Result[T]]) -> Result[T]:
        """The result of a task that reads an item. In an outage, any copy that this job has read will do."""
        source = item.target.route.source
        if source is None or task.done():
            return task.result()
        began = self.clock.monotonic()
        try:
            return task.result(partial(self._in_outage, item, source))
        finally:
            waited = self.clock.monotonic() - began
            source.counters.wait_seconds += waited
            self.waited += waited

    def count(self, target: Target, size: int, is_hit: bool) -> None:
        """Note that the bytes of a file, or of a part of one, have been handed to a reader."""
        if source := target.route.source:
            if is_hit:
                source.counters.hits += 1
                source.counters.bytes_from_cache += size
            else:
                source.counters.misses += 1

    def forget(self, target: Target, tag: int | None = None) -> None:
        """Drop a file's entry, if it is of that version."""
        key = FileItem(target).key
        if key is not None and (entry := self.cache.find(key)) and tag in (None, entry.tag):
            self.cache.drop(entry)

    def _get_by_task[T](self, item: Item[T]) -> Result[T]:
        waited_before = self.waited
        task = self.task(item)
        result = self.wait(item, task)
        result.watch = task.attempt.watch
        if result.is_hit and result.version:
            self._slow_checks.note(item.target, self.waited - waited_before)
        return result

    def _in_outage[T](self, item: Item[T], source: Source) -> Result[T] | None:
        hit = self.hits.in_outage(item)
        if hit and isinstance(item, FileItem):
            source.counters.outage_hits += 1
        return hit

    def _new_entry[T](self, item: Item[T], key: int, result: Result[T], asked_at: float) -> NewEntry | None:
        """None if it may not be kept, or the cache has these very bytes already."""
        kept, version = result.keep, result.version
        if version is None or item.target.is_passing:
            return None
        now = self.clock.time()
        if isinstance(kept, Part):
            new = kept.entry(self._job.id, 0 if isinstance(item, RangeItem) else asked_at, now)
            if new.checked and version.weak:  # what is left of a copy may be of a file that looks alike
                self.cache.drop(new.entry())
            return new
        tag = version.tag if version.trusted else 0
        if (item.bypass_cache or not tag) and (old := self.cache.find(key)):
            if old.tag == tag and self.cache.load(key, old, asked_at) == kept:
                result.write = True
                return None
            self.cache.drop(old)
        return None if kept is None else NewEntry(key, item.name, kept, tag, WHOLE, self._job.id, asked_at, now)

    def _wait_for_holder(self, claim: Claim, item: Item[Any], source: Source, attempt: Attempt) -> None:
        """Until the reader that has the claim is done. If that keeps nothing, taking turns would save nothing."""
        attempt.enter(REMOTE)
        began = self.clock.monotonic()
        pause = 0.001
        while not (attempt.is_hedged or attempt.is_alone or claim.is_free() or self.hits.is_there(item)):
            if attempt.is_over:
                raise Cancelled
            if claim.is_holder_stopped() or self._is_shunned(claim, began, source, attempt.policy.timeout):
                break
            self.clock.sleep(pause)
            pause = min(pause * 1.3, 0.05)
        attempt.enter(LOCAL)

    def _is_shunned(self, claim: Claim, waiting_since: float, source: Source, timeout: float) -> bool:
        """A holder that is frozen, or in another container, shows by keeping its claim although the mount answers."""
        holder = claim.other_process()
        if holder is None:
            return False
        now = self.clock.monotonic()
        is_hedge_near = now - waiting_since >= 0.8 * timeout
        if is_hedge_near and source.health.answered_at > waiting_since + timeout / 2:
            self._shunned_until[holder] = now + _SHUN_FOR
        return now < self._shunned_until.get(holder, 0)

    def _wait_while(self, attempt: Attempt, is_cache_busy: Callable[[], bool]) -> None:
        while is_cache_busy():
            if attempt.is_over:
                raise Cancelled
            attempt.enter(QUEUED)
            self.clock.sleep(0.005)
