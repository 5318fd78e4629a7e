"""Which errors are transient, and what to tell the user about those that are not."""

import errno
import io
import os

from .._base.options import Policy


def _codes(*names: str) -> frozenset[int]:
    return frozenset(getattr(errno, name) for name in names if hasattr(errno, name))


# By errno and never by class: ESHUTDOWN, for one, arrives as BrokenPipeError.
_TRANSIENT = (
    # The server or the FUSE daemon failed this one request.
    _codes("EREMOTEIO", "EIO", "EAGAIN", "ETIMEDOUT", "EINTR", "EBUSY", "ECOMM", "EPROTO", "ENOLCK", "ECANCELED")
    # The handle is stale, or the program has closed it; opening by path gets a new one.
    | _codes("ESTALE", "EBADF")
    # The connection is gone, until the daemon or the server is back.
    | _codes("ENOTCONN", "ECONNABORTED", "ECONNRESET", "ECONNREFUSED", "ESHUTDOWN", "EPIPE", "ENOLINK")
    | _codes("EHOSTDOWN", "EHOSTUNREACH", "ENETDOWN", "ENETUNREACH", "ENETRESET")
    # This machine is short of something that other readers give back.
    | _codes("EMFILE", "ENFILE", "ENOMEM", "ENOBUFS")
    # The kernel's own ERESTARTSYS and EJUKEBOX, which NFS lets slip.
    | {512, 528}
)
# Python folds most of these into EINVAL or ENOENT: a sharing or lock violation (32, 33), a share that is
# unreachable, busy or dropped (51-71), a timeout (121), a lost session (240, 1203-1236) and low resources (1450).
_TRANSIENT_ON_WINDOWS = frozenset({32, 33, 51, 53, 54, 55, 58, 59, 64, 70, 71, 121, 240, 1203, 1222, 1231, 1236, 1450})

UNREACHABLE = _codes("ECONNREFUSED", "EHOSTUNREACH", "ENETUNREACH")
_INVALID_NAME = 123  # on Windows
_MISSING = _codes("ENOENT", "ENOTDIR", "ELOOP", "ENAMETOOLONG")


class NotAFileError(OSError):
    """A pipe or a device. It comes with its open end, as closing a pipe would lose what was written to it."""

    def __init__(self, fd: int, name: str) -> None:
        super().__init__(errno.EINVAL, "Not a file", name)
        self.opened = io.FileIO(os.dup(fd))

    def __reduce__(self) -> tuple[object, ...]:
        return OSError, (self.errno, self.strerror, self.filename)

    def __del__(self) -> None:
        self.opened.close()


class FileChangedError(OSError):
    """An open file is no longer to be had as it was. It has ESTALE, as on NFS, but trying again would not help."""


def is_transient(error: OSError, policy: Policy) -> bool:
    code = None if isinstance(error, FileChangedError) else error.errno
    return code in _TRANSIENT or code in policy.retry_also or getattr(error, "winerror", 0) in _TRANSIENT_ON_WINDOWS


def is_missing(error: BaseException) -> bool:
    return isinstance(error, OSError) and (error.errno in _MISSING or getattr(error, "winerror", 0) == _INVALID_NAME)


def failure(code: int, words: str = "") -> OSError:
    return OSError(code, words or os.strerror(code))


_CHANGED = "The file changed while it was being read"


def changed() -> OSError:
    return failure(errno.EAGAIN, _CHANGED)


def is_change(error: OSError | None) -> bool:
    return error is not None and error.strerror == _CHANGED


def changed_since_opening(name: str) -> FileChangedError:
    return FileChangedError(errno.ESTALE, f"{_CHANGED}; open it again", name)


def advice(code: int | None) -> str:
    if code in (errno.EMFILE, errno.ENFILE):
        return (
            "This process is out of file descriptors, often because tensors that workers share each hold one: "
            "raise `ulimit -n`, or call torch.multiprocessing.set_sharing_strategy('file_system')"
        )
    if code == errno.EACCES:
        return (
            'if the permissions are right, a ticket or session may have expired: retry_also = ["EACCES"] waits for it'
        )
    return "Run `steadyfs doctor` on this path"
