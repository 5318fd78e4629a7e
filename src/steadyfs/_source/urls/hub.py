"""The backend for the Hugging Face Hub. Files come from its `resolve` addresses, which no cache here can answer."""

import contextlib
import errno
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

from huggingface_hub import get_session, hf_hub_url, parse_hf_uri

from .. import faults
from ..attempt import Attempt
from ..backend import Checked, Span, Version, tag_of
from . import generic
from .body import UNKNOWN
from .downloads import DownloadingBackend, Reply, require_success

# The file's hash and size, on a redirect to where it is kept. That place has an ETag of its own.
_LINKED_ETAG = "X-Linked-Etag"
_LINKED_SIZE = "X-Linked-Size"
_MOST_REDIRECTS = 10


class HubBackend(DownloadingBackend):
    width = 16

    @contextlib.contextmanager
    def connected(self, attempt: Attempt) -> Iterator[tuple[Any, str]]:
        """Its listings are not thread-safe, and must not outlast one call."""
        with generic.FsspecBackend.connected(self, attempt) as (fs, path):
            try:
                yield fs, path
            except FileNotFoundError:
                fs.invalidate_cache()  # or a repository that is made later would stay missing
                raise
            finally:
                fs.dircache.clear()

    def describe(self, fs: Any, path: str) -> dict[str, Any]:
        return dict(fs.info(path, refresh=True))  # or it lists the whole folder

    def check(self, attempt: Attempt, sample: Span | None) -> Checked:
        request = self._request(attempt, "HEAD", attempt.path, {"Accept-Encoding": "identity"})
        for _ in range(_MOST_REDIRECTS):
            reply = get_session().send(request, follow_redirects=False)
            if reply.next_request is None:
                require_success(reply.status_code)
                size = reply.headers.get("Content-Length", UNKNOWN)
                return Checked(self.version_in(reply.headers, int(size)))
            if _LINKED_ETAG in reply.headers:
                size = reply.headers.get(_LINKED_SIZE, UNKNOWN)
                return Checked(self.version_in(reply.headers, int(size)))
            request = reply.next_request  # the repository was renamed
        raise faults.failure(errno.ELOOP)

    @contextlib.contextmanager
    def get(self, attempt: Attempt, url: str, headers: dict[str, str]) -> Iterator[Reply]:
        request = self._request(attempt, "GET", url, headers)
        with contextlib.closing(get_session().send(request, stream=True, follow_redirects=True)) as reply:
            for redirect in reply.history:
                if _LINKED_ETAG in redirect.headers:
                    reply.headers[_LINKED_ETAG] = redirect.headers[_LINKED_ETAG]
                    break
            yield Reply(reply.status_code, reply.headers, reply.iter_bytes())

    def version_in(self, headers: Mapping[str, str], size: int) -> Version:
        etag = headers.get(_LINKED_ETAG) or headers.get("ETag")
        return Version(tag_of(etag.removeprefix("W/")) if etag else 0, size)

    def _request(self, attempt: Attempt, method: str, url: str, headers: dict[str, str]) -> Any:
        fs = self.client(attempt)
        headers = {**fs._api._build_hf_headers(), **headers}
        address = _address(url, fs.endpoint)
        return get_session().build_request(method, address, headers=headers, timeout=generic.patience(attempt))


def _address(url: str, endpoint: str) -> str:
    place = parse_hf_uri(url)
    if not place.path_in_repo:
        raise faults.failure(errno.EISDIR)
    if place.is_bucket:
        return f"{endpoint}/buckets/{place.id}/resolve/{quote(place.path_in_repo)}"
    return str(
        hf_hub_url(place.id, place.path_in_repo, repo_type=place.type, revision=place.revision, endpoint=endpoint)
    )
