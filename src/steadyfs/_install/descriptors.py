"""The stand-ins for the calls that care which file a descriptor is of. Each takes the original function first.

Readers of a descriptor are an open set, and get a local copy's. These are a closed one, and get the real file's.
"""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

from .._runtime import existing_runtime, is_own_call
from .open_files import behind, look_at_all

#: By module. `os.stat` is one too. `os.dup` is not: numpy reads through a duplicate.
LOCKS = {"fcntl": ("flock", "lockf", "fcntl", "ioctl"), "os": ("lockf",)}
OTHERS = (
    *("fsync", "fdatasync", "fchmod", "fchown", "chmod", "chown", "utime"),
    *("fstatvfs", "statvfs", "fpathconf", "getxattr", "setxattr", "listxattr", "removexattr"),
)
REMOVALS = ("remove", "unlink", "rename", "replace")

#: The files on which the program has taken a POSIX lock, which closing any descriptor of ours would end.
locked_paths: set[str] = set()


def removing(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    look_at_all()
    return original(*args, **kwargs)


def linking(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """No watch on a file's folder tells of its new name, or of what is written under that."""
    result = original(*args, **kwargs)
    if not is_own_call() and (runtime := existing_runtime()):
        runtime.reader.writes.doubt_all()
    return result


def fstat(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    fd = args[0] if args else kwargs.get("fd")
    file = behind(fd) if type(fd) is int else None
    return file.stat() if file else original(*args, **kwargs)


def locking(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    file = behind(args[0]) if args else None
    if file:
        args = (file.lock_fileno(), *args[1:])
    if sys.platform == "linux" and _is_posix_lock(original.__name__, args):
        with contextlib.suppress(OSError, AttributeError, ValueError):  # for the original call to report
            locked_paths.add(os.readlink(f"/proc/self/fd/{args[0] if type(args[0]) is int else args[0].fileno()}"))
    return original(*args, **kwargs)


def _is_posix_lock(function: str, args: tuple[Any, ...]) -> bool:
    set_lock, set_lock_and_wait = 6, 7
    return len(args) > 1 and (function == "lockf" or (function == "fcntl" and args[1] in (set_lock, set_lock_and_wait)))


def on_real_file(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """These write. They are not retried, as a second fsync hides a failure."""
    fd = args[0] if args else kwargs.get("fd", kwargs.get("path"))
    is_file_object = getattr(original, "__name__", "") in ("fsync", "fdatasync") and type(fd) is not int
    file = behind(fd) if type(fd) is int or is_file_object else None
    if file is None:
        return original(*args, **kwargs)
    real = file.real_fileno()
    return original(real, *args[1:], **kwargs) if args else original(**kwargs)
