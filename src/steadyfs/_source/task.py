"""One operation on a source, as its caller sees it."""

import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Final

from .._base.text import is_url, printable
from .attempt import LOCAL, Attempt, Cancelled
from .supervisor import Supervisor

if TYPE_CHECKING:
    from .source import Source


class Task[T]:
    """Like a Future. It does nothing until it is started or its result is asked for.

    One with no source is for a local disk. Its work is done by the thread that asks for the result.
    """

    def __init__(self, source: Source | None, work: Callable[[Attempt], T], attempt: Attempt) -> None:
        self._source = source
        self._work = work
        self.attempt: Final = attempt
        self._value: T | None = None
        self._error: BaseException | None = None
        self._is_started = False
        self._supervisor: Supervisor | None = None
        self._unfinished = [True]
        self._finished = threading.Lock()
        self._finished.acquire()

    def start(self) -> None:
        self._is_started = True
        if self._source:
            self._source.pool.submit(self)

    def done(self) -> bool:
        return self.attempt.is_over

    def exception(self) -> BaseException | None:
        """Without waiting."""
        return self._error

    def result(self, in_outage: Callable[[], T | None] | None = None) -> T:
        """Wait, with deadlines. While the mount is down, `in_outage` may supply the result."""
        if not self.attempt.is_over:
            try:
                self._wait(in_outage)
            finally:
                self.cancel()  # Ctrl-C, or given up
        if self.attempt.unlogged:
            self.attempt.log()
        error = self._error
        if error is None:
            return self._value  # type: ignore[return-value]
        self._error = Cancelled()  # the error's traceback is about to hold this task
        try:
            raise error
        finally:
            del error

    def cancel(self) -> None:
        """It takes no lock, so a finaliser may call it."""
        if not self.attempt.is_over:
            self._end(None, Cancelled())

    def promote(self) -> None:
        """A reader waits for it now."""
        if self._source and self.attempt.is_background:
            self._source.pool.promote(self)

    def supervise(self, in_outage: Callable[[], T | None] | None = None) -> None:
        """Keep its deadlines. Whoever waits for a task does this several times a second."""
        if self._source is None or self.attempt.is_over:
            return
        self.attempt.log()
        if self._supervisor is None:
            self._supervisor = Supervisor(self._source, self.attempt)
        try:
            if self._supervisor.look():
                self._source.pool.submit(self)
            self._ride_out_outage(self._source, in_outage)
        except OSError as error:
            self._end(None, error)

    def run(self) -> None:
        """On one of the pool's threads, and on several at once if it is hedged. The first to end wins."""
        if self.attempt.is_over:
            return
        self.attempt.enter(LOCAL)
        try:
            self._end(self._work(self.attempt), None)
        except Cancelled:
            self.cancel()
        except BaseException as error:
            self._end(None, error)

    def _wait(self, in_outage: Callable[[], T | None] | None) -> None:
        source = self._source
        if source is None:
            self.run()
            return
        self._ride_out_outage(source, in_outage)
        if self.attempt.is_over:
            return
        if self._is_started:
            self.promote()
        else:
            self.start()
        if not source.pool.has_threads:
            self._run_alone()
        interval = min(0.1, self.attempt.policy.timeout / 8)
        while not self._finished.acquire(timeout=interval):
            self.supervise(in_outage)

    def _ride_out_outage(self, source: Source, in_outage: Callable[[], T | None] | None) -> None:
        if source.health.is_down:
            value = Supervisor(source, self.attempt).during_outage(in_outage)
            if value is not None:
                self._end(value, None)

    def _run_alone(self) -> None:
        """It is still retried, but nothing can cut a stuck try short."""
        attempt = self.attempt
        if sys.is_finalizing() and is_url(attempt.path):  # its client's own threads have ended too
            name = printable(attempt.display)
            raise RuntimeError(f"Cannot read {name} while Python shuts down; use an atexit handler")
        attempt.go_alone()
        self.run()

    def _end(self, value: T | None, error: BaseException | None) -> None:
        """The first call wins."""
        try:
            self._unfinished.pop()
        except IndexError:
            return
        self._value = value
        self._error = error
        self.attempt.end()
        self._finished.release()
