"""Shared copies: a large file is one sparse file, filled in place, with a checksum for each range in a file beside it.

Every method may raise OSError. FileNotFoundError means that there is no such copy.
"""

import contextlib
import functools
import io
import os
import re
import struct
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from .._base import system
from .._base.descriptor import Descriptor
from .._base.locks import LockFile
from .._base.mounts import boot
from .disk import Disk
from .entry import Copy, Part

#: Bytes to a checksum.
RANGE = 8 << 10
#: A stripe that was stored in one piece has a checksum of its own too, which is faster to verify than its ranges'.
STRIPE = 512 << 10
_SUM = 8  # bytes; all zero for a range that is missing
#: A file of checksums holds the copy's size, its seal, the ranges' checksums, the stripes', and the entry's name.
_SIZE_AT, _SEAL_AT, _SUMS_AT = 0, 8, 16
_NAME = re.compile(r"([0-9a-f]{16}-[0-9a-f]{16})(\.sums)?")
_LONGEST_NAME = 65535
_SUMS_AT_ONCE = 1 << 16
_DISK_BLOCK = 4096
_MOST_OPEN = 32
_HOLDS = 1 << 48  # the first of as many numbers of locks


class _Files(NamedTuple):
    data: Descriptor
    sums: Descriptor


class Found(NamedTuple):
    size: int
    is_damaged: bool  # what follows those bytes has a checksum that it does not match


class Hold:
    """Keeps a copy for a process's open files, with no descriptor for each."""

    def __init__(self, locks: LockFile, id: str) -> None:
        self._locks = locks
        self._number = _lock_number(id)
        self._owner = os.getpid()
        locks.share(self._number)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and self._owner == os.getpid():
            self._locks.unlock(self._number)


class Copies:
    def __init__(self, parent: str, disk: Disk) -> None:
        self._folder = os.path.join(parent, "copies")
        self._loans = os.path.join(parent, "loans")
        self._disk = disk
        self._readable: dict[str, _Files] = {}
        self._holds: weakref.WeakValueDictionary[str, Hold] = weakref.WeakValueDictionary()

    def path(self, id: str) -> str:
        return os.path.join(self._folder, id)

    def ids(self) -> set[str]:
        try:
            return {match[1] for match in map(_NAME.fullmatch, self._disk.names_in(self._folder)) if match}
        except FileNotFoundError:
            return set()

    def disk_use(self, id: str) -> int:
        use = 0
        for path in (self.path(id), self._sums_path(id)):
            with contextlib.suppress(FileNotFoundError):
                use += system.allocated(self._disk.stat(path))
        return use

    # Reading

    def packed_size(self, id: str) -> bytes:
        """What stands for the bytes of a copy's entry."""
        sums = self._files(id).sums
        return self._disk.pread(sums.number, _SEAL_AT, _SIZE_AT)

    def name(self, id: str) -> bytes:
        sums = self._files(id).sums
        size = int.from_bytes(self._disk.pread(sums.fd, _SEAL_AT, _SIZE_AT), "little")
        return self._disk.pread(sums.fd, _LONGEST_NAME, min(_name_at(size), self._disk.stat(sums.fd).st_size))

    def read_into(self, copy: Copy, buffer: memoryview, offset: int) -> Found:
        """As many whole ranges as are there and sound, from one that begins at `offset`."""
        files = self._files(copy.id)
        done = 0
        while done < len(buffer):
            at = offset + done
            step = buffer[done : done + STRIPE - at % STRIPE]  # still in the processor's cache when it is verified
            if len(step) == STRIPE and self._read_stripe(copy, files, step, at):
                done += STRIPE
                continue
            found = self._read_ranges(files, step, at)
            done += found.size
            if found.size < len(step):
                return Found(done, found.is_damaged)
        return Found(done, False)

    def has(self, copy: Copy, start: int, end: int) -> bool:
        """Whether these bytes have been stored. They are not verified."""
        return all(0 not in sums for _, sums in self._stored_sums(copy, start, end))

    def stored_size(self, copy: Copy) -> int:
        return sum(min(RANGE, copy.size - start) for start in self._stored_ranges(copy))

    def first_stored(self, copy: Copy) -> int | None:
        return next(self._stored_ranges(copy), None)

    def close_all(self) -> dict[str, _Files]:
        """They are closed when the caller lets go of the result."""
        files, self._readable = self._readable, {}
        return files

    # Filling

    def cost_of(self, part: Part) -> int:
        """The most that storing it adds to the disk's use."""
        try:
            allocated = system.allocated(self._disk.stat(self.path(part.copy.id)))
            overhead = 0
        except FileNotFoundError:
            allocated = 0
            overhead = 2 * _DISK_BLOCK
        rest = max(part.copy.size - allocated, 0)
        size = rest if part.reserves_all or not system.HAS_SPARSE_FILES else min(len(part.data), rest)
        return overhead + size + -size % _DISK_BLOCK + size // RANGE * _SUM

    def prepare(self, part: Part) -> None:
        """Under the index's lock: make the copy's files, and take the room for the part."""
        copy = part.copy
        if not self._is_whole(copy):
            self._create(copy)
        start, size = (0, copy.size) if part.reserves_all else (part.offset, len(part.data))
        if size and sys.platform == "linux" and system.allocated(self._disk.stat(self.path(copy.id))) < copy.size:
            file = self._for_writing(copy)
            self._disk.allocate(file.fd, start, size)

    def write(self, part: Part) -> None:
        """The bytes go before their checksums. Those that are there already are left alone, and so is the seal."""
        copy, offset, data = part.copy, part.offset, part.data
        if self.has(copy, offset, offset + len(data)):
            there = bytearray(len(data))
            if self.read_into(copy, memoryview(there), offset).size == len(data) and there == data:
                return
        sums = self._disk.open(self._sums_path(copy.id), os.O_RDWR)
        file = self._for_writing(copy)
        self._disk.pwritev(file.fd, [data], offset)
        self._disk.pwrite(sums.fd, _sums_of(memoryview(data), RANGE), _sum_at(offset))
        stripes = memoryview(data)[-offset % STRIPE :]
        if len(stripes) >= STRIPE:
            stripe_sums = _sums_of(stripes[: len(stripes) - len(stripes) % STRIPE], STRIPE)
            self._disk.pwrite(sums.fd, stripe_sums, _stripe_sum_at(copy.size, offset))

    def drop_damaged(self, copy: Copy) -> int:
        """Verify what is stored. Returns how many ranges were damaged, which now count as missing."""
        buffer = memoryview(bytearray(min(STRIPE, copy.size)))
        damaged = verified_to = 0
        for start in self._stored_ranges(copy):
            if start < verified_to:
                continue
            found = self.read_into(copy, buffer[: min(copy.size - start, STRIPE - start % STRIPE)], start)
            verified_to = start + found.size
            if found.is_damaged:
                sums = self._disk.open(self._sums_path(copy.id), os.O_RDWR)
                self._disk.pwrite(sums.fd, bytes(_SUM), _sum_at(verified_to))
                verified_to += RANGE
                damaged += 1
        return damaged

    # Handing out

    def sealed(self, copy: Copy) -> os.stat_result | None:
        """The copy as it is, if it has been verified whole since the machine started, and not changed since."""
        files = self._files(copy.id)
        found = self._disk.stat(files.data.fd)
        return found if self._disk.pread(files.sums.fd, _SUM, _SEAL_AT) == _seal_of(found) else None

    def seal(self, copy: Copy) -> int:
        """Make a complete copy read-only, and verify it. Returns how many ranges were damaged."""
        sums = self._disk.open(self._sums_path(copy.id), os.O_RDWR)
        self._disk.make_read_only(self.path(copy.id))
        data = self._files(copy.id).data
        found = self._disk.stat(data.fd)
        damaged = self.drop_damaged(copy)
        if not damaged and found.st_size == copy.size and self.has(copy, 0, copy.size):
            self._disk.pwrite(sums.fd, _seal_of(found), _SEAL_AT)
        return damaged

    def open_sealed(self, copy: Copy) -> io.FileIO | None:
        """It is not evicted while this file, a duplicate of it or a mapping of it is open."""
        with contextlib.ExitStack() as undo:
            file = undo.enter_context(self._disk.open_file(self.path(copy.id)))
            system.try_flock(file.fileno(), exclusive=False)
            if not is_same_content(self.sealed(copy), self._disk.stat(file.fileno())):
                return None
            undo.pop_all()
            return file

    def link(self, copy: Copy, path: str) -> bool:
        """Give a sealed copy another name, which also keeps it from being evicted. False if it is not sealed.

        That moves its ctime, so it is sealed anew. Take the index's lock, or another link may come between the two.
        """
        sealed = self.sealed(copy)
        if sealed is None:
            return False
        with contextlib.suppress(FileExistsError):
            self._disk.link(self.path(copy.id), path)
        linked = self._disk.stat(path)
        if not is_same_content(sealed, linked):
            self._disk.unlink(path)
            return False
        if linked.st_ctime_ns != sealed.st_ctime_ns:
            sums = self._disk.open(self._sums_path(copy.id), os.O_RDWR)
            self._disk.pwrite(sums.fd, _seal_of(linked), _SEAL_AT)
        return True

    def hold(self, id: str) -> Hold:
        hold = self._holds[id] = self._holds.get(id) or Hold(self._disk.open_locks(self._loans), id)
        return hold

    # Removing

    def is_held(self, id: str) -> bool:
        """By an open file, a tree, a descriptor or a mapping."""
        locks = self._disk.open_locks(self._loans)
        if not locks.try_lock(_lock_number(id)):
            return True
        locks.unlock(_lock_number(id))
        try:
            if self._disk.stat(self.path(id)).st_nlink > 1:
                return True
            file = self._disk.open(self.path(id), os.O_RDONLY)
        except FileNotFoundError:
            return False
        return not system.try_flock(file.fd, exclusive=True)

    def remove(self, id: str) -> object:
        """Only by unlinking, as to truncate a file kills those who map it.

        Freeing a large file's blocks takes a while. That happens when the caller lets go of the result.
        """
        self._readable.pop(id, None)
        kept_open = None
        if sys.platform != "win32":
            with contextlib.suppress(FileNotFoundError):
                kept_open = self._disk.open(self.path(id), os.O_RDONLY)
        for path in (self._sums_path(id), self.path(id)):
            with contextlib.suppress(FileNotFoundError):
                self._disk.unlink(path)
        return kept_open

    def _read_stripe(self, copy: Copy, files: _Files, buffer: memoryview, offset: int) -> bool:
        stored = self._disk.pread(files.sums.number, _SUM, _stripe_sum_at(copy.size, offset))
        if not any(stored) or self._disk.pread_into(files.data.number, buffer, offset) < STRIPE:
            return False
        return xxh3_64_intdigest(buffer) == int.from_bytes(stored, "little")

    def _read_ranges(self, files: _Files, buffer: memoryview, offset: int) -> Found:
        stored = self._disk.pread(files.sums.number, _sum_at(len(buffer)) - _SUMS_AT, _sum_at(offset))
        if not any(stored[:_SUM]):
            return Found(0, False)
        length = self._disk.pread_into(files.data.number, buffer, offset)
        computed = _sums_of(buffer[:length], RANGE)
        if computed == stored and length == len(buffer):
            return Found(length, False)
        sound = _leading_matches(computed, stored)
        return Found(sound * RANGE, any(stored[sound * _SUM : (sound + 1) * _SUM]))

    def _sums_path(self, id: str) -> str:
        return self.path(id) + ".sums"

    def _files(self, id: str) -> _Files:
        files = self._readable.get(id)
        if files is None or not self._disk.stat(files.sums.fd).st_nlink:
            self._readable.pop(id, None)
            sums = self._disk.open(self._sums_path(id), os.O_RDONLY)
            files = _Files(self._disk.open(self.path(id), os.O_RDONLY), sums)
            if len(self._readable) >= _MOST_OPEN:
                self._readable = {}
            self._readable[id] = files
        return files

    def _for_writing(self, copy: Copy) -> Descriptor:
        try:
            return self._disk.open(self.path(copy.id), os.O_RDWR)
        except PermissionError:  # it has been sealed
            self._disk.chmod(self.path(copy.id), 0o600)
            return self._disk.open(self.path(copy.id), os.O_RDWR)

    def _is_whole(self, copy: Copy) -> bool:
        try:
            sizes = [self._disk.stat(path).st_size for path in (self.path(copy.id), self._sums_path(copy.id))]
        except FileNotFoundError:
            return False
        return sizes == [copy.size, _name_at(copy.size) + len(copy.name)]

    def _create(self, copy: Copy) -> None:
        self.remove(copy.id)
        self._disk.make_private(self._folder)
        new = os.O_RDWR | os.O_CREAT | os.O_EXCL
        data = self._disk.open(self.path(copy.id), new)
        self._disk.truncate(data.fd, copy.size)
        sums = self._disk.open(self._sums_path(copy.id), new)
        self._disk.pwrite(sums.fd, copy.packed_size, _SIZE_AT)
        self._disk.pwrite(sums.fd, copy.name, _name_at(copy.size))

    def _stored_sums(self, copy: Copy, start: int, end: int) -> Iterator[tuple[int, list[int]]]:
        """Some at a time, each run with the offset in the copy at which it begins."""
        sums = self._files(copy.id).sums
        for offset in range(start - start % RANGE, end, _SUMS_AT_ONCE * RANGE):
            size = min(_sum_at(end) - _sum_at(offset), _SUMS_AT_ONCE * _SUM)
            packed = self._disk.pread(sums.fd, size, _sum_at(offset)).ljust(size, b"\0")
            yield offset, memoryview(packed).cast("Q").tolist()

    def _stored_ranges(self, copy: Copy) -> Iterator[int]:
        for offset, sums in self._stored_sums(copy, 0, copy.size):
            yield from (offset + number * RANGE for number, checksum in enumerate(sums) if checksum)


def is_same_content(sealed: os.stat_result | None, found: os.stat_result) -> bool:
    if sealed is None:
        return False
    return os.path.samestat(sealed, found) and (sealed.st_size, sealed.st_mtime_ns) == (
        found.st_size,
        found.st_mtime_ns,
    )


def _lock_number(id: str) -> int:
    return _HOLDS + xxh3_64_intdigest(id.encode()) % _HOLDS


def _sum_at(offset: int) -> int:
    """Where the checksum is of the first range that begins at or after this offset."""
    return _SUMS_AT + -(-offset // RANGE) * _SUM


def _stripe_sum_at(size: int, offset: int) -> int:
    """Likewise for a stripe, in a copy of this size."""
    return _sum_at(size) + -(-offset // STRIPE) * _SUM


def _name_at(size: int) -> int:
    return _stripe_sum_at(size, size)


def _sums_of(data: memoryview, unit: int) -> bytes:
    sums = [xxh3_64_intdigest(data[at : at + unit]) for at in range(0, len(data), unit)]
    return _packing(len(sums)).pack(*sums)


@functools.lru_cache(maxsize=64)
def _packing(count: int) -> struct.Struct:
    return struct.Struct(f"<{count}Q")


def _leading_matches(computed: bytes, stored: bytes) -> int:
    count = len(computed) // _SUM
    differing = (n for n in range(count) if computed[n * _SUM : (n + 1) * _SUM] != stored[n * _SUM : (n + 1) * _SUM])
    return next(differing, count)


def _seal_of(found: os.stat_result) -> bytes:
    """Nothing is synced, so a seal must not outlast a crash."""
    described = f"{boot()} {found.st_ino} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"
    return xxh3_64_intdigest(described.encode()).to_bytes(_SUM, "little")
