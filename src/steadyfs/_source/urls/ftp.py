"""The backend for FTP, on fsspec's connection. fsspec's own calls report any failure as "not found"."""

import contextlib
import errno
import ftplib
import re
import ssl
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from ..._base.text import scrub
from .. import faults
from ..attempt import Attempt
from . import generic

_UNKNOWN_COMMAND = ("500", "502")
# One code serves for several causes, which only the server's words tell apart.
_CROWDED = re.compile(r"too many (conn|users|clients)|maximum number", re.I)
_DENIED = re.compile(r"permission|denied|privileges|failed to open", re.I)


class FtpBackend(generic.FsspecBackend):
    width = 4  # servers allow one address few connections

    def connect(self, attempt: Attempt, **options: Any) -> Any:
        return super().connect(attempt, timeout=generic.patience(attempt))

    def disconnect(self, fs: Any) -> None:
        fs.ftp.close()

    @contextlib.contextmanager
    def connected(self, attempt: Attempt) -> Iterator[tuple[Any, str]]:
        with super().connected(attempt) as (fs, path):
            fs.ftp.timeout = generic.patience(attempt)  # for data connections
            fs.ftp.sock.settimeout(fs.ftp.timeout)
            yield fs, path

    def describe(self, fs: Any, path: str) -> dict[str, Any]:
        try:
            reply = fs.ftp.sendcmd(f"MLST {path}")
        except ftplib.error_perm as error:
            if not str(error).startswith(_UNKNOWN_COMMAND):
                raise
        else:
            return _info(path, _facts_in(reply))
        return _info(path, _facts_without_mlst(fs.ftp, path))

    def children(self, fs: Any, path: str) -> list[dict[str, Any]]:
        if self.describe(fs, path)["type"] != "directory":
            raise faults.failure(errno.ENOTDIR)
        try:
            found = list(fs.ftp.mlsd(path))
        except ftplib.error_perm as error:
            if not str(error).startswith(_UNKNOWN_COMMAND):
                raise
            found = _listing_without_mlsd(fs.ftp, path)
        folder = path.rstrip("/")
        return [
            _info(f"{folder}/{name}", facts)
            for name, facts in found
            if name not in (".", "..") and facts["type"].lower() not in ("cdir", "pdir")
        ]

    def sample(self, fs: Any, path: str, start: int, end: int) -> bytes:
        return b"".join(self.chunks(fs, path, start, end))

    def chunks(self, fs: Any, path: str, start: int, end: int | None) -> Iterator[bytes]:
        """The transfer is over before the last chunk is given, as the caller then sends its next command."""
        assert end is not None
        if start >= end:
            return
        fs.ftp.voidcmd("TYPE I")
        left = end - start
        with fs.ftp.transfercmd(f"RETR {path}", start or None) as data:
            while True:
                chunk = data.recv(min(left, generic.CHUNK))
                if not chunk:
                    raise faults.failure(errno.ECONNRESET, "The transfer ended early")
                left -= len(chunk)
                if not left:
                    break
                yield chunk
            is_whole = not data.recv(1)
            if is_whole and isinstance(data, ssl.SSLSocket):
                data.unwrap()
        with contextlib.suppress(ftplib.error_temp):  # 426, if we hung up before the end of the file
            fs.ftp.voidresp()
        yield chunk

    def translate(self, error: Exception, attempt: Attempt) -> Exception:
        if not isinstance(error, ftplib.Error):
            return super().translate(error, attempt)
        code = _errno_of(str(error))
        return faults.failure(code, "" if code == errno.ENOENT else scrub(str(error), attempt.path, self.options))


def _errno_of(reply: str) -> int:
    if not reply.startswith("5") or _CROWDED.search(reply):
        return errno.EAGAIN
    if reply.startswith(("530", "532", "534")) or _DENIED.search(reply):
        return errno.EACCES
    return errno.ENOENT if reply.startswith("550") else errno.EINVAL


def _facts_in(reply: str) -> dict[str, str]:
    """The second line of a reply to MLST is like ` type=file;size=3; /name`."""
    facts = reply.splitlines()[1].lstrip().partition(" ")[0]
    pairs = (fact.partition("=") for fact in facts.split(";"))
    return {name.lower(): value for name, _, value in pairs}


def _facts_without_mlst(ftp: ftplib.FTP, path: str) -> dict[str, str]:
    ftp.voidcmd("TYPE I")  # or SIZE may be refused
    try:
        facts = {"type": "file", "size": str(ftp.size(path))}
    except ftplib.error_perm:
        ftp.cwd(path)  # raises if it is no folder either
        return {"type": "dir"}
    with contextlib.suppress(ftplib.error_perm):
        facts["modify"] = ftp.sendcmd(f"MDTM {path}").split()[1]
    return facts


def _listing_without_mlsd(ftp: ftplib.FTP, path: str) -> list[tuple[str, dict[str, str]]]:
    """The lines of LIST have no standard form, so each name is asked about."""
    found = []
    for listed in ftp.nlst(path):
        name = listed.rpartition("/")[2]
        with contextlib.suppress(ftplib.error_perm):  # a broken link, or a file that has gone since
            found.append((name, _facts_without_mlst(ftp, f"{path.rstrip('/')}/{name}")))
    return found


def _info(name: str, facts: Mapping[str, str]) -> dict[str, Any]:
    if facts["type"].lower() in ("dir", "cdir", "pdir"):
        return {"name": name, "type": "directory", "size": 0}
    info = {"name": name, "type": "file", "size": int(facts.get("size", 0))}
    with contextlib.suppress(KeyError, ValueError):
        stamp = facts["modify"]
        info["mtime"] = datetime.fromisoformat(f"{stamp[:8]}T{stamp[8:]}").replace(tzinfo=UTC).timestamp()
    return info
