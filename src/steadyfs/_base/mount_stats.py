"""One job's live record of one mount, in shared memory: its name, its health, and each process's counters."""

import ctypes

from .shared_file import SharedFile

#: Each holds the lock with the number of its counters.
MOST_PROCESSES = 256
_LABEL_SIZE = 512
_MOST_TOPICS = 253
_WRITTEN_SLOTS = 2048


class Counters(ctypes.Structure):
    _fields_ = (
        ("hits", ctypes.c_double),
        ("misses", ctypes.c_double),
        ("outage_hits", ctypes.c_double),
        ("pixel_hits", ctypes.c_double),
        ("read_ahead", ctypes.c_double),
        ("bytes_from_cache", ctypes.c_double),
        ("bytes_from_source", ctypes.c_double),
        ("retries", ctypes.c_double),
        ("timeouts", ctypes.c_double),
        ("wait_seconds", ctypes.c_double),
    )


class HealthState(ctypes.Structure):
    """Times are monotonic, and 0 for never."""

    _fields_ = (
        ("answered_at", ctypes.c_double),
        ("down_since", ctypes.c_double),
        ("watched_at", ctypes.c_double),
        ("probed_at", ctypes.c_double),
        ("last_errno", ctypes.c_double),
        ("server_clock", ctypes.c_double),  # see ServerClock
    )


class Topic(ctypes.Structure):
    """Of a warning."""

    _fields_ = (("hash", ctypes.c_double), ("warned_at", ctypes.c_double))


class _Layout(ctypes.Structure):
    _fields_ = (
        ("label", ctypes.c_char * _LABEL_SIZE),
        ("health", HealthState),
        ("topics", Topic * _MOST_TOPICS),
        ("written_at", ctypes.c_double * _WRITTEN_SLOTS),
        ("counters", Counters * MOST_PROCESSES),
    )


SIZE = ctypes.sizeof(_Layout)


class MountStats:
    def __init__(self, file: SharedFile) -> None:
        self.file = file
        self._layout = _Layout.from_buffer(file.memory)
        self.health: HealthState = self._layout.health
        self.topics: ctypes.Array[Topic] = self._layout.topics
        #: When this machine last wrote a name, by its hash.
        self.written_at: ctypes.Array[ctypes.c_double] = self._layout.written_at
        self._own_number: int | None = None

    @property
    def label(self) -> str:
        return bytes(self._layout.label).decode(errors="replace")

    @label.setter
    def label(self, text: str) -> None:
        self._layout.label = text.encode()[:_LABEL_SIZE]

    def own_counters(self) -> Counters:
        """This process's. It adds to what an ended process left, so the job's sums lose nothing."""
        if self._own_number is None:
            self._own_number = next(filter(self.file.try_lock, range(MOST_PROCESSES)), 0)
        counters: Counters = self._layout.counters[self._own_number]
        return counters

    def leave(self) -> None:
        if self._own_number is not None:
            self.file.unlock(self._own_number)
            self._own_number = None

    def used_counters(self) -> list[Counters]:
        return [counters for counters in self._layout.counters if any(bytes(counters))]


def add_up(mounts: list[MountStats]) -> dict[str, float]:
    rows = [counters for mount in mounts for counters in mount.used_counters()]
    sums = {name: sum(getattr(row, name) for row in rows) for name, *_ in Counters._fields_}
    return {name: float(total) if name.endswith("seconds") else int(total) for name, total in sums.items()}
