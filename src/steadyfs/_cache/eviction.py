"""Eviction. A full cache keeps what it has, which suits shuffled epochs, and drops only what has fallen out of use."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from .._base.job import log
from .entry import Entry, NewEntry
from .names import key_of
from .store import Store

#: A pack in which more than this share is in use is not worth rewriting.
_MOSTLY_IN_USE = 0.75
_STILL_BEING_WRITTEN = 2.0


@dataclass(slots=True)
class _PackUse:
    """Sizes are in bytes."""

    indexed: int = 0
    in_use: int = 0
    last_used: float = 0
    gain: int = 0  # from evicting it


def is_being_written(store: Store, pack: os.stat_result) -> bool:
    return abs(store.clock.time() - pack.st_mtime) < _STILL_BEING_WRITTEN


def evict(store: Store, needed: int, running: set[int], idle_since: float) -> bool:
    """Free `needed` bytes, and some to spare, or nothing at all.

    An entry is in use if one of the `running` jobs used it last, unless its whole pack has been idle since
    `idle_since`.
    """
    packs = _worth_evicting(store, running, idle_since)
    if sum(use.gain for use in packs.values()) < needed:
        log.debug("evict nothing, as less than %d bytes are out of use", needed)
        store.recount()  # in case packs were deleted by hand
        return False
    starts = _choose(packs, needed + store.max_size // 32, store.pack_size)
    log.debug("evict from %d of the packs, to free at least %d bytes", len(starts), needed)
    unused = [pack for pack, start in starts.items() if not start and not packs[pack].in_use]
    store.remove_packs(unused)
    rest = {pack: start for pack, start in starts.items() if pack not in unused}
    rewrite(store, rest, lambda entry: entry.job in running and packs[entry.pack].in_use > 0)
    return True


def _worth_evicting(store: Store, running: set[int], idle_since: float) -> dict[int, _PackUse]:
    uses: dict[int, _PackUse] = defaultdict(_PackUse)
    for entry in store.index.entries():
        use = uses[entry.pack]
        size = entry.size + entry.name_size
        use.indexed += size
        if entry.job in running:
            use.in_use += size
        if entry.used > use.last_used:
            use.last_used = entry.used
    worth = {}
    for pack, found in store.packs.stats().items():
        use = uses[pack]
        if use.last_used < idle_since:
            use.in_use = 0
        # Bytes that no entry points to yet may be about to get one.
        has_unindexed_bytes = not 0 < found.st_size <= use.indexed
        is_under_way = has_unindexed_bytes and is_being_written(store, found) and (use.in_use or not use.indexed)
        if use.in_use <= _MOSTLY_IN_USE * found.st_size and not is_under_way:
            use.gain = found.st_size - use.in_use
            worth[pack] = use
    return worth


def _choose(packs: dict[int, _PackUse], wanted: int, pack_size: int) -> dict[int, int]:
    """For each pack that has to go, the offset from which it does. Wholly unused ones go first, the oldest first."""
    starts = {}
    for pack in sorted(packs, key=lambda pack: (packs[pack].in_use > 0, packs[pack].last_used)):
        if wanted <= 0:
            break
        # One that was filled under a larger max_size can hold most of the cache, and loses only its end.
        spared = packs[pack].gain - wanted
        starts[pack] = spared if spared > pack_size else 0
        wanted -= packs[pack].gain
    return starts


def rewrite(store: Store, starts: Mapping[int, int], keep: Callable[[Entry], bool]) -> None:
    """Remove each pack from about that offset on, one at a time, after moving the entries to keep."""
    if not starts:
        return
    with store.index:
        header = store.header()
        if header.open_pack in starts:
            store.start_pack(header)
            store.index.write_header(header)
    beyond: dict[int, list[Entry]] = {pack: [] for pack in starts}
    for entry in store.index.entries():
        if entry.pack in starts and entry.end > starts[entry.pack]:
            beyond[entry.pack].append(entry)
    for pack, entries in beyond.items():
        with contextlib.suppress(FileNotFoundError):
            for entry in filter(keep, entries):
                _move(store, entry)
        new_size = min([starts[pack], *(entry.offset for entry in entries)])
        if new_size:
            store.shorten_pack(pack, new_size, entries)
        else:
            store.remove_packs([pack])


def _move(store: Store, entry: Entry) -> None:
    name = store.name(entry)
    key = key_of(name)
    data = store.load(key, entry)
    now = store.index.find(entry.short_key)
    if data is None or now is None or (now.pack, now.offset) != (entry.pack, entry.offset):
        return
    checked = now.checked if now.is_sealed() else 0
    store.add_or_lack([NewEntry(key, name, data, now.tag, now.kind, now.job, checked, now.used)], force=True)
