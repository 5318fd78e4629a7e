"""The deadlines of one unfinished task, kept by the thread that waits for it: warn, hedge, and in the end give up."""

import errno
from collections.abc import Callable
from typing import TYPE_CHECKING

from .._base.errors import SourceUnavailableError
from .._base.text import printable, span
from . import faults
from .attempt import LOCAL, QUEUED, Attempt

if TYPE_CHECKING:
    from .source import Source


_MOST_HEDGES = 2
_REMIND_EVERY = 300
_UNWATCHED_AFTER = 2.0
#: By then, a disk that holds the task up has been found to stall, and a hedge goes past it.
_LOCAL_PATIENCE = 3.0


class Supervisor:
    def __init__(self, source: Source, attempt: Attempt) -> None:
        self._source = source
        self._attempt = attempt
        self._looked_at = attempt.history.failing_since or attempt.last_progress
        self._watching_since = 0.0
        self._hedges = 0
        self._hedged_at = 0.0
        self._is_counted = False

    def look(self) -> bool:
        """Whether a second try is now to race the first. Raises SourceUnavailableError to give up."""
        source = self._source
        attempt = self._attempt
        timeout = attempt.policy.timeout
        now = source.clock.monotonic()
        since = self._stalled_since(now)
        stalled_for = now - since
        if attempt.phase is LOCAL and self._hedges < _MOST_HEDGES:  # which says nothing about the mount
            return self._hedge_after(_LOCAL_PATIENCE, now)
        if stalled_for >= min(1, timeout / 4):
            source.health.doubt(attempt, since)
            if attempt.phase is QUEUED:
                source.pool.wake_another()
        if stalled_for >= timeout and not self._is_counted:
            self._is_counted = True
            source.counters.timeouts += 1
        if source.health.is_down:
            return False
        if stalled_for >= attempt.policy.give_up_after and source.health.answered_at > since:
            raise unavailable(source, attempt, f"got nowhere for {span(stalled_for)}, although the mount answers")
        if stalled_for < timeout:
            return False
        self._warn_of_stall()
        return attempt.phase is not QUEUED and self._hedge_after(timeout, now)

    def during_outage[T](self, substitute: Callable[[], T | None] | None) -> T | None:
        """What `substitute` gives, or None to go on waiting. Raises SourceUnavailableError to give up."""
        source = self._source
        attempt = self._attempt
        down_for = source.health.down_for(attempt)
        if not down_for:
            return None
        patience = attempt.policy.give_up_after
        message = (
            f"{source.label} has not answered for {span(down_for)} (reading {printable(attempt.display)}). Files that "
            f"this job has read are served from the cache; other reads wait (give_up_after = {span(patience)})."
        )
        source.warn("down", message, every=_REMIND_EVERY)
        value = substitute() if substitute else None
        if value is None and down_for >= patience:
            raise unavailable(
                source, attempt, f"the mount has been down for {span(down_for)}", "or raise give_up_after"
            )
        return value

    def _stalled_since(self, now: float) -> float:
        attempt = self._attempt
        if now - self._looked_at > _UNWATCHED_AFTER:  # nobody waited, or this process was suspended
            self._watching_since = now
        self._looked_at = now
        since = max(self._watching_since, attempt.history.failing_since or attempt.last_progress)
        if attempt.phase is QUEUED:  # a queue that moves is no stall
            return max(since, self._source.limiter.last_release, self._source.pool.last_taken)
        return since

    def _hedge_after(self, patience: float, now: float) -> bool:
        silent_for = now - max(self._attempt.last_progress, self._hedged_at)
        if self._hedges >= _MOST_HEDGES or silent_for < patience * 2**self._hedges:
            return False
        self._hedges += 1
        self._hedged_at = now
        self._attempt.hedge()
        self._attempt.debug("hedge", f"after {span(silent_for)} of silence")
        return True

    def _warn_of_stall(self) -> None:
        attempt = self._attempt
        state = "is waiting for one of max_open slots" if attempt.phase is QUEUED else "has got nowhere"
        stall = f"{printable(attempt.display)} {state} after {span(attempt.policy.timeout)}"
        self._source.warn("stall", f"{stall}, although {self._source.label} answers. Still trying.", every=60)


def unavailable(source: Source, attempt: Attempt, what: str, *more_advice: str) -> SourceUnavailableError:
    last = attempt.last_error or faults.failure(source.health.last_errno if source.health.is_down else errno.ETIMEDOUT)
    tries = "1 attempt" if attempt.tries == 1 else f"{attempt.tries} attempts"
    advice = ", ".join([faults.advice(last.errno), *more_advice])
    where = f"'{printable(attempt.display)}' on {source.label}"
    return SourceUnavailableError(last.errno, f"{last.strerror}: {where}: {what} ({tries}). {advice}.")
