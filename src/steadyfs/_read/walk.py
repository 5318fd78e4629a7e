"""Walking a tree of folders, with many listings under way."""

import fnmatch
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .._base.text import is_url
from .._source.backend import Child, Listing
from .._source.task import Task
from .items import Result
from .metadata import Metadata, join

_LEVEL_AT_ONCE = 32
_SIBLINGS_AT_ONCE = 64
_MOST_VISITS = 100


class Folder(NamedTuple):
    """A listed folder. From the top down, the walk enters what is left in `subfolders` when the caller goes on."""

    path: str
    children: dict[str, Child]
    subfolders: list[str]


class Walker:
    """One walk. It enters linked folders too, but never one that leads back to where it is.

    `on_error` is told of each folder that cannot be listed. `enter` is asked about each subfolder, with its depth,
    which is 1 directly below the top.
    """

    def __init__(
        self,
        metadata: Metadata,
        on_error: Callable[[str, OSError], None],
        *,
        enter: Callable[[str, int], bool] = lambda path, depth: True,
        maxdepth: int | None = None,
        with_info: bool = False,
    ) -> None:
        if maxdepth is not None and maxdepth < 1:
            raise ValueError("maxdepth must be at least 1")
        self._metadata = metadata
        self._on_error = on_error
        self._enter = enter
        self._maxdepth = maxdepth
        self._with_info = with_info
        self._cycles = _CycleGuard(metadata)

    def by_level(self, top: str) -> Iterator[tuple[str, Child]]:
        """Everything below `top` with its path. No folder's children are all in memory as objects at once."""
        level = [top]
        depth = 1
        while level:
            next_level = []
            for folder, listing in self._metadata.listings(level, _LEVEL_AT_ONCE):
                try:
                    for child in self._children(folder, listing):
                        path = join(folder, child.name)
                        if child.kind == "directory" and self._enters(path, child, depth):
                            next_level.append(path)
                        yield path, child
                except OSError as error:
                    self._on_error(folder, error)
            level = next_level
            depth += 1

    def by_depth(self, top: str, topdown: bool = True) -> Iterator[Folder]:
        """Each folder with its children, sorted, in the manner of `os.walk`."""
        return self._visit(top, self._metadata.listing(top), 1, topdown)

    def _visit(self, path: str, listing: Task[Result[Listing]], depth: int, topdown: bool) -> Iterator[Folder]:
        try:
            children = {child.name: child for child in sorted(self._children(path, listing))}
        except OSError as error:
            self._on_error(path, error)
            return
        folder = Folder(path, children, [name for name, child in children.items() if child.kind == "directory"])
        if topdown:
            yield folder
        candidates = ((join(path, name), children[name]) for name in folder.subfolders)
        entered = [below for below, child in candidates if self._enters(below, child, depth)]
        for below, its_listing in self._metadata.listings(entered, _SIBLINGS_AT_ONCE):
            yield from self._visit(below, its_listing, depth + 1, topdown)
        if not topdown:
            yield folder

    def _children(self, folder: str, listing: Task[Result[Listing]]) -> Iterator[Child]:
        return self._metadata.complete(folder, listing.result().value, self._with_info)

    def _enters(self, path: str, child: Child, depth: int) -> bool:
        if self._maxdepth is not None and depth >= self._maxdepth:
            return False
        if not self._enter(path, depth):
            return False
        return not child.link or self._cycles.may_follow(path, child.name)


class _CycleGuard:
    """Decides which links to folders a walk follows."""

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._identities: dict[str, object] = {}
        self._visits: Counter[tuple[object, str]] = Counter()
        self._url_links: set[str] = set()

    def may_follow(self, path: str, name: str) -> bool:
        # A URL has no inode number to go by, so one link on the way down is the limit.
        if is_url(self._metadata.locate(path).path):
            self._url_links.add(path)
            return self._url_links.isdisjoint(_ancestors(path))
        ancestors = [self._identity(folder) for folder in _ancestors(path)]
        # Without a limit, folders that all link to each other would be walked in every possible order.
        link = ancestors[0], name
        self._visits[link] += 1
        return self._visits[link] <= _MOST_VISITS and self._identity(path) not in ancestors

    def _identity(self, folder: str) -> object:
        if folder not in self._identities:
            found = self._metadata.info(folder)["stat"]
            self._identities[folder] = found.st_dev, found.st_ino
        return self._identities[folder]


def _ancestors(path: str) -> Iterator[str]:
    """The nearest first."""
    parent = os.path.dirname(path)
    while parent not in (path, ""):
        yield parent
        path = parent
        parent = os.path.dirname(path)


class Glob:
    """An absolute pattern, as a walk needs it: where to start, which folders to enter, and what matches."""

    def __init__(self, pattern: str) -> None:
        pattern = pattern.rstrip("/")
        literal_start = re.split(r"[*?\[]", pattern, maxsplit=1)[0]
        self.top = literal_start[: literal_start.rindex("/")] or "/"
        self.matches = glob_matcher(pattern)
        self._parts = pattern.removeprefix(self.top).strip("/").split("/")

    def may_match_below(self, folder: str, depth: int) -> bool:
        if depth > len(self._parts) or "**" in self._parts[:depth]:
            return True
        return fnmatch.fnmatchcase(os.path.basename(folder), self._parts[depth - 1])


def glob_matcher(pattern: str) -> Callable[[str], object]:
    """For the paths that match, and all below them. Only `**` matches a slash."""
    from fsspec.utils import glob_translate

    return re.compile(f"{glob_translate(pattern)}|{glob_translate(pattern + '/**')}").match
