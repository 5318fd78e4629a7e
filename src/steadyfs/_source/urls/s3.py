"""The backend for S3, on s3fs's client. s3fs's own reads neither return the ETag nor report progress."""

import errno
import itertools
import pickle
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping
from typing import Any

import s3fs  # noqa: F401 (imported here, on the caller's thread, and not by a thread that a fork could cut off)
from botocore.exceptions import CredentialRetrievalError, FlexibleChecksumError

from .. import faults
from ..attempt import Attempt, PartKey
from ..backend import Checked, Child, Fetched, Listing, MakeTempFile, ServerClock, Span, Version, tag_of
from . import replies, s3_credentials
from .body import Body
from .event_loop import wait_for
from .generic import CHUNK, absent_beside

# Retries, deadlines and the limit on connections are ours.
_CLIENT = {"retries": {"total_max_attempts": 1}, "read_timeout": 86400, "max_pool_connections": 1024}

#: Makes a request with the file system that it is given.
type _Request[T] = Callable[[Any], Coroutine[Any, Any, T]]


class S3Backend(replies.ReplyingBackend):
    def __init__(self, url: str, options: Mapping[str, Any], clock: ServerClock, make_temp_file: MakeTempFile) -> None:
        super().__init__(url, options, clock, make_temp_file)
        self._renewing = threading.Lock()

    def connect(self, attempt: Attempt, **options: Any) -> Any:
        fs = super().connect(attempt)
        fs.config_kwargs = {**_CLIENT, **fs.config_kwargs}
        fs.retries = 1
        fs.version_aware = True  # or `?versionId=` would be dropped
        return fs

    def check(self, attempt: Attempt, sample: Span | None) -> Checked:
        address = self._address(attempt)
        head = self._look_up(attempt, lambda fs: _call(fs, "head_object", **address))
        return Checked(_version(head, head["ContentLength"]))

    def fetch(self, attempt: Attempt, span: Span | None) -> Fetched:
        address = self._address(attempt)
        if not address["Key"]:
            raise faults.failure(errno.EISDIR)
        try:
            return self._send(attempt, lambda fs: self._download(fs, address, Body(attempt, span, self.make_temp_file)))
        except FlexibleChecksumError:
            attempt.resume.keep_only(None)  # any part of it may be the damaged one
        raise faults.failure(errno.EIO, "The bytes that arrived do not match the object's checksum")

    def info(self, attempt: Attempt, follow: bool) -> dict[str, Any]:
        return dict(self._look_up(attempt, lambda fs: fs._info(attempt.path, refresh=True)))

    def listing(self, attempt: Attempt) -> Listing:
        """No path names the folder between the slashes of `a//b.jpg`, so that key is the child `/b.jpg` of `a`."""
        address = self._address(attempt)
        folder = address["Key"].rstrip("/") + "/" if address["Key"] else ""
        items = Listing()
        exists = not folder
        prefixes = [folder]
        while prefixes:
            prefix = prefixes.pop()
            for info in self._entries(attempt, address["Bucket"], prefix):
                exists = True
                if info["name"] == f"{prefix}/":
                    prefixes.append(info["name"])
                elif info["name"] != prefix:  # which is a marker for the folder itself
                    name = info["name"].removeprefix(folder).removesuffix("/")
                    items.append(Child(name, info["type"], info=info))
        if not exists:
            self.check(attempt, None)  # raises if there is no such object either
            raise faults.failure(errno.ENOTDIR)
        return items

    def ask_for_absent(self, attempt: Attempt) -> None:
        address = self._address(attempt)
        self._ask(attempt, "head_object", Bucket=address["Bucket"], Key=absent_beside(address["Key"]).lstrip("/"))

    def _entries(self, attempt: Attempt, bucket: str, prefix: str) -> Iterator[dict[str, Any]]:
        """Pages that an earlier try got are not asked for again."""
        query = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/"}
        for number in itertools.count():
            if (kept := attempt.resume.parts.get(PartKey(prefix, number))) is None:
                kept = pickle.dumps(_page(self._ask(attempt, "list_objects_v2", **query)))
                attempt.keep(PartKey(prefix, number), kept)
            infos, query["ContinuationToken"] = pickle.loads(kept)
            yield from infos
            if not query["ContinuationToken"]:
                return

    def _address(self, attempt: Attempt) -> dict[str, str]:
        bucket, key, version = self.client(attempt).split_path(attempt.path)
        return {"Bucket": bucket, "Key": key, **({"VersionId": version} if version else {})}

    def _ask(self, attempt: Attempt, method: str, **arguments: str) -> Any:
        return self._send(attempt, lambda fs: _call(fs, method, **arguments))

    def _look_up(self, attempt: Attempt, head: _Request[Any]) -> Any:
        address = self._address(attempt)
        return self._send(attempt, lambda fs: _with_reason(fs, address, head))

    def _send[T](self, attempt: Attempt, request: _Request[T]) -> T:
        """A failure to get credentials is final after a few runs, as a wrong command must not look like an outage."""
        for pause in s3_credentials.PAUSES:
            try:
                return self._send_and_renew(attempt, request)
            except CredentialRetrievalError:
                attempt.progress()
                time.sleep(pause)
        return self._send_and_renew(attempt, request)

    def _send_and_renew[T](self, attempt: Attempt, request: _Request[T]) -> T:
        fs = self.client(attempt)
        try:
            return wait_for(request(fs), attempt)
        except OSError as error:
            if not (s3_credentials.were_rejected(error) and self._renew(fs, attempt)):
                raise
        return wait_for(request(self.client(attempt)), attempt)

    def _renew(self, rejected: Any, attempt: Attempt) -> bool:
        """Whether there is now a client with other credentials. Of many threads that ask, one looks for them."""
        with self._renewing:
            if self._fs is rejected and wait_for(s3_credentials.are_renewed(rejected), attempt):
                self._fs = self.connect(attempt)
            return self._fs is not rejected

    async def _download(self, fs: Any, address: dict[str, str], body: Body) -> Fetched:
        span = replies.range_of(body)
        try:
            reply = await _call(fs, "get_object", **address, **({"Range": span} if span else {}))
        except OSError as error:
            if s3_credentials.code_of(error) != "InvalidRange":
                raise
            reply = None
        if reply is None:
            return body.shrunk()
        try:
            offset, size = replies.extent(reply.get("ContentRange"), reply.get("ContentLength"))
            if body.begin(_version(reply, size), offset, by_range=True):
                while chunk := await reply["Body"].read(CHUNK):
                    body.add(chunk)
        finally:
            reply["Body"].close()
        return body.finish()


async def _call(fs: Any, method: str, **arguments: str) -> Any:
    return await fs._call_s3(method, **arguments, **fs.req_kw)


async def _with_reason(fs: Any, address: dict[str, str], head: _Request[Any]) -> Any:
    """A refused HEAD has no body to say why, such as that a token has expired. A refused GET has."""
    try:
        return await head(fs)
    except OSError as error:
        if s3_credentials.code_of(error) not in ("400", "403") or not address["Key"]:
            raise
        refusal = error
    try:
        reply = await _call(fs, "get_object", **address, Range="bytes=0-0")
        reply["Body"].close()
    except OSError as error:
        if s3_credentials.code_of(error) not in ("InvalidRange", "NoSuchKey"):
            raise
    raise refusal


def _page(reply: dict[str, Any]) -> tuple[list[dict[str, Any]], str]:
    infos = [{"name": one["Prefix"], "type": "directory", "size": 0} for one in reply.get("CommonPrefixes", [])]
    for one in reply.get("Contents", []):
        marks = {"ETag": one.get("ETag"), "mtime": one["LastModified"].timestamp()}
        infos.append({"name": one["Key"], "type": "file", "size": one["Size"], **marks})
    return infos, reply.get("NextContinuationToken", "")


def _version(reply: dict[str, Any], size: int) -> Version:
    return Version(tag_of(reply["ETag"], size) if reply.get("ETag") else 0, size)
