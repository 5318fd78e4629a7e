"""Packs: append-only files that hold the entries' bytes. Creating a file for each entry would cost far more."""

import contextlib
import os
import re

from .._base.descriptor import Descriptor
from .._base.system import descriptor_limit
from .._base.threads import new_lock
from .disk import Disk
from .entry import NO_PACK

_NAME = re.compile(r"pack-([0-9a-f]{8})")


class Packs:
    def __init__(self, folder: str, disk: Disk) -> None:
        self._folder = folder
        self._disk = disk
        self._readable: dict[int, Descriptor] = {}  # the oldest first
        self._most_open = max(4, min(512, descriptor_limit() // 8))
        self._writable: dict[int, Descriptor] = {}  # the last one only
        self._lock = new_lock(self)
        self._has_opened_more = False

    def for_reading(self, pack: int) -> Descriptor:
        """Opening a file for writing would wait on a disk that is frozen."""
        file = self._readable.get(pack)
        if file is None:
            file = self._disk.open(self._path(pack), os.O_RDONLY)
            with self._lock:
                self._readable[pack] = file
                self._has_opened_more = True
                if len(self._readable) > self._most_open:
                    del self._readable[next(iter(self._readable))]
        return file

    def for_writing(self, pack: int) -> Descriptor:
        file = self._writable.get(pack)
        if file is None:
            file = self._disk.open(self._path(pack), os.O_RDWR)
            self._writable = {pack: file}
        return file

    def close_removed(self) -> None:
        """Let go of the packs that other processes have evicted, so that new ones do not add to them."""
        if self._has_opened_more:
            self._has_opened_more = False
            present = self.numbers()
            with self._lock:
                self._readable = {pack: file for pack, file in self._readable.items() if pack in present}

    def create(self) -> int:
        """Numbers are random, so that an old entry never points into a new pack."""
        while True:
            pack = int.from_bytes(os.urandom(4)) % NO_PACK or 1
            with contextlib.suppress(FileExistsError):
                self._writable = {pack: self._disk.open(self._path(pack), os.O_RDWR | os.O_CREAT | os.O_EXCL)}
                return pack

    def remove(self, pack: int) -> None:
        with self._lock:
            self._readable.pop(pack, None)
            self._writable.pop(pack, None)
        with contextlib.suppress(FileNotFoundError):
            self._disk.truncate(self._path(pack), 0)  # frees the space even while other processes have it open
            with contextlib.suppress(PermissionError):  # Windows, until they have closed it
                self._disk.unlink(self._path(pack))

    def shorten(self, pack: int, size: int) -> None:
        with contextlib.suppress(FileNotFoundError):
            if self._disk.stat(self._path(pack)).st_size > size:
                self._disk.truncate(self._path(pack), size)

    def numbers(self) -> set[int]:
        matches = map(_NAME.fullmatch, self._disk.names_in(self._folder))
        return {int(match[1], 16) for match in matches if match}

    def stats(self) -> dict[int, os.stat_result]:
        found = {}
        for pack in self.numbers():
            with contextlib.suppress(FileNotFoundError):
                found[pack] = self._disk.stat(self._path(pack))
        return found

    def _path(self, pack: int) -> str:
        return os.path.join(self._folder, f"pack-{pack:08x}")
