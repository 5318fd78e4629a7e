"""`max_open` across all of a user's processes: a slot, which is a byte-range lock, for each file that may be open."""

import ctypes
import threading
from typing import NamedTuple

from .._base.clock import Clock
from .._base.options import MOST_OPEN
from .._base.shared_file import SharedFile
from .._base.threads import new_lock
from .adaptive_limit import AdaptiveLimit, LimitState
from .attempt import QUEUED, Attempt, Cancelled

_POLL = 0.001  # another process's release cannot wake us
_SWEEP_EVERY = 0.1
_STALLED_AFTER = 1.0
_STOPPED_AFTER = 3.0  # seconds without a heartbeat, at least
_FORGET_LIMIT_AFTER = 60


class _State(ctypes.Structure):
    _fields_ = (
        ("last_release", ctypes.c_double),
        ("reader_waited_at", ctypes.c_double),  # background tasks stand back for it
        ("slots_used", ctypes.c_double),  # the highest so far, plus one
        ("_padding", ctypes.c_char * 40),
        ("busy", ctypes.c_uint8 * MOST_OPEN),
        ("generations", ctypes.c_uint8 * MOST_OPEN),  # a slot's lock is `slot + MOST_OPEN * generation`
        ("heartbeats", ctypes.c_double * MOST_OPEN),
        ("limit", LimitState),
    )


SIZE = ctypes.sizeof(_State)
_BUSY = _State.busy.offset


def open_files(file: SharedFile) -> int:
    return sum(_State.from_buffer(file.memory).busy)


class _Waiter(NamedTuple):
    attempt: Attempt
    wake_up: threading.Event


class OpenLimiter:
    """The locks decide who holds a slot. The busy marks beside them only say which lock is worth trying."""

    def __init__(self, file: SharedFile, clock: Clock) -> None:
        self._file = file
        self._now = clock.monotonic
        self._state = _State.from_buffer(file.memory)
        self._busy = self._state.busy
        self._generations = self._state.generations
        self._heartbeats = self._state.heartbeats
        self._limit = AdaptiveLimit(self._state.limit)
        self._lock = new_lock(self)
        self._waiting: list[_Waiter] = []
        self._swept_at = 0.0
        self._used_at = self._now()
        #: For each lock that this process holds, how many files were open once it was taken.
        self.held: dict[int, int] = {}

    @property
    def last_release(self) -> float:
        """By any process."""
        return float(self._state.last_release)

    def acquire(self, attempt: Attempt) -> int:
        """Returns the slot's lock."""
        lock = None if self._waiting else self._take(attempt)
        return self._wait(attempt) if lock is None else lock

    def release(self, lock: int, failed: bool) -> None:
        level = self.held.pop(lock)
        generation, slot = divmod(lock, MOST_OPEN)
        if self._generations[slot] == generation:
            self._busy[slot] = 0
        self._file.unlock(lock)
        self._state.last_release = self._used_at = self._now()
        self._limit.record(level, failed)
        if self._waiting:
            self._wake_first()

    def beat(self, idle_after: float) -> bool:
        """Show that this process's slots are held by a running process. Returns whether it has had any lately."""
        now = self._now()
        for lock in list(self.held):
            self._heartbeats[lock % MOST_OPEN] = now
        return bool(self.held or self._waiting) or now - self._used_at < idle_after

    def _wait(self, attempt: Attempt) -> int:
        me = _Waiter(attempt, threading.Event())
        with self._lock:
            self._waiting.append(me)
        attempt.enter(QUEUED)
        try:
            while not attempt.is_over:
                is_first = self._first() is me
                if is_first:
                    self._sweep(attempt)
                    if (lock := self._take(attempt)) is not None:
                        return lock
                    if not attempt.is_background:
                        self._state.reader_waited_at = self._now()
                else:
                    self._wake_first()
                me.wake_up.wait(_POLL if is_first else 0.25)
                me.wake_up.clear()
            raise Cancelled
        finally:
            with self._lock:
                self._waiting.remove(me)
            self._wake_first()

    def _take(self, attempt: Attempt) -> int | None:
        now = self._now()
        state = self._state
        memory = self._file.memory
        if attempt.is_background and 0 <= now - state.reader_waited_at < 2 * _POLL:
            return None
        end = _BUSY + self._usable_slots(attempt, now)
        at = memory.find(b"\0", _BUSY, end)
        while at >= 0:
            slot = at - _BUSY
            lock: int = slot + MOST_OPEN * self._generations[slot]
            if self._file.try_lock(lock):
                self._heartbeats[slot] = now
                self._busy[slot] = 1
                if slot >= state.slots_used:
                    state.slots_used = slot + 1
                self.held[lock] = memory[_BUSY : _BUSY + int(state.slots_used)].count(1)
                if not attempt.is_background:
                    state.reader_waited_at = 0
                return lock
            at = memory.find(b"\0", at + 1, end)
        return None

    def _usable_slots(self, attempt: Attempt, now: float) -> int:
        state = self._state
        quiet_for = now - state.last_release
        was_in_use = state.last_release and 0 <= quiet_for < _FORGET_LIMIT_AFTER
        if not was_in_use and not any(self._busy):
            state.last_release = now
            self._limit.restart()
        elif quiet_for > _STALLED_AFTER and not attempt.is_background:
            return attempt.policy.max_open  # requests that are stalled put no load on the server
        return min(attempt.policy.max_open, self._limit.limit)

    def _sweep(self, attempt: Attempt) -> None:
        """Take back the slots of processes that were killed or stopped."""
        now = self._now()
        if now - self._swept_at < _SWEEP_EVERY:
            return
        self._swept_at = now
        for slot in range(int(self._state.slots_used)):
            silent_for = now - self._heartbeats[slot]
            if not self._busy[slot] or 0 <= silent_for < _SWEEP_EVERY:
                continue
            generation = self._generations[slot]
            lock = slot + MOST_OPEN * generation
            # A holder in another container shows only by its heartbeat.
            seems_stopped = silent_for > max(attempt.policy.timeout, _STOPPED_AFTER)
            if self._file.try_lock(lock):
                self._busy[slot] = 0
                self._file.unlock(lock)
            elif lock not in self.held and (seems_stopped or self._file.is_holder_stopped(lock)):
                # A stopped process keeps its lock, so the slot moves on to another one.
                self._generations[slot] = (generation + 1) % 256
                self._busy[slot] = 0

    def _first(self) -> _Waiter | None:
        with self._lock:
            return min(self._waiting, key=lambda waiter: waiter.attempt.is_background, default=None)

    def _wake_first(self) -> None:
        if first := self._first():
            first.wake_up.set()
