"""How many files a server can bear at once.

Errors that strike at random must not slow the job down, so failing is not reason enough to back off. The limit
is cut only when opens fail clearly more often above some level, a number of open files, than below it.
"""

import ctypes

from .._base.options import MOST_OPEN

_START = 16
_MEMORY = 512  # opens after which the counts are halved
# After a cut the limit grows by this much a success, and 2% faster each time: one trial in about a hundred opens.
_CAUTIOUS = 1 / 400


class LimitState(ctypes.Structure):
    """Shared between processes without a lock: a lost update only blurs an estimate."""

    _fields_ = (
        ("limit", ctypes.c_double),
        ("growth", ctypes.c_double),
        ("samples", ctypes.c_double),
        ("highest_level", ctypes.c_double),
        ("tries", ctypes.c_double * (MOST_OPEN + 1)),  # by level
        ("failures", ctypes.c_double * (MOST_OPEN + 1)),
    )


class AdaptiveLimit:
    def __init__(self, state: LimitState) -> None:
        self._state = state
        self._tries = state.tries
        self._failures = state.failures

    @property
    def limit(self) -> int:
        return int(self._state.limit) or _START

    def restart(self) -> None:
        self._decay(0)
        self._state.limit = _START
        self._state.growth = 1

    def record(self, level: int, failed: bool) -> None:
        """Count a try that began with `level` files open, its own included."""
        state = self._state
        self._tries[level] += 1
        state.samples += 1
        if level > state.highest_level:
            state.highest_level = level
        if failed:
            self._failures[level] += 1
            bearable = self._bearable()
            if 0 < bearable < level:
                # A little lower still: the server hears of a close late, and so counts more than we do.
                state.limit = min(state.limit, bearable - bearable // 6)
                state.growth = _CAUTIOUS
        elif 2 * level >= state.limit:  # a limit that is not in use has not been shown to be bearable
            state.limit = min(state.limit + state.growth, MOST_OPEN)
            state.growth = min(state.growth * 1.02, 1)
        if state.samples >= _MEMORY:
            self._decay(0.5)

    def _bearable(self) -> int:
        """The level that best splits the failures, by a two-proportion z-test; 0 if none does."""
        levels = int(self._state.highest_level) + 1
        tries: list[float] = self._tries[:levels]
        failures: list[float] = self._failures[:levels]
        # Less proof is needed where load has just been found to be the cause.
        best = _best_split(tries, failures, is_suspected=self._state.growth != 1)
        # Where failures set in gradually, the best split lies partway up the slope.
        while best > 1:
            rate_below = sum(failures[:best]) / (sum(tries[:best]) + 1)
            if failures[best] <= tries[best] * (2 * rate_below + 0.03):
                break
            best -= 1
        return best

    def _decay(self, factor: float) -> None:
        self._state.samples = 0
        for level in range(int(self._state.highest_level) + 1):
            self._tries[level] *= factor
            self._failures[level] *= factor


def _best_split(tries: list[float], failures: list[float], is_suspected: bool) -> int:
    all_tries = sum(tries)
    all_failures = sum(failures)
    rate = all_failures / max(all_tries, 1)
    if not 0 < rate < 1:
        return 0
    best = 0
    best_score = 5.0 if is_suspected and rate <= 0.1 else 12.0  # z squared
    low_tries = low_failures = 0.0
    for level in range(1, len(tries) - 1):
        low_tries += tries[level]
        low_failures += failures[level]
        high_tries = all_tries - low_tries
        high_failures = all_failures - low_failures
        if low_tries < 1 or high_tries < 1 or high_failures < 2:
            continue
        low = low_failures / low_tries
        high = high_failures / high_tries
        score = (high - low) ** 2 / (rate * (1 - rate) * (1 / low_tries + 1 / high_tries))
        if high > 2 * low + 0.04 and score > best_score:
            best = level
            best_score = score
    return best
