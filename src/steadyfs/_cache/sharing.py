"""Shared copies as the read path sees them. Like the rest of the cache they can fail, and these methods cannot."""

import io
import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from .._base.clock import Clock, Timer
from .._base.job import Job
from .._base.threads import try_thread
from .claims import Claim
from .copies import Found, Hold
from .entry import Copy, Part
from .store import Store
from .trees import Layout
from .writer import Add, Writer

if TYPE_CHECKING:
    from .cache import Cache

_NOTHING = Found(0, False)


class Sharing:
    def __init__(self, cache: Cache, writer: Writer, job: Job, clock: Clock, timer: Timer) -> None:
        self._cache = cache
        self._writer = writer
        self._job = job
        self._clock = clock
        self._last_store: Store | None = None
        self._closer = timer.every(1, self._close_files)

    def read_into(self, copy: Copy, buffer: memoryview, offset: int) -> int:
        """From the start of a range, as many whole ranges as the cache has."""
        queued, is_removed = self._queued(copy)
        for part in queued:
            if part.offset <= offset < part.offset + len(part.data):
                data = memoryview(part.data)[offset - part.offset :][: len(buffer)]
                buffer[: len(data)] = data
                return len(data)
        if is_removed:
            return 0
        found = self._cache.use(lambda store: self._note(store).copies.read_into(copy, buffer, offset)) or _NOTHING
        if found.is_damaged:
            self._cache.note_damage()
        return found.size

    def read(self, copy: Copy, start: int, end: int) -> bytes | None:
        """All of these ranges, or None."""
        data = bytearray(end - start)
        done = 0
        while done < len(data) and (size := self.read_into(copy, memoryview(data)[done:], start + done)):
            done += size
        return bytes(data) if done == len(data) else None

    def has(self, copy: Copy, start: int, end: int) -> bool:
        queued, is_removed = self._queued(copy)
        if any(part.offset <= start and end <= part.offset + len(part.data) for part in queued):
            return True
        return not is_removed and bool(self._cache.use(lambda store: self._note(store).copies.has(copy, start, end)))

    def is_complete(self, copy: Copy) -> bool:
        is_worth_asking_first = copy.size > 64 << 20
        return (is_worth_asking_first and self.is_sealed(copy)) or self.has(copy, 0, copy.size)

    def stored_size(self, copy: Copy) -> int:
        """How many of its bytes are on the disk."""
        return self._cache.use(lambda store: self._note(store).copies.stored_size(copy)) or 0

    def first_stored(self, copy: Copy) -> int:
        """The offset of the first range that the cache has; 0 if it has none."""
        return self._cache.use(lambda store: self._note(store).copies.first_stored(copy)) or 0

    def store(self, part: Part) -> Add | None:
        """Queue bytes that a reader has already, and make room for them at once."""
        new = part.entry(self._job.id, checked=0, used=self._clock.time())
        return self._cache.put(new, Claim(None, 0), evict_now=True, is_background=False)

    def reserve(self, copy: Copy) -> bool:
        """Wait until there is room for all of it, if there can be."""
        self._cache.store()
        self._cache.flush()
        add = self.store(Part(copy, reserves_all=True)) if copy.size <= self._cache.max_size else None
        self._cache.flush()
        return bool(add and add.is_stored)

    def is_sealed(self, copy: Copy) -> bool:
        if self._queued(copy)[1]:
            return False
        return self._cache.use(lambda store: self._note(store).copies.sealed(copy)) is not None

    def seal(self, copy: Copy, while_waiting: Callable[[], None] = lambda: None) -> bool:
        """Whether it is complete and sound, and so may be handed out. Of several processes, one verifies it."""
        if copy.id in self._writer.by_copy:
            self._cache.flush()
        while not self.is_sealed(copy) and self.has(copy, 0, copy.size):
            with self._cache.claim(copy.key_of_span(0, 0)) as claim:
                if not claim.is_contested or claim.is_holder_stopped():
                    if self._cache.use_detached(partial(_seal, copy), while_waiting):
                        self._cache.note_damage()
                    break
            while_waiting()
            self._clock.sleep(0.01)
        return self.is_sealed(copy)

    def open_sealed(self, copy: Copy) -> io.FileIO | None:
        return self._cache.use(lambda store: store.copies.open_sealed(copy)) if self.is_sealed(copy) else None

    def hold(self, copy: Copy) -> Hold | None:
        return self._cache.use(lambda store: store.copies.hold(copy.id))

    def link(self, copy: Copy, path: str) -> bool:
        """False also if the path is not on the cache's disk."""
        is_beside = self._cache.folder is not None and path.startswith(os.path.join(self._cache.folder, ""))
        return is_beside and bool(self._cache.use_detached(lambda store: store.link(copy, path)))

    def tree(self, layout: Layout) -> str | None:
        """A folder with these sealed copies in it, which stays while this job runs."""
        return self._cache.use_detached(lambda store: store.hold_tree(layout, self._job))

    def _queued(self, copy: Copy) -> tuple[list[Part], bool]:
        """The parts that this process has yet to write, and whether it removes what is on the disk before that."""
        parts: list[Part] = []
        for change in reversed(self._writer.by_copy.get(copy.id, ())):
            if not isinstance(change, Add):
                return parts, True
            if change.new.part:
                parts.append(change.new.part)
        return parts, False

    def _note(self, store: Store) -> Store:
        self._last_store = store
        self._closer.start()
        return store

    def _close_files(self) -> bool:
        """A copy that another process has evicted takes its room until it is closed, which can take a while."""
        store, self._last_store = self._last_store, None
        if store is not None:
            try_thread(store.copies.close_all().clear)
        return store is not None


def _seal(copy: Copy, store: Store) -> int:
    return 0 if store.copies.sealed(copy) else store.copies.seal(copy)
