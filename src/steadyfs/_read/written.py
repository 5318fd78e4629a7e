"""When this machine last wrote each name that a job's samples have looked up. All of the job's processes know it."""

import contextlib
import os
import time
from typing import NamedTuple

from xxhash import xxh32_intdigest

from .._base.clock import Timer
from .._base.job import Job
from .._base.threads import try_thread
from .._source.attempt import Attempt
from .._source.source import Source
from .._source.writes import Place
from .items import Item, Result
from .reader import Reader
from .routing import Question, Target

_LOOK_EVERY = 0.05
_LISTEN_FOR = 60.0


class _Folder(NamedTuple):
    source: Source
    path: str


class Written:
    """Workers end with their epoch, so the loader's own process follows the folders that they tell it of."""

    def __init__(self, reader: Reader, job: Job, timer: Timer) -> None:
        self._reader = reader
        self._writes = reader.writes
        self._job = job
        self._folders: dict[int, _Folder] = {}  # by the number of their watch
        self._above: dict[Place, Source] = {}
        self._heard_to = 0
        self._listen_until = 0.0
        self._looker = timer.every(_LOOK_EVERY, self._look)
        self._writes.on_event = self._note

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
        return max(min(times[slot] for slot in _slots(*place, len(times))) for place in ((folder, name), (path, "")))

    def listen(self) -> None:
        """For a while, follow the folders that workers tell of."""
        self._listen_until = time.monotonic() + _LISTEN_FOR
        self._looker.start()

    def _follow_folder(self, folder: _Folder, top: str) -> None:
        self._writes.keep_watching()
        *above, (number, _) = self._writes.places_of(os.path.join(folder.path, "any"), top)
        if number not in self._folders:
            if not self._listen_until:
                self._job.tell(folder.path)
            self._above |= dict.fromkeys(above, folder.source)
            self._folders[number] = folder
            self._looker.start()

    def _look(self) -> bool:
        self._writes.catch_up()
        is_listening = time.monotonic() < self._listen_until
        if is_listening:
            folders, self._heard_to = self._job.told(self._heard_to)
            if folders:
                try_thread(self._follow_told, folders)
        return is_listening or bool(self._folders)

    def _follow_told(self, folders: list[str]) -> None:
        for folder in self._reader.router.locate_all(folders):
            self._reader.task(_FollowItem(folder, self), is_background=True).start()

    def _note(self, place: Place | None) -> None:
        """None if events have been lost."""
        if place is None or place in self._above:
            for source in set(self._above.values()):
                source.written_at[:] = [time.time()] * len(source.written_at)
        elif folder := self._folders.get(place[0]):
            times = folder.source.written_at
            for name in (place[1], ""):
                for slot in _slots(folder.path, name, len(times)):
                    times[slot] = time.time()


class _FollowItem(Item[bool]):
    """Begin to follow a folder that a worker has told of."""

    def __init__(self, folder: Target, written: Written) -> None:
        self.target = folder.asking(Question.LIST)
        self._written = written

    def fetch(self, source: Source, attempt: Attempt) -> Result[bool]:
        return Result(self._written.follow(self.target))


def _slots(folder: str, name: str, count: int) -> list[int]:
    """As in a Bloom filter. A name whose slots all belong to others too only has to wait for the mount."""
    return [xxh32_intdigest(os.fsencode(f"{folder}/{name.lower()}"), seed) % count for seed in range(3)]
