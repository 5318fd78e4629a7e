"""The fsspec file system."""

import contextlib
import errno
import io
import os
import shutil
from collections.abc import Callable, Container, Iterable, Iterator
from datetime import UTC, datetime
from glob import has_magic
from typing import Any, NoReturn

import fsspec
from fsspec.callbacks import DEFAULT_CALLBACK
from fsspec.implementations.chained import ChainedFileSystem

from ._base.errors import SourceUnavailableError
from ._base.system import WRITE_SIZE
from ._base.text import is_url, printable
from ._read import process, stream, tree
from ._read.blocks import MOST_AHEAD, Blocks
from ._read.routes import Target, spelled_in_full, unwrap
from ._source import faults
from ._source.backend import Item

Info = dict[str, Any]


def filesystem() -> "SteadyFileSystem":
    """A read-only fsspec file system on the read path. It takes paths and URLs."""
    return SteadyFileSystem()


class _File(io.BufferedReader):
    fs: "SteadyFileSystem"
    path: str
    size: int

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """As fsspec's own files do, so that dask and spawned workers can be handed one. It is opened anew."""
        return _reopened, (self.fs, self.path, self.tell())


def _reopened(fs: "SteadyFileSystem", path: str, position: int) -> Any:
    file = fs.open(path)
    file.seek(position)
    return file


class SteadyFileSystem(ChainedFileSystem):  # type: ignore[misc]
    """`steady://`. In a chain such as `steady::s3://bucket/key`, paths are those of the inner file system.

    Unlike fsspec's defaults, no method turns a failure of the source into False or a shorter list.
    """

    protocol = "steady"

    def __init__(
        self,
        target_protocol: str | None = None,
        target_options: Info | None = None,
        fo: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._options = {**(target_options or {}), **options}
        self._inner = None if target_protocol in (None, "file", "local") else target_protocol
        self._origin = f"{self._inner}://"
        if self._inner and "host" in self._options:  # fsspec has taken it out of the paths
            host, port = self._options.pop("host"), self._options.pop("port", None)
            self._origin += (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")
        self._strip_protocol = self._own_path  # type: ignore[method-assign]
        self._kinds: dict[str, str] | None = None

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(one) for one in path]
        path = unwrap(os.fsdecode(path))
        return path if is_url(path) else path.rstrip("/") or path[:1]

    def _own_path(self, path: Any) -> Any:
        if isinstance(path, list):
            return [self._own_path(one) for one in path]
        path = type(self)._strip_protocol(path)
        if self._inner:
            path = fsspec.get_filesystem_class(self._inner)._strip_protocol(path)
        elif not is_url(path):
            return spelled_in_full(os.path.expanduser(path) or ".")
        return path.rstrip("/") or path[:1] if "?" not in path else path

    def _locate(self, path: str) -> Target:
        url = self._origin + path if self._inner and not is_url(path) else path
        return process.current().router.locate(url, self._options or None)

    # Asking

    def info(self, path: Any, **kwargs: Any) -> Info:
        path = self._own_path(path)
        return _described(path, tree.info(self._locate(path)))

    def _kind(self, path: Any) -> str | None:
        path = self._own_path(path)
        if self._kinds and path in self._kinds:
            return self._kinds[path]
        found = tree.or_missing(tree.ask_info(self._locate(path)))
        return str(found["type"]) if found else None

    def exists(self, path: Any, **kwargs: Any) -> bool:
        return self._kind(path) is not None

    def isdir(self, path: Any) -> bool:
        return self._kind(path) == "directory"

    def isfile(self, path: Any) -> bool:
        return self._kind(path) == "file"

    def sizes(self, paths: Iterable[Any]) -> list[int]:
        asked = tree.ahead(paths, lambda path: tree.ask_info(self._locate(self._own_path(path))))
        return [pending.result()["size"] for _, pending in asked]

    def modified(self, path: Any) -> datetime:
        info = self.info(path)
        when = info.get("mtime") or info.get("LastModified")
        if when is None:
            raise NotImplementedError("This source does not say when a file was modified")
        return when if isinstance(when, datetime) else datetime.fromtimestamp(when, UTC)

    def ls(self, path: Any, detail: bool = False, **kwargs: Any) -> list[Any]:
        path = self._own_path(path)
        try:
            listing = tree.ask_listing(self._locate(path)).result()
        except OSError as error:
            if not faults.is_missing(error):  # as SFTP, too, says of a file that is listed
                raise
            info = self.info(path)
            return [info if detail else path]
        if not detail:
            return sorted(tree.join(path, item.name) for items in listing.chunks() for item in items)
        items = sorted(tree.complete(path, listing, self._locate, with_info=True))
        return [_item_info(tree.join(path, item.name), item) for item in items]

    def find(
        self, path: Any, maxdepth: int | None = None, withdirs: bool = False, detail: bool = False, **kwargs: Any
    ) -> Any:
        path = self._own_path(path)
        descent, on_error = tree.Descent(self._locate, maxdepth), kwargs.get("on_error")
        with_info = detail and kwargs.get("with_sizes", True)
        below = tree.walk(path, self._locate, descent, lambda _, error: _handle(error, on_error), with_info)
        found = {name: _item_info(name, item) for name, item in below if withdirs or item.kind != "directory"}
        if withdirs or not found:
            own = tree.or_missing(tree.ask_info(self._locate(path)))
            if own and (withdirs or own["type"] != "directory"):
                found[path] = _described(path, own)
        if self._kinds is not None:
            self._kinds |= {name: info["type"] for name, info in found.items()}
        return dict(sorted(found.items())) if detail else sorted(found)

    def glob(self, path: Any, maxdepth: int | None = None, **kwargs: Any) -> Any:
        return super().glob(os.fsdecode(path), maxdepth, with_sizes=kwargs.get("detail", False), **kwargs)

    def walk(
        self, path: Any, maxdepth: int | None = None, topdown: bool = True, on_error: Any = None, **kwargs: Any
    ) -> Iterator[tuple[str, Any, Any]]:
        detail, descent = kwargs.get("detail", False), tree.Descent(self._locate, maxdepth)

        def visit(folder: str, pending: tree.Pending, depth: int) -> Iterator[tuple[str, Any, Any]]:
            try:
                items = {
                    item.name: item for item in sorted(tree.complete(folder, pending.result(), self._locate, detail))
                }
            except OSError as error:
                _handle(error, on_error)
                return
            infos = {name: _item_info(tree.join(folder, name), item) for name, item in items.items()}
            folders: Any = {name: info for name, info in infos.items() if info["type"] == "directory"}
            files: Any = {name: info for name, info in infos.items() if name not in folders}
            if not detail:
                folders, files = list(folders), list(files)
            if topdown:
                yield folder, folders, files  # the caller may prune `folders`
            inner = [infos[name]["name"] for name in folders if descent(infos[name]["name"], items[name], depth)]
            for child, asked in tree.ahead(inner, lambda child: tree.ask_listing(self._locate(child))):
                yield from visit(child, asked, depth + 1)
            if not topdown:
                yield folder, folders, files

        path = self._own_path(path)
        return visit(path, tree.ask_listing(self._locate(path)), 1)

    def expand_path(self, path: Any, recursive: bool = False, maxdepth: int | None = None, **kwargs: Any) -> list[str]:
        """A name such as `x[1].jpg` means that file if there is one, and only otherwise a pattern."""
        found: set[str] = set()
        for one in self._own_path([path] if isinstance(path, str | os.PathLike) else list(path)):
            if not has_magic(one) or kwargs.get("assume_literal") or self.exists(one):
                found.update(self.find(one, maxdepth, withdirs=True) if recursive else [one])
                continue
            matches = self.glob(one, maxdepth)
            found.update(matches)
            if recursive and maxdepth != 1:
                for folder in filter(self.isdir, matches):
                    found.update(self.find(folder, maxdepth and maxdepth - 1, withdirs=True))
        if not found:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), printable(path))
        return sorted(found)

    # Reading

    def _open(self, path: str, mode: str = "rb", **kwargs: Any) -> _File:
        if mode != "rb":
            self._refuse(path)
        raw = stream.open_raw(self._locate(path))
        file = _File(raw)
        file.fs, file.path = self, path
        file.size = raw.size if isinstance(raw, stream.Stream) else os.fstat(raw.fileno()).st_size
        return file

    def cat_file(self, path: Any, start: int | None = None, end: int | None = None, **kwargs: Any) -> bytes:
        target = self._locate(self._own_path(path))
        return stream.read_all(target) if start is None and end is None else _ranges(target, [(start, end)])[0]

    def cat(self, path: Any, recursive: bool = False, on_error: str = "raise", **kwargs: Any) -> Any:
        several = isinstance(path, list | tuple)
        paths: list[str] = []
        named = self._own_path(list(path) if several else [path])
        for one in named:
            # Brackets alone are far more often part of a name: a missing x[1].jpg must not read x1.jpg.
            pattern = "*" in one or ("?" in one and not one.startswith("http"))
            paths += self.expand_path(one, recursive) if pattern or recursive else [one]
        if not several and paths == [self._own_path(path)]:
            return self.cat_file(paths[0], **kwargs)
        found = set(paths) if recursive else set(paths) - set(named)
        results = self._each(list(dict.fromkeys(paths)), lambda one: self.cat_file(one, **kwargs), on_error, found)
        return {one: result for one, result in results if on_error == "return" or not isinstance(result, Exception)}

    def cat_ranges(
        self,
        paths: list[Any],
        starts: Any,
        ends: Any,
        max_gap: int | None = None,
        on_error: str = "return",
        **kwargs: Any,
    ) -> list[Any]:
        starts, ends = (limits if isinstance(limits, list) else [limits] * len(paths) for limits in (starts, ends))
        paths = self._own_path(list(paths))
        spans: dict[str, list[tuple[Any, Any]]] = {}
        for path, start, end in zip(paths, starts, ends, strict=True):
            spans.setdefault(path, []).append((start, end))
        read = dict(self._each(list(spans), lambda path: _ranges(self._locate(path), spans[path])[::-1], on_error))
        return [read[path] if isinstance(read[path], Exception) else read[path].pop() for path in paths]

    def get(
        self, rpath: Any, lpath: Any, recursive: bool = False, callback: Any = DEFAULT_CALLBACK, **kwargs: Any
    ) -> None:
        if isinstance(rpath, str) and has_magic(rpath) and self.isfile(rpath):  # a name, and not a pattern
            into = str(lpath).endswith(("/", os.sep)) or os.path.isdir(lpath)
            return self.get_file(rpath, os.path.join(lpath, os.path.basename(rpath)) if into else lpath, callback)
        # fsspec's rules decide what goes where. The copies are made afterwards, so that they can overlap.
        copies: list[tuple[str, Any]] = []
        planner: Any = object.__new__(type(self))
        vars(planner).update(vars(self), _kinds={}, get_file=lambda source, to, **_: copies.append((source, to)))
        super(SteadyFileSystem, planner).get(rpath, lpath, recursive, **kwargs)
        for folder in [to for source, to in copies if planner._kinds.get(source) == "directory"]:
            os.makedirs(folder, exist_ok=True)
        copies = [(source, to) for source, to in copies if planner._kinds.get(source) != "directory"]
        callback.set_size(len(copies))
        destinations = iter(callback.wrap([to for _, to in copies]))
        sources = self._own_path([source for source, _ in copies])
        for _ in self._each(sources, lambda source: self.get_file(source, next(destinations)), "raise"):
            pass
        next(destinations, None)

    def get_file(self, rpath: Any, lpath: Any = None, callback: Any = DEFAULT_CALLBACK, **kwargs: Any) -> None:
        to = kwargs.get("outfile") or lpath
        try:
            source = self.open(rpath)
        except (IsADirectoryError, FileNotFoundError, PermissionError):
            if not self.isdir(rpath):
                raise
            os.makedirs(to, exist_ok=True)
            return
        with source:
            callback.set_size(source.size)
            if hasattr(to, "write"):
                shutil.copyfileobj(source, to, WRITE_SIZE)
            else:
                _save(source, os.fspath(to))
            callback.relative_update(source.size)

    def _each(
        self, paths: list[str], read: Callable[[str], Any], on_error: str, maybe_folders: Container[str] = ()
    ) -> Iterator[tuple[str, Any]]:
        """Read files in turn, while the coming ones are fetched."""
        ahead, step = process.current().reader.ahead, 256
        targets: list[Target] = []
        try:
            for at, path in enumerate(paths):
                if at % step == 0:
                    targets = targets[-step:] + [self._locate(one) for one in paths[at and at + step : at + 2 * step]]
                    ahead.hint(targets[at and step :])
                try:
                    yield path, read(path)
                except OSError as error:
                    if path in maybe_folders and not isinstance(error, SourceUnavailableError) and self.isdir(path):
                        continue
                    if on_error == "raise" or isinstance(error, SourceUnavailableError):
                        raise
                    yield path, error
        finally:
            ahead.drop(target.name for target in targets)

    def _refuse(self, path: Any = "", *args: Any, **kwargs: Any) -> NoReturn:
        words = "steadyfs only reads; write through the source's own file system"
        raise PermissionError(errno.EROFS, words, printable(path))

    mkdir = makedirs = rmdir = rm = rm_file = _rm = touch = _refuse
    put = put_file = pipe = pipe_file = cp_file = copy = mv = _refuse


def _handle(error: OSError, on_error: Any) -> None:
    """For a folder that cannot be listed. By default only a missing one is passed over; an outage never is."""
    if on_error == "raise" or isinstance(error, SourceUnavailableError):
        raise error
    if callable(on_error):
        on_error(error)
    elif on_error != "omit" and not faults.is_missing(error):
        raise error


def _described(path: str, info: Info) -> Info:
    return {**{key: value for key, value in info.items() if key != "stat"}, "name": path}


def _item_info(path: str, item: Item) -> Info:
    return _described(path, {"size": None, **(item.info or {}), "type": item.kind, "islink": bool(item.link)})


def _ranges(target: Target, spans: list[tuple[int | None, int | None]]) -> list[bytes]:
    content = stream.fetch(target)
    if isinstance(content, bytes):
        return [content[start:end] for start, end in spans]
    with contextlib.closing(content):
        size = content.size if isinstance(content, Blocks) else os.fstat(content.fileno()).st_size
        exact = [slice(start, end).indices(size)[:2] for start, end in spans]
        if not isinstance(content, Blocks):
            file = io.BufferedReader(content)
            return [file.read(max(end - file.seek(start), 0)) for start, end in exact]
        ordered, read = sorted(set(exact)), {}
        for at, (start, end) in enumerate(ordered, 1):
            then = [
                number for span in ordered[at : at + 4 * MOST_AHEAD] for number in content.covering(*span)[:MOST_AHEAD]
            ]
            read[start, end] = stream.read_range(content, start, end, list(dict.fromkeys(then)))
        return [read[span] for span in exact]


def _save(source: io.BufferedReader, path: str) -> None:
    """Under another name first, so that a failure leaves neither half a file nor a spoiled one."""
    folder = os.path.dirname(path)
    os.makedirs(folder or ".", exist_ok=True)
    draft = os.path.join(folder, f".steadyfs-{os.urandom(6).hex()}")
    try:
        with open(draft, "xb") as file:
            shutil.copyfileobj(source, file, WRITE_SIZE)
        os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise
