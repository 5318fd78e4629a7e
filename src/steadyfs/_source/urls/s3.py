"""The backend for S3, on s3fs's client. s3fs's own reads neither return the ETag nor report progress."""

import errno
import itertools
import pickle
from typing import Any

import s3fs  # noqa: F401 (imported here, on the caller's thread, and not by a thread that a fork could cut off)

from .. import faults
from ..attempt import Attempt, PartKey
from ..backend import Checked, Fetched, Listing, Span, Version, tag_of
from . import generic, replies
from .body import Body
from .generic import CHUNK, absent_beside, wait_for

# Retries, deadlines and the limit on connections are ours.
_CLIENT = {"retries": {"total_max_attempts": 1}, "read_timeout": 86400, "max_pool_connections": 1024}


class S3Backend(replies.ReplyingBackend):
    def connect(self, attempt: Attempt, **options: Any) -> Any:
        fs = super().connect(attempt)
        fs.config_kwargs = {**_CLIENT, **fs.config_kwargs}
        fs.retries = 1
        fs.version_aware = True  # or `?versionId=` would be dropped
        return fs

    def check(self, attempt: Attempt, sample: Span | None) -> Checked:
        head = self._ask(attempt, "head_object", **self._address(attempt))
        return Checked(_version(head, head["ContentLength"]))

    def fetch(self, attempt: Attempt, span: Span | None) -> Fetched:
        address = self._address(attempt)
        if not address["Key"]:
            raise faults.failure(errno.EISDIR)
        return wait_for(
            self._download(self.client(attempt), address, Body(attempt, span, self.make_temp_file)), attempt
        )

    def info(self, attempt: Attempt, follow: bool) -> dict[str, Any]:
        return dict(wait_for(self.client(attempt)._info(attempt.path, refresh=True), attempt))

    def listing(self, attempt: Attempt) -> Listing:
        address = self._address(attempt)
        prefix = address["Key"].rstrip("/") + "/" if address["Key"] else ""
        query = {"Bucket": address["Bucket"], "Prefix": prefix, "Delimiter": "/"}
        items, exists = Listing(), not prefix
        for number in itertools.count():
            if (kept := attempt.resume.parts.get(PartKey("listing", number))) is None:
                kept = pickle.dumps(_page(self._ask(attempt, "list_objects_v2", **query)))
                attempt.keep(PartKey("listing", number), kept)
            infos, query["ContinuationToken"] = pickle.loads(kept)
            for info in infos:
                exists = True
                if info["name"].rstrip("/") != prefix.rstrip("/"):  # a marker for the folder itself
                    items.append(generic.child(info))
            if not query["ContinuationToken"]:
                break
        if not exists:
            self.check(attempt, None)  # raises if there is no such object either
            raise faults.failure(errno.ENOTDIR)
        return items

    def ask_for_absent(self, attempt: Attempt) -> None:
        address = self._address(attempt)
        self._ask(attempt, "head_object", Bucket=address["Bucket"], Key=absent_beside(address["Key"]).lstrip("/"))

    def _address(self, attempt: Attempt) -> dict[str, str]:
        bucket, key, version = self.client(attempt).split_path(attempt.path)
        return {"Bucket": bucket, "Key": key, **({"VersionId": version} if version else {})}

    def _ask(self, attempt: Attempt, method: str, **arguments: str) -> Any:
        fs = self.client(attempt)
        return wait_for(fs._call_s3(method, **arguments, **fs.req_kw), attempt)

    async def _download(self, fs: Any, address: dict[str, str], body: Body) -> Fetched:
        span = replies.range_of(body)
        try:
            reply = await fs._call_s3("get_object", **address, **fs.req_kw, **({"Range": span} if span else {}))
        except OSError as error:
            if getattr(error.__cause__, "response", {}).get("Error", {}).get("Code") != "InvalidRange":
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


def _page(reply: dict[str, Any]) -> tuple[list[dict[str, Any]], str]:
    infos = [{"name": one["Prefix"], "type": "directory", "size": 0} for one in reply.get("CommonPrefixes", [])]
    for one in reply.get("Contents", []):
        marks = {"ETag": one.get("ETag"), "mtime": one["LastModified"].timestamp()}
        infos.append({"name": one["Key"], "type": "file", "size": one["Size"], **marks})
    return infos, reply.get("NextContinuationToken", "")


def _version(reply: dict[str, Any], size: int) -> Version:
    return Version(tag_of(reply["ETag"], size) if reply.get("ETag") else 0, size)
