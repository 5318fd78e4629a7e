"""The backend for SMB. smbclient's own connections are global, and a fork leaves them without their threads."""

import contextlib
import errno
import stat
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import smbclient
from smbprotocol.exceptions import SMBAuthenticationError, SMBException, SMBOSError, SMBResponseException
from smbprotocol.header import NtStatus

from ..._base.text import scrub
from .. import faults
from ..attempt import Attempt
from ..backend import MakeTempFile, ServerClock
from . import generic

_BY_STATUS = {
    NtStatus.STATUS_ACCESS_DENIED: errno.EACCES,
    NtStatus.STATUS_LOGON_FAILURE: errno.EACCES,
    NtStatus.STATUS_PASSWORD_EXPIRED: errno.EACCES,
    NtStatus.STATUS_WRONG_PASSWORD: errno.EACCES,
    0xC0000072: errno.EACCES,  # the account is disabled
    0xC0000193: errno.EACCES,  # it has expired
    0xC0000234: errno.EACCES,  # it is locked out
    NtStatus.STATUS_BAD_NETWORK_NAME: errno.ENOENT,
    NtStatus.STATUS_DELETE_PENDING: errno.ENOENT,
    NtStatus.STATUS_OBJECT_NAME_INVALID: errno.ENOENT,
    NtStatus.STATUS_SHARING_VIOLATION: errno.EBUSY,
}


class _Link(NamedTuple):
    """One connection, in the place of a file system."""

    host: str
    options: dict[str, Any]  # for each call of smbclient

    def unc(self, path: str) -> str:
        return f"//{self.host}{path}".replace("/", "\\")


class SmbBackend(generic.FsspecBackend):
    width = 8

    def __init__(self, url: str, options: Mapping[str, Any], clock: ServerClock, make_temp_file: MakeTempFile) -> None:
        # With this option, fsspec's file system only gathers the settings, and does not connect.
        super().__init__(url, {**options, "register_session_retries": -1}, clock, make_temp_file)

    def connect(self, attempt: Attempt, **options: Any) -> Any:
        given = super().connect(attempt, timeout=attempt.policy.timeout)
        options = {
            "username": given.username,
            "password": given.password,
            "port": given.port or 445,
            "encrypt": given.encrypt,
            "connection_timeout": given.timeout,
            "connection_cache": {},
        }
        return _Link(given.host, options)

    def disconnect(self, fs: _Link) -> None:
        for connection in fs.options["connection_cache"].values():
            with contextlib.suppress(OSError, SMBException):
                connection.disconnect(close=False)  # logging off would wait on a dead connection

    def path_in(self, fs: _Link, url: str) -> str:
        return "/" + url.partition("://")[2].partition("/")[2]

    def describe(self, fs: _Link, path: str) -> dict[str, Any]:
        found = smbclient.stat(fs.unc(path), **fs.options)
        kind = "directory" if stat.S_ISDIR(found.st_mode) else "file"
        return {"name": path, "type": kind, "size": found.st_size, "mtime": found.st_mtime}

    def children(self, fs: _Link, path: str) -> list[dict[str, Any]]:
        entries = smbclient.scandir(fs.unc(path), **fs.options)
        return [_info(f"{path.rstrip('/')}/{entry.name}", entry) for entry in entries]

    def sample(self, fs: _Link, path: str, start: int, end: int) -> bytes:
        return b"".join(self.chunks(fs, path, start, end))

    def chunks(self, fs: _Link, path: str, start: int, end: int | None) -> Iterator[bytes]:
        """The file is shared, or this would shut out other readers and its writer."""
        assert end is not None
        with smbclient.open_file(fs.unc(path), "rb", buffering=0, share_access="rwd", **fs.options) as file:
            file.seek(start)
            left = end - start
            while True:
                chunk = file.read(min(left, generic.CHUNK)) if left else b""
                left -= len(chunk)
                if not (chunk and left):
                    break
                yield chunk
        yield chunk  # once the file is closed, as the caller asks for no more

    def translate(self, error: Exception, attempt: Attempt) -> Exception:
        code = _errno_of(error)
        if not code:
            return super().translate(error, attempt)
        return faults.failure(code, "" if code == errno.ENOENT else scrub(str(error), attempt.path, self.options))


def _errno_of(error: Exception) -> int:
    if isinstance(error, SMBOSError):
        return _BY_STATUS.get(error.ntstatus) or error.errno or errno.EIO
    if isinstance(error, SMBResponseException):
        return _BY_STATUS.get(error.status, errno.EIO)
    if isinstance(error, SMBAuthenticationError):
        return errno.EACCES
    return errno.ECONNRESET if isinstance(error, SMBException) else 0


def _info(name: str, entry: Any) -> dict[str, Any]:
    if entry.is_dir():
        return {"name": name, "type": "directory", "size": 0}
    listed = entry.smb_info
    return {"name": name, "type": "file", "size": listed.end_of_file, "mtime": listed.last_write_time.timestamp()}
