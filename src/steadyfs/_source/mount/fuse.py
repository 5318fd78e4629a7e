"""The backend for a FUSE mount, where a daemon answers in the kernel's place and each has its own ways."""

import errno
import mmap
import os
import re
import sys
import time
from collections import deque

from ..._base.mounts import Mount, MountTable
from ..._base.system import set_direct, stat
from .. import faults
from ..attempt import Attempt
from ..backend import ServerClock, Version
from . import attributes, descriptors, reads
from .attributes import Attributes
from .backend import MountBackend, changed_at, may_be_clipped

# These answer getattr from a cache of their own, which only an open refreshes.
_CHECKED_BY_OPENING = ("fuse.s3fs", "fuse.sshfs")
# These make inode numbers up, anew for each mount or lookup.
_NO_INODES = ("s3fs", "sshfs", "gcsfuse", "rclone", "goofys", "geesefs", "blobfuse", "blobfuse2", "mountpoint-s3")

_PROMPT = 0.1  # seconds for a whole fetch
_SPARE_BUFFERS = 64
_LARGEST_REQUEST = 128 << 10  # the most that every kernel asks a daemon for at once


class FuseBackend(MountBackend):
    """It reads with O_DIRECT, which halves the kernel's work, and which lets a small file do without a round trip.

    NFS keeps a file's pages between opens, which is worth more when our own cache is full.
    """

    def __init__(self, mount: Mount, table: MountTable, clock: ServerClock) -> None:
        super().__init__(mount, table, clock)
        self.has_inodes = mount.program not in _NO_INODES
        self.check_opens |= mount.kind in _CHECKED_BY_OPENING
        # s3fs-fuse moves no time until it uploads, and sshfs has no time that `cp -p` does not keep.
        self.hides_writes = mount.writable and not self.has_inodes
        self.loses_files |= mount.remote
        self._may_have_fresh_names = self._can_ask_server and not self.check_opens
        self._can_read_direct = sys.platform == "linux" and mount.remote
        max_read = re.search(r"max_read=(\d+)", mount.options)
        self._one_request = min(int(max_read[1]), _LARGEST_REQUEST) if max_read else _LARGEST_REQUEST
        self._buffers: deque[memoryview] = deque(maxlen=_SPARE_BUFFERS)

    def is_at_rest(self, found: Attributes) -> bool:
        """Whether the file has not changed for a while, by the server's clock and by ours."""
        changed_ns = changed_at(found)
        changed = changed_ns / 1e9
        tick = ServerClock.FINE_TICK if changed_ns % 10**9 else ServerClock.COARSE_TICK
        return time.time() - changed > ServerClock.COARSE_TICK and self._clock.is_tick_over(changed, tick)

    def _after_lookup(self, path: str, found: Attributes) -> None:
        """Learn whether the mount caches no names, so that a plain `stat` asks the server, in one trip and not two.

        Just after a lookup, the name is cached unless none is. Its folder shows that we can tell.
        """
        if not (self._may_have_fresh_names and self._is_own(found)):
            return
        began = time.monotonic()
        stat(path)
        is_fresh = not attributes.is_name_cached(path) and attributes.is_name_cached(os.path.dirname(path))
        if not is_fresh or time.monotonic() - began < 0.5:  # or a cached name may simply have expired
            self._has_fresh_names = is_fresh
            self._may_have_fresh_names = False

    def _stat(self, path: str, follow: bool) -> os.stat_result:
        found = super()._stat(path, follow)
        if self._can_ask_server and may_be_clipped(attributes.of(found)):
            size = attributes.from_server(path).size
            found = stat(path)
            if found.st_size != size:
                raise faults.failure(errno.EAGAIN, "The file's size is changing")
        return found

    def read(self, fd: int, start: int, end: int, found: Attributes, version: Version, attempt: Attempt) -> bytes:
        if start < end and self._reads_direct(found, attempt):
            try:
                set_direct(descriptors.require(fd), True)
                if start or end < found.size or found.size >= self._one_request:
                    return reads.read(fd, start, end, version, attempt, self._pread_direct)
                return self._read_past_the_end(fd, end)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
            self._can_read_direct = False
            set_direct(descriptors.require(fd), False)
        return super().read(fd, start, end, found, version, attempt)

    def _is_snapshot(self, found: Attributes, attempt: Attempt, began: float) -> bool:
        """One request gave all of a file that was at rest a moment before, and the copy is checked before each use."""
        was_one_request = 0 < found.size < self._one_request and self._reads_direct(found, attempt)
        was_just_described = self._has_fresh_names and time.monotonic() - began < _PROMPT
        return was_one_request and was_just_described and not attempt.policy.revalidate and self.is_at_rest(found)

    def _reads_direct(self, found: Attributes, attempt: Attempt) -> bool:
        """Without our cache, the kernel's is worth filling."""
        if attempt.handle and attempt.handle.is_lent:
            return False
        return self._can_read_direct and attempt.policy.use_cache is not False and self._is_own(found)

    def _read_past_the_end(self, fd: int, size: int) -> bytes:
        """The kernel would cut an ordinary read to the size that it last heard of, and so hide a longer file."""
        data = self._pread_direct(fd, size + 1, 0)
        if len(data) > size:
            raise faults.changed()
        if len(data) < size:
            raise reads.ended_early(len(data))
        return data

    def _pread_direct(self, fd: int, size: int, offset: int) -> bytes:
        try:
            buffer = self._buffers.pop()
        except IndexError:
            # Shared memory: a fork in mid-read would leave the answer in the child's copy of a private page.
            buffer = memoryview(mmap.mmap(-1, reads.PART))
        try:
            pages = buffer[: size + -size % mmap.PAGESIZE]
            length = os.preadv(fd, [pages], offset)  # type: ignore[attr-defined, unused-ignore]
            return buffer[: min(length, size)].tobytes()
        finally:
            self._buffers.append(buffer)
