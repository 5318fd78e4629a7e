"""How many files a server can bear at once.

Errors that strike at random must not slow the job down, so failing is not reason enough to back off. The limit
is cut only when opens fail clearly more often above some number of open files than below it.
"""

from .._base.options import MOST_OPEN

NUMBERS = 4 + 2 * (MOST_OPEN + 1)
_LIMIT, _GROWTH, _SAMPLES, _HIGHEST = range(4)
_START = 16
_MEMORY = 512  # opens after which the counts are halved
# After a cut the limit grows by this much a success, and 2% faster each time: one trial in about a hundred opens.
_CAUTIOUS = 1 / 400


class Load:
    """Shared between processes without a lock: a lost update only blurs an estimate."""

    def __init__(self, numbers: "memoryview[float]") -> None:
        self._state = numbers[:4]
        self._tries = numbers[4:][: MOST_OPEN + 1]
        self._failures = numbers[4:][MOST_OPEN + 1 :]

    @property
    def limit(self) -> int:
        return int(self._state[_LIMIT]) or _START

    def restart(self) -> None:
        self._decay(0)
        self._state[_LIMIT], self._state[_GROWTH] = _START, 1

    def record(self, level: int, failed: bool) -> None:
        """Count an attempt that began with `level` files open, its own included."""
        state = self._state
        self._tries[level] += 1
        state[_SAMPLES] += 1
        if level > state[_HIGHEST]:
            state[_HIGHEST] = level
        if failed:
            self._failures[level] += 1
            bearable = self._bearable()
            if 0 < bearable < level:
                # A little lower still: the server hears of a close late, and so counts more than we do.
                state[_LIMIT], state[_GROWTH] = min(state[_LIMIT], bearable - bearable // 6), _CAUTIOUS
        elif 2 * level >= state[_LIMIT]:  # a limit that is not in use has not been shown to be bearable
            state[_LIMIT] = min(state[_LIMIT] + state[_GROWTH], MOST_OPEN)
            state[_GROWTH] = min(state[_GROWTH] * 1.02, 1)
        if state[_SAMPLES] >= _MEMORY:
            self._decay(0.5)

    def _bearable(self) -> int:
        """The level that best splits the failures, by a two-proportion z-test; 0 if none does."""
        top = int(self._state[_HIGHEST]) + 1
        tries, failures = self._tries[:top].tolist(), self._failures[:top].tolist()
        all_tries, all_failures = sum(tries), sum(failures)
        rate = all_failures / max(all_tries, 1)
        # z squared. Less proof is needed where load has just been found to be the cause.
        best, best_score = 0, 12.0 if self._state[_GROWTH] == 1 or rate > 0.1 else 5.0
        low_tries = low_failures = 0.0
        for level in range(1, top - 1):
            low_tries += tries[level]
            low_failures += failures[level]
            high_tries, high_failures = all_tries - low_tries, all_failures - low_failures
            if low_tries < 1 or high_failures < 2 or high_tries < 1 or not 0 < rate < 1:
                continue
            low, high = low_failures / low_tries, high_failures / high_tries
            score = (high - low) ** 2 / (rate * (1 - rate) * (1 / low_tries + 1 / high_tries))
            if high > 2 * low + 0.04 and score > best_score:
                best, best_score = level, score
        # Where failures set in gradually, the best split lies partway up the slope.
        while best > 1 and failures[best] > tries[best] * (2 * sum(failures[:best]) / (sum(tries[:best]) + 1) + 0.03):
            best -= 1
        return best

    def _decay(self, factor: float) -> None:
        self._state[_SAMPLES] = 0
        for level in range(int(self._state[_HIGHEST]) + 1):
            self._tries[level] *= factor
            self._failures[level] *= factor
