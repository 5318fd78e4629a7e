"""Running a request on fsspec's event loop, for a thread that waits for it."""

import asyncio
import errno
import threading
from collections.abc import Coroutine
from typing import Any

from fsspec.asyn import get_loop

from .. import faults
from ..attempt import Attempt, Cancelled
from .generic import patience


def wait_for[T](coroutine: Coroutine[Any, Any, T], attempt: Attempt) -> T:
    """Unlike a system call, a request can be ended, which frees its connection."""
    loop = get_loop()
    request = _Request(coroutine)
    loop.call_soon_threadsafe(request.start)
    try:
        while not request.finished.acquire(timeout=0.1):
            if attempt.is_over:
                raise Cancelled
            if attempt.silent_for > patience(attempt):
                raise faults.failure(errno.ETIMEDOUT)
    except BaseException:
        loop.call_soon_threadsafe(request.cancel)
        raise
    return request.result()


class _Request[T]:
    """What `run_coroutine_threadsafe` gives, without its second future, whose locking is slow for small files."""

    _task: asyncio.Task[T]

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._coroutine = coroutine
        self.finished = threading.Lock()
        self.finished.acquire()

    def start(self) -> None:
        self._task = asyncio.create_task(self._coroutine)
        self._task.add_done_callback(self._finish)

    def cancel(self) -> None:
        self._task.cancel()

    def result(self) -> T:
        if self._task.cancelled():  # by the program, which shares the loop
            raise faults.failure(errno.ECANCELED)
        return self._task.result()

    def _finish(self, task: asyncio.Task[T]) -> None:
        if not task.cancelled():
            task.exception()  # or asyncio would log one that nobody waits for any more, with its secrets
        self.finished.release()
