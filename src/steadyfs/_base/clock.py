"""The time, and the one thread that does what is due at intervals."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from .threads import new_lock, try_thread


@dataclass(frozen=True, slots=True)
class Clock:
    """Every age and deadline in a runtime is taken from its clock, so a test can make time pass."""

    monotonic: Callable[[], float] = time.monotonic
    sleep: Callable[[float], None] = time.sleep
    time: Callable[[], float] = time.time


class Periodic:
    """An action that repeats for as long as it returns True, or `start` has been called since it last ran."""

    def __init__(self, timer: Timer, interval: float, action: Callable[[], bool]) -> None:
        self._timer = timer
        self._interval = interval
        self._action = action
        self._is_wanted = False
        self._is_active = False

    def start(self) -> None:
        """It is cheap, so call it on each use."""
        self._is_wanted = True
        if not self._is_active:
            self._is_active = True
            if not self._timer.schedule(self._run, time.monotonic()):
                self._is_active = False  # so the next call tries again

    def _run(self) -> float | None:
        self._is_wanted = False
        if not self._action():
            self._is_active = False  # first, so that a `start` sees either this, or is seen below
            if not self._is_wanted:
                return None
            self._is_active = True
        return time.monotonic() + self._interval


class Timer:
    """Its thread runs while anything is scheduled. An action must wait for no mount and no disk."""

    def __init__(self) -> None:
        self._lock = new_lock(self)
        self._due: dict[Callable[[], float | None], float] = {}
        self._has_thread = False
        self._wake_up = threading.Lock()
        self._wake_up.acquire()

    def every(self, interval: float, action: Callable[[], bool]) -> Periodic:
        return Periodic(self, interval, action)

    def schedule(self, action: Callable[[], float | None], when: float) -> bool:
        """The action returns when it is due again, if ever. False if no thread is to be had."""
        with self._lock:
            self._due[action] = when
            if not self._has_thread:
                self._has_thread = try_thread(self._run) is not None
            elif self._wake_up.locked():
                self._wake_up.release()
            return self._has_thread

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._due:
                    self._has_thread = False
                    return
                action = min(self._due, key=self._due.__getitem__)
                wait = self._due[action] - time.monotonic()
                if wait <= 0:
                    del self._due[action]
            if wait > 0:
                self._wake_up.acquire(timeout=wait)
            elif (when := action()) is not None:
                self.schedule(action, when)
