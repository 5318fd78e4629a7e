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
_DOUBTS_AT_ONCE = 1024


class Selection:
    """`include` and `exclude` match a file's name or the end of its path, in any letter case.

    `*` also matches a slash, but never reaches above the folder that was named: where a data set lies is no part of it.
    """

    def __init__(self, include: Iterable[str], exclude: Iterable[str], failed: Failed) -> None:
        self._included, self._excluded = _matcher(include), _matcher(exclude)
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
                if kind == "other":  # opening a pipe would wait for a writer
                    self._failed(name, faults.failure(errno.EINVAL, "Not a file or a folder"))
                    continue
                yield from self.below(name) if kind == "directory" else self._wanted([name], os.path.dirname(name))

    def below(self, folder: str) -> Iterable[str]:
        return self._wanted(files_below(folder, self._failed), folder)

    def listed(self, names: Iterable[str], root: str) -> Iterator[str]:
        """Literal names, which are taken for files. Only those that `include` would leave out are asked about."""
        top, doubtful = spelled_in_full(root), []
        for name in names:
            path = spelled_in_full(in_root(name, root))
            if not (self._included or self._excluded):
                yield path
            elif not (self._excluded and self._excluded(path, _start(path, top))):
                if not self._included or self._included(path, _start(path, top)):
                    yield path
                else:
                    doubtful.append(path)
            if len(doubtful) == _DOUBTS_AT_ONCE:
                yield from self._below_any(doubtful)
                doubtful = []
        yield from self._below_any(doubtful)

    def _below_any(self, paths: list[str]) -> Iterator[str]:
        for path, pending in tree.ahead(paths, self._ask):
            try:
                found = tree.or_missing(pending)
            except OSError as error:
                self._failed(path, error)
            else:
                yield from self.below(path) if found and found["type"] == "directory" else ()

    def _ask(self, path: str) -> tree.Pending:
        return tree.ask_info(self._locate(path))

    def _wanted(self, paths: Iterable[str], top: str) -> Iterable[str]:
        if included := self._included:
            paths = (path for path in paths if included(path, _start(path, top)))
        if excluded := self._excluded:
            paths = (path for path in paths if not excluded(path, _start(path, top)))
        return paths


def in_root(name: str, root: str | None) -> str:
    return name if not root or is_url(name) or os.path.isabs(name) else tree.join(root, name)


def _start(path: str, top: str) -> int:
    """Where the name of `top` begins in `path`."""
    return max(top.rstrip("/").rfind("/"), 0) if path.startswith(top) else 0


def _matcher(patterns: Iterable[str]) -> Callable[[str, int], bool] | None:
    ends = [pattern + "*" * pattern.endswith("/") for pattern in patterns]
    if not ends:
        return None
    whole = [end for end in ends if os.path.isabs(end) or is_url(end)]
    tails = ["*" + "/" * (end[:1] not in ".*") + end for end in ends]
    in_full, at_end = (re.compile("|".join(map(fnmatch.translate, forms)) or "(?!)", re.I) for forms in (whole, tails))
    return lambda path, start: bool(at_end.match(path, start) or in_full.match(path))


def files_below(
    folder: str, failed: Failed, enter: Callable[[str, int], bool] = lambda path, depth: True
) -> Iterator[str]:
    locate = process.current().router.locate
    descent = tree.Descent(locate)

    def descend(path: str, item: Item, depth: int) -> bool:
        return enter(path, depth) and descent(path, item, depth)

    for path, item in tree.walk(folder, locate, descend, failed):
        if item.kind == "file":
            yield path
        elif item.link and item.info is None:
            failed(path, faults.failure(errno.ENOENT, "A symlink that leads nowhere"))


def _matching(pattern: str, failed: Failed) -> tuple[str, Iterator[str]]:
    """The folder that a pattern starts from, and the files that match, with all that is in the folders that do."""
    from fsspec.utils import glob_translate

    pattern = pattern.rstrip("/")
    top = pattern[: pattern.rindex("/", 0, min(map(pattern.find, set("*?[") & set(pattern))))] or "/"
    parts = pattern[len(top) :].strip("/").split("/")
    matches = re.compile(f"{glob_translate(pattern)}|{glob_translate(pattern + '/**')}").match

    def enter(path: str, depth: int) -> bool:
        return (
            "**" in parts[:depth] or depth > len(parts) or fnmatch.fnmatchcase(os.path.basename(path), parts[depth - 1])
        )

    def failed_if_wanted(path: str, error: OSError) -> None:
        if matches(path) or not faults.is_missing(error):
            failed(path, error)

    return top, filter(matches, files_below(top, failed_if_wanted, enter))
