"""Packs: append-only files that hold the entries' bytes. Creating a file for each entry would cost far more."""

import contextlib
import os
import re

from cachetools import FIFOCache

from .._base.descriptor import Descriptor
from .._base.system import descriptor_limit, scandir, stat
from .._base.threads import new_lock

_NAME = re.compile(r"pack-([0-9a-f]{8})")


class Packs:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._open: FIFOCache[int, Descriptor] = FIFOCache(max(4, min(512, descriptor_limit() // 8)))
        self._lock = new_lock(self)
        self._opened_more = False

    def path(self, pack: int) -> str:
        return os.path.join(self._folder, f"pack-{pack:08x}")

    def get(self, pack: int) -> Descriptor:
        try:
            return self._open[pack]
        except KeyError:
            file = Descriptor(self.path(pack))
            with self._lock:
                self._open[pack], self._opened_more = file, True
            return file

    def close_removed(self) -> None:
        """Let go of the packs that other processes have evicted, so that new ones do not add to them."""
        if self._opened_more:
            self._opened_more, present = False, self.numbers()
            with self._lock:
                for pack in set(self._open) - present:
                    del self._open[pack]

    def create(self) -> int:
        """Numbers are random, so that an old entry never points into a new pack."""
        while True:
            pack = int.from_bytes(os.urandom(4)) or 1
            with contextlib.suppress(FileExistsError):
                Descriptor(self.path(pack), os.O_RDWR | os.O_CREAT | os.O_EXCL)
                return pack

    def remove(self, pack: int) -> None:
        with self._lock:
            self._open.pop(pack, None)
        with contextlib.suppress(FileNotFoundError):
            os.truncate(self.path(pack), 0)  # frees the space even while other processes have it open
            with contextlib.suppress(PermissionError):  # Windows, until they have closed it
                os.unlink(self.path(pack))

    def shorten(self, pack: int, size: int) -> None:
        with contextlib.suppress(FileNotFoundError):
            if stat(self.path(pack)).st_size > size:
                os.truncate(self.path(pack), size)

    def numbers(self) -> set[int]:
        with scandir(self._folder) as entries:
            return {int(found[1], 16) for entry in entries if (found := _NAME.fullmatch(entry.name))}

    def stats(self) -> dict[int, os.stat_result]:
        found = {}
        for pack in self.numbers():
            with contextlib.suppress(FileNotFoundError):
                found[pack] = stat(self.path(pack))
        return found
