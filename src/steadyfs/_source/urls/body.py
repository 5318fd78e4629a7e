"""Collecting a download: resumed after a fault while the version holds, and spilled to disk if it is large."""

import errno
import tempfile
from typing import IO, Any

from .. import faults
from ..backend import WHOLE_LIMIT, Fetched, Span, Spool, Version
from ..call import Call

UNKNOWN = -1  # a size


class Body:
    def __init__(self, call: Call[Any], span: Span | None, spool: Spool) -> None:
        self._call = call
        self._span = span
        self._spool = spool
        self._start = span[0] if span else 0
        self.end = span[1] if span else None
        self._token = next(iter(list(call.parts)), (None,))[0]
        self._chunks: list[bytes] = []
        self._file: IO[bytes] | None = None
        #: The offset of the next byte that is needed.
        self.position = self._start
        while (chunk := call.parts.get((self._token, self.position))) is not None:
            self._chunks.append(chunk)
            self.position += len(chunk)
        #: Where to ask from: a byte early, because a server refuses a range that starts at the end of the file.
        self.resume_at = self.position - bool(self._chunks)

    def begin(self, version: Version, offset: int, by_range: bool) -> bool:
        """The reply starts at `offset` of this version. False if its body is not needed."""
        self._call.stir()
        self._version = version
        self._resumable = by_range and bool(version.token) and version.settled
        if version.token != self._token or not self._resumable:
            self._call.drop_parts(but_for=version.token if self._resumable else None)
            self._chunks, self.position = [], self._start
        if offset > self.position:
            raise faults.changed()
        self._skip = self.position - offset
        self._large = self._span is None and version.size > WHOLE_LIMIT and self._resumable
        if version.size != UNKNOWN:
            self.end = version.size if self.end is None else min(self.end, version.size)
            self.position = min(self.position, self.end)
        if not self._large:
            self._call.make_room((self.end or self._start) - self._start)
        return not self._large

    def skip_ahead(self) -> int:
        """For a source that can seek after `begin`: the offset to go on from."""
        self._skip = 0
        return self.position

    def add(self, chunk: bytes) -> bool:
        """False once there is enough."""
        self._call.stir()
        chunk, self._skip = chunk[self._skip :], max(0, self._skip - len(chunk))
        if self._span and self.end is not None:
            chunk = chunk[: self.end - self.position]
        if chunk and self._resumable:
            self._call.keep((self._version.token, self.position), chunk)
        self.position += len(chunk)
        self._call.reach(self.position)
        self._chunks.append(chunk)
        if self.position - self._start > WHOLE_LIMIT:
            self._spill()
        return not self._span or self.position != self.end

    def _spill(self) -> None:
        failed_before = bool(self._call.failure and self._call.failure.errno == errno.ENOBUFS)
        try:
            self._file = self._file or (tempfile.TemporaryFile() if failed_before else self._spool())  # noqa: SIM115
            self._file.writelines(self._chunks)
            self._file.flush()
        except OSError as error:
            words = f"No temporary file can hold it ({error.strerror})"
        else:
            return self._chunks.clear()
        raise faults.failure(errno.ENOBUFS, words)  # the cache's disk is full; the next attempt uses another

    def shrunk(self) -> Fetched:
        """The server says that the file ends before the range that was asked for: it is another version."""
        self._call.drop_parts(but_for=None)
        if self._span is None:
            raise faults.changed()
        return Fetched(Version(0, 0), b"")

    def finish(self) -> Fetched:
        if self._large:
            return Fetched(self._version, None)
        if self._version.size == UNKNOWN:
            self._version = self._version._replace(size=self.position)
        elif self.position != self.end:
            raise faults.failure(errno.EIO, f"Got {self.position} bytes of {self._version.size}")
        return Fetched(self._version, self._file or b"".join(self._chunks))
