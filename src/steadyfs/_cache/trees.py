"""Trees: folders of hard links that show shared copies under their files' own names. Methods may raise OSError."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping

from xxhash import xxh3_128_hexdigest

from .._base.job import Job
from .._base.locks import LockFile
from .copies import Copies
from .disk import Disk
from .entry import Copy
from .index import Index

#: Of a tree's own two folders.
DISK_USE = 8192
_FILES = "files"  # any other name in a tree's folder is that of a job that holds it

#: Each file's copy, and None for each folder, by relative path. A folder comes before what is in it.
Layout = Mapping[str, Copy | None]


class Trees:
    """A tree lasts while a job that holds it runs, and then until the next eviction."""

    def __init__(self, parent: str, copies: Copies, index: Index, disk: Disk) -> None:
        self._parent = parent
        self._folder = os.path.join(parent, "trees")
        self._copies = copies
        self._index = index
        self._disk = disk

    def names(self) -> list[str]:
        try:
            return self._disk.names_in(self._folder)
        except FileNotFoundError:
            return []

    def place_of(self, layout: Layout) -> str:
        """The same for the same copies under the same names."""
        described = [
            (path, copy and (copy.id, self._disk.stat(self._copies.path(copy.id)).st_ino))
            for path, copy in layout.items()
        ]
        return os.path.join(self._folder, xxh3_128_hexdigest(ascii(described).encode()))

    def hold(self, place: str, job: Job) -> bool:
        """Under the index's lock. Whether the tree is new."""
        job.show_life_in(self._loans())
        self._disk.make_private(self._folder)
        is_new = self._make_folder(place)
        self._disk.open(os.path.join(place, job.name), os.O_WRONLY | os.O_CREAT)
        return is_new

    def build(self, place: str, layout: Layout, link: Callable[[Copy, str], bool]) -> str | None:
        """The folder that the layout is in. Many may build one at once.

        None if one of the copies is not sealed, or a program has put files of its own there, as root can.
        """
        top = os.path.join(place, _FILES)
        self._make_folder(top)
        folders = [top]
        for relative, copy in layout.items():
            path = os.path.join(top, relative)
            if copy is None:
                self._make_folder(path)
                folders.append(path)
            elif not link(copy, path):
                return None
        for folder in folders:
            self._disk.chmod(folder, 0o500)
        return top if sum(len(self._disk.names_in(folder)) for folder in folders) == len(layout) else None

    def sweep(self, job: Job) -> int:
        """Remove the trees that no running job holds, and count them."""
        removed = 0
        for name in self.names():
            place = os.path.join(self._folder, name)
            trash = os.path.join(self._folder, f"removed-{os.urandom(8).hex()}")
            with contextlib.suppress(FileNotFoundError, PermissionError):  # Windows, while a file in it is open
                with self._index:
                    if any(job.is_running(holder, self._loans()) for holder in self._holders(place)):
                        continue
                    self._disk.rename(place, trash)
                self._disk.remove_tree(trash)
                removed += 1
        return removed

    def _holders(self, place: str) -> Iterator[str]:
        return (name for name in self._disk.names_in(place) if name != _FILES)

    def _loans(self) -> LockFile:
        return self._disk.open_locks(os.path.join(self._parent, "loans"))

    def _make_folder(self, path: str) -> bool:
        try:
            self._disk.mkdir(path, 0o700)
        except FileExistsError:
            return False
        return True
