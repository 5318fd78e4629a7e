"""The cache as the read path sees it. It can fail; its methods cannot."""

import errno
import math
import os
import time
from time import monotonic

from .._base.job import Job, tag_of
from .._base.locks import LockFile
from .._base.text import printable
from .._base.threads import new_lock
from . import space
from .index import CLAIMS, EVICTING, Entry
from .place import Place
from .store import NOT_THE_DISKS_FAULT, Record, Store, seal

_LOOK_EVERY = 0.5  # seconds between looks at whether the folder is still there
_REST = 5.0  # after a failure
_STAMP_EVERY = 60.0
_IDLE_AT_LEAST = 600.0
_GHOST_LIFE = 86400.0
_EVICTIONS_EARNED = 8
_MOST_AT_ONCE = 256  # two buffers each, and writev takes 1,024
_LONGEST_NAME = 65535
_SHUN_FOR = 60.0


class Cache:
    def __init__(self, place: Place, job: Job) -> None:
        self.folder, self._settings, self._problem = place
        self._job = job
        self._store: Store | None = None
        self._opening = new_lock(self)
        self._next_look = self._next_write = self._next_eviction = self._idle_since = 0.0
        self._evictions_left = 0
        self._shunned: dict[int, float] = {}  # until when a process's claims are not waited for

    @property
    def max_size(self) -> int:
        return self._store.max_size if self._store else 0

    def find(self, key: int) -> Entry | None:
        try:
            store = self._store if monotonic() < self._next_look else self._look()
            entry = store.find(key) if store else None
        except OSError as error:
            self._failed(error)
            return None
        return entry if entry is not None and entry.pack else None

    def load(self, key: int, entry: Entry, checked: float = 0) -> bytes | None:
        """The entry's bytes, or None if they are gone or damaged. `checked` is when the source vouched for them."""
        store, data = self._store, None
        try:
            if store is None or (data := store.load(key, entry)) is None:
                self._warn("holds a damaged entry")
            elif checked:
                store.index.stamp(entry, self._job.tag, seal(entry.checksum, checked), checked, checked)
            elif entry.job != self._job.tag or not 0 <= time.time() - entry.used < _STAMP_EVERY:
                store.index.stamp(entry, self._job.tag, entry.seal, entry.checked, time.time())
        except FileNotFoundError:  # evicted
            pass
        except OSError as error:
            self._failed(error)
            if error.errno in NOT_THE_DISKS_FAULT:
                return None
        if data is None:
            self.drop(entry)
        return data

    def checked_since(self, entry: Entry, when: float) -> bool:
        return when <= entry.checked <= time.time() and entry.seal == seal(entry.checksum, entry.checked)

    def is_trusted(self, entry: Entry, holds: float) -> bool:
        """Whether it may be served unchecked, if a check holds for this many seconds."""
        if holds == math.inf:
            return entry.checked != 0  # not after `doubt`
        return holds > 0 and self.checked_since(entry, time.time() - holds)

    def was_checked_last(self, entry: Entry) -> bool:
        """Whether the last thing to happen to the entry was a check by this job. A fetch is stamped as used later."""
        is_ours = entry.job == self._job.tag and self.checked_since(entry, self._job.started)
        return is_ours and entry.used == entry.checked

    def doubt(self, entry: Entry) -> None:
        """Keep an entry that the source would not vouch for, but serve it only after it has."""
        try:
            if self._store:
                self._store.index.stamp(entry, entry.job, seal(entry.checksum, 0), 0, entry.used)
        except OSError as error:
            self._failed(error)

    def drop(self, entry: Entry) -> None:
        try:
            if self._store:
                self._store.remove(entry)
        except OSError as error:
            self._failed(error)

    def keep(self, record: Record, insist: bool) -> bool:
        """Add an entry if there is room. With `insist`, make room without waiting to miss it a second time."""
        store = self._store
        if store is None or monotonic() < self._next_write or len(record.name) > _LONGEST_NAME:
            return False
        try:
            while missing := store.add([record]):
                if store.is_crowded_out():
                    advice = "Free some space, lower min_free, or set dir under [cache]."
                    crowded = f"the disk of {printable(self.folder)} has less than min_free left, so it is not caching."
                    self._job.warn("cache", f"{crowded} {advice}")
                idle_since = -math.inf if insist else self._right_to_evict(store, record.key)
                if idle_since is None or len(record.data) > store.max_size:
                    return False
                if not self._make_room(store, missing, idle_since, patience=30 if insist else 1):
                    self._evictions_left = 0
                    return False
        except OSError as error:
            self._failed(error)
            return False
        return True

    def keep_all(self, records: list[Record]) -> list[bool]:
        """Like `keep` with `insist`, but under one lock and in one write while there is plenty of room."""
        store, size = self._store, sum(len(record.data) for record in records)
        if store and len(records) > 1 and (size > store.pack_size // 4 or len(records) > _MOST_AT_ONCE):
            return self.keep_all(records[: len(records) // 2]) + self.keep_all(records[len(records) // 2 :])
        try:
            if store and monotonic() >= self._next_write and not store.add(records):
                return [True] * len(records)
        except OSError as error:
            self._failed(error)
        return [self.keep(record, insist=True) for record in records]

    def claim(self, key: int) -> "Claim | None":
        """The right to fetch a file, so that others wait for it. None if another reader has it."""
        file, number = self._store.index.file if self._store else None, _claim_number(key)
        return Claim(file, number) if file is None or file.try_lock(number) else None

    def is_claim_idle(self, key: int, overdue: bool) -> bool:
        """Whether its holder is stopped. One that is frozen, or out of sight, shows by a claim that is overdue."""
        if self._store is None:
            return True
        file, number = self._store.index.file, _claim_number(key)
        holder = file.holder(number)
        if overdue and holder != os.getpid():
            self._shunned[holder] = monotonic() + _SHUN_FOR
        return monotonic() < self._shunned.get(holder, 0) or file.is_holder_stopped(number)

    def _right_to_evict(self, store: Store, key: int) -> float | None:
        """None, or the time since which a running job must have left a pack idle for it to count as unused.

        Until a job misses a file twice, what it has not touched may simply lie ahead in its first epoch. Ghosts
        record only a sample of the misses, so each second miss stands for several.
        """
        ghost, now = store.find(key), time.time()
        if ghost is not None and not ghost.pack and ghost.job == self._job.tag:
            self._evictions_left, self._idle_since = _EVICTIONS_EARNED, min(ghost.used, now - _IDLE_AT_LEAST)
        if self._evictions_left:
            self._evictions_left = max(self._evictions_left - 1, 0)
            return self._idle_since
        store.add_ghost(key, self._job.tag, outdated=max(self._job.started, now - _GHOST_LIFE))
        return None

    def _make_room(self, store: Store, missing: int, idle_since: float, patience: float) -> bool:
        """While another evicts, wait up to `patience` seconds."""
        began = monotonic()
        if began < self._next_eviction:
            return False
        if not store.index.file.try_lock(EVICTING):
            while not store.index.file.try_lock(EVICTING):
                if monotonic() - began >= patience or store.index.file.is_holder_stopped(EVICTING):
                    self._next_eviction = monotonic() + 10 * patience
                    return False
                time.sleep(0.005)
            store.index.file.unlock(EVICTING)
            return True  # somebody else may have made enough
        try:
            if space.evict(store, missing, {tag_of(job) for job in self._job.running()}, idle_since):
                return True
            self._next_eviction = monotonic() + 50 * (monotonic() - began)  # so fruitless scans cost 2% at most
            return False
        finally:
            store.index.file.unlock(EVICTING)

    def _look(self) -> Store | None:
        with self._opening:
            if monotonic() < self._next_look:
                return self._store
            try:
                if self._store and not self._store.is_there():
                    if self._store.index.file.is_open():
                        self._warn("was deleted")
                    self._store = None
                if self._store:
                    self._store.index.header()
                    self._store.packs.close_removed()
                elif self.folder:
                    self._store = Store(self.folder, self._settings)
                    if doubt := self._settings.doubt():
                        self._job.warn("units", doubt)
                if self._problem:
                    self._job.warn("place", self._problem)
            finally:
                self._next_look = monotonic() + (_LOOK_EVERY if self._store else _REST)
            return self._store

    def _failed(self, error: OSError) -> None:
        if error.errno == errno.ENOENT and self._store:
            self._next_look = 0  # deleted: start a new one
        elif error.errno == errno.EBADF:  # the program has closed our descriptors: open them again
            self._store, self._next_look = None, 0
        elif error.errno not in NOT_THE_DISKS_FAULT:
            self._next_write = monotonic() + _REST
            self._warn(f"is failing ({printable(error.strerror or error)})")

    def _warn(self, what: str) -> None:
        self._job.warn(
            "cache", f"the cache in {printable(self.folder)} {what}. Reads go to the source where they must."
        )


def _claim_number(key: int) -> int:
    return CLAIMS + (key >> 80)


class Claim:
    __slots__ = ("_file", "_number")

    def __init__(self, file: LockFile | None, number: int) -> None:
        self._file, self._number = file, number

    def release(self) -> None:
        if self._file:
            self._file.unlock(self._number)
