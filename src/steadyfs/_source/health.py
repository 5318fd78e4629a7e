"""Whether a mount is answering, as all of a job's processes see it, and the probe that finds out."""

import errno
from collections.abc import Callable

from .._base.clock import Clock, Timer
from .._base.mount_stats import MOST_PROCESSES, MountStats
from .._base.threads import try_thread
from .attempt import QUEUED, Attempt, Cancelled
from .retry import HealthSnapshot

_TICK = 0.05
_PROBE_EVERY = 0.5
#: An outage that no reader has cared about for this long is looked into by the next one.
_FORGET_AFTER = 60.0
# Each call to a mount that is down may stay in the kernel, and strike the server when it returns. So a job has a few
# permits for them, which are locks in its MountStats. A process with many calls stuck from before takes none.
_TRY_PERMITS = 4
_PROBE_PERMITS = 8
_MOST_UNDER_WAY = 8


class Health:
    def __init__(
        self,
        stats: MountStats,
        clock: Clock,
        timer: Timer,
        probe: Callable[[Attempt], int | None],
        mounting: Callable[[], int],
        on_return: Callable[[], None],
    ) -> None:
        #: This process's calls to the backend.
        self.under_way: list[Attempt] = []
        self._state = stats.health
        self._locks = stats.file
        self._clock = clock
        self._watcher = timer.every(_TICK, self._watch)
        self._probe = probe
        self._mounting = mounting
        self._last_mounting = mounting()
        self._on_return = on_return
        self._needed_at = 0.0
        self._doubted_at = 0.0
        self._about: Attempt | None = None  # gives the probe its folder and its settings

    @property
    def is_down(self) -> bool:
        return bool(self._state.down_since)

    @property
    def answered_at(self) -> float:
        return float(self._state.answered_at)

    @property
    def last_errno(self) -> int:
        return int(self._state.last_errno) or errno.ETIMEDOUT

    def snapshot(self) -> HealthSnapshot:
        return HealthSnapshot(self._clock.monotonic(), self.answered_at, self.is_down)

    def answer(self) -> None:
        state = self._state
        state.answered_at = self._clock.monotonic()
        if state.down_since:
            state.down_since = 0
            state.last_errno = 0
            self._on_return()

    def fail(self, code: int) -> None:
        self._state.last_errno = code

    def doubt(self, attempt: Attempt, since: float) -> None:
        """It has got nowhere since `since`. Probe, and declare an outage if nothing answers for a timeout."""
        state = self._state
        now = self._doubted_at = self._clock.monotonic()
        self._start_watching(attempt)
        silent_since = max(since, state.answered_at)
        if not state.down_since and now - silent_since >= attempt.policy.timeout:
            state.watched_at = now
            state.down_since = silent_since

    def down_for(self, attempt: Attempt) -> float:
        """Seconds since the outage began, or 0."""
        clock = self._clock
        if not self.is_down:
            return 0
        was_unwatched = clock.monotonic() - self._state.watched_at > 5 * _TICK
        self._start_watching(attempt)
        if was_unwatched:  # the mount may have come back since, so give a probe the time to say so
            until = clock.monotonic() + min(attempt.policy.timeout, 1)
            while self.is_down and clock.monotonic() < until:
                clock.sleep(0.005)
        since: float = self._state.down_since
        return clock.monotonic() - since if since else 0

    def wait_for_permit(self, attempt: Attempt) -> int | None:
        """A permit, to be given back after one try, or None once the mount is up."""
        attempt.enter(QUEUED)
        while self.is_down:
            permits = self._permits()[_PROBE_PERMITS:]
            if len(self.under_way) < _MOST_UNDER_WAY and (permit := self._take(permits)):
                return permit
            if attempt.is_over:
                raise Cancelled
            self._clock.sleep(_TICK)
        return None

    def give_back(self, permit: int) -> None:
        self._locks.unlock(permit)

    def _permits(self) -> range:
        """Those for probes, and then those for tries. Calls that are stuck on a replaced mount count no more."""
        mounting = self._mounting()
        if mounting != self._last_mounting:
            self._last_mounting = mounting
            self.under_way = []
        count = _PROBE_PERMITS + _TRY_PERMITS
        first = MOST_PROCESSES + mounting * count
        return range(first, first + count)

    def _take(self, permits: range) -> int | None:
        return next(filter(self._locks.try_lock, permits), None)

    def _start_watching(self, attempt: Attempt) -> None:
        self._about = attempt
        self._needed_at = self._clock.monotonic()
        self._watcher.start()

    def _watch(self) -> bool:
        now = self._clock.monotonic()
        if self._about is None or not (self.is_down or now - self._doubted_at < _PROBE_EVERY):
            return False
        self._state.watched_at = now
        self._probe_if_due(self._about, now)
        return now - self._needed_at < _FORGET_AFTER

    def _probe_if_due(self, about: Attempt, now: float) -> None:
        state = self._state
        timeout = about.policy.timeout
        if now - max(state.probed_at, state.answered_at) < min(_PROBE_EVERY, timeout / 8):
            return
        permits = self._permits()[:_PROBE_PERMITS]
        permit = self._take(permits)
        if permit is None:
            return
        # On NFS a new probe returns no sooner than a stuck one, but elsewhere one request can be lost alone.
        # So each further one waits three times as long as the last, and together they span a long outage.
        stuck = permits.index(permit)
        if not stuck or now - state.probed_at >= timeout / 4 * 3 ** (stuck - 1):
            state.probed_at = now
            if try_thread(self._run_probe, about, permit):
                return
        self.give_back(permit)

    def _run_probe(self, about: Attempt, permit: int) -> None:
        try:
            code = self._probe(about)
        finally:
            self.give_back(permit)
        if code is None:
            self.answer()
        else:
            self.fail(code)
