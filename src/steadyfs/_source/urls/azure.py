"""The backend for Azure Blob Storage, on adlfs's client. adlfs's own reads can mix two versions of a blob."""

import errno
from typing import Any

import adlfs  # noqa: F401 (imported here, on the caller's thread, and not by a thread that a fork could cut off)
from azure.core import MatchConditions
from azure.core.exceptions import (
    ClientAuthenticationError,
    IncompleteReadError,
    ResourceModifiedError,
    ServiceRequestError,
    ServiceResponseError,
)

from .. import faults
from ..attempt import Attempt
from ..backend import Checked, Fetched, Span, Version, tag_of
from .body import Body
from .event_loop import wait_for
from .sharing import SharingBackend

_PIECE = 4 << 20  # the client reports no progress within a request


class AzureBackend(SharingBackend):
    def connect(self, attempt: Attempt, **options: Any) -> Any:
        fs = super().connect(attempt)
        fs.service_client._config.retry_policy.total_retries = 0  # its first pause would be 15 s
        fs.version_aware = True  # or `info` would drop `?versionid=`
        return fs

    def check(self, attempt: Attempt, sample: Span | None) -> Checked:
        with self.connected(attempt) as (fs, path):
            return Checked(_version(wait_for(_blob(fs, path).get_blob_properties(), attempt)))

    def fetch(self, attempt: Attempt, span: Span | None) -> Fetched:
        body = Body(attempt, span, self.make_temp_file)
        with self.connected(attempt) as (fs, path):
            blob = _blob(fs, path)
            properties = wait_for(blob.get_blob_properties(), attempt)
            if properties.metadata.get("hdi_isfolder") == "true":
                raise faults.failure(errno.EISDIR)
            if body.begin(_version(properties), 0, by_range=True):
                assert body.end is not None
                for start in range(body.skip_ahead(), body.end, _PIECE):
                    piece = Span(start, min(start + _PIECE, body.end))
                    body.add(wait_for(_download(blob, properties.etag, piece), attempt))
        return body.finish()

    def translate(self, error: Exception, attempt: Attempt) -> Exception:
        if isinstance(error, ResourceModifiedError):
            return faults.changed()
        translated = super().translate(error, attempt)
        if isinstance(translated, OSError):
            return translated
        if isinstance(error, ClientAuthenticationError):
            return faults.failure(errno.EACCES, str(translated))
        if isinstance(error, ServiceRequestError | ServiceResponseError | IncompleteReadError):
            return faults.failure(errno.ECONNRESET)
        return translated


def _blob(fs: Any, path: str) -> Any:
    path, _, version_id = path.partition("?versionid=")
    container, _, name = path.partition("/")
    if not name:
        raise faults.failure(errno.EISDIR)
    return fs.service_client.get_blob_client(container, name, version_id=version_id or None)


async def _download(blob: Any, etag: str, span: Span) -> bytes:
    download = await blob.download_blob(
        span.start,
        span.end - span.start,
        etag=etag,
        match_condition=MatchConditions.IfNotModified,
        decompress=False,
    )
    return bytes(await download.readall())


def _version(properties: Any) -> Version:
    return Version(tag_of(properties.etag, properties.size), properties.size)
