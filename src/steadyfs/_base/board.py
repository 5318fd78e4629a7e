"""One job's live record of one mount: its name, its health and a row of counters for each process."""

from .pages import Page

COUNTERS = (
    "hits",
    "misses",
    "outage_hits",
    "read_ahead",
    "bytes_from_cache",
    "bytes_from_source",
    "retries",
    "timeouts",
    "wait_seconds",
)
HITS, MISSES, OUTAGE_HITS, READ_AHEAD, BYTES_FROM_CACHE, BYTES_FROM_SOURCE, RETRIES, TIMEOUTS, WAIT_SECONDS = range(9)

ROWS = 256
_LABEL, _STATE = 512, 512  # bytes of label, and numbers of state
_FIRST_ROW = _LABEL + 8 * _STATE
SIZE = _FIRST_ROW + 8 * ROWS * len(COUNTERS)


class Board:
    def __init__(self, page: Page) -> None:
        self.page = page
        self.state = page.numbers(_LABEL, _STATE)
        self._rows = page.numbers(_FIRST_ROW, ROWS * len(COUNTERS))
        self._row: memoryview[float] | None = None

    @property
    def label(self) -> str:
        return self.page.memory[:_LABEL].rstrip(b"\0").decode(errors="replace")

    @label.setter
    def label(self, text: str) -> None:
        self.page.memory[:_LABEL] = text.encode()[:_LABEL].ljust(_LABEL, b"\0")

    def own_row(self) -> "memoryview[float]":
        """This process's counters. It adds to what an ended process left, so the job's sums lose nothing."""
        if self._row is None:
            number = next((number for number in range(ROWS) if self.page.try_lock(number)), 0)
            self._row = self._rows[number * len(COUNTERS) :][: len(COUNTERS)]
        return self._row

    def totals(self) -> dict[str, float]:
        sums = {name: sum(self._rows[i :: len(COUNTERS)]) for i, name in enumerate(COUNTERS)}
        return {name: total if name.endswith("seconds") else int(total) for name, total in sums.items()}


def add_up(boards: list[Board]) -> dict[str, float]:
    totals = [board.totals() for board in boards]
    return {name: sum(total[name] for total in totals) for name in COUNTERS}
