"""Collecting a download: resumed after a fault while the version holds, and spilled to disk if it is large."""

import errno
import tempfile
from dataclasses import replace
from typing import IO

from .. import faults
from ..attempt import Attempt, PartKey
from ..backend import WHOLE_LIMIT, Fetched, MakeTempFile, Span, Version

UNKNOWN = -1  # a size


class Body:
    def __init__(self, attempt: Attempt, span: Span | None, make_temp_file: MakeTempFile) -> None:
        self._attempt = attempt
        self._span = span
        self._make_temp_file = make_temp_file
        self._start = span.start if span else 0
        self.end = span.end if span else None
        self._resume = attempt.resume
        self._tag = next((key.version for key in list(self._resume.parts)), None)
        self._chunks: list[bytes] = []
        self._file: IO[bytes] | None = None
        #: The offset of the next byte that is needed.
        self.position = self._start
        while (chunk := self._resume.parts.get(PartKey(self._tag, self.position))) is not None:
            self._chunks.append(chunk)
            self.position += len(chunk)
        #: Where to ask from: a byte early, because a server refuses a range that starts at the end of the file.
        self.resume_at = self.position - bool(self._chunks)

    def begin(self, version: Version, offset: int, by_range: bool) -> bool:
        """The reply starts at `offset` of this version. False if its body is not needed."""
        self._attempt.progress()
        self._version = version
        self._resumable = by_range and bool(version.tag) and version.trusted
        if version.tag != self._tag or not self._resumable:
            self._resume.keep_only(version.tag if self._resumable else None)
            self._chunks, self.position = [], self._start
        if offset > self.position:
            raise faults.changed()
        self._skip = self.position - offset
        self._large = self._span is None and version.size > self._attempt.whole_limit and self._resumable
        if version.size != UNKNOWN:
            self.end = version.size if self.end is None else min(self.end, version.size)
            self.position = min(self.position, self.end)
        if not self._large:
            self._attempt.begin_transfer((self.end or self._start) - self._start)
        return not self._large

    def skip_ahead(self) -> int:
        """For a source that can seek after `begin`: the offset to go on from."""
        self._skip = 0
        return self.position

    def add(self, chunk: bytes) -> bool:
        """False once there is enough."""
        self._attempt.progress()
        chunk, self._skip = chunk[self._skip :], max(0, self._skip - len(chunk))
        if self._span and self.end is not None:
            chunk = chunk[: self.end - self.position]
        if chunk and self._resumable:
            self._attempt.keep(PartKey(self._version.tag, self.position), chunk)
        self.position += len(chunk)
        self._attempt.advance_to(self.position)
        self._chunks.append(chunk)
        if self.position - self._start > WHOLE_LIMIT:
            self._spill()
        return not self._span or self.position != self.end

    def _spill(self) -> None:
        failed_before = bool(self._attempt.last_error and self._attempt.last_error.errno == errno.ENOBUFS)
        try:
            self._file = self._file or (tempfile.TemporaryFile() if failed_before else self._make_temp_file())  # noqa: SIM115
            self._file.writelines(self._chunks)
            self._file.flush()
        except OSError as error:
            words = f"No temporary file can hold it ({error.strerror})"
        else:
            return self._chunks.clear()
        raise faults.failure(errno.ENOBUFS, words)  # the cache's disk is full; the next try uses another

    def shrunk(self) -> Fetched:
        """The server says that the file ends before the range that was asked for: it is another version."""
        self._resume.keep_only(None)
        if self._span is None:
            raise faults.changed()
        return Fetched(Version(0, 0), b"")

    def finish(self) -> Fetched:
        if self._large:
            return Fetched(self._version, None)
        if self._version.size == UNKNOWN:
            self._version = replace(self._version, size=self.position)
        elif self.position != self.end:
            raise faults.failure(errno.EIO, f"Got {self.position} bytes of {self._version.size}")
        return Fetched(self._version, self._file or b"".join(self._chunks))
