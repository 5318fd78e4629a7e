"""The index: a hash table in one file, whose buckets are small enough that a look-up is one read.

It is read and written with pread and pwrite. Mapped, a truncated file or a full disk would be SIGBUS.
"""

import dataclasses
import operator
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from xxhash import xxh3_64_intdigest

from .._base.clock import Clock
from .._base.threads import new_lock
from .disk import Disk
from .entry import NO_PACK, Entry

BUCKET = 4096
_CELL = struct.Struct("<QQQIIIHHIIdd")
CELL = _CELL.size
_cell_fields = operator.attrgetter(*(field.name for field in dataclasses.fields(Entry)[:12]))
_FREE = bytes(CELL)
_GHOSTS = BUCKET - 8 * CELL  # where a bucket's entries end and its ghosts begin
_USE = struct.Struct("<IIdd")  # the end of a cell
_HEADER = struct.Struct("<QQQQQ")
_header_fields = operator.attrgetter("buckets", "open_pack", "open_pack_size", "other_packs_size", "copies_size")
_CHECKSUM = struct.Struct("<Q")
#: Seconds for which a miss is not put down to a table that has grown. At worst that costs one more fetch.
_HEADER_HOLDS = 0.01
_USUAL_WAIT = 0.1
_LOCK_PATIENCE = 5.0
_COPY_STEP = 4 * BUCKET  # Linux keeps what one write made as one unit, and each later write into it pays for its size
#: A scan pauses after this many buckets. A quick system call would not do: it has the GIL back before a reader wakes.
_SCAN_STEP = 8
_SCAN_PAUSE = 0.00005
#: Lock numbers. Those from CLAIMS up are for single files.
_WRITING, EVICTING, CLAIMS = range(3)


@dataclass(slots=True)
class Header:
    buckets: int
    open_pack: int  # where the next entry goes; 0 for none
    open_pack_size: int
    other_packs_size: int
    copies_size: int

    @property
    def total_size(self) -> int:
        return BUCKET + self.buckets * BUCKET + self.other_packs_size + self.open_pack_size + self.copies_size


class Index:
    """Writers hold the lock (`with index:`). Readers need none, because each entry's checksum has the last word."""

    def __init__(self, path: str, disk: Disk, clock: Clock) -> None:
        self.file = disk.open_locks(path)
        self._disk = disk
        self._clock = clock
        self._mask = 0
        self._header_read_at = 0.0
        self._threads = new_lock(self)
        self._is_lock_stuck = False
        self.header()

    def find(self, short_key: int) -> Entry | None:
        """It may be a ghost."""
        start = self._bucket_of(short_key)
        bucket = self._disk.pread(self.file.number, BUCKET, start)
        at = _position(bucket, short_key)
        if at < 0:
            return self.find(short_key) if self._has_grown() else None
        entry = Entry(*_CELL.unpack_from(bucket, at))
        entry.cell = start + at
        return entry

    def is_in_its_bucket(self, entry: Entry) -> bool:
        """False if its cell is not known, or the table has grown since it was found."""
        return 0 <= entry.cell - self._bucket_of(entry.short_key) < BUCKET

    def write_use(self, entry: Entry, cell: int) -> None:
        """Without the lock. If another entry has taken the cell meanwhile, the seal will not fit it."""
        use = _USE.pack(entry.job, entry.seal, entry.checked, entry.used)
        self._disk.pwrite(self.file.fd, use, cell + CELL - _USE.size)

    def header(self) -> Header | None:
        """None if it is missing or damaged."""
        self._header_read_at = self._clock.monotonic()
        raw = self._disk.pread(self.file.fd, _HEADER.size + _CHECKSUM.size, 0)
        if raw[_HEADER.size :] != _CHECKSUM.pack(xxh3_64_intdigest(raw[: _HEADER.size])):
            self._mask = max(self.buckets_on_disk(), 1) - 1
            return None
        header = Header(*_HEADER.unpack_from(raw))
        self._mask = header.buckets - 1
        return header

    def buckets_on_disk(self) -> int:
        return power_of_two_within(self._disk.stat(self.file.fd).st_size // BUCKET - 1)

    def entries(self) -> Iterator[Entry]:
        """All but the ghosts."""
        self.header()
        mask = self._mask
        for first in range(0, mask + 1, _SCAN_STEP):
            cells = self._disk.pread(self.file.fd, min(_SCAN_STEP, mask + 1) * BUCKET, BUCKET + first * BUCKET)
            self._clock.sleep(_SCAN_PAUSE)
            whole_cells = cells[: len(cells) - len(cells) % CELL]
            for number, fields in enumerate(_CELL.iter_unpack(whole_cells)):
                short_key, _, _, pack = fields[:4]
                if pack and short_key & mask == first + number * CELL // BUCKET:
                    yield Entry(*fields)

    def _bucket_of(self, short_key: int) -> int:
        return BUCKET + (short_key & self._mask) * BUCKET

    def _has_grown(self) -> bool:
        mask = self._mask
        if self._clock.monotonic() - self._header_read_at > _HEADER_HOLDS:
            self.header()
        return mask != self._mask

    # Under the lock

    def __enter__(self) -> None:
        self._threads.acquire()
        try:
            if not self.file.try_lock(_WRITING):
                self._wait_for_lock()
        except BaseException:
            self._threads.release()
            raise
        self._is_lock_stuck = False

    def __exit__(self, *_: object) -> None:
        self.file.unlock(_WRITING)
        self._threads.release()

    def _wait_for_lock(self) -> None:
        began = self._clock.monotonic()
        while not self.file.try_lock(_WRITING):
            waited = self._clock.monotonic() - began
            if waited > _LOCK_PATIENCE or (waited > _USUAL_WAIT and self.file.is_holder_stopped(_WRITING)):
                self._is_lock_stuck = True
            if self._is_lock_stuck:
                raise TimeoutError("another process holds its lock, and has been stopped or waits for the disk")
            self._clock.sleep(min(waited / 4, 0.01))

    def write_header(self, header: Header) -> None:
        raw = _HEADER.pack(*_header_fields(header))
        self._disk.pwrite(self.file.fd, raw + _CHECKSUM.pack(xxh3_64_intdigest(raw)), 0)
        self._mask = header.buckets - 1

    def truncate(self, size: int) -> None:
        self._disk.truncate(self.file.fd, size)

    def write(self, entry: Entry, packs: Callable[[], set[int]]) -> bool:
        """False if its bucket is full."""
        cell = self.cell_for(entry.short_key, packs)
        if cell is not None:
            self._disk.pwrite(self.file.fd, _CELL.pack(*_cell_fields(entry)), cell)
        return cell is not None

    def cell_for(self, short_key: int, packs: Callable[[], set[int]]) -> int | None:
        """The key's own cell, or a free one. `packs` gives those that exist."""
        start = self._bucket_of(short_key)
        bucket = self._disk.pread(self.file.number, BUCKET, start).ljust(BUCKET, b"\0")
        at = _position(bucket, short_key)
        if at >= _GHOSTS:
            self._disk.pwrite(self.file.fd, _FREE, start + at)
        if not 0 <= at < _GHOSTS:
            at = _position(bucket, 0)
        if not 0 <= at < _GHOSTS:
            bucket = self._without_dead_entries(bucket, start, packs())
            at = _position(bucket, 0)
            if at < 0:
                return None
            self._disk.pwrite(self.file.fd, bucket, start)
        return start + at

    def _without_dead_entries(self, bucket: bytes, start: int, packs: set[int]) -> bytes:
        """Entries of evicted packs, and the copies that `double` left, give way. The rest stay where they are."""
        cells = []
        for at in range(0, _GHOSTS, CELL):
            entry = Entry(*_CELL.unpack_from(bucket, at))
            is_alive = (entry.pack in packs or entry.pack == NO_PACK) and self._bucket_of(entry.short_key) == start
            cells.append(bucket[at : at + CELL] if is_alive else _FREE)
        return b"".join(cells)

    def write_ghost(self, ghost: Entry, outdated: float) -> None:
        """The first ghosts stay. If each new one displaced an old one, none would last the epoch that it must."""
        start = self._bucket_of(ghost.short_key) + _GHOSTS
        cells = self._disk.pread(self.file.fd, BUCKET - _GHOSTS, start).ljust(BUCKET - _GHOSTS, b"\0")
        at = _position(cells, ghost.short_key)
        if at < 0:
            others = (Entry(*fields) for fields in _CELL.iter_unpack(cells))
            free = (number for number, other in enumerate(others) if not outdated < other.used <= ghost.used)
            at = next(free, -1) * CELL
        if at >= 0:
            self._disk.pwrite(self.file.fd, _CELL.pack(*_cell_fields(ghost)), start + at)

    def free(self, cell: int) -> None:
        self._disk.pwrite(self.file.fd, _FREE, cell)

    def double(self, header: Header) -> None:
        """Append a copy of the table. Each entry is then in its new bucket, and its other copy is dropped lazily."""
        size = header.buckets * BUCKET
        for done in range(0, size, _COPY_STEP):
            length = min(_COPY_STEP, size - done)
            buckets = self._disk.pread(self.file.fd, length, BUCKET + done).ljust(length, b"\0")
            self._disk.pwrite(self.file.fd, buckets, BUCKET + size + done)
        header.buckets *= 2
        self.write_header(header)


def power_of_two_within(number: int) -> int:
    return 1 << number.bit_length() - 1 if number > 0 else 0


def _position(cells: bytes, short_key: int) -> int:
    """-1 if it is not there. Searching only each key's top byte is ten times as quick as searching all bytes."""
    needle = short_key.to_bytes(8, "little")
    tops = cells[7::CELL]
    number = tops.find(needle[7])
    while number >= 0 and not cells.startswith(needle, number * CELL):
        number = tops.find(needle[7], number + 1)
    return number * CELL if 0 <= number < len(cells) // CELL else -1
