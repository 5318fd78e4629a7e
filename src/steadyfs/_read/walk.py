"""Walking a tree of folders, with many listings under way."""

import fnmatch
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from .._base.text import is_url
from .._source.backend import Item
from . import tree

_LEVEL_AT_ONCE = 32
_SIBLINGS_AT_ONCE = 64
_MOST_VISITS = 100


class Folder(NamedTuple):
    """A listed folder. From the top down, the walk enters what is left in `subfolders` when the caller goes on."""

    path: str
    items: dict[str, Item]
    subfolders: list[str]


class Walker:
    """One walk. It enters linked folders too, but never one that leads back to where it is.

    `on_error` is told of each folder that cannot be listed. `enter` is asked about each subfolder, with its depth,
    which is 1 directly below the top.
    """

    def __init__(
        self,
        locate: tree.Locate,
        on_error: Callable[[str, OSError], None],
        *,
        enter: Callable[[str, int], bool] = lambda path, depth: True,
        maxdepth: int | None = None,
        with_info: bool = False,
    ) -> None:
        if maxdepth is not None and maxdepth < 1:
            raise ValueError("maxdepth must be at least 1")
        self._locate = locate
        self._on_error = on_error
        self._enter = enter
        self._maxdepth = maxdepth
        self._with_info = with_info
        self._cycles = _CycleGuard(locate)

    def by_level(self, top: str) -> Iterator[tuple[str, Item]]:
        """Everything below `top` with its path. No folder's items are all in memory as objects at once."""
        level = [top]
        depth = 1
        while level:
            next_level = []
            for folder, listing in self._list_all(level, _LEVEL_AT_ONCE):
                try:
                    for item in self._items(folder, listing):
                        path = tree.join(folder, item.name)
                        if item.kind == "directory" and self._enters(path, item, depth):
                            next_level.append(path)
                        yield path, item
                except OSError as error:
                    self._on_error(folder, error)
            level = next_level
            depth += 1

    def by_depth(self, top: str, topdown: bool = True) -> Iterator[Folder]:
        """Each folder with its items, sorted, in the manner of `os.walk`."""
        return self._visit(top, self._list(top), 1, topdown)

    def _visit(self, path: str, listing: tree.Pending, depth: int, topdown: bool) -> Iterator[Folder]:
        try:
            items = {item.name: item for item in sorted(self._items(path, listing))}
        except OSError as error:
            self._on_error(path, error)
            return
        folder = Folder(path, items, [name for name, item in items.items() if item.kind == "directory"])
        if topdown:
            yield folder
        candidates = ((tree.join(path, name), items[name]) for name in folder.subfolders)
        children = [child for child, item in candidates if self._enters(child, item, depth)]
        for child, child_listing in self._list_all(children, _SIBLINGS_AT_ONCE):
            yield from self._visit(child, child_listing, depth + 1, topdown)
        if not topdown:
            yield folder

    def _list(self, folder: str) -> tree.Pending:
        return tree.ask_listing(self._locate(folder))

    def _list_all(self, folders: Iterable[str], at_once: int) -> Iterator[tuple[str, tree.Pending]]:
        return tree.ahead(folders, self._list, at_once)

    def _items(self, folder: str, listing: tree.Pending) -> Iterator[Item]:
        return tree.complete(folder, listing.result(), self._locate, self._with_info)

    def _enters(self, path: str, item: Item, depth: int) -> bool:
        if self._maxdepth is not None and depth >= self._maxdepth:
            return False
        if not self._enter(path, depth):
            return False
        return not item.link or self._cycles.may_follow(path, item.name)


class _CycleGuard:
    """Decides which links to folders a walk follows."""

    def __init__(self, locate: tree.Locate) -> None:
        self._locate = locate
        self._identities: dict[str, object] = {}
        self._visits: Counter[tuple[object, str]] = Counter()
        self._url_links: set[str] = set()

    def may_follow(self, path: str, name: str) -> bool:
        if is_url(self._locate(path).path):  # no inode numbers to go by, so one link on the way down is the limit
            self._url_links.add(path)
            return self._url_links.isdisjoint(_ancestors(path))
        ancestors = [self._identity(folder) for folder in _ancestors(path)]
        # Without a limit, folders that all link to each other would be walked in every possible order.
        link = ancestors[0], name
        self._visits[link] += 1
        return self._visits[link] <= _MOST_VISITS and self._identity(path) not in ancestors

    def _identity(self, folder: str) -> object:
        if folder not in self._identities:
            found = tree.info(self._locate(folder))["stat"]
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
