"""A job is a process together with its workers. They share counters, mount health and warnings."""

import contextlib
import itertools
import logging
import math
import os
import time

import psutil
from xxhash import xxh32_intdigest

from . import board
from .board import Board
from .locks import LockFile
from .pages import Page
from .system import scandir, stat

log = logging.getLogger("steadyfs")

# A job that reads from thousands of web hosts must not fill shared memory with their pages.
_MOST_MOUNTS = 32
#: Each process that has a page of slots mapped holds one of these locks in it, which keeps the file from being removed.
_USERS = range(1 << 24, 1 << 30)


def tag_of(job: str) -> int:
    return xxh32_intdigest(job.encode())


class Job:
    """The shared folder holds `job.NAME`, `job.NAME.MOUNT` for each mount that it reads, and `slots.MOUNT`."""

    def __init__(self, name: str, folder: str | None) -> None:
        self.name = name
        self.tag = tag_of(name)
        self.started = int(name.partition("-")[2]) / 1e9
        self._folder = folder
        self._own = Board(self._page(f"job.{name}", board.SIZE))
        self._boards: dict[str, Board] = {}
        self._slot_pages = itertools.count(1)

    def join(self, mount: str, label: str) -> tuple[Board, "memoryview[float]"]:
        """The mount's board, and this process's counters for it."""
        if not self._boards:
            self._own.own_row()  # its lock shows that the job lives, also from another container
            self.running()
        if mount not in self._boards and len(self._boards) >= _MOST_MOUNTS:
            return Board(Page(board.SIZE)), self._own.own_row()
        if mount not in self._boards:
            self._boards[mount] = Board(self._page(f"job.{self.name}.{mount}", board.SIZE))
            self._boards[mount].label = label
        return self._boards[mount], self._boards[mount].own_row()

    def slots(self, mount: str, size: int) -> Page:
        """The page of slots that all jobs share. Its file lasts while any process has it."""
        if not next(self._slot_pages) % _MOST_MOUNTS:
            self.running()
        page = self._page(f"slots.{mount}", size)
        page.try_lock(_USERS[xxh32_intdigest(f"{self.name} {os.getpid()}".encode()) % len(_USERS)])
        return page

    def boards(self, job: str) -> dict[str, Board]:
        """A job's boards, by mount."""
        prefix = f"job.{job}."
        files = [file for file in self._files() if file.startswith(prefix)]
        found = {file.removeprefix(prefix): Board(self._page(file, board.SIZE)) for file in files}
        return found | self._boards if job == self.name else found

    def totals(self) -> dict[str, float]:
        return board.add_up([self._own, *self.boards(self.name).values()])

    def running(self) -> set[str]:
        """The names of this user's running jobs. The files of ended ones are removed."""
        files = [file.split(".") for file in self._files()]
        jobs = {parts[1] for parts in files if parts[0] == "job"}
        running = {job for job in jobs - {self.name} if self.is_running(job)} | {self.name}
        mounts = {parts[-1] for parts in files if parts[0] == "job" and parts[1] in running}
        for parts in files:
            path = os.path.join(self._folder or "", ".".join(parts))
            with contextlib.suppress(OSError):
                if parts[0] == "job":
                    unused = parts[1] not in running
                else:  # a process touches it just before it takes its lock
                    idle = parts[1] not in mounts and stat(path).st_mtime < time.time() - 1
                    unused = idle and not LockFile.at(path).is_locked(_USERS.stop)
                if unused:
                    os.unlink(path)
        return running

    def warn(self, topic: str, message: str, every: float = math.inf) -> None:
        """Log a warning, unless one of the job's processes did so on this topic in the last `every` seconds."""
        at, now = self._notice(topic), time.monotonic()
        said = self._own.state[at + 1]
        if not said or now - said >= every:
            self._own.state[at + 1] = now
            log.warning("steadyfs: %s", message)

    def forget(self, topic: str) -> None:
        self._own.state[self._notice(topic) + 1] = 0

    def _notice(self, topic: str) -> int:
        """The job's own board holds pairs of a topic's hash and the time when it was last raised."""
        table, mark = self._own.state, xxh32_intdigest(os.fsencode(topic)) + 1
        places = range(0, len(table), 2)
        at = next((at for at in places if table[at] in (0, mark)), places[mark % len(places)])
        if table[at] != mark:
            table[at], table[at + 1] = mark, 0
        return at

    def is_running(self, job: str) -> bool:
        pid, _, started = job.partition("-")
        with contextlib.suppress(psutil.Error, ValueError, KeyError):  # at exit, psutil misses its own module
            first = psutil.Process(int(pid))
            if first.create_time() < int(started) / 1e9 + 2 and first.status() != psutil.STATUS_ZOMBIE:
                return True
        path = os.path.join(self._folder or "", f"job.{job}")
        with contextlib.suppress(OSError):
            stat(path)  # or opening it would create it
            return LockFile.at(path).is_locked(board.ROWS)
        return False

    def _page(self, name: str, size: int) -> Page:
        return Page.at(os.path.join(self._folder, name), size) if self._folder else Page(size)

    def _files(self) -> list[str]:
        with contextlib.suppress(OSError):
            if self._folder:
                with scandir(self._folder) as entries:
                    return [entry.name for entry in entries if entry.name.startswith(("job.", "slots."))]
        return []
