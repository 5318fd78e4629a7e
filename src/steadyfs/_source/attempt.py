"""A task as its work and the backend see it: what is asked for, how it has gone so far, and how to report progress."""

import enum
import logging
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .._base.clock import Clock
from .._base.job import log
from .._base.options import Policy
from .._base.text import printable
from .handle import Handle
from .retry import History
from .writes import Watch

_NO_FAILURES = History()


class Cancelled(Exception):
    """The task's result is no longer wanted."""


class TooLarge(Exception):
    """The file is not below the attempt's `size_limit`, so it was not transferred."""


class Phase(enum.Enum):
    QUEUED = enum.auto()  # waiting for a thread, a slot or a permit
    LOCAL = enum.auto()  # working on this machine, mostly in the cache
    REMOTE = enum.auto()  # waiting for the source, or for another reader that is


# Looking a member up on its class takes as long as a function call.
QUEUED, LOCAL, REMOTE = Phase


class PartKey(NamedTuple):
    version: object
    offset: int


class Resume:
    """What failed tries have transferred, so that the next one need not."""

    def __init__(self) -> None:
        self.parts: dict[PartKey, Any] = {}
        self.furthest = 0

    def keep_only(self, version: object) -> None:
        for key in list(self.parts):
            if key.version != version:
                self.parts.pop(key, None)


class Attempt:
    """A task's retries and hedges all share one. Others read its fields; only its methods write them."""

    def __init__(
        self,
        path: str,
        display: str,
        policy: Policy,
        clock: Clock,
        *,
        is_background: bool = False,
        watch: Watch | None = None,
        bypass_cache: bool = False,
        size_limit: float = math.inf,
        whole_limit: float = math.inf,
        handle: Handle | None = None,
    ) -> None:
        self.path = path
        self.display = display  # the path without credentials, as the caller spelled it
        self.policy = policy
        self.watch = watch  # for this machine's writes to the file; the backend begins it
        self.whole_limit = whole_limit  # a larger file is not fetched whole, but left to be read by range
        self.handle = handle
        self.bypass_cache = bypass_cache  # no cache on the way may answer
        self.is_background = is_background  # no reader waits for it
        self._size_limit = size_limit
        self._now = clock.monotonic
        self.last_progress = self._now()
        self.phase = QUEUED
        self.history = _NO_FAILURES
        self.tries = 0
        self.last_error: OSError | None = None  # the last transient one
        self.is_over = False  # finished or abandoned
        self.is_hedged = False  # so it must not wait for the claim of the try that it races
        #: No other thread can run, so the caller's does the work, and waits for no claim and no slot.
        self.is_alone = False
        self.core: int | None = None  # to run on
        self.unlogged: list[str] = []
        self._resume: Resume | None = None
        self._reserve: Callable[[Attempt, int], None] | None = None

    # For backends

    def progress(self) -> None:
        """Note that the source answered a step. Deadlines are on progress, and not on the total."""
        if self.is_over:
            raise Cancelled
        self.last_progress = self._now()

    @property
    def silent_for(self) -> float:
        return self._now() - self.last_progress

    def begin_transfer(self, size: int) -> None:
        if size >= self._size_limit:
            raise TooLarge
        self.reserve(size)

    def reserve(self, size: int) -> None:
        """Before reading this much into memory. Raises Cancelled if the task's window has no room."""
        if self._reserve is not None:
            self._reserve(self, size)

    @property
    def resume(self) -> Resume:
        if self._resume is None:
            self._resume = Resume()
        return self._resume

    def keep(self, key: PartKey, part: Any) -> None:
        """Hold on to data that no later try has to read again."""
        self.progress()
        parts = self.resume.parts
        parts.setdefault(key, part)
        self.advance_to(len(parts))

    def advance_to(self, extent: int) -> None:
        """Getting further than before ends a run of failures. Starting over on a file that keeps changing does not."""
        if extent > self.resume.furthest:
            self.resume.furthest = extent
            self.history = _NO_FAILURES

    # For the task, its source and its window

    def debug(self, event: str, detail: str = "") -> None:
        """The caller logs it later. A pool thread would wait for good if a signal handler had interrupted logging."""
        if log.isEnabledFor(logging.DEBUG):
            self.unlogged.append(f"{event} {printable(self.display)} {printable(detail)}".rstrip())

    def log(self) -> None:
        while self.unlogged:
            log.debug("%s", self.unlogged.pop(0))

    def enter(self, phase: Phase) -> None:
        self.phase = phase
        self.last_progress = self._now()

    def begin_try(self) -> None:
        self.tries += 1
        self.phase = REMOTE
        self.last_progress = self._now()

    def succeed(self) -> None:
        self.history = _NO_FAILURES
        self.phase = LOCAL
        self.last_progress = self._now()

    def fail(self, history: History, transient: OSError | None) -> None:
        self.history = history
        self.last_error = transient or self.last_error

    def draw_on(self, reserve: Callable[[Attempt, int], None]) -> None:
        self._reserve = reserve

    def run_on(self, core: int | None) -> None:
        self.core = core

    def promote(self) -> None:
        self.is_background = False

    def hedge(self) -> None:
        self.is_hedged = True

    def go_alone(self) -> None:
        self.is_alone = True

    def end(self) -> None:
        self.is_over = True
        self._resume = None
