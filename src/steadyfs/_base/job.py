"""A job is a process together with its workers. They share counters, mount health and warnings."""

import contextlib
import itertools
import logging
import math
import os
import sys
import time
from typing import NamedTuple

import psutil
from xxhash import xxh32_intdigest

from . import mount_stats
from .history import History, Record
from .locks import LockFile
from .mount_stats import Counters, MountStats, Topic
from .run import Run
from .shared_file import SharedFile
from .system import real_open, scandir, stat

log = logging.getLogger("steadyfs")

# A job that reads from thousands of web hosts must not fill shared memory with their files.
MOST_MOUNTS = 32
#: Each process that has a limiter's file mapped holds one of these locks in it, which keeps it from being removed.
_USERS = range(1 << 24, 1 << 30)
_DISK_STALLED = mount_stats.MOST_PROCESSES  # a lock's number


def id_of(job: str) -> int:
    """What stands for a job's name in the cache."""
    return xxh32_intdigest(job.encode())


def is_alive(pid: int, started_ns: int) -> bool:
    """Whether the process that had this pid at that time still runs."""
    with contextlib.suppress(psutil.Error, ValueError, KeyError):  # at exit, psutil misses its own module
        process = psutil.Process(pid)
        return process.create_time() < started_ns / 1e9 + 2 and process.status() != psutil.STATUS_ZOMBIE
    return False


class _File(NamedTuple):
    """In the shared folder: `job.JOB`, `job.JOB.MOUNT` for each mount that it reads, `told.JOB` or `slots.MOUNT`."""

    name: str
    job: str
    mount: str

    @staticmethod
    def parse(name: str) -> _File:
        kind, _, rest = name.partition(".")
        if kind == "slots":
            return _File(name, job="", mount=rest)
        job, _, mount = rest.partition(".")
        return _File(name, job, mount)


class Job:
    def __init__(self, name: str, folder: str | None) -> None:
        self.name = name
        self.id = id_of(name)
        self.started = int(name.partition("-")[2]) / 1e9
        self._folder = folder
        self._history = History(folder)
        #: Holds the warnings' topics and the counters of the mounts beyond MOST_MOUNTS. Its label is `RUN PROGRAM`.
        self._own = self._open_stats(f"job.{name}")
        self._mounts: dict[str, MountStats] = {}
        self._is_stalled = False
        self._shown_in: list[LockFile] = []
        self._limiters_opened = itertools.count(1)

    def join(self, mount: str, label: str) -> tuple[MountStats, Counters]:
        """The job's record of a mount, and this process's counters for it."""
        if not self._mounts:
            self._own.own_counters()  # their lock shows that the job lives, also from another container
            self._own.label = self._own.label or _label()
            self.running()
        if mount not in self._mounts:
            if len(self._mounts) >= MOST_MOUNTS:
                return MountStats(SharedFile(mount_stats.SIZE)), self._own.own_counters()
            self._mounts[mount] = self._open_stats(f"job.{self.name}.{mount}")
            self._mounts[mount].label = label
        return self._mounts[mount], self._mounts[mount].own_counters()

    def leave(self) -> None:
        """This process no longer keeps the job alive."""
        self._own.leave()
        while self._shown_in:
            self._shown_in.pop().unlock(self.id)

    def show_life_in(self, file: LockFile) -> None:
        """For a container that shares that file's folder with us, and sees neither our processes nor our job."""
        if file not in self._shown_in:
            file.share(self.id)
            self._shown_in.append(file)

    def note_disk(self, is_stalled: bool) -> None:
        """Say whether this process is stuck on the cache's disk.

        It is a lock, because that lasts exactly as long as a process that the disk keeps from ending.
        """
        file = self._own.file
        if is_stalled and not self._is_stalled:
            self._is_stalled = file.try_lock(_DISK_STALLED)
        elif self._is_stalled and not is_stalled:
            self._is_stalled = False
            file.unlock(_DISK_STALLED)

    def is_disk_stalled(self) -> bool:
        return self._own.file.is_held(_DISK_STALLED)

    def limiter_file(self, mount: str, size: int) -> SharedFile:
        """All jobs share it. It lasts while any process has it."""
        if not next(self._limiters_opened) % MOST_MOUNTS:
            self.running()
        file = self._open(f"slots.{mount}", size)
        user = xxh32_intdigest(f"{self.name} {os.getpid()}".encode())
        file.try_lock(_USERS[user % len(_USERS)])
        return file

    def mounts_of(self, job: str) -> dict[str, MountStats]:
        found = {file.mount: self._open_stats(file.name) for file in self._files() if file.job == job and file.mount}
        return found | self._mounts if job == self.name else found

    def totals(self) -> dict[str, float]:
        return mount_stats.add_up([self._own, *self.mounts_of(self.name).values()])

    def totals_of(self, run: Run) -> dict[str, float]:
        """Of all its jobs, running or finished."""
        files = self._files()
        jobs = {file.job for file in files} - {""}
        records = {job: self._record(job, files) for job in jobs}
        # These come second: a job's files are removed only once it has a record.
        records |= {record.job: record for record in self._history.of_run(run.name)}
        rows = [record.totals for record in records.values() if record.run == run.name]
        return {name: sum(row.get(name, 0) for row in rows) for name in mount_stats.add_up([])}

    def finished(self) -> list[Record]:
        """This user's last jobs, the newest first."""
        self.running()
        return self._history.latest()

    def running(self) -> set[str]:
        """The names of this user's running jobs. The files of ended ones give way to a record in the history."""
        files = self._files()
        others = {file.job for file in files} - {"", self.name}
        running = {self.name, *filter(self.is_running, others)}
        if ended := others - running:
            self._remember(ended, files)
        mounts = {file.mount for file in files if file.job in running}
        for file in files:
            path = self._path(file.name)
            with contextlib.suppress(OSError):
                is_needed = file.job in running if file.job else file.mount in mounts or _is_mapped(path)
                if not is_needed:
                    os.unlink(path)
        return running

    def is_running(self, job: str, shown_in: LockFile | None = None) -> bool:
        if shown_in:
            if not shown_in.try_lock(id_of(job)):
                return True
            shown_in.unlock(id_of(job))
        pid, _, started = job.partition("-")
        if pid.isdecimal() and started.isdecimal() and is_alive(int(pid), int(started)):
            return True
        path = self._path(f"job.{job}")
        with contextlib.suppress(OSError):
            stat(path)  # or opening it would create it
            return LockFile.at(path).is_locked(mount_stats.MOST_PROCESSES)
        return False

    def warn(self, topic: str, message: str, every: float = math.inf) -> None:
        """Log a warning, unless one of the job's processes did so on this topic in the last `every` seconds."""
        record = self._topic(topic)
        now = time.monotonic()
        if not record.warned_at or now - record.warned_at >= every:
            record.warned_at = now
            log.warning("steadyfs: %s", message)

    def tell(self, path: str) -> None:
        """Add to a list that all of the job's processes can read. It raises OSError if there can be none."""
        if not self._folder:
            raise FileNotFoundError
        with real_open(self._path(f"told.{self.name}"), "ab", buffering=0) as file:
            file.write(os.fsencode(path) + b"\0")

    def told(self, offset: int) -> tuple[list[str], int]:
        """What has been added since that offset, and the next offset."""
        with contextlib.suppress(OSError), real_open(self._path(f"told.{self.name}"), "rb", buffering=0) as file:
            file.seek(offset)
            *paths, unfinished = file.read().split(b"\0")
            return list(map(os.fsdecode, paths)), file.tell() - len(unfinished)
        return [], offset

    def forget(self, topic: str) -> None:
        self._topic(topic).warned_at = 0

    def _remember(self, ended: set[str], files: list[_File]) -> None:
        records = [self._record(job, files) for job in ended]
        for record in sorted(filter(_is_worth_keeping, records), key=lambda record: record.started):
            self._history.add(record)
        self._history.trim(_is_going)

    def _record(self, job: str, files: list[_File]) -> Record:
        run, _, program = self._open_stats(f"job.{job}").label.partition(" ")
        names = [file.name for file in files if file.job == job and file.name.startswith("job.")]
        parts = [self._open_stats(name) for name in names] if program else []
        return Record(job, run, program, mount_stats.add_up(parts))

    def _topic(self, name: str) -> Topic:
        topics = self._own.topics
        wanted = xxh32_intdigest(os.fsencode(name)) + 1
        if_full = topics[wanted % len(topics)]
        topic: Topic = next((topic for topic in topics if topic.hash in (0, wanted)), if_full)
        if topic.hash != wanted:
            topic.hash = wanted
            topic.warned_at = 0
        return topic

    def _path(self, name: str) -> str:
        return os.path.join(self._folder or "", name)

    def _open(self, name: str, size: int) -> SharedFile:
        return SharedFile.at(self._path(name), size) if self._folder else SharedFile(size)

    def _open_stats(self, name: str) -> MountStats:
        return MountStats(self._open(name, mount_stats.SIZE))

    def _files(self) -> list[_File]:
        with contextlib.suppress(OSError):
            if self._folder:
                with scandir(self._folder) as entries:
                    return [
                        _File.parse(entry.name)
                        for entry in entries
                        if entry.name.startswith(("job.", "told.", "slots."))
                    ]
        return []


def _label() -> str:
    run = Run.current()
    return f"{run.name if run else ''} {_program()}"


def _program() -> str:
    """Never taken from the arguments, which may hold secrets."""
    main = sys.modules.get("__main__")
    module = getattr(getattr(main, "__spec__", None), "name", "").removesuffix("__main__").rstrip(".")
    name = module or os.path.basename(getattr(main, "__file__", None) or sys.executable or "python")
    return name.encode(errors="replace").decode()


def _is_worth_keeping(record: Record) -> bool:
    """A job that only asked about files, as `steadyfs status` does, matters only to its run's last line."""
    totals = record.totals
    return bool(totals["hits"] or totals["misses"] or (record.run and any(totals.values())))


def _is_going(name: str) -> bool:
    """A run's watcher outlasts its command, until it has summed up."""
    run = Run.named(name)
    return run is not None and any(pid and is_alive(pid, run.started_ns) for pid in (run.pid, run.watcher))


def _is_mapped(path: str) -> bool:
    """A process touches a limiter's file just before it takes its lock."""
    return stat(path).st_mtime >= time.time() - 1 or LockFile.at(path).is_locked(_USERS.stop)
