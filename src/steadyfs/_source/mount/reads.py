"""Getting the bytes of an open file on a mount: exactly those that were asked for, or an error."""

import errno
from collections.abc import Callable, Iterator
from functools import partial

from ..._base.system import pread
from ..._base.threads import try_thread
from .. import faults
from ..attempt import Attempt, PartKey
from ..backend import Version

Pread = Callable[[int, int, int], bytes]

PART = 512 << 10
_STREAMS = 8


def read(fd: int, start: int, end: int, version: Version, attempt: Attempt, pread: Pread = pread) -> bytes:
    stretch = partial(_stretch, pread, fd)
    return stretch(start, end) if end - start <= PART else _in_parts(stretch, start, end, version, attempt)


def ended_early(at: int) -> OSError:
    return faults.failure(errno.EIO, f"The file ended early, at byte {at}")


def _stretch(pread: Pread, fd: int, start: int, end: int) -> bytes:
    data = pread(fd, end - start, start)
    while len(data) < end - start:
        more = pread(fd, end - start - len(data), start + len(data))
        if not more:
            raise ended_early(start + len(data))
        data += more
    return data


def _in_parts(
    read_part: Callable[[int, int], bytes], start: int, end: int, version: Version, attempt: Attempt
) -> bytes:
    """Read several stretches at once. Parts outlast a failed try, for as long as the version does."""
    owner = version.tag if version.trusted else object()
    resume = attempt.resume
    resume.keep_only(owner)
    offsets = range(start, end, PART)
    missing = [offset for offset in offsets if PartKey(owner, offset) not in resume.parts]
    errors: list[Exception] = []

    def read_stretch(stretch: list[int]) -> None:
        try:
            for offset in stretch:
                attempt.keep(PartKey(owner, offset), read_part(offset, min(offset + PART, end)))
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
        return b"".join([resume.parts[PartKey(owner, offset)] for offset in offsets])
    except KeyError:  # a hedge has seen a newer version
        raise faults.changed() from None


def _stretches(offsets: list[int]) -> Iterator[list[int]]:
    length = max(1, -(-len(offsets) // _STREAMS))
    for first in range(0, len(offsets) or 1, length):
        yield offsets[first : first + length]
