"""Eviction. A full cache keeps what it has, which suits shuffled epochs, and drops only what has fallen out of use."""

import contextlib
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from .index import Entry
from .names import key_of
from .store import Record, Store, seal

#: A pack in which more than this share is in use is not worth rewriting.
_MOSTLY_IN_USE = 0.75
_STILL_BEING_WRITTEN = 2.0


def is_being_written(pack: os.stat_result) -> bool:
    return abs(time.time() - pack.st_mtime) < _STILL_BEING_WRITTEN


def evict(store: Store, needed: int, running: set[int], idle_since: float) -> bool:
    """Free `needed` bytes, and some to spare, or nothing at all.

    An entry is in use if one of the `running` jobs used it last, unless its whole pack has been idle since
    `idle_since`.
    """
    indexed: Counter[int] = Counter()
    in_use: Counter[int] = Counter()
    last_used: dict[int, float] = defaultdict(float)
    for entry in store.index.entries():
        indexed[entry.pack] += entry.size + entry.name_size
        in_use[entry.pack] += entry.size + entry.name_size if entry.job in running else 0
        last_used[entry.pack] = max(last_used[entry.pack], entry.used)
    gains = {}
    for pack, found in store.packs.stats().items():
        if last_used[pack] < idle_since:
            in_use[pack] = 0
        # Bytes that no entry points to yet may be about to get one.
        under_way = is_being_written(found) and not 0 < found.st_size <= indexed[pack]
        if in_use[pack] <= _MOSTLY_IN_USE * found.st_size and not (under_way and (in_use[pack] or not indexed[pack])):
            gains[pack] = found.st_size - in_use[pack]
    chosen, freed = [], 0
    for pack in sorted(gains, key=lambda pack: (in_use[pack] > 0, last_used[pack])):
        if freed < needed + store.max_size // 32:
            chosen.append(pack)
            freed += gains[pack]
    if freed < needed:
        store.remove_packs([])  # counts anew, in case packs were deleted by hand
        return False
    store.remove_packs([pack for pack in chosen if not in_use[pack]])
    rewrite(store, [pack for pack in chosen if in_use[pack]], lambda entry: entry.job in running)
    return True


def rewrite(store: Store, packs: Iterable[int], keep: Callable[[Entry], bool]) -> None:
    """Remove packs, one at a time, after moving the entries to keep."""
    survivors: dict[int, list[Entry]] = {pack: [] for pack in packs}
    if not survivors:
        return
    with store.index:
        header = store.header()
        if header.pack in survivors:
            store.start_pack(header)
            store.index.write_header(header)
    for entry in store.index.entries():
        if entry.pack in survivors and keep(entry):
            survivors[entry.pack].append(entry)
    for pack, entries in survivors.items():
        with contextlib.suppress(FileNotFoundError):
            for entry in entries:
                name = store.name(entry)
                data = store.load(key_of(name), entry)
                now = store.find(entry.key)
                if data is not None and now is not None and now[:5] == entry[:5]:
                    checked = now.checked if now.seal == seal(now.checksum, now.checked) else 0
                    record = Record(key_of(name), name, data, now.version, now.kind, now.job, checked, now.used)
                    store.add([record], force=True)
        store.remove_packs([pack])
