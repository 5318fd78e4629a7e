"""Reading files, whole or in ranges, one or many."""

import contextlib
import io
from collections import deque
from collections.abc import Callable, Container, Iterator
from typing import Any

from .._base.errors import SourceUnavailableError
from .._read.files import Use
from .._read.routing import Target
from .._runtime import current_runtime
from .._source.backend import Span
from .._stream import as_raw_file, buffer_size
from .listing import ListingMethods

_HINTS_AT_ONCE = 256


class _File(io.BufferedReader):
    fs: ReadingMethods
    path: str
    size: int

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """As fsspec's own files do, so that dask and spawned workers can be handed one. It is opened anew."""
        return reopen, (self.fs, self.path, self.tell())


def reopen(fs: ReadingMethods, path: str, position: int) -> Any:
    """Pickles hold this function's name."""
    file = fs.open(path)
    file.seek(position)
    return file


class ReadingMethods(ListingMethods):
    def cat_file(self, path: Any, start: int | None = None, end: int | None = None, **kwargs: Any) -> bytes:
        target = self._locate(self._normalize(path))
        if start is None and end is None:
            return current_runtime().files.read_all(target)
        return _read_slices(target, [slice(start, end)])[0]

    def cat(self, path: Any, recursive: bool = False, on_error: str = "raise", **kwargs: Any) -> Any:
        several = isinstance(path, list | tuple)
        named = self._normalize(list(path) if several else [path])
        paths: list[str] = []
        for name in named:
            paths += self.expand_path(name, recursive) if recursive or _is_pattern(name) else [name]
        if not several and paths == named:
            return self.cat_file(paths[0], **kwargs)
        maybe_folders = set(paths) if recursive else set(paths) - set(named)
        distinct = list(dict.fromkeys(paths))
        results = self._read_each(distinct, lambda one: self.cat_file(one, **kwargs), on_error, maybe_folders)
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
        paths = self._normalize(list(paths))
        starts = starts if isinstance(starts, list) else [starts] * len(paths)
        ends = ends if isinstance(ends, list) else [ends] * len(paths)
        slices: dict[str, list[slice]] = {}
        for path, start, end in zip(paths, starts, ends, strict=True):
            slices.setdefault(path, []).append(slice(start, end))

        def read(path: str) -> Iterator[bytes]:
            return iter(_read_slices(self._locate(path), slices[path]))

        parts = dict(self._read_each(list(slices), read, on_error))
        return [parts[path] if isinstance(parts[path], Exception) else next(parts[path]) for path in paths]

    def _open_for_reading(self, path: str) -> _File:
        content = current_runtime().files.open(self._locate(path), Use.STREAM)
        file = _File(as_raw_file(content), buffer_size(content))
        file.fs = self
        file.path = path
        file.size = content.size
        return file

    def _read_each(
        self, paths: list[str], read: Callable[[str], Any], on_error: str, maybe_folders: Container[str] = ()
    ) -> Iterator[tuple[str, Any]]:
        """Each path with what `read` gives, or with its error. Folders among `maybe_folders` are left out."""
        with self._reading_ahead(paths) as in_turn:
            for path in in_turn:
                try:
                    yield path, read(path)
                except SourceUnavailableError:
                    raise
                except OSError as error:
                    if path in maybe_folders and self.isdir(path):
                        continue
                    if on_error == "raise":
                        raise
                    yield path, error

    @contextlib.contextmanager
    def _reading_ahead(self, paths: list[str]) -> Iterator[Iterator[str]]:
        """The paths in turn, while the coming files are fetched."""
        ahead = current_runtime().files.read_ahead
        hinted: deque[list[Target]] = deque(maxlen=2)  # the batch that is being read, and the next

        def hint(start: int) -> None:
            targets = [self._locate(path) for path in paths[start : start + _HINTS_AT_ONCE]]
            hinted.append(targets)
            ahead.hint(targets)

        def in_turn() -> Iterator[str]:
            hint(0)
            for start in range(0, len(paths), _HINTS_AT_ONCE):
                end = start + _HINTS_AT_ONCE
                hint(end)
                yield from paths[start:end]

        try:
            yield in_turn()
        finally:
            ahead.drop(target.cache_name for targets in hinted for target in targets)


def _is_pattern(name: str) -> bool:
    """Brackets alone are far more often part of a name: a missing x[1].jpg must not read x1.jpg."""
    return "*" in name or ("?" in name and not name.startswith("http"))


def _read_slices(target: Target, slices: list[slice]) -> list[bytes]:
    with contextlib.closing(current_runtime().files.open(target, Use.PARTS)) as content:
        size = content.size
        bounds = (part.indices(size) for part in slices)
        return content.read_spans([Span(start, end) for start, end, _ in bounds])
