"""Asking about files and folders, many at a time. An outage raises: it is never "missing" or "empty"."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from .._base.options import Policy
from .._base.system import lstat, stat
from .._source import faults, folders
from .._source.backend import Item, Listing
from .._source.call import Call
from .._source.mounted import describe
from .._source.source import Source
from .routes import Target

K = TypeVar("K")
Locate = Callable[[str], Target]
_AT_ONCE = 64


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
        maybe_links = [item.name for item in items if item.link is None]
        incomplete = [item.name for item in items if not item.kind or (with_info and not item.info)]
        unfollowed = look_up(maybe_links, follow=False)
        links = {name for name, found in unfollowed.items() if found and found["type"] == "link"}
        infos = look_up(incomplete, follow=True)
        for item in items:
            if item.kind is not None and item.name not in infos:
                yield item
                continue
            found = infos.get(item.name)
            is_link = bool(item.link) or item.name in links
            was_deleted = item.name in infos and found is None and not is_link
            if not was_deleted:
                yield item._replace(kind=found["type"] if found else "other", link=is_link, info=found)
