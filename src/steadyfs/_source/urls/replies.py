"""What HTTP and S3 share: one asynchronous client, and replies that carry the version with the bytes."""

import threading
import time
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from .. import faults
from ..attempt import Attempt
from ..backend import MakeTempFile, ServerClock
from ..retry import RetryLater
from . import generic
from .body import UNKNOWN, Body


class ReplyingBackend(generic.FsspecBackend):
    width = 128
    check_opens = True  # it takes a connection, and a server has only so many

    def __init__(self, url: str, options: Mapping[str, Any], clock: ServerClock, make_temp_file: MakeTempFile) -> None:
        super().__init__(url, options, clock, make_temp_file)
        self._fs: Any = None
        self._connecting = threading.Lock()
        self._no_probe_until = 0.0

    def client(self, attempt: Attempt) -> Any:
        with self._connecting:
            if self._fs is None:
                self._fs = self.connect(attempt)
            return self._fs

    def probe(self, attempt: Attempt) -> None:
        """A probe, too, stays away for as long as it was told to."""
        if time.monotonic() < self._no_probe_until:
            raise faults.failure(RetryLater.ERRNO)
        try:
            self.ask_for_absent(attempt)
        except Exception as raised:
            error = self.translate(raised, attempt)
            if isinstance(error, RetryLater):
                self._no_probe_until = time.monotonic() + error.seconds
            raise

    @abstractmethod
    def ask_for_absent(self, attempt: Attempt) -> None:
        """Ask about a name that does not exist, beside the attempt's."""


def range_of(body: Body) -> str | None:
    if not body.resume_at and body.end is None:
        return None
    return f"bytes={body.resume_at}-{'' if body.end is None else body.end - 1}"


def extent(content_range: str | None, length: int | None) -> tuple[int, int]:
    """The offset at which a reply starts, and the size of the whole file."""
    if not content_range:
        return 0, UNKNOWN if length is None else length
    span, _, size = content_range.removeprefix("bytes ").partition("/")
    return int(span.partition("-")[0]), int(size) if size.isdecimal() else UNKNOWN
