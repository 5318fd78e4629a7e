"""The backend for Google Cloud Storage, on gcsfs's session. gcsfs's own reads do not return the generation."""

import contextlib
import errno
import re
from collections.abc import Iterator, Mapping
from typing import Any

import aiohttp
from gcsfs.core import GCSFileSystem

from ..._base.text import scrub
from .. import faults
from ..attempt import Attempt
from ..backend import Version, tag_of
from .downloads import DownloadingBackend, Reply
from .event_loop import wait_for
from .generic import CHUNK

_NO_DEADLINE = aiohttp.ClientTimeout(total=None)


class GcsBackend(DownloadingBackend):
    def file_system_class(self, protocol: str) -> Any:
        """Not the one that gcsfs registers, which asks a second service, by gRPC, what kind each bucket is."""
        return GCSFileSystem

    def describe(self, fs: Any, path: str) -> dict[str, Any]:
        name, generation = _split_generation(path)
        return dict(fs.info(name, generation=generation))

    @contextlib.contextmanager
    def get(self, attempt: Attempt, url: str, headers: dict[str, str]) -> Iterator[Reply]:
        fs = self.client(attempt)
        name, generation = _split_generation(url.partition("://")[2])
        if not name.partition("/")[2]:
            raise faults.failure(errno.EISDIR)
        headers = fs._get_headers(headers)  # here, and not on the event loop: it may wait for a new token
        reply = wait_for(_send(fs, fs.url(name, generation=generation), headers), attempt)
        try:
            chunks = iter(lambda: wait_for(reply.content.read(CHUNK), attempt), b"")
            yield Reply(reply.status, reply.headers, chunks)
        finally:
            fs.loop.call_soon_threadsafe(reply.release)

    def version_in(self, headers: Mapping[str, str], size: int) -> Version:
        mark = headers.get("X-Goog-Generation") or headers.get("ETag")
        return Version(tag_of(mark) if mark else 0, size)

    def serves_ranges(self, reply: Reply) -> bool:
        """It need not say so. An object that it unpacks on the way has none."""
        return reply.headers.get("X-Goog-Stored-Content-Encoding", "identity") == "identity"

    def translate(self, error: Exception, attempt: Attempt) -> Exception:
        if isinstance(error, OSError) and str(error).startswith("Forbidden"):  # gcsfs's 403 has no errno
            return faults.failure(errno.EACCES, scrub(str(error).replace("\n", ": "), attempt.path, self.options))
        return super().translate(error, attempt)


async def _send(fs: Any, address: str, headers: dict[str, str]) -> aiohttp.ClientResponse:
    session: aiohttp.ClientSession = await fs._set_session()
    billing = fs._get_params({})
    return await session.get(address, params=billing, headers=headers, timeout=_NO_DEADLINE, read_bufsize=CHUNK)


def _split_generation(path: str) -> tuple[str, str | None]:
    found = re.fullmatch(r"(.*)\?generation=(\d+)", path, re.S)
    return (found[1], found[2]) if found else (path, None)
