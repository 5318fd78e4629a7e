"""The backend for S3, on s3fs's client. s3fs's own reads neither return the ETag nor report progress."""

import errno
import itertools
import pickle
from typing import Any

import s3fs  # noqa: F401 (imported here, on the caller's thread, and not by a thread that a fork could cut off)

from .. import faults
from ..backend import Checked, Fetched, Listing, Span, Version, token
from ..call import Call
from . import generic, replies
from .body import Body
from .generic import CHUNK, absent_beside, wait_for

# Retries, deadlines and the limit on connections are ours.
_CLIENT = {"retries": {"total_max_attempts": 1}, "read_timeout": 86400, "max_pool_connections": 1024}


class S3Store(replies.ReplyingStore):
    def connect(self, call: Call[Any], **options: Any) -> Any:
        fs = super().connect(call)
        fs.config_kwargs = {**_CLIENT, **fs.config_kwargs}
        fs.retries = 1
        fs.version_aware = True  # or `?versionId=` would be dropped
        return fs

    def check(self, call: Call[Any], sample: Span | None) -> Checked:
        head = self._ask(call, "head_object", **self._address(call))
        return Checked(_version(head, head["ContentLength"]))

    def fetch(self, call: Call[Any], span: Span | None) -> Fetched:
        address = self._address(call)
        if not address["Key"]:
            raise faults.failure(errno.EISDIR)
        return wait_for(self._download(self.client(call), address, Body(call, span, self.spool)), call)

    def info(self, call: Call[Any], follow: bool) -> dict[str, Any]:
        return dict(wait_for(self.client(call)._info(call.path, refresh=True), call))

    def listing(self, call: Call[Any]) -> Listing:
        address = self._address(call)
        prefix = address["Key"].rstrip("/") + "/" if address["Key"] else ""
        query = {"Bucket": address["Bucket"], "Prefix": prefix, "Delimiter": "/"}
        items, exists = Listing(), not prefix
        for number in itertools.count():
            if (kept := call.parts.get(("page", number))) is None:
                kept = pickle.dumps(_page(self._ask(call, "list_objects_v2", **query)))
                call.keep(("page", number), kept)
            infos, query["ContinuationToken"] = pickle.loads(kept)
            for info in infos:
                exists = True
                if info["name"].rstrip("/") != prefix.rstrip("/"):  # a marker for the folder itself
                    items.append(generic.item(info))
            if not query["ContinuationToken"]:
                break
        if not exists:
            self.check(call, None)  # raises if there is no such object either
            raise faults.failure(errno.ENOTDIR)
        return items

    def probe(self, call: Call[Any]) -> None:
        address = self._address(call)
        self._ask(call, "head_object", Bucket=address["Bucket"], Key=absent_beside(address["Key"]).lstrip("/"))

    def _address(self, call: Call[Any]) -> dict[str, str]:
        bucket, key, version = self.client(call).split_path(call.path)
        return {"Bucket": bucket, "Key": key, **({"VersionId": version} if version else {})}

    def _ask(self, call: Call[Any], method: str, **arguments: str) -> Any:
        fs = self.client(call)
        return wait_for(fs._call_s3(method, **arguments, **fs.req_kw), call)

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
    return Version(token(reply["ETag"], size) if reply.get("ETag") else 0, size)
