"""What the read path needs from a file system. Each method makes one try, on a thread that may hang."""

import pickle
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from xxhash import xxh3_64_intdigest

from .._base.mount_stats import HealthState
from .attempt import Attempt

#: The most that is fetched whole.
WHOLE_LIMIT = 32 << 20

MakeTempFile = Callable[[], IO[bytes]]


class Span(NamedTuple):
    """Bytes of a file, up to but not including `end`."""

    start: int
    end: int

    def within(self, size: int) -> Span:
        return Span(min(self.start, size), min(self.end, size))


@dataclass(slots=True)
class Version:
    tag: int  # changes with the content; 0 if the source offers nothing that does
    size: int
    #: False while a further change could leave the tag as it is. Such bytes are never passed off as checked.
    trusted: bool = True
    #: The tag holds only a size and a time in whole seconds, which another file may well have too.
    weak: bool = False
    inode: int = 0
    modified: float = 0  # by the server's clock; 0 if it is not known
    mode: int = 0


@dataclass(slots=True)
class Fetched:
    version: Version
    #: None for a large file, to be read by range. A temporary file for a large one that cannot be.
    data: bytes | IO[bytes] | None
    is_secret: bool = False  # it must not be stored: a link led into a mount that decrypts, or its server says so

    @property
    def bytes_transferred(self) -> int:
        if isinstance(self.data, bytes):
            return len(self.data)
        return 0 if self.data is None else self.version.size


@dataclass(slots=True)
class Checked:
    version: Version
    sample: bytes | None = None


class Child(NamedTuple):
    """A name in a folder. `kind` is fsspec's type, after following a link; None if that takes another call."""

    name: str
    kind: str | None
    link: bool | None = False
    inode: int = 0
    info: dict[str, Any] | None = None


class Listing:
    """A folder's children, packed as they come: a million of them as objects would take 200 MB."""

    _CHUNK = 2048

    def __init__(self, children: Iterable[Child] = ()) -> None:
        self._packed: list[bytes] = []
        self._loose: list[Child] = []
        for child in children:
            self.append(child)

    def append(self, child: Child) -> None:
        self._loose.append(child)
        if len(self._loose) == self._CHUNK:
            self._packed.append(pickle.dumps([tuple(one) for one in self._loose]))
            self._loose = []

    @property
    def size_in_memory(self) -> int:
        return sum(map(len, self._packed)) + 200 * len(self._loose)

    def chunks(self) -> Iterator[list[Child]]:
        for packed in self._packed:
            yield [Child(*fields) for fields in pickle.loads(packed)]
        yield self._loose


def tag_of(*parts: object) -> int:
    return xxh3_64_intdigest(repr(parts).encode()) or 1


class Backend(ABC):
    #: Background tasks at once in one process.
    width = 64
    #: Bytes that take no longer to fetch than one does.
    least_range = 1
    #: Whether asking about a file holds it, or a connection, open, and so needs a slot.
    check_opens = False
    #: Whether "not found" is worth a second look: from opening a file or a folder, and from asking about one.
    loses_files = False
    loses_names = False
    #: Whether a write from this machine can leave the version as it was.
    hides_writes = False

    def mounting(self) -> int:
        """A small number that changes when another mount takes the place of one on which calls are stuck."""
        return 0

    @abstractmethod
    def check(self, attempt: Attempt, sample: Span | None) -> Checked:
        """The file's version, no staler than opening it would show. With a weak one come the bytes in `sample`."""

    @abstractmethod
    def fetch(self, attempt: Attempt, span: Span | None) -> Fetched:
        """All of one version of the file, or exactly `span` of it as far as the file reaches."""

    @abstractmethod
    def info(self, attempt: Attempt, follow: bool) -> dict[str, Any]:
        """fsspec's `info`. For a mount it includes "stat"."""

    @abstractmethod
    def listing(self, attempt: Attempt) -> Listing:
        """Everything in a folder."""

    @abstractmethod
    def probe(self, attempt: Attempt) -> None:
        """Ask the server something cheap that no cache on this machine can answer. "Not found" is an answer."""

    @abstractmethod
    def translate(self, error: Exception, attempt: Attempt) -> Exception:
        """The error as an OSError with a telling errno and no credentials, unless it is not about I/O."""


class ServerClock:
    """Tells whether a timestamp's tick is over on the server, whose clock may be up to an hour behind ours.

    Every timestamp seen is a time that the server's clock has reached. The newest one so far, plus the time that
    has passed here since, is therefore a floor for its clock that needs no agreement between the two.
    """

    _MOST_BEHIND = 3600
    FINE_TICK = 0.02
    COARSE_TICK = 2.0  # of timestamps in whole seconds

    def __init__(self, shared: HealthState) -> None:
        self._shared = shared

    def is_tick_over(self, stamp: float, tick: float) -> bool:
        now = time.time()
        floor = now - self._MOST_BEHIND + self._shared.server_clock
        if stamp > floor:
            self._shared.server_clock = min(stamp - now, 0) + self._MOST_BEHIND
        return bool(stamp + tick < floor)
