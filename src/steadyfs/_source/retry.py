"""Whether to try again after an error, and when. Nothing here reads a clock, sleeps or changes anything."""

import enum
import errno
from typing import NamedTuple

from .._base.options import Policy
from . import faults

#: Seconds that a file may keep failing while its mount answers.
FILE_PATIENCE = 28.0
_ANSWERS_IF_WITHIN = 3.0
_LONGEST_PAUSE = 1.0
_LONGEST_ASKED_PAUSE = 300.0
#: Tries before "not found" is final where it may be false, and where it has been; and the seconds for them.
LOOKS = 4
MORE_LOOKS = 10
_LOOK_FOR = 0.4


class RetryLater(OSError):
    """The server has said how long to wait before the next try."""

    ERRNO = errno.EBUSY

    def __init__(self, words: str, seconds: float) -> None:
        super().__init__(self.ERRNO, words)
        self.seconds = min(seconds, _LONGEST_ASKED_PAUSE)


class HealthSnapshot(NamedTuple):
    now: float
    answered_at: float  # 0 if the source has never answered this job
    is_down: bool


class History(NamedTuple):
    """A run of failures with no progress between them."""

    failures: int = 0
    failing_since: float = 0
    blamed_since: float = 0  # failing while the mount answers; only that counts against the file

    def after_failure(self, health: HealthSnapshot) -> History:
        mount_answers = not health.is_down and health.now - health.answered_at <= _ANSWERS_IF_WITHIN
        return History(
            failures=self.failures + 1,
            failing_since=self.failing_since or health.now,
            blamed_since=(self.blamed_since or health.now) if mount_answers else 0,
        )


class Retry(NamedTuple):
    after: float  # seconds, before jitter


class StayAway(NamedTuple):
    """Retry, but no sooner than the server has asked."""

    seconds: float


class GiveUp(enum.Enum):
    LASTING = enum.auto()  # the error is the source's answer
    NEVER_ANSWERED = enum.auto()
    KEEPS_FAILING = enum.auto()


class RetryPolicy(NamedTuple):
    policy: Policy
    is_url: bool = False
    looks: int = 1  # tries before "not found" is final

    def decide(self, error: OSError, history: History, health: HealthSnapshot) -> Retry | StayAway | GiveUp:
        """`history` includes this failure. While the mount is down, it is for the waiting reader to give up."""
        failing_for = health.now - history.failing_since
        if not faults.is_transient(error, self.policy):
            return self._after_lasting_error(error, history.failures, failing_for)
        if self.is_url and not health.answered_at and error.errno in faults.UNREACHABLE:
            if failing_for >= self.policy.timeout / 2:
                return GiveUp.NEVER_ANSWERED
        elif history.blamed_since and health.now - history.blamed_since >= FILE_PATIENCE:
            return GiveUp.KEEPS_FAILING
        if isinstance(error, RetryLater) and error.seconds:
            return StayAway(error.seconds)
        return Retry(self._pause(history.failures) if history.failures > 1 else 0)

    def _after_lasting_error(self, error: OSError, failures: int, failing_for: float) -> Retry | GiveUp:
        """A typo must fail quickly, even where "not found" may be false."""
        if error.errno != errno.ENOENT or failures >= self.looks or failing_for >= _LOOK_FOR:
            return GiveUp.LASTING
        return Retry(self._pause(failures - LOOKS) if failures > LOOKS else 0)

    def _pause(self, steps: int) -> float:
        return min(0.001 * 1.6 ** min(steps, 20), self.policy.timeout / 4, _LONGEST_PAUSE)
