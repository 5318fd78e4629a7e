"""Eviction. A full cache keeps what it has, which suits shuffled epochs, and drops only what has fallen out of use."""

import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass

from .._base.job import log
from .entry import COPY, PIXELS, Entry, NewEntry
from .names import key_of
from .store import Store

#: A pack in which more than this share is in use is not worth rewriting.
_MOSTLY_IN_USE = 0.75
_STILL_BEING_WRITTEN = 2.0


@dataclass(slots=True)
class _Use:
    """Of a pack or a shared copy. Sizes are in bytes."""

    indexed: int = 0
    in_use: int = 0
    last_used: float = 0
    gain: int = 0  # from evicting it


def is_being_written(store: Store, pack: os.stat_result) -> bool:
    return abs(store.clock.time() - pack.st_mtime) < _STILL_BEING_WRITTEN


def evict(store: Store, needed: int, running: set[int], idle_since: float) -> bool:
    """Free `needed` bytes, and some to spare, or nothing at all.

    An entry is in use if one of the `running` jobs used it last, unless its copy or its whole pack has been idle
    since `idle_since`.
    """
    uses, copy_entries = _scan(store, running)
    packs = _worth_evicting(store, uses, idle_since)
    copies = _unused_copies(store, copy_entries, running, idle_since)
    candidates: dict[int | str, _Use] = dict([*packs.items(), *copies.items()])
    starts = dict(_choose(store, candidates, needed + store.max_size // 32))
    if sum(candidates[one].gain for one in starts) < needed:
        log.debug("evict nothing, as less than %d bytes are out of use", needed)
        return _has_shrunk_on_recount(store)
    log.debug("evict from %d of the packs and copies, to free at least %d bytes", len(starts), needed)
    for id in [one for one in starts if isinstance(one, str)]:
        with contextlib.suppress(PermissionError):  # Windows, while it is open
            store.remove(copy_entries[id]) if id in copy_entries else store.remove_copy(id)
    chosen = {one: start for one, start in starts.items() if isinstance(one, int)}
    unused = [pack for pack, start in chosen.items() if not start and not packs[pack].in_use]
    store.remove_packs(unused)
    rest = {pack: start for pack, start in chosen.items() if pack not in unused}
    rewrite(store, rest, lambda entry: entry.job in running and packs[entry.pack].in_use > 0)
    return True


def evict_pixels(store: Store, needed: int) -> bool:
    """Like `evict`, but only kept pixels go, whoever uses them."""
    pixels, others = Counter[int](), Counter[int]()
    for entry in store.index.entries():
        (pixels if entry.kind == PIXELS else others)[entry.pack] += entry.size + entry.name_size
    packs = store.packs.stats()
    worth = [pack for pack in pixels if pack in packs and others[pack] <= _MOSTLY_IN_USE * packs[pack].st_size]
    chosen, freed = {}, 0
    for pack in sorted(worth, key=lambda pack: others[pack] / pixels[pack]):
        if freed >= needed + store.max_size // 32:
            break
        chosen[pack] = 0
        freed += pixels[pack]
    if freed < needed:
        return False
    log.debug("evict %d bytes of pixels", freed)
    rewrite(store, chosen, lambda entry: entry.kind != PIXELS)
    return True


def _has_shrunk_on_recount(store: Store) -> bool:
    """As it has if files were deleted by hand, or bytes of a shared copy were counted twice."""
    before = store.size()
    store.recount()
    store.recount_copies()
    return before - store.size() > store.max_size // 32


def _scan(store: Store, running: set[int]) -> tuple[dict[int, _Use], dict[str, Entry]]:
    """Each pack's use, and each shared copy's entry."""
    uses: dict[int, _Use] = defaultdict(_Use)
    copy_entries = {}
    for entry in store.index.entries():
        if entry.kind == COPY:
            copy_entries[entry.copy_id] = entry
            continue
        use = uses[entry.pack]
        size = entry.size + entry.name_size
        use.indexed += size
        if entry.job in running:
            use.in_use += size
        if entry.used > use.last_used:
            use.last_used = entry.used
    return uses, copy_entries


def _unused_copies(store: Store, entries: dict[str, Entry], running: set[int], idle_since: float) -> dict[str, _Use]:
    unused = {}
    for id in store.copies.ids():
        entry = entries.get(id) or store.entry_of_copy(id)  # it may be newer than the scan
        if entry is None or entry.job not in running or entry.used < idle_since:
            unused[id] = _Use(last_used=entry.used if entry else 0, gain=store.copies.disk_use(id))
    return unused


def _worth_evicting(store: Store, uses: dict[int, _Use], idle_since: float) -> dict[int, _Use]:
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


def _choose(store: Store, uses: dict[int | str, _Use], wanted: int) -> Iterator[tuple[int | str, int]]:
    """Each pack or copy that has to go, and the offset from which. Wholly unused ones go first, the oldest first."""
    for one in sorted(uses, key=lambda one: (uses[one].in_use > 0, uses[one].last_used)):
        if wanted <= 0:
            break
        if isinstance(one, str) and store.copies.is_held(one):
            continue
        # A pack that was filled under a larger max_size can hold most of the cache, and loses only its end.
        spared = uses[one].gain - wanted
        yield one, spared if spared > store.pack_size and isinstance(one, int) else 0
        wanted -= uses[one].gain


def by_pack(store: Store, packs: Container[int]) -> dict[int, list[Entry]]:
    """The entries of these packs, which get no more from here on."""
    with store.index:
        header = store.header()
        if header.open_pack in packs:
            store.start_pack(header)
            store.index.write_header(header)
    contents: dict[int, list[Entry]] = defaultdict(list)
    for entry in store.index.entries():
        if entry.pack in packs:
            contents[entry.pack].append(entry)
    return contents


def rewrite(
    store: Store,
    starts: Mapping[int, int],
    keep: Callable[[Entry], bool],
    contents: dict[int, list[Entry]] | None = None,
) -> None:
    """Remove each pack from about that offset on, one at a time, after moving the entries to keep."""
    if starts and contents is None:
        contents = by_pack(store, starts)
    for pack, start in starts.items():
        entries = [entry for entry in (contents or {}).get(pack, ()) if entry.end > start]
        with contextlib.suppress(FileNotFoundError):
            for entry in filter(keep, entries):
                _move(store, entry)
        new_size = min([start, *(entry.offset for entry in entries)])
        if new_size:
            store.shorten_pack(pack, new_size, entries)
        else:
            store.remove_packs([pack])


def _move(store: Store, entry: Entry) -> None:
    now = store.index.find(entry.short_key)
    if now is None or (now.pack, now.offset) != (entry.pack, entry.offset):
        return
    name = store.name(entry)
    key = key_of(name)
    data = store.load(key, entry)
    if data is None:
        return
    checked = now.checked if now.is_sealed() else 0
    store.add_or_lack([NewEntry(key, name, data, now.tag, now.kind, now.job, checked, now.used)], force=True)
