"""Asking about files and folders, many at a time. An outage raises: it is never "missing" or "empty"."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .._base.system import lstat, stat
from .._source import faults
from .._source.attempt import Attempt
from .._source.backend import Child, Listing
from .._source.mount import folders
from .._source.mount.backend import describe
from .._source.source import Source
from .._source.task import Task
from .items import Item, Result
from .reader import Reader
from .routing import Target

#: fsspec's. On a mount or a local disk it includes "stat".
Info = dict[str, Any]
_AT_ONCE = 64


class InfoItem(Item[Info]):
    def __init__(self, target: Target, follow: bool = True) -> None:
        self.target = target
        self._follow = follow

    def fetch(self, source: Source, attempt: Attempt) -> Result[Info]:
        return Result(source.info(attempt, self._follow))

    def from_local_disk(self, attempt: Attempt) -> Info:
        return describe(stat(attempt.display) if self._follow else lstat(attempt.display))


class ListingItem(Item[Listing]):
    def __init__(self, target: Target) -> None:
        self.target = target

    def fetch(self, source: Source, attempt: Attempt) -> Result[Listing]:
        return Result(source.listing(attempt))

    def from_local_disk(self, attempt: Attempt) -> Listing:
        return folders.list_once(attempt.display, attempt)


class AccessItem(Item[bool]):
    def __init__(self, target: Target, allows: Callable[[str], bool]) -> None:
        self.target = target
        self._allows = allows

    def fetch(self, source: Source, attempt: Attempt) -> Result[bool]:
        return Result(source.access(attempt, self._allows))


class ProbeItem(Item[None]):
    """One round trip to the target's source, which may well end in "not found"."""

    def __init__(self, target: Target) -> None:
        self.target = target

    def fetch(self, source: Source, attempt: Attempt) -> Result[None]:
        source.probe(attempt)
        return Result(None)


class Metadata:
    """`locate` is for paths that need more than the router knows, such as a file system's storage options."""

    def __init__(self, reader: Reader, locate: Callable[[str], Target] | None = None) -> None:
        self._reader = reader
        self.locate = locate or reader.router.locate

    def ask[T](self, item: Item[T]) -> T:
        return self._reader.task(item).result().value

    def info(self, path: str) -> Info:
        return self.ask(InfoItem(self.locate(path)))

    def info_if_there(self, path: str) -> Info | None:
        return or_missing(self._reader.task(InfoItem(self.locate(path))))

    def listing(self, path: str) -> Task[Result[Listing]]:
        return self._reader.task(ListingItem(self.locate(path)))

    def infos(self, paths: Iterable[str], follow: bool = True) -> Iterator[tuple[str, Task[Result[Info]]]]:
        """Each path with its task, while the next ones are under way."""
        window = self._reader.window(_AT_ONCE, is_background=False)
        return window.in_order((path, InfoItem(self.locate(path), follow)) for path in paths)

    def listings(self, paths: Iterable[str], at_once: int) -> Iterator[tuple[str, Task[Result[Listing]]]]:
        window = self._reader.window(at_once, is_background=False)
        return window.in_order((path, ListingItem(self.locate(path))) for path in paths)

    def complete(self, folder: str, listing: Listing, with_info: bool = False) -> Iterator[Child]:
        """Fill in what a listing left open: where links lead and, if wanted, each child's info."""
        for children in listing.chunks():
            maybe_links = [child.name for child in children if child.link is None]
            incomplete = [child.name for child in children if not child.kind or (with_info and not child.info)]
            unfollowed = self._look_up(folder, maybe_links, follow=False)
            links = {name for name, found in unfollowed.items() if found and found["type"] == "link"}
            infos = self._look_up(folder, incomplete, follow=True)
            for child in children:
                if child.kind is not None and child.name not in infos:
                    yield child
                    continue
                found = infos.get(child.name)
                is_link = bool(child.link) or child.name in links
                was_deleted = child.name in infos and found is None and not is_link
                if not was_deleted:
                    yield child._replace(kind=found["type"] if found else "other", link=is_link, info=found)

    def _look_up(self, folder: str, names: list[str], follow: bool) -> dict[str, Info | None]:
        """A name that may not be asked about is left out."""
        found: dict[str, Info | None] = {}
        if names:
            asked = self.infos((join(folder, name) for name in names), follow)
            for name, (_, task) in zip(names, asked, strict=True):
                with contextlib.suppress(PermissionError):
                    found[name] = or_missing(task)
        return found


def or_missing[T](task: Task[Result[T]]) -> T | None:
    """The answer, or None if there is no such file."""
    try:
        return task.result().value
    except OSError as error:
        if faults.is_missing(error):
            return None
        raise


def join(folder: str, name: str) -> str:
    return folder + name if folder.endswith(("/", os.sep)) else f"{folder}/{name}"
