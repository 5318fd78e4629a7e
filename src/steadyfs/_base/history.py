"""The totals of finished jobs, each in a small file in the shared folder."""

import contextlib
import json
import os
from collections.abc import Callable
from typing import NamedTuple

from .system import real_open, scandir, stat

#: Those of a run that is still going are kept besides.
KEPT = 10
_PREFIX = "finished."


class Record(NamedTuple):
    job: str
    run: str  # empty outside `steadyfs run`
    program: str
    totals: dict[str, float]

    @property
    def started(self) -> float:
        return int(self.job.partition("-")[2]) / 1e9


class _File(NamedTuple):
    """`finished.JOB.RUN`. They sort by when the job was found to have ended, and then by when it began."""

    written_ns: int
    started_ns: int
    job: str
    run: str


class History:
    def __init__(self, folder: str | None) -> None:
        self._folder = folder

    def add(self, record: Record) -> None:
        """Several processes may do this at once, and then remove the job's files, so the first record stands.

        Until there is one, all have read the same totals, and write the same bytes.
        """
        if self._read(record.job, record.run):
            return
        with (
            contextlib.suppress(OSError),
            real_open(self._path(record.job, record.run), "wb", opener=_as_it_is) as file,
        ):
            file.write(json.dumps(record._asdict()).encode())

    def latest(self) -> list[Record]:
        """The newest first."""
        return self._read_all(self._files()[:KEPT])

    def of_run(self, run: str) -> list[Record]:
        return self._read_all([file for file in self._files() if file.run == run])

    def trim(self, is_going: Callable[[str], bool]) -> None:
        old = self._files()[KEPT:]
        going = set(filter(is_going, {file.run for file in old}))
        for file in old:
            if file.run not in going:
                with contextlib.suppress(OSError):
                    os.unlink(self._path(file.job, file.run))

    def _read_all(self, files: list[_File]) -> list[Record]:
        return [record for file in files if (record := self._read(file.job, file.run))]

    def _read(self, job: str, run: str) -> Record | None:
        with contextlib.suppress(OSError, ValueError, TypeError), real_open(self._path(job, run), "rb") as file:
            return Record(**json.load(file))
        return None

    def _path(self, job: str, run: str) -> str:
        return os.path.join(self._folder or "", f"{_PREFIX}{job}.{run or 'alone'}")

    def _files(self) -> list[_File]:
        files = []
        for entry in self._entries():
            with contextlib.suppress(OSError, ValueError):
                _, job, run = entry.name.split(".")
                started_ns = int(job.partition("-")[2])
                files.append(_File(stat(entry.path).st_mtime_ns, started_ns, job, run))
        return sorted(files, reverse=True)

    def _entries(self) -> list[os.DirEntry[str]]:
        with contextlib.suppress(OSError):
            if self._folder:
                with scandir(self._folder) as entries:
                    return [entry for entry in entries if entry.name.startswith(_PREFIX)]
        return []


def _as_it_is(path: str, flags: int) -> int:
    return os.open(path, flags & ~os.O_TRUNC, 0o600)
