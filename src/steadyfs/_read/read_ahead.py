"""Read-ahead: files that are fetched on a hint, and held until they are read, bounded in number, bytes and age."""

import itertools
import math
import sys
from collections.abc import Iterable
from typing import Any

from .._base.clock import Clock, Timer
from .._base.threads import new_lock
from .._cache.copies import RANGE
from .._cache.entry import SMALL, Part
from .._source.attempt import Attempt, Cancelled
from .._source.backend import WHOLE_LIMIT, Span, Version
from .._source.handle import Handle
from .._source.source import Source
from .._source.writes import Watch
from .hits import SAMPLE
from .items import FileItem, Item, LargeFile, Result
from .look_ups import Answer, LookUpItem
from .pixels import ScaledItem
from .reader import Reader
from .repeats import Repeats
from .routing import LOOK_UPS, Question, Target
from .window import Started, Window
from .written import Written

MOST_BYTES = 128 << 20
MOST_FILES = 512
MOST_HINTS = 100_000
#: Seconds for which a result is held. After that the file is checked again, like any other.
SHELF_LIFE = 30.0
_IDLE_AFTER = 2.0


class _Hint(FileItem):
    def __init__(self, target: Target, position: int, head: int | None) -> None:
        super().__init__(target)
        self.is_watched = target.route.mount is not None
        self.position = position  # among all hints
        self._head = head
        if head is not None and head < WHOLE_LIMIT:
            self.whole_limit = SMALL
        if head and target.route.mount:
            self.handle = Handle()

    def fetch(self, source: Source, attempt: Attempt) -> Result[bytes | LargeFile]:
        result = super().fetch(source, attempt)
        if self._head and self.handle and isinstance(result.value, LargeFile) and isinstance(result.keep, Part):
            self.handle.version = result.version
            head = source.fetch(attempt, Span(0, self._head + -self._head % RANGE)).data
            assert isinstance(head, bytes)
            result.keep = result.keep._replace(data=head)
            result.handle = self.handle
        return result


class _HasChanged(Item[bool]):
    """Whether a file is no longer as it was read ahead."""

    def __init__(self, target: Target, version: Version, value: bytes | LargeFile) -> None:
        self.target = target
        self._tag = version.tag
        self._beginning = value[: SAMPLE.end] if isinstance(value, bytes) else None

    def fetch(self, source: Source, attempt: Attempt) -> Result[bool]:
        checked = source.check(attempt, None if self._beginning is None else SAMPLE)
        return Result(checked.version.tag != self._tag or checked.sample not in (None, self._beginning))


class ReadAhead:
    """Files go by their names in the cache."""

    def __init__(self, reader: Reader, written: Written, clock: Clock, timer: Timer) -> None:
        self._reader = reader
        self._written = written
        self._clock = clock
        self._lock = new_lock(self)
        self._window = self._new_window()
        self._expiry = timer.every(1, self._expire)
        self.repeats = Repeats()
        self._positions = itertools.count()
        self._last_taken = -1  # a position
        self._last_used_at = 0.0
        self._unwanted: list[bytes] = []
        self._withheld: dict[int, set[bytes]] = {}  # by the id of their owner
        #: Whether any file is hinted and not yet read.
        self.is_active = False

    @property
    def bytes_held(self) -> int:
        return self._window.bytes_held

    def hint(self, targets: Iterable[Target], head: int | None = None, is_guess: bool = False) -> None:
        """These are read or looked up next, in this order. `head` is how much of a large file will be read.

        Unless it is a scan's guess, a look-up is one of a sample's.
        """
        with self._lock:
            self._discard_unwanted()
            remote = (target for target in targets if target.route.source)
            wanted = itertools.islice(remote, max(MOST_HINTS - self._window.waiting, 0))
            self._window.add((target.cache_name, self._item(target, head, is_guess)) for target in wanted)
            self._note_use()
        if self.is_active:
            self._expiry.start()

    def has(self, target: Target) -> bool:
        return self._window.get(target.cache_name) is not None

    def take_answer(self, target: Target) -> Result[Answer] | None:
        """Like `take`, for a look-up."""
        started = self._take(target.cache_name)
        if started is None:
            return None
        try:
            result: Result[Answer] = self._reader.wait(started.item, started.task)
        except Cancelled, PermissionError:
            return None
        result.watch = started.task.attempt.watch
        return result if result.is_hit or result.watch is None or result.watch.is_quiet() else None

    def take(self, target: Target) -> Result[Any] | None:
        """What was read ahead, unless this machine has written the file since. Each result is handed out once."""
        started = self._take(target.cache_name)
        source = target.route.source
        if started is None or source is None:
            return None
        watch = started.task.attempt.watch
        try:
            result = self._reader.wait(started.item, started.task)
        except Cancelled:
            return None
        except FileNotFoundError, PermissionError, NotADirectoryError, IsADirectoryError:
            if watch and not watch.is_quiet():
                return None
            raise
        if watch and self._may_be_outdated(target, result, watch):
            self._reader.forget(target)
            return None
        source.counters.read_ahead += 1
        result.watch = watch
        return result

    def drop(self, names: Iterable[bytes]) -> None:
        """These will not be read after all. It takes no lock, so a finaliser may call it."""
        self._unwanted.extend(names)

    def withhold(self, owner: object, names: set[bytes]) -> None:
        """Until `offer`, whoever reads one of these files gets it fresh, and its hint stays."""
        self._withheld[id(owner)] = names
        self.repeats.clear()

    def offer(self, owner: object) -> None:
        self._withheld.pop(id(owner), None)

    def close(self) -> None:
        with self._lock:
            self._window.close()
            self._window = self._new_window()
            self.is_active = False

    def _item(self, target: Target, head: int | None, is_guess: bool) -> Item[Any]:
        if target.question is Question.OPEN:
            return _Hint(target, next(self._positions), head)
        if target.question not in LOOK_UPS:
            scaled = ScaledItem(target, self._reader)
            scaled.is_watched = target.route.mount is not None
            return scaled
        item = LookUpItem(target, None if is_guess else self._written)
        item.is_watched = target.route.mount is not None and target.route.mount.writable
        return item

    def _new_window(self) -> Window[bytes]:
        return self._reader.window(MOST_FILES, MOST_BYTES, skip=self._is_pointless)

    def _is_pointless(self, item: Item[Any]) -> bool:
        route = item.target.route
        if route.source and route.source.health.is_down:
            return True
        if not item.is_checkable:
            return item.is_watched and sys.platform != "linux"
        return route.policy.revalidate == math.inf and self._reader.hits.is_there(item)

    def _take(self, name: bytes) -> Started | None:
        """None also if it failed with nobody waiting, or is too old."""
        if self._withheld and self._is_withheld(name):
            return None
        with self._lock:
            if self._window.waiting:
                self._follow_reader(name)
            if self._unwanted:
                self._discard_unwanted()
            started = self._window.take(name)
            self._note_use()
        if started and (started.task.exception() or self._last_used_at - started.at > SHELF_LIFE):
            started.task.cancel()
            return None
        return started

    def _may_be_outdated(self, target: Target, result: Result[bytes | LargeFile], watch: Watch) -> bool:
        """Where the watch cannot tell, check again. In an outage, any copy that the job has read will do."""
        if result.version is None or watch.is_quiet():
            return False
        if watch.saw_write() or not result.version.trusted:
            return True
        task = self._reader.task(_HasChanged(target, result.version, result.value))
        return task.result(in_outage=lambda: Result(False)).value

    def _is_withheld(self, name: bytes) -> bool:
        return any(name in names for names in list(self._withheld.values()))

    def _follow_reader(self, name: bytes) -> None:
        """Let go of the files that the reader has skipped, so that those which wait for their turn get it."""
        hint = self._window.get(name)
        if not isinstance(hint, _Hint):
            return
        step = hint.position - self._last_taken
        self._last_taken = hint.position
        if not 0 < step <= MOST_FILES:  # a single look at a file far ahead is no skip
            return
        # Threads, and a sample's several files, come in any order.
        keep_from = hint.position - self._window.started // 4
        for earlier_name, earlier in self._window.items():
            if not isinstance(earlier, _Hint):
                continue
            if earlier.position >= keep_from:
                break
            if not self._is_withheld(earlier_name):
                self._unwanted.append(earlier_name)

    def _discard_unwanted(self) -> None:
        self._window.discard([self._unwanted.pop() for _ in range(len(self._unwanted))])

    def _note_use(self) -> None:
        self._last_used_at = self._clock.monotonic()
        self.is_active = len(self._window) > 0

    def _expire(self) -> bool:
        """Let go of what nobody came for."""
        if not self._lock.acquire(blocking=False):  # its holder may be waiting for the cache's disk
            return True
        try:
            self.repeats.clear()
            self._discard_unwanted()
            idle_for = self._clock.monotonic() - self._last_used_at
            if idle_for > SHELF_LIFE:
                self.close()
            self._window.discard(self._window.started_before(self._clock.monotonic() - SHELF_LIFE))
            self.is_active = len(self._window) > 0
        finally:
            self._lock.release()
        if self.is_active or idle_for < _IDLE_AFTER:
            return True
        self._reader.writes.close()
        return False
