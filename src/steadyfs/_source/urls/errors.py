"""Turning what network libraries raise into an errno."""

import errno
import functools
import re
import socket
import ssl
import time
from collections.abc import Iterator, Mapping
from email.utils import mktime_tz, parsedate_tz

from ..._base.text import scrub
from .. import faults
from ..retry import RetryLater

_SERVER_FAULT = getattr(errno, "EREMOTEIO", errno.EIO)
# By class name, so that no library has to be imported to recognise its errors.
_BY_CLASS = {
    "TooManyRedirects": errno.ELOOP,
    "NoCredentialsError": errno.EACCES,
    "PartialCredentialsError": errno.EACCES,
    "CredentialRetrievalError": errno.EACCES,
    "BadHostKeyException": errno.EACCES,
    "NoValidConnectionsError": errno.ECONNREFUSED,
    "FileNotFoundError": errno.ENOENT,
    "PermissionError": errno.EACCES,
    "IsADirectoryError": errno.EISDIR,
    "NotADirectoryError": errno.ENOTDIR,
    "TimeoutError": errno.ETIMEDOUT,
    "ConnectionError": errno.ECONNRESET,
    "ClientConnectionError": errno.ECONNRESET,
    "ClientPayloadError": errno.ECONNRESET,
    "HttpProcessingError": errno.ECONNRESET,
    "HTTPClientError": errno.ECONNRESET,
    "IncompleteReadError": errno.ECONNRESET,
    "SSHException": errno.ECONNRESET,
    "SFTPError": errno.ECONNRESET,
    "EOFError": errno.ECONNRESET,
    "OSError": errno.EIO,
}
_SSH_REFUSAL = re.compile(r"Authentication failed\.|authentication (type|methods)|known_hosts|private key", re.I)


class StatusError(OSError):
    """An HTTP reply that does not carry the file."""

    def __init__(self, status: int, reason: str | None, headers: Mapping[str, str]) -> None:
        super().__init__(from_status(status), f"HTTP {status} {reason}")
        self.status = status
        self.headers = headers


def translate(error: Exception, url: str, options: Mapping[str, object]) -> Exception:
    """A new exception, because the old one's message and causes may hold credentials."""
    causes = list(_causes(error))
    # The innermost cause first: fsspec reports some network failures as FileNotFoundError.
    for classify in (_by_status, _by_system, _by_class):
        for cause in reversed(causes):
            if code := classify(cause):
                words = cause.strerror if isinstance(cause, OSError) and cause.strerror else str(cause)
                if (seconds := _retry_after(cause)) is not None:
                    return RetryLater(scrub(words, url, options), seconds)
                return faults.failure(code, "" if code == errno.ENOENT else scrub(words, url, options))
    builtin = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
    kind = builtin if builtin in (ValueError, TypeError, ImportError, MemoryError) else RuntimeError
    return kind(scrub(f"Cannot read {url} ({type(error).__name__}: {error})", url, options))


def from_status(status: int) -> int:
    if status in (408, 425, 429) or status >= 500:
        return _SERVER_FAULT
    if status in (401, 403, 407):
        return errno.EACCES
    return errno.ENOENT if status in (404, 410) else errno.EINVAL


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(10):
        if error is not None:
            yield error
            error = error.__cause__ or error.__context__


def _by_status(error: BaseException) -> int:
    if "HttpProcessingError" in _class_names(error) or "HttpProcessingError" in _class_names(error.__cause__):
        return 0  # a reply that was cut short, to which aiohttp gives status 400
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        code = response.get("Error", {}).get("Code", "")
        if code == "RequestTimeout" or "Token" in code:
            return errno.ETIMEDOUT if code == "RequestTimeout" else errno.EACCES
    status = _status(error)
    return from_status(status) if 300 <= status < 600 else 0


def _status(error: BaseException) -> int:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        found = (getattr(holder, name, 0) for holder in (error, response) for name in ("status", "status_code", "code"))
        status = next(filter(None, found), None)
    return status if isinstance(status, int) else 0


def _headers(error: BaseException) -> Mapping[str, str]:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        return dict(response.get("ResponseMetadata", {}).get("HTTPHeaders", {}))
    return getattr(error, "headers", None) or getattr(response, "headers", None) or {}


def _retry_after(error: BaseException) -> float | None:
    """The seconds for which the server wants to be left alone. Some say so with a 403, when a quota is used up."""
    status = _status(error)
    if status != 403 and from_status(status) != _SERVER_FAULT:
        return None
    headers = _headers(error)
    value = headers.get("retry-after", "").strip()
    if value.isdecimal():
        return float(value)
    then = time_of(value)
    if then is None:
        return None
    now = time_of(headers.get("date", "")) or time.time()
    return max(then - now, 0)


@functools.lru_cache
def time_of(http_date: str) -> float | None:
    try:
        parsed = parsedate_tz(http_date)
        return None if parsed is None else mktime_tz(parsed)
    except ValueError, OverflowError:
        return None


def _by_system(error: BaseException) -> int:
    if isinstance(error, socket.gaierror):
        return errno.EHOSTUNREACH
    if isinstance(error, ssl.SSLError):  # its errno is OpenSSL's
        if "WRONG_VERSION_NUMBER" in str(error) or "record layer failure" in str(error):  # not a TLS port
            return errno.ECONNREFUSED
        return errno.EACCES if isinstance(error, ssl.SSLCertVerificationError) else errno.ECONNRESET
    if "SSHException" in _class_names(error) and _SSH_REFUSAL.search(str(error)):
        return errno.EACCES
    return error.errno if isinstance(error, OSError) and isinstance(error.errno, int) else 0


def _by_class(error: BaseException) -> int:
    return next((_BY_CLASS[name] for name in _class_names(error) if name in _BY_CLASS), 0)


def _class_names(error: BaseException | None) -> list[str]:
    return [kind.__name__ for kind in type(error).__mro__]
