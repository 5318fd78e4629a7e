"""From folders, files and patterns to the files that they stand for."""

import errno
import fnmatch
import glob
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator

from .._base.text import is_url
from .._read.metadata import Metadata, join, or_missing
from .._read.routing import spelled_in_full
from .._read.walk import Glob, Walker
from .._runtime import current_runtime
from .._source import faults

Failed = Callable[[str, OSError], None]
_BATCH = 1024
_MATCHES_NOTHING = "(?!)"


class Selection:
    """`include` and `exclude` match a file's name or the end of its path, in any letter case."""

    def __init__(self, include: list[str], exclude: list[str], root: str, failed: Failed) -> None:
        self._included = _matcher(include)
        self._excluded = _matcher(exclude)
        self._pruned = _matcher(pattern for pattern in exclude if pattern.endswith(("*", "/")))
        self._root = root
        self._top = spelled_in_full(root)
        self._failed = failed
        self._metadata = Metadata(current_runtime().reader)

    def named(self, names: Iterable[str]) -> Iterator[str]:
        """Folders, files and patterns. A name is a pattern only if nothing is called exactly that."""
        for name, task in self._metadata.infos(map(spelled_in_full, names)):
            try:
                kind = task.result().value["type"]
            except OSError as error:
                if faults.is_missing(error) and glob.has_magic(name):
                    yield from self._matching(name, error)
                else:
                    self._failed(name, error)
                continue
            if kind == "directory":
                yield from self._below(name, name)
            elif kind == "other":  # opening a pipe would wait for a writer
                self._failed(name, faults.failure(errno.EINVAL, "Not a file or a folder"))
            else:
                yield from self._wanted([name], os.path.dirname(name))

    def listed(self, names: Iterable[str], folders: Callable[[str], None]) -> Iterator[str]:
        """Literal names, which are taken for files. What `include` leaves out may be a folder, and is asked about."""
        paths = (spelled_in_full(in_root(name, self._root)) for name in names)
        if not self._included:
            yield from self._wanted(paths, self._top)
            return
        while batch := list(itertools.islice(paths, _BATCH)):
            wanted = list(self._wanted(batch, self._top))
            yield from wanted
            for folder in self._folders_among(set(batch).difference(wanted)):
                folders(folder)

    def below_listed(self, folder: str) -> Iterable[str]:
        return self._below(folder, self._top or folder)

    def _folders_among(self, names: set[str]) -> Iterator[str]:
        paths = [target.path for target in current_runtime().router.locate_all(names)]
        for path, task in self._metadata.infos(paths):
            try:
                found = or_missing(task)
            except OSError as error:
                self._failed(path, error)
                continue
            if found and found["type"] == "directory":
                yield path

    def _matching(self, name: str, not_found: OSError) -> Iterator[str]:
        pattern = Glob(name)
        files = _files_matching(pattern, self._failed)
        first = next(files, None)
        if first is None:
            self._failed(name, not_found)
        else:
            yield from self._wanted(itertools.chain([first], files), pattern.top)

    def _below(self, folder: str, top: str) -> Iterable[str]:
        def enter(path: str, depth: int) -> bool:
            return not (self._pruned and self._pruned(path + "/", top))

        return self._wanted(files_below(folder, self._failed, enter), top)

    def _wanted(self, paths: Iterable[str], top: str) -> Iterable[str]:
        if included := self._included:
            paths = (path for path in paths if included(path, top))
        if excluded := self._excluded:
            paths = (path for path in paths if not excluded(path, top))
        return paths


def in_root(name: str, root: str | None) -> str:
    return name if not root or is_url(name) or os.path.isabs(name) else join(root, name)


def _matcher(patterns: Iterable[str]) -> Callable[[str, str], bool] | None:
    """`*` also matches a slash, but a leading one stays within the top folder, wherever that lies."""
    within_top: list[str] = []
    anywhere: list[str] = []
    for given in patterns:
        pattern = given + "*" if given.endswith("/") else given
        if pattern.startswith("*"):
            within_top.append(pattern)
        elif pattern.startswith("."):
            anywhere += [pattern, "*" + pattern]
        else:
            anywhere += [pattern, "*/" + pattern]
    if not within_top and not anywhere:
        return None
    match_within_top = _any_of(within_top).match
    match_anywhere = _any_of(anywhere).match

    def matches(path: str, top: str) -> bool:
        start = max(top.rstrip("/").rfind("/"), 0) if path.startswith(top) else 0
        return bool(match_within_top(path, start) or match_anywhere(path))

    return matches


def _any_of(patterns: list[str]) -> re.Pattern[str]:
    alternatives = "|".join(map(fnmatch.translate, patterns))
    return re.compile(alternatives or _MATCHES_NOTHING, re.IGNORECASE)


def files_below(folder: str, failed: Failed, enter: Callable[[str, int], bool]) -> Iterator[str]:
    """`enter` is asked about each folder, with its depth."""
    walker = Walker(Metadata(current_runtime().reader), failed, enter=enter)
    for path, child in walker.by_level(folder):
        is_broken_link = child.link and child.info is None  # kept, so that it fails if it is wanted
        if child.kind == "file" or is_broken_link:
            yield path


def _files_matching(pattern: Glob, failed: Failed) -> Iterator[str]:
    """The files that match, and all that is in the folders that do."""

    def failed_if_wanted(path: str, error: OSError) -> None:
        if pattern.matches(path) or not faults.is_missing(error):
            failed(path, error)

    return filter(pattern.matches, files_below(pattern.top, failed_if_wanted, pattern.may_match_below))
