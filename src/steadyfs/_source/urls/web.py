"""The backend for HTTP."""

import contextlib
import errno
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

import aiohttp

from .. import faults
from ..attempt import Attempt
from ..backend import Checked, Child, Fetched, Listing, ServerClock, Span, Version, tag_of
from . import errors, replies, web_session
from .body import UNKNOWN, Body
from .event_loop import wait_for
from .generic import absent_beside

_NO_SUCH_RANGE = 416
_NO_DEADLINE = aiohttp.ClientTimeout(total=None)


class WebBackend(replies.ReplyingBackend):
    def connect(self, attempt: Attempt, **options: Any) -> Any:
        fs = super().connect(attempt, get_client=web_session.open_session)
        fs.encode_url = web_session.as_given
        return fs

    def check(self, attempt: Attempt, sample: Span | None) -> Checked:
        if sample is not None:
            return wait_for(self._sample(self.client(attempt), attempt.path, *sample), attempt)
        version, reply = wait_for(self._peek(self.client(attempt), attempt.path), attempt)
        return Checked(replace(version, tag=0) if _forbids_storing(reply) else version)

    def fetch(self, attempt: Attempt, span: Span | None) -> Fetched:
        return wait_for(
            self._download(self.client(attempt), attempt, Body(attempt, span, self.make_temp_file)), attempt
        )

    def info(self, attempt: Attempt, follow: bool) -> dict[str, Any]:
        version, reply = wait_for(self._peek(self.client(attempt), attempt.path), attempt)
        size = None if version.size == UNKNOWN else version.size
        kind = "directory" if reply.url.path.endswith("/") else "file"
        marks = {"ETag": reply.headers.get("ETag"), "mtime": _time(reply, "Last-Modified")}
        return {"type": kind, "size": size, **{name: mark for name, mark in marks.items() if mark}}

    def listing(self, attempt: Attempt) -> Listing:
        """The links of the folder's index page that lead one step down."""
        if self.info(attempt, True)["type"] != "directory":
            raise faults.failure(errno.ENOTDIR)
        folder = attempt.path.rstrip("/") + "/"
        names = {
            link.removeprefix(folder) for link in wait_for(self.client(attempt)._ls(folder, detail=False), attempt)
        }
        names = {name for name in names if name.strip("./") and not set("/?#") & set(name.removesuffix("/"))}
        return Listing(Child(name.removesuffix("/"), "directory" if name.endswith("/") else "file") for name in names)

    def ask_for_absent(self, attempt: Attempt) -> None:
        url = attempt.path.partition("?")[0]
        wait_for(self._peek(self.client(attempt), absent_beside(url if url.count("/") > 2 else url + "/")), attempt)

    async def _peek(self, fs: Any, url: str) -> tuple[Version, aiohttp.ClientResponse]:
        """Not HEAD, which a URL that was signed for GET refuses."""
        async with _get(fs, url, "bytes=0-0") as reply:
            if reply.status == _NO_SUCH_RANGE:
                return Version(0, 0), reply
            if reply.status == 206:
                await reply.read()  # or the connection could not be used again
            return _describe(reply)[1], reply

    async def _sample(self, fs: Any, url: str, start: int, end: int) -> Checked:
        async with _get(fs, url, f"bytes={start}-{end - 1}") as reply:
            if reply.status == _NO_SUCH_RANGE:
                return Checked(Version(0, 0))
            offset, version = _describe(reply)
            if _forbids_storing(reply):
                return Checked(replace(version, tag=0))
            if reply.status == 206:
                return Checked(version, await reply.read())
            if not version.weak or offset != start or version.size == UNKNOWN:
                return Checked(version)
            return Checked(version, await reply.content.readexactly(min(end, version.size)))

    async def _download(self, fs: Any, attempt: Attempt, body: Body) -> Fetched:
        async with _get(fs, attempt.path, replies.range_of(body)) as reply:
            if reply.status == _NO_SUCH_RANGE:
                return body.shrunk()
            offset, version = _describe(reply)
            by_range = reply.status == 206 or reply.headers.get("Accept-Ranges") == "bytes"
            if body.begin(version, offset, by_range and version.size != UNKNOWN):
                async for chunk in reply.content.iter_any():
                    if not body.add(chunk) and reply.status != 206:
                        break
        fetched = body.finish()
        if _forbids_storing(reply):
            return Fetched(replace(fetched.version, trusted=False), fetched.data, is_secret=True)
        return fetched


@contextlib.asynccontextmanager
async def _get(fs: Any, url: str, span: str | None) -> AsyncIterator[aiohttp.ClientResponse]:
    headers = {**fs.kwargs.get("headers", {}), "Accept-Encoding": "identity", **({"Range": span} if span else {})}
    options = {"timeout": _NO_DEADLINE, "read_bufsize": 1 << 20, **fs.kwargs, "headers": headers}
    async with (await fs.set_session()).get(fs.encode_url(url), **options) as reply:
        if reply.status not in (200, 203, 206) and not (span and reply.status == _NO_SUCH_RANGE):
            raise errors.StatusError(reply.status, reply.reason, reply.headers)
        yield reply


def _forbids_storing(reply: aiohttp.ClientResponse) -> bool:
    return any("no-store" in rules.lower() for rules in reply.headers.getall("Cache-Control", ()))


def _describe(reply: aiohttp.ClientResponse) -> tuple[int, Version]:
    headers = reply.headers
    offset, size = replies.extent(headers.get("Content-Range") if reply.status == 206 else None, reply.content_length)
    if headers.get("Content-Encoding", "identity") != "identity":
        size = UNKNOWN  # the length is that of the packed form
    etag, modified = headers.get("ETag"), headers.get("Last-Modified")
    # Servers such as nginx make the ETag from the mtime in seconds. Date is the server's own clock.
    now, then = _time(reply, "Date"), _time(reply, "Last-Modified")
    is_trusted = now is None or then is None or now - then >= ServerClock.COARSE_TICK
    weak = then is not None and (not etag or f"{int(then):x}-" in etag)
    return offset, Version(tag_of(etag, modified, size) if etag or modified else 0, size, is_trusted, weak)


def _time(reply: aiohttp.ClientResponse, header: str) -> float | None:
    return errors.time_of(reply.headers.get(header, ""))
