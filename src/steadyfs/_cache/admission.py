"""Whether a new entry gets into a cache that is full, and so when to evict."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

from .._base.clock import Clock
from .._base.job import Job, id_of
from .._base.text import printable
from . import eviction
from .entry import PIXELS, NewEntry, short_key
from .index import EVICTING
from .store import Store

_IDLE_AT_LEAST = 600.0
_GHOST_LIFE = 86400.0
#: Ghosts record only a sample of the misses, so each second miss stands for several.
_EVICTIONS_EARNED = 8


class Admission:
    """It runs on the writer's thread, and enters `long_wait` around what may take that a while."""

    def __init__(self, job: Job, clock: Clock, long_wait: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        self._job = job
        self._clock = clock
        self._long_wait = long_wait
        self._next_eviction = 0.0
        self._next_look_for_pixels = 0.0
        self._evictions_left = 0
        self._idle_since = 0.0

    def add(self, store: Store, new: NewEntry, evict_now: bool) -> bool:
        """Whether it was stored. With `evict_now`, room is made without waiting to miss it a second time."""
        while missing := store.add_or_lack([new]):
            if store.is_crowded_out():
                crowded = f"the disk of {printable(store.folder)} has less than min_free left, so it is not caching."
                self._job.warn("cache", f"{crowded} Free some space, lower min_free, or set dir under [cache].")
            if new.kind != PIXELS and self._take_room_from_pixels(store, missing):
                continue
            idle_since = -math.inf if evict_now else self._right_to_evict(store, _ghost_key(new))
            if idle_since is None:
                return False
            if new.kind == PIXELS:  # which never push out what a running job has, however idle
                idle_since = -math.inf
            if not self._make_room(store, missing, idle_since, patience=30 if evict_now else 1):
                self._evictions_left = 0
                return False
        return True

    def _take_room_from_pixels(self, store: Store, missing: int) -> bool:
        began = self._clock.monotonic()
        if began < self._next_look_for_pixels or not store.may_have_pixels():
            return False
        has_room = self._evicting(store, lambda: eviction.evict_pixels(store, missing), began, patience=5)
        if has_room is None:
            self._next_look_for_pixels = self._after_fruitless_scan(began)
        return bool(has_room)

    def _right_to_evict(self, store: Store, key: int) -> float | None:
        """None, or the time since which a running job must have left a pack idle for it to count as unused.

        Until a job misses a file twice, what it has not touched may simply lie ahead in its first epoch.
        """
        ghost = store.index.find(short_key(key))
        now = self._clock.time()
        if ghost is not None and not ghost.pack and ghost.job == self._job.id:
            self._evictions_left = _EVICTIONS_EARNED
            self._idle_since = min(ghost.used, now - _IDLE_AT_LEAST)
        if self._evictions_left:
            self._evictions_left -= 1
            return self._idle_since
        store.add_ghost(key, self._job.id, outdated=max(self._job.started, now - _GHOST_LIFE))
        return None

    def _make_room(self, store: Store, missing: int, idle_since: float, patience: float) -> bool:
        """Whether there may be room now. While another process evicts, wait up to `patience` seconds."""
        began = self._clock.monotonic()
        if began < self._next_eviction:
            return False

        def evict() -> bool:
            store.trees.sweep(self._job)
            running = {id_of(job) for job in self._job.running()}
            return eviction.evict(store, missing, running, idle_since)

        has_room = self._evicting(store, evict, began, patience)
        if has_room is None:
            self._next_eviction = self._after_fruitless_scan(began)
        return bool(has_room)

    def _evicting(self, store: Store, evict: Callable[[], bool], began: float, patience: float) -> bool | None:
        """Evict, or wait for the process that does. Whether there may be room now; None if nothing could go."""
        locks = store.index.file
        with self._long_wait():
            if not locks.try_lock(EVICTING):
                return self._wait_for_other(store, began, patience)
            try:
                return evict() or None
            finally:
                locks.unlock(EVICTING)

    def _after_fruitless_scan(self, began: float) -> float:
        """When the next may begin, so that they cost 2% at most."""
        now = self._clock.monotonic()
        return now + 50 * (now - began)

    def _wait_for_other(self, store: Store, began: float, patience: float) -> bool:
        locks = store.index.file
        while not locks.try_lock(EVICTING):
            now = self._clock.monotonic()
            if now - began >= patience or locks.is_holder_stopped(EVICTING):
                self._next_eviction = now + 10 * patience
                return False
            self._clock.sleep(0.005)
        locks.unlock(EVICTING)
        return True


def _ghost_key(new: NewEntry) -> int:
    """To miss another part of a file is not to miss it again."""
    part = new.part
    return part.copy.key_of_span(part.offset, part.offset + len(part.data)) if part else new.key
