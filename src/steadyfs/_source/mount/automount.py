"""The backend for one key of an automounter's indirect map, until that is mounted.

The automounter says "not found" both for a typo and for a mount that failed, and repeats it for a minute.
"""

import contextlib
import dataclasses
import errno
import os

from ..._base.mounts import Mount, MountTable
from ..._base.system import real_open
from .. import faults
from ..attempt import Attempt
from ..backend import ServerClock
from .backend import MountBackend

_TRIED_TO_MOUNT = 2.0  # seconds; a key that the map lacks is refused at once
_KEY = "key"  # in the options of a mount that stands for one


def key_of(mount: Mount, path: str) -> Mount:
    """For a path below an indirect map, the mount that it waits for. Each has a health of its own."""
    name = path[len(mount.point) :].strip("/").partition("/")[0]
    if mount.kind != "autofs" or "indirect" not in mount.options.split(",") or name in ("", ".", ".."):
        return mount
    return dataclasses.replace(mount, point=os.path.join(mount.point, name), options=_KEY)


def is_key(mount: Mount) -> bool:
    return mount.kind == "autofs" and mount.options == _KEY


class Automount(MountBackend):
    def __init__(self, mount: Mount, table: MountTable, clock: ServerClock) -> None:
        super().__init__(mount, table, clock)
        self._has_tried = False

    def translate(self, error: Exception, attempt: Attempt) -> Exception:
        if getattr(error, "errno", 0) != errno.ENOENT:
            return error
        if self._mount.point in self._table.current():
            return _not_mounted() if self._was_mounted_meanwhile(attempt) else error
        self._has_tried |= attempt.silent_for >= _TRIED_TO_MOUNT
        in_map = self._is_in_map()
        if in_map or (in_map is None and self._has_tried):
            return _not_mounted()
        return error

    def _is_in_map(self) -> bool | None:
        """None if the map is not a file that lists all its keys."""
        if self._mount.source.startswith("/"):
            with contextlib.suppress(OSError), real_open(self._mount.source, errors="surrogateescape") as file:
                keys = [words[0] for words in map(str.split, file) if words]
                if os.path.basename(self._mount.point) in keys:
                    return True
                is_open_ended = any(key.startswith(("*", "+", "#!")) for key in keys)  # wildcard, include or program
                return None if is_open_ended else False
        return None


def _not_mounted() -> OSError:
    return faults.failure(errno.ENOTCONN, "The automounter could not mount it")
