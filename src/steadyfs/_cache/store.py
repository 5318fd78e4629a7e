"""Entries on disk: reading, adding and removing them within the size limits. Every method may raise OSError."""

import errno
import os
from collections.abc import Sequence

from .._base.clock import Clock
from .._base.descriptor import Descriptor
from .._base.job import Job
from .._base.options import CacheSettings
from .copies import Copies
from .disk import Disk
from .entry import COPY, LARGEST_IN_PACK, NO_PACK, PIXELS, WHOLE, Copy, Entry, NewEntry, Part, checksum_of, short_key
from .index import BUCKET, Header, Index, power_of_two_within
from .packs import Packs
from .trees import DISK_USE, Layout, Trees

#: Errors that say nothing about an entry or the cache's disk.
NOT_THE_DISKS_FAULT = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EBADF)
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
        self.copies = Copies(folder, disk)
        self.trees = Trees(folder, self.copies, self.index, disk)
        usage = disk.usage(folder)
        self.max_size: int = (usage.free + self.size()) // 2 if settings.max_size is None else settings.max_size
        self.min_free = settings.min_free_of(usage.total)
        self.pack_size = min(max(self.max_size // 64, BUCKET), 1 << 30)
        self._pixels_mark = os.path.join(folder, "has-pixels")
        self._has_marked_pixels = False
        self._below_min_free = 0
        self._spendable = 0  # bytes that may be written before the disk is looked at again

    def size(self) -> int:
        header = self.index.header()
        if header:
            return header.total_size
        return sum(found.st_size for found in self.packs.stats().values()) + self._copies_on_disk()

    def is_crowded_out(self) -> bool:
        """Whether other files leave the cache no room at all."""
        return self._below_min_free > 0 and self._below_min_free > self.size()

    def may_have_pixels(self) -> bool:
        try:
            self._disk.stat(self._pixels_mark)
        except FileNotFoundError:
            return False
        return True

    def size_of_pixels(self) -> int:
        if not self.may_have_pixels():
            return 0
        packs = self.packs.numbers()
        return sum(entry.size for entry in self.index.entries() if entry.kind == PIXELS and entry.pack in packs)

    def is_there(self) -> bool:
        return self._disk.is_at(self.index.file, self._index_path)

    def load(self, key: int, entry: Entry) -> bytes | None:
        """The entry's bytes; None if they are damaged. FileNotFoundError if they have been evicted."""
        if entry.kind == COPY:
            size = self.copies.packed_size(entry.copy_id)
            return size if checksum_of(key, size, entry.tag, COPY) == entry.checksum else None
        if entry.size > LARGEST_IN_PACK:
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
        if entry.kind == COPY:
            return self.copies.name(entry.copy_id)
        file = self.packs.for_reading(entry.pack)
        return self._disk.pread(file.fd, entry.name_size, entry.offset + entry.size)

    def add_or_lack(self, new_entries: Sequence[NewEntry], force: bool = False) -> int:
        """Add all or none, or one part of a shared copy. Returns 0, or how many bytes of room are missing.

        The bytes are written before the entries that point to them, so a kill leaves unused bytes at worst.
        """
        if part := new_entries[0].part:
            return self._fill_or_lack(new_entries[0], part, force)
        parts = [part for new in new_entries for part in (new.data, new.name)]
        size = sum(map(len, parts))
        if not force and (missing := self._missing_on_disk(size)):
            return missing
        if not self._has_marked_pixels and any(new.kind == PIXELS for new in new_entries):
            self._disk.open(self._pixels_mark, os.O_WRONLY | os.O_CREAT)
            self._has_marked_pixels = True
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

    def _fill_or_lack(self, new: NewEntry, part: Part, force: bool) -> int:
        if not force and (missing := self._missing_on_disk(self.copies.cost_of(part))):
            return missing
        with self.index:
            header = self.header()
            stored = self.index.find(short_key(new.key))
            stored = stored if stored and stored.pack else None
            if stored and not new.checked and stored.tag != new.tag:  # a newer version has been seen
                return 0
            entry = new.entry()
            entry.pack = NO_PACK
            if stored and not new.checked and stored.is_sealed():
                entry = entry.touched(new.job, stored.checked, new.used)
            cost = self.copies.cost_of(part)
            if not force and cost and (missing := self._missing_in_budget(header, cost, [entry])):
                return missing
            header.copies_size += cost
            self.index.write_header(header)
            self.copies.prepare(part)
            takes_over_from_pack = stored is not None and stored.kind == WHOLE and stored.tag == new.tag
            if takes_over_from_pack:  # so that a kill loses nothing
                self.copies.write(part)
            self._publish([entry], header)
        if not takes_over_from_pack:
            self.copies.write(part)
        return 0

    def entry_of_copy(self, id: str) -> Entry | None:
        entry = self.index.find(int(id.partition("-")[0], 16))
        return entry if entry and entry.kind == COPY and entry.copy_id == id else None

    def hold_tree(self, layout: Layout, job: Job) -> str | None:
        place = self.trees.place_of(layout)
        with self.index:
            if self.trees.hold(place, job):
                header = self.header()
                header.copies_size += DISK_USE
                self.index.write_header(header)
        return self.trees.build(place, layout, self.link)

    def touch(self, entry: Entry) -> None:
        """Write down its last use and its last check."""
        stored = entry if self.index.is_in_its_bucket(entry) else self._stored(entry)
        if stored:
            self.index.write_use(entry, stored.cell)

    def add_ghost(self, key: int, job: int, outdated: float) -> None:
        with self.index:
            self.header()
            self.index.write_ghost(Entry(short_key(key), job=job, used=self.clock.time()), outdated)

    def link(self, copy: Copy, path: str) -> bool:
        with self.index:
            return self.copies.link(copy, path)

    def remove(self, entry: Entry, unless_moved: bool = False, spares_held_copy: bool = False) -> None:
        """Unless it has been replaced since it was found. A copy that is spared is left to eviction."""
        with self.index:
            self.index.header()
            stored = self._stored(entry)
            if stored and not (unless_moved and stored.pack != entry.pack):
                self.index.free(stored.cell)
        if entry.kind == COPY and not (spares_held_copy and self.copies.is_held(entry.copy_id)):
            self.remove_copy(entry.copy_id)

    def remove_copy(self, id: str) -> None:
        with self.index:
            header = self.header()
            header.copies_size = max(header.copies_size - self.copies.disk_use(id), 0)
            blocks = self.copies.remove(id)
            self.index.write_header(header)
        del blocks
        self._spendable = 0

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

    def recount_copies(self) -> None:
        """Likewise. They can be too many to count under the lock, so what is added meanwhile may count twice."""
        with self.index:
            before = self.header().copies_size
        size = self._copies_on_disk()
        with self.index:
            header = self.header()
            header.copies_size = size + max(header.copies_size - before, 0)
            self.index.write_header(header)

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
            header = Header(self.index.buckets_on_disk() or power_of_two_within(least), 0, 0, 0, self._copies_on_disk())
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

    def _copies_on_disk(self) -> int:
        return sum(map(self.copies.disk_use, self.copies.ids())) + DISK_USE * len(self.trees.names())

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
