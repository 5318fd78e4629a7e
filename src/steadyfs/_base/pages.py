"""Memory that all of a user's processes on this machine share: small mapped files in a private folder."""

import contextlib
import mmap
import os
import sys
import weakref

from .locks import LockFile
from .system import USER, make_private

# A map holds a descriptor of its own, so the rule of one opening a process holds for it too.
_mapped: weakref.WeakValueDictionary[str, "Page"] = weakref.WeakValueDictionary()


def shared_folder() -> str | None:
    """The private folder. It ignores $TMPDIR, which differs between the jobs on one node."""
    if override := os.environ.get("STEADYFS_RUNTIME_DIR"):
        parents = [override]
    elif sys.platform == "win32":
        parents = [os.path.expandvars(r"%LOCALAPPDATA%\Temp")]
    else:
        parents = [parent for parent in ("/dev/shm", "/tmp", "/var/tmp") if os.access(parent, os.W_OK)]
    for parent in parents:
        folder = os.path.join(parent, f"steadyfs-run1-{USER}")
        with contextlib.suppress(OSError):
            make_private(folder)
            return folder
    return None


class Page:
    """Zeroed memory and locks. Without a path, or if its file cannot be made, it is this process's alone."""

    def __init__(self, size: int, path: str | None = None) -> None:
        self.file: LockFile | None = None
        if path is not None:
            with contextlib.suppress(OSError, ValueError):
                file = LockFile.at(path)
                if os.fstat(file.fd).st_size < size:
                    # Touching an unallocated page of a full disk would be SIGBUS.
                    if sys.platform == "linux":
                        os.posix_fallocate(file.fd, 0, size)
                    elif sys.platform != "win32":  # there, mapping it makes it grow
                        os.ftruncate(file.fd, size)
                self.memory = mmap.mmap(file.fd, size)
                self.file = file
                os.utime(path)  # shows that it is in use; Windows may refuse
        if self.file is None:
            self.memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        self._held: set[int] = set()

    @staticmethod
    def at(path: str, size: int) -> "Page":
        page = _mapped.get(path)
        if page is None or page.file is None or not page.file.is_at(path):
            page = _mapped[path] = Page(size, path)
        return page

    def numbers(self, start: int, count: int) -> "memoryview[float]":
        return memoryview(self.memory)[start : start + 8 * count].cast("d")

    def try_lock(self, number: int) -> bool:
        if self.file is not None:
            return self.file.try_lock(number)
        free = number not in self._held
        self._held.add(number)
        return free

    def unlock(self, number: int) -> None:
        if self.file is not None:
            self.file.unlock(number)
        self._held.discard(number)
