"""Checking and clearing the cache, safely beside running jobs."""

import contextlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from . import eviction
from .entry import Entry, short_key
from .names import key_of, path_of
from .store import NOT_THE_DISKS_FAULT, Store


@dataclass
class Findings:
    entries: int = 0
    bytes: int = 0
    damaged: int = 0
    leftovers: int = 0


def verify(store: Store) -> Findings:
    """Read every entry. Drop the damaged ones, and the packs that hold none."""
    findings = Findings()
    packs = store.packs.stats()
    good = Counter[int]()  # entries, by pack
    for entry in store.index.entries():
        with contextlib.suppress(FileNotFoundError):  # evicted
            if _is_sound(store, entry):
                findings.entries += 1
                findings.bytes += entry.size
                good[entry.pack] += 1
            else:
                findings.damaged += 1
                store.remove(entry)
    with store.index:
        current = store.header().open_pack
    unused = [pack for pack, found in packs.items() if not good[pack] and not eviction.is_being_written(store, found)]
    findings.leftovers = len([pack for pack in unused if pack != current or packs[pack].st_size])
    store.remove_packs(unused)
    return findings


def clear(store: Store, matches: Callable[[str], bool] | None = None) -> Findings:
    """Remove every entry, or those whose path or URL `matches`."""
    removed = Findings()
    touched = set()
    packs = store.packs.numbers()
    for entry in store.index.entries():
        with contextlib.suppress(FileNotFoundError):
            if entry.pack in packs and (matches is None or matches(path_of(store.name(entry)))):
                removed.entries += 1
                removed.bytes += entry.size
                touched.add(entry.pack)
                if matches is not None:
                    store.remove(entry)
    if matches is None:
        store.remove_packs(list(packs))
        store.empty_index()
    else:
        eviction.rewrite(store, dict.fromkeys(touched, 0), lambda entry: True)
    return removed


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
