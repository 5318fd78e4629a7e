"""Whether a mount is answering, as all of a job's processes see it, and the probe that finds out."""

import errno
import time
from collections.abc import Callable
from time import monotonic
from typing import Any

from .._base.board import ROWS
from .._base.pages import Page
from .._base.threads import new_lock, try_thread
from .call import Call, Cancelled

ANSWERED, DOWN_SINCE, _WATCHED, _PROBED, _ERRNO, CLOCK = range(6)
_TICK = 0.05
_PROBE_EVERY = 0.5
_LINGER = 2.0
# Each call to a mount that is down may stay in the kernel, and strike the server when it returns. So a job has a few
# permits for them, which are locks on its board. A process with many calls stuck from before takes none.
_ATTEMPT_PERMITS, _PROBE_PERMITS = 4, 8
_MOST_UNDER_WAY = 8


class Health:
    """A thread watches while the source is in use or down. It also beats for the slots that this process holds."""

    def __init__(
        self,
        page: Page,
        state: "memoryview[float]",
        probe: Callable[[Call[Any]], int | None],
        mounting: Callable[[], int],
        beat: Callable[[], bool],
        on_rest: Callable[[], None],
        on_return: Callable[[], None],
    ) -> None:
        self.state = state
        self.under_way: list[None] = []  # one for each of this process's attempts
        self._page = page
        self._mounting = mounting
        self._last_mounting = mounting()
        self._probe = probe
        self._beat = beat
        self._on_rest = on_rest
        self._on_return = on_return
        self._lock = new_lock(self)
        self._watching = False
        self._needed = 0.0
        self._doubted = 0.0
        self._about: Call[Any] | None = None  # gives the probe its folder and its settings

    @property
    def last_errno(self) -> int:
        return int(self.state[_ERRNO]) or errno.ETIMEDOUT

    def answer(self) -> None:
        self.state[ANSWERED] = monotonic()
        if self.state[DOWN_SINCE]:
            self.state[DOWN_SINCE] = self.state[_ERRNO] = 0
            self._on_return()

    def fail(self, code: int | None) -> None:
        self.state[_ERRNO] = code or 0

    def doubt(self, call: Call[Any], since: float) -> None:
        """`call` has got nowhere since `since`. Probe, and declare an outage if nothing answers for a timeout."""
        self._about, self._doubted = call, monotonic()
        self.watch()
        silent_since = max(since, self.state[ANSWERED])
        if not self.state[DOWN_SINCE] and self._doubted - silent_since >= call.policy.timeout:
            self.state[_WATCHED], self.state[DOWN_SINCE] = self._doubted, silent_since

    def down_for(self, call: Call[Any]) -> float:
        """Seconds since the outage began, or 0."""
        state = self.state
        if not state[DOWN_SINCE]:
            return 0
        self._about = call
        unwatched = monotonic() - state[_WATCHED] > 5 * _TICK
        self.watch()
        if unwatched:  # the mount may have come back since, so give a probe the time to say so
            until = monotonic() + min(call.policy.timeout, 1)
            while state[DOWN_SINCE] and monotonic() < until:
                time.sleep(0.005)
        since = state[DOWN_SINCE]
        return monotonic() - since if since else 0

    def wait_for_permit(self, call: Call[Any]) -> int | None:
        """A permit, to be given back after one attempt, or None once the mount is up."""
        call.queued = True
        try:
            while self.state[DOWN_SINCE]:
                permits = self._permits()[_PROBE_PERMITS:]
                if len(self.under_way) < _MOST_UNDER_WAY and (permit := self._take(permits)):
                    return permit
                if call.over:
                    raise Cancelled
                time.sleep(_TICK)
            return None
        finally:
            call.queued, call.heard = False, monotonic()

    def give_back(self, permit: int) -> None:
        self._page.unlock(permit)

    def _permits(self) -> range:
        """Those for probes, and then those for attempts. Calls that are stuck on a replaced mount count no more."""
        mounting, count = self._mounting(), _PROBE_PERMITS + _ATTEMPT_PERMITS
        if mounting != self._last_mounting:
            self._last_mounting, self.under_way = mounting, []
        return range(ROWS + mounting * count, ROWS + (mounting + 1) * count)

    def _take(self, permits: range) -> int | None:
        return next(filter(self._page.try_lock, permits), None)

    def watch(self) -> None:
        self._needed = monotonic()
        if not self._watching:
            with self._lock:
                if not self._watching:
                    self._watching = try_thread(self._watch) is not None

    def _watch(self) -> None:
        state = self.state
        while True:
            now, about = monotonic(), self._about
            busy = self._beat()
            if about and (state[DOWN_SINCE] or now - self._doubted < _PROBE_EVERY):
                state[_WATCHED] = now
                self._consider_probe(about, now)
                # An outage that no reader cares about any more is looked into by the next one.
                busy |= now - self._needed < 60
            with self._lock:
                if not busy and monotonic() - self._needed > _LINGER:
                    self._watching, self._about = False, None
                    self._on_rest()
                    return
            del about
            time.sleep(_TICK)

    def _consider_probe(self, about: Call[Any], now: float) -> None:
        timeout = about.policy.timeout
        if now - max(self.state[_PROBED], self.state[ANSWERED]) < min(_PROBE_EVERY, timeout / 8):
            return
        # On NFS a new probe returns no sooner than a stuck one, but elsewhere one request can be lost alone.
        # So each further one waits three times as long as the last, and together they span a long outage.
        permits = self._permits()[:_PROBE_PERMITS]
        if (permit := self._take(permits)) is None:
            return
        stuck = permits.index(permit)
        is_due = not stuck or now - self.state[_PROBED] >= timeout / 4 * 3 ** (stuck - 1)
        if is_due:
            self.state[_PROBED] = now
        if not (is_due and try_thread(self._run_probe, about, permit)):
            self.give_back(permit)

    def _run_probe(self, about: Call[Any], permit: int) -> None:
        try:
            code = self._probe(about)
        finally:
            self.give_back(permit)
        if code is None:
            self.answer()
        else:
            self.fail(code)
