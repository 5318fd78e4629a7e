"""An entry's name: its source, its path or URL, and for a block its number, with NULs between them."""

import os

from xxhash import xxh3_128_intdigest

#: 128 bits: the low half finds the entry, and the high half is part of its checksum.
key_of = xxh3_128_intdigest


def join(*parts: str) -> str:
    return "\0".join(parts)


def of_block(name: bytes, number: int) -> bytes:
    return b"%s\0%d" % (name, number)


def path_of(name: bytes) -> str:
    return os.fsdecode([*name.split(b"\0"), b""][1])
