"""File attributes that come from the server and not from the kernel's cache of them."""

import ctypes
import errno
import os
import struct
import sys
from dataclasses import dataclass

from ..._base import system

O_PATH = 0o10000000  # Linux's, which Pythons that were built against an old C library lack


@dataclass(slots=True)
class Attributes:
    device: int
    nlink: int
    mode: int
    inode: int
    size: int
    blocks: int
    ctime_ns: int
    mtime_ns: int


def of(found: os.stat_result) -> Attributes:
    blocks = getattr(found, "st_blocks", 0)
    times = found.st_ctime_ns, found.st_mtime_ns
    return Attributes(found.st_dev, found.st_nlink, found.st_mode, found.st_ino, found.st_size, blocks, *times)


def of_file(file: str | int, follow: bool = True) -> Attributes:
    """What `stat` says. On Windows its ctime is the time of creation; an open file has one for its last change too."""
    found = of(system.stat(file) if follow else system.lstat(file))  # type: ignore[arg-type]
    if sys.platform == "win32" and isinstance(file, int):
        found.ctime_ns = system.changed_at(file) or found.ctime_ns
    return found


if sys.platform == "linux":
    _libc = ctypes.CDLL(None, use_errno=True)
    _NO_FOLLOW = 0x100
    _CURRENT_FOLDER, _EMPTY_PATH, _FORCE_SYNC, _DONT_SYNC, _BASIC_STATS = -100, 0x1000, 0x2000, 0x4000, 0x7FF
    _STATX = struct.Struct("=16xI8xH2xQQQ40xqI4xqI12xII")
    _Buffer = ctypes.c_char * 256
    _OPENAT2, _RESOLVE_CACHED = 437, 0x20

    def from_server(file: str | int, follow: bool = True) -> Attributes:
        if isinstance(file, int):
            return _statx(_libc, file, b"", _FORCE_SYNC | _EMPTY_PATH)
        return _statx(_libc, _CURRENT_FOLDER, os.fsencode(file), _FORCE_SYNC if follow else _FORCE_SYNC | _NO_FOLLOW)

    def from_kernel(fd: int) -> Attributes:
        """What the kernel has at hand. That cannot block on FUSE or NFS, so it is not worth letting go of the GIL."""
        return _statx(system.libc_with_gil, fd, b"", _DONT_SYNC | _EMPTY_PATH)

    def _statx(libc: ctypes.CDLL, fd: int, path: bytes, flags: int) -> Attributes:
        buffer = _Buffer()
        if libc.statx(fd, path, flags, _BASIC_STATS, buffer):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        nlink, mode, inode, size, blocks, ctime, ctime_ns, mtime, mtime_ns, major, minor = _STATX.unpack_from(buffer)
        ctime_ns += ctime * 10**9
        mtime_ns += mtime * 10**9
        return Attributes(os.makedev(major, minor), nlink, mode, inode, size, blocks, ctime_ns, mtime_ns)

    def can_ask_server() -> bool:
        """Old kernels, old C libraries and some sandboxes have no statx."""
        return hasattr(_libc, "statx") and not _libc.statx(_CURRENT_FOLDER, b"/proc", 0, 0, _Buffer())

    def is_name_cached(path: str) -> bool:
        """Whether the kernel could look `path` up without asking the file system. True if it will not say."""
        how = struct.pack("=QQQ", O_PATH | os.O_CLOEXEC, 0, _RESOLVE_CACHED)
        fd = _libc.syscall(_OPENAT2, _CURRENT_FOLDER, os.fsencode(path), how, ctypes.c_size_t(len(how)))
        if fd < 0:
            return ctypes.get_errno() != errno.EAGAIN
        os.close(fd)
        return True

else:
    from_server = from_kernel = of_file

    def can_ask_server() -> bool:
        return False

    def is_name_cached(path: str) -> bool:
        return True
