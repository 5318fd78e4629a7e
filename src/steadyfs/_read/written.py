"""When this machine last wrote each name that a job's samples have looked up. All of the job's processes know it."""

import contextlib
import os
import time
from typing import NamedTuple

from xxhash import xxh32_intdigest

from .._base.clock import Timer
from .._source.attempt import Attempt
from .._source.source import Source
from .._source.writes import Place, Writes
from .items import Item, Result
from .routing import Question, Target

_LOOK_EVERY = 0.05


class _Folder(NamedTuple):
    source: Source
    path: str


class Written:
    """Workers end with their epoch, so the loader's own process follows the folders that they tell it of."""

    def __init__(self, writes: Writes, timer: Timer) -> None:
        self._writes = writes
        self._folders: dict[int, _Folder] = {}  # by the number of their watch
        self._above: dict[Place, Source] = {}
        self._untold: list[str] = []
        self._looker = timer.every(_LOOK_EVERY, self._look)
        writes.on_event = self._note

    def follow(self, target: Target) -> bool:
        """Before a look-up, on one of the source's threads. False if a write would go unnoticed."""
        mount, source = target.route.mount, target.route.source
        if not (mount and source and mount.writable):
            return mount is not None
        path = target.path.rstrip("/")
        with contextlib.suppress(OSError):
            self._follow_folder(_Folder(source, os.path.dirname(path)), mount.point)
            if target.question is Question.LIST:
                self._follow_folder(_Folder(source, path), mount.point)
            return True
        return False

    def last(self, target: Target) -> float:
        """No earlier than the name was written or, for a folder, any in it."""
        self._writes.catch_up()
        assert target.route.source
        times, path = target.route.source.written_at, target.path.rstrip("/")
        folder, name = os.path.split(path)
        return max(times[_slot(folder, name, len(times))], times[_slot(path, "", len(times))])

    def take_new_folders(self) -> list[str]:
        return [self._untold.pop() for _ in range(len(self._untold))]

    def _follow_folder(self, folder: _Folder, top: str) -> None:
        self._writes.keep_watching()
        *above, (number, _) = self._writes.places_of(os.path.join(folder.path, "any"), top)
        if number not in self._folders:
            self._above |= dict.fromkeys(above, folder.source)
            self._folders[number] = folder
            self._untold.append(folder.path)
            self._looker.start()

    def _look(self) -> bool:
        self._writes.catch_up()
        return True

    def _note(self, place: Place | None) -> None:
        """None if events have been lost."""
        if place is None or place in self._above:
            for source in set(self._above.values()):
                source.written_at[:] = [time.time()] * len(source.written_at)
        elif folder := self._folders.get(place[0]):
            times = folder.source.written_at
            for name in (place[1], ""):
                times[_slot(folder.path, name, len(times))] = time.time()


class FollowItem(Item[bool]):
    """Begin to follow a folder that a worker has told of."""

    def __init__(self, folder: Target, written: Written) -> None:
        self.target = folder.asking(Question.LIST)
        self._written = written

    def fetch(self, source: Source, attempt: Attempt) -> Result[bool]:
        return Result(self._written.follow(self.target))


def _slot(folder: str, name: str, count: int) -> int:
    """Names that share one only make each other wait."""
    return xxh32_intdigest(os.fsencode(f"{folder}/{name.lower()}")) % count
