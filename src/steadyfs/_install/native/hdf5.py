"""HDF5 opens external links and the sources of virtual data sets later, from the folder in the name that it was given.

If it does not find such a source, it gives zeros. So the name is `/proc/self/fd/N/` and then the file's own path. While
the file is opened, N is a folder in which that path leads to the copy. At all other times it is the root.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from ..._base.descriptor import Descriptor
from ..._paths import Lease, leased_path, links_to
from ..._read.routing import Target, absolute
from .calls import Call

_switch: Descriptor | None = None


def open_file(call: Call) -> Any:
    arguments = call.arguments
    if arguments.get("mode", "r") != "r" or _is_being_written(call.target):
        return call.plainly()
    if arguments.get("swmr"):
        return call.unprotected("it follows a writer. If there is none, leave out swmr=True")
    if arguments.get("driver") not in (None, "sec2", "stdio", "core") or sys.platform != "linux":
        return call.unprotected("only a single file can be copied, and only on Linux. Give it a cached_path")
    if os.path.normpath(f"./{absolute(call.target.display)}").startswith(".."):
        return call.unprotected("its path leads above the root folder")
    return call.on_lease(_name_for_copy)


def file_name(original: property) -> property:
    """In place of `File.filename`."""

    def without_the_switch(file: Any) -> str:
        name: str = original.__get__(file)
        return name.removeprefix(_prefix(_switch)) if _switch and name.startswith(f"{_prefix(_switch)}/") else name

    return property(without_the_switch, doc=original.__doc__)


def _is_being_written(target: Target) -> bool:
    """By this process, whose readers HDF5 lets see what it has not flushed."""
    h5f = sys.modules["h5py"].h5f
    name = os.fsencode(os.path.basename(target.path))
    files = h5f.get_obj_ids(types=h5f.OBJ_FILE)
    return any(file.get_intent() != h5f.ACC_RDONLY and os.path.basename(file.name) == name for file in files)


@contextlib.contextmanager
def _name_for_copy(target: Target) -> Iterator[str]:
    global _switch
    path = absolute(target.display)
    with leased_path(target, Lease.FILE) as copy, links_to({path.lstrip("/"): copy}) as folder:
        root, mirror = Descriptor("/", os.O_RDONLY), Descriptor(folder, os.O_RDONLY)
        with sys.modules["h5py._objects"].phil:  # h5py's one lock, so that no other thread follows a link meanwhile
            if _switch is None or not _switch.is_open():
                _switch = Descriptor("/", os.O_RDONLY)
            try:
                os.dup2(mirror.fd, _switch.fd, inheritable=False)
                yield _prefix(_switch) + path
            finally:
                os.dup2(root.fd, _switch.number, inheritable=False)


def _prefix(switch: Descriptor) -> str:
    return f"/proc/self/fd/{switch.number}"
