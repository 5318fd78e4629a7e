"""The index: a hash table in one file, with a page for each bucket, so that a look-up is one read.

It is read and written with pread and pwrite. Mapped, a truncated file or a full disk would be SIGBUS.
"""

import os
import struct
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from .._base.locks import LockFile
from .._base.system import pread, pwrite
from .._base.threads import new_lock

PAGE = 4096
_SLOT = struct.Struct("<QQQIIIHHIIdd")
SLOT = _SLOT.size
_FREE = bytes(SLOT)
_GHOSTS = PAGE - 8 * SLOT  # where a bucket's entries end and its ghosts begin
_STAMP = struct.Struct("<IIdd")  # the end of a slot
_HEADER = struct.Struct("<QQQQ")
_CHECKSUM = struct.Struct("<Q")
_USUAL_WAIT, _LOCK_PATIENCE = 0.1, 5.0
_COPY_STEP = 4 * PAGE  # Linux keeps what one write made as one unit, and each later write into it pays for its size
#: Lock numbers. Those from CLAIMS up are for single files.
_WRITING, EVICTING, CLAIMS = 0, 1, 2


class Entry(NamedTuple):
    key: int
    version: int  # 0: it cannot be checked
    checksum: int
    pack: int  # 0: a ghost, which only records that a job missed this key when there was no room
    offset: int
    size: int
    name_size: int  # the name follows the data in the pack
    kind: int
    job: int  # the last to use it
    seal: int  # binds `checked` to this entry
    checked: float
    used: float
    at: int  # where in the index it was found


#: What a slot holds: an entry without `at`.
Fields = tuple[int, int, int, int, int, int, int, int, int, int, float, float]


class Header:
    """Where the next entry goes, and how much the other packs hold."""

    __slots__ = ("buckets", "end", "pack", "rest")

    def __init__(self, buckets: int, pack: int, end: int, rest: int) -> None:
        self.buckets, self.pack, self.end, self.rest = buckets, pack, end, rest

    @property
    def total(self) -> int:
        return PAGE + self.buckets * PAGE + self.rest + self.end


class Index:
    """Writers hold the lock (`with index:`). Readers need none, because each entry's checksum has the last word."""

    def __init__(self, path: str) -> None:
        self.file = LockFile.at(path)
        self._mask = 0
        self._threads = new_lock(self)
        self._stuck = False
        self.header()

    def find(self, key: int) -> Entry | None:
        start = PAGE + (key & self._mask) * PAGE
        page = pread(self.file.number, PAGE, start)
        at = _position(page, key)
        return None if at < 0 else tuple.__new__(Entry, (*_SLOT.unpack_from(page, at), start + at))

    def stamp(self, entry: Entry, job: int, seal: int, checked: float, used: float) -> None:
        """Note a use, without the lock. If another entry has taken the slot meanwhile, the seal will not fit it."""
        pwrite(self.file.fd, _STAMP.pack(job, seal, checked, used), entry.at + SLOT - _STAMP.size)

    def has_grown(self) -> bool:
        mask = self._mask
        if int.from_bytes(pread(self.file.fd, 8, 0), "little") == mask + 1:
            return False
        self.header()
        return mask != self._mask

    def header(self) -> Header | None:
        """None if it is missing or damaged."""
        raw = pread(self.file.fd, _HEADER.size + 8, 0)
        if raw[_HEADER.size :] != _CHECKSUM.pack(xxh3_64_intdigest(raw[: _HEADER.size])):
            self._mask = max(self.buckets_on_disk(), 1) - 1
            return None
        header = Header(*_HEADER.unpack_from(raw))
        self._mask = header.buckets - 1
        return header

    def buckets_on_disk(self) -> int:
        pages = os.fstat(self.file.fd).st_size // PAGE - 1
        return 1 << pages.bit_length() - 1 if pages > 0 else 0

    def entries(self) -> Iterator[Entry]:
        """All but the ghosts."""
        self.header()
        mask, step = self._mask, 64
        for first in range(0, mask + 1, step):
            pages = pread(self.file.fd, min(step, mask + 1) * PAGE, PAGE + first * PAGE)
            for number, fields in enumerate(_SLOT.iter_unpack(pages[: len(pages) - len(pages) % SLOT])):
                if fields[3] and fields[0] & mask == first + number // (PAGE // SLOT):
                    yield tuple.__new__(Entry, (*fields, PAGE + first * PAGE + number * SLOT))

    # Under the lock

    def __enter__(self) -> None:
        self._threads.acquire()
        try:
            if not self.file.try_lock(_WRITING):
                self._wait_for_lock()
        except BaseException:
            self._threads.release()
            raise
        self._stuck = False

    def __exit__(self, *_: object) -> None:
        self.file.unlock(_WRITING)
        self._threads.release()

    def _wait_for_lock(self) -> None:
        began = time.monotonic()
        while not self.file.try_lock(_WRITING):
            waited = time.monotonic() - began
            self._stuck |= waited > _LOCK_PATIENCE or (waited > _USUAL_WAIT and self.file.is_holder_stopped(_WRITING))
            if self._stuck:
                raise TimeoutError("another process holds its lock, and may have been stopped")
            time.sleep(min(waited / 4, 0.01))

    def write_header(self, header: Header) -> None:
        raw = _HEADER.pack(header.buckets, header.pack, header.end, header.rest)
        pwrite(self.file.fd, raw + _CHECKSUM.pack(xxh3_64_intdigest(raw)), 0)
        self._mask = header.buckets - 1

    def truncate(self, size: int) -> None:
        os.ftruncate(self.file.fd, size)

    def write(self, entry: Fields, packs: Callable[[], set[int]], dry: bool = False) -> bool:
        """Put an entry in its key's slot or a free one. False if its bucket is full."""
        bucket = entry[0] & self._mask
        start = PAGE + bucket * PAGE
        page = pread(self.file.fd, PAGE, start).ljust(PAGE, b"\0")
        at = _position(page, entry[0])
        if at >= _GHOSTS:
            pwrite(self.file.fd, _FREE, start + at)
        if not 0 <= at < _GHOSTS:
            at = _position(page, 0)
        if not 0 <= at < _GHOSTS:
            # Entries of evicted packs, and the copies that `double` left, give way. The rest stay where they are.
            present = packs()
            page = b"".join(
                _SLOT.pack(*fields) if fields[3] in present and fields[0] & self._mask == bucket else _FREE
                for fields in _SLOT.iter_unpack(page[:_GHOSTS])
            )
            if (at := _position(page, 0)) < 0:
                return False
            pwrite(self.file.fd, page, start)
        if not dry:
            pwrite(self.file.fd, _SLOT.pack(*entry), start + at)
        return True

    def write_ghost(self, ghost: Fields, outdated: float) -> None:
        """The first ghosts stay. If each new one displaced an old one, none would last the epoch that it must."""
        start = PAGE + (ghost[0] & self._mask) * PAGE + _GHOSTS
        slots = pread(self.file.fd, PAGE - _GHOSTS, start).ljust(PAGE - _GHOSTS, b"\0")
        at = _position(slots, ghost[0])
        if at < 0:
            times = (fields[-1] for fields in _SLOT.iter_unpack(slots))
            at = next((n * SLOT for n, when in enumerate(times) if not outdated < when <= ghost[-1]), -1)
        if at >= 0:
            pwrite(self.file.fd, _SLOT.pack(*ghost), start + at)

    def remove(self, old: Entry) -> None:
        """Remove an entry, unless it has been replaced since it was found."""
        start = PAGE + (old.key & self._mask) * PAGE
        page = pread(self.file.fd, PAGE, start)
        at = _position(page, old.key)
        if at >= 0 and _SLOT.unpack_from(page, at)[:5] == old[:5]:
            pwrite(self.file.fd, _FREE, start + at)

    def double(self, header: Header) -> None:
        """Append a copy of the table. Each entry is then in its new bucket, and its other copy is dropped lazily."""
        size = header.buckets * PAGE
        for done in range(0, size, _COPY_STEP):
            length = min(_COPY_STEP, size - done)
            pwrite(self.file.fd, pread(self.file.fd, length, PAGE + done).ljust(length, b"\0"), PAGE + size + done)
        header.buckets *= 2
        self.write_header(header)


def _position(page: bytes, key: int) -> int:
    """Searching only each key's top byte is ten times as quick as searching the page."""
    needle, tops = key.to_bytes(8, "little"), page[7::SLOT]
    number = tops.find(needle[7])
    while number >= 0 and not page.startswith(needle, number * SLOT):
        number = tops.find(needle[7], number + 1)
    return number * SLOT if 0 <= number < len(page) // SLOT else -1
