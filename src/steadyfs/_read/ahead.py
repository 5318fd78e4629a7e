"""Read-ahead: calls started on a hint, held until their file is read, bounded in number, bytes and age."""

import itertools
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any, NamedTuple

from .._base import cores
from .._base.threads import new_lock, try_thread
from .._source.call import Call, Cancelled
from .._source.source import Source
from .routes import Target

MOST_BYTES = 128 << 20
MOST_FILES = 512
#: Seconds for which a result is held. After that the file is checked again, like any other.
SHELF_LIFE = 30.0
MOST_HINTS = 100_000
_IDLE_AFTER = 2.0
#: Larger files cost mostly work that needs no GIL, so they are best spread over the cores.
SMALL = 256 << 10


class Budget:
    """Memory for files whose size is known only once they are open."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lock = new_lock(self)
        self._held: dict[object, int] = {}
        self._total = 0
        self.typical = 1 << 20
        self.refusals = 0

    def has_room(self, calls: int) -> bool:
        """Whether one more call is likely to fit beside these."""
        return self._total + (calls - len(self._held) + 1) * self.typical <= self._limit or not calls

    def reserve(self, call: Call[Any], size: int) -> None:
        with self._lock:
            if call.reserve is None:  # released meanwhile
                return
            self.typical = max(size, self.typical * 3 // 4)
            total = self._total - self._held.get(call, 0) + size
            if call.over or (total > self._limit and total > size and not call.urgent):
                call.cancel()
                self.refusals += 1
                raise Cancelled
            self._total, self._held[call] = total, size

    def release(self, call: Call[Any]) -> None:
        with self._lock:
            call.reserve = None
            self._total -= self._held.pop(call, 0)


class _Hint(NamedTuple):
    target: Target
    position: int  # among all hints


class Ahead:
    def __init__(self, make_call: Callable[[Target, Source], Call[Any] | None], on_idle: Callable[[], None]) -> None:
        self._make_call = make_call
        self._on_idle = on_idle
        self._lock = new_lock(self)
        self._budget = Budget(MOST_BYTES)
        self._hints: OrderedDict[bytes, _Hint] = OrderedDict()
        self._calls: dict[bytes, tuple[Call[Any], float, _Hint]] = {}
        self._positions = itertools.count()
        self._last_taken = -1  # a position
        self._unwanted: list[bytes] = []
        self._tending = False
        self._last_used = 0.0
        self.pending = False
        #: The hints of each loader that is between batches. Whoever reads such a file then must get it fresh.
        self.withheld: dict[int, set[bytes]] = {}

    def hint(self, targets: Iterable[Target]) -> None:
        """These are read next, in this order."""
        with self._lock:
            self._drop_unwanted()
            for target in targets:
                if target.route.source and target.name not in self._calls and len(self._hints) < MOST_HINTS:
                    self._hints.setdefault(target.name, _Hint(target, next(self._positions)))
            self._start_more()

    def take(self, name: bytes) -> Call[Any] | None:
        """The call for this file, if one was started and has not failed. Each is handed out once."""
        if self.withheld and self._is_withheld(name):
            return None
        with self._lock:
            if self._unwanted:
                self._drop_unwanted()
            if self._hints:
                self._follow_reader(name)
            call = self._remove(name)
            self._start_more()
        return call if call and call.error is None else None

    def drop(self, names: Iterable[bytes]) -> None:
        """These will not be read after all. It takes no lock, so that a finaliser may call it."""
        self._unwanted.extend(names)

    def _is_withheld(self, name: bytes) -> bool:
        return any(name in names for names in list(self.withheld.values()))

    def _follow_reader(self, name: bytes) -> None:
        """Let go of the files that the reader has skipped, so that those which wait for their turn get it."""
        hint = self._calls[name][2] if name in self._calls else self._hints.get(name)
        if hint is None:
            return
        step, self._last_taken = hint.position - self._last_taken, hint.position
        if not 0 < step <= MOST_FILES:  # a single look at a file far ahead is no skip
            return
        keep_from = hint.position - len(self._calls) // 4  # threads, and a sample's several files, come in any order
        in_order = itertools.chain((started for _, _, started in self._calls.values()), self._hints.values())
        skipped = [old.target.name for old in itertools.takewhile(lambda old: old.position < keep_from, in_order)]
        self._unwanted += itertools.filterfalse(self._is_withheld, skipped)
        self._drop_unwanted()

    def _drop_unwanted(self) -> None:
        while self._unwanted:
            if call := self._remove(self._unwanted.pop()):
                call.cancel()

    def _remove(self, name: bytes) -> Call[Any] | None:
        self._hints.pop(name, None)
        call, started, _ = self._calls.pop(name, (None, 0.0, None))
        if call is None:
            return None
        self._budget.release(call)
        if monotonic() - started > SHELF_LIFE:
            call.cancel()
            return None
        return call

    def _start_more(self) -> None:
        now = self._last_used = monotonic()
        if self._budget.refusals:  # files that were larger than expected get back in line
            self._budget.refusals = 0
            for name, (refused, _, hint) in reversed(list(self._calls.items())):
                if isinstance(refused.error, Cancelled):
                    self._remove(name)
                    self._hints[name] = hint
                    self._hints.move_to_end(name, last=False)
        core = cores.current() if self._hints and self._budget.typical <= SMALL else None
        while self._hints and len(self._calls) < MOST_FILES and self._budget.has_room(len(self._calls)):
            name, hint = self._hints.popitem(last=False)
            target, source = hint.target, hint.target.route.source
            if source and (call := self._make_call(target, source)):
                call.reserve, call.core = self._budget.reserve, core if target.route.mount else None
                self._calls[name] = call, now, hint
                source.pool.submit(call)
        self.pending = bool(self._calls or self._hints)
        if self.pending and not self._tending:
            self._tending = try_thread(self._tend) is not None

    def _tend(self) -> None:
        """Let go of what nobody came for."""
        while True:
            time.sleep(1)
            with self._lock:
                self._drop_unwanted()
                stale = monotonic() - SHELF_LIFE
                for name in [name for name, (_, started, _) in self._calls.items() if started < stale]:
                    self._remove(name)
                if self._last_used < stale:
                    self._hints.clear()
                self.pending = bool(self._calls or self._hints)
                self._tending = self.pending or monotonic() - self._last_used < _IDLE_AFTER
                if not self._tending:
                    break
        self._on_idle()
