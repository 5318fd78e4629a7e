"""Checking and clearing the cache, safely beside running jobs."""

import contextlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from . import eviction
from .entry import COPY, Copy, Entry, short_key
from .names import key_of, path_of
from .store import NOT_THE_DISKS_FAULT, Store


@dataclass
class Findings:
    entries: int = 0
    bytes: int = 0
    damaged: int = 0
    leftovers: int = 0


def verify(store: Store) -> Findings:
    """Read every entry. Drop the damaged ones, and the packs and shared copies that have none."""
    findings = Findings()
    packs = store.packs.stats()
    good = Counter[int]()  # entries, by pack
    for entry in store.index.entries():
        with contextlib.suppress(FileNotFoundError):  # evicted
            if not _is_sound(store, entry):
                findings.damaged += 1
                store.remove(entry)
            elif entry.kind == COPY and store.copies.drop_damaged(_copy_of(store, entry)):
                findings.damaged += 1  # its other ranges stay
            else:
                findings.entries += 1
                findings.bytes += _size_of(store, entry)
                good[entry.pack] += 1
    with store.index:
        current = store.header().open_pack
    unused = [pack for pack, found in packs.items() if not good[pack] and not eviction.is_being_written(store, found)]
    findings.leftovers = len([pack for pack in unused if pack != current or packs[pack].st_size])
    store.remove_packs(unused)
    for id in store.copies.ids():
        if store.entry_of_copy(id) is None and not store.copies.is_held(id):
            store.remove_copy(id)
            findings.leftovers += 1
    store.recount_copies()
    return findings


def clear(store: Store, matches: Callable[[str], bool] | None = None) -> Findings:
    """Remove every entry, or those whose path or URL `matches`."""
    removed = Findings()
    touched = set()
    packs = store.packs.numbers()
    for entry in store.index.entries():
        with contextlib.suppress(FileNotFoundError, PermissionError):  # Windows, while a copy is open
            is_there = entry.pack in packs or entry.kind == COPY
            if is_there and (matches is None or matches(path_of(store.name(entry)))):
                removed.bytes += _size_of(store, entry)
                removed.entries += 1
                touched.add(entry.pack)
                if matches is not None:
                    store.remove(entry)
    for id in store.copies.ids():  # also those that have no entry
        with contextlib.suppress(FileNotFoundError, PermissionError):
            if matches is None or matches(path_of(store.copies.name(id))):
                store.remove_copy(id)
    if matches is None:
        store.remove_packs(list(packs))
        store.empty_index()
    else:
        eviction.rewrite(store, dict.fromkeys(touched & packs, 0), lambda entry: True)
    return removed


def _copy_of(store: Store, entry: Entry) -> Copy:
    return Copy(store.name(entry), entry.tag, int.from_bytes(store.copies.packed_size(entry.copy_id), "little"))


def _size_of(store: Store, entry: Entry) -> int:
    """Of a shared copy, as much as is on the disk."""
    if entry.kind != COPY:
        return entry.size
    return min(_copy_of(store, entry).size, store.copies.disk_use(entry.copy_id))


def _is_sound(store: Store, entry: Entry) -> bool:
    try:
        key = key_of(store.name(entry))
        return store.load(key, entry) is not None and short_key(key) == entry.short_key
    except FileNotFoundError:
        raise
    except OSError as error:
        if error.errno in NOT_THE_DISKS_FAULT:
            raise
        return False  # a bad sector
