"""Taking over a cache of format 1. Each step may be cut short by a kill, and is then done again."""

import contextlib
import errno
import os
from collections import defaultdict
from collections.abc import Callable

from .._base import text
from .._base.clock import Clock
from . import eviction
from .disk import Disk
from .entry import COPY, SMALL, WHOLE, Copy, Entry, Part, short_key
from .location import FORMAT
from .names import key_of
from .store import Store

#: Format 1's kinds of entry: the size of a file above 32 MiB, and 4 MiB of one, named by the file, a NUL and a number.
_SIZE, _BLOCK = 1, 2
_BLOCK_SIZE = 4 << 20
#: While this file is there, large files may still be in packs. It also holds the lock for each step.
_UNFINISHED = "migrating"
_MOVING, _CONVERTING = range(2)
_PATIENCE = 2.0


def old_folder(folder: str) -> str:
    parent, name = os.path.split(folder)
    return os.path.join(parent, name.replace(f"-v{FORMAT}-", "-v1-", 1))


def move_files(folder: str, disk: Disk, clock: Clock) -> None:
    """Rename the packs, and last the index, into a folder that has none. Private copies may be in use, and stay."""
    old = old_folder(folder)
    if not _has(old, "index", disk) or _has(folder, "index", disk):
        return
    try:
        disk.make_private(old)
    except PermissionError:  # another user has put it there
        return
    disk.make_private(folder)
    locks = disk.open_locks(os.path.join(folder, _UNFINISHED))
    began = clock.monotonic()
    while not locks.try_lock(_MOVING):
        if clock.monotonic() - began > _PATIENCE:
            raise TimeoutError(errno.ETIMEDOUT, "another process is moving it to a new format")
        clock.sleep(0.01)
    try:
        if not _has(folder, "index", disk):
            for name in [*(name for name in disk.names_in(old) if name.startswith("pack-")), "index"]:
                disk.rename(os.path.join(old, name), os.path.join(folder, name))
    finally:
        locks.unlock(_MOVING)


def is_unfinished(store: Store, disk: Disk) -> bool:
    """False also while the process that is at it has been stopped."""
    if not _has(store.folder, _UNFINISHED, disk):
        return False
    return not disk.open_locks(os.path.join(store.folder, _UNFINISHED)).is_holder_stopped(_CONVERTING)


def convert(store: Store, disk: Disk, progress: Callable[[str], None]) -> None:
    """Unless another process is at it, move large files into shared copies."""
    path = os.path.join(store.folder, _UNFINISHED)
    locks = disk.open_locks(path)
    if not locks.try_lock(_CONVERTING):
        progress("waiting for the process that does it")
        return
    try:
        _convert(store, progress)
    finally:  # after a failure too: what is left over is fetched again, and evicted
        locks.unlock(_CONVERTING)
        del locks
        disk.unlink(path)


def _convert(store: Store, progress: Callable[[str], None]) -> None:
    """One pack at a time, so that it needs no more room than one pack takes."""
    packs = store.packs.numbers()
    by_pack: dict[int, list[Entry]] = defaultdict(list)
    for entry in store.index.entries():
        is_large = entry.kind in (_SIZE, _BLOCK) or (entry.kind == WHOLE and entry.size > SMALL and entry.tag)
        if is_large and entry.pack in packs:
            by_pack[entry.pack].append(entry)
    entries = [entry for group in by_pack.values() for entry in group]
    for entry in entries:
        if entry.kind == _SIZE:
            _move(store, entry)
    total = sum(entry.size for entry in entries)
    done = 0
    contents = eviction.by_pack(store, by_pack)
    for pack, group in by_pack.items():
        for entry in group:
            if entry.kind != _SIZE:
                _move(store, entry)
            done += entry.size
            progress(f"{text.size(done)} of {text.size(total)}")
        eviction.rewrite(store, {pack: 0}, lambda entry: True, contents)


def _move(store: Store, entry: Entry) -> None:
    with contextlib.suppress(FileNotFoundError):
        name = store.name(entry)
        data = store.load(key_of(name), entry)
        part = None if data is None else _as_part(store, entry, name, data)
        if part:
            checked = entry.checked if entry.kind != _BLOCK and entry.is_sealed() else 0
            store.add_or_lack([part.entry(entry.job, checked, entry.used)], force=True)
        store.remove(entry)


def _as_part(store: Store, entry: Entry, name: bytes, data: bytes) -> Part | None:
    if entry.kind == WHOLE:
        return Part(Copy(name, entry.tag, len(data)), 0, data)
    if entry.kind == _SIZE:
        return Part(Copy(name, entry.tag, int.from_bytes(data, "little")))
    name, _, number = name.rpartition(b"\0")
    head = store.index.find(short_key(key_of(name)))
    if head is None or head.kind != COPY or head.tag != entry.tag or not (size := store.load(key_of(name), head)):
        return None
    return Part(Copy(name, entry.tag, int.from_bytes(size, "little")), int(number) * _BLOCK_SIZE, data)


def _has(folder: str, name: str, disk: Disk) -> bool:
    try:
        disk.stat(os.path.join(folder, name))
    except FileNotFoundError, NotADirectoryError, PermissionError:
        return False
    return True
