"""Entries on disk: reading, adding and removing them within the size limits. Every method may raise OSError."""

import errno
import os
from collections.abc import Sequence

from .._base.clock import Clock
from .._base.descriptor import Descriptor
from .._base.options import CacheSettings
from .disk import Disk
from .entry import Entry, NewEntry, checksum_of, short_key
from .index import BUCKET, Header, Index, power_of_two_within
from .packs import Packs

#: Errors that say nothing about an entry or the cache's disk.
NOT_THE_DISKS_FAULT = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EBADF)
_LARGEST_ENTRY = 32 << 20
_WRITTEN_UNDER_LOCK = 128 << 10


class Store:
    def __init__(self, folder: str, settings: CacheSettings, disk: Disk, clock: Clock) -> None:
        disk.make_private(folder)
        self.folder = folder
        self.clock = clock
        self._disk = disk
        self._index_path = os.path.join(folder, "index")
        self.index = Index(self._index_path, disk, clock)
        self.packs = Packs(folder, disk)
        usage = disk.usage(folder)
        self.max_size: int = (usage.free + self.size()) // 2 if settings.max_size is None else settings.max_size
        self.min_free = (
            settings.min_free if isinstance(settings.min_free, int) else int(usage.total * settings.min_free)
        )
        self.pack_size = min(max(self.max_size // 64, BUCKET), 1 << 30)
        self._below_min_free = 0
        self._spendable = 0  # bytes that may be written before the disk is looked at again

    def size(self) -> int:
        header = self.index.header()
        return header.total_size if header else sum(found.st_size for found in self.packs.stats().values())

    def is_crowded_out(self) -> bool:
        """Whether other files leave the cache no room at all."""
        return self._below_min_free > 0 and self._below_min_free > self.size()

    def is_there(self) -> bool:
        return self._disk.is_at(self.index.file, self._index_path)

    def load(self, key: int, entry: Entry) -> bytes | None:
        """The entry's bytes; None if they are damaged. FileNotFoundError if they have been evicted."""
        if entry.size > _LARGEST_ENTRY:
            return None
        file = self.packs.for_reading(entry.pack)
        data = self._disk.pread(file.number, entry.size, entry.offset)
        if checksum_of(key, data, entry.tag, entry.kind) == entry.checksum:
            return data
        is_pack_removed = not self._disk.stat(file.fd).st_size
        if is_pack_removed or (len(data) < entry.size and self.index.find(entry.short_key) is None):
            raise FileNotFoundError
        return None

    def name(self, entry: Entry) -> bytes:
        file = self.packs.for_reading(entry.pack)
        return self._disk.pread(file.fd, entry.name_size, entry.offset + entry.size)

    def add_or_lack(self, new_entries: Sequence[NewEntry], force: bool = False) -> int:
        """Add all or none. Returns 0, or how many bytes of room are missing.

        The bytes are written before the entries that point to them, so a kill leaves unused bytes at worst.
        """
        parts = [part for new in new_entries for part in (new.data, new.name)]
        size = sum(map(len, parts))
        if not force and (missing := self._missing_on_disk(size)):
            return missing
        entries = [new.entry() for new in new_entries]
        with self.index:
            header = self.header()
            if not force and (missing := self._missing_in_budget(header, size, entries)):
                return missing
            file = self._pack_with_room(header, size)
            offset = header.open_pack_size
            _place(entries, header)
            self.index.write_header(header)
            if size <= _WRITTEN_UNDER_LOCK:
                self._disk.pwrite(file.fd, b"".join(parts), offset)
                self._publish(entries, header)
                return 0
            self._disk.allocate(file.fd, offset, size)  # so that the pack's size counts the write to come
        self._disk.pwritev(file.fd, parts, offset)
        with self.index:
            self._publish(entries, self.header())
        return 0

    def touch(self, entry: Entry) -> None:
        """Write down its last use and its last check."""
        stored = entry if self.index.is_in_its_bucket(entry) else self._stored(entry)
        if stored:
            self.index.write_use(entry, stored.cell)

    def add_ghost(self, key: int, job: int, outdated: float) -> None:
        with self.index:
            self.header()
            self.index.write_ghost(Entry(short_key(key), job=job, used=self.clock.time()), outdated)

    def remove(self, entry: Entry, unless_moved: bool = False) -> None:
        """Unless it has been replaced since it was found."""
        with self.index:
            self.index.header()
            stored = self._stored(entry)
            if stored and not (unless_moved and stored.pack != entry.pack):
                self.index.free(stored.cell)

    def remove_packs(self, packs: list[int]) -> None:
        with self.index:
            header = self.header()
            if header.open_pack in packs:
                header.open_pack = header.open_pack_size = 0
                self.index.write_header(header)
        for pack in packs:
            self.packs.remove(pack)
        self.recount()

    def recount(self) -> None:
        """Take the packs' sizes from the disk."""
        with self.index:
            header = self.header()
            self._count_other_packs(header)
            self.index.write_header(header)
        self._spendable = 0

    def shorten_pack(self, pack: int, size: int, beyond: list[Entry]) -> None:
        """Remove the end of a pack that is no longer the open one, and the entries that lie there."""
        for entry in beyond:
            self.remove(entry, unless_moved=True)
        self.packs.shorten(pack, size)
        self.recount()

    def empty_index(self) -> None:
        with self.index:
            self.index.truncate(0)
            self.header()

    # Under the index's lock

    def header(self) -> Header:
        """A missing or damaged header is rebuilt from the files."""
        header = self.index.header()
        if header is None:
            # From the start there are cells for ghosts, even beside a few large files.
            least = min(max(self.max_size // 200 // BUCKET, 1), 1024)
            header = Header(self.index.buckets_on_disk() or power_of_two_within(least), 0, 0, 0)
            self.index.truncate(BUCKET + header.buckets * BUCKET)
            self._count_other_packs(header)
            self.index.write_header(header)
        return header

    def start_pack(self, header: Header) -> None:
        header.open_pack = self.packs.create()
        header.other_packs_size += header.open_pack_size
        header.open_pack_size = 0

    def _stored(self, entry: Entry) -> Entry | None:
        stored = self.index.find(entry.short_key)
        return stored if stored and stored.pack and stored.has_content_of(entry) else None

    def _publish(self, entries: list[Entry], header: Header) -> None:
        for entry in entries:
            while not self.index.write(entry, self.packs.numbers):
                self.index.double(header)

    def _pack_with_room(self, header: Header, size: int) -> Descriptor:
        has_room = not header.open_pack_size or header.open_pack_size + size <= self.pack_size
        if header.open_pack and has_room:
            try:
                return self.packs.for_writing(header.open_pack)
            except FileNotFoundError:
                pass
        self.start_pack(header)
        return self.packs.for_writing(header.open_pack)

    def _count_other_packs(self, header: Header) -> None:
        stats = self.packs.stats()
        stats.pop(header.open_pack, None)
        header.other_packs_size = sum(found.st_size for found in stats.values())

    def _missing_in_budget(self, header: Header, size: int, entries: list[Entry]) -> int:
        room = self.max_size - header.total_size - size
        if room < 0:
            return -room
        doubling = header.buckets * BUCKET
        if len(entries) > 1:  # which might make the index double several times
            return max(max(doubling, len(entries) * BUCKET) - room, 0)
        if room >= doubling or self.index.cell_for(entries[0].short_key, self.packs.numbers) is not None:
            return 0
        return doubling - room

    def _missing_on_disk(self, size: int) -> int:
        if size > self._spendable:
            above: int = self._disk.usage(self.folder).free - self.min_free
            self._below_min_free = -above
            if size > above:
                return size - above
            self._spendable = min(above // 64, 16 << 20)  # others are writing too
        self._spendable -= size
        return 0


def _place(entries: list[Entry], header: Header) -> None:
    """One after another, at the end of the open pack."""
    for entry in entries:
        entry.pack = header.open_pack
        entry.offset = header.open_pack_size
        header.open_pack_size = entry.end
