"""The one thread that changes the cache's files, so that no reader waits for the disk or for an eviction."""

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from .._base import cores
from .._base.clock import Clock
from .._base.job import Job, log
from .._base.threads import AtExit, is_exiting, new_lock, try_thread
from .admission import Admission
from .claims import Claim
from .disk import StallGuard
from .entry import COPY, Entry, NewEntry, short_key
from .store import Store

#: Waking for each entry would cost as much as storing it.
_GATHER_FOR = 0.004
_IDLE_SECONDS = 2.0
_MOST_AT_ONCE = 256  # two buffers each, and writev takes 1,024
#: Read-ahead waits while more than this is queued. Beyond _MOST_QUEUED, what a reader fetches is not cached.
_BACKLOG = 32 << 20
_MOST_QUEUED = 128 << 20
_LEAST_WEIGHT = 1 << 10
#: Each lock that is held makes the kernel slower to take another, so their number must be bounded too.
_WEIGHT_OF_CLAIM = 64 << 10


class Change:
    __slots__ = ("copy_id", "short_key", "weight")

    short_key: int  # 0 if look-ups are not to see it
    weight: int
    copy_id: str | None  # of the shared copy whose bytes it changes

    def visible(self) -> Entry | None:
        """What a look-up finds until the change has been made."""
        return None


class Add(Change):
    __slots__ = ("claim", "evict_now", "is_stored", "new")

    def __init__(self, new: NewEntry, claim: Claim, evict_now: bool) -> None:
        self.short_key = short_key(new.key) if new.checked else 0
        self.weight = new.size + _WEIGHT_OF_CLAIM
        self.copy_id = new.part.copy.id if new.part else None
        self.new = new
        self.claim = claim
        self.evict_now = evict_now
        self.is_stored: bool | None = None  # None while it is queued

    def visible(self) -> Entry:
        return self.new.entry()


class _OfEntry(Change):
    __slots__ = ("entry",)

    def __init__(self, entry: Entry) -> None:
        self.short_key = entry.short_key
        self.weight = _LEAST_WEIGHT
        self.copy_id = entry.copy_id if entry.kind == COPY and isinstance(self, Remove) else None
        self.entry = entry


class Remove(_OfEntry):
    __slots__ = ()


class Retire(Remove):
    """For an older version, whose shared copy stays while it is held."""

    __slots__ = ()

    def __init__(self, entry: Entry) -> None:
        super().__init__(entry)
        self.copy_id = None


class Touch(_OfEntry):
    """Of an entry's last use and last check."""

    __slots__ = ()

    def visible(self) -> Entry:
        return self.entry


class Writer:
    """Changes are made in order. Until then, `latest` shows this process the cache as it will be."""

    def __init__(
        self, apply: Callable[[Callable[[Store], None]], None], job: Job, clock: Clock, guard: StallGuard
    ) -> None:
        """`apply` runs an action on the store if there is one, and deals with its errors."""
        #: By short key.
        self.latest: dict[int, Change] = {}
        #: By the id of a shared copy, in order. Each tuple is replaced, so that readers need no lock.
        self.by_copy: dict[str, tuple[Change, ...]] = {}
        self._apply = apply
        self._clock = clock
        self._guard = guard
        self._admission = Admission(job, clock, self._without_claims)
        self._lock = new_lock(self)
        self._queue: deque[Change] = deque()  # each stays until it has been made
        self._weight = 0
        self._keeps_claims = True
        self._has_thread = False
        self._has_work = threading.Event()
        self._is_urgent = threading.Event()
        self._one_at_a_time = threading.RLock()  # Ctrl-C in the middle of starting the thread may leave two
        self._at_exit = AtExit(self.flush, priority=-50)
        guard.on_stall.append(self._release_claims)

    @property
    def has_backlog(self) -> bool:
        return self._weight > _BACKLOG and not self._guard.is_stalled

    @property
    def is_full(self) -> bool:
        return self._weight > _MOST_QUEUED

    def submit(self, change: Change, is_urgent: bool = False) -> None:
        """An urgent change is made without waiting for others to make it with."""
        with self._lock:
            superseded = self.latest.get(change.short_key)
            # Whoever needs a newer copy must not wait for this one.
            if isinstance(superseded, Add) and isinstance(change, Remove):
                superseded.claim.release()
            self._queue.append(change)
            self._weight += change.weight
            self.latest[change.short_key] = change
            if change.copy_id:
                self.by_copy[change.copy_id] = (*self.by_copy.get(change.copy_id, ()), change)
            if isinstance(change, Add) and self._keeps_claims and not self._guard.is_stalled:
                change.claim.hand_over()
            if is_urgent:
                self._is_urgent.set()
            if not (self._has_thread and self._has_work.is_set()):
                self._wake()
        if is_exiting() or not self._has_thread:
            self.flush()

    def flush(self) -> None:
        """Wait until what is queued now has been written, or the disk has stalled."""
        for last in list(self._queue)[-1:]:
            with self._lock:
                self._is_urgent.set()
                self._wake()
            while last in self._queue and not self._guard.is_stalled:
                if self._has_thread:
                    self._clock.sleep(0.001)
                else:
                    self._write_some()

    def _wake(self) -> None:
        """Under the lock."""
        self._at_exit.arm()
        self._has_work.set()
        if not self._has_thread:
            self._has_thread = try_thread(self._work) is not None

    def _work(self) -> None:
        while self._has_work.wait(_IDLE_SECONDS) or not self._retire():
            if len(self._queue) < _MOST_AT_ONCE and not self.has_backlog:
                self._is_urgent.wait(_GATHER_FOR)
            self._is_urgent.clear()
            if self._guard.is_stalled:  # another process has found that out, and this one need not get stuck too
                self._clock.sleep(0.1)
                continue
            cores.follow()
            try:
                self._write_some()
            except Exception:  # or the queue would never move again
                log.exception("steadyfs: a change to the cache was lost")
            with self._lock:
                if not self._queue:
                    self._has_work.clear()

    def _retire(self) -> bool:
        with self._lock:
            if not self._queue:
                self._has_thread = False
                self._at_exit.disarm()
            return not self._has_thread

    def _write_some(self) -> None:
        with self._one_at_a_time:
            with self._lock:
                first = itertools.islice(self._queue, _MOST_AT_ONCE)
                groups = deque(list(group) for _, group in itertools.groupby(first, _batch_of))
            while groups:
                alike = groups.popleft()  # so that its bytes are freed as it leaves the queue
                try:
                    self._apply(partial(self._make, alike))
                finally:
                    self._finish(alike)

    def _make(self, changes: list[Change], store: Store) -> None:
        adds = []
        for change in changes:
            if isinstance(change, Add):
                adds.append(change)
            elif isinstance(change, Touch):
                store.touch(change.entry)
            elif isinstance(change, Remove):
                store.remove(change.entry, spares_held_copy=isinstance(change, Retire))
        if adds:
            self._add(store, adds)

    def _add(self, store: Store, adds: list[Add]) -> None:
        """Under one lock and in one write while there is plenty of room."""
        if len(adds) == 1:
            adds[0].is_stored = self._admission.add(store, adds[0].new, adds[0].evict_now)
            return
        new_entries = [add.new for add in adds]
        if sum(len(new.data) for new in new_entries) > store.pack_size // 4:
            middle = len(adds) // 2
            self._add(store, adds[:middle])
            self._add(store, adds[middle:])
        elif store.add_or_lack(new_entries):
            for add in adds:
                self._add(store, [add])
        else:
            for add in adds:
                add.is_stored = True

    def _finish(self, changes: list[Change]) -> None:
        with self._lock:
            for change in changes:
                if isinstance(change, Add):
                    change.claim.release()
                    change.is_stored = bool(change.is_stored)
                if self.latest.get(change.short_key) is change:
                    del self.latest[change.short_key]
                if change.copy_id:
                    self._forget_first(change.copy_id)
                self._weight -= change.weight
                self._queue.popleft()

    def _forget_first(self, copy_id: str) -> None:
        if rest := self.by_copy[copy_id][1:]:
            self.by_copy[copy_id] = rest
        else:
            del self.by_copy[copy_id]

    @contextlib.contextmanager
    def _without_claims(self) -> Iterator[None]:
        """Other processes had better fetch a file again than wait for an eviction."""
        self._keeps_claims = False
        try:
            self._release_claims()
            yield
        finally:
            self._keeps_claims = True

    def _release_claims(self) -> None:
        for change in list(self._queue):
            if isinstance(change, Add):
                change.claim.release()


def _batch_of(change: Change) -> object:
    """Neighbours with the same answer are made together."""
    return change if change.copy_id else type(change)
