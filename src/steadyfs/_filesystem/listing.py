"""Asking about files and folders."""

import errno
import functools
import os
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from glob import has_magic
from typing import Any

from .._base.errors import SourceUnavailableError
from .._base.text import printable
from .._read.metadata import Info, join
from .._read.walk import Folder, Walker
from .._source import faults
from .._source.backend import Child
from .paths import PathMethods

#: fsspec's type for each path, or None where it has not been asked for.
Kinds = dict[str, str | None]


class ListingMethods(PathMethods):
    def info(self, path: Any, **kwargs: Any) -> Info:
        path = self._normalize(path)
        return _public_info(path, self._metadata().info(path))

    def exists(self, path: Any, **kwargs: Any) -> bool:
        return self._kind(path) is not None

    def isdir(self, path: Any) -> bool:
        return self._kind(path) == "directory"

    def isfile(self, path: Any) -> bool:
        return self._kind(path) == "file"

    def sizes(self, paths: Iterable[Any]) -> list[int]:
        asked = self._metadata().infos(map(self._normalize, paths))
        return [task.result().value["size"] for _, task in asked]

    def modified(self, path: Any) -> datetime:
        info = self.info(path)
        when = info.get("mtime") or info.get("LastModified")
        if when is None:
            raise NotImplementedError("This source does not say when a file was modified")
        return when if isinstance(when, datetime) else datetime.fromtimestamp(when, UTC)

    def ls(self, path: Any, detail: bool = False, **kwargs: Any) -> list[Any]:
        path = self._normalize(path)
        try:
            listing = self._metadata().listing(path).result().value
        except OSError as error:
            if not faults.is_missing(error):  # as SFTP, too, says of a file that is listed
                raise
            info = self.info(path)
            return [info if detail else path]
        if not detail:
            return sorted(join(path, child.name) for children in listing.chunks() for child in children)
        children = sorted(self._metadata().complete(path, listing, with_info=True))
        return [_child_info(join(path, child.name), child) for child in children]

    def find(
        self, path: Any, maxdepth: int | None = None, withdirs: bool = False, detail: bool = False, **kwargs: Any
    ) -> Any:
        def is_wanted(kind: str | None) -> bool:
            return withdirs or kind != "directory"

        path = self._normalize(path)
        walker = self._walker(maxdepth, kwargs.get("on_error"), with_info=detail and kwargs.get("with_sizes", True))
        found = {name: _child_info(name, child) for name, child in walker.by_level(path) if is_wanted(child.kind)}
        if withdirs or not found:
            top = self._metadata().info_if_there(path)
            if top and is_wanted(top["type"]):
                found[path] = _public_info(path, top)
        return dict(sorted(found.items())) if detail else sorted(found)

    def glob(self, path: Any, maxdepth: int | None = None, **kwargs: Any) -> Any:
        """fsspec matches the pattern against what `find` gives."""
        kwargs.setdefault("with_sizes", kwargs.get("detail", False))
        return super().glob(os.fsdecode(path), maxdepth, **kwargs)

    def walk(
        self, path: Any, maxdepth: int | None = None, topdown: bool = True, on_error: Any = None, **kwargs: Any
    ) -> Iterator[tuple[str, Any, Any]]:
        detail = kwargs.get("detail", False)
        walker = self._walker(maxdepth, on_error, with_info=detail)
        return _walk_results(walker.by_depth(self._normalize(path), topdown), detail)

    def expand_path(self, path: Any, recursive: bool = False, maxdepth: int | None = None, **kwargs: Any) -> list[str]:
        """A name such as `x[1].jpg` means that file if there is one, and only otherwise a pattern."""
        return sorted(self._expand(path, recursive, maxdepth, **kwargs))

    def _expand(self, path: Any, recursive: bool, maxdepth: int | None, **kwargs: Any) -> Kinds:
        names = [path] if isinstance(path, str | os.PathLike) else list(path)
        found: Kinds = {}
        for name in self._normalize(names):
            if has_magic(name) and not kwargs.get("assume_literal") and not self.exists(name):
                found |= self._expand_pattern(name, recursive, maxdepth)
            elif recursive:
                found |= self._kinds_below(name, maxdepth)
            else:
                found.setdefault(name, None)
        if not found:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), printable(path))
        return found

    def _expand_pattern(self, pattern: str, recursive: bool, maxdepth: int | None) -> Kinds:
        matches = _kinds(self.glob(pattern, maxdepth, detail=True, with_sizes=False))
        if recursive and maxdepth != 1:
            depth_left = None if maxdepth is None else maxdepth - 1
            for folder in [path for path, kind in matches.items() if kind == "directory"]:
                matches |= self._kinds_below(folder, depth_left)
        return matches

    def _kinds_below(self, path: str, maxdepth: int | None) -> Kinds:
        return _kinds(self.find(path, maxdepth, withdirs=True, detail=True, with_sizes=False))

    def _kind(self, path: Any) -> str | None:
        found = self._metadata().info_if_there(self._normalize(path))
        return str(found["type"]) if found else None

    def _walker(self, maxdepth: int | None, on_error: Any, with_info: bool) -> Walker:
        handler = functools.partial(_handle_listing_error, on_error)
        return Walker(self._metadata(), handler, maxdepth=maxdepth, with_info=with_info)


def _handle_listing_error(on_error: Any, folder: str, error: OSError) -> None:
    """By default only a missing folder is passed over. An outage never is."""
    if on_error == "raise" or isinstance(error, SourceUnavailableError):
        raise error
    if callable(on_error):
        on_error(error)
    elif on_error != "omit" and not faults.is_missing(error):
        raise error


def _walk_results(folders: Iterator[Folder], detail: bool) -> Iterator[tuple[str, Any, Any]]:
    for folder in folders:
        files = [name for name, child in folder.children.items() if child.kind != "directory"]
        if detail:
            subfolders = _infos(folder, folder.subfolders)
            yield folder.path, subfolders, _infos(folder, files)
            folder.subfolders[:] = subfolders  # the caller may have pruned them
        else:
            yield folder.path, folder.subfolders, files


def _infos(folder: Folder, names: list[str]) -> dict[str, Info]:
    return {name: _child_info(join(folder.path, name), folder.children[name]) for name in names}


def _kinds(infos: dict[str, Info]) -> Kinds:
    return {path: info["type"] for path, info in infos.items()}


def _public_info(path: str, info: Info) -> Info:
    public = {key: value for key, value in info.items() if key != "stat"}
    public["name"] = path
    return public


def _child_info(path: str, child: Child) -> Info:
    return _public_info(path, {"size": None, **(child.info or {}), "type": child.kind, "islink": bool(child.link)})
