"""Daemon threads for one source. ThreadPoolExecutor has no priorities, and would hang the exit behind a stuck task."""

import sys
import threading
from collections import deque
from typing import Any

from .._base import cores
from .._base.clock import Clock
from .._base.threads import new_lock, try_thread
from .attempt import QUEUED
from .task import Task

_IDLE_SECONDS = 5
#: Threads that only waiting readers may use, so that they never queue behind read-ahead.
_FOR_FOREGROUND = 64
_NARROWEST = 16
_PACE = 10_000  # tasks a second: about what one process can finish


class Pool:
    """Each thread pulls its next task itself, so a queue that is kept filled costs no hand-off."""

    def __init__(self, width: int, clock: Clock) -> None:
        self._widest = width
        self._width = min(width, _NARROWEST)  # threads for background tasks
        self._quickest = 0.0
        self._clock = clock
        self.last_taken = 0.0
        self._lock = new_lock(self)
        self._foreground: deque[Task[Any]] = deque()
        self._background: deque[Task[Any]] = deque()
        self._idle: list[threading.Lock] = []  # each wakes one thread
        self._threads = 0
        self._running_background = 0
        self._is_waking = False

    @property
    def has_threads(self) -> bool:
        """False after the last atexit handler, when no daemon thread runs."""
        return self._threads > 0 and not sys.is_finalizing()

    @property
    def busy_threads(self) -> int:
        return self._threads - len(self._idle)

    def submit(self, task: Task[Any]) -> None:
        with self._lock:
            queue = self._background if task.attempt.is_background else self._foreground
            while queue and queue[0].attempt.is_over:  # given up on while every thread was stuck
                queue.popleft()
            queue.append(task)
            self._wake()

    def promote(self, task: Task[Any]) -> None:
        with self._lock:
            task.attempt.promote()
            if task.attempt.phase is QUEUED and task in self._background:
                self._background.remove(task)
                self._foreground.append(task)
                self._wake()

    def wake_another(self) -> None:
        """For a task that is not taken up. The thread that was woken for it may be held up in a finaliser."""
        with self._lock:
            self._is_waking = False
            self._wake()

    def note_duration(self, seconds: float) -> None:
        """Keep as many tasks under way as hide the source's latency. More would only fight over the GIL."""
        self._quickest = min(seconds, self._quickest * 1.002) or seconds
        self._width = min(max(int(self._quickest * _PACE), _NARROWEST), self._widest)

    def _may_start_background(self) -> bool:
        return bool(self._background) and self._running_background < self._width

    def _wake(self) -> None:
        """Get one more thread going. It wakes the next, so that a burst of tasks costs the caller one hand-off."""
        if self._is_waking or not (self._foreground or self._may_start_background()):
            return
        if self._idle:
            self._idle.pop().release()
            self._is_waking = True
        elif self._threads < self._widest + _FOR_FOREGROUND and try_thread(self._work):
            self._threads += 1
            self._is_waking = True

    def _work(self) -> None:
        wake_up = threading.Lock()
        wake_up.acquire()
        while True:
            self._run_until_idle(wake_up)
            if not wake_up.acquire(timeout=_IDLE_SECONDS) and self._retire(wake_up):
                return

    def _run_until_idle(self, wake_up: threading.Lock) -> None:
        with self._lock:
            self._is_waking = False
            task, is_background = self._next_task(wake_up)
        while task is not None:
            cores.bind(task.attempt.core)
            task.run()
            with self._lock:
                self._running_background -= is_background
                task, is_background = self._next_task(wake_up)

    def _next_task(self, wake_up: threading.Lock) -> tuple[Task[Any] | None, bool]:
        """Under the lock: a task, and whether it counts against the width. With none, the thread is listed as idle."""
        is_background = not self._foreground
        if self._foreground:
            task = self._foreground.popleft()
        elif self._may_start_background():
            task = self._background.popleft()
            self._running_background += 1
        else:
            self._idle.append(wake_up)
            return None, False
        self.last_taken = self._clock.monotonic()
        self._wake()
        return task, is_background

    def _retire(self, wake_up: threading.Lock) -> bool:
        """False if the thread was woken at the last moment."""
        with self._lock:
            if wake_up.acquire(blocking=False):
                return False
            self._idle.remove(wake_up)
            self._threads -= 1
            return True
