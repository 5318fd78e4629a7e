"""The backend for an fsspec file system that has none of its own, and the base of those that do."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

import fsspec
from fsspec.asyn import get_loop

from .. import faults
from ..attempt import Attempt
from ..backend import Backend, Checked, Child, Fetched, Listing, MakeTempFile, ServerClock, Span, Version, tag_of
from . import errors, is_chain, is_tuned
from .body import UNKNOWN, Body

CHUNK = 1 << 20
_CONTENT_MARKS = ("ETag", "etag", "generation", "VersionId", "md5Hash", "sha", "blob_id", "CRC")
_TIME_MARKS = ("mtime", "LastModified", "last_modified", "updated", "modify", "modificationTime")


def patience(attempt: Attempt) -> float:
    """How long a silent connection is kept. A hedge races it long before, and a late answer is used."""
    return float(attempt.policy.timeout * (4 * 2 ** min(attempt.history.failures, 8) if attempt.tries else 1))


class FsspecBackend(Backend):
    width = 16
    least_range = 256 << 10

    def __init__(self, url: str, options: Mapping[str, Any], clock: ServerClock, make_temp_file: MakeTempFile) -> None:
        fsspec.get_filesystem_class(url.partition(":")[0])  # a missing package is reported at once
        get_loop()  # the user's own fsspec calls share its thread, which must not inherit a pool thread's scheduling
        self.options = options
        self.make_temp_file = make_temp_file
        self._clock = clock
        self._idle: list[Any] = []

    def check(self, attempt: Attempt, sample: Span | None) -> Checked:
        with self.connected(attempt) as (fs, path):
            version = self.version(self.describe(fs, path))
            if not (sample and version.weak) or version.size == UNKNOWN:
                return Checked(version)
            start, end = sample.within(version.size)
            return Checked(version, self.sample(fs, path, start, end))

    def fetch(self, attempt: Attempt, span: Span | None) -> Fetched:
        body = Body(attempt, span, self.make_temp_file)
        with self.connected(attempt) as (fs, path):
            info = self.describe(fs, path)
            if info["type"] == "directory":
                raise faults.failure(errno.EISDIR)
            version = self.version(info)
            if body.begin(version, 0, by_range=not is_chain(attempt.path)):
                start = body.skip_ahead()
                is_short_range = span and body.end is not None and body.end - start <= CHUNK
                chunks = self.chunks(fs, path, start, body.end)
                for chunk in [self.sample(fs, path, start, body.end or 0)] if is_short_range else chunks:
                    if not body.add(chunk):
                        break
                afterwards = self.version(self.describe(fs, path))
                if (afterwards.tag, afterwards.size) != (version.tag, version.size):
                    raise faults.changed()
        return body.finish()

    def info(self, attempt: Attempt, follow: bool) -> dict[str, Any]:
        with self.connected(attempt) as (fs, path):
            return self.describe(fs, path)

    def listing(self, attempt: Attempt) -> Listing:
        with self.connected(attempt) as (fs, path):
            infos = self.children(fs, path)
        if [info["name"] for info in infos if info["type"] == "file"] == [path]:
            raise faults.failure(errno.ENOTDIR)
        return Listing(child(info) for info in infos if info["name"].strip("/") != path.strip("/"))

    def probe(self, attempt: Attempt) -> None:
        with self.connected(attempt) as (fs, path):
            self.describe(fs, absent_beside(path))

    def translate(self, error: Exception, attempt: Attempt) -> Exception:
        return errors.translate(error, attempt.path, self.options)

    def path_in(self, fs: Any, url: str) -> str:
        url, name = (url.partition("::")[0], "") if is_chain(url) else _without_name(url)
        path: str = fs._strip_protocol(url)
        return path[:-1] + name if name else path

    def describe(self, fs: Any, path: str) -> dict[str, Any]:
        return dict(fs.info(path))

    def children(self, fs: Any, path: str) -> list[dict[str, Any]]:
        return list(fs.ls(path, detail=True))

    def version(self, info: Mapping[str, Any]) -> Version:
        size = UNKNOWN if info.get("size") is None else int(info["size"])
        if marks := [info[name] for name in _CONTENT_MARKS if info.get(name)]:
            return Version(tag_of(size, marks), size)
        changed = next((info[name] for name in _TIME_MARKS if info.get(name)), None)
        with contextlib.suppress(TypeError, ValueError):
            when = datetime.fromisoformat(changed) if isinstance(changed, str) else changed
            stamp = when.timestamp() if isinstance(when, datetime) else float(when)  # type: ignore[arg-type]
            tick = ServerClock.FINE_TICK if stamp % 1 else ServerClock.COARSE_TICK
            return Version(tag_of(size, stamp), size, self._clock.is_tick_over(stamp, tick), weak=not stamp % 1)
        return Version(0, size)

    def sample(self, fs: Any, path: str, start: int, end: int) -> bytes:
        return bytes(fs.cat_file(path, start, end)) if start < end else b""

    def chunks(self, fs: Any, path: str, start: int, end: int | None) -> Iterator[bytes]:
        if not start and end is not None and end <= CHUNK:
            yield fs.cat_file(path)
            return
        with fs.open(path, "rb") as file:
            if start:
                file.seek(start)
            while chunk := file.read(CHUNK):
                yield chunk

    def file_system_class(self, protocol: str) -> Any:
        return fsspec.get_filesystem_class(protocol)

    def connect(self, attempt: Attempt, **options: Any) -> Any:
        options = {**options, **self.options, "skip_instance_cache": True}
        if is_chain(attempt.path):
            fs, _ = fsspec.url_to_fs(attempt.path, **options)
        else:  # which url_to_fs would take for a chain if it held `::`
            protocol = attempt.path.partition(":")[0]
            kind, nested = self.file_system_class(protocol), options.pop(protocol, {})
            fs = kind(**{**options, **nested, **kind._get_kwargs_from_urls(_without_name(attempt.path)[0])})
        if not isinstance(fs.dircache, dict):  # which has no such switch
            fs.dircache.use_listings_cache = False
        return fs

    def disconnect(self, fs: Any) -> None:
        """Called when a file system will not be used again."""

    @contextlib.contextmanager
    def connected(self, attempt: Attempt) -> Iterator[tuple[Any, str]]:
        """A file system for this thread alone, as many are not thread-safe. One that fails is not used again."""
        try:
            fs = self._idle.pop()
        except IndexError:
            fs = self.connect(attempt)
        # An archive's file system holds its table of contents, which could go stale.
        chain = is_chain(attempt.path)
        keep = False
        try:
            yield fs, self.path_in(fs, attempt.path)
            keep = not chain
        except Exception as error:
            keep = not chain and faults.is_missing(self.translate(error, attempt))
            raise
        finally:
            if keep:
                self._idle.append(fs)
            else:
                self.disconnect(fs)


def _without_name(url: str) -> tuple[str, str]:
    """fsspec parses some URLs as web addresses, and so reads `what` for `what?.txt`. Such a path is taken out, and
    one letter put in its place. Only on a protocol that we do not know may `?key=value` be an option."""
    found = re.fullmatch(r"([^:]+://[^/]*/)(.*[?#\t\r\n].*?)/*", url, re.S)
    if found is None or (not is_tuned(url) and re.search(r"\?.*=", url)):
        return url, ""
    return found[1] + "_", found[2]


def child(info: Mapping[str, Any]) -> Child:
    name = info["name"].rstrip("/").rpartition("/")[2]
    if info["type"] == "link":
        return Child(name, None, True)
    return Child(name, info["type"], info=dict(info) if info.get("size") is not None else None)


def absent_beside(path: str) -> str:
    return f"{path.rpartition('/')[0]}/.steadyfs-probe-{os.urandom(6).hex()}"
