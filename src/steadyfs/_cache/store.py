"""Entries on disk: reading, adding and removing them within the size limits. Every method may raise OSError."""

import errno
import os
import shutil
import struct
import time
from collections.abc import Sequence
from typing import NamedTuple

from xxhash import xxh3_64_intdigest, xxh32_intdigest

from .._base.descriptor import Descriptor
from .._base.options import CacheSettings
from .._base.system import allocate, make_private, pread, pwrite, pwritev
from .index import PAGE, Entry, Fields, Header, Index
from .packs import Packs

#: What an entry holds: a whole file, the size of a large one, or a block of a large one.
WHOLE, HEAD, BLOCK = range(3)
#: Errors that say nothing about an entry or the cache's disk.
NOT_THE_DISKS_FAULT = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EBADF)
_LARGEST_ENTRY = 32 << 20
_WRITTEN_UNDER_LOCK = 128 << 10
_LOW = (1 << 64) - 1
_SEALED = struct.Struct("<Qd")


class Record(NamedTuple):
    """An entry that is to be added."""

    key: int
    name: bytes
    data: bytes
    version: int
    kind: int
    job: int
    checked: float
    used: float


def seal(checksum: int, checked: float) -> int:
    return xxh32_intdigest(_SEALED.pack(checksum, checked))


def _checksum(key: int, data: bytes, version: int, kind: int) -> int:
    return xxh3_64_intdigest(data) ^ key >> 64 ^ version ^ kind


def _ghost(key: int, job: int) -> Fields:
    return key & _LOW, 0, 0, 0, 0, 0, 0, 0, job, 0, 0, time.time()


class Store:
    def __init__(self, folder: str, settings: CacheSettings) -> None:
        make_private(folder)
        self.folder = folder
        self._index_path = os.path.join(folder, "index")
        self.index = Index(self._index_path)
        self.packs = Packs(folder)
        disk = shutil.disk_usage(folder)
        self.max_size = (disk.free + self.size()) // 2 if settings.max_size is None else settings.max_size
        self.min_free = settings.min_free if isinstance(settings.min_free, int) else int(disk.total * settings.min_free)
        self.pack_size = min(max(self.max_size // 64, PAGE), 1 << 30)
        self._below_floor = 0
        self._spendable = 0  # bytes that may be written before the disk is looked at again

    def size(self) -> int:
        header = self.index.header()
        return header.total if header else sum(found.st_size for found in self.packs.stats().values())

    def is_crowded_out(self) -> bool:
        """Whether other files leave the cache no room at all."""
        return self._below_floor > 0 and self._below_floor > self.size()

    def is_there(self) -> bool:
        return self.index.file.is_at(self._index_path)

    def find(self, key: int) -> Entry | None:
        return self.index.find(key & _LOW) or (self.index.find(key & _LOW) if self.index.has_grown() else None)

    def load(self, key: int, entry: Entry) -> bytes | None:
        """The entry's bytes; None if they are damaged. FileNotFoundError if they have been evicted."""
        if entry.size > _LARGEST_ENTRY:
            return None
        file = self.packs.get(entry.pack)
        data = pread(file.number, entry.size, entry.offset)
        if _checksum(key, data, entry.version, entry.kind) == entry.checksum:
            return data
        if not os.fstat(file.fd).st_size or (len(data) < entry.size and self.find(entry.key) is None):
            raise FileNotFoundError
        return None

    def name(self, entry: Entry) -> bytes:
        file = self.packs.get(entry.pack)
        return pread(file.fd, entry.name_size, entry.offset + entry.size)

    def add(self, records: Sequence[Record], force: bool = False) -> int:
        """Add all or none. Returns 0, or how many bytes of room are missing.

        The bytes are written before the entries that point to them, so a kill leaves unused bytes at worst.
        """
        parts = [part for record in records for part in (record.data, record.name)]
        size = sum(map(len, parts))
        if not force and (missing := self._missing_on_disk(size)):
            return missing
        sums = [_checksum(record.key, record.data, record.version, record.kind) for record in records]
        with self.index:
            header = self.header()
            if not force and (missing := self._missing_in_budget(header, size, records)):
                return missing
            file = self._pack_with_room(header, size)
            pack, offset, header.end = header.pack, header.end, header.end + size
            self.index.write_header(header)
            if size <= _WRITTEN_UNDER_LOCK:
                pwrite(file.fd, b"".join(parts), offset)
                self._enter(records, sums, pack, offset, header)
                return 0
            allocate(file.fd, offset, size)  # so that the pack's size counts the write to come
        pwritev(file.fd, parts, offset)
        with self.index:
            self._enter(records, sums, pack, offset, self.header())
        return 0

    def _enter(self, records: Sequence[Record], sums: list[int], pack: int, offset: int, header: Header) -> None:
        for (key, name, data, version, kind, job, checked, used), checksum in zip(records, sums, strict=True):
            place = (pack, offset, len(data), len(name))
            entry = (key & _LOW, version, checksum, *place, kind, job, seal(checksum, checked), checked, used)
            while not self.index.write(entry, self.packs.numbers):
                self.index.double(header)
            offset += len(data) + len(name)

    def _missing_in_budget(self, header: Header, size: int, records: Sequence[Record]) -> int:
        room, doubling = self.max_size - header.total - size, header.buckets * PAGE
        if 0 <= room < doubling:
            fits = len(records) == 1 and self.index.write(_ghost(records[0].key, 0), self.packs.numbers, dry=True)
            return 0 if fits else doubling - room
        return max(-room, 0)

    def _pack_with_room(self, header: Header, size: int) -> Descriptor:
        if header.pack and (not header.end or header.end + size <= self.pack_size):
            try:
                return self.packs.get(header.pack)
            except FileNotFoundError:
                pass
        self.start_pack(header)
        return self.packs.get(header.pack)

    def add_ghost(self, key: int, job: int, outdated: float) -> None:
        with self.index:
            self.header()
            self.index.write_ghost(_ghost(key, job), outdated)

    def remove(self, entry: Entry) -> None:
        with self.index:
            self.index.header()
            self.index.remove(entry)

    def remove_packs(self, packs: list[int]) -> None:
        with self.index:
            header = self.header()
            if header.pack in packs:
                header.pack = header.end = 0
                self.index.write_header(header)
        for pack in packs:
            self.packs.remove(pack)
        with self.index:
            header = self.header()
            self._recount(header)
            self.index.write_header(header)
        self._spendable = 0

    def shorten_pack(self, pack: int, size: int, beyond: list[Entry]) -> None:
        """Remove the end of a pack that is no longer the open one, and the entries that lie there."""
        for entry in beyond:
            self.remove(entry)
        self.packs.shorten(pack, size)
        self.remove_packs([])

    def empty_index(self) -> None:
        with self.index:
            self.index.truncate(0)
            self.header()

    def header(self) -> Header:
        """Under the lock. A missing or damaged header is rebuilt from the files."""
        header = self.index.header()
        if header is None:
            # From the start there are slots for ghosts, even beside a few large files.
            least = min(max(self.max_size // 200 // PAGE, 1), 1024)
            header = Header(self.index.buckets_on_disk() or 1 << least.bit_length() - 1, 0, 0, 0)
            self.index.truncate(PAGE + header.buckets * PAGE)
            self._recount(header)
            self.index.write_header(header)
        return header

    def _recount(self, header: Header) -> None:
        header.rest = sum(found.st_size for pack, found in self.packs.stats().items() if pack != header.pack)

    def start_pack(self, header: Header) -> None:
        header.pack, header.end, header.rest = self.packs.create(), 0, header.rest + header.end

    def _missing_on_disk(self, size: int) -> int:
        if size > self._spendable:
            above = shutil.disk_usage(self.folder).free - self.min_free
            self._below_floor = -above
            if size > above:
                return size - above
            self._spendable = min(above // 64, 16 << 20)  # others are writing too
        self._spendable -= size
        return 0
