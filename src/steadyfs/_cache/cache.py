"""The cache as the read path sees it. It can fail; its methods cannot, and none of them waits for a write."""

import errno
import math
import threading
from collections.abc import Callable
from functools import partial

from .._base.clock import Clock, Timer
from .._base.job import Job
from .._base.options import CacheSettings
from .._base.text import printable
from .._base.threads import new_lock, try_thread
from . import migration
from .claims import Claim
from .disk import STALLED, StallGuard
from .entry import Entry, NewEntry, short_key
from .location import Location
from .sharing import Sharing
from .store import NOT_THE_DISKS_FAULT, Store
from .writer import Add, Remove, Retire, Touch, Writer

_LOOK_EVERY = 0.5  # seconds between looks at whether the folder is still there
_REST = 5.0  # after a failure
_TOUCH_EVERY = 60.0
_LONGEST_NAME = 65535


class Cache:
    def __init__(self, location: Location, job: Job, clock: Clock, timer: Timer, guard: StallGuard) -> None:
        self.folder = location.folder
        self._location = location
        self._job = job
        self._clock = clock
        self._guard = guard
        self._writer = Writer(self._apply, job, clock, guard)
        self.sharing = Sharing(self, self._writer, job, clock, timer)
        self._store: Store | None = None
        self._opened_at = 0.0
        self._is_migrating = False
        self._converter: threading.Thread | None = None
        self._opening = new_lock(self)
        self._next_look = 0.0
        self._next_write = 0.0
        guard.on_stall.append(partial(self._warn, f"is failing ({STALLED})"))

    def store(self) -> Store | None:
        """None while there is no cache, or it cannot be opened, or its disk stalls."""
        if self._guard.is_stalled:
            return None
        if self._clock.monotonic() >= self._next_look:
            try:
                self._look()
            except OSError as error:
                self._failed(error)
            if self._guard.is_stalled:
                return None
        return self._store

    @property
    def max_size(self) -> int:
        return self._store.max_size if self._store else 0

    @property
    def is_stalled(self) -> bool:
        return self._guard.is_stalled

    @property
    def has_backlog(self) -> bool:
        """Whether work that no reader waits for had better hold back."""
        return self._writer.has_backlog

    @property
    def is_migrating(self) -> bool:
        """While large files are moved out of format 1, reads had better wait than fetch them again."""
        return self.store() is not None and self._is_migrating

    def use[T](self, action: Callable[[Store], T]) -> T | None:
        """None if there is no store, or what the action is about has been evicted, or the disk fails."""
        store = self.store()
        try:
            return action(store) if store else None
        except FileNotFoundError:
            return None
        except OSError as error:
            self._failed(error)
            return None

    def use_detached[T](
        self, action: Callable[[Store], T], while_waiting: Callable[[], None] = lambda: None
    ) -> T | None:
        """For an action that writes, on a reader's own thread."""
        return self.use(lambda store: self._guard.run_detached(partial(action, store), while_waiting))

    def note_damage(self) -> None:
        self._warn("holds a damaged entry")

    # Reading

    def find(self, key: int) -> Entry | None:
        wanted = short_key(key)
        if change := self._writer.latest.get(wanted):
            return change.visible()
        store = self.store()
        try:
            entry = store.index.find(wanted) if store else None
        except OSError as error:
            self._failed(error)
            return None
        return entry if entry is not None and entry.pack else None

    def load(self, key: int, entry: Entry, checked: float | None = None, is_use: bool = True) -> bytes | None:
        """The entry's bytes, or None if they are gone or damaged. `checked` is when the source vouched for them."""
        data = self._read(key, entry) if entry.queued_data is None else entry.queued_data
        if data is None or not is_use:
            return data
        if checked is not None:
            self._touch(entry, checked, checked)
        elif not 0 <= (now := self._clock.time()) - entry.used < _TOUCH_EVERY or entry.job != self._job.id:
            self._touch(entry, None, now)
        return data

    def note_use(self, key: int) -> None:
        """For a file that stays open."""
        if entry := self.find(key):
            self._touch(entry, None, self._clock.time())

    def is_trusted(self, entry: Entry, holds: float) -> bool:
        """Whether it may be served unchecked, if a check holds for this many seconds."""
        if holds == math.inf:
            return entry.checked != 0  # not after `doubt`
        return holds > 0 and self._was_checked_since(entry, self._clock.time() - holds)

    def was_checked_last(self, entry: Entry) -> bool:
        """Whether the last thing to happen to the entry was a check by this job. A fetch counts as used later."""
        is_ours = entry.job == self._job.id and entry.used == entry.checked
        return is_ours and self._was_checked_since(entry, self._job.started)

    def claim(self, key: int) -> Claim:
        store = self.store()
        return Claim(store.index.file if store else None, key)

    # Changing. This process sees each change at once, and others some milliseconds later.

    def put(self, new: NewEntry, claim: Claim, *, evict_now: bool, is_background: bool) -> Add | None:
        """Queue an entry, which ends its claim once it is stored. None if it is refused at once."""
        store = self._store  # also one that stalls, which may be over in a moment
        if store is None or self._clock.monotonic() < self._next_write:
            return None
        if new.size > store.max_size or len(new.name) > _LONGEST_NAME:
            return None
        has_waited_for_room = is_background and not self._guard.is_stalled
        if self._writer.is_full and not has_waited_for_room:
            return None
        add = Add(new, claim, evict_now)
        # A reader's process may be ended as soon as it has its answer, as those of a multiprocessing.Pool are.
        # After a range, though, it goes on reading, and the writer would only be in its way.
        self._writer.submit(add, is_urgent=not is_background and bool(new.checked))
        return add

    def doubt(self, entry: Entry) -> None:
        """Keep an entry that the source would not vouch for, but serve it only after it has."""
        doubted = entry.touched(entry.job, checked=0, used=entry.used)
        doubted.cell = 0  # this one must not be lost to an index that has grown meanwhile
        self._writer.submit(Touch(doubted))

    def drop(self, entry: Entry) -> None:
        self._writer.submit(Remove(entry))

    def retire(self, entry: Entry) -> None:
        """Drop an entry whose file has another version now."""
        self._writer.submit(Retire(entry))

    def flush(self) -> None:
        self._writer.flush()

    def _touch(self, entry: Entry, checked: float | None, used: float) -> None:
        if not self._writer.is_full:
            self._writer.submit(Touch(entry.touched(self._job.id, checked, used)))

    def _was_checked_since(self, entry: Entry, when: float) -> bool:
        return when <= entry.checked <= self._clock.time() and entry.is_sealed()

    def _read(self, key: int, entry: Entry) -> bytes | None:
        store = self._store
        if store is None or self._guard.is_stalled:
            return None
        try:
            data = store.load(key, entry)
            if data is not None:
                return data
            self.note_damage()
        except FileNotFoundError:  # evicted
            pass
        except OSError as error:
            self._failed(error)
            if error.errno in NOT_THE_DISKS_FAULT:
                return None
        self.drop(entry)
        return None

    def _apply(self, action: Callable[[Store], None]) -> None:
        """For the writer."""
        try:
            if store := self._store:
                action(store)
        except OSError as error:
            self._failed(error)

    def _look(self) -> None:
        while not self._opening.acquire(timeout=0.1):
            if self._guard.is_stalled:  # and the lock's holder is lost to the disk
                return
        try:
            if self._clock.monotonic() >= self._next_look:
                self._open_or_refresh()
        finally:
            pause = _LOOK_EVERY / 20 if self._is_migrating else _LOOK_EVERY
            self._next_look = self._clock.monotonic() + (pause if self._store or self.is_stalled else _REST)
            self._opening.release()

    def _open_or_refresh(self) -> None:
        settings = self._location.settings
        self._guard.ask_the_job()
        if self._store and not self._store.is_there():
            if self._store.index.file.is_open():
                self._warn("was deleted")
            self._store = None
        if self._store:
            self._store.index.header()
            self._store.packs.close_removed()
        elif self.folder:
            self._store = open_store(self.folder, settings, self._guard, self._clock)
            self._opened_at = self._clock.monotonic()
            self._is_migrating = True
            if doubt := settings.doubt():
                self._job.warn("units", doubt)
        if self._store and self._is_migrating:
            self._go_on_migrating(self._store)
        if self._location.problem:
            self._job.warn("location", self._location.problem)

    def _go_on_migrating(self, store: Store) -> None:
        is_unfinished = False  # also if the disk fails, or reads would wait for ever
        try:
            is_unfinished = migration.is_unfinished(store, self._guard.disk)
            if is_unfinished and not (self._converter and self._converter.is_alive()):
                self._converter = try_thread(self._convert)
        finally:
            self._is_migrating = is_unfinished and self._converter is not None

    def _convert(self) -> None:
        def progress(state: str) -> None:
            if self._clock.monotonic() - self._opened_at > 3:
                self._job.warn("migration", f"moving the cache's large files to its new format: {state}", every=10)

        try:
            if store := self._store:
                migration.convert(store, self._guard.disk, progress)
        except OSError as error:
            self._failed(error)
            self._is_migrating = False

    def _failed(self, error: OSError) -> None:
        if error.errno == errno.ENOENT and self._store:
            self._next_look = 0  # deleted: start a new one
        elif error.errno == errno.EBADF:  # the program has closed our descriptors: open them again
            self._store = None
            self._next_look = 0
        elif error.errno not in NOT_THE_DISKS_FAULT and not self.is_stalled:
            self._next_write = self._clock.monotonic() + _REST
            self._warn(f"is failing ({printable(error.strerror or error)})")

    def _warn(self, what: str) -> None:
        message = f"the cache in {printable(self.folder)} {what}. Reads go to the source where they must."
        self._job.warn("cache", message)


def open_store(folder: str, settings: CacheSettings, guard: StallGuard, clock: Clock) -> Store:
    def open_it() -> Store:
        migration.move_files(folder, guard.disk, clock)
        return Store(folder, settings, guard.disk, clock)

    return guard.run_detached(open_it)
