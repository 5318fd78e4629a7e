"""An entry's name: its source and its path or URL, with a NUL between them."""

import os

from xxhash import xxh3_128_intdigest

#: 128 bits: the low half finds the entry, and the high half is part of its checksum.
key_of = xxh3_128_intdigest


def join(*parts: str) -> str:
    return "\0".join(parts)


def path_of(name: bytes) -> str:
    return os.fsdecode([*name.split(b"\0"), b""][1])
