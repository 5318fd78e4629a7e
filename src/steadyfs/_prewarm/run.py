"""Dealing paths out to the workers while they are still being listed."""

import dataclasses
import pickle
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

from .._base.system import usable_cores
from .._base.text import is_url
from .._base.threads import start_thread
from .._read.routing import spelled_in_full
from .._runtime import current_runtime
from .._source import urls
from .processes import run_in_subprocess
from .report import Report
from .worker import Options, Progress, Worker

_BATCH = 128
_MOST_BATCHES = 80_000  # ten million names, packed; listing waits beyond that
_FILES_PER_PROCESS = 1024  # fewer are done before a new process has started
_MOST_WORKERS = 4
_REPORT_EVERY = 0.1


class _Stopped(Exception):
    """The run has ended early, and so must its workers."""


def _count_workers(jobs: int | None, rate: object) -> int:
    return 1 if rate else min(usable_cores(), _MOST_WORKERS, max((jobs or 128) // 16, 1))


class Run:
    def __init__(self, options: Options, progress: Callable[[Report], None] | None) -> None:
        self.report = Report(cache_folder=current_runtime().cache.folder)
        self._options = options
        self._progress = progress
        self._began = time.monotonic()
        self._lock = threading.Lock()
        self._batches: deque[bytes] = deque()
        self._own_batches: deque[bytes] = deque()  # with protocols or options that another process may not have
        self._folders: list[str] = []
        self._threads: list[threading.Thread] = []
        self._errors: list[Exception] = []
        self._stopped = threading.Event()
        self._can_send_options = current_runtime().settings.can_be_sent_whole()
        self._workers = _count_workers(options.jobs, options.rate)

    def failed(self, path: str, error: OSError) -> None:
        with self._lock:
            self.report.matched += 1
            self.report.fail(path, error)

    def add_folder(self, path: str) -> None:
        with self._lock:
            self._folders.append(path)

    def warm(self, paths: Iterable[str], below: Callable[[str], Iterable[str]]) -> None:
        # Not on a worker's thread: whatever `progress` started would be bound to its core.
        reporter = self._progress and start_thread(self._report_progress, self._progress)
        try:
            self._pass(paths)
            # A list may name folders too, which shows only when they are opened.
            folders, self._folders = self._folders, []
            if folders:
                self._pass(path for top in _outermost(folders) for path in below(top))
        finally:
            self._stopped.set()
            if reporter:
                reporter.join()
            self.report.seconds = time.monotonic() - self._began
        if self._errors:
            raise self._errors[0]

    def _report_progress(self, progress: Callable[[Report], None]) -> None:
        stopped = False
        while not stopped and not self._errors:
            stopped = self._stopped.wait(_REPORT_EVERY)
            with self._lock:
                self.report.seconds = time.monotonic() - self._began
                try:
                    progress(self.report)
                except Exception as error:
                    self._errors.append(error)

    def _pass(self, paths: Iterable[str]) -> None:
        self.report.listed, self._threads = False, []
        batch: list[str] = []
        for path in paths:
            batch.append(path)
            if len(batch) == _BATCH:
                self._deal(batch)
                batch = []
        self._deal(batch)
        self.report.listed = True
        for thread in self._threads:
            while thread.is_alive() and not self._errors:
                thread.join(0.1)

    def _deal(self, batch: list[str]) -> None:
        if self._errors:
            raise self._errors[0]
        if not batch:
            return
        portable = all(self._can_send_options and urls.is_tuned(path) for path in batch if is_url(path))
        with self._lock:
            self.report.matched += len(batch)
            (self._batches if portable else self._own_batches).append(zlib.compress(pickle.dumps(batch), 1))
        if not self._threads or (len(self._threads) < self._workers and self._is_behind()):
            self._threads.append(start_thread(self._run_worker, not self._threads))
        while len(self._batches) + len(self._own_batches) > _MOST_BATCHES and not self._errors:
            time.sleep(0.1)

    def _is_behind(self) -> bool:
        return len(self._batches) * _BATCH >= _FILES_PER_PROCESS * len(self._threads)

    def _run_worker(self, own: bool) -> None:
        jobs = self._options.jobs and self._options.jobs // self._workers
        options = dataclasses.replace(self._options, jobs=jobs)
        exchange = partial(self._exchange, own)
        try:
            if own:
                Worker(options, exchange).run()
            else:
                run_in_subprocess(options, exchange)
        except _Stopped:
            pass
        except Exception as error:
            lost = ChildProcessError(f"A prewarm process ended early ({error!r}). Run it again to fetch the rest.")
            self._errors.append(error if own else lost)

    def _exchange(self, own: bool, progress: Progress) -> list[str] | None:
        with self._lock:
            if self._stopped.is_set():
                raise _Stopped
            listed = self.report.listed
            self.report.add(progress.report)
            self.report.matched -= len(progress.folders)
            self._folders += progress.folders
            batches = self._own_batches if own and self._own_batches else self._batches
            if progress.wants_more and batches:
                paths: list[str] = pickle.loads(zlib.decompress(batches.popleft()))
                return paths
            return None if listed else []


def _outermost(folders: list[str]) -> list[str]:
    tops: list[str] = []
    for folder in sorted(map(spelled_in_full, folders), key=lambda folder: folder.split("/")):
        if not tops or not (folder + "/").startswith(tops[-1].rstrip("/") + "/"):
            tops.append(folder)
    return tops
