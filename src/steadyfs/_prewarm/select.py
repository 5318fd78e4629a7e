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
from .._read.routes import absolute, unwrap
from .._source import faults
from .._source.backend import Item

Failed = Callable[[str, OSError], None]


def spelled_in_full(name: str) -> str:
    name = unwrap(name)
    return name if is_url(name) or not name else absolute(name).replace(os.sep, "/").removesuffix("/.") or "/"


def files(names: Iterable[str], failed: Failed) -> Iterator[str]:
    """A name is a pattern only if nothing is called exactly that."""
    locate = process.current().router.locate
    for name, pending in tree.ahead(map(spelled_in_full, names), lambda name: tree.ask_info(locate(name))):
        try:
            is_folder = pending.result()["type"] == "directory"
        except OSError as error:
            found = _matching(name, failed) if faults.is_missing(error) and glob.has_magic(name) else iter(())
            if (first := next(found, None)) is None:
                failed(name, error)
            else:
                yield from itertools.chain([first], found)
        else:
            yield from below(name, failed) if is_folder else [name]


def below(folder: str, failed: Failed, enter: Callable[[str, int], bool] = lambda path, depth: True) -> Iterator[str]:
    locate = process.current().router.locate
    descent = tree.Descent(locate)

    def descend(path: str, item: Item, depth: int) -> bool:
        return enter(path, depth) and descent(path, item, depth)

    for path, item in tree.walk(folder, locate, descend, failed):
        if item.kind == "file":
            yield path
        elif item.link and item.info is None:
            failed(path, faults.failure(errno.ENOENT, "A symlink that leads nowhere"))


def _matching(pattern: str, failed: Failed) -> Iterator[str]:
    """The files that match, and all that is in the folders that do."""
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

    return filter(matches, below(top, failed_if_wanted, enter))


def filtered(paths: Iterable[str], include: Iterable[str], exclude: Iterable[str]) -> Iterable[str]:
    """A pattern matches a file's name or the end of its path, in any letter case. `*` also matches a slash."""

    def matcher(patterns: Iterable[str]) -> Callable[[str], object] | None:
        ends = [pattern + "*" * pattern.endswith("/") for pattern in patterns]
        regexes = [fnmatch.translate(form) for end in ends for form in (end, "*" + "/" * (end[:1] != ".") + end)]
        return re.compile("|".join(regexes), re.IGNORECASE).match if regexes else None

    if included := matcher(include):
        paths = filter(included, paths)
    if excluded := matcher(exclude):
        paths = itertools.filterfalse(excluded, paths)
    return paths
