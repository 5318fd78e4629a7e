"""An open file on a mount as it is at each moment, with retries and deadlines but past the cache."""

import io
import os
from collections.abc import Callable
from functools import partial

from .._source.attempt import Attempt
from .._source.backend import Span, Version
from .._source.faults import changed_since_opening
from .._source.handle import Handle
from .._source.mount.open_files import OpenFiles
from .._source.source import Source
from .content import Content
from .items import Item, Result
from .reader import Reader
from .routing import Target

_STEP = 1 << 20


class OpenFileItem[T](Item[T]):
    """A question about an open file, or a read of it. It fails with FileChangedError if the file is gone."""

    def __init__(self, content: Content, action: Callable[[OpenFiles, Attempt, Handle], T]) -> None:
        self.target = content.target
        self.handle = content.own_handle()
        self._action = action

    def fetch(self, source: Source, attempt: Attempt) -> Result[T]:
        try:
            return Result(source.on_open_file(attempt, self._action))
        except FileNotFoundError, NotADirectoryError:
            raise changed_since_opening(self.target.display) from None


def ask[T](reader: Reader, content: Content, action: Callable[[OpenFiles, Attempt, Handle], T]) -> T:
    content.use(reader)
    item = OpenFileItem(content, action)
    return reader.wait(item, reader.task(item)).value


def own_descriptor(reader: Reader, content: Content) -> io.FileIO:
    """Of the file on the mount. What is done with it is not protected."""
    return io.FileIO(os.dup(ask(reader, content, OpenFiles.lend)))


class Live(Content):
    def __init__(self, reader: Reader, target: Target, version: Version, handle: Handle) -> None:
        """The handle must have been lent."""
        self.target = target
        self.version = version
        self.handle = handle
        self._reader = reader

    @property
    def size(self) -> int:  # type: ignore[override]
        return ask(self._reader, self, OpenFiles.stat).st_size

    def use(self, reader: Reader) -> None:
        if reader is not self._reader:
            self._reader = reader
            self.target = reader.router.relocate(self.target)

    def read_at(self, span: Span) -> bytes:
        parts = []
        for start in range(span.start, span.end, _STEP):
            step = Span(start, min(start + _STEP, span.end))
            parts.append(ask(self._reader, self, partial(_read, step)))
            self._reader.count(self.target, len(parts[-1]), is_hit=False)
            if len(parts[-1]) < step.end - step.start:
                break
        return b"".join(parts)


def _read(span: Span, files: OpenFiles, attempt: Attempt, handle: Handle) -> bytes:
    return files.read_as_it_is(attempt, handle, span)
