"""From folders, files and patterns to the files that they stand for."""

import errno
import fnmatch
import glob
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator

from .._base.text import is_url
from .._read import process, tree
from .._read.routes import spelled_in_full
from .._source import faults
from .._source.backend import Item

Failed = Callable[[str, OSError], None]
_BATCH = 1024


class Selection:
    """`include` and `exclude` match a file's name or the end of its path, in any letter case."""

    def __init__(self, include: list[str], exclude: list[str], root: str, failed: Failed) -> None:
        self._included, self._excluded = _matcher(include), _matcher(exclude)
        self._pruned = _matcher(pattern for pattern in exclude if pattern.endswith(("*", "/")))
        self._root, self._top = root, spelled_in_full(root)
        self._failed = failed
        self._locate = process.current().router.locate

    def named(self, names: Iterable[str]) -> Iterator[str]:
        """Folders, files and patterns. A name is a pattern only if nothing is called exactly that."""
        for name, pending in tree.ahead(map(spelled_in_full, names), self._ask):
            try:
                kind = pending.result()["type"]
            except OSError as error:
                is_pattern = faults.is_missing(error) and glob.has_magic(name)
                top, found = _matching(name, self._failed) if is_pattern else (name, iter(()))
                if (first := next(found, None)) is None:
                    self._failed(name, error)
                else:
                    yield from self._wanted(itertools.chain([first], found), top)
            else:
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
            others = [target.path for target in process.current().router.locate_all(set(batch).difference(wanted))]
            for path, pending in tree.ahead(others, self._ask):
                try:
                    if (found := tree.or_missing(pending)) and found["type"] == "directory":
                        folders(path)
                except OSError as error:
                    self._failed(path, error)

    def below_listed(self, folder: str) -> Iterable[str]:
        return self._below(folder, self._top or folder)

    def _below(self, folder: str, top: str) -> Iterable[str]:
        def enter(path: str, depth: int) -> bool:
            return not (self._pruned and self._pruned(path + "/", top))

        return self._wanted(files_below(folder, self._failed, enter), top)

    def _ask(self, path: str) -> tree.Pending:
        return tree.ask_info(self._locate(path))

    def _wanted(self, paths: Iterable[str], top: str) -> Iterable[str]:
        if included := self._included:
            paths = (path for path in paths if included(path, top))
        if excluded := self._excluded:
            paths = (path for path in paths if not excluded(path, top))
        return paths


def in_root(name: str, root: str | None) -> str:
    return name if not root or is_url(name) or os.path.isabs(name) else tree.join(root, name)


def _matcher(patterns: Iterable[str]) -> Callable[[str, str], bool] | None:
    """`*` also matches a slash, but a leading one stays within the top folder, wherever that lies."""
    ends = [pattern + "*" * pattern.endswith("/") for pattern in patterns]
    open_ended = [end for end in ends if end.startswith("*")]
    spelled = [form for end in ends if end not in open_ended for form in (end, "*" + "/" * (end[:1] != ".") + end)]
    within, anywhere = (re.compile("|".join(map(fnmatch.translate, f)) or "(?!)", re.I) for f in (open_ended, spelled))

    def matches(path: str, top: str) -> bool:
        start = max(top.rstrip("/").rfind("/"), 0) if path.startswith(top) else 0
        return bool(within.match(path, start) or anywhere.match(path))

    return matches if ends else None


def files_below(
    folder: str, failed: Failed, enter: Callable[[str, int], bool] = lambda path, depth: True
) -> Iterator[str]:
    locate = process.current().router.locate
    descent = tree.Descent(locate)

    def descend(path: str, item: Item, depth: int) -> bool:
        return enter(path, depth) and descent(path, item, depth)

    for path, item in tree.walk(folder, locate, descend, failed):
        if item.kind == "file" or (item.link and item.info is None):  # a broken link fails if it is wanted
            yield path


def glob_matcher(pattern: str) -> Callable[[str], object]:
    """For the paths that match, and all below them. Only `**` matches a slash."""
    from fsspec.utils import glob_translate

    return re.compile(f"{glob_translate(pattern)}|{glob_translate(pattern + '/**')}").match


def _matching(pattern: str, failed: Failed) -> tuple[str, Iterator[str]]:
    """The folder that a pattern starts from, and the files that match, with all that is in the folders that do."""
    pattern = pattern.rstrip("/")
    top = pattern[: pattern.rindex("/", 0, min(map(pattern.find, set("*?[") & set(pattern))))] or "/"
    parts = pattern[len(top) :].strip("/").split("/")
    matches = glob_matcher(pattern)

    def enter(path: str, depth: int) -> bool:
        return (
            "**" in parts[:depth] or depth > len(parts) or fnmatch.fnmatchcase(os.path.basename(path), parts[depth - 1])
        )

    def failed_if_wanted(path: str, error: OSError) -> None:
        if matches(path) or not faults.is_missing(error):
            failed(path, error)

    return top, filter(matches, files_below(top, failed_if_wanted, enter))
