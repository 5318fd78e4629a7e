"""Telling, in a microsecond or two, whether a path is below one of the roots."""

import os
import sys
import threading
from time import monotonic
from typing import Any, NamedTuple

from cachetools import FIFOCache

from .._base.mounts import MountTable, link_target
from .._base.text import is_url
from .._read.routing import REMEMBER, Target, absolute
from .._runtime import current_runtime, is_own_call, mount_table
from .descriptors import locked_paths


class _Folder(NamedTuple):
    inside: bool
    local: bool  # so a name in it can be tried as a symlink without touching a mount
    roots: frozenset[str]  # names in it
    expires: float


class Roots:
    """It does not ask the router about other paths, as routing sets up a source, and may trigger an automount."""

    _is_finalizing = staticmethod(sys.is_finalizing)

    def __init__(self, roots: list[str]) -> None:
        table = current_runtime().table
        self._roots = {os.path.normcase(folder) for root in roots for folder in (root, table.resolve(root).path)}
        self._prefixes = tuple(os.path.join(folder, "") for folder in self._roots)
        self._folders: FIFOCache[str, _Folder] = FIFOCache(1 << 15)
        self._lock = threading.Lock()

    def clear(self) -> None:
        self._roots, self._prefixes, self._folders = set(), (), FIFOCache(1)

    def target(self, path: Any, follow: bool = True) -> Target | None:
        """None for a path that is to be left alone."""
        if self._is_finalizing():  # no thread of ours runs any more, and our modules may be gone
            return None
        try:
            full = path if type(path) is str else os.fsdecode(path)
            if not full.startswith("/") or os.sep != "/":
                if not full or is_url(full):
                    return None
                full = absolute(full)
            parent, _, name = full.rpartition(os.sep)
            try:
                inside, local, roots, expires = self._folders[parent]
            except KeyError:
                expires = 0
            if expires < monotonic():
                if is_own_call():
                    return None
                inside, local, roots, _ = self._look_at(parent, mount_table())
            linked = local and link_target(full) is not None
            if not (inside or linked or (roots and os.path.normcase(name) in roots)) or (linked and not follow):
                return None
            if is_own_call() or (linked and not self._hold(full, mount_table().resolve(full).path)):
                return None
            target = current_runtime().router.locate(path)
        except TypeError, ValueError, FileNotFoundError:  # a descriptor, or a mistake for the original to report
            return None
        return target if target.route.source and target.path not in locked_paths else None

    def _hold(self, spelled: str, resolved: str) -> bool:
        paths = (os.path.normcase(os.path.normpath(path)) + os.sep for path in (spelled, resolved))
        return any(path.startswith(self._prefixes) for path in paths)

    def _look_at(self, parent: str, table: MountTable) -> _Folder:
        resolved, mount, _ = table.resolve(parent + os.sep)
        here = os.path.normcase(resolved)
        roots = frozenset(name for folder, name in map(os.path.split, self._roots) if folder == here)
        folder = _Folder(self._hold(parent + os.sep, resolved), not mount.remote, roots, monotonic() + REMEMBER)
        if self._lock.acquire(blocking=False):  # never waited for: a fork may have left it held
            try:
                self._folders[parent] = folder
            finally:
                self._lock.release()
        return folder
