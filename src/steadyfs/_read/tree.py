"""Asking about files and folders, many at a time. An outage raises: it is never "missing" or "empty"."""

import contextlib
import itertools
import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from .._base.options import Policy
from .._base.system import lstat, stat
from .._base.text import is_url
from .._source import faults, folders
from .._source.backend import Item, Listing
from .._source.call import Call
from .._source.mounted import describe
from .._source.source import Source
from .routes import Target

K = TypeVar("K")
Locate = Callable[[str], Target]
_AT_ONCE = 64
_FOLDERS_AT_ONCE = 32
_MOST_VISITS = 100


class Pending:
    """A question that has been put to a source. For a local disk it is asked when the answer is wanted."""

    def __init__(self, target: Target, remote: Callable[[Source, Call[Any]], Any], local: Callable[[str], Any]) -> None:
        self._target, self._local, self._source = target, local, target.route.source
        if source := self._source:
            self._call = target.call(lambda call: remote(source, call))
            source.pool.submit(self._call)

    def result(self) -> Any:
        return self._source.wait(self._call) if self._source else self._local(self._target.shown)

    def cancel(self) -> None:
        if self._source:
            self._call.cancel()


def ask_info(target: Target, follow: bool = True) -> Pending:
    local = stat if follow else lstat
    return Pending(target, lambda source, call: source.info(call, follow), lambda path: describe(local(path)))


def ask_access(target: Target, allows: Callable[[str], bool]) -> Pending:
    return Pending(target, lambda source, call: source.access(call, allows), allows)


def ask_listing(target: Target) -> Pending:
    return Pending(target, Source.listing, lambda path: folders.listing(Call(id, path, path, Policy(), True)))


def info(target: Target, follow: bool = True) -> dict[str, Any]:
    found: dict[str, Any] = ask_info(target, follow).result()
    return found


def or_missing(pending: Pending) -> Any:
    """The answer, or None if there is no such file."""
    try:
        return pending.result()
    except OSError as error:
        if faults.is_missing(error):
            return None
        raise


def ahead(keys: Iterable[K], ask: Callable[[K], Pending], width: int = _AT_ONCE) -> Iterator[tuple[K, Pending]]:
    """Each key with its question, while the next ones' are already under way."""
    window: deque[tuple[K, Pending]] = deque()
    try:
        for key in keys:
            window.append((key, ask(key)))
            if len(window) >= width:
                yield window.popleft()
        while window:
            yield window.popleft()
    finally:
        for _, pending in window:
            pending.cancel()


def join(folder: str, name: str) -> str:
    return folder + name if folder.endswith(("/", os.sep)) else f"{folder}/{name}"


def complete(folder: str, listing: Listing, locate: Locate, with_info: bool = False) -> Iterator[Item]:
    """Fill in what a listing left open: where links lead and, if wanted, each item's info."""

    def look_up(names: list[str], follow: bool) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, pending in ahead(names, lambda name: ask_info(locate(join(folder, name)), follow)):
            with contextlib.suppress(PermissionError):
                found[name] = or_missing(pending)
        return found

    for items in listing.chunks():
        own = look_up([item.name for item in items if item.link is None], follow=False)
        infos = look_up([item.name for item in items if not item.kind or (with_info and not item.info)], follow=True)
        for item in items:
            if item.kind is None or item.name in infos:
                found = infos.get(item.name)
                link = bool(item.link or (own.get(item.name) or {}).get("type") == "link")
                if item.name in infos and found is None and not link:
                    continue  # deleted since the listing
                item = item._replace(kind=found["type"] if found else "other", link=link, info=found)
            yield item


class Descent:
    """Decides which folders a walk enters: linked ones too, but never one that leads back to where it is."""

    def __init__(self, locate: Locate, maxdepth: int | None = None) -> None:
        if maxdepth is not None and maxdepth < 1:
            raise ValueError("maxdepth must be at least 1")
        self._locate = locate
        self._maxdepth = maxdepth
        self._identities: dict[str, object] = {}
        self._followed: Counter[tuple[object, str]] = Counter()

    def __call__(self, path: str, item: Item, depth: int) -> bool:
        if self._maxdepth is not None and depth >= self._maxdepth:
            return False
        if not item.link:
            return True
        if is_url(self._locate(path).path):  # no inode numbers to go by, so one link on the way down is the limit
            inside_link = any(above in self._identities for above in _ancestors(path))
            self._identities[path] = None
            return not inside_link
        above = [self._identity(folder) for folder in _ancestors(path)]
        # Without a limit, folders that all link to each other would be walked in every possible order.
        self._followed[above[0], item.name] += 1
        return self._followed[above[0], item.name] <= _MOST_VISITS and self._identity(path) not in above

    def _identity(self, folder: str) -> object:
        if folder not in self._identities:
            found = info(self._locate(folder))["stat"]
            self._identities[folder] = found.st_dev, found.st_ino
        return self._identities[folder]


def _ancestors(path: str) -> Iterator[str]:
    while (parent := os.path.dirname(path)) not in (path, ""):
        yield (path := parent)


def walk(
    top: str,
    locate: Locate,
    enter: Callable[[str, Item, int], bool],
    on_error: Callable[[str, OSError], None],
    with_info: bool = False,
) -> Iterator[tuple[str, Item]]:
    """Everything below `top` with its path, listed in parallel. `enter` is asked about each folder, with its depth."""
    level = [top]
    for depth in itertools.count(1):
        listings, level = ahead(level, lambda folder: ask_listing(locate(folder)), _FOLDERS_AT_ONCE), []
        for folder, pending in listings:
            try:
                for item in complete(folder, pending.result(), locate, with_info):
                    path = join(folder, item.name)
                    if item.kind == "directory" and enter(path, item, depth):
                        level.append(path)
                    yield path, item
            except OSError as error:
                on_error(folder, error)
        if not level:
            return
