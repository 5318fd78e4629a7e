"""What the cache holds of one file."""

import struct
from dataclasses import dataclass, field
from typing import NamedTuple

from xxhash import xxh3_64_intdigest, xxh32_intdigest

from .names import key_of

#: Where an entry's bytes are: in a pack, or in a shared copy. The two numbers between are format 1's.
WHOLE, COPY = 0, 3
#: In a pack too, but made of a file by a decoder. It gives way to any file.
PIXELS = 4
LARGEST_IN_PACK = 32 << 20
#: What an entry of a shared copy has for the number of its pack.
NO_PACK = (1 << 32) - 1
#: Larger files are kept as shared copies.
SMALL = 1 << 20
_LOW_HALF = (1 << 64) - 1
_SEALED = struct.Struct("<Qd")


@dataclass(slots=True)
class Entry:
    """The fields up to `used` are those of its cell in the index, in their order."""

    short_key: int
    tag: int = 0  # of its version; 0 if it cannot be checked
    checksum: int = 0
    pack: int = 0  # 0 in a ghost, which only records that a job missed this key when there was no room
    offset: int = 0
    size: int = 0
    name_size: int = 0  # the name follows the data in the pack
    kind: int = WHOLE
    job: int = 0  # the last to use it
    seal: int = 0  # binds `checked` to this entry
    checked: float = 0  # when the source last vouched for it; 0 after the source refused to
    used: float = 0
    cell: int = 0  # its offset in the index; 0 if that is not known
    queued_data: bytes | None = None  # until it is written

    @property
    def end(self) -> int:
        """In its pack."""
        return self.offset + self.size + self.name_size

    @property
    def copy_id(self) -> str:
        return _copy_id(self.short_key, self.tag)

    def has_content_of(self, other: Entry) -> bool:
        return self.tag == other.tag and self.checksum == other.checksum

    def is_sealed(self) -> bool:
        return self.seal == seal_of(self.checksum, self.checked)

    def touched(self, job: int, checked: float | None, used: float) -> Entry:
        """A copy. With `checked` None, the time of the last check stays."""
        return Entry(
            self.short_key,
            self.tag,
            self.checksum,
            self.pack,
            self.offset,
            self.size,
            self.name_size,
            self.kind,
            job,
            self.seal if checked is None else seal_of(self.checksum, checked),
            self.checked if checked is None else checked,
            used,
            self.cell,
            self.queued_data,
        )


@dataclass(slots=True)
class Copy:
    """Says which shared copy is meant: one version of one file."""

    name: bytes
    tag: int
    size: int
    key: int = field(init=False)
    id: str = field(init=False)

    def __post_init__(self) -> None:
        self.key = key_of(self.name)
        self.id = _copy_id(short_key(self.key), self.tag)

    @property
    def packed_size(self) -> bytes:
        """What its entry has for bytes."""
        return self.size.to_bytes(8, "little")

    def key_of_span(self, start: int, end: int) -> int:
        """For a claim or a ghost."""
        return key_of(b"%s %d %d" % (self.id.encode(), start, end))


class Part(NamedTuple):
    """Whole ranges for a shared copy, or none."""

    copy: Copy
    offset: int = 0
    data: bytes = b""
    reserves_all: bool = False  # take the room for the whole copy

    def entry(self, job: int, checked: float, used: float) -> NewEntry:
        """With `checked` 0 it says nothing about the file as it is now, and leaves an entry that does."""
        copy = self.copy
        return NewEntry(copy.key, copy.name, copy.packed_size, copy.tag, COPY, job, checked, used, self)


@dataclass(slots=True)
class NewEntry:
    key: int
    name: bytes
    data: bytes
    tag: int
    kind: int
    job: int
    checked: float
    used: float
    part: Part | None = None

    @property
    def size(self) -> int:
        return len(self.part.data if self.part else self.data)

    def entry(self) -> Entry:
        """As it is before it has a place."""
        checksum = checksum_of(self.key, self.data, self.tag, self.kind)
        entry = Entry(short_key(self.key), self.tag, checksum)
        entry.size = len(self.data)
        entry.name_size = len(self.name)
        entry.kind = self.kind
        entry.job = self.job
        entry.seal = seal_of(checksum, self.checked)
        entry.checked = self.checked
        entry.used = self.used
        entry.queued_data = self.data
        return entry


def short_key(key: int) -> int:
    """The half of a key that finds its entry. The other is part of the checksum."""
    return key & _LOW_HALF


def _copy_id(short_key: int, tag: int) -> str:
    return f"{short_key:016x}-{tag:016x}"


def checksum_of(key: int, data: bytes, tag: int, kind: int) -> int:
    return xxh3_64_intdigest(data) ^ key >> 64 ^ tag ^ kind


def seal_of(checksum: int, checked: float) -> int:
    return xxh32_intdigest(_SEALED.pack(checksum, checked))
