"""One call of a native reader with a path below a root, and the ways of serving it."""

import contextlib
import dataclasses
import errno
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ... import _files
from ..._base.errors import SourceUnavailableError
from ..._base.text import printable
from ..._cache.temp_files import NoRoomError
from ..._paths import Lease, leased_path, links_to
from ..._read.files import Use
from ..._read.routing import Target
from ..._runtime import current_runtime
from ..._source import faults
from ..._stream import Stream

_TRIES = 5  # for a library's own error, where the mount's faults may hide it
_ABOUT_THE_FILE = (
    errno.ENOENT,
    errno.EACCES,
    errno.EPERM,
    errno.EISDIR,
    errno.ENOTDIR,
    errno.ELOOP,
    errno.ENAMETOOLONG,
)
_WRITE_MODE = re.compile(r"[wax][bt+-]*|r[bt]?\+[bt]?|rw|write|append")


@dataclasses.dataclass(slots=True)
class Call:
    name: str  # of the function, for messages
    #: As the program gave it: one path, or a list of them.
    given: Any
    #: One for each path.
    targets: list[Target]
    arguments: dict[str, Any]  # those whose names are known
    values: tuple[Any, ...]  # of all arguments
    #: Calls the library's function with something else in place of `given`.
    read: Callable[[Any], Any]

    @property
    def target(self) -> Target:
        return self.targets[0]

    def plainly(self) -> Any:
        return self.read(self.given)

    def unprotected(self, why: str) -> Any:
        self._warn(why)
        return self.plainly()

    def on_copy(self, lease: Lease = Lease.FILE) -> Any:
        return self.on_lease(lambda target: leased_path(target, lease))

    def on_copy_unless_it_writes(self) -> Any:
        """For a function of which nothing is known."""
        if any(isinstance(value, str) and _WRITE_MODE.fullmatch(value) for value in self.values):
            return self.plainly()
        return self.failing_if(_is_changed_by).on_copy(Lease.FILE_OR_FOLDER)

    def failing_if(self, has_failed: Callable[[Callable[[], Any], Any], bool]) -> Call:
        """For a function that does not raise where a copy will not do. `has_failed` makes the call, given the path."""

        def read(path: Any) -> Any:
            if path is self.given:
                return self.read(path)
            results = []
            if has_failed(lambda: results.append(self.read(path)), path):
                raise RuntimeError(f"{self.name} cannot use a copy of {printable(self.target.display)}")
            return results[0]

        return dataclasses.replace(self, read=read)

    def on_copies_of(self, neighbours: Sequence[str]) -> Any:
        """For a file that needs others from its folder beside it."""
        return self.on_lease(lambda target: _with_neighbours(target, neighbours))

    def on_lease(self, lease: Callable[[Target], contextlib.AbstractContextManager[str]]) -> Any:
        def local(stack: contextlib.ExitStack) -> Any:
            paths = [stack.enter_context(lease(target)) for target in self.targets]
            if isinstance(self.given, list | tuple):
                return paths
            return os.fsencode(paths[0]) if isinstance(self.given, bytes) else paths[0]

        return self._on(local)

    def on_open_file(self) -> Any:
        """The library keeps the file, which is fetched as it is read. Only for one that passes a read's errors on."""
        return self._on(lambda stack: _files.open_target(self.target, Use.PARTS, Stream, "rb"))

    def _on(self, substitute: Callable[[contextlib.ExitStack], Any]) -> Any:
        with contextlib.ExitStack() as stack:
            was_there = False
            try:
                local = substitute(stack)
                was_there = True
                return self.read(local)
            except SourceUnavailableError:
                raise
            except NoRoomError as error:
                current_runtime().real_files.warn_of_no_room(self.target, error)
                was_there = False
            except Exception as error:
                if not was_there and getattr(error, "errno", None) not in _ABOUT_THE_FILE:
                    self._warn(f"no copy could be made ({printable(error)})")
                source = self.target.route.source
                if was_there and source and source.health.is_down:
                    raise
        result = self._own_answer()
        if was_there:
            self._warn("it cannot read a copy, perhaps because it writes, or the file names others")
        return result

    def _own_answer(self) -> Any:
        """What the library says about a missing or broken file, with its real name."""
        for _ in range(_TRIES - 1):
            try:
                return self.plainly()
            except OSError as error:
                if not faults.is_transient(error, self.target.route.policy):
                    raise
        return self.plainly()

    def _warn(self, why: str) -> None:
        what = f"{self.name} reads {printable(self.target.display)} straight from its mount"
        current_runtime().job.warn(f"unprotected {self.name}", f"{what}, with no retries or cache: {why}.")


def _is_changed_by(call: Callable[[], Any], paths: Any) -> bool:
    def states() -> list[tuple[int, int]]:
        found = map(os.stat, paths if isinstance(paths, list) else [paths])
        return [(one.st_size, one.st_mtime_ns) for one in found]

    for path in paths if isinstance(paths, list) else [paths]:
        if time.time() - os.stat(path).st_mtime < 1 and os.path.isfile(path):  # or a write might not move its time
            os.utime(path, (0, 0))
    before = states()
    call()
    return states() != before


@contextlib.contextmanager
def _with_neighbours(target: Target, neighbours: Sequence[str]) -> Iterator[str]:
    folder, own_name = os.path.split(target.display)
    locate = current_runtime().router.locate
    with contextlib.ExitStack() as stack:
        copies = {
            name: stack.enter_context(leased_path(locate(os.path.join(folder, name)), Lease.FILE))
            for name in (own_name, *neighbours)
        }
        yield os.path.join(stack.enter_context(links_to(copies)), own_name)
