"""Getting the bytes of an open file on a mount: exactly those that were asked for, or an error."""

import errno
import mmap
import os
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from .._base.mounts import Mount
from .._base.system import pread, set_direct
from .._base.threads import try_thread
from . import descriptors, faults
from .backend import Version
from .call import Call

Pread = Callable[[int, int, int], bytes]

_PART = 512 << 10
_SPARE_BUFFERS = 64
_STREAMS = 8
_FUSE_REQUEST = 128 << 10  # the most that every kernel asks a daemon for at once


class Direct:
    """Reads on a FUSE mount that go past the kernel's cache, which costs the kernel half as much.

    NFS is left out, as it keeps a file's pages between opens, which is worth more when our own cache is full.
    """

    def __init__(self, mount: Mount) -> None:
        most = re.search(r"max_read=(\d+)", mount.options)
        self._one_request = min(int(most[1]) if most else _FUSE_REQUEST, _FUSE_REQUEST)
        self._possible = sys.platform == "linux" and mount.fuse and mount.remote
        self._buffers: deque[memoryview] = deque(maxlen=_SPARE_BUFFERS)

    def is_snapshot(self, size: int) -> bool:
        """Whether a file of this size is read in one request that reaches past its end.

        The kernel cuts an ordinary read to the size that it last heard of, so only a further round trip shows that
        the file was not replaced by a longer one. This answer shows it by itself.
        """
        return size < self._one_request

    def read(self, fd: int, start: int, end: int, version: Version, call: Call[Any]) -> bytes | None:
        """None if it cannot be done on this mount. The kernel never asks about an empty file."""
        if not (self._possible and start < end and set_direct(descriptors.require(fd), True)):
            return None
        try:
            if start or not self.is_snapshot(version.size):
                return read(fd, start, end, version, call, self._pread)
            data = self._pread(fd, end + 1, 0)
            if len(data) != end:
                raise faults.changed() if len(data) > end else _ended_early(len(data))
            return data
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
        self._possible = False
        set_direct(descriptors.require(fd), False)
        return None

    def _pread(self, fd: int, size: int, offset: int) -> bytes:
        try:
            buffer = self._buffers.pop()
        except IndexError:
            # Shared memory: a fork in mid-read would leave the answer in the child's copy of a private page.
            buffer = memoryview(mmap.mmap(-1, _PART))
        try:
            pages = buffer[: size + -size % mmap.PAGESIZE]
            length = os.preadv(fd, [pages], offset)  # type: ignore[attr-defined, unused-ignore]
            return buffer[: min(length, size)].tobytes()
        finally:
            self._buffers.append(buffer)


def read(fd: int, start: int, end: int, version: Version, call: Call[Any], pread: Pread = pread) -> bytes:
    stretch = partial(_stretch, pread, fd)
    return stretch(start, end) if end - start <= _PART else _in_parts(stretch, start, end, version, call)


def _ended_early(at: int) -> OSError:
    return faults.failure(errno.EIO, f"The file ended early, at byte {at}")


def _stretch(pread: Pread, fd: int, start: int, end: int) -> bytes:
    data = pread(fd, end - start, start)
    while len(data) < end - start:
        more = pread(fd, end - start - len(data), start + len(data))
        if not more:
            raise _ended_early(start + len(data))
        data += more
    return data


def _in_parts(read_part: Callable[[int, int], bytes], start: int, end: int, version: Version, call: Call[Any]) -> bytes:
    """Read several stretches at once. Parts outlast a failed attempt, for as long as the version does."""
    owner = version.token if version.settled else object()
    call.drop_parts(but_for=owner)
    offsets = range(start, end, _PART)
    missing = [offset for offset in offsets if (owner, offset) not in call.parts]
    errors: list[Exception] = []

    def read_stretch(stretch: list[int]) -> None:
        try:
            for offset in stretch:
                call.keep((owner, offset), read_part(offset, min(offset + _PART, end)))
        except Exception as error:
            errors.append(error)

    first, *others = _stretches(missing)
    threads = []
    try:
        for stretch in others:
            if thread := try_thread(read_stretch, stretch):
                threads.append(thread)
            else:
                first += stretch
        read_stretch(first)
    finally:
        for thread in threads:
            thread.join()
    if errors:
        raise errors.pop()
    try:
        return b"".join([call.parts[owner, offset] for offset in offsets])
    except KeyError:  # another attempt has seen a newer version
        raise faults.changed() from None


def _stretches(offsets: list[int]) -> Iterator[list[int]]:
    length = max(1, -(-len(offsets) // _STREAMS))
    for first in range(0, len(offsets) or 1, length):
        yield offsets[first : first + length]
