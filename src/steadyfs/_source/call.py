"""One operation on a source, shared by the thread that waits for it and the threads that attempt it."""

import threading
from collections.abc import Callable
from time import monotonic
from typing import Any, Generic, TypeVar

from .._base.options import Policy
from .writes import Watch

T = TypeVar("T")


class Cancelled(Exception):
    """The call's result is no longer wanted."""


class Superseded(Cancelled):
    """A large file is no longer the version that its reader began with."""


class Call(Generic[T]):
    result: T

    error: BaseException | None = None
    over = False  # finished or abandoned
    queued = True  # waiting for a thread or a slot, and so not for the source
    attempts = 0
    runners = 1  # more than one once a stalled attempt is being overtaken
    failure: OSError | None = None  # the last passing fault
    failures = 0  # in a row
    failing_since = 0.0
    blamed_since = 0.0  # failing while the mount answers
    overtaken = 0.0
    distrust = False  # the last bytes did not decode, so no cache on the way may answer
    core: int | None = None  # to run on
    late = False  # counted as a timeout
    opens = False  # it opens a file or a folder, and does not just ask about one
    alone = False  # no other thread can run, so the caller's does the work, and waits for no claim and no slot
    watch: Watch | None = None  # for writes to the file, while it is read ahead
    reserve: Callable[["Call[T]", int], None] | None = None
    on_done: Callable[["Call[T]"], None] | None = None

    def __init__(self, work: Callable[["Call[T]"], T], path: str, shown: str, policy: Policy, urgent: bool) -> None:
        self.work = work
        self.path = path
        self.shown = shown
        self.policy = policy
        self.urgent = urgent  # a reader is waiting; read-ahead and prewarm are not urgent
        self.heard = self.supervised = monotonic()
        #: What earlier attempts have read, by version and offset, so that a later one can resume.
        self.parts: dict[tuple[object, int], Any] = {}
        self.done = threading.Lock()
        self.done.acquire()
        self._furthest = 0
        self._unfinished = [True]

    def stir(self) -> None:
        """Note that the source answered a step of this attempt. Deadlines are on progress, not on the total."""
        if self.over:
            raise Cancelled
        self.heard = monotonic()

    def make_room(self, size: int) -> None:
        """Before reading this much into memory. Raises Cancelled if a background call's budget has no room."""
        if (reserve := self.reserve) is not None:
            reserve(self, size)

    def keep(self, key: tuple[object, int], part: Any) -> None:
        """Hold on to data that no later attempt has to read again."""
        self.stir()
        self.parts.setdefault(key, part)
        self.reach(len(self.parts))

    def reach(self, extent: int) -> None:
        """Getting further than any attempt before is progress. Starting over on a file that keeps changing is not."""
        if extent > self._furthest:
            self._furthest, self.failing_since = extent, 0.0

    def drop_parts(self, but_for: object) -> None:
        for key in list(self.parts):
            if key[0] != but_for:
                self.parts.pop(key, None)

    def finish(self, result: Any = None, error: BaseException | None = None) -> None:
        """The first attempt to end wins."""
        try:
            self._unfinished.pop()
        except IndexError:
            return
        self.result, self.error, self.over = result, error, True
        self.parts = {}
        self.done.release()
        if self.on_done is not None:
            self.on_done(self)

    def cancel(self) -> None:
        if not self.over:
            self.finish(error=Cancelled())
