"""What WebDAV, Hugging Face and Google Cloud Storage share: a GET brings the version with the bytes."""

import contextlib
import errno
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .. import faults
from ..attempt import Attempt
from ..backend import Checked, Fetched, Span, Version
from . import errors, generic, replies
from .body import UNKNOWN, Body
from .sharing import SharingBackend

_PART = 206
_NO_SUCH_RANGE = 416
_FIRST_BYTE = Span(0, 1)
# By name, as these libraries are optional. httpx and httpx2 name theirs alike.
_HTTPX_ERRORS = {
    "TimeoutException": errno.ETIMEDOUT,
    "NetworkError": errno.ECONNRESET,
    "RemoteProtocolError": errno.ECONNRESET,
}


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    chunks: Iterator[bytes]


class DownloadingBackend(SharingBackend):
    """A subclass says how it asks for a file. Listings are left to fsspec."""

    @abstractmethod
    def get(self, attempt: Attempt, url: str, headers: dict[str, str]) -> contextlib.AbstractContextManager[Reply]:
        """Make one GET for the file at this URL of the store's, whatever its status."""

    @abstractmethod
    def version_in(self, headers: Mapping[str, str], size: int) -> Version:
        """The version that a reply's headers give."""

    def check(self, attempt: Attempt, sample: Span | None) -> Checked:
        start, end = sample or _FIRST_BYTE
        with self._download(attempt, attempt.path, f"bytes={start}-{end - 1}") as reply:
            if reply.status == _NO_SUCH_RANGE:
                return Checked(Version(0, 0))
            offset, version = self._describe(reply)
            if version.size == UNKNOWN:  # a part of a packed form cannot be unpacked
                return Checked(version)
            if reply.status == _PART:
                data = b"".join(reply.chunks)  # to its end, or the connection could not be used again
            elif version.weak and offset == start:
                data = _beginning(reply.chunks, end)
            else:
                return Checked(version)
            return Checked(version, data if sample and version.weak else None)

    def fetch(self, attempt: Attempt, span: Span | None) -> Fetched:
        body = Body(attempt, span, self.make_temp_file)
        with self._download(attempt, attempt.path, replies.range_of(body)) as reply:
            if reply.status == _NO_SUCH_RANGE:
                return body.shrunk()
            offset, version = self._describe(reply)
            by_range = reply.status == _PART or self.serves_ranges(reply)
            if body.begin(version, offset, by_range and version.size != UNKNOWN):
                for chunk in reply.chunks:
                    if not body.add(chunk) and reply.status != _PART:
                        break
        return body.finish()

    def probe(self, attempt: Attempt) -> None:
        with self._download(attempt, generic.absent_beside(attempt.path), None):
            pass

    def translate(self, error: Exception, attempt: Attempt) -> Exception:
        translated = super().translate(error, attempt)
        if not isinstance(translated, OSError):
            for kind in type(error).__mro__:
                if kind.__name__ in _HTTPX_ERRORS:
                    return faults.failure(_HTTPX_ERRORS[kind.__name__])
        return translated

    def serves_ranges(self, reply: Reply) -> bool:
        return reply.headers.get("Accept-Ranges") == "bytes"

    @contextlib.contextmanager
    def _download(self, attempt: Attempt, url: str, span: str | None) -> Iterator[Reply]:
        headers = {"Accept-Encoding": "identity"}
        if span:
            headers["Range"] = span
        with self.get(attempt, url, headers) as reply:
            if not (span and reply.status == _NO_SUCH_RANGE):
                require_success(reply.status)
            yield reply

    def _describe(self, reply: Reply) -> tuple[int, Version]:
        """The offset at which the reply starts, and the file's version."""
        content_range = reply.headers.get("Content-Range") if reply.status == _PART else None
        length = reply.headers.get("Content-Length")
        offset, size = replies.extent(content_range, int(length) if length else None)
        if reply.headers.get("Content-Encoding", "identity") != "identity":
            size = UNKNOWN  # the length is that of the packed form
        return offset, self.version_in(reply.headers, size)


def require_success(status: int) -> None:
    if status not in (200, 203, _PART):
        raise faults.failure(errors.from_status(status), f"HTTP {status}")


def _beginning(chunks: Iterator[bytes], length: int) -> bytes:
    data = b""
    while len(data) < length and (chunk := next(chunks, b"")):
        data += chunk
    return data[:length]
