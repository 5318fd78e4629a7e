"""Paths of real local files, for libraries that open files themselves."""

import contextlib
import enum
import errno
import itertools
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple
from urllib.parse import unquote

from ._base.text import printable
from ._base.threads import AtExit
from ._cache.entry import Copy
from ._cache.temp_files import Need, NewFile, NoRoomError, TempFiles
from ._read.content import Content
from ._read.files import RESTARTS
from ._read.metadata import Metadata
from ._read.real_files import Progress, can_make_memory_file, memory_file
from ._read.routing import AnyPath, Target
from ._read.walk import Walker
from ._runtime import Runtime, current_runtime
from ._source import faults
from ._source.backend import WHOLE_LIMIT

_BATCH = 64  # files of a folder that are open at once


class Lease(enum.Enum):
    """What a native reader needs of a path."""

    BYTES = enum.auto()  # a file under any name
    FILE = enum.auto()
    FILE_OR_FOLDER = enum.auto()


class _Member(NamedTuple):
    """The file or the folder that is asked for, or anything in that folder."""

    name: str  # relative, from the name of what is asked for on
    target: Target | None = None  # None for a folder
    size: int = 0


class _Listed:
    """What a path stands for."""

    def __init__(self, runtime: Runtime, target: Target, may_be_folder: bool) -> None:
        self.runtime = runtime
        self.target = target
        self.name = _file_name(target)
        self.file: Content | None = None
        try:
            self.file = runtime.files.open(target)
            self.members = [_Member(self.name, target, self.file.size)]
        except OSError as error:
            if not (may_be_folder and self._is_folder(error)):
                raise
            self.members = [_Member(self.name), *sorted(self._below(), key=lambda member: member.name.split(os.sep))]
        self.size = sum(member.size for member in self.members)

    def contents(self) -> Iterator[list[tuple[_Member, Content | None]]]:
        """Some at a time, while the next are fetched."""
        if self.file:
            yield [(self.members[0], self.file)]
            return
        files = self.runtime.files
        for batch, following in itertools.pairwise([*_in_batches(self.members), []]):
            files.read_ahead.hint(member.target for member in (*batch, *following) if member.target)
            with contextlib.ExitStack() as opened:
                yield [(member, self._open(member, opened)) for member in batch]

    def is_secret(self) -> bool:
        return any(self.runtime.files.is_secret(member.target) for member in self.members if member.target)

    def temp_files(self) -> TempFiles:
        return self.runtime.temp_files_in_memory() if self.is_secret() else self.runtime.temp_files

    def close(self) -> None:
        if self.file:
            self.file.close()

    def _open(self, member: _Member, opened: contextlib.ExitStack) -> Content | None:
        if member.target is None:
            return None
        return opened.enter_context(contextlib.closing(self.runtime.files.open(member.target)))

    def _is_folder(self, error: OSError) -> bool:
        """A bucket has no object for a folder, and Windows denies opening one."""
        if isinstance(error, IsADirectoryError):
            return True
        may_be = isinstance(error, PermissionError) or (faults.is_missing(error) and not self.target.route.mount)
        with contextlib.suppress(OSError):
            return may_be and Metadata(self.runtime.reader).info(self.target.path)["type"] == "directory"
        return False

    def _below(self) -> Iterator[_Member]:
        def fail(path: str, error: OSError) -> None:
            raise error

        metadata = Metadata(self.runtime.reader)
        top = self.target.path.rstrip("/") or "/"
        for path, child in Walker(metadata, fail, with_info=True).by_level(top):
            parts = path.removeprefix(top).removeprefix("/").split("/")
            if any(part in ("", ".", "..") or os.sep in part for part in parts):
                raise OSError(errno.EINVAL, "No local file can have this name", metadata.locate(path).display)
            name = os.path.join(self.name, *parts)
            if child.kind == "directory":
                yield _Member(name)
            elif child.kind == "file":
                yield _Member(name, metadata.locate(path), (child.info or {}).get("size") or 0)


def cached_path(path: AnyPath) -> str:
    """The path of the cache's read-only copy of a file or a folder, with the same name.

    It stays while this process runs. For a file on a local disk it is the file itself.
    """
    runtime = current_runtime()
    target = runtime.router.locate(path)
    if _is_local(target):
        return target.display
    try:
        return _of_one_version(runtime, target, _shared_or_lent)
    except NoRoomError as error:
        if target.route.mount is None:
            raise OSError(error.errno, error.strerror, target.display) from None
        runtime.real_files.warn_of_no_room(target, error)
        return target.display


@contextlib.contextmanager
def local_path(path: AnyPath) -> Iterator[str]:
    """The path of a private local copy of a file or a folder, with the same name. It is removed when the block ends.

    For a file on a local disk it is the file itself.
    """
    runtime = current_runtime()
    target = runtime.router.locate(path)
    if _is_local(target):
        yield target.display
        return
    with contextlib.ExitStack() as stack:
        try:
            local = _of_one_version(runtime, target, lambda listed: _private_copy(listed, stack, {}, is_vital=True))
        except NoRoomError as error:
            raise OSError(error.errno, error.strerror, target.display) from None
        yield local


@contextlib.contextmanager
def leased_path(target: Target, lease: Lease) -> Iterator[str]:
    """A copy to read, for one call of a native reader. What that has opened stays readable afterwards."""
    with contextlib.ExitStack() as stack:
        yield _of_one_version(current_runtime(), target, partial(_leased, stack, lease), lease is Lease.FILE_OR_FOLDER)


def _leased(stack: contextlib.ExitStack, lease: Lease, listed: _Listed) -> str:
    runtime, file = listed.runtime, listed.file
    if file is None:
        return _shared_or_lent(listed)
    if file.in_memory is not None and lease is Lease.BYTES and can_make_memory_file():
        return f"/proc/self/fd/{stack.enter_context(memory_file(file.in_memory)).fileno()}"
    shared = runtime.real_files.open_shared(file) if file.in_memory is None and os.name == "posix" else None
    if shared:
        stack.enter_context(shared)
        return os.path.join(stack.enter_context(links_to({listed.name: str(shared.name)})), listed.name)
    if file.size > WHOLE_LIMIT or os.name != "posix":
        return _shared_or_lent(listed)
    return _private_copy(listed, stack, {})


def links_to(copies: dict[str, str]) -> contextlib.AbstractContextManager[str]:
    """A temporary folder with a symlink to each copy, under these relative names."""

    def link(copy: str, path: str) -> bool:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.symlink(copy, path)
        return True

    files = [NewFile(name, tuple, shortcut=partial(link, copy)) for name, copy in copies.items()]
    return current_runtime().temp_files.folder(lambda: files, Need())


def _is_local(target: Target) -> bool:
    if target.route.source:
        return False
    try:
        os.stat(target.display)
    except OSError:
        if current_runtime().router.locate_anew(target).route.source is None:  # a mount may have appeared here since
            raise
        return False
    return True


def _of_one_version[T](
    runtime: Runtime, target: Target, action: Callable[[_Listed], T], may_be_folder: bool = True
) -> T:
    """A large file that changes meanwhile is started over, a few times."""
    for _ in range(RESTARTS):
        with (
            contextlib.suppress(faults.FileChangedError),
            contextlib.closing(_Listed(runtime, target, may_be_folder)) as listed,
        ):
            return action(listed)
    with contextlib.closing(_Listed(runtime, target, may_be_folder)) as listed:
        return action(listed)


def _shared_or_lent(listed: _Listed) -> str:
    """Where the cache cannot hold all of it, the rest is copied for this process, once."""
    runtime = listed.runtime
    is_secret = listed.is_secret()
    progress = runtime.real_files.progress(listed.target, listed.size)
    layout: dict[str, Copy | None] = {}
    identities = []
    for batch in listed.contents():
        for _, content in batch:
            if content and not is_secret:
                runtime.real_files.begin_sharing(content)
        for member, content in batch:
            copy = runtime.real_files.share(content, progress) if content and not is_secret else None
            if copy or content is None:
                layout[member.name] = copy
            identities.append((member.name, copy.id if copy else content and (content.identity or object())))
            progress.count(member.size)
    if len(layout) == len(listed.members) and (top := runtime.cache.sharing.tree(layout)):
        return os.path.join(top, listed.name)
    if len(layout) < len(listed.members) > 1 and not is_secret:
        message = f"{printable(listed.target.display)} does not fit in the cache, so each cached_path reads it again."
        runtime.job.warn("folder", f"{message} Keep the path, or raise max_size.")
    return _loans.get(tuple(identities), partial(_private_copy, listed, shared=layout))


def _private_copy(
    listed: _Listed, stack: contextlib.ExitStack, shared: dict[str, Copy | None], is_vital: bool = False
) -> str:
    """Those of its files that have a copy in `shared` are links to that."""
    runtime = listed.runtime

    def files() -> Iterator[NewFile]:
        progress = runtime.real_files.progress(listed.target, listed.size)
        for member, content in itertools.chain.from_iterable(listed.contents()):
            yield _new_file(runtime, member, content, shared.get(member.name), progress)
            progress.count(member.size)

    size = sum(member.size for member in listed.members if member.name not in shared)
    need = Need(size, is_vital or listed.target.route.mount is None)
    return os.path.join(stack.enter_context(listed.temp_files().folder(files, need)), listed.name)


def _new_file(
    runtime: Runtime, member: _Member, content: Content | None, copy: Copy | None, progress: Progress
) -> NewFile:
    if content is None:
        return NewFile(member.name)
    file = runtime.real_files.new_file(member.name, content, progress)
    return file._replace(shortcut=partial(runtime.cache.sharing.link, copy)) if copy else file


class _Loans:
    """The private copies that `cached_path` has given out. They are removed at exit."""

    def __init__(self) -> None:
        self._paths: dict[object, str] = {}
        self._removals = contextlib.ExitStack()
        self._at_exit = AtExit(self._removals.close, priority=-60)

    def get(self, identity: object, make: Callable[[contextlib.ExitStack], str]) -> str:
        path = self._paths.get(identity)
        if path is None or not os.path.exists(path):
            self._at_exit.arm()
            path = self._paths[identity] = make(self._removals)
            _make_files_read_only(path)
        return path


_loans = _Loans()


def _make_files_read_only(path: str) -> None:
    below = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    for file in below if os.path.isdir(path) else [path]:
        if os.stat(file).st_nlink == 1:  # a shared copy is so already, and must keep its seal
            os.chmod(file, 0o400)


def _in_batches(members: list[_Member]) -> Iterator[list[_Member]]:
    batch: list[_Member] = []
    size = 0
    for member in members:
        if len(batch) == _BATCH or size > _BATCH << 20:
            yield batch
            batch, size = [], 0
        batch.append(member)
        size += member.size
    yield batch


def _file_name(target: Target) -> str:
    if target.route.mount:
        name = os.path.basename(os.path.abspath(target.display))
    else:
        name = target.display.partition("::")[0].rstrip("/")
        name = os.path.basename(unquote(name) if name.startswith("http") else name)
    return name if name.strip(".") else "file"
