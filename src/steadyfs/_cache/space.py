"""Eviction. A full cache keeps what it has, which suits shuffled epochs, and drops only what has fallen out of use."""

import contextlib
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping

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
    if sum(gains.values()) < needed:
        store.remove_packs([])  # counts anew, in case packs were deleted by hand
        return False
    wanted = needed + store.max_size // 32
    starts: dict[int, int] = {}
    for pack in sorted(gains, key=lambda pack: (in_use[pack] > 0, last_used[pack])):
        if wanted > 0:
            # One that was filled under a larger max_size can hold most of the cache, and loses only its end.
            spared = gains[pack] - wanted
            starts[pack] = spared if spared > store.pack_size else 0
            wanted -= gains[pack]
    unused = [pack for pack, start in starts.items() if not start and not in_use[pack]]
    store.remove_packs(unused)
    rest = {pack: start for pack, start in starts.items() if pack not in unused}
    rewrite(store, rest, lambda entry: entry.job in running and in_use[entry.pack] > 0)
    return True


def rewrite(store: Store, starts: Mapping[int, int], keep: Callable[[Entry], bool]) -> None:
    """Remove each pack from about that offset on, one at a time, after moving the entries to keep."""
    if not starts:
        return
    with store.index:
        header = store.header()
        if header.pack in starts:
            store.start_pack(header)
            store.index.write_header(header)
    beyond: dict[int, list[Entry]] = {pack: [] for pack in starts}
    for entry in store.index.entries():
        if entry.pack in starts and entry.offset + entry.size + entry.name_size > starts[entry.pack]:
            beyond[entry.pack].append(entry)
    for pack, entries in beyond.items():
        with contextlib.suppress(FileNotFoundError):
            for entry in filter(keep, entries):
                _move(store, entry)
        if end := min([starts[pack], *(entry.offset for entry in entries)]):
            store.shorten_pack(pack, end, entries)
        else:
            store.remove_packs([pack])


def _move(store: Store, entry: Entry) -> None:
    name = store.name(entry)
    data = store.load(key_of(name), entry)
    now = store.find(entry.key)
    if data is not None and now is not None and now[:5] == entry[:5]:
        checked = now.checked if now.seal == seal(now.checksum, now.checked) else 0
        store.add([Record(key_of(name), name, data, now.version, now.kind, now.job, checked, now.used)], force=True)
