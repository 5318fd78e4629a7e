"""`max_open` across all of a user's processes: one byte-range lock for each file that may be open."""

import threading
from time import monotonic
from typing import Any

from .._base.options import MOST_OPEN
from .._base.pages import Page
from .._base.threads import new_lock
from . import load
from .call import Call, Cancelled

_TURNOVER, _URGENT, _TOP = range(3)
_BUSY, _GENERATIONS, _BEATS = 64, 64 + MOST_OPEN, 64 + 2 * MOST_OPEN
_LOAD = _BEATS + 8 * MOST_OPEN
SIZE = _LOAD + 8 * load.NUMBERS

_POLL = 0.001  # another process's release cannot wake us
_STALLED_AFTER = 1.0
_STOPPED_AFTER = 3.0  # seconds without a heartbeat, at least
_FORGET_LOAD_AFTER = 60


def open_files(page: Page) -> int:
    return page.memory[_BUSY:_GENERATIONS].count(1)


class Slots:
    """The locks decide who holds a slot. The busy marks beside them only say which lock is worth trying."""

    def __init__(self, page: Page) -> None:
        self._page = page
        self._memory = page.memory
        self._state = page.numbers(0, 3)
        self._beats = page.numbers(_BEATS, MOST_OPEN)
        self._load = load.Load(page.numbers(_LOAD, load.NUMBERS))
        self._lock = new_lock(self)
        self._waiting: list[tuple[Call[Any], threading.Event]] = []
        self._swept = 0.0
        self.held: dict[int, int] = {}  # lock number: how many files were open once it was taken

    @property
    def turnover(self) -> float:
        """When a holder in any process last got anywhere."""
        return self._state[_TURNOVER]

    @property
    def in_use(self) -> bool:
        return bool(self.held or self._waiting)

    def acquire(self, call: Call[Any]) -> int:
        number = None if self._waiting else self._take(call)
        if number is not None:
            return number
        me = (call, threading.Event())
        with self._lock:
            self._waiting.append(me)
        call.queued = True
        try:
            while not call.over:
                first = self._first()
                if first is me:
                    self._sweep(call)
                    if (number := self._take(call)) is not None:
                        return number
                    if call.urgent:
                        self._state[_URGENT] = monotonic()
                elif first:
                    first[1].set()
                me[1].wait(_POLL if first is me else 0.25)
                me[1].clear()
            raise Cancelled
        finally:
            call.queued, call.heard = False, monotonic()
            with self._lock:
                self._waiting.remove(me)
            self._wake()

    def release(self, number: int, failed: bool) -> None:
        level = self.held.pop(number)
        generation, slot = divmod(number, MOST_OPEN)
        if self._memory[_GENERATIONS + slot] == generation:
            self._memory[_BUSY + slot] = 0
        self._page.unlock(number)
        self._state[_TURNOVER] = monotonic()
        self._load.record(level, failed)
        if self._waiting:
            self._wake()

    def beat(self) -> None:
        """Show that this process's slots are held by a running process."""
        for number in list(self.held):
            self._beats[number % MOST_OPEN] = monotonic()

    def _take(self, call: Call[Any]) -> int | None:
        now, memory, state = monotonic(), self._memory, self._state
        if not call.urgent and 0 <= now - state[_URGENT] < 2 * _POLL:
            return None
        idle = not state[_TURNOVER] or not 0 <= now - state[_TURNOVER] < _FORGET_LOAD_AFTER
        if idle and memory.find(b"\1", _BUSY, _GENERATIONS) < 0:
            state[_TURNOVER] = now
            self._load.restart()
        # Requests that are stalled put no load on the server, so they keep no reader from the rest of max_open.
        stalled = call.urgent and now - state[_TURNOVER] > _STALLED_AFTER
        end = _BUSY + min(call.policy.max_open, MOST_OPEN if stalled else self._load.limit)
        at = memory.find(b"\0", _BUSY, end)
        while at >= 0:
            slot = at - _BUSY
            number = slot + MOST_OPEN * memory[_GENERATIONS + slot]
            if self._page.try_lock(number):
                self._beats[slot], memory[at] = now, 1
                if slot >= state[_TOP]:
                    state[_TOP] = slot + 1
                self.held[number] = memory[_BUSY : _BUSY + int(state[_TOP])].count(1)
                if call.urgent:
                    state[_URGENT] = 0
                return number
            at = memory.find(b"\0", at + 1, end)
        return None

    def _sweep(self, call: Call[Any]) -> None:
        """Take back the slots of processes that were killed or stopped."""
        now, memory = monotonic(), self._memory
        if now - self._swept < 0.1:
            return
        self._swept = now
        for slot in range(int(self._state[_TOP])):
            if memory[_BUSY + slot] and not 0 <= now - self._beats[slot] < 0.1:
                generation = memory[_GENERATIONS + slot]
                number = slot + MOST_OPEN * generation
                if self._page.try_lock(number):
                    memory[_BUSY + slot] = 0
                    self._page.unlock(number)
                elif number not in self.held and self._is_holder_stopped(number, call):
                    # A stopped process keeps its lock, so the slot moves on to another one.
                    memory[_GENERATIONS + slot], memory[_BUSY + slot] = (generation + 1) % 256, 0

    def _is_holder_stopped(self, number: int, call: Call[Any]) -> bool:
        """One in another container shows only by its heartbeat."""
        silent_for = monotonic() - self._beats[number % MOST_OPEN]
        return silent_for > max(call.policy.timeout, _STOPPED_AFTER) or self._page.is_holder_stopped(number)

    def _first(self) -> tuple[Call[Any], threading.Event] | None:
        with self._lock:
            return min(self._waiting, key=lambda waiter: not waiter[0].urgent, default=None)

    def _wake(self) -> None:
        if first := self._first():
            first[1].set()
