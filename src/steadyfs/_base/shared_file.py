"""Memory that all of a user's processes on this machine share: small mapped files in a private folder."""

import contextlib
import ctypes
import mmap
import os
import sys
import weakref

from .locks import LockFile
from .mounts import MountTable
from .system import access, make_private, user

_MAP_FIXED = 0x10
_mapped: weakref.WeakValueDictionary[str, SharedFile] = weakref.WeakValueDictionary()


def shared_folder(table: MountTable) -> str | None:
    """The private folder. It ignores $TMPDIR, which differs between the jobs on one node."""
    usual = ["/dev/shm", "/tmp", "/var/tmp"]
    if sys.platform == "win32":
        usual = [os.path.expandvars(r"%LOCALAPPDATA%\Temp")]
    named = os.environ.get("STEADYFS_RUNTIME_DIR")
    for parent in filter(None, [named, *usual]):
        # Memory that is mapped from a mount would stop every thread when the mount hangs.
        if table.resolve(os.path.abspath(parent)).mount.remote:
            continue
        folder = os.path.join(parent, f"steadyfs-run1-{user()}")
        with contextlib.suppress(OSError):
            if parent == named or access(parent, os.W_OK):
                make_private(folder)
                return folder
        if parent == named:
            break
    return None


def _map(fd: int, size: int) -> mmap.mmap:
    """Python's own map of a file holds a descriptor. Closing that would end this process's locks on the file or, if
    the program has closed it first, close a file of the program's. So the file is mapped over an anonymous map."""
    if sys.platform == "win32":
        return mmap.mmap(fd, size)
    memory = mmap.mmap(-1, size)
    address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory)))
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    if libc.mmap(address, ctypes.c_size_t(size), protection, flags, fd, ctypes.c_long(0)) != address.value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return memory


class SharedFile:
    """Zeroed memory and locks. Without a path, or if its file cannot be made, it is this process's alone."""

    def __init__(self, size: int, path: str | None = None) -> None:
        self._file: LockFile | None = None
        if path is not None:
            with contextlib.suppress(OSError, ValueError):
                file = LockFile.at(path)
                if os.fstat(file.fd).st_size < size:
                    # Touching an unallocated page of a full disk would be SIGBUS.
                    if sys.platform == "linux":
                        os.posix_fallocate(file.fd, 0, size)
                    elif sys.platform != "win32":  # there, mapping it makes it grow
                        os.ftruncate(file.fd, size)
                self.memory = _map(file.fd, size)
                self._file = file
                os.utime(path)  # shows that it is in use; Windows may refuse
        if self._file is None:
            self.memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        self._held: set[int] = set()

    @staticmethod
    def at(path: str, size: int) -> SharedFile:
        shared = _mapped.get(path)
        if shared is None or shared._file is None or not shared._file.is_at(path):
            shared = _mapped[path] = SharedFile(size, path)
        return shared

    def try_lock(self, number: int) -> bool:
        if self._file is not None:
            return self._file.try_lock(number)
        free = number not in self._held
        self._held.add(number)
        return free

    def unlock(self, number: int) -> None:
        if self._file is not None:
            self._file.unlock(number)
        self._held.discard(number)

    def is_held(self, number: int) -> bool:
        """False also where that cannot be told."""
        return self._file is not None and self._file.holder(number) != 0

    def is_holder_stopped(self, number: int) -> bool:
        return self._file is not None and self._file.is_holder_stopped(number)
