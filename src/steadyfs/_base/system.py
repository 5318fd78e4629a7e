"""The system calls that differ between platforms, and the real ones that `install` replaces."""

import contextlib
import ctypes
import errno
import os
import struct
import sys
from builtins import open as real_open
from os import access, lstat, scandir, stat
from stat import S_ISDIR
from typing import Any

__all__ = [
    "BINARY",
    "HAS_SPARSE_FILES",
    "WRITE_SIZE",
    "access",
    "allocate",
    "allocated",
    "clone",
    "descriptor_limit",
    "lock_holder",
    "lstat",
    "make_private",
    "new_memory_file",
    "pread",
    "pread_into",
    "pwrite",
    "pwritev",
    "real_open",
    "replaced",
    "scandir",
    "set_direct",
    "stat",
    "try_flock",
    "try_lock",
    "unlink",
    "unlock",
    "usable_cores",
    "user",
]

#: For larger writes Linux takes large runs of free pages, which a virtual machine may first have to get from its host.
#: docs/benchmarks.md has what this is worth.
WRITE_SIZE = 64 << 10
HAS_SPARSE_FILES = sys.platform != "win32"

if sys.platform == "win32":
    import msvcrt
    from ctypes import wintypes

    BINARY = os.O_BINARY
    _USER = os.environ.get("USERNAME", "user")
    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _END_OF_FILE, _LOCK_HELD = 38, 33
    _NS_FROM_1601_TO_1970 = 11_644_473_600 * 10**9

    class _Overlapped(ctypes.Structure):
        _fields_ = (("status", ctypes.c_size_t * 2), ("offset", ctypes.c_uint64), ("event", wintypes.HANDLE))

    def _call(function: str, fd: int, offset: int, *args: object, expected: int = 0) -> bool:
        handle = wintypes.HANDLE(msvcrt.get_osfhandle(fd))
        if getattr(_kernel, function)(handle, *args, ctypes.byref(_Overlapped(offset=offset))):
            return True
        if ctypes.get_last_error() != expected:
            raise ctypes.WinError(ctypes.get_last_error())
        return False

    def pread(fd: int, size: int, offset: int, /) -> bytes:
        buffer, done = ctypes.create_string_buffer(size), wintypes.DWORD()
        _call("ReadFile", fd, offset, buffer, size, ctypes.byref(done), expected=_END_OF_FILE)
        return ctypes.string_at(buffer, done.value)

    def _pwrite(fd: int, data: bytes, offset: int, /) -> int:
        done = wintypes.DWORD()
        _call("WriteFile", fd, offset, data, len(data), ctypes.byref(done))
        return done.value

    def try_lock(fd: int, offset: int, size: int = 1, shared: bool = False) -> bool:
        without_waiting, exclusive = 1, 2
        flags = without_waiting if shared else without_waiting | exclusive
        return _call("LockFileEx", fd, offset, flags, 0, size, 0, expected=_LOCK_HELD)

    def try_flock(fd: int, exclusive: bool) -> bool:
        return True  # a file that is open cannot be removed anyway

    def allocated(found: os.stat_result) -> int:
        return found.st_size

    def unlink(path: str) -> None:
        os.chmod(path, 0o600)  # or one that is read-only would stay
        os.unlink(path)

    def unlock(fd: int, offset: int, size: int = 1) -> None:
        _call("UnlockFileEx", fd, offset, 0, size, 0)

    def descriptor_limit() -> int:
        return 8192

    def user() -> int | str:
        return _USER

    def changed_at(fd: int) -> int:
        """When the file's data or attributes last changed, in ns since 1970; 0 if no such time is kept."""
        basic_info = (ctypes.c_int64 * 5)()
        handle = wintypes.HANDLE(msvcrt.get_osfhandle(fd))
        if not _kernel.GetFileInformationByHandleEx(handle, 0, basic_info, ctypes.sizeof(basic_info)):
            raise ctypes.WinError(ctypes.get_last_error())
        return max(int(basic_info[3]) * 100 - _NS_FROM_1601_TO_1970, 0)

else:
    import fcntl
    import resource
    from os import pread, unlink
    from os import pwrite as _pwrite

    BINARY = 0
    user = os.geteuid

    def descriptor_limit() -> int:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return limit if limit > 0 else 1 << 20

    def try_flock(fd: int, exclusive: bool) -> bool:
        """This kind of lock lasts while any duplicate or mapping of the descriptor does, in any process."""
        try:
            fcntl.flock(fd, fcntl.LOCK_NB | (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH))
        except OSError as error:
            return error.errno not in _HELD
        return True

    def allocated(found: os.stat_result) -> int:
        return found.st_blocks * 512


def usable_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def pread_into(fd: int, buffer: memoryview, offset: int) -> int:
    if sys.platform == "linux":
        return os.preadv(fd, [buffer], offset)
    data = pread(fd, len(buffer), offset)
    buffer[: len(data)] = data
    return len(data)


def clone(source: int, destination: int) -> bool:
    """Make a file a copy of another that shares its blocks. False where the disk cannot do that."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            ficlone = 0x40049409
            fcntl.ioctl(destination, ficlone, source)
            return True
    return False


def pwrite(fd: int, data: bytes, offset: int) -> None:
    """Write all of `data`. A short write means that the disk filled up."""
    if _pwrite(fd, data, offset) != len(data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def allocate(fd: int, offset: int, size: int) -> None:
    """Extend the file over a range that is about to be written. On Linux that also makes writing cheaper."""
    if sys.platform == "linux":
        os.posix_fallocate(fd, offset, size)
    else:
        pwrite(fd, b"\0", offset + size - 1)


def pwritev(fd: int, parts: list[bytes], offset: int) -> None:
    """Write all of `parts`, about WRITE_SIZE at a time."""
    group: list[bytes | memoryview] = []
    size = 0
    for part in parts:
        for piece in (part,) if len(part) <= WRITE_SIZE else _pieces(part):
            group.append(piece)
            size += len(piece)
            if size >= WRITE_SIZE:
                _write_group(fd, group, size, offset)
                offset += size
                group = []
                size = 0
    if size:
        _write_group(fd, group, size, offset)


def new_memory_file() -> int:
    """On Linux. Pythons that were built against an old C library, as uv's are, have no `os.memfd_create`."""
    if sys.platform == "linux":
        close_on_exec = 1
        fd: int = libc_with_gil.memfd_create(b"steadyfs", close_on_exec)
        if fd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return fd
    raise NotImplementedError


def _pieces(data: bytes) -> list[memoryview]:
    return [memoryview(data)[at : at + WRITE_SIZE] for at in range(0, len(data), WRITE_SIZE)]


def _write_group(fd: int, group: list[bytes | memoryview], size: int, offset: int) -> None:
    if sys.platform != "linux":
        pwrite(fd, b"".join(group), offset)
    elif os.pwritev(fd, group, offset) != size:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


_HELD = (errno.EAGAIN, errno.EACCES)  # any other errno means a disk without locks, which only save work


def set_direct(fd: int, on: bool) -> None:
    """Make a file's reads go past the kernel's cache. EINVAL where that cannot be done."""
    if on:
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))


def lock_holder(fd: int, offset: int) -> int:
    """The process that has locked this byte. 0 if it cannot be told, as for one in another container."""
    return 0


if sys.platform == "linux":
    #: Letting go of the GIL for a microsecond's call costs two context switches while other threads want it.
    #: Only for calls that wait for no disk and no server, since all threads would wait with them.
    libc_with_gil = ctypes.PyDLL(None, use_errno=True)

if sys.platform == "linux" and sys.maxsize > 2**32:
    _FLOCK = struct.Struct("hhqqi4x")

    def try_lock(fd: int, offset: int, size: int = 1, shared: bool = False) -> bool:
        """Lock a range for this process. The lock ends with the process, and is not inherited."""
        kind = fcntl.F_RDLCK if shared else fcntl.F_WRLCK
        failed = libc_with_gil.fcntl(fd, fcntl.F_SETLK, _FLOCK.pack(kind, 0, offset, size, 0))
        return not failed or ctypes.get_errno() not in _HELD

    def unlock(fd: int, offset: int, size: int = 1) -> None:
        libc_with_gil.fcntl(fd, fcntl.F_SETLK, _FLOCK.pack(fcntl.F_UNLCK, 0, offset, size, 0))

    def lock_holder(fd: int, offset: int) -> int:
        *_, pid = _FLOCK.unpack(fcntl.fcntl(fd, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, offset, 1, 0)))
        return max(int(pid), 0)

    def set_direct(fd: int, on: bool) -> None:
        if libc_with_gil.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT if on else 0):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

elif sys.platform != "win32":

    def try_lock(fd: int, offset: int, size: int = 1, shared: bool = False) -> bool:
        try:
            fcntl.lockf(fd, fcntl.LOCK_NB | (fcntl.LOCK_SH if shared else fcntl.LOCK_EX), size, offset)
        except OSError as error:
            return error.errno not in _HELD
        return True

    def unlock(fd: int, offset: int, size: int = 1) -> None:
        with contextlib.suppress(OSError):
            fcntl.lockf(fd, fcntl.LOCK_UN, size, offset)


def make_private(folder: str) -> None:
    """Create a folder that only this user can enter, or make sure that the existing one is such."""
    os.makedirs(folder, mode=0o700, exist_ok=True)
    if sys.platform != "win32":
        found = lstat(folder)
        if not S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
            raise PermissionError(errno.EACCES, "Not a folder that this user owns", folder)
        if found.st_mode & 0o077:
            os.chmod(folder, 0o700)


#: What `install` has replaced in libraries that steadyfs may import only afterwards, by full name.
replaced: dict[str, Any] = {}
