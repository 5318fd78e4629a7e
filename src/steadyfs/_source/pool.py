"""Daemon threads for one source. ThreadPoolExecutor would hang the process's exit behind a stuck call."""

import sys
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any

from .._base import cores
from .._base.threads import new_lock, try_thread
from .call import Call

_IDLE_SECONDS = 5
#: Threads that only waiting readers may use, so that they never queue behind read-ahead.
_FOR_URGENT = 64
_NARROWEST = 16
_PACE = 5000  # calls a second: about what one process can finish


class Pool:
    def __init__(self, run: Callable[[Call[Any]], None], width: int) -> None:
        self._widest = width
        self.width = min(width, _NARROWEST)  # threads for background calls
        self._quickest = 0.0
        self.last_taken = 0.0
        self._run = run
        self._lock = new_lock(self)
        self._urgent: deque[Call[Any]] = deque()
        self._background: deque[Call[Any]] = deque()
        self._idle: list[threading.Lock] = []
        self._threads = 0
        self._in_background = 0
        self._waking = False

    @property
    def has_threads(self) -> bool:
        """False at exit: Python 3.12.1 starts none in atexit handlers, and after those no daemon thread runs."""
        return self._threads > 0 and not sys.is_finalizing()

    def submit(self, call: Call[Any]) -> None:
        with self._lock:
            queue = self._urgent if call.urgent else self._background
            while queue and queue[0].over:  # given up on while every thread was stuck
                queue.popleft()
            queue.append(call)
            self._wake()

    def note_duration(self, seconds: float) -> None:
        """Keep as many calls under way as hide the source's latency. More would only fight over the GIL."""
        self._quickest = min(seconds, self._quickest * 1.002) or seconds
        self.width = min(max(int(self._quickest * _PACE), _NARROWEST), self._widest)

    def promote(self, call: Call[Any]) -> None:
        with self._lock:
            call.urgent = True
            if not call.attempts and call in self._background:
                self._background.remove(call)
                self._urgent.append(call)
                self._wake()

    def wake_another(self) -> None:
        """For a call that is not taken up. The thread that was woken for it may be held up in a finaliser."""
        with self._lock:
            self._waking = False
            self._wake()

    def _wake(self) -> None:
        """Get one more thread going. It wakes the next, so that a burst of calls costs the caller one hand-off."""
        if self._waking or not (self._urgent or (self._background and self._in_background < self.width)):
            return
        if self._idle:
            self._idle.pop().release()
        elif self._threads < self._widest + _FOR_URGENT:
            if not try_thread(self._work):
                return  # those that exist will get to it, or else the caller
            self._threads += 1
        else:
            return
        self._waking = True

    def _work(self) -> None:
        cores.run_as_batch()
        core: int | None = -1  # unknown: it has the cores of whichever thread started it
        bell = threading.Lock()
        bell.acquire()
        woken, background = True, False
        while True:
            with self._lock:
                self._in_background -= background
                self._waking &= not woken
                background = not self._urgent and bool(self._background) and self._in_background < self.width
                call = self._background.popleft() if background else self._urgent.popleft() if self._urgent else None
                self._in_background += background
                if call is None:
                    self._idle.append(bell)
                else:
                    self._wake()
            woken = call is None
            if call is not None:
                self.last_taken = monotonic()
                if call.core != core:
                    cores.bind(core := call.core)
                try:
                    self._run(call)
                except BaseException as error:  # or the caller would wait on, and the pool miscount its threads
                    call.finish(error=error)
                call = None  # an idle thread must not keep a file's bytes alive
            elif not bell.acquire(timeout=_IDLE_SECONDS):
                with self._lock:
                    if not bell.acquire(blocking=False):
                        self._idle.remove(bell)
                        self._threads -= 1
                        return
