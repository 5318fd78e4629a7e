"""The files that this process has mapped for writing. Such a write moves no time and raises no event until a flush."""

import contextlib
import ctypes
import os
import re
import sys
from typing import NamedTuple

from .._base import system
from .._base.descriptor import Descriptor
from .._base.mounts import MountTable
from .._base.system import real_open

_SHARED = re.compile(rb" r(.).s \w+ (\w+):(\w+) (\d+) +(.*)")
#: Our own shared state, and a table of the C library's.
_PERMANENT = re.compile(rb"/steadyfs-run1-|/gconv-modules\.cache$")
_MOST_VERIFIED = 4
_Line = ctypes.c_char * 128
_START = ctypes.c_long(0)


class _Mapping(NamedTuple):
    writable: bool
    addresses: str
    inode: int
    path: str


class _Survey(NamedTuple):
    pages: int
    mappings: list[_Mapping]  # shared ones of files, the writable first


class Mappings:
    """The kernel's list is long once torch is loaded, so it is read only when it may have changed."""

    def __init__(self, table: MountTable) -> None:
        self._table = table
        self._statm: Descriptor | None = None
        self._survey = _Survey(0, [])

    def is_writable(self, path: str, inode: int) -> bool:
        """`inode` is 0 if it is not known."""
        if sys.platform != "linux":
            return False
        try:
            survey, pages = self._survey, self._pages()
            if pages != survey.pages or _may_be_swapped(survey, path, inode):
                disks = {device for device, mount in self._table.by_device().items() if not mount.in_memory}
                survey = self._survey = _take_survey(pages, disks)
        except OSError, ValueError:  # there is no /proc or no descriptor to be had, or the program has closed ours
            self._statm = None
            return False
        if not survey.mappings:
            return False
        return any(one.writable and (one.inode == inode or one.path == path) for one in survey.mappings)

    def _pages(self) -> int:
        """Those that are mapped, other than as the process's own data."""
        if sys.platform != "linux":
            return 0
        statm = self._statm = self._statm or Descriptor("/proc/self/statm", os.O_RDONLY)
        text = _Line()
        if system.libc_with_gil.pread(statm.number, text, len(text) - 1, _START) < 0:
            raise OSError(ctypes.get_errno(), "")
        size, _, _, _, _, data, _ = text.value.split()
        return int(size) - int(data)


def _may_be_swapped(survey: _Survey, path: str, inode: int) -> bool:
    """A mapping that has taken the place of one of its size leaves the number of pages as it was."""
    if not survey.mappings:
        return False
    if any(not one.writable and (one.inode == inode or one.path == path) for one in survey.mappings):
        return True
    with contextlib.suppress(OSError):
        verified = survey.mappings[:_MOST_VERIFIED]
        return any(os.readlink(f"/proc/self/map_files/{one.addresses}") != one.path for one in verified)
    return True


def _take_survey(pages: int, devices: set[int]) -> _Survey:
    with real_open("/proc/self/maps", "rb", buffering=0) as file:
        text = file.read()
    mappings: list[_Mapping] = []
    for found in _SHARED.finditer(text):
        write, major, minor, inode, path = found.groups()
        is_wanted = not _PERMANENT.search(path)
        if sys.platform == "linux" and is_wanted and os.makedev(int(major, 16), int(minor, 16)) in devices:
            addresses = text[text.rfind(b"\n", 0, found.start()) + 1 : found.start()]
            mappings.append(_Mapping(write == b"w", addresses.decode(), int(inode), os.fsdecode(path)))
    return _Survey(pages, sorted(mappings, reverse=True))
