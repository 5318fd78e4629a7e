"""The backend for WebDAV, on webdav4's client."""

import contextlib
import errno
from collections.abc import Iterator, Mapping
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote

import webdav4.fsspec  # noqa: F401 (imported here, on the caller's thread, and not by a thread that a fork could cut off)

from .. import faults
from ..attempt import Attempt
from ..backend import ServerClock, Version, tag_of
from . import generic
from .downloads import DownloadingBackend, Reply


class WebDavBackend(DownloadingBackend):
    width = 16

    def connect(self, attempt: Attempt, **options: Any) -> Any:
        return super().connect(attempt, retry=False, timeout=4 * attempt.policy.timeout)

    @contextlib.contextmanager
    def get(self, attempt: Attempt, url: str, headers: dict[str, str]) -> Iterator[Reply]:
        client = self.client(attempt).client
        address = client.join_url(quote(url.partition("://")[2]))
        timeout = generic.patience(attempt)
        with client.http.stream("GET", address, headers=headers, timeout=timeout, follow_redirects=True) as reply:
            if url == attempt.path and "Range" not in headers:
                self._refuse_folder(attempt, reply.status_code, reply.headers)
            yield Reply(reply.status_code, reply.headers, reply.iter_bytes())

    def describe(self, fs: Any, path: str) -> dict[str, Any]:
        return _with_mtime(fs.info(quote(path)))

    def children(self, fs: Any, path: str) -> list[dict[str, Any]]:
        return [_with_mtime(info) for info in fs.ls(quote(path), detail=True)]

    def version_in(self, headers: Mapping[str, str], size: int) -> Version:
        """Most servers make the ETag from the time in seconds, if they send one. Date is the server's own clock."""
        etag = headers.get("ETag")
        modified = _time(headers.get("Last-Modified"))
        if modified is None:
            return Version(tag_of(etag, size) if etag else 0, size)
        now = _time(headers.get("Date"))
        if now is None:
            is_trusted = self._clock.is_tick_over(modified, ServerClock.COARSE_TICK)
        else:
            is_trusted = now - modified >= ServerClock.COARSE_TICK
        return Version(tag_of(etag, modified, size), size, is_trusted, weak=True)

    def _refuse_folder(self, attempt: Attempt, status: int, headers: Mapping[str, str]) -> None:
        """Servers answer a GET for a folder with a page of links, or refuse it."""
        is_page = status == 200 and headers.get("Content-Type", "text/html").startswith("text/html")
        if (is_page or status in (403, 404, 405)) and self.info(attempt, True)["type"] == "directory":
            raise faults.failure(errno.EISDIR)


def _with_mtime(info: dict[str, Any]) -> dict[str, Any]:
    modified = info.get("modified")
    return {**info, "mtime": modified.timestamp()} if modified else info


def _time(header: str | None) -> float | None:
    try:
        return parsedate_to_datetime(header or "").timestamp()
    except ValueError:
        return None
