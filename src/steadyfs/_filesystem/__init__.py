"""The fsspec file system. Each module adds one job to the class of the one before: paths, listing, reading, copying."""

import errno
from typing import Any, NoReturn

from .._base.text import printable
from .copying import CopyingMethods
from .reading import reopen

_reopened = reopen  # the name in the pickles of files from 0.3.0 and earlier


def filesystem() -> SteadyFileSystem:
    """A read-only fsspec file system on the read path. It takes paths and URLs."""
    return SteadyFileSystem()


class SteadyFileSystem(CopyingMethods):
    """`steady://`. In a chain such as `steady::s3://bucket/key`, paths are those of the inner file system.

    Unlike fsspec's defaults, no method turns a failure of the source into False or a shorter list.
    """

    protocol = "steady"

    def _open(self, path: str, mode: str = "rb", **kwargs: Any) -> Any:
        if mode != "rb":
            self._refuse(path)
        return self._open_for_reading(path)

    def _refuse(self, path: Any = "", *args: Any, **kwargs: Any) -> NoReturn:
        words = "steadyfs only reads; write through the source's own file system"
        raise PermissionError(errno.EROFS, words, printable(path))

    mkdir = makedirs = rmdir = rm = rm_file = _rm = touch = _refuse
    put = put_file = pipe = pipe_file = cp_file = copy = mv = _refuse
